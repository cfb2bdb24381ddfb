//! `evenkeel compensations`.

use anyhow::{Result, ensure};
use evenkeel_reconciler::{Compensation, CompensationFilter, CompensationStatus};

use super::words;
use crate::{paging::Paging, selection::AsSeen, settings::Settings, users};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lists compensations, newest first
    List {
        /// Only this job's
        #[arg(long, value_name = "NAME")]
        job: Option<String>,
        /// One of proposed, approved, running, manual, done, failed, rejected and obsolete
        #[arg(long)]
        status: Option<CompensationStatus>,
        #[command(flatten)]
        paging: Paging,
    },
    /// Shows one, with its exact action
    Show {
        /// The compensation's number
        id: i64,
    },
    /// Records your approval. Needs EVENKEEL_TOKEN
    Approve(Decision),
    /// Turns one down. Needs EVENKEEL_TOKEN
    Reject {
        /// The compensation's number
        id: i64,
        /// Why, for the audit log
        #[arg(long)]
        reason: String,
    },
    /// Records that a manual or a failed one was done by hand. Needs EVENKEEL_TOKEN
    Complete(Decision),
    /// Has a failed one tried again
    Retry {
        /// The compensation's number
        id: i64,
    },
    /// Proposes another for a discrepancy, which others must approve. Needs EVENKEEL_TOKEN
    Propose {
        /// The discrepancy's number
        discrepancy: i64,
        /// The rule whose action it takes [default: a person does what the reason says]
        #[arg(long, value_name = "NAME")]
        rule: Option<String>,
        /// Why, for the approvers
        #[arg(long)]
        reason: String,
        #[command(flatten)]
        as_seen: AsSeen,
    },
    /// Makes those that are approved, and does whatever else is due
    Run,
}

#[derive(clap::Args)]
pub(crate) struct Decision {
    /// The compensation's number
    id: i64,
    /// Why, for the audit log
    #[arg(long)]
    reason: Option<String>,
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let reconciler = settings.reconciler(&database)?;
    let (desk, format, person) = (reconciler.desk(), settings.format, users::person(&database));
    let decided = match command {
        Command::List { job, status, paging } => {
            let filter = CompensationFilter { job, status, awaiting: None };
            let list = async |before, size| desk.compensations(&filter, before, size).await;
            let columns = [
                "id",
                "job",
                "key",
                "rule",
                "status",
                "amount",
                "currency",
                "needed",
                "approvers",
                "note",
                "error",
            ];
            return paging.print(format, &columns, |it: &Compensation| it.id, list).await;
        }
        Command::Show { id } => {
            let compensation = desk.compensation(id).await?;
            let discrepancy = desk.discrepancies_by_id(&[compensation.discrepancy]).await?.pop();
            let mut text = words::compensation(&compensation)?;
            if let Some(discrepancy) = discrepancy.filter(|_| compensation.status.is_active()) {
                text = format!("{text}\n\n{}", words::evidence(&discrepancy.evidence.get()?).trim_end());
            }
            return format.print(&compensation, text);
        }
        Command::Run => {
            ensure!(
                reconciler.jobs().next().is_some(),
                "no job is configured: add [jobs.NAME] to evenkeel.toml, or pass --config"
            );
            let changes = reconciler.work().await?;
            return format.print(&changes, words::changes(&changes));
        }
        Command::Approve(Decision { id, reason }) => {
            desk.approve(&person.await?, id, reason.as_deref()).await?
        }
        Command::Reject { id, reason } => desk.reject(&person.await?, id, &reason).await?,
        Command::Complete(Decision { id, reason }) => {
            desk.complete(&person.await?, id, reason.as_deref()).await?
        }
        Command::Retry { id } => desk.retry(&users::operator(&database).await?, id).await?,
        Command::Propose { discrepancy, rule, reason, as_seen } => {
            desk.expecting(as_seen.seen)
                .propose(&person.await?, discrepancy, None, rule.as_deref(), &reason)
                .await?
        }
    };
    let next = match decided.status {
        CompensationStatus::Proposed => {
            format!(", with {} of {} approvals", decided.approvers.len(), decided.needed)
        }
        CompensationStatus::Approved if reconciler.jobs().all(|(name, _)| name != decided.job) => {
            format!(
                "; the job {} is not configured here, and only a process that has it will make it",
                decided.job
            )
        }
        CompensationStatus::Approved => "; `serve`, `reconcile` or `compensations run` will make it".into(),
        _ => String::new(),
    };
    format.print(&decided, format!("compensation {} is {}{next}", decided.id, decided.status))
}
