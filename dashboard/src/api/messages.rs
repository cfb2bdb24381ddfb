//! The outbox and the dead letters.

use evenkeel_consumer::{DeadLetterFilter, DeadLetters, Progress, State};
use evenkeel_ops::Role;
use evenkeel_outbox::{Decision, Filter, Messages};
use evenkeel_store::{Error, Result, held::Group, quoted};
use serde_json::{Value, json};

use super::{
    decisions::{Change, decide},
    masked_errors as masked,
};
use crate::{
    Dashboard,
    operation::{Call, Operation},
    param::{Param, boolean, one_of, paging, seen, text, time},
    shards::shard,
};

/// The most of a payload that is given.
const PAYLOAD_BYTES: usize = 1 << 20;
pub(crate) const STATUSES: [&str; 6] = ["pending", "published", "scheduled", "held", "failed", "discarded"];
const STATES: [&str; 4] = ["parked", "retrying", "held", "discarded"];

fn matching() -> [Param; 6] {
    [
        shard(),
        text("topic", "Only this topic's"),
        text("key", "Only this key's"),
        text("error", "Only those that last failed with exactly this"),
        time("since", "Only those enqueued from then on"),
        time("until", "Only those enqueued before then"),
    ]
}

pub(super) fn operations() -> Vec<Operation> {
    let in_outbox =
        || [one_of("status", "Only those with this status", STATUSES)].into_iter().chain(matching());
    let set_aside = || {
        [
            text("consumer", "Only this consumer's"),
            one_of("status", "By default, parked and retrying", STATES),
        ]
        .into_iter()
        .chain(matching())
    };
    let change = |operation: Operation| {
        let chosen = [
            text("ids", "The messages to change").many(),
            boolean("all", "Changes all that match, in place of `ids`"),
            boolean("dry_run", "Changes nothing, and gives the `count` and the `seen` of those that match"),
            seen(),
            text("reason", "Why, for the audit log"),
        ];
        operation
            .takes(chosen)
            .returns("Changed")
            .says(|changed| format!("Messages changed: {}.", changed["count"]))
    };
    let post =
        |path, summary, run| change(Operation::post(path, Role::Operator, summary, run)).takes(in_outbox());
    let post_letters =
        |path, summary, run| change(Operation::post(path, Role::Operator, summary, run)).takes(set_aside());
    vec![
        Operation::get("/messages", "Lists messages, newest first", list)
            .takes(in_outbox())
            .takes(paging())
            .returns("Page Message"),
        Operation::get(
            "/messages/statuses",
            "Looks several up. Those that are unknown are left out",
            statuses,
        )
        .takes([text("id", "Their ids").many().required()])
        .returns("[Message]"),
        Operation::get("/messages/{id}", "Follows one from its enqueue to each consumer", follow)
            .takes([text("id", "Its id").required()])
            .returns("Journey"),
        post(
            "/messages/retry",
            "Has the relay try failed messages now",
            (|call| decide(call, Change::Outbox(Decision::Retry))) as fn(_) -> _,
        ),
        post(
            "/messages/discard",
            "Gives up failed messages, or by id or status, held and scheduled ones",
            |call| decide(call, Change::Outbox(Decision::Discard)),
        ),
        post("/messages/replay", "Publishes messages again, with their ids", |call| {
            decide(call, Change::Replay)
        }),
        Operation::get("/failures", "The most frequent errors of the relay and of the consumers", failures)
            .returns("Failures"),
        Operation::get("/dead-letters", "Lists what consumers have set aside, newest first", letters)
            .takes(set_aside())
            .takes(paging())
            .returns("Page DeadLetter"),
        post_letters(
            "/dead-letters/retry",
            "Has them handled now",
            (|call| decide(call, Change::DeadLetters(Decision::Retry))) as fn(_) -> _,
        ),
        post_letters("/dead-letters/discard", "Gives them up, so that those behind them go on", |call| {
            decide(call, Change::DeadLetters(Decision::Discard))
        }),
    ]
}

pub(super) async fn filter(call: &Call, id: Option<String>) -> Result<Filter> {
    let (topic, key, error, status) = (
        call.get("topic")?,
        call.get("key")?,
        masked::real(&call.dashboard, call.text("error"), false).await?,
        call.text("status").map(str::parse).transpose()?,
    );
    Ok(Filter { status, id, topic, key, error, since: call.get("since")?, until: call.get("until")? })
}

pub(super) async fn letter_filter(call: &Call, id: Option<String>) -> Result<DeadLetterFilter> {
    let states = match call.text("status").map(str::parse).transpose()? {
        Some(state) => vec![state],
        None if id.is_some() => DeadLetterFilter::WAITING.into(),
        None => vec![State::Parked, State::Retrying],
    };
    let (consumer, topic, key, error) = (
        call.get("consumer")?,
        call.get("topic")?,
        call.get("key")?,
        masked::real(&call.dashboard, call.text("error"), true).await?,
    );
    Ok(DeadLetterFilter {
        states,
        consumer,
        id,
        topic,
        key,
        error,
        since: call.get("since")?,
        until: call.get("until")?,
    })
}

pub(crate) async fn list(call: Call) -> Result<Value> {
    let ((before, limit), filter) = (call.window()?, filter(&call, None).await?);
    let mut shown = Vec::new();
    for message in Messages::new(&call.dashboard.outbox).list(&filter, before, limit).await? {
        shown.push(masked::message(&call.dashboard, &message).await?);
    }
    call.page(shown, |message| message["seq"].as_i64().unwrap_or_default())
}

pub(crate) async fn letters(call: Call) -> Result<Value> {
    let ((before, limit), filter) = (call.window()?, letter_filter(&call, None).await?);
    let letters = DeadLetters::new(&call.dashboard.consumers).list(&filter, before, limit).await?;
    let mut page = call.page(letters.iter().collect(), |letter| letter.place)?;
    for (item, letter) in page["items"].as_array_mut().into_iter().flatten().zip(&letters) {
        *item = masked::letter(&call.dashboard, letter).await?;
    }
    Ok(page)
}

pub(crate) async fn statuses(call: Call) -> Result<Value> {
    let (ids, mut found) = (&call.get::<Vec<String>>("id")?, Vec::new());
    let ask = |place: Dashboard| async move {
        let mut found = Vec::new();
        for id in ids {
            if let Some(message) = Messages::new(&place.outbox).get(id).await? {
                found.push(masked::message(&place, &message).await?);
            }
        }
        Ok(found)
    };
    // One that is left out is taken for unknown, so every shard must answer.
    for (_, answer) in call.dashboard.ask_all(ask).await? {
        found.extend(answer?);
    }
    Ok(found.into())
}

pub(crate) async fn failures(Call { dashboard, .. }: Call) -> Result<Value> {
    let shown = async |of_consumers| {
        let answers =
            dashboard.gather(|place| async move { masked::groups(&place, of_consumers).await }).await?;
        let mut all = Vec::<Group>::new();
        for group in answers.into_iter().flat_map(|(_, groups)| groups) {
            match all.iter_mut().find(|known| (&known.owner, &known.error) == (&group.owner, &group.error)) {
                Some(known) => known.merge(&group),
                None => all.push(group),
            }
        }
        all.sort_by_key(|group| -group.count);
        Ok::<_, Error>(all)
    };
    Ok(json!({ "relay": shown(false).await?, "consumers": shown(true).await? }))
}

/// On shards, a message may be in one's outbox and reach a consumer on another.
pub(crate) async fn follow(call: Call) -> Result<Value> {
    let (mut journeys, mut failure) = (Vec::new(), None);
    for (_, answer) in call.dashboard.ask_all(|place| follow_within(call.at(place))).await? {
        journeys.extend(
            answer.map_err(|error| failure = Some(Error::Unavailable(error.to_string()))).ok().flatten(),
        );
    }
    let receptions = journeys.iter().filter_map(|journey| journey["consumers"].as_array()).flatten();
    let mut consumers: Vec<_> = receptions.cloned().collect();
    consumers.sort_by_key(|it| (it["consumer"].as_str().map(String::from), it["received_at"].is_null()));
    consumers.dedup_by(|a, b| a["consumer"] == b["consumer"]);
    let fullest =
        journeys.into_iter().min_by_key(|journey| (journey["status"].is_null(), journey["topic"].is_null()));
    let id = call.get::<String>("id")?;
    let mut journey = fullest.ok_or_else(|| {
        failure.unwrap_or_else(|| {
            Error::Missing(format!(
                "no message has the id {}: it was never committed, or retention has removed it",
                quoted(&id)
            ))
        })
    })?;
    journey["consumers"] = consumers.into();
    Ok(journey)
}

/// A message from another service's outbox is known only to the consumers here, and has no `status`.
async fn follow_within(call: Call) -> Result<Option<Value>> {
    let (id, messages) = (call.get::<String>("id")?, Messages::new(&call.dashboard.outbox));
    let message = messages.get(&id).await?;
    let consumers = Progress::new(&call.dashboard.consumers)
        .follow(&id, message.as_ref().map(|it| it.topic.as_str()))
        .await?;
    let mut journey = match (&message, consumers.iter().find_map(|it| it.set_aside.as_ref())) {
        (Some(message), _) => {
            let (mut journey, contents) = (json!(message), messages.contents(message).await?);
            if let Some(record) = contents.iter().next() {
                journey["headers"] = masked::headers(&record);
                show_payload(record.payload, &call, &mut journey);
            }
            journey
        }
        (None, Some(letter)) => {
            let received = DeadLetters::new(&call.dashboard.consumers).message(letter).await?;
            let headers = masked::received_headers(&received);
            let mut journey = json!({ "id": id, "topic": letter.topic, "key": letter.key, "created_at": letter.created_at, "headers": headers });
            show_payload(received.payload(), &call, &mut journey);
            journey
        }
        (None, None) if consumers.is_empty() => return Ok(None),
        (None, None) => json!({ "id": id }),
    };
    journey["consumers"] = json!(consumers);
    Ok(Some(journey))
}

fn show_payload(payload: Option<&[u8]>, call: &Call, journey: &mut Value) {
    journey["payload_bytes"] = json!(payload.map(<[u8]>::len));
    // Also of a payload that is not shown, the masked values must be known.
    if call.dashboard.mask.is_on() {
        journey[crate::mask::CONTEXT] = call.dashboard.mask.context(Value::Null, payload);
    }
    match payload.filter(|bytes| bytes.len() <= PAYLOAD_BYTES).map(|bytes| (bytes, str::from_utf8(bytes))) {
        Some((_, Ok(text))) => journey["payload"] = text.into(),
        // No field could be found in it and hidden.
        Some((bytes, Err(_))) if !call.dashboard.mask.is_on() => {
            journey["payload_hex"] = hex::encode(bytes).into()
        }
        _ => {}
    }
}
