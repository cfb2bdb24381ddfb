//! Debezium's outbox router, on a standalone Kafka Connect worker that stays warm between runs.

use anyhow::{Context, Result};
use serde_json::json;
use sqlx::PgPool;

use super::testbed::{pool, until};

/// The table that the router expects by default.
const TABLE: &str = "
    CREATE TABLE outbox (
        id            uuid PRIMARY KEY DEFAULT gen_random_uuid(),
        aggregatetype text NOT NULL,
        aggregateid   text NOT NULL,
        type          text NOT NULL DEFAULT 'OrderPlaced',
        payload       text
    )";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tuning {
    Throughput,
    Latency,
}

pub(super) struct Debezium(pub(super) evenkeel_servers::Debezium);

impl Debezium {
    pub(super) fn start(brokers: &str, heap: &str) -> Result<Self> {
        let debezium =
            evenkeel_servers::Debezium::start(brokers, &[&format!("-Xmx{heap}"), "-XX:+UseParallelGC"], "")?;
        println!("{}, with a heap of {heap}.", debezium.description);
        Ok(Self(debezium))
    }

    /// Creates the table, and a stopped connector whose slot starts here: it decodes no other run's log.
    pub(super) async fn prepare(&mut self, url: &str, tuning: Tuning) -> Result<()> {
        let pool = &pool(url, 1).await?;
        sqlx::raw_sql(TABLE).execute(pool).await?;
        let (poll_ms, linger_ms) = match tuning {
            Tuning::Throughput => (10, 20),
            Tuning::Latency => (1, 0),
        };
        let settings = json!({
            "transforms.outbox.route.topic.replacement": "${routedByValue}",
            "max.batch.size": 8192,
            "max.queue.size": 32768,
            "poll.interval.ms": poll_ms,
            "producer.override.linger.ms": linger_ms,
            "producer.override.batch.size": 524_288,
        });
        self.0.connect(url, settings)?;
        self.await_streaming(pool, true).await?;
        self.0.stop()?;
        self.await_streaming(pool, false).await
    }

    pub(super) async fn remove(&mut self, url: &str) -> Result<()> {
        let pool = &pool(url, 1).await?;
        self.0.remove()?;
        self.await_streaming(pool, false).await?;
        sqlx::raw_sql("SELECT pg_drop_replication_slot('debezium')").execute(pool).await?;
        Ok(())
    }

    async fn await_streaming(&mut self, pool: &PgPool, streaming: bool) -> Result<()> {
        let query = "SELECT EXISTS (SELECT FROM pg_stat_replication WHERE state <> 'startup')";
        let reached = until("Debezium's connector to start or stop", 1, async || {
            self.0.worker.ensure_running()?;
            Ok((sqlx::query_scalar::<_, bool>(query).fetch_one(pool).await? == streaming).into())
        });
        reached.await.with_context(|| self.0.worker.log())
    }
}
