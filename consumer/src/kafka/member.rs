//! Belonging to a consumer group.

use std::{collections::HashSet, sync::Arc, time::Duration};

use evenkeel_outbox::{
    Kafka,
    kafka::{Context, Role},
};
use evenkeel_store::{Error, Result};
use parking_lot::Mutex;
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer as _, Rebalance},
};
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::cluster::{Cluster, REQUEST_DEADLINE};
use crate::consumer::Setup;

pub(super) type Client = BaseConsumer<Context<Group>>;
pub(super) type Partitions = Vec<(String, i32)>;

/// The partitions that the group has given to this instance. It keeps them until this is dropped.
pub(super) struct Assignment {
    pub(super) partitions: Partitions,
    /// Cancelled when the group wants them back, or the consumer stops.
    pub(super) ended: CancellationToken,
    _in_use: OwnedMutexGuard<()>,
}

pub(super) struct Group {
    stop: CancellationToken,
    current: Mutex<(Partitions, CancellationToken)>,
    in_use: Arc<tokio::sync::Mutex<()>>,
}

impl Group {
    fn change_to(&self, partitions: Partitions) {
        let mut current = self.current.lock();
        std::mem::replace(&mut *current, (partitions, self.stop.child_token())).1.cancel();
    }
}

impl Role for Group {
    /// Waits for the lanes to finish and store their offsets, so that the next owner finds a clean end.
    fn before_rebalance(&self, _: &Rebalance<'_>) {
        self.current.lock().1.cancel();
        let _finished = self.in_use.blocking_lock();
        self.change_to(Vec::new());
    }

    fn after_rebalance(&self, client: &Client) {
        let assigned = client.assignment().unwrap_or_default();
        // Messages are the fetcher's job. Any that come here all the same are dropped, which costs only traffic.
        let _ = client.pause(&assigned);
        self.change_to(
            assigned.elements().iter().map(|element| (element.topic().into(), element.partition())).collect(),
        );
    }
}

pub(super) struct Member {
    client: Arc<Client>,
    setup: Arc<Setup>,
    pub(super) group: String,
    /// Whether the broker assigns the partitions, as with `group.protocol = consumer`.
    broker_assigns: bool,
    /// What goes with each offset that is copied to Kafka.
    pub(super) signature: Mutex<String>,
    missing_topics: Mutex<HashSet<String>>,
    leave: DropGuard,
    left: oneshot::Receiver<()>,
}

impl Member {
    pub(super) fn join(
        kafka: &Kafka,
        setup: &Arc<Setup>,
        group: String,
        stop: &CancellationToken,
    ) -> Result<Self> {
        let defaults = defaults(kafka);
        let defaults: Vec<_> = defaults.iter().map(|(name, value)| (*name, value.as_str())).collect();
        let fixed = [("group.id", group.as_str()), ("enable.auto.commit", "false")];
        let current = Mutex::new((Vec::new(), stop.child_token()));
        let client: Client =
            kafka.client(&defaults, &fixed, Group { stop: stop.clone(), current, in_use: Arc::default() })?;
        let client = Arc::new(client);
        subscribe(&client, setup)?;

        let (leave, (has_left, left)) = (CancellationToken::new(), oneshot::channel());
        let (polled, leaving) = (client.clone(), leave.clone());
        let poll = move || {
            while !leaving.is_cancelled() {
                polled.poll(Duration::from_millis(200));
            }
            // With the broker away this has no end, which is why it has a thread to itself.
            if polled.close_queue().is_ok() {
                while !polled.closed() {
                    polled.poll(Duration::from_millis(20));
                }
            }
            drop(polled);
            let _ = has_left.send(());
        };
        let thread = std::thread::Builder::new().name("kafka-member".into()).spawn(poll);
        thread.map_err(|error| Error::Unavailable(format!("cannot start a thread for Kafka: {error}")))?;
        Ok(Self {
            client,
            setup: setup.clone(),
            group,
            broker_assigns: broker_assigns(kafka),
            signature: Mutex::default(),
            missing_topics: Mutex::default(),
            leave: leave.drop_guard(),
            left,
        })
    }

    pub(super) async fn assignment(&self) -> Assignment {
        let group = &self.client.context().role;
        let in_use = group.in_use.clone().lock_owned().await;
        let (partitions, ended) = group.current.lock().clone();
        Assignment { partitions, ended, _in_use: in_use }
    }

    /// Gives up its partitions, and takes none until it [steps in](Self::step_in).
    pub(super) fn step_aside(&self) {
        self.client.unsubscribe();
    }

    pub(super) fn step_in(&self) -> Result<()> {
        subscribe(&self.client, &self.setup)
    }

    /// How many members the group has, if the cluster says so at once.
    pub(super) async fn group_size(&self) -> Option<usize> {
        // The client's call for this takes every group of the newer protocol for empty.
        if self.broker_assigns {
            return None;
        }
        let name = self.group.clone();
        let size = move |client: &Client| {
            let listed = client.fetch_group_list(Some(&name), Duration::from_secs(1))?;
            Ok(listed.groups().first().map(|group| group.members().len()))
        };
        self.cluster().ask(size).await.ok().flatten()
    }

    pub(super) fn cluster(&self) -> Cluster {
        Cluster(self.client.clone())
    }

    /// Fails if the cluster is out of reach, and says once if a topic cannot be read.
    pub(super) async fn probe(&self) -> Result<()> {
        let topics = self.setup.topics();
        let topic = fastrand::choice(topics).unwrap_or_default().to_owned();
        let asked = topic.clone();
        let metadata =
            self.cluster().ask(move |client| client.fetch_metadata(Some(&asked), REQUEST_DEADLINE)).await?;
        if let Some(error) = metadata.topics().first().and_then(|topic| topic.error())
            && self.missing_topics.lock().insert(topic.clone())
        {
            let error = rdkafka::error::RDKafkaErrorCode::from(error);
            tracing::warn!("the consumer `{}` is waiting for the topic {topic:?}: {error}", self.setup.name);
        }
        Ok(())
    }

    /// Copies the offsets to Kafka, for lag tools. No offset is read back, so a failure does not matter.
    pub(super) fn report(&self, partitions: &Partitions, offset_of: impl Fn(usize) -> Option<i64>) {
        let mut offsets = TopicPartitionList::new();
        for (part, (topic, partition)) in partitions.iter().enumerate() {
            let Some(offset) = offset_of(part) else { continue };
            let mut element = offsets.add_partition(topic, *partition);
            element.set_metadata(&*self.signature.lock());
            // Only a negative offset is refused, and none is stored.
            let _ = element.set_offset(Offset::Offset(offset));
        }
        if offsets.count() > 0 {
            let _ = self.client.commit(&offsets, CommitMode::Async);
        }
    }

    /// Tells the group, so that the others take over at once.
    pub(super) async fn leave(self) {
        let Self { client, leave, left, .. } = self;
        // The polling thread must be the one that closes the client.
        drop(client);
        drop(leave);
        let _ = tokio::time::timeout(Duration::from_secs(2), left).await;
    }
}

fn subscribe(client: &Client, setup: &Setup) -> Result<()> {
    let topics: Vec<_> = setup.topics().into_iter().collect();
    client
        .subscribe(&topics)
        .map_err(|error| Error::Invalid(format!("cannot subscribe to {topics:?}: {error}")))
}

fn broker_assigns(kafka: &Kafka) -> bool {
    kafka.given("group.protocol").is_some_and(|protocol| protocol.eq_ignore_ascii_case("consumer"))
}

fn defaults(kafka: &Kafka) -> Vec<(&'static str, String)> {
    let session: u32 =
        kafka.given("session.timeout.ms").and_then(|millis| millis.parse().ok()).unwrap_or(10_000);
    let mut defaults = vec![
        // This is also how long a rebalance waits for members that a restarted broker wrongly takes for alive.
        // The member polls whatever the handlers do, so it needs none of the usual five minutes.
        // The client refuses one below the session's.
        ("max.poll.interval.ms", session.max(15_000)),
        // So that a topic created later is soon read.
        ("topic.metadata.refresh.interval.ms", 3000),
    ];
    // Otherwise the broker sets these, and the client refuses them.
    if !broker_assigns(kafka) {
        defaults.extend([("session.timeout.ms", session), ("heartbeat.interval.ms", 500)]);
    }
    defaults.into_iter().map(|(name, millis)| (name, millis.to_string())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rebalance_waits_fifteen_seconds_or_as_long_as_the_users_session() {
        let wait = |kafka| defaults(&kafka).into_iter().find(|it| it.0 == "max.poll.interval.ms").unwrap().1;
        let with_session = |millis| Kafka::new("").property("session.timeout.ms", millis).unwrap();
        assert_eq!(wait(Kafka::new("")), "15000");
        assert_eq!(wait(with_session("6000")), "15000");
        assert_eq!(wait(with_session("45000")), "45000");
    }
}
