//! Fetches the records that the mask must know for a call.

use evenkeel_store::{
    Error, Result,
    mask::{HIDDEN, Secrets},
};
use serde_json::{Value, json};

use crate::{api::messages, mask::CONTEXT, operation::Call, param};

/// The parameters with a person's words.
const REMARKS: [&str; 2] = ["reason", "text"];

/// Runs an operation. A reason or a comment first loses the masked values of what it is about, since the audit log
/// keeps it for longer than those records.
pub(crate) async fn run<F>(
    path: &'static str,
    mut call: Call,
    operation: impl FnOnce(Call) -> F,
) -> Result<Value>
where
    F: Future<Output = Result<Value>>,
{
    let mask = call.dashboard.mask.clone();
    if !mask.is_on() {
        return operation(call).await;
    }
    for name in REMARKS {
        if let Some(remark) = call.text(name) {
            let mut subjects = subjects(path, &call).await?;
            mask.add_contexts(&mut subjects).await?;
            let remark = Secrets::from_iter(mask.values(&subjects)).hide(remark);
            call.input.insert(name.into(), remark.into());
        }
    }
    let caller = call.clone();
    let mut reply = operation(call).await?;
    add_audited_records(&caller, &mut reply).await;
    mask.add_contexts(&mut reply).await?;
    Ok(reply)
}

/// A reason that was given on the command line, or before there was a mask, is in the audit log as it was typed.
async fn add_audited_records(caller: &Call, reply: &mut Value) {
    let entries = reply.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten();
    for entry in entries.filter(|entry| entry["reason"].is_string()) {
        let Some((kind, id)) = entry["subject"].as_str().and_then(|it| it.split_once(' ')) else { continue };
        match record(caller, kind, id).await {
            Ok(record) => entry[CONTEXT] = record,
            // A shard that is down must not take the audit log with it.
            Err(_) => entry["reason"] = HIDDEN.into(),
        }
    }
}

/// The records that a change names by their ids, or the first page of the messages that its filter matches.
async fn subjects(path: &str, call: &Call) -> Result<Value> {
    let collection = path.split('/').nth(1).unwrap_or_default();
    let kind = match collection {
        "discrepancies" => "discrepancy",
        "compensations" => "compensation",
        "transactions" => "transaction",
        "messages" | "dead-letters" => "message",
        _ => return Ok(Value::Null),
    };
    let ids = call.input.get("ids").and_then(Value::as_array).into_iter().flatten();
    let mut found = Vec::new();
    for id in ids.chain(call.input.get("id")) {
        found.push(record(call, kind, &id.as_str().map_or_else(|| id.to_string(), Into::into)).await?);
    }
    if found.is_empty() && kind == "message" {
        let list = |place| async move {
            let mut call = call.at(place);
            call.input.insert("limit".into(), param::MOST.into());
            if collection == "messages" { messages::list(call).await } else { messages::letters(call).await }
        };
        found.extend(call.dashboard.gather(list).await?.into_iter().map(|(_, page)| page));
    }
    Ok(found.into())
}

/// A record, or null if there is none. `kind` is as in the subject of an audit entry.
async fn record(call: &Call, kind: &str, id: &str) -> Result<Value> {
    let desk = call.desk().as_stored();
    let found = async {
        Ok(match (kind, id.parse()) {
            ("discrepancy", Ok(id)) => json!(desk.discrepancy(id).await?),
            ("compensation", Ok(id)) => {
                json!(desk.discrepancy(desk.compensation(id).await?.discrepancy).await?)
            }
            ("transaction", _) => json!(call.dashboard.coordinator.status(id).await?),
            ("message", _) => messages::follow(call.with(json!({ "id": id }))).await?,
            _ => Value::Null,
        })
    };
    match found.await {
        Err(Error::Missing(_)) => Ok(Value::Null),
        found => found,
    }
}
