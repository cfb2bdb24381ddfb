//! Retrying, discarding and replaying messages, in the dashboard's own database and on every shard.

use evenkeel_consumer::{DeadLetterFilter, DeadLetters};
use evenkeel_ops::Act;
use evenkeel_outbox::{Decision, Filter, Messages};
use evenkeel_store::{Error, Result, Seen};
use serde_json::{Value, json};

use super::messages::{filter, letter_filter};
use crate::operation::Call;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    Outbox(Decision),
    Replay,
    DeadLetters(Decision),
}

/// Makes a change in every place, and adds the counts up. A shard that is down stops no other, and is reported.
pub(super) async fn decide(call: Call, change: Change) -> Result<Value> {
    let ids = chosen(&call, change)?;
    let is_dry_run = call.get::<Option<bool>>("dry_run")? == Some(true);
    let seen = call.seen()?;
    let mut failure = None;

    // All places are looked at before any is changed, and each is then held to its own part of what was seen.
    let mut parts = Vec::new();
    for place in call.dashboard.places().await? {
        let call = call.at(place);
        for id in &ids {
            if !is_dry_run && seen.is_none() {
                parts.push((call.clone(), id, None));
                continue;
            }
            match change.preview(&call, id).await {
                Ok(part) => parts.push((call.clone(), id, Some(part))),
                Err(error) => {
                    failure = Some((call.dashboard.place_name().to_owned(), error));
                    break;
                }
            }
        }
    }
    let found: Seen = parts.iter().filter_map(|(_, _, part)| *part).sum();
    let verdict = found.check(seen, "the set of messages");
    if is_dry_run || verdict.is_err() {
        failure.map_or(verdict, |(_, error)| Err(error))?;
        return Ok(json!({ "count": found.count(), "seen": found }));
    }

    let mut count = 0;
    for (call, id, part) in parts {
        let place = call.dashboard.place_name();
        if failure.as_ref().is_none_or(|(failed, _)| failed != place) {
            match change.make(&call, id, part).await {
                Ok(changed) => count += changed,
                Err(error) => failure = Some((place.to_owned(), error)),
            }
        }
    }
    match failure {
        Some((name, error)) if count > 0 => {
            tracing::warn!("{} failed on the shard {name}: {error}", change.action());
            Err(Error::Conflict(format!(
                "it failed on the shard {name}; messages changed on the others: {count}"
            )))
        }
        Some((_, error)) => Err(error),
        None => Ok(json!({ "count": count })),
    }
}

/// Each id, or one `None` for all that match. A forgotten parameter must not mean everything.
fn chosen(call: &Call, change: Change) -> Result<Vec<Option<String>>> {
    let needs_consumer = change == Change::DeadLetters(Decision::Discard) && call.text("consumer").is_none();
    let mistake = match (call.get::<Option<Vec<_>>>("ids")?, call.get("all")?) {
        (Some(_), Some(true)) => "give `ids` or `all`, not both",
        (None, Some(true)) => return Ok(vec![None]),
        (Some(_), _) if needs_consumer => "several consumers may hold one message, so name the `consumer`",
        (Some(ids), _) => return Ok(ids),
        (None, _) => "select some messages: give `ids`, or `all` for all that match",
    };
    Err(Error::Invalid(mistake.into()))
}

impl Change {
    fn action(self) -> &'static str {
        match self {
            Self::Outbox(Decision::Retry) => "messages.retry",
            Self::Outbox(Decision::Discard) => "messages.discard",
            Self::Replay => "messages.replay",
            Self::DeadLetters(Decision::Retry) => "dead_letters.retry",
            Self::DeadLetters(Decision::Discard) => "dead_letters.discard",
        }
    }

    async fn in_outbox(self, call: &Call, id: &Option<String>) -> Result<Filter> {
        let filter = filter(call, id.clone()).await?;
        Ok(if self == Self::Outbox(Decision::Discard) { filter.failed_by_default() } else { filter })
    }

    async fn preview(self, call: &Call, id: &Option<String>) -> Result<Seen> {
        let messages = Messages::new(&call.dashboard.outbox);
        match self {
            Self::Outbox(decision) => messages.preview(&self.in_outbox(call, id).await?, decision).await,
            Self::Replay => messages.preview_replay(&self.in_outbox(call, id).await?).await,
            Self::DeadLetters(decision) => {
                let filter = letter_filter(call, id.clone()).await?;
                DeadLetters::new(&call.dashboard.consumers).preview(&filter, decision).await
            }
        }
    }

    /// The audit log is shown too, so it gets the error as it was given, which may be masked.
    async fn make(self, call: &Call, id: &Option<String>, seen: Option<Seen>) -> Result<u64> {
        let Call { dashboard, user, .. } = call;
        let act = |given: Value| {
            Act::on_messages(user, self.action(), id.as_deref(), &given).reason(call.text("reason"))
        };
        if let Self::DeadLetters(decision) = self {
            let letters = DeadLetters::new(&dashboard.consumers).expecting(seen);
            let filter = letter_filter(call, id.clone()).await?;
            let act = act(json!(DeadLetterFilter { error: call.get("error")?, ..filter.clone() }));
            return match decision {
                Decision::Retry => act.around(&dashboard.database, letters.retry(&filter)).await,
                Decision::Discard => act.around(&dashboard.database, letters.discard(&filter)).await,
            };
        }
        let messages = Messages::new(&dashboard.outbox).expecting(seen);
        let filter = self.in_outbox(call, id).await?;
        let act = act(json!(Filter { error: call.get("error")?, ..filter.clone() }));
        match self {
            Self::Outbox(Decision::Retry) => act.around(&dashboard.database, messages.retry(&filter)).await,
            Self::Outbox(Decision::Discard) => {
                act.around(&dashboard.database, messages.discard(&filter)).await
            }
            _ => act.around(&dashboard.database, messages.replay(&filter)).await,
        }
    }
}
