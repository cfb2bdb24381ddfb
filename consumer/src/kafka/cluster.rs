//! Questions to the cluster. They go over the member's connections, where no fetch waits ahead of them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use evenkeel_store::Result;
use evenkeel_topic_id::Topic;
use rdkafka::{Offset, TopicPartitionList, consumer::Consumer as _, error::KafkaResult};

use super::member::Client;

pub(super) const REQUEST_DEADLINE: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub(super) struct Cluster(pub(super) Arc<Client>);

impl Cluster {
    pub(super) async fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(&Client) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.0.clone();
        let answer = tokio::task::spawn_blocking(move || request(&client)).await;
        let context = self.0.context();
        answer.map_err(|error| context.outage(error))?.map_err(|error| context.outage(error))
    }

    /// Those of these topics that exist.
    pub(super) async fn describe(&self, topics: Vec<String>) -> Result<HashMap<String, Topic>> {
        if topics.is_empty() {
            return Ok(HashMap::new());
        }
        self.ask(move |client| evenkeel_topic_id::describe(client.client(), &topics, REQUEST_DEADLINE)).await
    }

    /// The offsets of these partitions at their beginning, their end, or their first record from a time in milliseconds
    /// on. A partition with no such record is left out.
    pub(super) async fn offsets(&self, topic: &str, at: Vec<(i32, Offset)>) -> Result<HashMap<i32, i64>> {
        if at.is_empty() {
            return Ok(HashMap::new());
        }
        let topic = topic.to_owned();
        self.ask(move |client| {
            let mut asked = TopicPartitionList::new();
            for (partition, at) in at {
                asked.add_partition_offset(&topic, partition, at)?;
            }
            let mut found = HashMap::new();
            for element in client.offsets_for_times(asked, REQUEST_DEADLINE)?.elements() {
                element.error()?;
                if let Offset::Offset(offset) = element.offset() {
                    found.insert(element.partition(), offset);
                }
            }
            Ok(found)
        })
        .await
    }
}
