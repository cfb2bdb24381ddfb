//! The Kafka topics of one run.

use std::time::Duration;

use anyhow::{Result, anyhow};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::testbed::until;

const PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Topics {
    pub(super) names: Vec<String>,
    partitions: i32,
    client: ClientConfig,
    admin: AdminClient<DefaultClientContext>,
    observer: BaseConsumer,
}

impl Topics {
    /// The broker stamps each record as it arrives, so a drain is timed with no consumer competing for a core.
    pub(super) async fn create(brokers: &str, count: usize, partitions: i32) -> Result<Self> {
        let run = fastrand::u32(..);
        let mut client = ClientConfig::new();
        client.set("bootstrap.servers", brokers);
        let topics = Self {
            names: (0..count).map(|index| format!("orders-{run:08x}-{index}")).collect(),
            partitions,
            admin: client.create()?,
            observer: client.create()?,
            client,
        };
        let new = Vec::from_iter(topics.names.iter().map(|name| {
            NewTopic::new(name, partitions, TopicReplication::Fixed(1))
                .set("message.timestamp.type", "LogAppendTime")
        }));
        for created in topics.admin.create_topics(&new, &patiently()).await? {
            created.map_err(|(topic, error)| anyhow!("cannot create {topic}: {error}"))?;
        }
        until("every partition to have a leader", 1, async || Ok(topics.records().is_ok().into())).await?;
        Ok(topics)
    }

    /// How many records they hold.
    pub(super) fn records(&self) -> Result<u64> {
        let ends = self.observer.offsets_for_times(self.partitions_at(Offset::End)?, PATIENCE)?;
        let length = |end: &rdkafka::topic_partition_list::TopicPartitionListElem| match end.offset() {
            Offset::Offset(length) => Ok(length as u64),
            _ => Err(anyhow!("the broker did not give the end of {}", end.topic())),
        };
        ends.elements().iter().map(length).sum()
    }

    /// A consumer of all their records, which the broker answers as soon as it has one.
    pub(super) fn reader(&self) -> Result<BaseConsumer> {
        let reader: BaseConsumer = (self.client.clone())
            .set("group.id", "reader")
            .set("enable.auto.commit", "false")
            .set("fetch.queue.backoff.ms", "1")
            .create()?;
        reader.assign(&self.partitions_at(Offset::Offset(0))?)?;
        Ok(reader)
    }

    pub(super) async fn delete(self) -> Result<()> {
        let names = Vec::from_iter(self.names.iter().map(String::as_str));
        self.admin.delete_topics(&names, &patiently()).await?;
        Ok(())
    }

    fn partitions_at(&self, offset: Offset) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for name in &self.names {
            list.add_partition_range(name, 0, self.partitions - 1);
        }
        list.set_all_offsets(offset)?;
        Ok(list)
    }
}

fn patiently() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE))
}
