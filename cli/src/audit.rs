//! `evenkeel audit`.

use anyhow::Result;
use evenkeel_ops::{AuditEntry, AuditFilter, AuditLog};
use evenkeel_store::Length;
use jiff::Timestamp;
use serde_json::json;

use crate::{paging::Paging, selection::instant, settings::Settings, users};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lists what people did, newest first. JSON has each subject as it was before and after
    List {
        /// Only this person's entries
        #[arg(long, value_name = "NAME")]
        actor: Option<String>,
        /// Only this action, such as compensation.approve
        #[arg(long)]
        action: Option<String>,
        /// Only this subject, such as "compensation 12"
        #[arg(long)]
        subject: Option<String>,
        /// Only from then on: 2027-01-31T09:00Z, a date in UTC, or an age such as 2h
        #[arg(long, value_name = "TIME", value_parser = instant)]
        since: Option<Timestamp>,
        /// Only before then
        #[arg(long, value_name = "TIME", value_parser = instant)]
        until: Option<Timestamp>,
        #[command(flatten)]
        paging: Paging,
    },
    /// Removes old entries, which are otherwise kept for good. Connect as the tables' owner
    Prune {
        /// At least 366d
        #[arg(long, value_name = "AGE")]
        older_than: Length,
    },
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let log = AuditLog::new(&database);
    match command {
        Command::List { actor, action, subject, since, until, paging } => {
            let filter = AuditFilter { actor, action, subject, since, until };
            let list = async |before, size| log.list(&filter, before, size).await;
            paging
                .print(
                    settings.format,
                    &["at", "actor", "action", "subject", "reason"],
                    |it: &AuditEntry| it.id,
                    list,
                )
                .await
        }
        Command::Prune { older_than } => {
            let removed = log.prune(&users::operator(&database).await?, older_than.0).await?;
            settings.format.print(&json!({ "removed": removed }), format!("entries removed: {removed}"))
        }
    }
}
