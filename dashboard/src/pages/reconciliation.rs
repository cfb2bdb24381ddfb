//! Approvals, discrepancies, jobs and runs.

use evenkeel_ops::Role;
use evenkeel_reconciler::{Compensation, CompensationFilter, CompensationStatus, Dossier, Feed};
use evenkeel_store::{Error, Result};
use serde_json::{Value, json};

use crate::{
    Sum,
    api::reconciliation as api,
    operation::{Call, Operation},
    param::{integer, one_of, paging, text},
};

pub(super) fn pages() -> Vec<Operation> {
    let id = || [integer("id", "Its number").required()];
    let tabs = ["mine", "all"].into_iter().chain(CompensationStatus::ALL.iter().map(|status| status.name()));
    vec![
        Operation::get("/approvals", "Approvals", approvals)
            .takes([one_of("show", "The tab", tabs), text("job", "The job")])
            .takes(paging())
            .shows("approvals.html"),
        Operation::get("/approvals/review", "Approve several", review)
            .role(Role::Approver)
            .takes([integer("ids", "Their numbers").many()])
            .shows("review.html"),
        Operation::get("/compensations/{id}", "A compensation", compensation).takes(id()).shows("case.html"),
        Operation::get("/discrepancies", "Discrepancies", discrepancies)
            .takes(api::discrepancy_filters())
            .takes(paging())
            .shows("discrepancies.html"),
        Operation::get("/discrepancies/{id}", "A discrepancy", discrepancy).takes(id()).shows("case.html"),
        Operation::get("/jobs", "Jobs", api::jobs).shows("jobs.html"),
        Operation::get("/jobs/{job}", "A job", job)
            .takes([text("job", "Its name").required()])
            .takes(paging())
            .shows("job.html"),
        Operation::get("/runs/{id}", "A run", api::run).takes(id()).shows("run.html"),
    ]
}

/// Each compensation with its discrepancy, and what each job calls its sides.
async fn with_discrepancies(call: &Call, compensations: &[Compensation]) -> Result<Vec<Value>> {
    let discrepancies = call
        .desk()
        .discrepancies_by_id(&compensations.iter().map(|it| it.discrepancy).collect::<Vec<_>>())
        .await?;
    let mut items = api::all_shown(call, compensations).await?;
    for (item, compensation) in items.iter_mut().zip(compensations) {
        let found = discrepancies.iter().find(|it| it.id == compensation.discrepancy);
        item["kind"] = json!(found.map(|it| it.kind));
        item["evidence"] = json!(
            found
                .filter(|it| compensation.status.is_active() && it.version == compensation.version)
                .map(|it| &it.evidence)
        );
        item["sides"] = sides(call, &compensation.job);
    }
    Ok(items)
}

fn sides(call: &Call, job: &str) -> Value {
    let known = call.dashboard.reconciler.jobs().find(|(name, _)| *name == job);
    let name = |feed: &Feed| feed.label().map(String::from);
    known.map_or_else(|| json!({}), |(_, job)| json!({ "left": name(&job.left), "right": name(&job.right) }))
}

async fn approvals(mut call: Call) -> Result<Value> {
    call.input.entry("limit").or_insert(25.into());
    let show =
        call.text("show").unwrap_or(if call.user.role() >= Role::Approver { "mine" } else { "proposed" });
    let status = if show == "mine" { Some(CompensationStatus::Proposed) } else { show.parse().ok() };
    let filter = CompensationFilter {
        job: call.get("job")?,
        status,
        awaiting: (show == "mine").then(|| call.user.name().into()),
    };
    let ((before, limit), tallies) = (call.window()?, call.desk().tallies(call.text("job")).await?);
    let items = with_discrepancies(&call, &call.desk().compensations(&filter, before, limit).await?).await?;
    let mut page = call.page(items, |it| it["id"].as_i64().unwrap_or_default())?;
    let count =
        |status: &str| tallies.iter().filter(|it| it.status == status).map(|it| it.count).sum::<i64>();
    page["counts"] =
        json!({ "proposed": count("proposed"), "manual": count("manual"), "failed": count("failed") });
    (page["show"], page["jobs"]) = (show.into(), call.desk().jobs().await?.into());
    Ok(page)
}

/// The form on this page names each compensation, and a compensation never changes. So what is approved is what is shown.
async fn review(call: Call) -> Result<Value> {
    let mut chosen =
        call.desk().compensations_by_id(&call.get::<Option<Vec<_>>>("ids")?.unwrap_or_default()).await?;
    let (asked, me) = (chosen.len(), call.user.name());
    chosen.retain(|it| {
        it.status == CompensationStatus::Proposed
            && it.proposer.as_deref() != Some(me)
            && it.approvers.iter().all(|name| name != me)
    });
    let sums = Sum::of(chosen.iter().map(|it| (it.stake.currency.as_str(), 1, it.stake.amount.as_ref())));
    let unknown = chosen.iter().filter(|it| it.stake.amount.is_none()).count();
    Ok(
        json!({ "items": with_discrepancies(&call, &chosen).await?, "sums": sums, "unknown": unknown, "left_out": asked - chosen.len() }),
    )
}

async fn discrepancies(call: Call) -> Result<Value> {
    let (mut page, mut aging) = (api::discrepancies(call.clone()).await?, api::aging(call.clone()).await?);
    (page["ages"], page["waiting"]) = (aging["ages"].take(), aging["waiting"].take());
    page["jobs"] = call.desk().jobs().await?.into();
    Ok(page)
}

async fn discrepancy(call: Call) -> Result<Value> {
    let dossier = call.desk().discrepancy(call.get("id")?).await?;
    Ok(case(&call, &dossier, None))
}

async fn compensation(call: Call) -> Result<Value> {
    let compensation = call.desk().compensation(call.get("id")?).await?;
    Ok(case(&call, &call.desk().discrepancy(compensation.discrepancy).await?, Some(&compensation)))
}

fn case(call: &Call, dossier: &Dossier, asked_for: Option<&Compensation>) -> Value {
    let (mut case, discrepancy) = (json!(dossier), &dossier.discrepancy);
    let job = call.dashboard.reconciler.jobs().find(|(name, _)| *name == discrepancy.job);
    let rules =
        job.iter().flat_map(|(_, job)| &job.compensations).filter(|rule| rule.suits(discrepancy.kind));
    case["rules"] = rules.map(|rule| rule.name()).collect();
    case["compensation"] = json!(asked_for.or(dossier.compensations.last()));
    case["evidence_then"] =
        json!(asked_for.map(|it| dossier.evidence_of(it)).filter(|then| **then != discrepancy.evidence));
    case["sides"] = sides(call, &discrepancy.job);
    case
}

async fn job(call: Call) -> Result<Value> {
    let (jobs, mut page) = (api::jobs(call.clone()).await?, api::runs(call.clone()).await?);
    let job = jobs.as_array().into_iter().flatten().find(|job| job["name"].as_str() == call.text("job"));
    page["job"] = job.cloned().ok_or_else(|| Error::Missing("There is no such job.".into()))?;
    Ok(page)
}
