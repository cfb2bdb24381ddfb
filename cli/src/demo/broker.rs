//! The demo's topic.

use std::time::Duration;

use anyhow::{Result, anyhow};
use evenkeel_outbox::{Kafka, kafka::Context};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(Duration::from_secs(10)))
}

pub(super) async fn create_topic(kafka: &Kafka, topic: &str) -> Result<()> {
    let admin: AdminClient<Context<()>> = kafka.client(&[], &[], ())?;
    // -1 is the broker's default.
    let created =
        admin.create_topics(&[NewTopic::new(topic, 3, TopicReplication::Fixed(-1))], &options()).await;
    for result in created.map_err(|error| admin.inner().context().outage(error))? {
        result.map_err(|(_, code)| anyhow!("cannot create the demo's topic {topic}: {code}"))?;
    }
    Ok(())
}

pub(super) async fn delete_topic(kafka: &Kafka, topic: &str) {
    let deleted = async {
        let admin: AdminClient<Context<()>> = kafka.client(&[], &[], ())?;
        anyhow::Ok(admin.delete_topics(&[topic], &options()).await?.iter().all(Result::is_ok))
    };
    if !deleted.await.unwrap_or(false) {
        tracing::warn!("the demo's topic {topic} could not be deleted");
    }
}
