//! What the tests and the long fault runs share: fresh databases and topics, real processes, the chaos run
//! and the failover drill.

#![allow(missing_docs, reason = "only this package's own targets use it")]

pub mod chaos;
mod db;
mod deletion;
pub mod drill;
pub mod ledger;
mod process;
mod topic;
pub mod upgrade;

use std::time::{Duration, Instant};

pub use db::{Db, Server};
pub use process::{Process, binary, evenkeel};
pub use topic::{Seen, Topic};

/// The repository's root.
pub fn repository() -> std::path::PathBuf {
    concat!(env!("CARGO_MANIFEST_DIR"), "/..").into()
}

/// A name that no other test has.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}_{:012x}", fastrand::u64(..1 << 48))
}

/// Waits until `check` gives something. The limit is generous, since it only ends a test that has failed.
pub async fn until_some<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(started.elapsed() < Duration::from_secs(90), "gave up waiting until {what}");
        tokio::time::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(200)),
        )
        .await;
    }
}

pub async fn until(what: &str, mut check: impl AsyncFnMut() -> bool) {
    until_some(what, async || check().await.then_some(())).await;
}
