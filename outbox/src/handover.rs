//! Keeping each key's order when its bucket moves to another shard, whose log shares no order with the old one.
//!
//! The new shard takes writes at once, so none waits for a relay. But the bucket is *gated* there: its relays hold the
//! bucket's messages. Once the old shard's relays have passed a *barrier*, which is the end of its log, what they have
//! set aside is copied in front of those, and the same transaction opens the gate.
//!
//! A relay reads the gates when it starts and when it meets a *signal* in the log. Each change of a gate commits with
//! one, which thus comes before every message that was enqueued after it. An outbox that is no shard's pays nothing.

use std::collections::HashSet;

use evenkeel_store::{Bucket, Executor, Insert, Record, Result, Session, Tx, sql};

use crate::{INVALIDATIONS, log};

/// The topic of signals. A relay passes over them.
pub(crate) const SIGNALS: &str = "evenkeel.shards";

/// Has the relays hold the messages of these buckets, until the older ones have come from that shard.
pub async fn close_gates(tx: &mut Tx<'_>, buckets: &[Bucket], shard: &str) -> Result<()> {
    Insert::into("evenkeel_gates")
        .constant("shard", shard)
        .column("bucket", buckets.iter().copied())
        .execute(tx)
        .await?;
    signal(tx).await
}

/// Opens those of these gates that wait for that shard, and returns them. Their messages must come in this transaction.
pub async fn open_gates(tx: &mut Tx<'_>, buckets: &[Bucket], shard: &str) -> Result<Vec<Bucket>> {
    let gates = |verb: &str| {
        sql(format!("{verb} FROM evenkeel_gates WHERE bucket = ANY($1) AND shard = $2"))
            .bind(Bucket::list(buckets))
            .bind(shard)
    };
    let closed = gates("SELECT bucket").push("ORDER BY bucket {for update}").column(tx).await?;
    gates("DELETE").execute(tx).await?;
    signal(tx).await.map(|()| closed)
}

/// The closed gates, in order, each with the shard that it waits for.
pub async fn closed_gates(on: &mut impl Executor) -> Result<Vec<(Bucket, String)>> {
    let rows = sql("SELECT bucket, shard FROM evenkeel_gates ORDER BY bucket").rows(on).await?;
    rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
}

async fn signal(tx: &mut Tx<'_>) -> Result<()> {
    sql("INSERT INTO evenkeel_outbox (topic) VALUES ($1)").bind(SIGNALS).execute(tx).await.map(drop)
}

/// A place in a log that comes after every message that had committed when it was taken.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Barrier(i64);

impl Barrier {
    /// The end of the log.
    pub async fn take(on: &mut impl Executor) -> Result<Self> {
        sql("SELECT coalesce(max(seq), 0) FROM evenkeel_outbox").row(on).await?.get(0).map(Self)
    }

    /// Whether every subscription has published or set aside all that is before it.
    pub async fn is_passed(self, session: &mut Session) -> Result<bool> {
        let mut tx = session.snapshot().await?;
        let first = log::first_unpassed(&mut tx, i64::MAX).await?;
        let unpassed = sql("SELECT seq FROM evenkeel_logged
                            WHERE seq >= $1 AND seq <= $2 AND passed = 0 AND topic NOT IN ($3, $4) ORDER BY seq LIMIT 1");
        let unpassed = unpassed.bind(first).bind(self.0).bind(SIGNALS).bind(INVALIDATIONS);
        let passed = unpassed.patient().optional(&mut tx).await?.is_none();
        tx.rollback().await.map(|()| passed)
    }
}

/// The buckets whose messages must wait.
#[derive(Clone, Default)]
pub(crate) struct Gates(HashSet<Bucket>);

impl Gates {
    pub(crate) async fn read(on: &mut impl Executor) -> Result<Self> {
        Ok(Self(closed_gates(on).await?.into_iter().map(|(bucket, _)| bucket).collect()))
    }

    /// Those of them that are still closed. They stay so until the transaction ends.
    pub(crate) async fn lock(&self, tx: &mut Tx<'_>) -> Result<Self> {
        if self.0.is_empty() {
            return Ok(Self::default());
        }
        let closed =
            sql("SELECT bucket FROM evenkeel_gates WHERE bucket = ANY($1) ORDER BY bucket {for share}");
        let closed = closed.bind(Bucket::list(&Vec::from_iter(self.0.iter().copied())));
        Ok(Self(closed.column(tx).await?.into_iter().collect()))
    }

    pub(crate) fn stop(&self, record: &Record<'_>) -> bool {
        !self.0.is_empty() && record.key.is_some_and(|key| self.0.contains(&Bucket::of(key)))
    }
}
