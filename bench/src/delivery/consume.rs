//! Applying a backlog of messages to PostgreSQL.

use std::time::Duration;

use anyhow::Result;
use evenkeel_consumer::{Json, Local};
use evenkeel_outbox::Kafka;
use evenkeel_store::Dialect;
use futures_util::future::try_join;
use sqlx::{Executor, PgPool};
use tokio_util::sync::CancellationToken;

use super::effects::{self, Order, Work};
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
    /// `evenkeel consume`.
    Command,
    /// A handler for each message.
    Library(Feed),
    /// A handler for many messages at once.
    Batch(Feed),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Feed {
    Kafka,
    Local,
}

/// Where a consumer reads and writes, and its signal to stop. The topic also names its group.
struct Task<'a> {
    url: &'a str,
    brokers: &'a str,
    topic: &'a str,
    stop: CancellationToken,
}

impl Consume {
    pub(super) async fn run(self, testbed: &mut Testbed) -> Result<Figures> {
        let (topics, workload) = testbed.workload(self.shape).await?;
        let expected = workload.messages;
        let url = Relay::Command.prepare(testbed, Dialect::Postgres).await?;
        write_backlog(Dialect::Postgres, &url, INTO_EVENKEEL, &workload).await?;
        if !matches!(self.consumer, Consumer::Library(Feed::Local) | Consumer::Batch(Feed::Local)) {
            let relay = Relay::Command.start(testbed, &url).await?;
            until("the backlog to reach Kafka", expected as u64, async || topics.records()).await?;
            relay.stop(testbed, &url).await?;
        }
        let observer = pool(&url, 1).await?;
        observer.execute(effects::TABLES).await?;
        testbed.settle().await?;

        let brokers = &testbed.kafka.brokers();
        let task = Task { url: &url, brokers, topic: &topics.names[0], stop: CancellationToken::new() };
        let finished = async {
            let _then_stop = task.stop.drop_guard_ref();
            until("the invoices", expected as u64, async || effects::progress(&observer, expected).await)
                .await
        };
        try_join(self.consume(&task), finished).await?;
        topics.delete().await?;
        Ok(vec![("messages/s", expected as f64 / effects::verified_duration(&observer, expected).await?)])
    }

    async fn consume(self, task: &Task<'_>) -> Result<()> {
        let Self { work, connections, .. } = self;
        let pool = PgPool::connect_lazy(task.url)?;
        let consumer = evenkeel_consumer::Consumer::new(pool.clone(), task.topic).lanes(connections as usize);
        let (consumer, feed) = match self.consumer {
            Consumer::UsualLoop => {
                let usual = usual_loop::run(task.url, task.brokers, task.topic, connections, work);
                return task.stop.run_until_cancelled(usual).await.unwrap_or(Ok(()));
            }
            Consumer::Command => return command(task, work).await,
            Consumer::Library(feed) => (
                consumer
                    .on(task.topic, async move |order: Json<Order>, tx| Ok(work.apply(&order, tx).await?)),
                feed,
            ),
            Consumer::Batch(feed) => {
                let consumer = consumer.on_batch(task.topic, async |orders: Vec<Json<Order>>, tx| {
                    Ok(effects::insert_all(orders.iter().map(|order| order.number).collect(), tx).await?)
                });
                (consumer, feed)
            }
        };
        let stop = task.stop.cancelled();
        match feed {
            Feed::Kafka => consumer.run(Kafka::new(task.brokers), stop).await?,
            Feed::Local => {
                evenkeel_outbox::Relay::new(pool).run(Local::new().consumer(consumer)?, stop).await?
            }
        }
        Ok(())
    }
}

async fn command(Task { url, brokers, topic, stop }: &Task<'_>, work: Work) -> Result<()> {
    let sql = work.sql();
    let settings =
        format!("[consumers.{topic}]\ntopics = ['{topic}']\nsql = '''{sql}'''\nargs = ['payload.number']");
    let mut consumer = program::start("consume", url, brokers, &settings)?;
    while stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await.is_some() {
        consumer.ensure_running()?;
    }
    Ok(())
}
