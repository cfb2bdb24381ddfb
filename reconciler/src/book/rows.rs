//! Discrepancies, compensations and events, as rows.

use std::collections::HashMap;

use evenkeel_compare::Decimal;
use evenkeel_store::{Executor, Insert, Result, Row, Sql, Value, sql};
use jiff::Timestamp;

use crate::{Compensation, Discrepancy, Event, Json, Stake, case::Case};

/// Add conditions with [`Sql::and`].
pub(crate) fn select_discrepancies<'a>() -> Sql<'a> {
    sql("SELECT id, job, kind, record_key, status, period, amount, currency, evidence, version, run, assignee,
                created_at, opens_at, awaits, checked_at, key_hash, doubt
         FROM evenkeel_discrepancies WHERE TRUE")
}

pub(crate) async fn discrepancies(select: Sql<'_>, on: &mut impl Executor) -> Result<Vec<Discrepancy>> {
    let read = |row: &Row| {
        Ok(Discrepancy {
            id: row.get(0)?,
            job: row.get(1)?,
            kind: row.get::<String>(2)?.parse()?,
            key: Json::written(row.get(3)?),
            status: row.get(4)?,
            period: Some(row.get::<String>(5)?).filter(|period| !period.is_empty()),
            stake: stake(row, 6)?,
            evidence: Json::written(row.get(8)?),
            version: row.get(9)?,
            run: row.get(10)?,
            assignee: row.get(11)?,
            created_at: row.get(12)?,
            opens_at: row.get(13)?,
            awaits: row.get(14)?,
            checked_at: row.get(15)?,
            hash: row.get(16)?,
            doubt: row.get(17)?,
        })
    };
    select.rows(on).await?.iter().map(read).collect()
}

/// Its table is `c`.
pub(crate) fn select_compensations<'a>() -> Sql<'a> {
    sql("SELECT id, job, discrepancy, (SELECT record_key FROM evenkeel_discrepancies d WHERE d.id = c.discrepancy),
                version, status, rule, action, amount, currency, needed, approvers, proposer, note, attempts, error,
                unconfirmed, idempotency_key, created_at, updated_at, digest
         FROM evenkeel_compensations c WHERE TRUE")
}

pub(crate) async fn compensations(select: Sql<'_>, on: &mut impl Executor) -> Result<Vec<Compensation>> {
    let read = |row: &Row| {
        Ok(Compensation {
            id: row.get(0)?,
            job: row.get(1)?,
            discrepancy: row.get(2)?,
            key: Json::written(row.get(3)?),
            version: row.get(4)?,
            status: row.get(5)?,
            rule: row.get(6)?,
            action: Json::written(row.get(7)?),
            stake: stake(row, 8)?,
            needed: row.get(10)?,
            approvers: row.json(11)?,
            proposer: row.get(12)?,
            note: row.get(13)?,
            attempts: row.get(14)?,
            error: row.get(15)?,
            unconfirmed: row.get(16)?,
            idempotency_key: row.get(17)?,
            created_at: row.get(18)?,
            updated_at: row.get(19)?,
            earlier: Vec::new(),
            digest: row.get(20)?,
        })
    };
    select.rows(on).await?.iter().map(read).collect()
}

fn stake(row: &Row, at: usize) -> Result<Stake> {
    let amount = row.get::<Option<String>>(at)?.map(|text| text.parse::<Decimal>()).transpose()?;
    Ok(Stake { amount, currency: row.get(at + 1)? })
}

/// The selected discrepancies, each with its compensations.
pub(crate) async fn cases(select: Sql<'_>, now: Timestamp, on: &mut impl Executor) -> Result<Vec<Case>> {
    let found = discrepancies(select, on).await?;
    let mut by_discrepancy = HashMap::<i64, Vec<Compensation>>::new();
    for some in found.chunks(10_000) {
        let select = select_compensations()
            .and("discrepancy = ANY(?)", Some(Value::list(some.iter().map(|it| it.id))));
        for compensation in compensations(select, on).await? {
            by_discrepancy.entry(compensation.discrepancy).or_default().push(compensation);
        }
    }
    let case = |discrepancy: Discrepancy| {
        let mut compensations = by_discrepancy.remove(&discrepancy.id).unwrap_or_default();
        compensations.sort_by_key(|it| it.id);
        let stored = Some(Box::new((discrepancy.clone(), compensations.clone())));
        Case { discrepancy, compensations, stored, events: Vec::new(), now, needless: false }
    };
    Ok(found.into_iter().map(case).collect())
}

pub(crate) async fn cases_by_id(ids: &[i64], now: Timestamp, on: &mut impl Executor) -> Result<Vec<Case>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    cases(select_discrepancies().and("id = ANY(?)", Some(Value::list(ids.iter().copied()))), now, on).await
}

/// Rows whose id is 0 are new, and the others are overwritten. They must all be of one sort.
fn by_id<'a>(table: &'static str, ids: Vec<i64>) -> Insert<'a> {
    match ids.first() {
        None | Some(0) => Insert::into(table),
        Some(_) => Insert::into(table).column("id", ids).or_replace("id"),
    }
}

pub(super) fn write_discrepancies<'a>(rows: &[&'a Discrepancy]) -> Insert<'a> {
    let each = || rows.iter().copied();
    by_id("evenkeel_discrepancies", each().map(|it| it.id).collect())
        .column("key_hash", each().map(|it| it.hash))
        .column("bay", each().map(|it| super::shelves::bay(&it.job, it.status)))
        .column("shelf", each().map(super::shelves::number))
        .column("version", each().map(|it| it.version))
        .column("run", each().map(|it| it.run))
        .column("created_at", each().map(|it| it.created_at))
        .column("opens_at", each().map(|it| it.opens_at))
        .column("checked_at", each().map(|it| it.checked_at))
        .column("job", each().map(|it| &it.job))
        .column("status", each().map(|it| it.status))
        .column("kind", each().map(|it| it.kind.name()))
        .column("period", each().map(|it| it.period.as_deref().unwrap_or_default()))
        .column("awaits", each().map(|it| it.awaits.as_ref()))
        .column("amount", each().map(|it| it.stake.amount.as_ref().map(Decimal::to_string)))
        .column("currency", each().map(|it| &it.stake.currency))
        .column("doubt", each().map(|it| it.doubt.as_ref()))
        .column("assignee", each().map(|it| it.assignee.as_ref()))
        .column("record_key", each().map(|it| &it.key.text))
        .column("evidence", each().map(|it| &it.evidence.text))
        .sharing_repeats()
}

pub(super) fn write_compensations<'a>(rows: &[&'a Compensation], now: Timestamp) -> Insert<'a> {
    let each = || rows.iter().copied();
    by_id("evenkeel_compensations", each().map(|it| it.id).collect())
        .column("discrepancy", each().map(|it| it.discrepancy))
        .column("version", each().map(|it| it.version))
        .column("needed", each().map(|it| it.needed))
        .column("attempts", each().map(|it| it.attempts))
        .column("unconfirmed", each().map(|it| it.unconfirmed))
        .column("created_at", each().map(|it| it.created_at))
        .constant("updated_at", now)
        .column("job", each().map(|it| &it.job))
        .column("status", each().map(|it| it.status))
        .column("rule", each().map(|it| &it.rule))
        .column("idempotency_key", each().map(|it| &it.idempotency_key))
        .column("digest", each().map(|it| &it.digest))
        .column("amount", each().map(|it| it.stake.amount.as_ref().map(Decimal::to_string)))
        .column("currency", each().map(|it| &it.stake.currency))
        .column("proposer", each().map(|it| it.proposer.as_ref()))
        .column("approvers", each().map(|it| serde_json::Value::from(&it.approvers[..]).to_string()))
        .column("note", each().map(|it| it.note.as_ref()))
        .column("error", each().map(|it| it.error.as_ref()))
        .column("action", each().map(|it| &it.action.text))
        .sharing_repeats()
}

pub(super) fn write_events<'a>(rows: &[(i64, &'a Event)]) -> Insert<'a> {
    let each = || rows.iter().map(|(_, event)| *event);
    Insert::into("evenkeel_events")
        .column("discrepancy", rows.iter().map(|(id, _)| *id))
        .column("at", each().map(|it| it.at))
        .column("what", each().map(|it| it.what))
        .column("actor", each().map(|it| it.actor.as_ref()))
        .column("note", each().map(|it| it.note.as_ref()))
        .column("evidence", each().map(|it| it.evidence.as_ref().map(|evidence| &evidence.text)))
        .sharing_repeats()
}

pub(crate) async fn events(discrepancy: i64, on: &mut impl Executor) -> Result<Vec<Event>> {
    let select =
        sql("SELECT at, what, actor, note, evidence FROM evenkeel_events WHERE discrepancy = $1 ORDER BY id");
    let read = |row: &Row| {
        let evidence = row.get::<Option<String>>(4)?.map(Json::written);
        Ok(Event { at: row.get(0)?, what: row.get(1)?, actor: row.get(2)?, note: row.get(3)?, evidence })
    };
    select.bind(discrepancy).rows(on).await?.iter().map(read).collect()
}
