//! What is on the wire, and what only a real broker does.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use evenkeel_consumer::DeadLetterFilter;
use evenkeel_outbox::{Filter, Message, Status};
use evenkeel_servers::shared;
use evenkeel_tests::{Db, Server, Topic, until};
use rdkafka::{
    admin::{AdminOptions, NewPartitions},
    message::{Header, OwnedHeaders},
    producer::{FutureProducer, FutureRecord},
};
use serde_json::json;

use crate::rig::{Broker, Rig};

fn noise(bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(bytes as u64);
    (0..bytes).map(|_| random.alphanumeric()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn records_have_the_users_bytes_cloudevents_headers_and_the_java_clients_partition() {
    let mut rig = Rig::new(Server::Postgres, Broker::Local).await;
    (rig.topic, rig.broker) = (Topic::missing(&shared::kafka(), 7).create(&[]).await, Broker::Kafka);
    let topic = rig.topic.name.clone();
    let keys: Vec<_> =
        (0..60).map(|length| noise(length / 2) + if length % 2 == 0 { "" } else { "é" }).collect();
    let described = Message::json(&topic, &json!({ "n": 1 }))
        .unwrap()
        .event_type("order.placed")
        .header("traceparent", "00-ab");
    let ids = rig
        .db
        .enqueue([described].into_iter().chain(keys.iter().map(|key| Message::tombstone(&topic, key))))
        .await;
    let headers = r#"{"amount": 1.10, "none": null, "ce_id": "forged", "content-type": "text/plain"}"#;
    rig.db.run(&format!("INSERT INTO evenkeel_outbox (id, topic, payload, headers) VALUES ('own', '{topic}', '', '{headers}')")).await;
    rig.relay().drain(&mut evenkeel_outbox::Kafka::new(&rig.topic.brokers).publisher()).await.unwrap();

    let records = rig.topic.records();
    let with_id = |id: &str| records.iter().find(|record| record.headers["ce_id"] == id).unwrap();
    let first = with_id(&ids[0]);
    assert_eq!((&first.key, first.payload.as_deref()), (&None, Some(&b"{\"n\":1}"[..])));
    let values =
        ["ce_specversion", "ce_type", "content-type", "traceparent"].map(|name| first.headers[name].as_str());
    assert_eq!(values, ["1.0", "order.placed", "application/json", "00-ab"]);
    assert!(
        first.headers["ce_source"].starts_with("evenkeel:")
            && first.headers["ce_time"].parse::<jiff::Timestamp>().is_ok()
    );
    let plain = with_id("own");
    assert_eq!(
        ["amount", "none", "content-type", "ce_type"].map(|name| plain.headers[name].as_str()),
        ["1.10", "NULL", "text/plain", &topic]
    );

    // librdkafka's `murmur2` partitioner is its copy of the Java client's.
    let reference: FutureProducer =
        rig.topic.config().set("partitioner", "murmur2").set("linger.ms", "0").create().unwrap();
    for (key, id) in keys.iter().zip(&ids[1..]) {
        let expected = reference
            .send(FutureRecord::<_, ()>::to(&topic).key(key), Duration::ZERO)
            .await
            .unwrap()
            .partition;
        assert_eq!(
            (with_id(id).partition, with_id(id).key.as_deref(), &with_id(id).payload),
            (expected, Some(key.as_bytes()), &None)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn other_producers_records_are_known_by_their_id_header_or_else_their_offset() {
    let mut rig = Rig::new(Server::Postgres, Broker::Kafka).await;
    let producer: FutureProducer = rig.topic.config().set("compression.type", "zstd").create().unwrap();
    let unindexable = [&b"\xff\0"[..], &[7; 9000]].concat();
    type Headers<'a> = &'a [(&'a str, &'a [u8])];
    let records: [(i64, Headers<'_>); 9] = [
        (1, &[("id", b"uuid-1")]),
        (-1, &[("id", b"uuid-1")]),
        (2, &[("ce_source", b"a"), ("ce_id", b"1")]),
        (3, &[("ce_source", b"b"), ("ce_id", b"1")]),
        (-1, &[("ce_source", b"a"), ("ce_id", b"1")]),
        (4, &[]),
        (5, &[]),
        (6, &[("id", &unindexable)]),
        (-1, &[("id", &unindexable)]),
    ];
    for (n, headers) in records {
        let headers = headers
            .iter()
            .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(*value) }));
        // The padding makes compression worth it, and the failure takes the binary key through the held table.
        let payload =
            json!({ "n": n, "act": if n == 2 { "fail twice" } else { "" }, "padding": " ".repeat(500) })
                .to_string();
        let record = FutureRecord::to(&rig.topic.name).key(&b"\xff\0"[..]).payload(&payload).headers(headers);
        producer.send(record, Duration::ZERO).await.unwrap();
    }
    rig.start();
    rig.db.expect_effects(1..=6).await;
    assert!(rig.db.effects().await.is_sorted());
    until("the repeats have come", async || rig.tally.duplicates() == 3).await;
    until("the group has no lag", async || rig.topic.lag(&rig.topic.name) == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_message_gets_past_one_that_the_broker_refuses() {
    // First on its partition, behind an acknowledged record, and deep inside a batch.
    for refused in [0, 1, 150] {
        let mut rig = Rig::new(Server::Postgres, Broker::Local).await;
        let topic = Topic::missing(&shared::kafka(), 1).create(&[("max.message.bytes", "20000")]).await;
        (rig.topic, rig.broker) = (topic, Broker::Kafka);
        let message = |n: i64| {
            let padding = noise(if n == refused { 60_000 } else { 300 + n as usize });
            Message::json(&rig.topic.name, &json!({ "n": n, "padding": padding }))
                .unwrap()
                .key((n - refused) % 2 == 0)
        };
        let ids = rig.db.enqueue((0..600).map(message)).await;
        rig.start();
        let failed = rig.until_status(&ids[refused as usize], Status::Failed).await;
        assert!(failed.error.unwrap().contains("too large") && failed.due_at.is_none());
        until("the rest is settled", async || rig.db.messages().backlog().await.unwrap().pending == 0).await;
        let free = |n: &i64| *n < refused || (n - refused) % 2 == 1;
        assert!(
            rig.topic.records().iter().all(|record| free(&record.numbered().1)),
            "a follower is on Kafka"
        );
        rig.db.expect_effects((0..600).filter(free)).await;

        rig.topic.set("max.message.bytes", "1000000").await;
        until("the new limit lets it through", async || {
            rig.db.messages().retry(&Filter::status(Status::Failed)).await.unwrap();
            rig.db.count("effects").await == 600
        })
        .await;
        rig.db.expect_effects(0..600).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_oversize_message_and_a_missing_topic_fail_alone_and_leave_the_relay_idle() {
    let (db, topic, missing) =
        (Db::new(Server::Postgres).await, Topic::new().await, Topic::missing(&shared::kafka(), 2));
    db.enqueue([Message::bytes(&topic.name, vec![b'x'; 3_000_000]).key("large").id("large")]).await;
    db.enqueue_numbers(&missing.name, 0..4, 1).await;
    db.enqueue_numbers(&topic.name, 0..500, 20).await;
    let relay = db.spawn("relay", &topic.section());
    until("the others are published", async || {
        db.count("evenkeel_messages WHERE status = 'published'").await == 500
    })
    .await;
    let failed = db.json("messages list --status failed").await;
    assert!(failed[0]["error"].as_str().unwrap().contains("does not exist"), "{failed:?}");
    assert!(failed[1]["error"].as_str().unwrap().contains("too large"), "{failed:?}");
    assert_eq!((failed.len(), db.json("messages list --status held").await.len(), topic.size()), (2, 3, 500));

    // A relay that spins would use all of this time.
    let before = relay.cpu();
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert!(relay.cpu() - before < Duration::from_millis(600));

    let missing = missing.create(&[]).await;
    until("the new topic is served with no retry by hand", async || missing.size() == 4).await;
    assert!(missing.records().iter().map(|record| record.numbered().1).eq(0..4));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_moves_to_a_new_partition_stays_behind_its_held_message() {
    for server in [Server::Postgres, Server::MySql, Server::Sqlite] {
        let mut rig = Rig::new(server, Broker::Local).await;
        (rig.topic, rig.broker) = (Topic::missing(&shared::kafka(), 1).create(&[]).await, Broker::Kafka);
        let topic = rig.topic.clone();
        let send = async |partition, key: &str, n: i64, act: &str| {
            let producer: FutureProducer = topic.config().create().unwrap();
            let payload = json!({ "n": n, "act": act }).to_string();
            let record = FutureRecord::to(&topic.name).partition(partition).key(key).payload(&payload);
            producer.send(record, Duration::ZERO).await.unwrap();
        };
        rig.start();
        send(0, "held before", 0, "give up").await;
        rig.until_parked(1).await;
        let more = NewPartitions::new(&topic.name, 2);
        topic.admin().create_partitions(&[more], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        rig.start();
        until("each partition has an instance of its own", async || {
            rig.db.number("SELECT count(DISTINCT holder) FROM evenkeel_offsets").await == 2
        })
        .await;
        send(0, "held since", 1, "give up").await;
        rig.until_parked(2).await;

        for (key, n) in [("held before", 2), ("held since", 3), ("free", 4)] {
            send(1, key, n, "").await;
        }
        until("all are settled", async || rig.db.count("evenkeel_inbox").await == 5).await;
        rig.db.expect_effects([4]).await;
        rig.script.mended.store(true, SeqCst);
        rig.dead_letters().retry(&DeadLetterFilter::default()).await.unwrap();
        rig.db.expect_effects(0..5).await;
        until("no key is held", async || rig.db.count("evenkeel_held_keys").await == 0).await;
    }
}
