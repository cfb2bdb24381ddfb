//! Apache Kafka: one node that is both broker and controller.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Result;

use crate::certificate::{self, CERTIFICATE, KEY};
use crate::java::{self, Artifact, LOGGER};
use crate::{Daemon, Port, Run, Scratch};

const SECURITY: &str = "org.apache.kafka.common.security";

/// A Kafka broker with Kafka's default settings, but for its listeners and those that need several nodes.
#[derive(Debug)]
pub struct Kafka {
    daemon: Daemon,
    host: Ipv4Addr,
    ports: Ports,
}

#[derive(Debug)]
struct Ports {
    plain: Port,
    tls: Port,
    scram: Port,
    oauth: Port,
    controller: Port,
}

impl Kafka {
    /// The release that is run.
    pub const VERSION: &str = "4.4.0";
    /// The user that [`scram_brokers`](Self::scram_brokers) admits.
    pub const SCRAM_USER: &str = "evenkeel";
    /// That user's password.
    pub const SCRAM_PASSWORD: &str = "scram-secret";

    /// The jar of this release that is called `name`.
    pub const fn artifact(name: &'static str) -> Artifact {
        Artifact { group: "org.apache.kafka", name, version: Self::VERSION }
    }

    /// Downloads the broker unless that is done, and returns the folder of its jars.
    pub fn install() -> Result<PathBuf> {
        java::jars("kafka", &[Self::artifact("kafka_2.13"), LOGGER])
    }

    /// Starts a broker with no topics.
    pub fn start() -> Result<Self> {
        Self::start_at(Ipv4Addr::LOCALHOST, "")
    }

    /// Starts one whose plain listener has another of this machine's addresses. `properties` override ours.
    pub fn start_at(host: Ipv4Addr, properties: &str) -> Result<Self> {
        let jars = Self::install()?;
        let scratch = Scratch::new("kafka")?;
        let ports = Ports {
            plain: Port::claim()?,
            tls: Port::claim()?,
            scram: Port::claim()?,
            oauth: Port::claim()?,
            controller: Port::claim()?,
        };
        certificate::issue(&scratch)?;
        let read = |name| fs::read_to_string(scratch.path().join(name));
        scratch.write("keystore.pem", &(read(KEY)? + &read(CERTIFICATE)?))?;
        let settings = scratch.write("server.properties", &(settings(host, &ports) + properties))?;

        let (user, password) = (Self::SCRAM_USER, Self::SCRAM_PASSWORD);
        java::command(&jars)?
            .args(["-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format", "--standalone"])
            .args(["--cluster-id", &cluster_id()])
            .args(["--add-scram", &format!("SCRAM-SHA-512=[name={user},password={password}]"), "--config"])
            .arg(&settings)
            .current_dir(scratch.path())
            .run()?;

        let mut server = java::command(&jars)?;
        server.args(["-Xmx1g", "kafka.Kafka"]).arg(settings);
        let mut daemon = Daemon::new(scratch, server).ready_when("Kafka Server started");
        daemon.start()?;
        Ok(Self { daemon, host, ports })
    }

    /// The listener with no encryption and no login.
    pub fn brokers(&self) -> String {
        format!("{}:{}", self.host, self.ports.plain)
    }

    /// The listener for `security.protocol=SSL`.
    pub fn tls_brokers(&self) -> String {
        self.ports.tls.address()
    }

    /// The listener for `SASL_SSL` with `SCRAM-SHA-512`.
    pub fn scram_brokers(&self) -> String {
        self.ports.scram.address()
    }

    /// The listener for `SASL_SSL` with `OAUTHBEARER`. It admits an unsigned JWT (`"alg":"none"`) that has
    /// a `sub` and an `exp` in the future.
    pub fn oauth_brokers(&self) -> String {
        self.ports.oauth.address()
    }

    /// The authority, in PEM, that signed the certificate for `localhost` and 127.0.0.1.
    pub fn ca_file(&self) -> PathBuf {
        certificate::authority(self.daemon.scratch())
    }

    /// Kills the broker with `SIGKILL`.
    pub fn stop(&mut self) {
        self.daemon.stop();
    }

    /// Starts it again on the same ports and data, and waits until it is ready.
    pub fn resume(&mut self) -> Result<()> {
        self.daemon.start()
    }
}

/// 16 bytes in Base64, whose last character holds only two bits.
fn cluster_id() -> String {
    (0..21).map(|_| fastrand::alphanumeric()).chain(['A']).collect()
}

fn settings(host: Ipv4Addr, Ports { plain, tls, scram, oauth, controller }: &Ports) -> String {
    format!(
        r#"
        process.roles=broker,controller
        node.id=1
        log.dirs=data
        listeners=PLAINTEXT://{host}:{plain},TLS://127.0.0.1:{tls},SCRAM://127.0.0.1:{scram},\
            OAUTH://127.0.0.1:{oauth},CONTROLLER://127.0.0.1:{controller}
        listener.security.protocol.map=PLAINTEXT:PLAINTEXT,TLS:SSL,SCRAM:SASL_SSL,OAUTH:SASL_SSL,\
            CONTROLLER:PLAINTEXT
        controller.listener.names=CONTROLLER
        controller.quorum.bootstrap.servers=127.0.0.1:{controller}

        ssl.keystore.type=PEM
        ssl.keystore.location=keystore.pem
        listener.name.scram.sasl.enabled.mechanisms=SCRAM-SHA-512
        listener.name.scram.scram-sha-512.sasl.jaas.config={SECURITY}.scram.ScramLoginModule required;
        listener.name.oauth.sasl.enabled.mechanisms=OAUTHBEARER
        listener.name.oauth.oauthbearer.sasl.jaas.config={SECURITY}.oauthbearer.OAuthBearerLoginModule \
            required unsecuredLoginStringClaim_sub="broker";

        # The defaults of these need three nodes.
        offsets.topic.replication.factor=1
        transaction.state.log.replication.factor=1
        transaction.state.log.min.isr=1
        "#
    )
}
