//! Choosing between a primary and its replicas.
//!
//! For each replica we keep a moment, on this process's clock, up to which it is proven to have every commit. That
//! proof never goes stale, only old, so a read's limit on lag holds however late or seldom the heartbeats come.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_store::{Backend, DatabaseUrl, Error, Result, Schema};
use futures_util::future::join_all;
use parking_lot::Mutex;
use sqlx::{
    Pool,
    pool::{PoolConnection, PoolOptions},
};
use tokio::time::timeout;

use crate::node::{Gauge, Node};

/// A pool tries a dead server until its own timeout, which is too long where another could serve.
const REPLICA_DEADLINE: Duration = Duration::from_secs(1);

/// Where a read may run. A replica qualifies if it lacks no commit that is older than the given lag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Read {
    /// On the primary.
    #[default]
    Primary,
    /// On a replica, or it fails.
    Replica(Duration),
    /// On a replica, or else on the primary.
    PreferReplica(Duration),
    /// On the primary or a replica, in the proportion of their weights.
    Weighted(Duration),
}

/// The pools of a primary and of its replicas. Cheap to clone.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use std::time::Duration;
///
/// use evenkeel_shard::{Node, Read, Replica, Replicated};
///
/// let node = "postgres://db/shop".parse::<Node>()?.replica("postgres://copy/shop".parse::<Replica>()?);
/// let shop = Replicated::<sqlx::Postgres>::new(&node, None)?;
/// let mut connection = shop.acquire(Read::PreferReplica(Duration::from_secs(2))).await?;
/// let orders: i64 = sqlx::query_scalar("SELECT count(*) FROM orders").fetch_one(&mut *connection).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Replicated<DB: Backend> {
    primary: Pool<DB>,
    replicas: Vec<Pool<DB>>,
    proofs: Arc<Proofs>,
}

impl<DB: Backend> Clone for Replicated<DB> {
    fn clone(&self) -> Self {
        Self { primary: self.primary.clone(), replicas: self.replicas.clone(), proofs: self.proofs.clone() }
    }
}

#[derive(Debug)]
struct Proofs {
    gauge: Gauge,
    known: Mutex<Known>,
    probing: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Debug, Default)]
struct Known {
    /// For each replica, the moment up to which it has every commit.
    complete: Vec<Option<Instant>>,
    /// When the latest probe ended.
    probed: Option<Instant>,
    trouble: Option<String>,
}

/// A pool that connects at first use.
pub(crate) fn lazy_pool<DB: Backend>(url: &DatabaseUrl) -> sqlx::Result<Pool<DB>> {
    PoolOptions::new().acquire_timeout(Duration::from_secs(10)).connect_lazy(url.expose())
}

impl<DB: Backend> Replicated<DB> {
    /// With pools of sqlx's default size. `schema` is where evenkeel's tables are, if not in the default one.
    pub fn new(node: &Node, schema: Option<&Schema>) -> Result<Self> {
        Self::with_pools(node, schema, lazy_pool)
    }

    /// With pools of your own making.
    pub fn with_pools(
        node: &Node,
        schema: Option<&Schema>,
        pool: impl Fn(&DatabaseUrl) -> sqlx::Result<Pool<DB>>,
    ) -> Result<Self> {
        let pool = |url: &DatabaseUrl| match pool(url) {
            Ok(pool) if DB::database(pool.clone()).dialect() == url.dialect() => Ok(pool),
            Ok(_) => Err(Error::Invalid(format!("{url} is no database of {}", DB::NAME))),
            Err(error) => Err(Error::Invalid(format!("the URL of {url} cannot be used: {error}"))),
        };
        let known = Mutex::new(Known { complete: vec![None; node.replicas.len()], ..Known::default() });
        Ok(Self {
            primary: pool(&node.url)?,
            replicas: node.replicas.iter().map(|replica| pool(&replica.url)).collect::<Result<_>>()?,
            proofs: Arc::new(Proofs { gauge: Gauge::new(node, schema)?, known, probing: Arc::default() }),
        })
    }

    /// The primary's pool, for writes.
    pub fn primary(&self) -> &Pool<DB> {
        &self.primary
    }

    /// A connection for a read.
    pub async fn acquire(&self, read: Read) -> Result<PoolConnection<DB>> {
        let (Read::Replica(lag) | Read::PreferReplica(lag) | Read::Weighted(lag)) = read else {
            return Ok(self.primary.acquire().await?);
        };
        let (node, only) = (&self.proofs.gauge.node, matches!(read, Read::Replica(_)));
        let primary_weight = if matches!(read, Read::Weighted(_)) { node.weight } else { 0 };
        let mut fresh = self.proofs.fresh(lag, only).await;
        while let Some(at) = draw(fresh.iter().map(|index| node.replicas[*index].weight), primary_weight) {
            let (index, pool) = (fresh[at], &self.replicas[fresh.swap_remove(at)]);
            match timeout(REPLICA_DEADLINE, pool.acquire()).await {
                Ok(Ok(connection)) => return Ok(connection),
                // One that is only busy is waited for, or its load would fall on the primary.
                Err(_) if pool.size() >= pool.options().get_max_connections() => {
                    if let Ok(connection) = pool.acquire().await {
                        return Ok(connection);
                    }
                }
                _ => {}
            }
            let mut known = self.proofs.known.lock();
            known.complete[index] = None;
            known.trouble = Some(format!("{} cannot be reached", node.replicas[index].url));
        }
        if only {
            let trouble =
                self.proofs.known.lock().trouble.iter().map(|why| format!(": {why}")).collect::<String>();
            return Err(Error::Unavailable(format!(
                "no replica of {} is within {lag:?} of it{trouble}",
                node.url
            )));
        }
        Ok(self.primary.acquire().await?)
    }
}

/// An index at random, in the proportion of the weights, or `None` with the weight `other`.
fn draw(mut weights: impl Iterator<Item = u32> + Clone, other: u32) -> Option<usize> {
    let total = weights.clone().map(u64::from).sum::<u64>() + u64::from(other);
    let mut ticket = fastrand::u64(..total.max(1));
    weights.position(|weight| ticket.checked_sub(weight.into()).map(|rest| ticket = rest).is_none())
}

impl Proofs {
    /// The replicas that had, at that moment, every commit older than `lag`.
    fn within(&self, lag: Duration, moment: Instant) -> Vec<usize> {
        let (known, replicas) = (self.known.lock(), &self.gauge.node.replicas);
        let qualifies = |index: &usize| {
            known.complete[*index]
                .is_some_and(|until| moment.duration_since(until) <= lag.min(replicas[*index].max_lag))
        };
        (0..replicas.len()).filter(qualifies).collect()
    }

    /// The replicas that qualify. It probes ahead of need, and waits for that only if it has to or is likely to gain.
    async fn fresh(self: &Arc<Self>, lag: Duration, needed: bool) -> Vec<usize> {
        let (now, probed) = (Instant::now(), self.known.lock().probed);
        let fresh = self.within(lag, now);
        if self.gauge.node.replicas.is_empty() {
            return fresh;
        }
        let gap = (lag / 4).clamp(Duration::from_millis(10), Duration::from_secs(1));
        let promising = probed.is_none_or(|at| !self.within(lag + gap, at).is_empty());
        if fresh.is_empty() && (needed || promising) {
            // Those who waited behind a probe share the next one.
            let turn = self.probing.clone().lock_owned().await;
            let failed_since = self.known.lock().probed.is_some_and(|at| at > now + gap);
            if self.within(lag, now).is_empty() && !failed_since {
                // In a task, so that a caller who gives up leaves the result to the others.
                let _ = tokio::spawn(self.clone().probe(turn)).await;
            }
            return self.within(lag, now);
        }
        if probed.is_none_or(|at| at.elapsed() > gap)
            && let Ok(turn) = self.probing.clone().try_lock_owned()
        {
            tokio::spawn(self.clone().probe(turn));
        }
        fresh
    }

    async fn probe(self: Arc<Self>, _turn: tokio::sync::OwnedMutexGuard<()>) {
        match self.gauge.beat().await {
            Ok(beat) => {
                let (this, beat) = (&self, &beat);
                let each = (0..self.gauge.node.replicas.len()).map(|index| async move {
                    let behind = this.gauge.behind(index, beat, Duration::from_millis(100)).await;
                    let mut known = this.known.lock();
                    known.complete[index] = behind.as_ref().ok().and_then(|it| beat.asked().checked_sub(*it));
                    known.trouble = behind.err().map(|error| error.to_string()).or(known.trouble.take());
                });
                self.known.lock().trouble = None;
                join_all(each).await;
            }
            Err(error) => self.known.lock().trouble = Some(error.to_string()),
        }
        self.known.lock().probed = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_weights() {
        fastrand::seed(1);
        let mut counts = [0_i32; 4];
        (0..8000).for_each(|_| counts[draw([1, 0, 5].into_iter(), 2).unwrap_or(3)] += 1);
        assert!(
            counts.iter().zip([1000, 0, 5000, 2000]).all(|(got, due)| (got - due).abs() <= due / 10),
            "{counts:?}"
        );
        assert_eq!(draw([0].into_iter(), 0), None);
    }
}
