//! `evenkeel reconcile`, and the commands for what it leaves behind.

pub(crate) mod compensations;
pub(crate) mod discrepancies;
pub(crate) mod runs;
mod words;

use std::process::ExitCode;

use anyhow::{Result, bail};
use evenkeel_reconciler::Scope;
use evenkeel_store::Error;

use crate::settings::Settings;

/// `EX_TEMPFAIL` of sysexits.h.
pub(crate) const TRY_LATER: u8 = 75;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The job, as named in [jobs.NAME]
    job: String,
    /// The period, such as 2027-01-31 [default: the last complete one in the job's zone]
    #[arg(long, value_name = "DATE")]
    date: Option<String>,
    /// Checks one record. For a key of several fields, repeat it or join the values by commas
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    key: Vec<String>,
    /// Shows what would happen, and changes nothing
    #[arg(long)]
    dry_run: bool,
    /// Exits with 1 if discrepancies are open at the end
    #[arg(long)]
    fail_on_open: bool,
}

pub(crate) async fn run(
    Args { job, date, mut key, dry_run, fail_on_open }: Args,
    settings: Settings,
) -> Result<ExitCode> {
    let database = settings.database()?;
    let reconciler = settings.reconciler(&database)?;
    database.check().await?;
    let composite = reconciler.jobs().any(|(name, it)| name == job && it.matching.key.len() > 1);
    if let ([joined], true) = (&key[..], composite) {
        key = joined.split(',').map(Into::into).collect();
    }
    if date.is_some() && reconciler.jobs().any(|(name, it)| name == job && !it.is_periodic()) {
        tracing::warn!("no side of {job} depends on the date, so everything is compared");
    }
    let scope = Scope { date, key: Some(key).filter(|key| !key.is_empty()), dry_run };
    let outcome = match reconciler.reconcile(&job, scope).await {
        Err(error @ (Error::Later(_) | Error::Conflict(_))) => {
            eprintln!("{}", crate::terminal::printable(&error.to_string()));
            return Ok(ExitCode::from(TRY_LATER));
        }
        outcome => outcome?,
    };
    settings.format.print(&outcome, words::outcome(&outcome))?;
    if let Some(cause) = outcome.unfinished {
        bail!("the run succeeded, but some due work is left: {cause}");
    }
    let would_open = dry_run && outcome.run.report.changes.opened > 0;
    Ok(ExitCode::from(u8::from(fail_on_open && (outcome.open > 0 || would_open))))
}
