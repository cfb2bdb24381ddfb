//! `evenkeel messages`.

use anyhow::{Context, Result, bail};
use evenkeel_consumer::{DeadLetterFilter, DeadLetters};
use evenkeel_ops::Act;
use evenkeel_outbox::{Filter, MessageStatus, Messages, Status};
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

impl Change {
    fn filter(self) -> Result<Filter> {
        self.target.ensure_chosen(self.status.is_some())?;
        Ok(filter(self.status, self.target.id, self.target.matching))
    }
}

fn filter(status: Option<Status>, id: Option<String>, matching: Matching) -> Filter {
    let Matching { topic, key, error, since, until } = matching;
    Filter { status, id, topic, key, error, since, until }
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let shard = settings.chosen_shard(&database).await?;
    let (messages, format, by) = (Messages::new(&shard), settings.format, users::operator(&database).await?);
    let act = |action, filter: &Filter| Act::on_messages(&by, action, filter.id.as_deref(), filter);
    let (done, applies_to, changed, filter) = match command {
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
        Command::Retry(change) => {
            let filter = change.filter()?;
            (
                "retried",
                "failed",
                act("messages.retry", &filter).around(&database, messages.retry(&filter)).await?,
                filter,
            )
        }
        Command::Discard(change) => {
            let filter = change.filter()?.failed_by_default();
            (
                "discarded",
                "failed, held or scheduled",
                act("messages.discard", &filter).around(&database, messages.discard(&filter)).await?,
                filter,
            )
        }
        Command::Replay(change) => {
            let filter = change.filter()?;
            (
                "replayed",
                "published",
                act("messages.replay", &filter).around(&database, messages.replay(&filter)).await?,
                filter,
            )
        }
    };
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
