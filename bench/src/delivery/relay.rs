//! The contenders that move an outbox to Kafka, behind one interface.

use anyhow::Result;
use evenkeel_outbox::Kafka;
use evenkeel_servers::Daemon;
use evenkeel_store::Dialect;
use sqlx::PgPool;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::debezium::Tuning;
use super::program;
use super::testbed::Testbed;
use super::writers::{INTO_DEBEZIUM, INTO_EVENKEEL};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Relay {
    Debezium(Tuning),
    /// `evenkeel relay`.
    Command,
    /// evenkeel's relay inside this process.
    Library,
}

pub(super) enum Running {
    Debezium,
    Command(Box<Daemon>),
    Library(CancellationToken, JoinHandle<evenkeel_outbox::Result<()>>),
}

impl Relay {
    /// Creates an empty database with this relay's outbox in it, and returns its URL.
    pub(super) async fn prepare(self, testbed: &mut Testbed, dialect: Dialect) -> Result<String> {
        let url = testbed.database(dialect).await?;
        match self {
            Self::Debezium(tuning) => testbed.debezium()?.prepare(&url, tuning).await?,
            Self::Command | Self::Library => program::migrate(&url)?,
        }
        Ok(url)
    }

    pub(super) fn insert(self) -> &'static str {
        match self {
            Self::Debezium(_) => INTO_DEBEZIUM,
            Self::Command | Self::Library => INTO_EVENKEEL,
        }
    }

    pub(super) async fn start(self, testbed: &mut Testbed, url: &str) -> Result<Running> {
        Ok(match self {
            Self::Debezium(_) => testbed.debezium()?.0.resume().map(|()| Running::Debezium)?,
            Self::Command => {
                Running::Command(program::start("relay", url, &testbed.kafka.brokers(), "")?.into())
            }
            Self::Library => {
                let relay = evenkeel_outbox::Relay::new(PgPool::connect(url).await?);
                let (publisher, stop) =
                    (Kafka::new(testbed.kafka.brokers()).publisher(), CancellationToken::new());
                Running::Library(stop.clone(), tokio::spawn(relay.run(publisher, stop.cancelled_owned())))
            }
        })
    }
}

impl Running {
    /// The relay's own process if it has one, or an error if it has ended.
    pub(super) fn process(&mut self, testbed: &mut Testbed) -> Result<Option<u32>> {
        match self {
            Self::Debezium => testbed.debezium()?.0.worker.ensure_running().map(Some),
            Self::Command(daemon) => daemon.ensure_running().map(Some),
            Self::Library(..) => Ok(None),
        }
    }

    pub(super) async fn stop(self, testbed: &mut Testbed, url: &str) -> Result<()> {
        match self {
            Self::Debezium => testbed.debezium()?.remove(url).await,
            Self::Command(_) => Ok(()),
            Self::Library(stop, task) => {
                stop.cancel();
                Ok(task.await??)
            }
        }
    }
}
