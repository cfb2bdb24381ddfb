//! Messages, failures and instances.

use evenkeel_store::{Error, Result, Seen};
use serde_json::{Value, json};

use crate::{
    api::{messages as api, system},
    operation::{Call, Operation},
    param::{one_of, paging, text},
    shards::shard,
};

pub(super) fn pages() -> Vec<Operation> {
    vec![
        Operation::get("/messages", "Messages", search)
            .takes([text("q", "An id or a key"), one_of("status", "The status", api::STATUSES), shard()])
            .takes(paging())
            .shows("messages.html"),
        // In the query, since an id may be anything, such as `..`.
        Operation::get("/message", "A message", api::follow)
            .takes([text("id", "Its id").required()])
            .shows("message.html"),
        Operation::get("/failures", "Failures", api::failures).shows("failures.html"),
        Operation::get("/failures/group", "Failures with one error", group)
            .takes([
                text("error", "The error").required(),
                text("consumer", "The consumer, unless it is the relay's"),
                shard(),
            ])
            .takes(paging())
            .shows("failure_group.html"),
        Operation::get("/instances", "Instances", instances).shows("instances.html"),
        Operation::get("/shards", "Shards", system::shards).shows("shards.html"),
    ]
}

/// A list has a cursor in one outbox. So unless a shard is chosen, this is that of the first with any items.
async fn somewhere<F: Future<Output = Result<Value>>>(call: &Call, list: fn(Call) -> F) -> Result<Value> {
    let mut pages = call.dashboard.gather(|place| list(call.at(place))).await?;
    let first = pages.iter().position(|(_, page)| page["items"].get(0).is_some()).unwrap_or(0);
    let (place, mut page) = pages.swap_remove(first);
    page["shard"] = place.place_name().into();
    Ok(page)
}

async fn search(mut call: Call) -> Result<Value> {
    let Some(sought) = call.input.remove("q") else { return somewhere(&call, api::list).await };
    call.input.insert("key".into(), sought.clone());
    let mut page = somewhere(&call, api::list).await?;
    page["by_id"] = match api::follow(call.with(json!({ "id": sought.as_str().map(str::trim) }))).await {
        Err(Error::Missing(_)) => Value::Null,
        // A shard that is down must not hide what the others have of this key.
        Err(Error::Unavailable(_)) if page["items"].get(0).is_some() => Value::Null,
        found => found?,
    };
    Ok(page)
}

async fn group(mut call: Call) -> Result<Value> {
    let (groups, consumer) = (api::failures(call.clone()).await?, call.get::<Option<String>>("consumer")?);
    let groups =
        groups[if consumer.is_some() { "consumers" } else { "relay" }].as_array().into_iter().flatten();
    let ours = groups.filter(|group| {
        group["error"] == call.input["error"] && consumer.as_ref().is_none_or(|name| group["owner"] == *name)
    });
    let seen: Seen =
        ours.filter_map(|group| group["seen"].as_str()).map(str::parse::<Seen>).sum::<Result<_>>()?;
    let mut page = if consumer.is_some() {
        somewhere(&call, api::letters).await?
    } else {
        call.input.insert("status".into(), "failed".into());
        somewhere(&call, api::list).await?
    };
    page["count"] = seen.count().into();
    page["seen"] = json!(seen);
    Ok(page)
}

async fn instances(call: Call) -> Result<Value> {
    let (services, leaders) =
        (system::services(call.clone()).await?, call.dashboard.delivery().await?.0.leaders);
    let leases: Vec<_> = leaders.into_iter().map(|leader| (leader.lease, leader.holder)).collect();
    Ok(json!({ "services": services, "leases": leases, "instances": system::instances(call).await? }))
}
