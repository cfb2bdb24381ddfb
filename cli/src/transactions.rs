//! `evenkeel transactions`.

use anyhow::Result;
use evenkeel_coordinator::{Moment, Status, Transaction, Transactions};
use serde_json::json;

use crate::{
    output::count,
    paging::Paging,
    selection::{AsSeen, Preview},
    settings::Settings,
    terminal::printable,
    users,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lists transactions, newest first
    List {
        /// One of running, committed, aborted and stuck
        #[arg(long)]
        status: Option<Status>,
        #[command(flatten)]
        paging: Paging<String>,
    },
    /// Shows one, with its timeline
    Show {
        /// Its id
        id: String,
    },
    /// Gives stuck ones their attempts anew
    Retry {
        /// Its id
        #[arg(required_unless_present = "all")]
        id: Option<String>,
        /// All that are stuck
        #[arg(long, conflicts_with = "id")]
        all: bool,
        #[command(flatten)]
        preview: Preview,
    },
    /// Records that a stuck call was done by hand; needs EVENKEEL_TOKEN
    Complete(Decision),
    /// Aborts one that is not decided yet; needs EVENKEEL_TOKEN
    Abort(Decision),
}

#[derive(clap::Args)]
pub(crate) struct Decision {
    /// Its id
    id: String,
    /// Why, for the audit log
    #[arg(long)]
    reason: String,
    #[command(flatten)]
    as_seen: AsSeen,
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let (desk, format) = (Transactions::new(&database), settings.format);
    let transaction = match command {
        Command::List { status, paging } => {
            let list = async |before: Option<String>, size| desk.list(status, before.as_deref(), size).await;
            let columns = ["id", "mode", "status", "phase", "created_at", "seen", "error"];
            return paging.print(format, &columns, |it: &Transaction| it.id.clone(), list).await;
        }
        Command::Show { id } => desk.get(&id).await?,
        Command::Retry { id: Some(id), preview, .. } => {
            if !preview.allows(format, "transaction", async { Ok(desk.get(&id).await?.seen) }).await? {
                return Ok(());
            }
            desk.expecting(preview.as_seen.seen).retry(&users::operator(&database).await?, &id).await?
        }
        Command::Retry { id: None, preview, .. } => {
            if !preview.allows(format, "transaction", desk.stuck()).await? {
                return Ok(());
            }
            let retried =
                desk.expecting(preview.as_seen.seen).retry_all(&users::operator(&database).await?).await?;
            return format
                .print(&json!({ "retried": retried }), format!("{} retried", count(retried, "transaction")));
        }
        Command::Complete(Decision { id, reason, as_seen }) => {
            desk.expecting(as_seen.seen).complete(&users::person(&database).await?, &id, &reason).await?
        }
        Command::Abort(Decision { id, reason, as_seen }) => {
            desk.expecting(as_seen.seen).abort(&users::person(&database).await?, &id, &reason).await?
        }
    };
    format.print(&transaction, words(&transaction))
}

fn words(transaction: &Transaction) -> String {
    let Transaction { id, mode, status, phase, reason, created_at, seen, irreversible, timeline, .. } =
        transaction;
    let moment = |Moment { at, what, times, step, op, note, .. }: &Moment| {
        let call = step.zip(*op).map(|(step, op)| format!("step {step} {op}: ")).unwrap_or_default();
        let times = if *times > 1 { format!(", {times} times") } else { String::new() };
        format!("{at:.0}  {call}{what}{times}  {}", printable(note)).trim_end().to_owned()
    };
    let phase = if phase.name() == status.name() { String::new() } else { format!(" ({phase})") };
    let head = [format!("{mode} {} is {status}{phase}", printable(id)), format!("{created_at:.0}  started")];
    let hint =
        (*status == Status::Stuck).then(|| format!("To decide about exactly this call, add --seen {seen}"));
    let reason = reason.as_ref().map(|reason| format!("Why it aborts: {}", printable(reason)));
    let warnings = irreversible
        .iter()
        .map(|step| format!("Step {step} cannot be undone, so an abort leaves it in effect"));
    head.into_iter()
        .chain(timeline.iter().map(moment))
        .chain(reason)
        .chain(warnings)
        .chain(hint)
        .collect::<Vec<_>>()
        .join("\n")
}
