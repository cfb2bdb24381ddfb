//! A message's error or key may spell out a masked value, which only its payload and headers can tell.

use evenkeel_consumer::{DeadLetter, DeadLetterFilter, DeadLetters, State};
use evenkeel_outbox::{Filter, MessageStatus, Messages, Status};
use evenkeel_store::{Result, held::Group};
use serde_json::{Map, Value, json};

use crate::{
    Dashboard,
    mask::{CONTEXT, HIDDEN},
};

const GROUPS: usize = 50;

/// A message, with what the mask must know of it.
pub(super) async fn message(dashboard: &Dashboard, message: &MessageStatus) -> Result<Value> {
    let mut shown = json!(message);
    if dashboard.mask.is_on()
        && let Some(record) = Messages::new(&dashboard.database).contents(message).await?.iter().next()
    {
        let headers = record.headers.and_then(|text| serde_json::from_str::<Value>(text).ok());
        shown[CONTEXT] = dashboard.mask.context(headers.unwrap_or_default(), record.payload);
    }
    Ok(shown)
}

/// The same for a dead letter.
pub(super) async fn letter(dashboard: &Dashboard, letter: &DeadLetter) -> Result<Value> {
    let mut shown = json!(letter);
    if dashboard.mask.is_on() {
        let received = DeadLetters::new(&dashboard.consumers).message(letter).await?;
        let text =
            |(name, value): (&str, Option<&[u8]>)| (name.into(), json!(value.map(String::from_utf8_lossy)));
        let headers: Map<_, _> = received.headers().map(text).collect();
        shown[CONTEXT] = dashboard.mask.context(headers.into(), received.payload());
    }
    Ok(shown)
}

/// The relay's or the consumers' most frequent errors, each with its real text.
pub(super) async fn groups(dashboard: &Dashboard, of_consumers: bool) -> Result<Vec<(Group, String)>> {
    let groups = match of_consumers {
        true => DeadLetters::new(&dashboard.consumers).failures(GROUPS).await?,
        false => Messages::new(&dashboard.database).failures(GROUPS).await?,
    };
    let mut shown = Vec::new();
    for mut group in groups {
        let real = group.error.clone();
        if dashboard.mask.is_on() {
            // Without an example, which has just been settled, nothing tells what to hide.
            let Some(mut example) = example(dashboard, &group, of_consumers).await? else { continue };
            dashboard.mask.apply(&mut example);
            if let (Some(error), Some(id)) =
                (example["error"].as_str().filter(|it| *it != real), example["id"].as_str())
            {
                // The id keeps apart the groups that differ only in what is hidden.
                group.error = format!("{error} (as in message {id})");
            }
        }
        shown.push((group, real));
    }
    Ok(shown)
}

async fn example(dashboard: &Dashboard, group: &Group, of_consumers: bool) -> Result<Option<Value>> {
    let error = Some(group.error.clone());
    if of_consumers {
        let (consumer, states) = (Some(group.owner.clone()), vec![State::Parked, State::Retrying]);
        let filter = DeadLetterFilter { consumer, states, error, ..DeadLetterFilter::default() };
        let Some(found) = DeadLetters::new(&dashboard.consumers).list(&filter, None, 1).await?.pop() else {
            return Ok(None);
        };
        return letter(dashboard, &found).await.map(Some);
    }
    let filter = Filter { error, ..Filter::status(Status::Failed) };
    let Some(found) = Messages::new(&dashboard.database).list(&filter, None, 1).await?.pop() else {
        return Ok(None);
    };
    message(dashboard, &found).await.map(Some)
}

/// The error that a caller means, who may have seen it only masked.
pub(super) async fn real(
    dashboard: &Dashboard,
    shown: Option<&str>,
    of_consumers: bool,
) -> Result<Option<String>> {
    let Some(shown) = shown.filter(|it| it.contains(HIDDEN)) else { return Ok(shown.map(Into::into)) };
    let group = groups(dashboard, of_consumers).await?.into_iter().find(|(group, _)| group.error == shown);
    Ok(Some(group.map_or_else(|| shown.into(), |(_, real)| real)))
}
