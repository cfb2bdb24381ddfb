//! Stuck transactions, and the databases of two-phase commits.

use std::time::Duration;

use anyhow::Result;
use evenkeel_coordinator::{Coordinator, InDoubt, Readiness};
use evenkeel_store::{Database, Dialect};

use super::Findings;
use crate::{output::count, settings::Settings};

/// Recovery has had its chance by then.
const OLD: Duration = Duration::from_secs(60);
/// The branches of one database that are named.
const MOST: usize = 10;

pub(super) async fn transactions(
    settings: &Settings,
    database: &Database,
    findings: &mut Findings,
) -> Result<()> {
    let coordinator = settings.coordinator(database)?;
    match coordinator.transactions().counts().await?.stuck {
        0 => findings.ok("coordinator", "no transaction is stuck"),
        stuck => findings.warning(
            "coordinator",
            format!("stuck: {}", count(stuck.cast_unsigned(), "transaction")),
            "see why with `evenkeel transactions list --status stuck`, mend that, and retry",
        ),
    }
    for name in coordinator.databases() {
        let check = format!("two-phase commit on {name}");
        let outcome = participant(&coordinator, name, &check, true, findings).await;
        findings.unless_failed(&check, outcome);
    }
    // A service may use this one in a coordinator of its own, which no setting shows.
    if coordinator.databases().next().is_none() && database.dialect() != Dialect::Sqlite {
        let coordinator = coordinator.database("own", database)?;
        participant(&coordinator, "own", "two-phase commit", false, findings).await?;
    }
    Ok(())
}

async fn participant(
    coordinator: &Coordinator,
    name: &str,
    check: &str,
    is_needed: bool,
    findings: &mut Findings,
) -> Result<()> {
    let branches = match coordinator.readiness(name).await? {
        Readiness::Ready => {
            findings.ok(check, "prepared transactions are on");
            coordinator.in_doubt(name).await?
        }
        Readiness::Unable { problem, remedy } => {
            match is_needed {
                true => findings.error(check, problem, remedy),
                false => findings.ok(check, format!("{problem}; if it is to take part in one, {remedy}")),
            }
            // They may be the very cause.
            coordinator.in_doubt(name).await.unwrap_or_default()
        }
    };
    let is_old = |branch: &&InDoubt| branch.age.map_or(branch.is_ours, |age| age > OLD);
    for InDoubt { xid, age, is_ours, is_logged, .. } in branches.iter().filter(is_old).take(MOST) {
        let age = age.map(|age| format!(" for {} min", age.as_secs() / 60)).unwrap_or_default();
        let remedy = match (is_ours, is_logged) {
            (true, true) => "run `evenkeel serve` with this database under [coordinator.databases]",
            (true, false) => {
                "the log has lost its transaction: commit or roll it back by hand, as its other branches did"
            }
            (false, _) => "it is not this log's: have its owner commit it or roll it back",
        };
        findings.warning(check, format!("'{xid}' has been in doubt{age}, and holds its locks"), remedy);
    }
    Ok(())
}
