//! Rows that plain SQL has made too large for a relay to read.

use std::time::Duration;

use evenkeel_outbox::{Filter, Status};
use evenkeel_tests::{Db, Server, Topic, until};

use crate::rig::{Broker, Rig};

on_every_database!(a_row_over_the_limit_keeps_its_place_until_the_limit_is_raised);

#[tokio::test(flavor = "multi_thread")]
async fn a_huge_row_is_set_aside_and_retried_without_being_read() {
    for server in [Server::Postgres, Server::Sqlite] {
        let (db, topic) = (Db::new(server).await, Topic::new().await);
        let huge = db.dialect().pick("repeat('x', 100000000)::bytea", "", "zeroblob(100000000)");
        let name = &topic.name;
        db.run(&format!(
            "INSERT INTO evenkeel_outbox (id, topic, payload) VALUES ('huge', '{name}', {huge})"
        ))
        .await;
        db.enqueue_numbers(name, 0..10, 2).await;
        let relay = db.spawn("relay", &topic.section());
        let is_parked = async || db.count("evenkeel_held WHERE state = 'parked'").await == 1;
        until("it is parked", is_parked).await;
        assert_eq!(db.messages().retry(&Filter::id("huge")).await.unwrap(), 1);
        until("it is parked again", is_parked).await;
        assert!(relay.peak_megabytes() < 90, "{} MB on {server:?}", relay.peak_megabytes());
        let error = db.messages().get("huge").await.unwrap().unwrap().error.unwrap();
        assert!(error.contains("100000000 bytes") && error.contains("max_size"), "{error}");
        assert_eq!(topic.size(), 10);
    }
}

async fn a_row_over_the_limit_keeps_its_place_until_the_limit_is_raised(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    let topic = rig.topic.name.clone();
    let large = |n: i64| format!(r#"'{{"n": {n}, "padding": "{}"}}'"#, "王".repeat(1000));
    let soon = rig.db.dialect().pick(
        "now() + interval '1 second'",
        "NOW(6) + INTERVAL 1 SECOND",
        "strftime('%Y-%m-%d %H:%M:%f', 'now', '+1 second')",
    );
    rig.db
        .run(&format!(
            r#"INSERT INTO evenkeel_outbox (id, topic, message_key, headers, payload, payload_text, deliver_at) VALUES
               ('first', '{topic}', 'a', '{{"h": "kept"}}', {}, NULL, NULL),
               ('behind', '{topic}', 'a', NULL, NULL, {}, NULL),
               ('scheduled', '{topic}', 'é', '{{"h": "kept"}}', NULL, {}, {soon})"#,
            large(0),
            large(1),
            large(2)
        ))
        .await;
    rig.db.enqueue([rig.message("a", 3, ""), rig.message("free", 4, "")]).await;
    rig.start_with(rig.relay().max_size(2000).retention(Duration::from_millis(600)), rig.consumer());
    rig.until_status("first", Status::Failed).await;
    rig.until_status("behind", Status::Held).await;
    let scheduled = rig.until_status("scheduled", Status::Failed).await;
    assert_eq!(scheduled.key.as_deref(), Some("é"));
    rig.db.expect_effects([4]).await;
    until("retention has passed them", async || {
        rig.db.count("evenkeel_outbox WHERE message_key = 'free'").await == 0
    })
    .await;
    rig.stop().await;

    for id in ["first", "scheduled"] {
        let message = rig.until_status(id, Status::Failed).await;
        let contents = rig.db.messages().contents(&message).await.unwrap();
        assert_eq!(contents.iter().next().unwrap().headers, Some(r#"{"h": "kept"}"#));
    }
    rig.db.messages().retry(&Filter::status(Status::Failed)).await.unwrap();
    rig.start_with(rig.relay().retention(Duration::from_millis(600)), rig.consumer());
    rig.db.expect_effects(0..5).await;
    until("the log is empty", async || rig.db.count("evenkeel_outbox").await == 0).await;
}
