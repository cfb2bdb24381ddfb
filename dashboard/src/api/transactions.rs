//! Transactions across services.

use std::time::Duration;

use evenkeel_coordinator::{
    Coordinator, HeldMessage, Plan, Saga, Status, Tcc, Transaction, Transactions, Xa,
};
use evenkeel_ops::Role;
use evenkeel_store::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    operation::{Call, Operation},
    param::{Param, boolean, integer, object, one_of, seen, text},
};

const LONGEST_WAIT: u64 = 60;

pub(crate) fn listing() -> [Param; 3] {
    [
        one_of("status", "Only those with this status", Status::ALL),
        text("before", "The `next` of the previous page"),
        integer("limit", "Items on a page, up to 500. The default is 50"),
    ]
}

pub(super) fn operations() -> Vec<Operation> {
    let starting = |operation: Operation| {
        let id = text("id", "Makes the request safe to repeat. By default it is a new ULID");
        operation.takes([id]).returns("Transaction")
    };
    let on_one =
        |operation: Operation| operation.takes([text("id", "Its id").required()]).returns("Transaction");
    let (why, steps) = (
        || [text("reason", "Why, for the audit log").required()],
        |schema| object("steps", "In order", schema).many(),
    );
    let role = Role::Operator;
    vec![
        starting(Operation::post("/sagas", role, "Starts a saga", start::<Saga>)).takes([
            steps("SagaStep").required(),
            text("timeout", "Such as 30s. After it, it is compensated. By default there is none"),
        ]),
        starting(Operation::post("/tcc", role, "Starts a try-confirm-cancel", start::<Tcc>)).takes([
            steps("TccStep").required(),
            boolean("hold", "After the tries, waits for a confirm or a cancel"),
            text("timeout", "After it, it is cancelled. The default is 1m"),
        ]),
        starting(Operation::post(
            "/held-messages",
            role,
            "Holds a message for a verdict",
            start::<HeldMessage>,
        ))
        .takes([
            text("check", "The URL that is asked if no verdict comes").required(),
            text("check_after", "The default is 10s"),
            steps("Delivery"),
            object("publish", "What enters the outbox when it is confirmed", "Publication").many(),
        ]),
        starting(Operation::post(
            "/xa",
            role,
            "Begins a two-phase commit, and names its branches",
            start::<Xa>,
        ))
        .takes([
            text("databases", "Names under [coordinator.databases], one for each branch").many().required(),
            text("timeout", "After it, it is rolled back. The default is 15s"),
        ]),
        Operation::get("/transactions", "Lists transactions, newest first", list)
            .takes(listing())
            .returns("Transactions"),
        Operation::get(
            "/transactions/statuses",
            "Looks several up. Those that are unknown are left out",
            statuses,
        )
        .takes([text("id", "Their ids").many().required()])
        .returns("[TransactionSummary]"),
        on_one(Operation::get("/transactions/{id}", "One, with its steps and its timeline", show))
            .takes([integer(
                "wait",
                "Seconds, up to 60, to wait until it ends, is stuck, or holds its reservations",
            )]),
        on_one(Operation::post(
            "/transactions/{id}/confirm",
            role,
            "Decides that a held one commits",
            |call| async move { Ok(json!(coordinator(&call).confirm(&call.get::<String>("id")?).await?)) },
        )),
        on_one(Operation::post(
            "/transactions/{id}/cancel",
            role,
            "Decides, as its caller, that it aborts",
            |call| async move { Ok(json!(coordinator(&call).cancel(&call.get::<String>("id")?).await?)) },
        )),
        on_one(Operation::post(
            "/transactions/{id}/retry",
            role,
            "Gives a stuck one its attempts anew",
            |call| async move {
                Ok(json!(
                    desk(&call)?
                        .retry(&call.user, &call.get::<String>("id")?)
                        .await?
                ))
            },
        ))
        .takes([seen()])
        .says(|_| "It is being tried again.".into()),
        on_one(Operation::post(
            "/transactions/{id}/complete",
            role,
            "Records that a stuck call was done by hand",
            |call| async move {
                let (id, reason) = (call.get::<String>("id")?, call.get::<String>("reason")?);
                Ok(json!(desk(&call)?.complete(&call.user, &id, &reason).await?))
            },
        ))
        .takes(why())
        .takes([seen()])
        .says(|_| "Recorded. It goes on without that call.".into()),
        on_one(Operation::post(
            "/transactions/{id}/abort",
            role,
            "Aborts an undecided one, as a person",
            |call| async move {
                let (id, reason) = (call.get::<String>("id")?, call.get::<String>("reason")?);
                Ok(json!(desk(&call)?.abort(&call.user, &id, &reason).await?))
            },
        ))
        .takes(why())
        .takes([seen()])
        .says(|_| "Aborted. What it has done is being undone.".into()),
        Operation::post("/stuck-transactions/retry", role, "Retries all that are stuck", retry_all)
            .takes([
                boolean("all", "Must be true, so that nobody does it by accident").required(),
                boolean("dry_run", "Changes nothing, and gives the `count` and the `seen` of those that are stuck"),
                seen(),
            ])
            .returns("Changed")
            .says(|retried| format!("Transactions retried: {}.", retried["count"])),
    ]
}

/// The coordinator, with the caller's name for the audit log.
fn coordinator(call: &Call) -> Coordinator {
    call.dashboard.coordinator.on_behalf_of(&call.user)
}

/// The transactions, held to what the caller saw.
fn desk(call: &Call) -> Result<Transactions> {
    Ok(call.dashboard.coordinator.transactions().expecting(call.seen()?))
}

/// Reads the body itself, since a parsed value would pass the payloads' amounts through floats.
async fn start<T: DeserializeOwned + Into<Plan>>(call: Call) -> Result<Value> {
    let body = call
        .body
        .as_ref()
        .ok_or_else(|| Error::Invalid("send the whole transaction as the JSON body".into()))?;
    let plan: Plan =
        serde_json::from_slice::<T>(body).map_err(|error| Error::Invalid(error.to_string()))?.into();
    Ok(json!(coordinator(&call).start(plan).await?))
}

pub(crate) async fn show(call: Call) -> Result<Value> {
    let (coordinator, id) = (&call.dashboard.coordinator, call.get::<String>("id")?);
    if let Some(seconds) = call.get::<Option<u64>>("wait")? {
        if seconds > LONGEST_WAIT {
            return Err(Error::Invalid(format!("`wait` is at most {LONGEST_WAIT} seconds")));
        }
        if let Ok(awaited) = tokio::time::timeout(Duration::from_secs(seconds), coordinator.wait(&id)).await {
            return Ok(json!(awaited?));
        }
    }
    Ok(json!(coordinator.status(&id).await?))
}

pub(crate) async fn list(call: Call) -> Result<Value> {
    let limit = call.get::<Option<usize>>("limit")?.unwrap_or(50).clamp(1, crate::param::MOST);
    let desk = call.dashboard.coordinator.transactions();
    let items = desk.list(call.get("status")?, call.text("before"), limit).await?;
    let mut next = items.last().filter(|_| items.len() == limit).map(|last| last.id.clone());
    if next.is_some() && desk.list(call.get("status")?, next.as_deref(), 1).await?.is_empty() {
        next = None;
    }
    Ok(json!({ "items": summaries(items, &call), "next": next }))
}

async fn retry_all(call: Call) -> Result<Value> {
    if !call.get::<bool>("all")? {
        return Err(Error::Invalid("`all` must be true; to retry one, use /transactions/{id}/retry".into()));
    }
    if call.get::<Option<bool>>("dry_run")? == Some(true) {
        let stuck = desk(&call)?.stuck().await?;
        return Ok(json!({ "count": stuck.count(), "seen": stuck }));
    }
    Ok(json!({ "count": desk(&call)?.retry_all(&call.user).await? }))
}

async fn statuses(call: Call) -> Result<Value> {
    let found = call.dashboard.coordinator.transactions().get_many(&call.get::<Vec<_>>("id")?).await?;
    Ok(summaries(found, &call))
}

/// The steps stay just long enough for their masked values to be hidden in the errors too.
fn summaries(transactions: Vec<Transaction>, call: &Call) -> Value {
    let summary = |transaction| {
        let mut summary = json!(transaction);
        if let Some(members) = summary.as_object_mut() {
            members.remove("timeline");
            let steps = members.remove("steps").filter(|_| call.dashboard.mask.is_on());
            members.extend(steps.map(|steps| (crate::mask::CONTEXT.into(), steps)));
        }
        summary
    };
    transactions.into_iter().map(summary).collect()
}
