//! The command line, on real servers.

use evenkeel_outbox::Message;
use evenkeel_servers::{Port, shared};
use evenkeel_tests::{Db, Server, Topic, until};
use serde_json::json;

on_every_database!(sql_consumers_run_locally_and_their_dead_letters_are_settled_by_command);

async fn sql_consumers_run_locally_and_their_dead_letters_are_settled_by_command(db: Db) {
    db.run("ALTER TABLE effects RENAME TO elsewhere").await;
    let config = db.consumer_section("billing", "orders").replace("payload.n", "payload.lines.0.n")
        + "max_attempts = 2\n";
    let order = |key, n: serde_json::Value| {
        Message::json("orders", &json!({ "lines": [{ "n": n }] })).unwrap().key(key)
    };
    let hostile = "'); DROP TABLE effects; --\u{1b}[2J";
    let ids = db
        .enqueue([
            order("a", json!(1)),
            order("a", json!("2")),
            Message::bytes("orders", "{}").key(hostile),
            order(hostile, json!(i64::MAX)),
        ])
        .await;
    let mut serve = db.spawn("serve --listen 127.0.0.1:0", &config);
    until("two are parked", async || db.json("dead-letters list").await.len() == 2).await;
    assert_eq!(db.json("dead-letters list --all").await.len(), 4);
    let shown = &db.json(&format!("dead-letters show {}", ids[2])).await[0];
    assert_eq!([&shown["consumer"], &shown["key"], &shown["payload"]], ["billing", hostile, "{}"]);
    assert!(shown["error"].as_str().unwrap().contains("it has no payload.lines.0.n"));
    let table = db.command("dead-letters list", "").output().await.unwrap().stdout;
    assert!(!table.contains(&0x1b) && table.starts_with(b"ID"));
    let metrics = serve.get("/metrics").await.1;
    assert!(
        metrics.contains("evenkeel_consumer_messages{consumer=\"billing\",status=\"parked\"} 2"),
        "{metrics}"
    );

    let note = db.command(&format!("messages show {}", ids[2]), "").output().await.unwrap().stderr;
    assert!(String::from_utf8(note).unwrap().contains("the consumer billing has not handled it"));
    assert!(db.refusal("dead-letters retry --consumer biling", "").await.contains("no consumer named"));

    db.run("ALTER TABLE elsewhere RENAME TO effects").await;
    assert!(
        db.refusal(&format!("dead-letters retry {}", ids[1]), "").await.contains("has not failed itself")
    );
    assert_eq!(db.json(&format!("dead-letters discard {}", ids[2])).await, [json!({ "discarded": 1 })]);
    assert_eq!(db.json("dead-letters retry --consumer billing --key a").await, [json!({ "retried": 1 })]);
    db.expect_effects([1, 2, i64::MAX]).await;
    assert_eq!(db.effects().await.iter().filter(|(key, _)| key == hostile).count(), 1);

    assert_eq!(db.json(&format!("messages show {}", ids[0])).await[0]["status"], "published");
    assert!(db.refusal(&format!("messages discard {}", ids[0]), "").await.contains("is published"));
    assert_eq!(
        db.json("messages replay --topic orders --key a --since 1h").await,
        [json!({ "replayed": 2 })]
    );
    assert_eq!(db.json("status").await[0]["leaders"].as_array().unwrap().len(), 1);
    serve.terminate().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_discard_by_filter_takes_the_failed_and_spares_those_behind_them() {
    let (db, topic) = (Db::new(Server::Sqlite).await, Topic::new().await);
    db.enqueue([Message::bytes(&topic.name, vec![0; 2_000_000]).key(0)]).await;
    db.enqueue_numbers(&topic.name, 0..3, 1).await;
    let _relay = db.spawn("relay", &topic.section());
    until("three are held", async || db.json("messages list --status held").await.len() == 3).await;
    assert_eq!(
        db.json(&format!("messages discard --topic {}", topic.name)).await,
        [json!({ "discarded": 1 })]
    );
    until("they are published", async || topic.size() == 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_that_has_lost_its_brokers_refuses_to_start() {
    let (db, topic) = (Db::new(Server::Postgres).await, Topic::new().await);
    let mut relay = db.spawn("relay", &topic.section());
    relay.until_logged("the relay leads").await;
    relay.terminate().await;
    db.enqueue_numbers(&topic.name, 0..3, 1).await;
    let local = db.consumer_section("billing", &topic.name);
    assert!(db.refusal("relay", &local).await.contains("has the publisher kafka"));
    assert_eq!(db.count("evenkeel_messages WHERE status = 'pending'").await, 3);
    let _switched = db.spawn("relay --switch-publisher", &local);
    db.expect_effects(0..3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_out_of_reach_ends_a_single_command_and_is_waited_for_by_a_service() {
    for server in [Server::Postgres, Server::MySql] {
        let (db, nobody) = (Db::new(server).await, Port::claim().unwrap());
        let away = format!("[database]\nurl = '{}'", db.url_through(nobody.number()));
        assert!(db.refusal("status", &away).await.contains(&format!(
            "cannot connect to {}://{}@",
            db.dialect().pick("postgres", "mysql", ""),
            db.name
        )));
        let wrong = format!("[database]\nurl = '{}'", db.url.replace("hunter2", "hunter2-wrong"));
        assert!(db.refusal("messages list", &wrong).await.contains("login"));
        let mut relay = db.spawn(&format!("relay --brokers {}", shared::kafka()), &away);
        relay.until_logged("is waiting and will try again: cannot connect").await;
        relay.terminate().await;
        assert!(!relay.log().contains("hunter2"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_demo_runs_on_postgres_and_kafka_and_stays_out_of_an_outbox_in_use() {
    let db = Db::empty(Server::Postgres).await;
    let (line, as_owner) = (
        format!("demo --once --orders 200 --format json --brokers {}", shared::kafka()),
        format!("[database]\nurl = '{}'", db.admin_url),
    );
    let output = db.command(&line, &as_owner).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let outcome: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!([&outcome["invoices"], &outcome["differences"]], [180, 0]);
    assert_eq!(db.count("evenkeel_demo_invoices").await, 180);

    db.run("INSERT INTO evenkeel_outbox (topic) VALUES ('real')").await;
    assert!(db.refusal(&line, &as_owner).await.contains("is in use"));
}
