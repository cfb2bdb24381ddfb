//! Stored offsets, when Kafka no longer has what they point to.

use std::{ops::Range, time::Duration};

use evenkeel_consumer::{Loss, LossState, Progress, Recovery};
use evenkeel_outbox::{Filter, Kafka};
use evenkeel_servers::shared;
use evenkeel_tests::{Db, Server, Topic, unique, until, until_some};
use rdkafka::{
    message::{Header, OwnedHeaders},
    producer::{FutureProducer, FutureRecord, Producer},
};
use serde_json::json;

use crate::rig::{Broker, Rig};

async fn rig(db: Db, partitions: i32) -> Rig {
    let mut rig = Rig::over(db, Broker::Local).await;
    rig.topic = Topic::missing(&shared::kafka(), partitions).create(&[]).await;
    rig.broker = Broker::Kafka;
    rig
}

async fn one_partition() -> Rig {
    rig(Db::new(Server::Postgres).await, 1).await
}

/// Publishes while the rig's services are stopped.
async fn publish(rig: &Rig, numbers: Range<i64>) {
    rig.enqueue_numbers(numbers, 10).await;
    rig.relay().drain(&mut Kafka::new(&rig.topic.brokers).publisher()).await.unwrap();
}

/// Sends records of one key and one time, as another producer would.
async fn send(producer: &FutureProducer, topic: &Topic, numbers: Range<i64>, stamp: i64) {
    let send = |n: i64| {
        let id = n.to_string();
        let payload = json!({ "n": n }).to_string();
        let headers = OwnedHeaders::new().insert(Header { key: "id", value: Some(&id) });
        let record =
            FutureRecord::to(&topic.name).key("k").payload(&payload).headers(headers).timestamp(stamp);
        producer.send_result(record).map_err(|(error, _)| error).unwrap()
    };
    for delivery in numbers.map(send).collect::<Vec<_>>() {
        delivery.await.unwrap().unwrap();
    }
}

async fn produce(topic: &Topic, numbers: Range<i64>, stamp: i64) {
    send(&topic.config().set("enable.idempotence", "true").create().unwrap(), topic, numbers, stamp).await;
}

fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

async fn until_losses(rig: &Rig, count: usize, state: LossState) -> Vec<Loss> {
    let wanted = |all: &Vec<Loss>| all.len() == count && all.iter().all(|loss| loss.state == state);
    let losses = async || Some(Progress::new(&rig.db.app).losses().await.unwrap()).filter(wanted);
    until_some(&format!("there are {count} losses"), losses).await
}

async fn replay_and_resume(rig: &Rig) {
    let name = &rig.topic.name;
    rig.db.json(&format!("messages replay --topic {name}")).await;
    let resume = format!("consumers resume {name} --replayed");
    until("it is resumed", async || rig.db.command(&resume, "").output().await.unwrap().status.success())
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_is_recreated_under_a_consumer_at_its_end_is_read_from_its_start() {
    let mut rig = one_partition().await;
    let stamp = now();
    produce(&rig.topic, 0..10, stamp).await;
    rig.start();
    rig.db.expect_effects(0..10).await;
    rig.topic.recreate().await;
    produce(&rig.topic, 10..40, stamp).await;
    rig.db.expect_effects(0..40).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_with_the_same_records_at_lower_offsets_is_read_whole() {
    let mut rig = one_partition().await;
    let stamp = now();
    produce(&rig.topic, -50..0, stamp).await;
    rig.topic.expire().await;
    produce(&rig.topic, 0..30, stamp).await;
    rig.start();
    rig.db.expect_effects(0..30).await;
    rig.stop().await;
    rig.topic.recreate().await;
    produce(&rig.topic, 0..200, stamp).await;
    rig.start();
    rig.db.expect_effects(0..200).await;
    rig.stop().await;

    // This one begins after records that were never read.
    rig.topic.recreate().await;
    produce(&rig.topic, 250..500, stamp).await;
    rig.start();
    until_losses(&rig, 1, LossState::Stopped).await;
    rig.db.expect_effects(0..200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_was_recreated_unseen_stops_all_its_partitions_until_it_is_replayed() {
    let mut rig = rig(Db::new(Server::Postgres).await, 2).await;
    publish(&rig, 0..20).await;
    rig.start();
    rig.db.expect_effects(0..20).await;
    rig.stop().await;
    publish(&rig, 20..40).await;
    rig.topic.partitions = 4;
    rig.topic.recreate().await;
    publish(&rig, 40..200).await;
    rig.start();
    assert_eq!(until_losses(&rig, 4, LossState::Stopped).await[0].first_offset, None);
    replay_and_resume(&rig).await;
    rig.db.expect_effects(0..200).await;
}

on_every_database!(a_partition_that_retention_has_passed_waits_and_a_replay_mends_it_in_order);

async fn a_partition_that_retention_has_passed_waits_and_a_replay_mends_it_in_order(db: Db) {
    let mut rig = rig(db, 1).await;
    let name = rig.topic.name.clone();
    publish(&rig, 0..5).await;
    rig.start();
    rig.db.expect_effects(0..5).await;
    rig.stop().await;
    publish(&rig, 5..30).await;
    rig.topic.expire().await;
    publish(&rig, 30..50).await;
    rig.start();
    let losses = until_losses(&rig, 1, LossState::Stopped).await;

    for command in ["status", "doctor"] {
        let output = rig.db.command(command, "").output().await.unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(
            text.contains(&format!("{name}/0 is stopped: Kafka deleted offsets 5 to 29 unread")),
            "{text}"
        );
        assert_eq!(output.status.success(), command == "status");
    }

    // A replay of one key cannot stand for what was lost.
    rig.db.messages().replay(&Filter::key(&name, "3")).await.unwrap();
    until("it is published", async || rig.topic.size() == 25).await;
    let progress = Progress::new(&rig.db.app);
    progress.resume(&losses, Recovery::Replayed).await.unwrap();
    until_losses(&rig, 1, LossState::ReplayMissing).await;
    assert!(progress.resume(&losses, Recovery::AcceptLoss).await.is_err());
    rig.db.expect_effects(0..5).await;

    rig.stop().await;
    publish(&rig, 50..60).await;
    rig.enqueue_numbers(60..70, 10).await;
    rig.db.json(&format!("messages replay --topic {name}")).await;
    let resume = format!("consumers resume {name} --replayed");
    assert!(rig.db.refusal(&resume, "").await.contains("not all published"));
    publish(&rig, 70..80).await;
    rig.db.json(&resume).await;
    rig.start();
    rig.db.expect_effects(0..80).await;
    assert_eq!(progress.losses().await.unwrap(), []);
    let audited = rig.db.json("audit list --action consumers.resume_replayed").await;
    assert_eq!(audited[0]["before"]["losses"][0]["first_offset"], 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_loss_in_a_partition_that_was_empty_stops_it_alone_until_it_is_accepted() {
    let mut rig = rig(Db::new(Server::Postgres).await, 2).await;
    let name = rig.topic.name.clone();
    rig.start();
    until("it reads", async || rig.db.count("evenkeel_offsets WHERE holder IS NOT NULL").await == 2).await;
    rig.stop().await;
    produce(&rig.topic, 0..5, now()).await;
    rig.topic.expire().await;
    rig.start();
    let stopped = until_losses(&rig, 1, LossState::Stopped).await[0].partition;
    let dry_run = rig.db.json(&format!("consumers resume {name} --accept-loss --dry-run")).await;

    produce(&rig.topic, 5..8, now()).await;
    rig.topic.expire().await;
    produce(&rig.topic, 8..10, now()).await;
    let producer: FutureProducer = rig.topic.config().create().unwrap();
    let other = FutureRecord::to(&name).partition(1 - stopped).key("other").payload(r#"{"n": 100}"#);
    producer.send(other, Duration::ZERO).await.unwrap();
    rig.db.expect_effects([100]).await;
    until("the loss has grown", async || until_losses(&rig, 1, LossState::Stopped).await[0].next_offset == 8)
        .await;
    let seen = dry_run[0]["seen"].as_str().unwrap();
    let refusal = rig.db.refusal(&format!("consumers resume {name} --accept-loss --seen {seen}"), "").await;
    assert!(refusal.contains("has changed"), "{refusal}");

    rig.db.json(&format!("consumers resume {name} --accept-loss --reason tests")).await;
    rig.db.expect_effects([8, 9, 100]).await;
    assert_eq!(rig.db.json("audit list --action consumers.accept_loss").await[0]["reason"], "tests");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_transaction_marker_is_no_loss() {
    let mut rig = one_partition().await;
    let producer: FutureProducer = rig.topic.config().set("transactional.id", unique("tx")).create().unwrap();
    producer.init_transactions(Duration::from_secs(60)).unwrap();
    producer.begin_transaction().unwrap();
    send(&producer, &rig.topic, 0..3, now()).await;
    producer.commit_transaction(Duration::from_secs(60)).unwrap();
    rig.start();
    until("it is past the marker", async || {
        rig.db.count("evenkeel_offsets WHERE next_offset = 4").await == 1
    })
    .await;
    rig.stop().await;
    rig.topic.expire().await;
    produce(&rig.topic, 3..5, now()).await;
    rig.start();
    rig.db.expect_effects(0..5).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn offsets_with_no_topic_id_go_on_and_get_one() {
    let mut rig = one_partition().await;
    let as_released = "UPDATE evenkeel_offsets SET topic_id = NULL; DELETE FROM evenkeel_registrations";
    publish(&rig, 0..10).await;
    rig.start();
    rig.db.expect_effects(0..10).await;
    rig.stop().await;
    rig.db.run(as_released).await;
    publish(&rig, 10..20).await;
    rig.start();
    rig.db.expect_effects(0..20).await;
    rig.stop().await;
    assert_eq!(rig.tally.duplicates(), 0);
    assert_eq!(rig.db.count("evenkeel_offsets WHERE topic_id LIKE '_%/_%'").await, 1);

    rig.db.run(as_released).await;
    rig.topic.recreate().await;
    publish(&rig, 20..50).await;
    rig.start();
    until_losses(&rig, 1, LossState::Stopped).await;
}
