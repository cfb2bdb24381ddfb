//! How many records wait on Kafka for each consumer. It needs no consumer to be running.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use evenkeel_outbox::{Kafka, kafka::Context};
use evenkeel_store::{Error, Result};
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
};

use crate::{Position, Progress};

const DEADLINE: Duration = Duration::from_secs(3);

impl Progress {
    /// By consumer, the records between its stored offsets and the ends of its partitions.
    pub async fn lag(&self, kafka: &Kafka) -> Result<BTreeMap<String, i64>> {
        let (mut positions, kafka) = (self.positions().await?, kafka.clone());
        positions.retain(|position| !position.partitions.is_empty());
        if positions.is_empty() {
            return Ok(BTreeMap::new());
        }
        let measured = tokio::task::spawn_blocking(move || measure(&kafka, &positions)).await;
        measured.map_err(|error| Error::Unavailable(error.to_string()))?
    }
}

fn measure(kafka: &Kafka, positions: &[Position]) -> Result<BTreeMap<String, i64>> {
    let client: BaseConsumer<Context<()>> = kafka.client(&[], &[], ())?;
    let outage = |error| client.context().outage(error);
    // Asking about a topic that has been deleted would hold up the answer about all.
    let metadata = client.fetch_metadata(None, DEADLINE).map_err(outage)?;
    let exists = |topic: &str, partition: i32| {
        metadata.topics().iter().any(|it| it.name() == topic && it.partitions().len() as i32 > partition)
    };
    let wanted = positions
        .iter()
        .flat_map(|it| &it.partitions)
        .map(|(topic, partition, _)| (topic.as_str(), *partition));
    let wanted: BTreeSet<_> = wanted.filter(|(topic, partition)| exists(topic, *partition)).collect();
    let ask = |end| {
        let mut list = TopicPartitionList::new();
        wanted.iter().try_for_each(|(topic, partition)| list.add_partition_offset(topic, *partition, end))?;
        if wanted.is_empty() { Ok(list) } else { client.offsets_for_times(list, DEADLINE) }
    };
    let [first, last] = [ask(Offset::Beginning).map_err(outage)?, ask(Offset::End).map_err(outage)?];

    let behind = |(topic, partition, next): &(String, i32, Option<i64>)| {
        let [first, last] =
            [&first, &last].map(|list| list.find_partition(topic, *partition)?.offset().to_raw());
        Some((last? - first.max(*next)?.max(0)).max(0))
    };
    Ok(positions
        .iter()
        .map(|it| (it.consumer.clone(), it.partitions.iter().filter_map(behind).sum()))
        .collect())
}
