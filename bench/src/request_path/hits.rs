//! The cost of a hit. moka has the same capacity and hasher, and no expiry.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Result, ensure};
use evenkeel_cache::{Caches, Key};
use evenkeel_servers::Postgres;

use super::{migrated, nanoseconds_each};
use crate::report::Table;

const KEYS: usize = 8192;
const CALLS: usize = 100_000;

pub(super) async fn run() -> Result<()> {
    let postgres = Postgres::start()?;
    let caches = Caches::builder(migrated(&postgres.url()).await?).start().await?;
    println!("## Integer keys\n\n{}", compare(&caches, "integers", |number| number).await?);
    println!(
        "## String keys\n\n{}",
        compare(&caches, "strings", |number| format!("account-{number:012}")).await?
    );
    Ok(())
}

async fn compare<K: Key>(caches: &Caches, name: &str, key: fn(usize) -> K) -> Result<Table> {
    let mut keys: Vec<_> = (0..KEYS).map(key).collect();
    let (blocking, awaited) = (moka::sync::Cache::new(10_000), moka::future::Cache::new(10_000));
    let loads = Arc::new(AtomicUsize::new(0));
    let counted = loads.clone();
    let ours = caches.cache(name).load(move |_: K| {
        counted.fetch_add(1, Ordering::Relaxed);
        async { Ok::<_, Infallible>(Some(1_u64)) }
    })?;
    for key in &keys {
        blocking.insert(key.clone(), 1_u64);
        awaited.insert(key.clone(), 1_u64).await;
        ours.get(key).await?;
    }
    fastrand::Rng::with_seed(1).shuffle(&mut keys);

    let mut table = Table::default();
    // Many short rounds, since two threads' speed depends on where the host puts them at the moment.
    for _ in 0..31 {
        for (unit, threads) in [("ns, 1 thread", 1), ("ns, 2 threads", 2)] {
            let mut record = |contender, time| table.record(contender, &vec![(unit, time)]);
            record("moka::sync", nanoseconds_each(threads, CALLS, async |n| blocking.get(&keys[n % KEYS])));
            record(
                "moka::future",
                nanoseconds_each(threads, CALLS, async |n| awaited.get(&keys[n % KEYS]).await),
            );
            record("evenkeel", nanoseconds_each(threads, CALLS, async |n| ours.get(&keys[n % KEYS]).await));
        }
    }
    ensure!(loads.load(Ordering::Relaxed) == KEYS, "some reads were not hits");
    Ok(table)
}
