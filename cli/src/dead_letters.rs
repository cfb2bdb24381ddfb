//! `evenkeel dead-letters`.

use anyhow::{Result, bail, ensure};
use evenkeel_consumer::{DeadLetter, DeadLetterFilter, DeadLetters, Decision, Progress, State};
use evenkeel_ops::Act;
use serde_json::json;

use crate::{
    output::count,
    paging::Paging,
    selection::{Matching, Target},
    settings::Settings,
    users,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lists what consumers gave up on, newest first
    List {
        /// Also those that are still being retried, and those that wait behind them
        #[arg(long, conflicts_with = "status")]
        all: bool,
        #[command(flatten)]
        owner: Owner,
        #[command(flatten)]
        matching: Matching,
        #[command(flatten)]
        paging: Paging,
    },
    /// Shows one, with its payload and its failures
    Show {
        /// The message's id
        id: String,
        #[command(flatten)]
        owner: Owner,
    },
    /// Has them handled now, with all their attempts again
    Retry(Change),
    /// Gives them up, so that the messages behind them go on
    Discard(Change),
}

#[derive(clap::Args)]
pub(crate) struct Owner {
    /// Only this consumer's
    #[arg(long, value_name = "NAME")]
    consumer: Option<String>,
    /// One of parked, retrying, held and discarded [default: parked]
    #[arg(long, value_parser = state)]
    status: Option<State>,
}

#[derive(clap::Args)]
pub(crate) struct Change {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    owner: Owner,
}

fn state(name: &str) -> Result<State, &'static str> {
    let known = name.parse().ok().filter(|state| *state != State::Scheduled);
    known.ok_or("a status is one of parked, retrying, held and discarded")
}

/// Without `--status`, it has the `default` states.
fn filter(owner: Owner, id: Option<String>, matching: Matching, default: &[State]) -> DeadLetterFilter {
    let Matching { topic, key, error, since, until } = matching;
    let states = owner.status.map_or_else(|| default.to_vec(), |state| vec![state]);
    DeadLetterFilter { states, consumer: owner.consumer, id, topic, key, error, since, until }
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let shard = settings.chosen_shard(&database).await?;
    let (letters, format) = (DeadLetters::new(&shard), settings.format);
    let (decision, done, change) = match command {
        Command::List { all, owner, matching, paging } => {
            let filter = filter(owner, None, matching, if all { &DeadLetterFilter::WAITING } else { &[] });
            let list = async |before, size| letters.list(&filter, before, size).await;
            let columns = ["id", "consumer", "topic", "key", "status", "attempts", "error"];
            return paging.print(format, &columns, |letter: &DeadLetter| letter.place, list).await;
        }
        Command::Show { id, owner } => {
            for letter in find(&letters, &filter(owner, Some(id), Matching::default(), State::ALL)).await? {
                let message = letters.message(&letter).await?;
                let headers = message
                    .headers()
                    .map(|(name, value)| (name.into(), json!(value.map(String::from_utf8_lossy))));
                format.print_message(
                    &letter,
                    serde_json::Value::Object(headers.collect()),
                    message.payload(),
                )?;
            }
            return Ok(());
        }
        Command::Retry(change) => (Decision::Retry, "retried", change),
        Command::Discard(change) => (Decision::Discard, "discarded", change),
    };
    let Change { target, owner } = change;
    target.ensure_chosen(owner.consumer.is_some() || owner.status.is_some())?;
    let default: &[State] = if target.id.is_some() { &DeadLetterFilter::WAITING } else { &[] };
    let filter = filter(owner, target.id, target.matching, default);
    if let Some(id) = &filter.id {
        let found = find(&letters, &filter).await?;
        let others = found.iter().any(|letter| letter.consumer != found[0].consumer);
        ensure!(
            decision == Decision::Retry || !others,
            "several consumers hold {id}: name one with --consumer"
        );
    }
    if !target.preview.allows(format, "message", letters.preview(&filter, decision)).await? {
        return Ok(());
    }
    let letters = letters.expecting(target.preview.as_seen.seen);
    let by = users::operator(&database).await?;
    let act = |action| Act::on_messages(&by, action, filter.id.as_deref(), &filter);
    let changed = match decision {
        Decision::Retry => act("dead_letters.retry").around(&database, letters.retry(&filter)).await?,
        Decision::Discard => act("dead_letters.discard").around(&database, letters.discard(&filter)).await?,
    };
    if let (0, Some(id)) = (changed, &filter.id) {
        bail!("{id} was not {done}: it has not failed itself, or has just been settled");
    }
    if let (0, Some(name)) = (changed, &filter.consumer) {
        let known = Progress::new(&shard).positions().await?.iter().any(|it| it.consumer == *name);
        ensure!(known, "no consumer named {name:?} has run on this database");
    }
    format.print(&json!({ done: changed }), format!("{} {done}", count(changed, "message")))
}

async fn find(letters: &DeadLetters, filter: &DeadLetterFilter) -> Result<Vec<DeadLetter>> {
    let found = letters.list(filter, None, 100).await?;
    ensure!(!found.is_empty(), "no dead letter has the id {:?}", filter.id.as_deref().unwrap_or_default());
    Ok(found)
}
