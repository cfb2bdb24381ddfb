//! The jobs, and the people that they need.

use anyhow::Result;
use evenkeel_ops::{Role, Users};
use evenkeel_reconciler::{CompensationFilter, CompensationStatus, RunStatus};
use evenkeel_store::{Database, Dialect};

use super::Findings;
use crate::settings::Settings;

pub(super) async fn jobs(settings: &Settings, database: &Database, findings: &mut Findings) -> Result<()> {
    let reconciler = settings.reconciler(database)?;
    for (name, job) in reconciler.jobs() {
        let (check, before) = (format!("job {name}"), findings.0.len());
        for (place, error) in job.rehearse().await {
            findings.error(&check, format!("{place}: {error}"), &format!("correct it under [jobs.{name}]"));
        }
        let dry_run = format!("try `evenkeel reconcile {name} --dry-run`");
        match reconciler.desk().last_run(name).await? {
            Some(run) if run.status == RunStatus::Failed => findings.warning(
                &check,
                format!("its last run failed: {}", run.error.unwrap_or_default()),
                &dry_run,
            ),
            None => findings.warning(&check, "it has never run", &dry_run),
            Some(_) if findings.0.len() == before => {
                findings.ok(&check, "its SQL is sound, and its last run did not fail")
            }
            Some(_) => {}
        }
    }
    let mut unsettled: Vec<_> = reconciler.desk().tallies(None).await?.into_iter().map(|it| it.job).collect();
    unsettled.sort();
    unsettled.dedup();
    for name in unsettled.iter().filter(|name| reconciler.jobs().all(|(known, _)| known != *name)) {
        findings.warning(
            &format!("job {name}"),
            format!("the job {name} is not configured here, and has discrepancies or compensations that are not settled"),
            "if it was renamed or removed, put it back without a `schedule` until they are",
        );
    }
    for target in reconciler.sql_targets().into_iter().filter(|target| target.dialect() != Dialect::Sqlite) {
        if !target.has_guard().await.unwrap_or(true) {
            findings.error(
                "compensations",
                format!("{target} lacks the table evenkeel_applied"),
                "run `evenkeel migrate` with this configuration",
            );
        }
    }
    if reconciler.jobs().next().is_some() && !settings.has_webhook() {
        findings.warning("alerts", "nobody hears of a failed run", "set `webhook` under [alerts]");
    }
    let approvers =
        Users::new(database).list().await?.iter().filter(|user| user.role >= Role::Approver).count() as i64;
    let proposed =
        CompensationFilter { status: Some(CompensationStatus::Proposed), ..CompensationFilter::default() };
    let needed = reconciler
        .desk()
        .as_stored()
        .compensations(&proposed, None, 500)
        .await?
        .iter()
        .map(|it| it.needed)
        .max()
        .unwrap_or(0);
    if needed > approvers {
        findings.warning(
            "users",
            format!("a compensation needs {needed} to approve it, and {approvers} may"),
            "run `evenkeel users add NAME --role approver --password-stdin`",
        );
    }
    Ok(())
}
