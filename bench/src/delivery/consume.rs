//! Applying a backlog of messages to PostgreSQL.

use anyhow::{Result, bail};
use evenkeel_store::Dialect;
use sqlx::Executor;

use super::effects::{self, Work};
use super::relay::Relay;
use super::testbed::{Testbed, pool, until};
use super::workload::Shape;
use super::writers::{INTO_EVENKEEL, write_backlog};
use super::{program, usual_loop};
use crate::report::Figures;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Consume {
    pub(super) consumer: Consumer,
    pub(super) work: Work,
    pub(super) connections: u32,
    pub(super) shape: Shape,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Consumer {
    UsualLoop,
    Command,
}

impl Consume {
    pub(super) async fn run(self, testbed: &mut Testbed) -> Result<Figures> {
        let (topics, workload) = testbed.workload(self.shape).await?;
        let (topic, expected) = (topics.names[0].clone(), workload.messages);
        let url = Relay::Command.prepare(testbed, Dialect::Postgres).await?;
        write_backlog(Dialect::Postgres, &url, INTO_EVENKEEL, &workload).await?;
        let relay = Relay::Command.start(testbed, &url).await?;
        until("the backlog to reach Kafka", expected as u64, async || topics.records()).await?;
        relay.stop(testbed, &url).await?;
        let observer = pool(&url, 1).await?;
        observer.execute(effects::TABLES).await?;
        testbed.settle().await?;

        let consume = async {
            let pool = pool(&url, self.connections).await?;
            match self.consumer {
                Consumer::UsualLoop => usual_loop::run(topics.client.clone(), topic, pool, self.work).await,
                Consumer::Command => command(&url, &testbed.kafka.brokers(), &topic, self.work).await,
            }
        };
        let progress = async || effects::progress(&observer, expected).await;
        tokio::select! {
            ended = consume => bail!("the consumer stopped early: {ended:?}"),
            done = until("the invoices", expected as u64, progress) => done?,
        }
        topics.delete().await?;
        Ok(vec![("messages/s", expected as f64 / effects::verified_duration(&observer, expected).await?)])
    }
}

async fn command(url: &str, brokers: &str, topic: &str, work: Work) -> Result<()> {
    let sql = work.sql();
    let settings =
        format!("[consumers.{topic}]\ntopics = ['{topic}']\nsql = '''{sql}'''\nargs = ['payload.number']");
    let mut consumer = program::start("consume", url, brokers, &settings)?;
    loop {
        consumer.ensure_running()?;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}
