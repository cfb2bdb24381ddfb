//! The service that finishes abandoned moves and watches replicas.

use std::time::{Duration, Instant};

use evenkeel_ops::{Alert, AlertKind};
use evenkeel_store::{Cause, Database, Result};
use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{Lag, Mover, Node, Shard, node::Gauge};

const ROUND: Duration = Duration::from_secs(1);
/// What a shutdown may take, to give back a bucket that is being copied.
const GRACE: Duration = Duration::from_secs(5);
/// A trouble that goes on is reported again after this long.
const REPEAT: Duration = Duration::from_secs(300);

/// Finishes the moves whose process has died, and raises alerts about replicas. Any number may run.
/// `evenkeel relay` and `evenkeel serve` run one.
#[derive(Debug)]
#[must_use]
pub struct Keeper {
    alerts: Database,
    mover: Option<Mover>,
    nodes: Vec<(String, Node)>,
}

impl Keeper {
    /// One that stores its alerts in this database, whose reconciler sends them.
    pub fn new(alerts: impl Into<Database>) -> Self {
        Self { alerts: alerts.into(), mover: None, nodes: Vec::new() }
    }

    /// Looks after this mover's shards and their replicas.
    pub fn shards(mut self, mover: Mover) -> Self {
        self.nodes
            .extend(mover.shards.iter().map(|shard| (format!("shard {}", shard.name), shard.node.clone())));
        Self { mover: Some(mover), ..self }
    }

    /// Watches the replicas of a database that is no shard. `name` appears in alerts.
    pub fn replicas(mut self, name: &str, node: Node) -> Self {
        self.nodes.push((name.into(), node));
        self
    }

    /// Runs until `shutdown` completes. It waits out every outage, and a shard that is down delays no other.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let replicated = self.nodes.iter().filter(|(_, node)| !node.replicas.is_empty());
        let gauges = replicated.map(|(name, node)| Ok((name, Gauge::new(node, self.alerts.schema())?)));
        let gauges = gauges.collect::<Result<Vec<_>>>()?;
        let watching = join_all(gauges.iter().map(|(name, gauge)| self.watch(name, gauge)));
        let stop = &CancellationToken::new();
        let mover = self.mover.clone().map(|mover| mover.stop_on(stop.clone()));
        let ends = mover.iter().flat_map(|mover| mover.shards.iter().map(move |shard| (mover, shard)));
        let finishing =
            join_all(ends.map(|(mover, shard)| self.finish_moves(mover, shard, stop)).collect::<Vec<_>>());
        let overdue = async {
            shutdown.await;
            stop.cancel();
            sleep(GRACE).await;
        };
        tokio::select! {
            _ = async { tokio::join!(stop.run_until_cancelled(watching), finishing, stop.cancelled()) } => {}
            () = overdue => {}
        }
        Ok(())
    }

    async fn finish_moves(&self, mover: &Mover, shard: &Shard, stop: &CancellationToken) {
        let mut reported = None;
        while stop.run_until_cancelled(sleep(ROUND)).await.is_some() {
            // An outage of the shard itself is for its relay to report.
            let Ok(pairs) = mover.unfinished(shard).await else {
                shard.database.disconnect();
                continue;
            };
            for (from, to) in pairs {
                match mover.take_up(&from, &to).await {
                    Err(error) if error.cause() != Cause::Contention && !stop.is_cancelled() => {
                        let message =
                            format!("a move from the shard {from} to {to} cannot be finished: {error}");
                        self.report(AlertKind::Move, &format!("shard {from}"), &to, message, &mut reported)
                            .await;
                    }
                    _ => reported = None,
                }
            }
        }
    }

    async fn watch(&self, name: &str, gauge: &Gauge) {
        let replicas = &gauge.node.replicas;
        // A replica's beat may be old just because none was written, so it is judged only by those from here on.
        let (mut healthy_at, mut reported) =
            (vec![Instant::now(); replicas.len()], vec![None; replicas.len()]);
        loop {
            let Ok(lags) = gauge.lags().await else {
                healthy_at.fill(Instant::now());
                sleep(ROUND).await;
                continue;
            };
            for (index, Lag { replica, seconds, error, healthy }) in lags.into_iter().enumerate() {
                let label = [("replica", replica.clone())];
                metrics::gauge!("evenkeel_replica_healthy", &label).set(u8::from(healthy));
                metrics::gauge!("evenkeel_replica_lag_seconds", &label).set(seconds.unwrap_or(f64::NAN));
                let limit = replicas[index].max_lag;
                if healthy {
                    healthy_at[index] = Instant::now() - Duration::from_secs_f64(seconds.unwrap_or(0.0));
                    reported[index] = None;
                } else if healthy_at[index].elapsed() > limit {
                    let trouble = error.map_or_else(
                        || format!("is {:.0} s behind, past its limit of {limit:?}", seconds.unwrap_or(0.0)),
                        |error| format!("cannot be checked: {error}"),
                    );
                    let message =
                        format!("the replica {replica} {trouble}. It takes no reads until it has caught up.");
                    self.report(AlertKind::Replica, name, &index.to_string(), message, &mut reported[index])
                        .await;
                }
            }
            sleep(ROUND).await;
        }
    }

    /// Raises an alert, unless that was done lately.
    async fn report(
        &self,
        kind: AlertKind,
        job: &str,
        occasion: &str,
        message: String,
        last: &mut Option<Instant>,
    ) {
        if last.is_some_and(|at| at.elapsed() < REPEAT) {
            return;
        }
        tracing::warn!("{message}");
        let raised = async {
            let mut session = self.alerts.session().await?;
            let mut tx = session.begin().await?;
            Alert { kind, job, occasion, message }.raise(&mut tx).await?;
            tx.commit().await
        };
        match raised.await {
            Ok(()) => *last = Some(Instant::now()),
            Err(error) => tracing::warn!("that alert could not be stored, and will be later: {error}"),
        }
    }
}
