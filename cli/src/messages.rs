//! `evenkeel messages`.

use anyhow::{Context, Result, bail};
use evenkeel_consumer::{DeadLetterFilter, DeadLetters};
use evenkeel_ops::Act;
use evenkeel_outbox::{Decision, Filter, MessageStatus, Messages, Status};
use futures_util::FutureExt;
use serde_json::{Value, json};

use crate::{
    output::{Format, count},
    paging::Paging,
    selection::{Matching, Target},
    settings::Settings,
    terminal::printable,
    users,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lists messages, newest first
    List {
        /// One of scheduled, pending, published, held, failed and discarded
        #[arg(long)]
        status: Option<Status>,
        #[command(flatten)]
        matching: Matching,
        #[command(flatten)]
        paging: Paging,
    },
    /// Shows one message, with its payload and its failures
    Show {
        /// The message's id
        id: String,
    },
    /// Has the relay try failed messages now
    Retry(Change),
    /// Gives up failed or held messages, or cancels scheduled ones. By filter, only failed ones unless --status is given
    Discard(Change),
    /// Publishes messages again, with their ids, so that consumers that have them skip them
    Replay(Change),
}

#[derive(clap::Args)]
pub(crate) struct Change {
    #[command(flatten)]
    target: Target,
    /// Only those with this status
    #[arg(long)]
    status: Option<Status>,
}

fn filter(status: Option<Status>, id: Option<String>, matching: Matching) -> Filter {
    let Matching { topic, key, error, since, until } = matching;
    Filter { status, id, topic, key, error, since, until }
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let shard = settings.chosen_shard(&database).await?;
    let messages = Messages::new(&shard);
    let format = settings.format;
    // A replay is the one change that is no decision about a message that was set aside.
    let (decision, Change { target, status }) = match command {
        Command::List { status, matching, paging } => {
            let filter = filter(status, None, matching);
            let list = async |before, size| messages.list(&filter, before, size).await;
            let columns = ["id", "topic", "key", "status", "created_at", "error"];
            return paging.print(format, &columns, |message: &MessageStatus| message.seq, list).await;
        }
        Command::Show { id } => {
            show(&messages, &id, format).await?;
            return point_to_dead_letters(&DeadLetters::new(shard), &id).await;
        }
        Command::Retry(change) => (Some(Decision::Retry), change),
        Command::Discard(change) => (Some(Decision::Discard), change),
        Command::Replay(change) => (None, change),
    };
    target.ensure_chosen(status.is_some())?;
    let mut filter = filter(status, target.id, target.matching);
    if decision == Some(Decision::Discard) {
        filter = filter.failed_by_default();
    }
    let found = async {
        match decision {
            Some(decision) => messages.preview(&filter, decision).await,
            None => messages.preview_replay(&filter).await,
        }
    };
    if !target.preview.allows(format, "message", found).await? {
        return Ok(());
    }
    let messages = messages.expecting(target.preview.as_seen.seen);
    let (action, done, applies_to, change) = match decision {
        Some(Decision::Retry) => ("messages.retry", "retried", "failed", messages.retry(&filter).boxed()),
        Some(Decision::Discard) => {
            ("messages.discard", "discarded", "failed, held or scheduled", messages.discard(&filter).boxed())
        }
        None => ("messages.replay", "replayed", "published", messages.replay(&filter).boxed()),
    };
    let by = users::operator(&database).await?;
    let changed =
        Act::on_messages(&by, action, filter.id.as_deref(), &filter).around(&database, change).await?;
    if let (0, Some(id)) = (changed, &filter.id) {
        bail!("{id} is {}, and only a {applies_to} message can be {done}", find(&messages, id).await?.status);
    }
    format.print(&json!({ done: changed }), format!("{} {done}", count(changed, "message")))
}

async fn find(messages: &Messages, id: &str) -> Result<MessageStatus> {
    let found = messages.get(id).await?;
    found.with_context(|| {
        format!("no message has the id {id:?}: it was never committed, or retention has removed it")
    })
}

async fn show(messages: &Messages, id: &str, format: Format) -> Result<()> {
    let message = find(messages, id).await?;
    let contents = messages.contents(&message).await?;
    let record = contents.iter().next().context("retention has just removed the message")?;
    let headers = record.headers.map(|text| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text)));
    format.print_message(&message, json!(headers), record.payload)
}

/// "Published" would otherwise read as if all were well.
async fn point_to_dead_letters(letters: &DeadLetters, id: &str) -> Result<()> {
    let waiting = DeadLetterFilter { states: DeadLetterFilter::WAITING.into(), ..DeadLetterFilter::id(id) };
    for letter in letters.list(&waiting, None, 100).await? {
        let note = format!(
            "the consumer {} has not handled it; see `evenkeel dead-letters show {id}`",
            letter.consumer
        );
        eprintln!("note: {}", printable(&note));
    }
    Ok(())
}
