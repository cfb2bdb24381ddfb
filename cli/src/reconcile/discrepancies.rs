//! `evenkeel discrepancies`.

use anyhow::Result;
use evenkeel_reconciler::{Discrepancy, DiscrepancyFilter, DiscrepancyStatus, Kind};

use super::words;
use crate::{output::count, paging::Paging, selection::AsSeen, settings::Settings, users};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lists discrepancies, newest first
    List {
        /// Only this job's
        #[arg(long, value_name = "NAME")]
        job: Option<String>,
        /// One of waiting, open, resolved and ignored
        #[arg(long)]
        status: Option<DiscrepancyStatus>,
        /// One of only_left, only_right, mismatch and duplicate
        #[arg(long)]
        kind: Option<Kind>,
        /// Only this key's; several values are joined by commas
        #[arg(long, allow_hyphen_values = true)]
        key: Option<String>,
        /// Only those of this period
        #[arg(long, value_name = "DATE")]
        date: Option<String>,
        /// Only this person's
        #[arg(long, value_name = "NAME")]
        assignee: Option<String>,
        #[command(flatten)]
        paging: Paging,
    },
    /// Shows one, with both sides and its timeline
    Show {
        /// The discrepancy's number
        id: i64,
    },
    /// Accepts one as it is. Unless its amount is small, others must approve that. Needs EVENKEEL_TOKEN
    Ignore(Decision),
    /// Takes back ignoring one, or its write-off. Needs EVENKEEL_TOKEN
    Reopen(Decision),
    /// Adds a comment to one
    Comment {
        /// The discrepancy's number
        id: i64,
        /// The comment
        text: String,
    },
    /// Gives one to a person
    Assign {
        /// The discrepancy's number
        id: i64,
        /// Their name [default: nobody]
        name: Option<String>,
    },
}

#[derive(clap::Args)]
pub(crate) struct Decision {
    /// The discrepancy's number
    id: i64,
    /// Why, for the audit log
    #[arg(long)]
    reason: String,
    #[command(flatten)]
    as_seen: AsSeen,
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let (desk, format) = (settings.reconciler(&database)?.desk(), settings.format);
    match command {
        Command::List { job, status, kind, key, date, assignee, paging } => {
            let filter = DiscrepancyFilter {
                job,
                status,
                kind,
                key,
                period: date,
                assignee,
                ..DiscrepancyFilter::default()
            };
            let list = async |before, size| desk.discrepancies(&filter, before, size).await;
            let columns = ["id", "job", "period", "kind", "key", "status", "amount", "currency", "assignee"];
            paging.print(format, &columns, |it: &Discrepancy| it.id, list).await
        }
        Command::Show { id } => {
            let dossier = desk.discrepancy(id).await?;
            format.print(&dossier, words::dossier(&dossier)?)
        }
        Command::Ignore(Decision { id, reason, as_seen }) => {
            let ignored = desk
                .expecting(as_seen.seen)
                .ignore(&users::person(&database).await?, id, None, &reason)
                .await?;
            let text = match &ignored.write_off {
                None => format!("discrepancy {id} is ignored"),
                Some(it) => format!(
                    "that is a write-off: compensation {} needs {} from others first",
                    it.id,
                    count(it.needed.cast_unsigned(), "approval")
                ),
            };
            format.print(&ignored, text)
        }
        Command::Reopen(Decision { id, reason, as_seen }) => {
            let reopened =
                desk.expecting(as_seen.seen).reopen(&users::person(&database).await?, id, &reason).await?;
            format.print(&reopened, format!("discrepancy {id} is open again"))
        }
        Command::Comment { id, text } => {
            format.print(&desk.comment(&users::operator(&database).await?, id, &text).await?, "commented")
        }
        Command::Assign { id, name } => {
            let assigned = desk.assign(&users::operator(&database).await?, id, name.as_deref()).await?;
            format.print(
                &assigned,
                format!(
                    "discrepancy {id} is assigned to {}",
                    assigned.assignee.as_deref().unwrap_or("nobody")
                ),
            )
        }
    }
}
