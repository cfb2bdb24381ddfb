//! Held keys whose partitions are gone, because their topic was created anew with fewer.
//!
//! A held key is retried by the owner of its partition, and these would have none. They go to the owner of their topic's
//! first partition. From there, a key follows its next message to its new partition, as when partitions are added.

use std::time::Duration;

use evenkeel_outbox::{Kafka, kafka::Context};
use evenkeel_store::{Error, Result, Value, sql};
use rdkafka::consumer::{BaseConsumer, Consumer};

use crate::consumer::Setup;

const DEADLINE: Duration = Duration::from_secs(4);

/// Moves such keys to the first partitions among these. Call it before the lanes take the partitions over.
pub(super) async fn adopt(setup: &Setup, kafka: &Kafka, assigned: &[(String, i32)]) -> Result<()> {
    let parts = sql("SELECT DISTINCT part FROM evenkeel_held_keys WHERE side = 'consumer' AND owner = $1");
    let parts: Vec<String> =
        parts.bind(&setup.name).patient().column(&mut setup.database.session().await?).await?;
    for (topic, _) in assigned.iter().filter(|(_, partition)| *partition == 0) {
        let number = |part: &str| part.strip_prefix(topic)?.strip_prefix('/')?.parse::<i32>().ok();
        let is_ours = |number| assigned.contains(&(topic.clone(), number));
        if parts.iter().filter_map(|part| number(part)).all(is_ours) {
            continue;
        }
        let count = partition_count(kafka, topic).await?;
        let gone: Vec<_> = parts.iter().filter(|part| number(part) >= Some(count)).collect();
        if !gone.is_empty() {
            move_keys(setup, &gone, &format!("{topic}/0")).await?;
        }
    }
    Ok(())
}

async fn partition_count(kafka: &Kafka, topic: &str) -> Result<i32> {
    let (kafka, topic) = (kafka.clone(), topic.to_owned());
    let ask = move || {
        let client: BaseConsumer<Context<()>> = kafka.client(&[], &[], ())?;
        let metadata = client.fetch_metadata(Some(&topic), DEADLINE);
        let metadata = metadata.map_err(|error| client.context().outage(error))?;
        match metadata.topics().first().map_or(0, |found| found.partitions().len()) {
            0 => Err(Error::Unavailable(format!("Kafka lists no partitions of the topic {topic:?}"))),
            count => Ok(count as i32),
        }
    };
    tokio::task::spawn_blocking(ask).await.map_err(|error| Error::Unavailable(error.to_string()))?
}

/// The last owners of the `gone` partitions are fenced out, since their claims are about to end.
async fn move_keys(setup: &Setup, gone: &[&String], to: &str) -> Result<()> {
    let gone = Value::list(gone.iter().copied());
    let mut session = setup.database.session().await?;
    let mut tx = session.begin().await?;
    let fence = sql("UPDATE evenkeel_offsets SET epoch = epoch + 1 WHERE consumer = $1 AND part = ANY($2)");
    fence.bind(&setup.name).bind(gone.clone()).execute(&mut tx).await?;
    let keys = sql("UPDATE evenkeel_held_keys SET part = $3
                    WHERE side = 'consumer' AND owner = $1 AND part = ANY($2)");
    keys.bind(&setup.name).bind(gone).bind(to).patient().execute(&mut tx).await?;
    tx.commit().await
}
