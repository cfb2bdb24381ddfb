//! A consumer that spans shards.
//!
//! It runs once on each shard, in a Kafka group of its own, reads every message, and skips those of other shards'
//! buckets. So a shard that is down stops no other. These rules keep each effect once and in order through a move:
//!
//! - Each transaction locks its messages' buckets, as any writer does. While a bucket is leaving, its messages wait,
//!   and so the stored offsets stay before them. They are skipped only once it has gone.
//! - The inbox rows and the held messages move with the bucket.
//! - The new shard has skipped the bucket's messages so far. In the transaction that makes it the owner, its offsets go
//!   back to the old shard's, and its epochs go up: its lanes start again from there, and the inbox drops the repeats.
//!   A partition that a loss has stopped on the old shard stops on the new one too.

use std::collections::{BTreeSet, HashMap};

use evenkeel_store::{Bucket, Database, Error, Executor, Holding, Result, Tenure, Tx, sql};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{consumer::Setup, losses};

/// The condition for the rows of `evenkeel_offsets` and `evenkeel_inbox` that belong to such consumers.
pub const SHARDED: &str = "consumer IN (SELECT name FROM evenkeel_consumers WHERE sharded = 1)";

/// The buckets that one run of the lanes handles.
pub(crate) struct Share {
    ours: Vec<bool>,
    /// Those that a transaction could not lock.
    doubtful: Mutex<BTreeSet<Bucket>>,
}

impl Share {
    /// Call it first in the transaction that takes the partitions. It is `None` for a consumer of one database.
    pub(crate) async fn take_over(tx: &mut Tx<'_>, setup: &Setup) -> Result<Option<Self>> {
        let name = &setup.name;
        let Some(shard) = &setup.shard else {
            let sharded = sql("SELECT 1 FROM evenkeel_consumers WHERE name = $1 AND sharded = 1").bind(name);
            return match sharded.optional(tx).await? {
                None => Ok(None),
                Some(_) => Err(Error::Invalid(format!(
                    "the consumer `{name}` has run across shards, and on one alone would repeat the others' work: \
                     set `sharded = true` again, or give it another name"
                ))),
            };
        };
        // A bucket that arrives meanwhile is either seen here, or finds this run's offsets to rewind.
        let stored = sql("SELECT name FROM evenkeel_shard {for share}").column::<String>(tx).await?.pop();
        if stored.as_ref() != Some(shard) {
            return Err(Error::Invalid(format!(
                "{} is not the shard {shard}: correct its URL, or run `evenkeel migrate` with [shards]",
                setup.database
            )));
        }
        register(tx, name).await?;
        let mut ours = vec![false; Bucket::COUNT];
        for holding in Holding::read(tx, None).await? {
            ours[holding.bucket.index()] = holding.tenure.has_rows();
        }
        Ok(Some(Self { ours, doubtful: Mutex::default() }))
    }

    /// Whether the shard had the bucket when the run began.
    pub(crate) fn has(&self, bucket: Bucket) -> bool {
        self.ours[bucket.index()]
    }

    /// Fails with [`Error::Later`] unless the buckets are still ours, and then keeps them until the transaction ends.
    pub(crate) async fn lock(&self, tx: &mut Tx<'_>, buckets: BTreeSet<Bucket>) -> Result<()> {
        if Bucket::lock(tx, &Vec::from_iter(buckets.iter().copied())).await? {
            return Ok(());
        }
        self.doubtful.lock().extend(buckets);
        Err(Error::Later("a bucket is moving".into()))
    }

    /// Those of these buckets that are known not to be owned, each with its tenure.
    pub(crate) async fn moving(
        &self,
        database: &Database,
        buckets: BTreeSet<Bucket>,
    ) -> Result<HashMap<Bucket, Tenure>> {
        let asked: Vec<_> = self.doubtful.lock().intersection(&buckets).copied().collect();
        if asked.is_empty() {
            return Ok(HashMap::new());
        }
        let holdings = Holding::read(&mut database.session().await?, Some(&asked)).await?;
        // The row of a bucket whose return was given up is removed.
        let mut tenures: HashMap<_, _> = asked.into_iter().map(|bucket| (bucket, Tenure::Gone)).collect();
        tenures.extend(holdings.iter().map(|it| (it.bucket, it.tenure)));
        self.doubtful.lock().retain(|bucket| tenures.get(bucket) != Some(&Tenure::Owned));
        tenures.retain(|_, tenure| *tenure != Tenure::Owned);
        Ok(tenures)
    }
}

async fn register(tx: &mut Tx<'_>, name: &str) -> Result<()> {
    for statement in [
        "INSERT {ignore} INTO evenkeel_consumers (name) VALUES ($1) {if absent}",
        "UPDATE evenkeel_consumers SET sharded = 1 WHERE name = $1 AND sharded = 0",
    ] {
        sql(statement).bind(name).execute(tx).await?;
    }
    Ok(())
}

/// Whether the partitions were not taken by another instance, so that a move must be what fenced this one.
#[cfg(feature = "kafka")]
pub(crate) async fn was_rewound(setup: &Setup, parts: &[String]) -> Result<bool> {
    let taken = sql(
        "SELECT 1 FROM evenkeel_offsets WHERE consumer = $1 AND part = ANY($2) AND coalesce(holder, '') <> $3",
    );
    let taken = taken.bind(&setup.name).bind(evenkeel_store::Value::list(parts)).bind(&setup.holder);
    Ok(taken.rows(&mut setup.database.session().await?).await?.is_empty())
}

/// How far the consumers of a bucket's old shard had come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bookmarks {
    /// Each consumer, with the time up to which its inbox has forgotten.
    consumers: Vec<(String, Option<Timestamp>)>,
    /// Consumer, partition, and the first offset that is not finished.
    offsets: Vec<(String, String, i64)>,
    /// Consumer, partition, and the id of the topic that its offset belongs to.
    #[serde(default)]
    topic_ids: Vec<(String, String, String)>,
    /// Consumer, partition, and the first offset that is lost, if that is known.
    #[serde(default)]
    losses: Vec<(String, String, Option<i64>)>,
}

impl Bookmarks {
    /// Read them while the bucket is leaving, and after its inbox rows.
    pub async fn read(on: &mut impl Executor) -> Result<Self> {
        let mut bookmarks = Self::default();
        for row in
            sql("SELECT name, forgotten_until FROM evenkeel_consumers WHERE sharded = 1").rows(on).await?
        {
            bookmarks.consumers.push((row.get(0)?, row.get(1)?));
        }
        let offsets = format!(
            "SELECT consumer, part, next_offset, topic_id FROM evenkeel_offsets WHERE next_offset >= 0 AND {SHARDED}"
        );
        for row in sql(offsets).rows(on).await? {
            bookmarks.offsets.push((row.get(0)?, row.get(1)?, row.get(2)?));
            if let Some(id) = row.get(3)? {
                bookmarks.topic_ids.push((row.get(0)?, row.get(1)?, id));
            }
        }
        let lost = format!("SELECT consumer, part, first_offset FROM evenkeel_losses WHERE {SHARDED}");
        for row in sql(lost).rows(on).await? {
            bookmarks.losses.push((row.get(0)?, row.get(1)?, row.get(2)?));
        }
        Ok(bookmarks)
    }

    /// Tells the new shard of the consumers, and of what they have forgotten.
    pub async fn introduce(&self, tx: &mut Tx<'_>) -> Result<()> {
        for (name, forgotten) in &self.consumers {
            register(tx, name).await?;
            let update = sql("UPDATE evenkeel_consumers SET forgotten_until = coalesce($2, forgotten_until)
                              WHERE name = $1 AND (forgotten_until IS NULL OR forgotten_until < $2)");
            update.bind(name).bind(*forgotten).execute(tx).await?;
        }
        Ok(())
    }

    /// Has the new shard's consumers go on from no later than here. Call it first in the transaction.
    pub async fn rewind(&self, tx: &mut Tx<'_>) -> Result<()> {
        let rows = Self::restart(tx).await?;
        for (consumer, part, own) in rows {
            let theirs = self.offsets.iter().find(|it| it.0 == consumer && it.1 == part).map(|it| it.2);
            // No offset is the partition's start, and comes before every other.
            if theirs < own {
                let update =
                    sql("UPDATE evenkeel_offsets SET next_offset = $3 WHERE consumer = $1 AND part = $2");
                update.bind(consumer).bind(part).bind(theirs).execute(tx).await?;
            }
        }
        // An offset in another topic of the same name says nothing about this one.
        for (consumer, part, id) in &self.topic_ids {
            let update = sql("UPDATE evenkeel_offsets SET next_offset = NULL, final_offset = NULL
                              WHERE consumer = $1 AND part = $2 AND topic_id <> $3");
            update.bind(consumer).bind(part).bind(id).execute(tx).await?;
        }
        for (consumer, part, first_offset) in &self.losses {
            losses::record(tx, consumer, part, *first_offset).await?;
        }
        Ok(())
    }

    /// Fences the running lanes, so that they start again from what the database has, and returns their offsets.
    pub async fn restart(tx: &mut Tx<'_>) -> Result<Vec<(String, String, Option<i64>)>> {
        sql("SELECT 1 FROM evenkeel_shard {for update}").rows(tx).await?;
        let offsets = sql(format!(
            "SELECT consumer, part, next_offset FROM evenkeel_offsets WHERE {SHARDED} ORDER BY consumer, part {{for update}}"
        ));
        let rows = offsets.rows(tx).await?;
        sql(format!("UPDATE evenkeel_offsets SET epoch = epoch + 1 WHERE {SHARDED}")).execute(tx).await?;
        rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?, row.get(2)?))).collect()
    }
}
