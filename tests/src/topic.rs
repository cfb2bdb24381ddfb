//! A fresh topic, and a plain client's view of it.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_servers::shared;
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication},
    client::DefaultClientContext,
    consumer::{BaseConsumer, Consumer},
    message::Headers,
};

use crate::{unique, until};

const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub brokers: String,
    pub partitions: i32,
}

/// A record on Kafka.
#[derive(Debug)]
pub struct Seen {
    pub partition: i32,
    pub key: Option<Vec<u8>>,
    pub payload: Option<Vec<u8>>,
    pub headers: BTreeMap<String, String>,
}

impl Seen {
    /// Its key, and the `n` of its payload.
    pub fn numbered(&self) -> (String, i64) {
        let payload: serde_json::Value = serde_json::from_slice(self.payload.as_deref().unwrap()).unwrap();
        (String::from_utf8(self.key.clone().unwrap_or_default()).unwrap(), payload["n"].as_i64().unwrap())
    }
}

impl Topic {
    /// One of three partitions on the shared broker.
    pub async fn new() -> Self {
        Self::missing(&shared::kafka(), 3).create(&[]).await
    }

    /// One that is not created yet.
    pub fn missing(brokers: &str, partitions: i32) -> Self {
        Self { name: unique("topic"), brokers: brokers.into(), partitions }
    }

    pub fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers);
        config
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    pub async fn create(self, settings: &[(&str, &str)]) -> Self {
        let mut topic = NewTopic::new(&self.name, self.partitions, TopicReplication::Fixed(1));
        topic.config = settings.to_vec();
        self.admin().create_topics(&[topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        let client = self.client("reader");
        let served =
            |partition| client.fetch_watermarks(&self.name, partition, Duration::from_secs(1)).is_ok();
        until("the topic is served", async || (0..self.partitions).all(served)).await;
        self
    }

    pub async fn set(&self, name: &str, value: &str) {
        let change = AlterConfig::new(ResourceSpecifier::Topic(&self.name)).set(name, value);
        self.admin().alter_configs(&[change], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    }

    fn client(&self, group: &str) -> BaseConsumer {
        let mut config = self.config();
        config.set("group.id", group).set("enable.auto.commit", "false").set("fetch.queue.backoff.ms", "10");
        config.set("fetch.wait.max.ms", "20").create().unwrap()
    }

    fn ends(&self, client: &BaseConsumer) -> Vec<(i64, i64)> {
        (0..self.partitions)
            .map(|partition| client.fetch_watermarks(&self.name, partition, DEADLINE).unwrap())
            .collect()
    }

    fn all(&self) -> TopicPartitionList {
        let mut all = TopicPartitionList::new();
        all.add_partition_range(&self.name, 0, self.partitions - 1);
        all
    }

    /// How many records it has.
    pub fn size(&self) -> i64 {
        self.ends(&self.client("reader")).iter().map(|(low, high)| high - low).sum()
    }

    /// The records that a group has not committed, as a lag tool would see it.
    pub fn lag(&self, group: &str) -> i64 {
        let client = self.client(group);
        let committed = client.committed_offsets(self.all(), DEADLINE).unwrap();
        let offset = |element: &rdkafka::topic_partition_list::TopicPartitionListElem<'_>| {
            element.offset().to_raw().unwrap().max(0)
        };
        self.ends(&client).iter().map(|(_, high)| high).sum::<i64>()
            - committed.elements().iter().map(offset).sum::<i64>()
    }

    /// Passes on every record that it has now, each partition's in order.
    pub fn read(&self, mut each: impl FnMut(Seen)) {
        let (client, mut all) = (self.client("reader"), self.all());
        all.set_all_offsets(Offset::Beginning).unwrap();
        let mut left: Vec<_> = self.ends(&client).iter().map(|(low, high)| high - low).collect();
        client.assign(&all).unwrap();
        while left.iter().any(|left| *left > 0) {
            let record = client.poll(DEADLINE).expect("a record is missing").unwrap();
            left[record.partition() as usize] -= 1;
            let headers = record.headers().into_iter().flat_map(Headers::iter);
            let text = |value: Option<&[u8]>| String::from_utf8_lossy(value.unwrap_or(b"NULL")).into();
            each(Seen {
                partition: record.partition(),
                key: record.key().map(Vec::from),
                payload: record.payload().map(Vec::from),
                headers: headers.map(|header| (header.key.into(), text(header.value))).collect(),
            });
        }
    }

    pub fn records(&self) -> Vec<Seen> {
        let mut records = Vec::new();
        self.read(|record| records.push(record));
        records
    }

    /// The `[kafka]` and `[relay]` sections for it, with short terms so that takeovers are quick.
    pub fn section(&self) -> String {
        format!(
            "[kafka]\nbrokers = '{}'\nproperties = {{ 'session.timeout.ms' = 6000, 'heartbeat.interval.ms' = 300 }}\n\
             [relay]\nlease = '2s'\n",
            self.brokers
        )
    }
}
