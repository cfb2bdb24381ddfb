//! An outage is waited out, shows in readiness, and uses up no attempts.

use std::time::Duration;

use evenkeel_servers::{Kafka, Proxy};
use evenkeel_tests::{Db, Process, Server, Topic, chaos::checker::Violations, until};
use tokio::task::block_in_place;

async fn until_ready(process: &Process, ready: bool) {
    until(&format!("readiness is {ready}"), async || {
        process.get("/readyz").await.0 == if ready { 200 } else { 503 }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_broker_away_for_longer_than_any_timeout_loses_and_fails_nothing() {
    let mut kafka = block_in_place(Kafka::start).unwrap();
    let (db, topic) =
        (Db::new(Server::Postgres).await, Topic::missing(&kafka.brokers(), 3).create(&[]).await);
    let config = topic.section()
        + "max_attempts = 1\n"
        + &db.consumer_section("billing", &topic.name)
        + "max_attempts = 1";
    let start = |command| db.spawn(&format!("{command} --listen 127.0.0.1:0"), &config);
    let (relay, consumer, mut spare) = (start("relay"), start("consume"), start("consume"));
    db.enqueue_numbers(&topic.name, 0..100, 10).await;
    db.expect_effects(0..100).await;
    until_ready(&relay, true).await;
    db.enqueue_numbers(&topic.name, 100..5000, 10).await;
    kafka.stop();
    db.enqueue_numbers(&topic.name, 5000..6000, 10).await;

    until_ready(&relay, false).await;
    until_ready(&consumer, false).await;
    let metrics = relay.get("/metrics").await.1;
    let value = |name: &str| {
        metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok()).unwrap()
    };
    assert_eq!((value("evenkeel_ready{service=\"relay\"}"), relay.get("/healthz").await.0), (0.0, 200));
    assert!(
        value("evenkeel_outbox_messages{status=\"pending\"}") >= 1000.0
            && value("evenkeel_outbox_oldest_pending_seconds") > 1.0
    );
    spare.terminate().await;
    // The relay's own limit on a stall is the longest timeout that there is.
    relay.until_logged("will try again: cannot reach Kafka").await;
    let mut late = start("serve");
    late.until_logged("cannot reach Kafka").await;
    late.terminate().await;

    block_in_place(|| kafka.resume()).unwrap();
    db.expect_effects(0..6000).await;
    until_ready(&relay, true).await;
    until_ready(&consumer, true).await;
    let (mut violations, published) =
        (Violations::default(), topic.records().iter().map(|record| record.numbered()).collect::<Vec<_>>());
    violations.judge(&(0..6000).map(|n| ((n % 10).to_string(), n)).collect(), &published);
    assert_eq!((violations, db.count("evenkeel_held").await), (Violations::default(), 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_that_waits_for_acknowledgements_still_stops_in_time() {
    let kafka = block_in_place(Kafka::start).unwrap();
    let (db, topic) = (Db::new(Server::Sqlite).await, Topic::missing(&kafka.brokers(), 1).create(&[]).await);
    let mut relay = db.spawn("relay --listen 127.0.0.1:0", &topic.section());
    db.enqueue_numbers(&topic.name, 0..1, 1).await;
    until("it has published", async || db.count("evenkeel_messages WHERE status = 'published'").await == 1)
        .await;
    drop(kafka);
    db.enqueue_numbers(&topic.name, 1..2, 1).await;
    until_ready(&relay, false).await;
    relay.terminate().await;
    assert_eq!(db.count("evenkeel_messages WHERE status = 'pending'").await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumers_database_down_for_longer_than_all_retries_parks_nothing() {
    for server in [Server::Postgres, Server::MySql, Server::MariaDb] {
        let (db, topic) = (Db::new(server).await, Topic::new().await);
        let proxy = Proxy::start(db.port()).unwrap();
        let sections = topic.section()
            + &db.consumer_section(&topic.name, &topic.name)
            + "max_attempts = 1\ntimeout = '3s'";
        let config = format!("[database]\nurl = '{}'\n{sections}", db.url_through(proxy.port()));
        let (_relay, consumer) =
            (db.spawn("relay", &sections), db.spawn("consume --listen 127.0.0.1:0", &config));
        db.enqueue_numbers(&topic.name, 0..6000, 60).await;
        until("it is at work", async || db.count("effects").await > 0).await;
        proxy.refuse(true);
        proxy.cut();
        until_ready(&consumer, false).await;
        proxy.refuse(false);

        // A database that goes silent makes every handler look as if it hung.
        let before = db.count("effects").await;
        db.enqueue_numbers(&topic.name, 6000..9000, 60).await;
        until("it is at work again", async || db.count("effects").await > before).await;
        proxy.freeze(true);
        tokio::time::sleep(Duration::from_secs(7)).await;
        proxy.freeze(false);
        db.expect_effects(0..9000).await;
        assert_eq!(db.count("evenkeel_held WHERE attempts > 0").await, 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_that_cannot_read_the_log_is_not_ready() {
    let (db, topic) = (Db::new(Server::Postgres).await, Topic::new().await);
    let relay = db.spawn("relay --listen 127.0.0.1:0", &topic.section());
    until_ready(&relay, true).await;
    let mut session = db.admin.for_handlers(Duration::from_secs(600)).session().await.unwrap();
    let mut lock = session.begin().await.unwrap();
    evenkeel_store::sql("LOCK TABLE evenkeel_outbox_3").script(&mut lock).await.unwrap();
    db.enqueue_numbers(&topic.name, 0..1, 1).await;
    until_ready(&relay, false).await;
    assert!(relay.get("/readyz").await.1.contains("stalled"));
    lock.rollback().await.unwrap();
    until_ready(&relay, true).await;
    until("it has published", async || topic.size() == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn consumers_stop_cleanly_at_any_moment_after_the_broker_has_gone() {
    let mut kafka = block_in_place(Kafka::start).unwrap();
    let (db, topic) =
        (Db::new(Server::Postgres).await, Topic::missing(&kafka.brokers(), 2).create(&[]).await);
    let start = |group| {
        db.spawn("consume", &(topic.section() + &db.consumer_section(&format!("g{group}"), &topic.name)))
    };
    let mut consumers: Vec<_> = (0..16).map(start).collect();
    let _relay = db.spawn("relay", &topic.section());
    db.enqueue_numbers(&topic.name, 0..10, 10).await;
    until("all have read", async || db.count("effects").await == 160).await;
    kafka.stop();
    let stop = async |(step, consumer): (u32, &mut Process)| {
        tokio::time::sleep(Duration::from_millis(700) * step).await;
        consumer.terminate().await;
    };
    futures_util::future::join_all((0..).zip(&mut consumers).map(stop)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_cut_off_from_the_database_lends_its_partitions_to_one_that_is_not() {
    let (db, topic) = (Db::new(Server::Postgres).await, Topic::new().await);
    let proxy = Proxy::start(db.port()).unwrap();
    let sections = topic.section() + &db.consumer_section(&topic.name, &topic.name);
    let config = format!("[database]\nurl = '{}'\n{sections}", db.url_through(proxy.port()));
    let _running =
        [db.spawn("relay", &sections), db.spawn("consume", &sections), db.spawn("consume", &config)];
    let holders = async || db.number("SELECT count(DISTINCT holder) FROM evenkeel_offsets").await;
    until("both have partitions", async || holders().await == 2).await;
    proxy.refuse(true);
    proxy.cut();
    db.enqueue_numbers(&topic.name, 0..100, 50).await;
    db.expect_effects(0..100).await;
    assert_eq!(holders().await, 1);
    // Outages that end while it is still joining or leaving must not leave it outside for good.
    for millis in [50, 100, 200, 400, 800, 1200] {
        for refuse in [false, true] {
            proxy.refuse(refuse);
            proxy.cut();
            tokio::time::sleep(Duration::from_millis(millis)).await;
        }
    }
    until("it has left", async || holders().await == 1).await;
    proxy.refuse(false);
    until("both have partitions again", async || holders().await == 2).await;
}
