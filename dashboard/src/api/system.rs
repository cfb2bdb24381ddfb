//! The state of it all, the processes, and pausing.

use evenkeel_consumer::Progress;
use evenkeel_ops::{Act, Instance, RaisedAlert, Role};
use evenkeel_outbox::Messages;
use evenkeel_store::{Error, Pause, Result, quoted};
use serde_json::{Value, json};

use crate::{
    Dashboard,
    operation::{Call, Operation},
    param::{integer, text},
};

pub(super) fn operations() -> Vec<Operation> {
    let service = || {
        [
            text("service", "Its name, such as relay:default, consumer:billing or relay:default@SHARD")
                .required(),
            text("reason", "Why, for the audit log"),
        ]
    };
    vec![
        Operation::get("/status", "Backlogs, ages, leaders and open amounts", status).returns("Status"),
        Operation::get("/history", "The measures over time", history)
            .takes([integer("hours", "Up to 168. The default is 24")])
            .returns("[Point]"),
        Operation::get("/alerts", "The latest alerts", alerts).returns("[Alert]"),
        Operation::get("/instances", "The processes that are running", instances).returns("[Instance]"),
        Operation::get("/shards", "Each shard's buckets, moves, backlog and replicas", shards)
            .returns("[Shard]"),
        Operation::get("/services", "The relays and consumers", services).returns("[Service]"),
        Operation::post(
            "/services/pause",
            Role::Operator,
            "Pauses a relay or a consumer in every process",
            |call| switch(call, true),
        )
        .takes(service())
        .says(|_| "Paused. It finishes what it has in hand, and nothing is lost.".into()),
        Operation::post("/services/resume", Role::Operator, "Resumes one", |call| switch(call, false))
            .takes(service())
            .says(|_| "Resumed.".into()),
    ]
}

pub(crate) async fn status(call: Call) -> Result<Value> {
    Ok(json!(call.dashboard.measures().await?))
}

async fn history(call: Call) -> Result<Value> {
    let points = call.dashboard.history(call.get::<Option<_>>("hours")?.unwrap_or(24)).await?;
    Ok(points.into_iter().filter_map(|(at, point)| Some(json!({ "at": at, "highest": point? }))).collect())
}

pub(crate) async fn alerts(call: Call) -> Result<Value> {
    let mut alerts = RaisedAlert::recent(&call.dashboard.database, 50).await?;
    for alert in &mut alerts {
        alert.message = call.dashboard.reconciler.conceal_alert(alert);
    }
    Ok(json!(alerts))
}

pub(crate) async fn instances(call: Call) -> Result<Value> {
    Ok(json!(Instance::all(&call.dashboard.database).await?))
}

pub(crate) async fn services(Call { dashboard, .. }: Call) -> Result<Value> {
    let (measures, mut services) = (dashboard.measures().await?, Vec::new());
    let mut add = |name: String, reads: String, pausable: bool, lag: Option<&i64>| {
        let paused = measures.paused.iter().find(|pause| pause.service == name);
        let leader = measures.leaders.iter().find(|leader| leader.lease == name).map(|leader| &leader.holder);
        services.push(json!({ "name": name, "about": reads, "pausable": pausable, "paused": paused, "leader": leader, "lag": lag }));
    };
    let ask = |place: Dashboard| async move {
        Ok((
            Messages::new(&place.outbox).subscriptions().await?,
            Progress::new(&place.consumers).positions().await?,
        ))
    };
    for (place, (subscriptions, positions)) in dashboard.gather(ask).await? {
        let pending = measures.pending_on(place.shard.as_deref());
        for (name, publisher) in subscriptions {
            let about = if publisher == "local" {
                "hands messages to local consumers".into()
            } else {
                format!("publishes to {publisher}")
            };
            add(place.here(&format!("relay:{name}")), about, true, Some(&pending));
        }
        for position in positions {
            let (on_kafka, topics) =
                (!position.topics.is_empty(), Vec::from_iter(position.topics).join(", "));
            let about =
                if on_kafka { format!("reads {topics}") } else { "runs and pauses with its relay".into() };
            let name = place.here(&format!("consumer:{}", position.consumer));
            add(name, about, on_kafka, measures.lag.get(&position.consumer));
        }
    }
    Ok(services.into())
}

pub(crate) async fn shards(Call { dashboard, .. }: Call) -> Result<Value> {
    Ok(json!(dashboard.shard_measures().await?))
}

async fn switch(call: Call, pause: bool) -> Result<Value> {
    let (service, known) = (call.get::<String>("service")?, services(call.clone()).await?);
    if !known
        .as_array()
        .into_iter()
        .flatten()
        .any(|known| known["name"] == service && known["pausable"] == true)
    {
        return Err(Error::Missing(format!("there is no service {} that can be paused", quoted(&service))));
    }
    let Call { dashboard, user, .. } = &call;
    let act = Act::new(user, if pause { "service.pause" } else { "service.resume" }, &service)
        .reason(call.text("reason"));
    // The consumers may have a database of their own, so the entry comes first.
    act.after(json!({ "paused": pause })).record(&mut dashboard.database.session().await?).await?;
    let on_shard =
        |place: Dashboard| Some((service.strip_suffix(&format!("@{}", place.shard.as_ref()?))?, place));
    let found = dashboard.places().await?.into_iter().find_map(on_shard);
    let (service, place) = found.unwrap_or((&service, dashboard.clone()));
    let database = if service.starts_with("consumer:") { &place.consumers } else { &place.outbox };
    Ok(
        json!({ "changed": Pause::set(&mut database.session().await?, service, pause.then(|| user.name())).await? }),
    )
}
