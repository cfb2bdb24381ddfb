//! Debezium's outbox router, on a standalone Kafka Connect worker that stays warm between runs.

use anyhow::{Context, Result};
use evenkeel_servers::java::{self, Artifact, LOGGER};
use evenkeel_servers::{Daemon, Kafka, Port, Run, Scratch};
use serde_json::json;
use sqlx::PgPool;
use ureq::http::Request;

use super::testbed::{pool, until};

pub(super) const CONNECTOR: Artifact =
    Artifact { group: "io.debezium", name: "debezium-connector-postgres", version: "3.7.1.Final" };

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

pub(super) struct Debezium {
    pub(super) worker: Daemon,
    port: Port,
    /// The worker remembers a position for each name, so every connector gets a new one.
    connectors: u32,
}

impl Debezium {
    pub(super) fn start(brokers: &str, heap: &str) -> Result<Self> {
        let [runtime, json, transforms] =
            ["connect-runtime", "connect-json", "connect-transforms"].map(Kafka::artifact);
        let connect = java::jars("connect", &[runtime, json, transforms, LOGGER])?;
        let plugin = java::jars("debezium", &[CONNECTOR])?;
        let plugins = plugin.parent().context("the jars are in no folder")?.display();
        let (scratch, port) = (Scratch::new("debezium")?, Port::claim()?);
        // The producer has the same guarantees and compression as evenkeel's.
        let settings = format!(
            "bootstrap.servers={brokers}
             listeners=http://127.0.0.1:{port}
             plugin.path={plugins}
             plugin.discovery=service_load
             offset.storage.file.filename=offsets
             key.converter=org.apache.kafka.connect.storage.StringConverter
             value.converter=org.apache.kafka.connect.storage.StringConverter
             producer.enable.idempotence=true
             producer.acks=all
             producer.max.in.flight.requests.per.connection=5
             producer.compression.type=lz4"
        );
        let banner = java::command(&connect)?.arg("--version").run()?;
        let jvm = banner.lines().next().unwrap_or_default();
        println!("Debezium {} on {jvm}, with a heap of {heap}.", CONNECTOR.version);
        let mut java = java::command(&connect)?;
        java.args([
            &format!("-Xmx{heap}"),
            "-XX:+UseParallelGC",
            "org.apache.kafka.connect.cli.ConnectStandalone",
        ]);
        java.arg(scratch.write("worker.properties", &settings)?);
        let mut worker = Daemon::new(scratch, java).ready_when("Kafka Connect started");
        worker.start()?;
        Ok(Self { worker, port, connectors: 0 })
    }

    /// Creates the table, and a stopped connector whose slot starts here: it decodes no other run's log.
    pub(super) async fn prepare(&mut self, url: &str, tuning: Tuning) -> Result<()> {
        let pool = &pool(url, 1).await?;
        sqlx::raw_sql(TABLE).execute(pool).await?;
        self.connectors += 1;
        let url = url::Url::parse(url)?;
        let (poll_ms, linger_ms) = match tuning {
            Tuning::Throughput => (10, 20),
            Tuning::Latency => (1, 0),
        };
        let settings = json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": url.host_str(),
            "database.port": url.port(),
            "database.user": url.username(),
            "database.password": url.password(),
            "database.dbname": url.path().trim_start_matches('/'),
            "database.sslmode": "disable",
            "topic.prefix": self.name(),
            "plugin.name": "pgoutput",
            "table.include.list": "public.outbox",
            "publication.autocreate.mode": "filtered",
            "snapshot.mode": "no_data",
            "extended.headers.enabled": false,
            "tombstones.on.delete": false,
            "skipped.operations": "u,d,t",
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
            "transforms.outbox.route.topic.replacement": "${routedByValue}",
            "max.batch.size": 8192,
            "max.queue.size": 32768,
            "poll.interval.ms": poll_ms,
            "producer.override.linger.ms": linger_ms,
            "producer.override.batch.size": 524_288,
        });
        self.call("PUT", "/config", settings.to_string())?;
        self.await_streaming(pool, true).await?;
        self.call("PUT", "/stop", String::new())?;
        self.await_streaming(pool, false).await
    }

    pub(super) fn resume(&self) -> Result<()> {
        self.call("PUT", "/resume", String::new())
    }

    pub(super) async fn remove(&mut self, url: &str) -> Result<()> {
        let pool = &pool(url, 1).await?;
        self.call("DELETE", "", String::new())?;
        self.await_streaming(pool, false).await?;
        sqlx::raw_sql("SELECT pg_drop_replication_slot('debezium')").execute(pool).await?;
        Ok(())
    }

    async fn await_streaming(&mut self, pool: &PgPool, streaming: bool) -> Result<()> {
        let query = "SELECT EXISTS (SELECT FROM pg_stat_replication WHERE state <> 'startup')";
        let reached = until("Debezium's connector to start or stop", 1, async || {
            self.worker.ensure_running()?;
            Ok((sqlx::query_scalar::<_, bool>(query).fetch_one(pool).await? == streaming).into())
        });
        reached.await.with_context(|| self.worker.log())
    }

    fn name(&self) -> String {
        format!("outbox-{}", self.connectors)
    }

    fn call(&self, method: &str, action: &str, body: String) -> Result<()> {
        let url = format!("http://{}/connectors/{}{action}", self.port.address(), self.name());
        let request = Request::builder().method(method).uri(&url).header("content-type", "application/json");
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        agent.run(request.body(body)?).with_context(|| format!("Kafka Connect refused {method} {url}"))?;
        Ok(())
    }
}
