//! Jobs, runs, discrepancies and compensations. The rules about deciding are the desk's.

use evenkeel_ops::Role;
use evenkeel_reconciler::{Compensation, CompensationFilter, CompensationStatus, DiscrepancyStatus, Kind};
use evenkeel_store::{Cause, Error, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    Sum,
    export::Column,
    mask,
    operation::{Call, Operation},
    param::{Param, boolean, integer, one_of, paging, seen, text, time},
};

/// The aging report's columns, each with the days that it starts at and ends before.
const AGES: [(&str, i64, i64); 4] =
    [("Today", 0, 1), ("1 to 6 days", 1, 7), ("7 to 29 days", 7, 30), ("30+ days", 30, i64::MAX)];

const COLUMNS: &[Column] = &[
    ("id", "/id"),
    ("job", "/job"),
    ("period", "/period"),
    ("kind", "/kind"),
    ("key", "/key"),
    ("status", "/status"),
    ("amount", "/amount"),
    ("currency", "/currency"),
    ("fields", "/evidence/fields"),
    ("left", "/evidence/left/0/values"),
    ("right", "/evidence/right/0/values"),
    ("assignee", "/assignee"),
    ("found_at", "/created_at"),
    ("opened_at", "/opens_at"),
];

pub(crate) fn discrepancy_filters() -> [Param; 9] {
    [
        text("job", "Only this job's"),
        one_of("status", "Only those with this status", DiscrepancyStatus::ALL),
        one_of("kind", "Only those of this kind", Kind::ALL),
        text("key", "Only this key's. Several values are joined by commas"),
        text("period", "Only this period's"),
        text("currency", "Only those in this currency"),
        text("assignee", "Only this person's"),
        time("since", "Only those that opened from then on"),
        time("until", "Only those that opened before then"),
    ]
}

pub(super) fn operations() -> Vec<Operation> {
    let (id, ids) =
        (|| integer("id", "Its number").required(), |name| integer(name, "Their numbers").many().required());
    let (reason, job) =
        (|| text("reason", "Why, for the timeline and the audit log"), || text("job", "Only this job's"));
    let version = || integer("version", "Refuses if the evidence is no longer at this version");
    let list = Operation::get("/discrepancies", "Lists discrepancies, newest first", discrepancies)
        .takes(discrepancy_filters())
        .takes(paging());
    let decision = |operation: Operation| operation.takes([id()]).returns("Compensation").says(decided);
    vec![
        Operation::get("/discrepancies/aging", "Open discrepancies, summed by their age", aging)
            .takes([job()])
            .returns("Aging"),
        Operation::get("/jobs", "The jobs, with their last and next runs", jobs).returns("[Job]"),
        Operation::post("/jobs/{job}/run", Role::Operator, "Has a period compared soon", request_run)
            .takes([
                text("job", "Its name").required(),
                text("date", "The period. The default is the last complete one"),
            ])
            .says(|_| "The run starts in a moment.".into()),
        Operation::get("/runs", "Lists runs, newest first", runs)
            .takes([job()])
            .takes(paging())
            .returns("Page Run"),
        Operation::get("/runs/{id}", "One run, with its counts and totals", run).takes([id()]).returns("Run"),
        list.exported("/discrepancies.csv", "All discrepancies that match, as CSV", COLUMNS),
        list.returns("Page Discrepancy"),
        Operation::get("/discrepancies/statuses", "Looks several up", some_discrepancies)
            .takes([ids("id")])
            .returns("[Discrepancy]"),
        Operation::get("/discrepancies/{id}", "One, with its compensations and its timeline", dossier)
            .takes([id()])
            .returns("Dossier"),
        Operation::post(
            "/discrepancies/{id}/ignore",
            Role::Operator,
            "Accepts it as it is, or proposes a write-off unless the amount is small",
            ignore,
        )
        .takes([id(), reason().required(), seen(), version()])
        .returns("Ignored")
        .says(|it| {
            if it["write_off"].is_null() {
                "Ignored.".into()
            } else {
                "That is a write-off, so it waits for others to approve it.".into()
            }
        }),
        Operation::post(
            "/discrepancies/{id}/reopen",
            Role::Operator,
            "Takes back ignoring it, or its write-off",
            reopen,
        )
        .takes([id(), reason().required(), seen()])
        .returns("Discrepancy")
        .says(|_| "It is open again.".into()),
        Operation::post("/discrepancies/{id}/comment", Role::Operator, "Adds a comment", comment)
            .takes([id(), text("text", "The comment").required()])
            .returns("Discrepancy")
            .says(|_| "Comment added.".into()),
        Operation::post("/discrepancies/{id}/assign", Role::Operator, "Gives it to a person", assign)
            .takes([id(), text("to", "Their name. Without it, to nobody")])
            .returns("Discrepancy")
            .says(|it| format!("Assigned to {}.", it["assignee"].as_str().unwrap_or("nobody"))),
        Operation::post(
            "/discrepancies/{id}/propose",
            Role::Operator,
            "Proposes another compensation, which others must approve",
            propose,
        )
        .takes([
            id(),
            text("rule", "The rule whose action it takes. Without it, a person does what the reason says"),
            reason().required(),
            seen(),
            version(),
        ])
        .returns("Compensation")
        .says(decided),
        Operation::get("/compensations", "Lists compensations, newest first", compensations)
            .takes([job(), one_of("status", "Only those with this status", CompensationStatus::ALL)])
            .takes([boolean("mine", "Only those that the caller has neither proposed nor approved")])
            .takes(paging())
            .returns("Page Compensation"),
        Operation::get("/compensations/statuses", "Looks several up", some_compensations)
            .takes([ids("id")])
            .returns("[Compensation]"),
        Operation::get("/compensations/{id}", "One, with its exact action", compensation)
            .takes([id()])
            .returns("Compensation"),
        Operation::post(
            "/compensations/approve",
            Role::Approver,
            "Approves several. Any that has changed since is refused, and the others stand",
            approve_all,
        )
        .takes([ids("ids"), reason()])
        .returns("Approvals")
        .says(|it| {
            match [&it["approved"], &it["refused"]].map(|list| list.as_array().map_or(0, Vec::len)) {
                [approved, 0] => format!("Approved {approved}."),
                [approved, refused] => format!(
                    "Approved {approved}, and left {refused}: {}.",
                    it["refused"][0]["error"].as_str().unwrap_or_default()
                ),
            }
        }),
        decision(Operation::post(
            "/compensations/{id}/approve",
            Role::Approver,
            "Adds the caller's approval",
            approve,
        ))
        .takes([reason()]),
        decision(Operation::post("/compensations/{id}/reject", Role::Approver, "Turns it down", reject))
            .takes([reason().required()]),
        decision(Operation::post(
            "/compensations/{id}/complete",
            Role::Operator,
            "Records that a manual or failed one was done by hand",
            complete,
        ))
        .takes([reason()]),
        decision(Operation::post(
            "/compensations/{id}/retry",
            Role::Operator,
            "Has a failed one tried again",
            retry,
        )),
    ]
}

fn decided(it: &Value) -> String {
    let state = match it["status"].as_str().unwrap_or_default() {
        "proposed" => {
            format!("has {} of {} approvals", it["approvers"].as_array().map_or(0, Vec::len), it["needed"])
        }
        "approved" => "is approved, and runs in a moment".into(),
        "manual" => "is approved, and waits for someone to do it".into(),
        status => format!("is {status}"),
    };
    format!("Compensation {} {state}.", it["id"])
}

pub(crate) async fn jobs(Call { dashboard, .. }: Call) -> Result<Value> {
    let job = |measures: &crate::JobMeasures| {
        let mut shown = json!(measures);
        shown["settings"] = json!(dashboard.reconciler.jobs().find(|(name, _)| *name == measures.name).map(|(_, job)| {
            json!({
                "left": job.left.to_string(),
                "right": job.right.to_string(),
                "key_fields": job.matching.key,
                "schedule": job.schedule.as_ref().map(ToString::to_string),
                "timezone": job.timezone.iana_name().map_or_else(|| job.timezone.to_offset(jiff::Timestamp::now()).to_string(), Into::into),
                "period": job.is_periodic().then_some(job.period),
                "grace_seconds": job.grace.as_secs(),
                "rules": job.compensations.iter().map(|rule| rule.name()).collect::<Vec<_>>(),
            })
        }));
        shown
    };
    Ok(dashboard.measures().await?.jobs.iter().map(job).collect())
}

async fn request_run(call: Call) -> Result<Value> {
    let period = call
        .dashboard
        .reconciler
        .request_run(&call.user, &call.get::<String>("job")?, call.text("date"))
        .await?;
    Ok(json!({ "period": period.map(|period| period.name) }))
}

pub(crate) async fn runs(call: Call) -> Result<Value> {
    let (before, limit) = call.window()?;
    let runs = call.desk().runs(call.text("job"), before, limit).await?;
    call.page(runs.into_iter().map(|run| call.dashboard.mask.run(run)).collect::<Vec<_>>(), |run| run.id)
}

pub(crate) async fn run(call: Call) -> Result<Value> {
    Ok(json!(call.dashboard.mask.run(call.desk().run(call.get("id")?).await?)))
}

pub(crate) async fn aging(call: Call) -> Result<Value> {
    let (tallies, today) =
        (call.desk().tallies(call.text("job")).await?, Timestamp::now().as_second() / 86_400);
    let midnight = |age: i64| {
        Timestamp::from_second(today.checked_sub(age)?.checked_add(1)?.checked_mul(86_400)?)
            .ok()
            .map(|it| it.strftime("%F").to_string())
    };
    let ages = AGES.map(|(label, from, to)| {
        let sums = Sum::of_tallies(&tallies, |it| it.status == "open" && (from..to).contains(&(today - it.day).max(0)));
        let count: i64 = sums.iter().map(|sum| sum.count).sum();
        json!({ "label": label, "count": count, "sums": sums, "since": midnight(to), "until": midnight(from).filter(|_| from > 0) })
    });
    let waiting: i64 = tallies.iter().filter(|it| it.status == "waiting").map(|it| it.count).sum();
    Ok(json!({ "ages": ages, "waiting": waiting }))
}

pub(crate) async fn discrepancies(call: Call) -> Result<Value> {
    let (before, limit) = call.window()?;
    call.page(call.desk().discrepancies(&call.filter()?, before, limit).await?, |it| it.id)
}

async fn some_discrepancies(call: Call) -> Result<Value> {
    Ok(json!(call.desk().discrepancies_by_id(&call.get::<Vec<_>>("id")?).await?))
}

async fn dossier(call: Call) -> Result<Value> {
    Ok(json!(call.desk().discrepancy(call.get("id")?).await?))
}

async fn ignore(call: Call) -> Result<Value> {
    Ok(json!(
        call.desk()
            .expecting(call.seen()?)
            .ignore(&call.user, call.get("id")?, call.get("version")?, &call.get::<String>("reason")?)
            .await?
    ))
}

async fn reopen(call: Call) -> Result<Value> {
    Ok(json!(
        call.desk()
            .expecting(call.seen()?)
            .reopen(&call.user, call.get("id")?, &call.get::<String>("reason")?)
            .await?
    ))
}

async fn comment(call: Call) -> Result<Value> {
    Ok(json!(call.desk().comment(&call.user, call.get("id")?, &call.get::<String>("text")?).await?))
}

async fn assign(call: Call) -> Result<Value> {
    Ok(json!(call.desk().assign(&call.user, call.get("id")?, call.text("to")).await?))
}

async fn propose(call: Call) -> Result<Value> {
    let (id, version, reason) = (call.get("id")?, call.get("version")?, call.get::<String>("reason")?);
    shown(
        &call,
        &call
            .desk()
            .expecting(call.seen()?)
            .propose(&call.user, id, version, call.text("rule"), &reason)
            .await?,
    )
    .await
}

/// An action may spell out a masked value, which only its evidence can tell.
async fn shown(call: &Call, compensation: &Compensation) -> Result<Value> {
    let mut shown = json!(compensation);
    if call.dashboard.mask.is_on() {
        shown[mask::CONTEXT] = json!(
            call.desk().as_stored().discrepancy(compensation.discrepancy).await?.evidence_of(compensation)
        );
    }
    Ok(shown)
}

pub(crate) async fn all_shown(call: &Call, compensations: &[Compensation]) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for compensation in compensations {
        all.push(shown(call, compensation).await?);
    }
    Ok(all)
}

pub(crate) async fn compensations(call: Call) -> Result<Value> {
    let (awaiting, (before, limit)) =
        ((call.get::<Option<bool>>("mine")? == Some(true)).then(|| call.user.name().into()), call.window()?);
    let found =
        call.desk().compensations(&CompensationFilter { awaiting, ..call.filter()? }, before, limit).await?;
    call.page(all_shown(&call, &found).await?, |it| it["id"].as_i64().unwrap_or_default())
}

async fn some_compensations(call: Call) -> Result<Value> {
    Ok(all_shown(&call, &call.desk().compensations_by_id(&call.get::<Vec<_>>("id")?).await?).await?.into())
}

async fn compensation(call: Call) -> Result<Value> {
    shown(&call, &call.desk().compensation(call.get("id")?).await?).await
}

async fn approve(call: Call) -> Result<Value> {
    shown(&call, &call.desk().approve(&call.user, call.get("id")?, call.text("reason")).await?).await
}

async fn approve_all(call: Call) -> Result<Value> {
    let (mut approved, mut refused) = (Vec::new(), Vec::new());
    for id in call.get::<Vec<i64>>("ids")? {
        match call.desk().approve(&call.user, id, call.text("reason")).await {
            Ok(_) => approved.push(id),
            Err(error) if error.cause() == Cause::Permanent || matches!(error, Error::Missing(_)) => {
                refused.push(json!({ "id": id, "error": error.to_string() }));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(json!({ "approved": approved, "refused": refused }))
}

async fn reject(call: Call) -> Result<Value> {
    shown(&call, &call.desk().reject(&call.user, call.get("id")?, &call.get::<String>("reason")?).await?)
        .await
}

async fn complete(call: Call) -> Result<Value> {
    shown(&call, &call.desk().complete(&call.user, call.get("id")?, call.text("reason")).await?).await
}

async fn retry(call: Call) -> Result<Value> {
    shown(&call, &call.desk().retry(&call.user, call.get("id")?).await?).await
}
