//! The time from sending the statement that commits a message to a consumer having it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evenkeel_store::Dialect;
use futures_util::future::try_join_all;
use sqlx::PgPool;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, sleep_until};

use super::relay::Relay;
use super::testbed::{Testbed, pool, until};
use super::topics::Topics;
use super::workload::{Message, Shape, Workload};
use super::{arrivals, usage};
use crate::report::Figures;

const INTERVAL: Duration = Duration::from_millis(1);
const QUIET: Duration = Duration::from_secs(60);

/// 1,000 messages a second. The first fifth is not counted, while connections and code warm up.
pub(super) async fn steady(testbed: &mut Testbed, relay: Relay) -> Result<Figures> {
    let (topics, workload) = testbed.workload(Shape { messages: 10_000, ..Shape::STANDARD }).await?;
    let url = relay.prepare(testbed, Dialect::Postgres).await?;
    let running = relay.start(testbed, &url).await?;
    let probe = Probe::start(relay, &url, &topics, &workload, Duration::ZERO).await?;

    let start = tokio::time::Instant::now();
    let send = async |number: usize| {
        sleep_until(start + INTERVAL * number as u32).await;
        probe.send(number).await
    };
    let sent = try_join_all((1..workload.messages).map(send)).await?;
    let mut delays = probe.delays(sent).await?.split_off(workload.messages / 5);
    running.stop(testbed, &url).await?;
    topics.delete().await?;

    delays.sort_by(f64::total_cmp);
    Ok(vec![("ms, p50", delays[delays.len() / 2]), ("ms, p99", delays[delays.len() * 99 / 100])])
}

/// One message after a long quiet, and what the relay spent on waiting for it.
pub(super) async fn after_quiet(testbed: &mut Testbed, relay: Relay) -> Result<Figures> {
    let (topics, mut workload) = testbed.workload(Shape::STANDARD).await?;
    workload.messages = 2;
    let quiet = QUIET.mul_f64(testbed.scale);
    let url = relay.prepare(testbed, Dialect::Postgres).await?;
    let mut running = relay.start(testbed, &url).await?;
    let probe = Probe::start(relay, &url, &topics, &workload, quiet).await?;

    let process = running.process(testbed)?.context("the relay has no process of its own")?;
    let before = usage::processor_time(process)?;
    sleep(quiet).await;
    let idling = usage::processor_time(process)? - before;
    let sent = probe.send(1).await?;
    let delays = probe.delays(vec![sent]).await?;
    running.stop(testbed, &url).await?;
    topics.delete().await?;
    Ok(vec![("ms", delays[0]), ("% of a core while idle", 100.0 * idling.div_duration_f64(quiet))])
}

/// A writer and a consumer, on either side of a relay.
struct Probe<'a> {
    writers: PgPool,
    insert: &'static str,
    workload: &'a Workload,
    arrivals: JoinHandle<Result<Vec<Instant>>>,
}

impl<'a> Probe<'a> {
    /// Returns once message 0 has shown that the relay is at work.
    async fn start(
        relay: Relay,
        url: &str,
        topics: &Topics,
        workload: &'a Workload,
        pause: Duration,
    ) -> Result<Self> {
        let (reader, expected) = (topics.reader()?, workload.clone());
        let arrivals = spawn_blocking(move || arrivals::read(&reader, &expected, pause, |_| Instant::now()));
        let probe = Self { writers: pool(url, 8).await?, insert: relay.insert(), workload, arrivals };
        probe.send(0).await?;
        until("the first message to reach Kafka", 1, async || topics.records()).await?;
        Ok(probe)
    }

    async fn send(&self, number: usize) -> Result<Instant> {
        let Message { topic, key, payload } = self.workload.message(number);
        let mut connection = self.writers.acquire().await?;
        let sent = Instant::now();
        sqlx::query(self.insert).bind(topic).bind(key).bind(payload).execute(&mut *connection).await?;
        Ok(sent)
    }

    /// The milliseconds that each message from 1 on took.
    async fn delays(self, sent: Vec<Instant>) -> Result<Vec<f64>> {
        let arrived = self.arrivals.await??.into_iter().skip(1);
        Ok(arrived.zip(sent).map(|(arrived, sent)| (arrived - sent).as_secs_f64() * 1000.0).collect())
    }
}
