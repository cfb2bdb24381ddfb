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
    error::KafkaResult,
};
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::consumer::Setup;

const REQUEST_DEADLINE: Duration = Duration::from_secs(4);

type Client = BaseConsumer<Context<Group>>;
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
    missing_topics: Mutex<HashSet<String>>,
    leave: DropGuard,
    left: oneshot::Receiver<()>,
}

impl Member {
    pub(super) fn join(kafka: &Kafka, setup: &Arc<Setup>, stop: &CancellationToken) -> Result<Self> {
        let defaults = defaults(kafka);
        let defaults = defaults.each_ref().map(|(name, value)| (*name, value.as_str()));
        let group = setup.group();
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
        let name = self.setup.group();
        let size = move |client: &Client| {
            let listed = client.fetch_group_list(Some(&name), Duration::from_secs(1))?;
            Ok(listed.groups().first().map(|group| group.members().len()))
        };
        self.ask(size).await.ok().flatten()
    }

    async fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(&Client) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.client.clone();
        let answer = tokio::task::spawn_blocking(move || request(&client)).await;
        let context = self.client.context();
        answer.map_err(|error| context.outage(error))?.map_err(|error| context.outage(error))
    }

    /// Fails if the cluster is out of reach, and says once if a topic cannot be read.
    pub(super) async fn probe(&self) -> Result<()> {
        let topics = self.setup.topics();
        let topic = fastrand::choice(topics).unwrap_or_default().to_owned();
        let asked = topic.clone();
        let metadata = self.ask(move |client| client.fetch_metadata(Some(&asked), REQUEST_DEADLINE)).await?;
        if let Some(error) = metadata.topics().first().and_then(|topic| topic.error())
            && self.missing_topics.lock().insert(topic.clone())
        {
            let error = rdkafka::error::RDKafkaErrorCode::from(error);
            tracing::warn!("the consumer `{}` is waiting for the topic {topic:?}: {error}", self.setup.name);
        }
        Ok(())
    }

    /// A topic that was created anew, or another cluster, has other records at our offsets. It shows in a record
    /// before our offset that is later than all that we have read, and reading then starts at that record.
    pub(super) async fn rewind_if_renumbered(
        &self,
        partitions: &Partitions,
        starts: &mut [Option<i64>],
        latest_stamp: impl Fn(usize) -> i64,
    ) -> Result<()> {
        let times = offset_list(partitions, |part| {
            Some(latest_stamp(part)).filter(|stamp| *stamp > 0)?.checked_add(1)
        });
        if times.count() == 0 {
            return Ok(());
        }
        let found = self.ask(move |client| client.offsets_for_times(times, REQUEST_DEADLINE)).await?;
        for ((topic, partition), start) in partitions.iter().zip(starts) {
            if let Some(Offset::Offset(first_unread)) =
                found.find_partition(topic, *partition).map(|found| found.offset())
                && start.is_some_and(|start| first_unread < start)
            {
                let name = &self.setup.name;
                tracing::warn!(
                    "{topic}/{partition} has new records at old offsets; `{name}` reads from {first_unread}"
                );
                *start = Some(first_unread);
            }
        }
        Ok(())
    }

    /// Moves the offsets that a partition no longer has to its start, and reports the loss.
    pub(super) async fn bring_into_range(
        &self,
        partitions: &Partitions,
        starts: &mut [Option<i64>],
    ) -> Result<()> {
        for ((topic, partition), start) in partitions.iter().zip(starts) {
            let (asked, partition) = (topic.clone(), *partition);
            let (low, high) =
                self.ask(move |client| client.fetch_watermarks(&asked, partition, REQUEST_DEADLINE)).await?;
            let Some(offset) = start.take_if(|offset| !(low..=high).contains(offset)) else { continue };
            let name = &self.setup.name;
            tracing::error!(
                "messages are lost to the consumer `{name}`: it needs offset {offset} of {topic}/{partition}, and Kafka \
                 has {low} to {high}; it goes on from {low}, and `evenkeel messages replay` can send the rest again"
            );
            metrics::counter!("evenkeel_consumer_losses_total", "consumer" => name.clone()).increment(1);
        }
        Ok(())
    }

    /// Copies the offsets to Kafka, for lag tools. Nothing reads them back, so a failure does not matter.
    pub(super) fn report(&self, partitions: &Partitions, offset_of: impl Fn(usize) -> Option<i64>) {
        let offsets = offset_list(partitions, offset_of);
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

fn defaults(kafka: &Kafka) -> [(&'static str, String); 4] {
    let session: u32 =
        kafka.given("session.timeout.ms").and_then(|millis| millis.parse().ok()).unwrap_or(10_000);
    [
        ("session.timeout.ms", session),
        // This is also how long a rebalance waits for members that a restarted broker wrongly takes for alive.
        // The member polls whatever the handlers do, so it needs none of the usual five minutes.
        // The client refuses one below the session's.
        ("max.poll.interval.ms", session.max(15_000)),
        ("heartbeat.interval.ms", 500),
        // So that a topic created later is soon read.
        ("topic.metadata.refresh.interval.ms", 3000),
    ]
    .map(|(name, millis)| (name, millis.to_string()))
}

fn offset_list(partitions: &Partitions, offset_of: impl Fn(usize) -> Option<i64>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (part, (topic, partition)) in partitions.iter().enumerate() {
        // Only a negative offset is refused, and none is stored.
        let _ = offset_of(part)
            .map(|offset| list.add_partition_offset(topic, *partition, Offset::Offset(offset)));
    }
    list
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rebalance_waits_fifteen_seconds_or_as_long_as_the_users_session() {
        let wait = |kafka| std::collections::HashMap::from(defaults(&kafka))["max.poll.interval.ms"].clone();
        let with_session = |millis| Kafka::new("").property("session.timeout.ms", millis).unwrap();
        assert_eq!(wait(Kafka::new("")), "15000");
        assert_eq!(wait(with_session("6000")), "15000");
        assert_eq!(wait(with_session("45000")), "45000");
    }
}
