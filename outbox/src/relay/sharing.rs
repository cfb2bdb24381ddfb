//! Sharing the shards' relays out among instances.
//!
//! Every instance runs a relay for every shard, so any can take over. To spread the work, one that stands by leaves a
//! bid on the shard with the number of relays that it leads, and a leader that leads at least two more steps down.
//! The lease alone decides who leads, so a lost or stale bid costs only balance.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use evenkeel_store::{Result, sql};
use metrics::Label;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Relay;
use crate::Publisher;

/// Which shard a relay serves, and whether it leads.
#[derive(Clone, Debug, Default)]
pub(super) struct Seat {
    shard: Option<String>,
    leading: Arc<AtomicBool>,
}

impl Relay {
    pub(super) fn title(&self) -> String {
        self.seat
            .shard
            .as_ref()
            .map_or_else(|| "the relay".into(), |shard| format!("the relay of shard {shard}"))
    }

    pub(super) fn labels(&self) -> Vec<Label> {
        let shard = self.seat.shard.iter().map(|shard| Label::new("shard", shard.clone()));
        [Label::new("subscription", self.subscription.clone())].into_iter().chain(shard).collect()
    }

    pub(super) fn set_leading(&self, leading: bool) {
        self.seat.leading.store(leading, Relaxed);
        metrics::gauge!("evenkeel_relay_leader", self.labels()).set(u8::from(leading));
    }

    /// How often bids are made and read.
    fn round(&self) -> Duration {
        (self.lease / 10).min(Duration::from_secs(2))
    }
}

/// The relays of one instance, one for each shard. Instances even out how many they lead.
#[derive(Clone, Debug, Default)]
pub struct Sharing(Arc<Mutex<Shared>>);

#[derive(Debug, Default)]
struct Shared {
    seats: Vec<Seat>,
    stepped_down: Option<Instant>,
}

impl Sharing {
    /// Like [`Relay::run`], for the relay of one shard. `publisher` is called again after each time it has stepped down.
    pub async fn run<P: Publisher>(
        self,
        shard: String,
        mut relay: Relay,
        publisher: impl Fn() -> Result<P>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        relay.seat = Seat { shard: Some(shard), leading: Arc::default() };
        self.0.lock().seats.push(relay.seat.clone());
        let stop = CancellationToken::new();
        let stints = async {
            let mut settled = Instant::now();
            while !stop.is_cancelled() {
                let stint = stop.child_token();
                let watch = async {
                    self.until_outbid(&relay, settled).await;
                    tracing::info!("{} steps down for an instance with less to do", relay.title());
                    stint.cancel();
                    std::future::pending().await
                };
                tokio::select! {
                    ended = relay.clone().run(publisher()?, stint.cancelled()) => ended?,
                    never = watch => return never,
                }
                // If the lease comes back, the bidder could not use it, and need not be offered it again so soon.
                settled = Instant::now() + relay.lease * 3;
                relay.health.beat();
                stop.run_until_cancelled(sleep(relay.round())).await;
            }
            Ok(())
        };
        let stopping = async {
            shutdown.await;
            stop.cancel();
            std::future::pending().await
        };
        tokio::select! {
            ended = stints => ended,
            never = stopping => never,
        }
    }

    fn leads(&self) -> usize {
        let shared = self.0.lock();
        shared.seats.iter().filter(|seat| seat.leading.load(Relaxed)).count()
    }

    /// An outage is for the relay to report.
    async fn until_outbid(&self, relay: &Relay, settled: Instant) {
        loop {
            sleep(relay.round()).await;
            if !relay.seat.leading.load(Relaxed) {
                if relay.health.problem().is_none() {
                    let _ = bid(relay, self.leads()).await;
                }
            } else if Instant::now() >= settled && is_outbid(relay, self.leads()).await.unwrap_or(false) {
                // One at a time, so that the next decision sees the loads that this one leaves.
                let stepped_down = &mut self.0.lock().stepped_down;
                if stepped_down.is_none_or(|at| at.elapsed() > relay.round() * 5) {
                    *stepped_down = Some(Instant::now());
                    return;
                }
            }
        }
    }
}

async fn bid(relay: &Relay, leads: usize) -> Result<()> {
    let mut session = relay.database.session().await?;
    for statement in [
        "INSERT {ignore} INTO evenkeel_bids (subscription, leads, expires_at) VALUES ($1, $2, {now + $3}) {if absent}",
        "UPDATE evenkeel_bids SET leads = $2, expires_at = {now + $3}
         WHERE subscription = $1 AND (leads >= $2 OR expires_at <= {now})",
    ] {
        sql(statement)
            .bind(&relay.subscription)
            .bind(leads)
            .bind(relay.round() * 2)
            .execute(&mut session)
            .await?;
    }
    Ok(())
}

async fn is_outbid(relay: &Relay, leads: usize) -> Result<bool> {
    let lighter =
        sql("SELECT 1 FROM evenkeel_bids WHERE subscription = $1 AND leads + 2 <= $2 AND expires_at > {now}");
    Ok(lighter
        .bind(&relay.subscription)
        .bind(leads)
        .optional(&mut relay.database.session().await?)
        .await?
        .is_some())
}
