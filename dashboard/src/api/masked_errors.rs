//! A message's error or key may spell out a masked value, which only its payload and headers can tell.

use evenkeel_consumer::{DeadLetter, DeadLetterFilter, DeadLetters, Received, State};
use evenkeel_outbox::{Filter, MessageStatus, Messages, Status};
use evenkeel_store::{Record, Result, held::Group};
use serde_json::{Value, json};

use crate::{Dashboard, mask::CONTEXT};

const GROUPS: usize = 50;
/// What follows a masked error, before the id of a message that has it. That keeps apart the groups that differ only
/// in what is hidden.
const AS_IN: &str = " · as in message ";

pub(super) fn headers(record: &Record<'_>) -> Value {
    record.headers.and_then(|text| serde_json::from_str(text).ok()).filter(Value::is_object).into()
}

pub(super) fn received_headers(received: &Received) -> Value {
    received.headers().map(|(name, value)| (name, json!(value.map(String::from_utf8_lossy)))).collect()
}

/// A message, with what the mask must know of it.
pub(super) async fn message(dashboard: &Dashboard, message: &MessageStatus) -> Result<Value> {
    let mut shown = json!(message);
    if dashboard.mask.is_on()
        && let Some(record) = Messages::new(&dashboard.outbox).contents(message).await?.iter().next()
    {
        shown[CONTEXT] = dashboard.mask.context(headers(&record), record.payload);
    }
    Ok(shown)
}

/// The same for a dead letter.
pub(super) async fn letter(dashboard: &Dashboard, letter: &DeadLetter) -> Result<Value> {
    let mut shown = json!(letter);
    if dashboard.mask.is_on() {
        let received = DeadLetters::new(&dashboard.consumers).message(letter).await?;
        shown[CONTEXT] = dashboard.mask.context(received_headers(&received), received.payload());
    }
    Ok(shown)
}

/// The relay's or the consumers' most frequent errors.
pub(super) async fn groups(dashboard: &Dashboard, of_consumers: bool) -> Result<Vec<Group>> {
    let groups = match of_consumers {
        true => DeadLetters::new(&dashboard.consumers).failures(GROUPS).await?,
        false => Messages::new(&dashboard.outbox).failures(GROUPS).await?,
    };
    let mut shown = Vec::new();
    for mut group in groups {
        if dashboard.mask.is_on() {
            let found = examples(dashboard, None, Some(&group.error), of_consumers).await?.pop();
            // Without an example, which has just been settled, nothing tells what to hide.
            let Some(example) = found else { continue };
            group.error = label(dashboard, example).await?;
        }
        shown.push(group);
    }
    Ok(shown)
}

async fn label(dashboard: &Dashboard, mut example: Value) -> Result<String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let real = text(&example["error"]);
    dashboard.mask.add_contexts(&mut example).await?;
    dashboard.mask.apply(&mut example);
    Ok(match text(&example["error"]) {
        shown if shown == real => real,
        shown => format!("{shown}{AS_IN}{}", text(&example["id"])),
    })
}

/// The failed messages with this id or error. Only several consumers can have more than one of an id.
async fn examples(
    dashboard: &Dashboard,
    id: Option<&str>,
    error: Option<&str>,
    of_consumers: bool,
) -> Result<Vec<Value>> {
    let (limit, id, error, mut found) =
        (if id.is_some() { GROUPS } else { 1 }, id.map(Into::into), error.map(Into::into), Vec::new());
    if of_consumers {
        let filter = DeadLetterFilter {
            id,
            error,
            states: vec![State::Parked, State::Retrying],
            ..DeadLetterFilter::default()
        };
        for it in DeadLetters::new(&dashboard.consumers).list(&filter, None, limit).await? {
            found.push(letter(dashboard, &it).await?);
        }
    } else {
        let filter = Filter { id, error, ..Filter::status(Status::Failed) };
        for it in Messages::new(&dashboard.outbox).list(&filter, None, limit).await? {
            found.push(message(dashboard, &it).await?);
        }
    }
    Ok(found)
}

/// The error that a caller means, who may have seen it only masked.
pub(super) async fn real(
    dashboard: &Dashboard,
    shown: Option<&str>,
    of_consumers: bool,
) -> Result<Option<String>> {
    if let Some((_, id)) = shown.and_then(|it| it.split_once(AS_IN)) {
        for example in examples(dashboard, Some(id), None, of_consumers).await? {
            let real = example["error"].as_str().map(Into::into);
            if shown == Some(&label(dashboard, example).await?) {
                return Ok(real);
            }
        }
    }
    Ok(shown.map(Into::into))
}
