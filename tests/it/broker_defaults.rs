//! A broker that would create topics, and one that checks timestamps.

use evenkeel_outbox::Status;
use evenkeel_servers::shared;
use evenkeel_tests::{Db, Server, Topic, until};
use rdkafka::consumer::{BaseConsumer, Consumer};

fn exists(topic: &Topic) -> bool {
    let client: BaseConsumer = topic.config().create().unwrap();
    let all = client.fetch_metadata(None, std::time::Duration::from_secs(30)).unwrap();
    all.topics().iter().any(|found| found.name() == topic.name)
}

#[tokio::test(flavor = "multi_thread")]
async fn no_service_creates_a_misspelt_topic() {
    let (db, misspelt) = (Db::new(Server::Postgres).await, Topic::missing(&shared::kafka(), 1));
    let config = misspelt.section() + &db.consumer_section(&misspelt.name, &misspelt.name);
    let consumer = db.spawn("consume", &config);
    consumer.until_logged("is waiting for the topic").await;
    db.command("doctor", &config).output().await.unwrap();
    let id = db.enqueue_numbers(&misspelt.name, 0..1, 1).await.remove(0);
    let _relay = db.spawn("relay", &config);
    until("it has failed several times", async || {
        let message = db.messages().get(&id).await.unwrap().unwrap();
        assert_ne!(message.status, Status::Published);
        message.attempts >= 4
    })
    .await;
    assert!(!exists(&misspelt));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_broker_that_refuses_the_relays_clock_is_an_outage() {
    const LIMIT: &str = "message.timestamp.before.max.ms";
    let db = Db::new(Server::Postgres).await;
    // A record that has lingered is too old for this topic, as if the relay's clock were behind.
    let topic = Topic::missing(&shared::kafka(), 3).create(&[(LIMIT, "0")]).await;
    let config = format!("[kafka]\nbrokers = '{}'\nproperties = {{ 'linger.ms' = 20 }}", topic.brokers);
    db.enqueue_numbers(&topic.name, 0..20, 5).await;
    let relay = db.spawn("relay", &config);
    until("it names the clock", async || {
        assert_eq!(db.count("evenkeel_held").await, 0);
        relay.log().contains("clock")
    })
    .await;

    topic.set(LIMIT, "3600000").await;
    until("all are published", async || db.count("evenkeel_messages WHERE status = 'published'").await == 20)
        .await;
    assert_eq!(topic.size(), 20);
}
