//! Builds the crates with the features that users choose, which the tests, with all of them on, do not.

use anyhow::{Result, ensure};
use evenkeel_servers::Run;

use crate::cargo;

const WITH_ANY_DATABASE: [&str; 11] = [
    "store",
    "http",
    "idgen",
    "outbox",
    "consumer",
    "compare",
    "cache",
    "ops",
    "coordinator",
    "reconciler",
    "shard",
];

/// Crates, and their features. Each set is one build, since every other mix of features compiles sqlx again.
fn combinations() -> Vec<(Vec<&'static str>, &'static str)> {
    let all = [&WITH_ANY_DATABASE[..], &["dashboard"]].concat();
    vec![
        (vec!["idgen"], ""),
        (vec!["outbox"], "postgres"),
        (all.clone(), "postgres"),
        (all.clone(), "mysql"),
        (all, "sqlite"),
        (vec!["buffer"], "postgres"),
        (vec!["buffer"], "mysql"),
        (vec!["consumer"], "mysql,kafka,opentelemetry"),
    ]
}

pub(crate) fn check() -> Result<()> {
    for (crates, features) in combinations() {
        eprintln!("Checking {} with {features:?}", crates.join(", "));
        let mut clippy = cargo();
        clippy.args(["clippy", "--quiet", "--no-default-features", "--features", features]);
        clippy.args(crates.iter().map(|name| format!("--package=evenkeel-{name}")));
        ensure!(clippy.args(["--", "-D", "warnings"]).status()?.success(), "that combination does not build");
    }
    let tree =
        cargo().args(["tree", "--package=evenkeel-outbox", "--edges=normal,build", "--prefix=none"]).run()?;
    for heavy in ["rdkafka", "openssl-sys", "libsqlite3-sys", "hyper"] {
        ensure!(
            !tree.lines().any(|line| line.starts_with(heavy)),
            "a service that only enqueues would build {heavy}"
        );
    }
    Ok(())
}
