//! Debezium's outbox router for PostgreSQL, on a standalone Kafka Connect worker.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ureq::http::Request;

use crate::{
    Daemon, Kafka, Port, Run, Scratch,
    java::{self, Artifact, LOGGER},
};

/// A worker with at most one connector.
#[derive(Debug)]
pub struct Debezium {
    /// Its process.
    pub worker: Daemon,
    /// Its versions.
    pub description: String,
    port: Port,
    /// The worker remembers a position for each name, so every connector gets a new one.
    connectors: u32,
}

impl Debezium {
    const CONNECTOR: Artifact =
        Artifact { group: "io.debezium", name: "debezium-connector-postgres", version: "3.7.1.Final" };

    /// Starts a worker with these options for Java, and these lines added to its settings.
    pub fn start(brokers: &str, options: &[&str], more_settings: &str) -> Result<Self> {
        let [runtime, json, transforms] =
            ["connect-runtime", "connect-json", "connect-transforms"].map(Kafka::artifact);
        let connect = java::jars("connect", &[runtime, json, transforms, LOGGER])?;
        let plugin = java::jars("debezium", &[Self::CONNECTOR])?;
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
             producer.compression.type=lz4
             {more_settings}"
        );
        let banner = java::command(&connect)?.arg("--version").run()?;
        let jvm = banner.lines().next().unwrap_or_default();
        let description = format!("Debezium {} on {jvm}", Self::CONNECTOR.version);
        let mut java = java::command(&connect)?;
        java.args(options).arg("org.apache.kafka.connect.cli.ConnectStandalone");
        java.arg(scratch.write("worker.properties", &settings)?);
        let mut worker = Daemon::new(scratch, java).ready_when("Kafka Connect started");
        worker.start()?;
        Ok(Self { worker, description, port, connectors: 0 })
    }

    /// Starts a connector for the table `outbox`, whose slot starts here. `more` is an object of further settings.
    pub fn connect(&mut self, url: &str, more: Value) -> Result<()> {
        self.connectors += 1;
        let url = url::Url::parse(url)?;
        let mut settings = json!({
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
        });
        for (name, value) in more.as_object().into_iter().flatten() {
            settings[name] = value.clone();
        }
        self.call("PUT", "/config", settings.to_string())
    }

    /// Stops the connector, which keeps its place.
    pub fn stop(&self) -> Result<()> {
        self.call("PUT", "/stop", String::new())
    }

    /// Starts it again.
    pub fn resume(&self) -> Result<()> {
        self.call("PUT", "/resume", String::new())
    }

    /// Removes it, and leaves its slot.
    pub fn remove(&self) -> Result<()> {
        self.call("DELETE", "", String::new())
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
