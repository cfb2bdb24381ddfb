//! Opening a transaction on a key's shard.
//!
//! The map in memory is only a guess. The transaction's first statement asks the shard itself, and a writer's also
//! locks the answer, so the bucket cannot leave before it ends. A shard that no longer has the bucket says who took it.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use evenkeel_store::{Backend, Bucket, Cause, DatabaseUrl, Error, Holding, Link, Result, Route, Tenure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use sqlx::{AssertSqlSafe, Pool, SqlSafeStr, Transaction};

use crate::{Read, Replicated, Routed, Shards, replicated::lazy_pool};

const UNKNOWN: usize = usize::MAX;

/// The pools of all shards, and the way from a key to its own. Cheap to clone.
pub struct Router<DB: Backend> {
    inner: Arc<Inner<DB>>,
    patience: Duration,
}

struct Inner<DB: Backend> {
    shards: Shards,
    pools: Vec<Replicated<DB>>,
    /// For each bucket, the shard where it was last seen.
    map: Vec<AtomicUsize>,
}

impl<DB: Backend> Clone for Router<DB> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), patience: self.patience }
    }
}

#[derive(Clone, Copy)]
enum Access<'a> {
    /// With the statements that begin it.
    Write(&'a str),
    Read(Read),
}

impl<DB: Backend> Router<DB> {
    /// With pools of sqlx's default size, which connect at first use.
    pub fn new(shards: &Shards) -> Result<Self> {
        Self::with_pools(shards, lazy_pool)
    }

    /// With pools of your own making, one for each primary and replica. Make them lazy, so that a service can start
    /// while a shard is down.
    pub fn with_pools(
        shards: &Shards,
        pool: impl Fn(&DatabaseUrl) -> sqlx::Result<Pool<DB>>,
    ) -> Result<Self> {
        let pools = shards.iter().map(|shard| Replicated::with_pools(&shard.node, shards.schema(), &pool));
        let map = Bucket::all().map(|_| AtomicUsize::new(UNKNOWN)).collect();
        let inner = Inner { shards: shards.clone(), pools: pools.collect::<Result<_>>()?, map };
        Ok(Self { inner: Arc::new(inner), patience: Duration::from_secs(30) })
    }

    /// How long a transaction waits for its bucket to finish moving, before it fails with [`Error::Later`].
    /// The default is 30 s.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Each shard's name and pools: for its consumers, and for tables that are the same on all.
    pub fn pools(&self) -> impl Iterator<Item = (&str, &Replicated<DB>)> + Clone {
        self.inner.shards.iter().map(crate::Shard::name).zip(&self.inner.pools)
    }

    /// Begins a transaction on the key's shard. If its bucket is moving, this waits and begins on the new one.
    pub fn begin(&self, key: impl ToString) -> impl Future<Output = Result<Routed<DB>>> + Send {
        let statement = self.inner.shards.all[0].database.dialect().pick("BEGIN", "BEGIN", "BEGIN IMMEDIATE");
        self.begin_with(key, statement)
    }

    /// Like [`begin`](Self::begin), with your own statement, as for an isolation level. On SQLite it must be `IMMEDIATE`.
    pub fn begin_with(
        &self,
        key: impl ToString,
        statement: &str,
    ) -> impl Future<Output = Result<Routed<DB>>> + Send {
        self.open(Bucket::of(key.to_string()), Access::Write(statement))
    }

    /// Begins a read-only snapshot on the key's shard or one of its replicas. It takes no lock, and goes on while the
    /// bucket is copied.
    pub fn read(&self, key: impl ToString, read: Read) -> impl Future<Output = Result<Routed<DB>>> + Send {
        self.open(Bucket::of(key.to_string()), Access::Read(read))
    }

    async fn open(&self, bucket: Bucket, mut access: Access<'_>) -> Result<Routed<DB>> {
        let (Inner { shards, map, .. }, started) = (&*self.inner, Instant::now());
        let (known, mut relocated) = (&map[bucket.index()], false);
        for tries in 0_u32.. {
            let index = match known.load(Relaxed) {
                UNKNOWN => self.locate(bucket, None).await?,
                index => index,
            };
            let shard = &shards.all[index];
            let holding = match self.try_on(index, bucket, access).await {
                Ok(Ok(tx)) => {
                    return Ok(Routed { tx, route: Route { bucket, database: shard.database.clone() } });
                }
                Ok(Err(holding)) => holding,
                Err(error) if error.cause() == Cause::Contention && started.elapsed() < self.patience => {
                    continue;
                }
                // It may have been emptied and switched off since this process last used the bucket.
                Err(error) if error.cause() == Cause::Outage && !std::mem::replace(&mut relocated, true) => {
                    self.locate(bucket, Some(index)).await.map_err(|_| shard.blame(error))?;
                    continue;
                }
                Err(error) => return Err(shard.blame(error)),
            };
            match holding {
                Some(Holding { tenure: Tenure::Owned | Tenure::Leaving, .. }) => {}
                Some(Holding { peer: Some(peer), .. }) => known.store(self.peer(bucket, &peer)?, Relaxed),
                _ => known.store(UNKNOWN, Relaxed),
            }
            // A replica may not have the bucket yet.
            if let (2.., Access::Read(Read::PreferReplica(_) | Read::Weighted(_))) = (tries, access) {
                access = Access::Read(Read::Primary);
            }
            if started.elapsed() > self.patience {
                break;
            }
            if tries > 0 {
                tokio::time::sleep(
                    (started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)),
                )
                .await;
            }
        }
        Err(Error::Later(format!(
            "bucket {bucket} has been moving for over {:?}; `evenkeel shards status` shows how far it is",
            self.patience
        )))
    }

    /// The transaction, or else what the shard says about the bucket.
    async fn try_on(
        &self,
        index: usize,
        bucket: Bucket,
        access: Access<'_>,
    ) -> Result<Result<Transaction<'static, DB>, Option<Holding>>> {
        let pools = &self.inner.pools[index];
        let mut tx = match access {
            Access::Write(statement) => {
                pools.primary().begin_with(AssertSqlSafe(statement.to_owned())).await?
            }
            Access::Read(read) => self.snapshot(pools.acquire(read).await?).await?,
        };
        let mut link = self.link(&mut tx);
        let writes = matches!(access, Access::Write(_));
        if writes && Bucket::lock(&mut link, &[bucket]).await? {
            return Ok(Ok(tx));
        }
        let holding = Holding::read(&mut link, Some(&[bucket])).await?.pop();
        if !writes && holding.as_ref().is_some_and(|it| it.tenure.has_rows()) {
            return Ok(Ok(tx));
        }
        tx.rollback().await?;
        Ok(Err(holding))
    }

    /// What it reads, the buckets included, is all of one moment.
    pub(crate) async fn snapshot(
        &self,
        connection: sqlx::pool::PoolConnection<DB>,
    ) -> Result<Transaction<'static, DB>> {
        let statement = self.inner.shards.all[0].database.dialect().pick(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION READ ONLY",
            "BEGIN",
        );
        Ok(Transaction::begin(connection, Some(statement.into_sql_str())).await?)
    }

    pub(crate) fn link<'c>(&'c self, connection: &'c mut DB::Connection) -> Link<'c> {
        Link::borrowed(DB::erase(connection), self.inner.shards.schema())
    }

    pub(crate) fn shards(&self) -> &Shards {
        &self.inner.shards
    }

    fn peer(&self, bucket: Bucket, name: &str) -> Result<usize> {
        self.inner.shards.position(name).map_err(|_| {
            Error::Setup(format!(
                "bucket {bucket} is on the shard {name}, which this process does not list: add it"
            ))
        })
    }

    /// Asks all shards but one at once, learns from each answer, and waits for no more once the bucket is found.
    async fn locate(&self, bucket: Bucket, except: Option<usize>) -> Result<usize> {
        let Inner { shards, pools, map } = &*self.inner;
        let ask = |index: usize| async move {
            let holdings = async {
                let mut connection = pools[index].primary().acquire().await?;
                Holding::read(&mut self.link(&mut connection), None).await
            };
            (index, holdings.await)
        };
        let mut answers: FuturesUnordered<_> =
            (0..pools.len()).filter(|index| Some(*index) != except).map(ask).collect();
        let (mut failure, mut trace) = (None, None);
        while let Some((index, holdings)) = answers.next().await {
            let holdings =
                holdings.map_err(|error| failure = Some(shards.all[index].blame(error))).unwrap_or_default();
            for holding in holdings.iter().filter(|holding| holding.tenure.has_rows()) {
                map[holding.bucket.index()].store(index, Relaxed);
            }
            match holdings.iter().find(|holding| holding.bucket == bucket) {
                Some(holding) if holding.tenure.has_rows() => return Ok(index),
                Some(_) => trace = Some(index),
                None => {}
            }
        }
        // In the midst of a move nobody has it, and either end leads to it.
        match (failure, trace.filter(|_| except.is_none())) {
            (Some(error), _) => Err(error),
            (None, Some(index)) => Ok(index),
            (None, None) => Err(Error::Setup(format!(
                "no listed shard has bucket {bucket}: list every shard, and run `evenkeel migrate` with them"
            ))),
        }
    }
}

impl<DB: Backend> fmt::Debug for Router<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router").field("shards", &self.inner.shards).finish_non_exhaustive()
    }
}
