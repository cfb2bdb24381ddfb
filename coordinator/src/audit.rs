//! The audit log's entries for what users start and decide. They commit with the write, and share one statement.

use std::time::Duration;

use evenkeel_ops::User;
use evenkeel_store::{Insert, Result, Tx};
use serde_json::json;

use crate::record::Record;

/// Who asks for a write, and what the audit log calls it.
#[derive(Clone, Debug)]
pub(crate) struct Author {
    name: String,
    action: &'static str,
}

impl Author {
    pub(crate) fn of(user: Option<&User>, action: &'static str) -> Option<Self> {
        user.map(|user| Self { name: user.name().into(), action })
    }
}

/// Writes an entry for each of these records that has an author. It names no payload, which may hold secrets.
pub(crate) async fn record(tx: &mut Tx<'_>, records: &[&Record]) -> Result<()> {
    let authored: Vec<_> = records.iter().filter_map(|it| Some((it.author.as_ref()?, it))).collect();
    if authored.is_empty() {
        return Ok(());
    }
    let state = |Record { plan, progress, .. }: &Record| {
        let topics: Vec<_> = plan.publish.iter().map(|publication| &publication.topic).collect();
        json!({ "mode": plan.mode, "status": progress.status(), "phase": progress.phase, "topics": topics })
    };
    let entries = Insert::into("evenkeel_audit")
        .converted("at", "{now + ?}", authored.iter().map(|_| Duration::ZERO))
        .column("actor", authored.iter().map(|(author, _)| &author.name))
        .column("action", authored.iter().map(|(author, _)| author.action))
        .column("subject", authored.iter().map(|(_, record)| format!("transaction {}", record.id())))
        .column("state_after", authored.iter().map(|(_, record)| state(record).to_string()));
    entries.execute(tx).await.map(drop)
}
