//! The contenders that move an outbox to Kafka, behind one interface.

use anyhow::Result;
use evenkeel_servers::Daemon;
use evenkeel_store::Dialect;

use super::debezium::Tuning;
use super::program;
use super::testbed::Testbed;
use super::writers::{INTO_DEBEZIUM, INTO_EVENKEEL};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Relay {
    Debezium(Tuning),
    Command,
}

pub(super) enum Running {
    Debezium,
    Command(Box<Daemon>),
}

impl Relay {
    /// Creates an empty database with this relay's outbox in it, and returns its URL.
    pub(super) async fn prepare(self, testbed: &mut Testbed, dialect: Dialect) -> Result<String> {
        let url = testbed.database(dialect).await?;
        match self {
            Self::Debezium(tuning) => testbed.debezium()?.prepare(&url, tuning).await?,
            Self::Command => program::migrate(&url)?,
        }
        Ok(url)
    }

    pub(super) fn insert(self) -> &'static str {
        match self {
            Self::Debezium(_) => INTO_DEBEZIUM,
            Self::Command => INTO_EVENKEEL,
        }
    }

    pub(super) async fn start(self, testbed: &mut Testbed, url: &str) -> Result<Running> {
        Ok(match self {
            Self::Debezium(_) => testbed.debezium()?.resume().map(|()| Running::Debezium)?,
            Self::Command => {
                Running::Command(program::start("relay", url, &testbed.kafka.brokers(), "")?.into())
            }
        })
    }
}

impl Running {
    /// The relay's own process, or an error if it has ended.
    pub(super) fn process(&mut self, testbed: &mut Testbed) -> Result<Option<u32>> {
        match self {
            Self::Debezium => testbed.debezium()?.worker.ensure_running().map(Some),
            Self::Command(daemon) => daemon.ensure_running().map(Some),
        }
    }

    pub(super) async fn stop(self, testbed: &mut Testbed, url: &str) -> Result<()> {
        match self {
            Self::Debezium => testbed.debezium()?.remove(url).await,
            Self::Command(_) => Ok(()),
        }
    }
}
