//! `evenkeel status`.

use std::fmt::Write;

use anyhow::Result;
use evenkeel_consumer::DeadLetters;
use evenkeel_outbox::Messages;
use evenkeel_store::Lease;
use jiff::Timestamp;
use serde_json::json;

use crate::{compare::printable, settings::Settings};

pub(crate) async fn run(settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let outbox = Messages::new(&database).backlog().await?;
    let mut leaders = Lease::holders(&database).await?;
    leaders.retain(|(lease, _)| !lease.starts_with(evenkeel_idgen::LEASE_PREFIX));
    let counts = DeadLetters::new(&database).counts().await?;

    let (pending, scheduled, held, failed) = (outbox.pending, outbox.scheduled, outbox.held, outbox.failed);
    let mut text = format!("outbox: {pending} pending, {scheduled} scheduled, {held} held, {failed} failed");
    if let Some(oldest) = outbox.oldest_pending {
        write!(
            text,
            "; the oldest has waited {} s",
            Timestamp::now().duration_since(oldest).as_secs().max(0)
        )?;
    }
    if leaders.is_empty() {
        text += "\nno relay is running";
    }
    for (lease, holder) in &leaders {
        write!(text, "\n{}: led by {}", printable(lease), printable(holder))?;
    }
    for (consumer, state, count) in &counts {
        write!(text, "\nconsumer {}: {count} {}", printable(consumer), state.name())?;
    }
    let leaders: Vec<_> =
        leaders.iter().map(|(lease, holder)| json!({ "lease": lease, "holder": holder })).collect();
    let consumers: Vec<_> = counts
        .iter()
        .map(|(consumer, state, count)| json!({ "consumer": consumer, "status": state, "count": count }))
        .collect();
    settings.format.print(&json!({ "outbox": outbox, "leaders": leaders, "consumers": consumers }), text)
}
