//! The state of everything in a few numbers, for the overview, `status` and Prometheus alike.

use std::collections::BTreeMap;

use evenkeel_consumer::State;
use evenkeel_coordinator::Counts;
use evenkeel_outbox::Backlog;
use evenkeel_reconciler::{Decimal, Run, Tally};
use evenkeel_store::{Pause, Result, now};
use jiff::Timestamp;
use metrics::gauge;
use serde::Serialize;

use crate::{Dashboard, ShardMeasures, history, shards::Delivery};

/// The statuses that [`JobMeasures::counts`] has.
const UNSETTLED: [&str; 7] = ["waiting", "open", "proposed", "approved", "running", "manual", "failed"];

/// Backlogs, ages and leaders.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Measures {
    /// The database's time.
    pub at: Timestamp,
    /// What the outbox has not delivered.
    pub outbox: Backlog,
    /// How long its first pending message has waited.
    pub oldest_pending_seconds: i64,
    /// The leases that are held.
    pub leaders: Vec<Leader>,
    /// The relays and consumers that are paused.
    pub paused: Vec<Pause>,
    /// What consumers have set aside.
    pub consumers: Vec<Held>,
    /// By consumer, the records that wait on Kafka, where that is known.
    pub lag: BTreeMap<String, i64>,
    /// The open discrepancies of all jobs.
    pub open: Vec<Sum>,
    /// The compensations of all jobs that wait for approval.
    pub proposed: Vec<Sum>,
    /// Each job.
    pub jobs: Vec<JobMeasures>,
    /// The transactions that have not ended.
    pub transactions: Counts,
    /// Each shard.
    pub shards: Vec<ShardMeasures>,
}

/// A lease that is held.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Leader {
    /// The lease.
    pub lease: String,
    /// The instance.
    pub holder: String,
}

/// A consumer's messages in one state.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Held {
    /// The consumer.
    pub consumer: String,
    /// The state.
    pub status: State,
    /// How many.
    pub count: i64,
}

/// Items of one currency.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Sum {
    /// The currency, or empty.
    pub currency: String,
    /// How many.
    pub count: i64,
    /// What is at stake in them.
    pub amount: Decimal,
}

/// Where one job stands.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobMeasures {
    /// Its name.
    pub name: String,
    /// Its unsettled discrepancies and compensations, by status.
    pub counts: BTreeMap<&'static str, i64>,
    /// Its open discrepancies.
    pub open: Vec<Sum>,
    /// The run that tells how it stands; see [`Desk::last_run`](evenkeel_reconciler::Desk::last_run).
    pub last_run: Option<Run>,
    /// When the latest that succeeded began.
    pub last_success: Option<Timestamp>,
    /// When its schedule next fires, if this process knows it.
    pub next_run: Option<Timestamp>,
}

impl Sum {
    pub(crate) fn of<'a>(items: impl Iterator<Item = (&'a str, i64, Option<&'a Decimal>)>) -> Vec<Self> {
        let mut sums = BTreeMap::new();
        for (currency, count, amount) in items {
            let sum =
                sums.entry(currency).or_insert_with(|| Self { currency: currency.into(), ..Self::default() });
            sum.count += count;
            amount.into_iter().for_each(|amount| sum.amount += amount);
        }
        sums.into_values().collect()
    }

    pub(crate) fn of_tallies(tallies: &[Tally], wanted: impl Fn(&Tally) -> bool) -> Vec<Self> {
        Self::of(
            tallies
                .iter()
                .filter(|it| wanted(it))
                .map(|it| (it.currency.as_str(), it.count, Some(&it.amount))),
        )
    }
}

impl Dashboard {
    /// Measures now, from the database alone: the lag is the one that was last recorded.
    pub async fn measures(&self) -> Result<Measures> {
        let (desk, (Delivery { outbox, leaders, paused, held }, shards)) =
            (self.reconciler.desk(), self.delivery().await?);
        let mut session = self.database.session().await?;
        let (at, lag) = (now(&mut session).await?, history::last_lag(&mut session).await?);
        drop(session);

        let (tallies, mut names, mut jobs) = (desk.tallies(None).await?, desk.jobs().await?, Vec::new());
        names.extend(self.reconciler.jobs().map(|(name, _)| name.into()));
        names.sort();
        names.dedup();
        for name in names {
            let count = |status| {
                tallies.iter().filter(|it| it.job == name && it.status == status).map(|it| it.count).sum()
            };
            let job = self.reconciler.jobs().find(|(known, _)| *known == name).map(|(_, job)| job);
            jobs.push(JobMeasures {
                counts: UNSETTLED.into_iter().map(|status| (status, count(status))).collect(),
                open: Sum::of_tallies(&tallies, |it| it.job == name && it.status == "open"),
                last_run: desk.last_run(&name).await?.map(|run| self.mask.run(run)),
                last_success: desk.last_success(&name).await?,
                next_run: job.and_then(|job| job.schedule.as_ref()?.after(at, &job.timezone)),
                name,
            });
        }
        Ok(Measures {
            at,
            oldest_pending_seconds: outbox
                .oldest_pending
                .map_or(0, |oldest| at.duration_since(oldest).as_secs().max(0)),
            outbox,
            leaders,
            paused,
            consumers: held,
            shards,
            lag,
            open: Sum::of_tallies(&tallies, |it| it.status == "open"),
            proposed: Sum::of_tallies(&tallies, |it| it.status == "proposed"),
            jobs,
            transactions: self.coordinator.transactions().counts().await?,
        })
    }

    /// By consumer, the records that wait on Kafka now. Without brokers it is empty.
    pub async fn lag(&self) -> Result<BTreeMap<String, i64>> {
        #[cfg(feature = "kafka")]
        if let Some(kafka) = &self.kafka {
            let ask = |place: Self| async move {
                evenkeel_consumer::Progress::new(&place.consumers).lag(kafka).await
            };
            // On each shard a consumer reads every message, so it is as far behind as on the slowest.
            let mut most = BTreeMap::new();
            for (consumer, lag) in self.gather(ask).await?.into_iter().flat_map(|(_, lags)| lags) {
                most.entry(consumer).and_modify(|known| *known = lag.max(*known)).or_insert(lag);
            }
            return Ok(most);
        }
        Ok(BTreeMap::new())
    }
}

impl Measures {
    /// The pending messages of one shard, or else those of no shard.
    pub(crate) fn pending_on(&self, shard: Option<&str>) -> i64 {
        let chosen = self.shards.iter().filter(|it| shard.is_none_or(|name| it.status.shard == name));
        let pending = chosen.filter_map(|it| it.outbox.as_ref()).map(|outbox| outbox.pending).sum();
        if shard.is_some() { pending } else { self.outbox.pending - pending }
    }

    /// The messages that a relay or a consumer has failed with, and not settled.
    pub fn failed_messages(&self) -> i64 {
        let failed =
            self.consumers.iter().filter(|held| matches!(held.status, State::Parked | State::Retrying));
        self.outbox.failed + failed.map(|held| held.count).sum::<i64>()
    }

    /// Sets the gauges of the `metrics` crate's recorder. Those that only `earlier` had go to zero.
    pub fn publish(&self, earlier: Option<&Self>) {
        earlier.into_iter().for_each(|earlier| earlier.gauges(|gauge, _| gauge.set(0)));
        self.gauges(|gauge, value| gauge.set(value));
    }

    fn gauges(&self, set: impl Fn(metrics::Gauge, f64)) {
        let Backlog { pending, scheduled, held, failed, .. } = self.outbox;
        for (status, count) in
            [("pending", pending), ("scheduled", scheduled), ("held", held), ("failed", failed)]
        {
            set(gauge!("evenkeel_outbox_messages", "status" => status), count as f64);
        }
        set(gauge!("evenkeel_outbox_oldest_pending_seconds"), self.oldest_pending_seconds as f64);
        for Held { consumer, status, count } in &self.consumers {
            set(
                gauge!("evenkeel_consumer_messages", "consumer" => consumer.clone(), "status" => status.name()),
                *count as f64,
            );
        }
        for (consumer, lag) in &self.lag {
            set(gauge!("evenkeel_consumer_lag", "consumer" => consumer.clone()), *lag as f64);
        }
        for (status, count) in [("running", self.transactions.running), ("stuck", self.transactions.stuck)] {
            set(gauge!("evenkeel_transactions", "status" => status), count as f64);
        }
        for ShardMeasures { status, outbox, .. } in &self.shards {
            let of_shard = |name| gauge!(name, "shard" => status.shard.clone());
            set(of_shard("evenkeel_shard_up"), status.error.is_none().into());
            set(of_shard("evenkeel_shard_buckets"), status.buckets as f64);
            set(of_shard("evenkeel_shard_moving"), (!status.moving.is_empty()).into());
            set(
                of_shard("evenkeel_shard_pending"),
                outbox.as_ref().map_or(0, |outbox| outbox.pending) as f64,
            );
        }
        for pause in &self.paused {
            set(gauge!("evenkeel_paused", "service" => pause.service.clone()), 1.0);
        }
        // Prometheus has a label `job` of its own. No amount is given, since anyone may read metrics.
        for job in &self.jobs {
            let name = || job.name.clone();
            for (status, count) in &job.counts {
                let metric = if matches!(*status, "waiting" | "open") {
                    "evenkeel_discrepancies"
                } else {
                    "evenkeel_compensations"
                };
                set(gauge!(metric, "reconciliation" => name(), "status" => *status), *count as f64);
            }
            let (failed, tripped) = job
                .last_run
                .as_ref()
                .map_or((false, false), |run| (run.status.name() == "failed", run.report.breaker.is_some()));
            set(gauge!("evenkeel_last_run_failed", "reconciliation" => name()), failed.into());
            set(gauge!("evenkeel_breaker_tripped", "reconciliation" => name()), tripped.into());
            if let Some(time) = job.last_success {
                set(
                    gauge!("evenkeel_last_success_timestamp_seconds", "reconciliation" => name()),
                    time.as_second() as f64,
                );
            }
        }
    }
}
