//! Every write to the transactions' table.
//!
//! A write names the stamp of the row that it was made from, and is dropped if the row has another by now. That alone
//! keeps instances, callers and people from contradicting each other; a claim on the due work only saves effort.
//! What follows from a write (its due work, messages, alert and entry in the audit log) commits with it.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use evenkeel_ops::{Alert, AlertKind};
use evenkeel_outbox::Outbox;
use evenkeel_store::{Cause, Database, Dialect, Executor, Insert, Item, Result, Tx, Value, sql};

use crate::{
    Status, audit,
    machine::Next,
    plan::Publication,
    record::{Record, queue},
    service::Slot,
};

pub(crate) struct Change {
    pub record: Record,
    /// The plan's text, if the row is new.
    pub creates: Option<String>,
    pub due: Due,
}

/// What becomes of the transaction's due work.
pub(crate) enum Due {
    Keep,
    Within(Duration),
    /// A new transaction goes straight to a worker in this process.
    Claim(Slot),
    Release(Item, Duration),
    Remove,
}

impl Change {
    /// A change by someone who will not make the calls that follow from it.
    pub(crate) fn handing_over(record: Record) -> Self {
        let due = match record.next() {
            Next::Call(_) | Next::Expire => Due::Within(Duration::ZERO),
            Next::Wait(wait) => Due::Within(wait),
            Next::Rest => Due::Remove,
        };
        Self { record, creates: None, due }
    }
}

/// What a change has come to, once its transaction commits.
#[derive(Default)]
pub(crate) struct Written {
    /// `None` if it was dropped.
    pub stamp: Option<i64>,
    item: Option<Item>,
}

/// What became of a change in a batch.
pub(crate) enum Batched {
    /// The record as it now stands, unless the change was dropped.
    Done(Option<Record>),
    /// A start in the batch has to wait, so each caller must [`commit`] its own.
    Returned(Change),
}

/// Writes many callers' changes at once. It does not wait for an id that someone's open transaction has started,
/// since all that follow would wait too.
pub(crate) async fn commit_batch(database: &Database, changes: Vec<Change>) -> Result<Vec<Batched>> {
    let is_hasty = database.dialect() != Dialect::Sqlite && changes.iter().any(|it| it.creates.is_some());
    match attempt(database, &changes, is_hasty).await {
        Err(error) if error.cause() == Cause::Contention => {
            let is_start: Vec<_> = changes.iter().map(|it| it.creates.is_some()).collect();
            let (starts, others): (Vec<_>, Vec<_>) = changes.into_iter().partition(|it| it.creates.is_some());
            let mut others = commit(database, others).await?.into_iter().map(Batched::Done);
            let mut starts = starts.into_iter().map(Batched::Returned);
            Ok(is_start
                .into_iter()
                .filter_map(|is_start| if is_start { starts.next() } else { others.next() })
                .collect())
        }
        written => Ok(conclude(changes, written?).into_iter().map(Batched::Done).collect()),
    }
}

/// Writes changes in one transaction. Gives the record as it now stands for each that was not dropped.
pub(crate) async fn commit(database: &Database, changes: Vec<Change>) -> Result<Vec<Option<Record>>> {
    let mut tries = 0;
    loop {
        tries += 1;
        match attempt(database, &changes, false).await {
            Err(error) if error.cause() == Cause::Contention && tries < 5 => {}
            written => return Ok(conclude(changes, written?)),
        }
    }
}

async fn attempt(database: &Database, changes: &[Change], is_hasty: bool) -> Result<Vec<Written>> {
    let (mut session, dialect) = (database.session().await?, database.dialect());
    let mut tx = session.begin().await?;
    if is_hasty {
        sql(dialect.lock_limit(std::time::Duration::from_millis(200))).script(&mut tx).await?;
    }
    let written = write(database, &mut tx, changes).await?;
    // After an error the connection is closed, and the setting goes with it.
    if is_hasty && dialect == Dialect::MySql {
        sql("SET innodb_lock_wait_timeout = DEFAULT").script(&mut tx).await?;
    }
    tx.commit().await.map(|()| written)
}

fn conclude(changes: Vec<Change>, written: Vec<Written>) -> Vec<Option<Record>> {
    let conclude = |(Change { mut record, due, .. }, Written { stamp, item })| {
        (record.stamp, record.stored_phase) = (stamp?, record.progress.phase);
        record.author = None;
        if let (Due::Claim(slot), Some(item)) = (due, item) {
            slot.fill(item, Some(record.clone()));
        }
        Some(record)
    };
    changes.into_iter().zip(written).map(conclude).collect()
}

pub(crate) async fn write(database: &Database, tx: &mut Tx<'_>, changes: &[Change]) -> Result<Vec<Written>> {
    let stamps: Vec<_> = changes.iter().map(|_| fastrand::i64(..)).collect();
    let (mut new, mut old): (Vec<_>, Vec<_>) =
        changes.iter().zip(stamps.iter().copied()).partition(|(change, _)| change.creates.is_some());
    // In one order on every instance, so that they do not deadlock.
    new.sort_by(|a, b| a.0.record.id().cmp(b.0.record.id()));
    old.sort_by(|a, b| a.0.record.id().cmp(b.0.record.id()));
    let stored: HashSet<_> = insert(tx, &new).await?.into_iter().chain(update(tx, &old).await?).collect();
    let mut written: Vec<_> =
        stamps.iter().map(|stamp| Written { stamp: stored.get(stamp).copied(), item: None }).collect();
    schedule(tx, changes, &mut written).await?;
    let records = changes.iter().zip(&written).filter(|(_, it)| it.stamp.is_some());
    let records: Vec<_> = records.map(|(change, _)| &change.record).collect();
    audit::record(tx, &records).await?;
    announce(database, tx, records).await?;
    Ok(written)
}

fn progress_texts(changes: &[(&Change, i64)]) -> Result<Vec<String>> {
    changes.iter().map(|(change, _)| Ok(serde_json::to_string(&change.record.progress)?)).collect()
}

/// Gives the stamps of the rows that are new.
pub(crate) async fn insert(on: &mut impl Executor, changes: &[(&Change, i64)]) -> Result<Vec<i64>> {
    let records: Vec<_> = changes.iter().map(|(change, _)| &change.record).collect();
    let (ids, stamps): (Vec<_>, Vec<_>) = changes.iter().map(|(it, stamp)| (it.record.id(), *stamp)).unzip();
    let insert = Insert::into("evenkeel_transactions")
        .column("id", ids.clone())
        .column("coordinator", records.iter().map(|record| &*record.coordinator))
        .column("status", records.iter().map(|record| record.progress.status()))
        .column("plan", changes.iter().map(|(change, _)| change.creates.as_ref()))
        .column("progress", progress_texts(changes)?)
        .column("stamp", stamps.clone());
    if insert.if_absent().execute(on).await? == changes.len() as u64 {
        return Ok(stamps);
    }
    sql("SELECT stamp FROM evenkeel_transactions WHERE id = ANY($1)").bind(Value::list(ids)).column(on).await
}

/// Gives the new stamps of the rows that still had their old one.
async fn update(tx: &mut Tx<'_>, changes: &[(&Change, i64)]) -> Result<Vec<i64>> {
    let progress = progress_texts(changes)?;
    if tx.dialect() == Dialect::Postgres && !changes.is_empty() {
        // `ANY` keeps a plan that was made for an empty table from reading all of a full one.
        let update = sql("UPDATE evenkeel_transactions t
             SET status = given.status, progress = given.progress, stamp = given.stamp, updated_at = {now}
             FROM unnest($1, $2, $3, $4, $5) AS given (id, was, status, progress, stamp)
             WHERE t.id = ANY($1) AND t.id = given.id AND t.stamp = given.was
             RETURNING t.stamp")
        .bind(Value::list(changes.iter().map(|(change, _)| change.record.id())))
        .bind(Value::list(changes.iter().map(|(change, _)| change.record.stamp)))
        .bind(Value::list(changes.iter().map(|(change, _)| change.record.progress.status())))
        .bind(Value::list(progress))
        .bind(Value::list(changes.iter().map(|(_, stamp)| *stamp)));
        return update.column(tx).await;
    }
    let mut stamps = Vec::new();
    for ((Change { record, .. }, stamp), progress) in changes.iter().zip(progress) {
        let update = sql("UPDATE evenkeel_transactions
                          SET status = $3, progress = $4, stamp = $5, updated_at = {now}
                          WHERE id = $1 AND stamp = $2");
        let update = update.bind(record.id()).bind(record.stamp).bind(record.progress.status());
        if update.bind(progress).bind(*stamp).execute(tx).await? == 1 {
            stamps.push(*stamp);
        }
    }
    Ok(stamps)
}

/// One statement for each kind of change to the due work, where the queue has one for many items.
async fn schedule(tx: &mut Tx<'_>, changes: &[Change], written: &mut [Written]) -> Result<()> {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    enum Kind {
        Add(Duration),
        Claim,
        Remove,
    }
    let mut groups = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (index, change) in changes.iter().enumerate() {
        let kind = match &change.due {
            _ if written[index].stamp.is_none() => continue,
            Due::Keep => continue,
            Due::Release(item, delay) => {
                item.put_off(tx, whole_millis(*delay)).await?;
                continue;
            }
            Due::Within(delay) => Kind::Add(whole_millis(*delay)),
            Due::Claim(_) => Kind::Claim,
            Due::Remove => Kind::Remove,
        };
        let (indexes, ids) = groups.entry((&change.record.coordinator, kind)).or_default();
        indexes.push(index);
        ids.push(change.record.id().clone());
    }
    for ((coordinator, kind), (indexes, ids)) in groups {
        let queue = queue(coordinator);
        match kind {
            Kind::Add(delay) => queue.add(tx, &ids, delay).await?,
            Kind::Remove => queue.remove(tx, &ids).await?,
            Kind::Claim => {
                for (index, item) in indexes.into_iter().zip(queue.add_claimed(tx, &ids).await?) {
                    written[index].item = Some(item);
                }
            }
        }
    }
    Ok(())
}

/// Rounds up, so that nothing falls due just before its time.
fn whole_millis(delay: Duration) -> Duration {
    Duration::from_millis(delay.as_micros().div_ceil(1000) as u64)
}

async fn announce(database: &Database, tx: &mut Tx<'_>, records: Vec<&Record>) -> Result<()> {
    let mut messages = Vec::new();
    for record in &records {
        if record.stored_phase.commits().is_none() && record.progress.phase.commits() == Some(true) {
            messages.extend(record.plan.publish.iter().map(Publication::message));
        }
    }
    if !messages.is_empty() {
        Outbox::of(database).enqueue_all(&mut tx.connection(), messages).await?;
    }
    // One occasion for all, so that a participant's outage is one alert and not thousands.
    if let Some(record) = records.into_iter().find(|record| record.progress.status() == Status::Stuck) {
        // Without the error, which may repeat a payload.
        let message = format!(
            "{}: transactions are stuck, the latest being the {} {:?} while {}",
            record.coordinator,
            record.plan.mode,
            record.id(),
            record.progress.phase,
        );
        tracing::warn!("{message}");
        Alert { kind: AlertKind::Parked, job: &record.coordinator, occasion: "transactions", message }
            .raise(tx)
            .await?;
    }
    Ok(())
}
