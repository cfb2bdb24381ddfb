//! Messages, failures and instances.

use evenkeel_store::{Error, Result};
use serde_json::{Value, json};

use crate::{
    api::{messages as api, system},
    operation::{Call, Operation},
    param::{one_of, paging, text},
};

pub(super) fn pages() -> Vec<Operation> {
    vec![
        Operation::get("/messages", "Messages", search)
            .takes([text("q", "An id or a key"), one_of("status", "The status", api::STATUSES)])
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
            ])
            .takes(paging())
            .shows("failure_group.html"),
        Operation::get("/instances", "Instances", instances).shows("instances.html"),
    ]
}

async fn search(mut call: Call) -> Result<Value> {
    let Some(sought) = call.input.remove("q") else { return api::list(call).await };
    call.input.insert("key".into(), sought.clone());
    let mut page = api::list(call.clone()).await?;
    page["by_id"] = match api::follow(call.with(json!({ "id": sought.as_str().map(str::trim) }))).await {
        Err(Error::Missing(_)) => Value::Null,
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
    let count: i64 = ours.filter_map(|group| group["count"].as_i64()).sum();
    let mut page = if consumer.is_some() {
        api::letters(call).await?
    } else {
        call.input.insert("status".into(), "failed".into());
        api::list(call).await?
    };
    page["count"] = count.into();
    Ok(page)
}

async fn instances(call: Call) -> Result<Value> {
    let (services, leases) = (
        system::services(call.clone()).await?,
        evenkeel_store::Lease::holders(&call.dashboard.database).await?,
    );
    Ok(json!({ "services": services, "leases": leases, "instances": system::instances(call).await? }))
}
