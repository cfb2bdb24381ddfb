//! Delivery with no broker: a relay hands its pages to consumers in the same process.
//!
//! A page does not wait long for a handler. The relay holds what is unfinished and brings it again, as a repeat
//! if the handler has committed meanwhile.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use evenkeel_outbox::{Fault, Next, Publisher, Record, Rejection, Subscription, check_topic, wire};
use evenkeel_store::{Error, Health, Result};
use futures_util::future::{join_all, select_all, try_join_all};
use tokio::sync::{mpsc, oneshot};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    Consumer, Received,
    consumer::Setup,
    lanes::{Arrival, Feed, LOCAL, Lanes},
    received::Headers,
};

const ASK_AGAIN: Duration = Duration::from_millis(200);

/// A publisher that delivers to consumers in this process. It is as durable as Kafka: a message counts as
/// published once every consumer of its topic has committed it or holds it in its own database.
///
/// ```no_run
/// # use evenkeel_consumer::{Consumer, Local, Received};
/// # async fn example(orders: sqlx::PgPool, billing: sqlx::PgPool) -> evenkeel_consumer::Result<()> {
/// let billing = Consumer::new(billing, "billing").on("orders", async |_: Received, _| Ok(()));
/// evenkeel_outbox::Relay::new(orders).run(Local::new().consumer(billing)?, std::future::pending()).await
/// # }
/// ```
#[derive(Default)]
#[must_use]
pub struct Local {
    consumers: Vec<Arc<Setup>>,
    running: Vec<Running>,
    twice: bool,
    across_shards: bool,
    health: Health,
}

struct Running {
    lanes: Arc<Lanes>,
    feed: mpsc::Sender<Feed>,
    next_offset: i64,
    stop: CancellationToken,
    task: AbortOnDropHandle<Result<()>>,
}

impl Local {
    /// One with no consumers yet. A message whose topic has none is not dropped: it fails, as for a missing topic.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a consumer. Every instance of the relay must have the same ones.
    pub fn consumer<DB>(mut self, consumer: Consumer<DB>) -> Result<Self> {
        if self.consumers.iter().any(|other| other.name == consumer.name()) {
            return Err(Error::Invalid(format!("there are two consumers named {:?}", consumer.name())));
        }
        if consumer.setup.shard.is_some() {
            return Err(Error::Invalid(format!(
                "the consumer {:?} spans shards, which needs Kafka: name the brokers",
                consumer.name()
            )));
        }
        self.consumers.push(consumer.setup.finish()?);
        Ok(self)
    }

    /// Says that the relay is a shard's. A key is then the same in every shard's outbox, so after a move its messages
    /// wait behind those that a consumer holds from the old shard.
    pub fn across_shards(self) -> Self {
        Self { across_shards: true, ..self }
    }

    /// Delivers every message twice, as a broker may. For tests.
    pub fn deliver_twice(self) -> Self {
        Self { twice: true, ..self }
    }

    /// The name of the one partition that a whole subscription is. Its offsets only count its deliveries.
    pub fn partition(subscription: &Subscription) -> String {
        format!("{LOCAL}{}/{}", subscription.source, subscription.name)
    }

    /// The records as consumers see them, with their indexes, but for those that are rejected and those behind them.
    fn receive(&self, records: &[Record<'_>]) -> (Vec<(usize, Received)>, Vec<Rejection>) {
        let topics: HashSet<_> = self.consumers.iter().flat_map(|consumer| consumer.topics()).collect();
        let (mut messages, mut rejections, mut stopped) = (Vec::new(), Vec::new(), HashSet::new());
        let mut wire = wire::Headers::default();
        for (index, record) in records.iter().enumerate() {
            if record.key.is_some() && stopped.contains(&(record.topic, record.key)) {
                continue;
            }
            let mut headers = Headers::new();
            let checked = if topics.contains(record.topic) {
                wire.each(record, |name, value| headers.push(name, value.map(str::as_bytes)))
            } else {
                Err(unconsumed(record.topic))
            };
            match checked {
                Ok(()) => messages.push((
                    index,
                    Received::new(record, record.source.as_bytes(), record.id.as_bytes(), headers),
                )),
                Err(fault) => {
                    stopped.insert((record.topic, record.key));
                    rejections.push(Rejection { index, fault });
                }
            }
        }
        (messages, rejections)
    }

    /// Returns the indexes of the messages that a consumer has neither committed nor held.
    async fn deliver(&mut self, messages: &[(usize, Received)]) -> Result<Vec<usize>> {
        let mut deliveries = Vec::new();
        for (consumer, running) in self.consumers.iter().zip(&mut self.running) {
            let topics = consumer.topics();
            let theirs: Vec<_> =
                messages.iter().filter(|(_, message)| topics.contains(message.topic())).collect();
            let first = running.next_offset;
            let messages: Vec<_> = (first..)
                .zip(&theirs)
                .map(|(offset, (_, message))| Arrival { part: 0, offset, stamp: 0, message: message.clone() })
                .collect();
            if self.across_shards {
                running.lanes.look_up(&messages).await?;
            }
            running.next_offset += messages.len() as i64;
            let (sender, (settled, done)) = (running.feed.clone(), oneshot::channel());
            deliveries.push(async move {
                sender.send(Feed { messages, settled: Some(settled) }).await.ok()?;
                Some(Vec::from_iter(
                    done.await.ok()?.iter().map(|offset| theirs[(offset - first) as usize].0),
                ))
            });
        }
        let mut delivered = join_all(deliveries);
        loop {
            tokio::select! {
                results = &mut delivered => return match results.into_iter().collect::<Option<Vec<_>>>() {
                    Some(unfinished) => Ok(unfinished.concat()),
                    None => Err(self.watch().await),
                },
                () = tokio::time::sleep(Duration::from_secs(1)) => {
                    if self.consumers.iter().all(|consumer| consumer.health.problem().is_none()) {
                        self.health.beat();
                    }
                }
            }
        }
    }
}

fn unconsumed(topic: &str) -> Fault {
    match check_topic(topic) {
        Err(invalid) => Fault { error: invalid.to_string(), next: Next::Park },
        Ok(()) => Fault {
            error: format!("no local consumer reads the topic {topic:?}: add one"),
            next: Next::Retry,
        },
    }
}

impl Publisher for Local {
    fn kind(&self) -> &'static str {
        "local"
    }

    async fn open(&mut self, subscription: &Subscription) -> Result<()> {
        self.running.clear();
        self.health = subscription.health.clone();
        let part = Self::partition(subscription);
        for consumer in &self.consumers {
            consumer.database.disconnect();
            consumer.database.check().await?;
            let lanes = Lanes::take_over(consumer, vec![part.clone()], self.across_shards).await?;
            let (next_offset, stop) = (lanes.partitions.saved(0).unwrap_or(0), CancellationToken::new());
            let (feed, fed) = mpsc::channel(1);
            let task = AbortOnDropHandle::new(tokio::spawn(lanes.clone().run(fed, stop.clone())));
            self.running.push(Running { lanes, feed, next_offset, stop, task });
        }
        Ok(())
    }

    async fn publish(&mut self, records: &[Record<'_>]) -> Result<Vec<Rejection>> {
        let (messages, mut rejections) = self.receive(records);
        let mut unfinished = BTreeSet::new();
        for _ in 0..=u8::from(self.twice) {
            unfinished.extend(self.deliver(&messages).await?);
        }
        let fault = || Fault {
            error: "it waits for a handler that is still running".into(),
            next: Next::Wait(ASK_AGAIN),
        };
        rejections.extend(unfinished.into_iter().map(|index| Rejection { index, fault: fault() }));
        Ok(rejections)
    }

    async fn is_busy(&mut self) -> Result<bool> {
        Ok(try_join_all(self.running.iter().map(|running| running.lanes.is_retrying()))
            .await?
            .contains(&true))
    }

    async fn watch(&mut self) -> Error {
        if self.running.is_empty() {
            return std::future::pending().await;
        }
        let (ended, index, _) = select_all(self.running.iter_mut().map(|running| &mut running.task)).await;
        self.running.remove(index);
        let cause = match ended {
            Ok(Err(error)) => error.to_string(),
            other => format!("{other:?}"),
        };
        Error::Unavailable(format!("the consumer `{}` stopped: {cause}", self.consumers[index].name))
    }

    async fn close(&mut self) {
        self.running.iter().for_each(|running| running.stop.cancel());
        let stopped = join_all(self.running.drain(..).map(|running| running.task));
        // Whatever they had not finished is delivered again.
        let _ = tokio::time::timeout(Duration::from_secs(6), stopped).await;
    }
}
