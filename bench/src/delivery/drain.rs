//! Draining a backlog to Kafka.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use evenkeel_store::Dialect;
use rdkafka::Message;
use sqlx::{Connection, Executor, PgConnection};

use super::relay::Relay;
use super::testbed::{Testbed, until};
use super::workload::Shape;
use super::writers::{INTO_EVENKEEL, write_backlog};
use super::{arrivals, usage};
use crate::report::Figures;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Drain {
    pub(super) relay: Relay,
    pub(super) dialect: Dialect,
    pub(super) shape: Shape,
    pub(super) hindrance: Option<Hindrance>,
}

/// What is in the way, from before the backlog is written until it has drained.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hindrance {
    OldTransactions,
    HeldKeys(usize),
}

impl Drain {
    pub(super) async fn run(self, testbed: &mut Testbed) -> Result<Figures> {
        let (topics, workload) = testbed.workload(self.shape).await?;
        let url = self.relay.prepare(testbed, self.dialect).await?;
        let _left_open = match self.hindrance {
            Some(Hindrance::OldTransactions) => Some(old_transactions(&url, &topics.names[0]).await?),
            Some(Hindrance::HeldKeys(keys)) => hold_keys(&url, testbed.scaled(keys)).await.map(|()| None)?,
            None => None,
        };
        write_backlog(self.dialect, &url, self.relay.insert(), &workload).await?;
        testbed.settle().await?;

        let started = SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as i64;
        let mut relay = self.relay.start(testbed, &url).await?;
        until("the backlog to reach Kafka", workload.messages as u64, async || {
            relay.process(testbed)?;
            topics.records()
        })
        .await?;
        let appended = |record: &rdkafka::message::BorrowedMessage| record.timestamp().to_millis();
        let arrivals = arrivals::read(&topics.reader()?, &workload, Duration::ZERO, appended)?;
        let memory = relay.process(testbed)?.map(usage::peak_memory).transpose()?;
        relay.stop(testbed, &url).await?;
        topics.delete().await?;

        let seconds = arrivals.into_iter().flatten().map(|millis| (millis - started) as f64 / 1000.0);
        let (first, last) = seconds.fold((f64::MAX, 0.0), |(first, last), at| (at.min(first), at.max(last)));
        let rate = workload.messages as f64 / (last - first);
        let mut figures = vec![
            ("messages/s", rate),
            ("MB/s", rate * self.shape.payload_bytes as f64 / 1e6),
            ("s, start to first", first),
            ("s, start to last", last),
        ];
        figures.extend(memory.map(|megabytes| ("MB at peak", megabytes)));
        Ok(figures)
    }
}

/// A report that holds its snapshot, and a writer that has enqueued and never commits.
async fn old_transactions(url: &str, topic: &str) -> Result<[PgConnection; 2]> {
    let (mut report, mut writer) = (PgConnection::connect(url).await?, PgConnection::connect(url).await?);
    report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await?;
    writer.execute("BEGIN").await?;
    sqlx::query(INTO_EVENKEEL).bind(topic).bind("open").bind("uncommitted").execute(&mut writer).await?;
    Ok([report, writer])
}

/// Gives each key a message for a topic that does not exist, and a second that must wait behind it.
async fn hold_keys(url: &str, keys: usize) -> Result<()> {
    let insert = "
        INSERT INTO evenkeel_outbox (topic, message_key, payload)
        SELECT 'missing', 'held-' || n % $1, '{}' FROM generate_series(1, 2 * $1) AS n";
    sqlx::query(insert).bind(keys as i64).execute(&mut PgConnection::connect(url).await?).await?;
    Ok(())
}
