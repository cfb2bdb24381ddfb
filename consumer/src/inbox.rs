//! The inbox: a row for each message that a consumer has handled or is holding.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use evenkeel_store::{Bucket, Insert, Result, Tx, Value, sql};
use jiff::Timestamp;
use sha2::{Digest, Sha256};

use crate::consumer::Setup;

const SWEEP_ROWS: usize = 5000;

/// What a message is known by: its source, and its id there.
pub(crate) type Identity<'a> = (&'a str, &'a str);

/// The source of business keys. No message has it: an empty `ce_source` is replaced.
pub(crate) const BUSINESS_KEY: &str = "";

/// Why a message from before the [`horizon`] is parked.
pub(crate) const TOO_OLD: &str =
    "it is older than what the inbox remembers, and may have been handled: retry it if it was not";

pub(crate) fn digest(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Any producer's id as text that every database can index: itself, or else its digest.
pub(crate) fn storable(bytes: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok(text) if (1..=255).contains(&text.len()) && !text.contains('\0') => text.into(),
        _ => format!("sha256:{}", digest(bytes)).into(),
    }
}

/// Records the identities, each with its message's bucket, and says of each whether this is its first time.
/// If another transaction is recording one, this waits for its outcome.
pub(crate) async fn accept(
    tx: &mut Tx<'_>,
    consumer: &str,
    identities: &[Identity<'_>],
    buckets: Vec<Bucket>,
) -> Result<Vec<bool>> {
    let batch = fastrand::i64(..);
    let inserted = Insert::into("evenkeel_inbox")
        .constant("consumer", consumer)
        .constant("batch", batch)
        .column("source", identities.iter().map(|(source, _)| *source))
        .column("id", identities.iter().map(|(_, id)| *id))
        .column("bucket", buckets)
        .if_absent()
        .execute(tx)
        .await?;
    if inserted == 0 || inserted == identities.len() as u64 {
        return Ok(vec![inserted > 0; identities.len()]);
    }
    // The consumer stays out of the condition, so that no planner prefers the index that starts with it.
    let rows = sql("SELECT source, id, consumer FROM evenkeel_inbox WHERE id = ANY($1) AND batch = $2")
        .bind(Value::list(identities.iter().map(|(_, id)| *id)))
        .bind(batch)
        .rows(tx)
        .await?;
    let mut ours = HashSet::new();
    for row in &rows {
        if row.get::<Cow<'_, str>>(2)? == consumer {
            ours.insert((row.get::<Cow<'_, str>>(0)?, row.get::<Cow<'_, str>>(1)?));
        }
    }
    Ok(identities.iter().map(|(source, id)| ours.remove(&((*source).into(), (*id).into()))).collect())
}

/// Takes back identities that this transaction accepted and has no time left to handle.
pub(crate) async fn withdraw(tx: &mut Tx<'_>, consumer: &str, identities: &[Identity<'_>]) -> Result<()> {
    let mut by_source = BTreeMap::<_, Vec<_>>::new();
    for (source, id) in identities {
        by_source.entry(*source).or_default().push(*id);
    }
    // As above; here the consumer is compared in a form that no index serves.
    let unindexed =
        evenkeel_store::Executor::dialect(tx).pick("consumer || ''", "CONCAT(consumer)", "+consumer");
    for (source, ids) in by_source {
        let removal = sql(format!(
            "DELETE FROM evenkeel_inbox WHERE id = ANY($1) AND {unindexed} = $2 AND source = $3"
        ));
        removal.bind(Value::list(ids)).bind(consumer).bind(source).execute(tx).await?;
    }
    Ok(())
}

/// A message enqueued at this time or before may have been handled and forgotten. Call it after [`accept`].
/// It costs no query if the `oldest` in question is recent.
pub(crate) async fn horizon(
    tx: &mut Tx<'_>,
    setup: &Setup,
    oldest: Option<Timestamp>,
) -> Result<Option<Timestamp>> {
    let recent = (setup.retention / 2).min(Duration::from_secs(3600));
    if oldest.is_none_or(|oldest| {
        Timestamp::now().duration_since(oldest).try_into().is_ok_and(|age: Duration| age < recent)
    }) {
        return Ok(None);
    }
    let stored = sql("SELECT forgotten_until FROM evenkeel_consumers WHERE name = $1").bind(&setup.name);
    let forgotten = stored.column::<Option<Timestamp>>(tx).await?.pop().flatten();
    // The producer's clock may be ahead of this database's.
    let skew = (setup.retention / 100).min(Duration::from_secs(60));
    Ok(forgotten.map(|until| until.checked_add(skew).unwrap_or(until)))
}

/// Forgets the messages that are older than the retention, and records up to when.
pub(crate) async fn sweep(setup: &Setup) -> Result<()> {
    loop {
        let mut session = setup.database.session().await?;
        let oldest = sql(format!(
            "SELECT max(received_at) FROM (
                 SELECT received_at FROM evenkeel_inbox WHERE consumer = $1 AND received_at < {{now + $2}}
                 ORDER BY received_at LIMIT {SWEEP_ROWS}
             ) oldest"
        ));
        let oldest = oldest.bind(&setup.name).bind(Value::ago(setup.retention)).row(&mut session).await?;
        let Some(until) = oldest.get::<Option<Timestamp>>(0)? else { return Ok(()) };
        let started = std::time::Instant::now();
        let mut tx = session.begin().await?;
        let row = sql("INSERT {ignore} INTO evenkeel_consumers (name) VALUES ($1) {if absent}");
        row.bind(&setup.name).execute(&mut tx).await?;
        for statement in [
            "UPDATE evenkeel_consumers SET forgotten_until = $2
             WHERE name = $1 AND (forgotten_until IS NULL OR forgotten_until < $2)",
            "DELETE FROM evenkeel_inbox WHERE consumer = $1 AND received_at <= $2",
        ] {
            sql(statement).bind(&setup.name).bind(until).execute(&mut tx).await?;
        }
        tx.commit().await?;
        // Leave the database half of the time.
        tokio::time::sleep(started.elapsed()).await;
    }
}
