//! Processes that are paused, killed, restarted, and run side by side.

use std::{collections::HashSet, time::Duration};

use evenkeel_outbox::Message;
use evenkeel_servers::{PgBouncer, Postgres};
use evenkeel_store::Lease;
use evenkeel_tests::{Db, Process, Server, Topic, until, until_some};
use serde_json::json;
use tokio::process::Command;

async fn leader(relays: &[Process]) -> usize {
    until_some("one leads", async || relays.iter().position(|relay| relay.log().contains("the relay leads")))
        .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_paused_past_its_lease_never_moves_the_cursor_back() {
    let (db, topic) = (Db::new(Server::Postgres).await, Topic::new().await);
    // The database itself counts any step back.
    db.run(
        "CREATE TABLE steps_back ();
            CREATE FUNCTION note() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS
                'BEGIN INSERT INTO steps_back DEFAULT VALUES; RETURN NULL; END';
            CREATE TRIGGER note AFTER UPDATE ON evenkeel_subscriptions FOR EACH ROW
                WHEN (NEW.done_seq < OLD.done_seq
                      OR NEW.done_snapshot::text = OLD.done_snapshot::text AND NEW.last_seq < OLD.last_seq)
                EXECUTE FUNCTION note()",
    )
    .await;
    let config = topic.section() + &db.consumer_section(&topic.name, &topic.name);
    let (relays, _consumer) = ([(); 2].map(|()| db.spawn("relay", &config)), db.spawn("consume", &config));
    let first = leader(&relays).await;
    db.enqueue_numbers(&topic.name, 0..20_000, 50).await;
    until("it is in the middle of them", async || topic.size() > 0).await;
    relays[first].signal("STOP");
    db.enqueue_numbers(&topic.name, 20_000..21_000, 50).await;
    db.expect_effects(0..21_000).await;
    relays[first].signal("CONT");
    relays[first].until_logged("will try again").await;
    db.enqueue_numbers(&topic.name, 21_000..21_100, 50).await;
    db.expect_effects(0..21_100).await;
    assert_eq!((db.count("steps_back").await, db.count("evenkeel_subscriptions").await), (0, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_paused_past_its_session_cannot_overtake_a_held_key() {
    let (db, topic) = (
        Db::new(Server::Postgres).await,
        Topic::missing(&evenkeel_servers::shared::kafka(), 1).create(&[]).await,
    );
    let config = topic.section() + &db.consumer_section(&topic.name, &topic.name);
    let (_relay, former) = (db.spawn("relay", &config), db.spawn("consume", &config));
    db.enqueue_numbers(&topic.name, 0..1, 1).await;
    db.expect_effects([0]).await;
    // What a successor does, with no word to Kafka: the former owner still believes in its assignment.
    former.signal("STOP");
    db.run("UPDATE evenkeel_offsets SET epoch = epoch + 1, holder = 'successor'").await;
    db.run(
        "CREATE FUNCTION epoch() RETURNS bigint LANGUAGE sql AS 'SELECT epoch FROM evenkeel_offsets';
            ALTER TABLE effects ADD epoch bigint DEFAULT epoch()",
    )
    .await;
    db.enqueue_numbers(&topic.name, 1..50, 1).await;
    former.signal("CONT");
    db.expect_effects(0..50).await;
    assert_eq!(
        db.count("effects WHERE n > 0 AND epoch = 2").await,
        0,
        "it committed under its successor's epoch"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn three_instances_behind_pgbouncer_have_one_leader() {
    let postgres = Postgres::start_with(&[("fsync", "off")]).unwrap();
    let (bouncer, db, topic) =
        (PgBouncer::start(&postgres.url()).unwrap(), Db::on(&postgres.url()).await, Topic::new().await);
    let pooled = format!("[database]\nurl = '{}'\n", db.url_through(bouncer.port()));
    let config =
        pooled + &topic.section().replace("'2s'", "'6s'") + &db.consumer_section(&topic.name, &topic.name);
    let mut instances = [(); 3].map(|()| db.spawn("serve --listen 127.0.0.1:0", &config));
    let first = leader(&instances).await;
    for start in (0..3000).step_by(100) {
        db.enqueue_numbers(&topic.name, start..start + 100, 30).await;
    }
    db.expect_effects(0..3000).await;
    assert_eq!(instances.iter().filter(|instance| instance.log().contains("the relay leads")).count(), 1);
    assert_eq!(topic.size(), 3000, "a second leader would have published repeats");
    instances[first].kill().await;
    db.enqueue_numbers(&topic.name, 3000..3100, 30).await;
    db.expect_effects(0..3100).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_drains_in_bounded_memory_and_resumes_midway_after_a_kill() {
    const BACKLOG: i64 = 300_000;
    let (db, topic) = (Db::new(Server::Postgres).await, Topic::new().await);
    // 300 MB, so a relay that kept what it read would show.
    db.run(&format!(
        "INSERT INTO evenkeel_outbox (id, topic, message_key, payload)
         SELECT n, '{}', n % 1000, convert_to(repeat('x', 1000), 'UTF8') FROM generate_series(1, {BACKLOG}) n",
        topic.name
    ))
    .await;
    let mut relay = db.spawn("relay", &topic.section());
    let position =
        async || db.number("SELECT max(greatest(last_seq, done_seq)) FROM evenkeel_subscriptions").await;
    until("it is under way", async || position().await > BACKLOG / 6).await;
    relay.kill().await;
    let saved = position().await;
    relay.start_again();
    until("it has drained", async || position().await == BACKLOG).await;
    assert!(relay.peak_megabytes() < 120, "{} MB", relay.peak_megabytes());
    let (mut ids, mut repeats_of_saved) = (HashSet::new(), 0);
    topic.read(|record| {
        let id: i64 = record.headers["ce_id"].parse().unwrap();
        repeats_of_saved += i64::from(!ids.insert(id) && id <= saved);
    });
    assert_eq!((ids.len() as i64, repeats_of_saved), (BACKLOG, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_kills_the_process_is_parked_in_the_end_and_other_keys_flow() {
    for with_kafka in [true, false] {
        let (db, topic) = (Db::new(Server::Postgres).await, Topic::new().await);
        let message =
            |n| Message::json(&topic.name, &json!({ "n": n, "fatal": n == 100 })).unwrap().key(n % 20);
        db.enqueue((0..200).map(message)).await;
        let _relay = with_kafka.then(|| db.spawn("relay", &topic.section()));
        let mut command = Command::new(env!("CARGO_BIN_EXE_fragile-consumer"));
        command.args([&db.url, &topic.name]).args(with_kafka.then_some(&topic.brokers));
        let mut service = Process::start(command, &db);
        until("it is parked", async || {
            if service.has_ended() {
                service.start_again();
            }
            db.count("evenkeel_held WHERE state = 'parked'").await > 0
        })
        .await;
        db.expect_effects((0..200).filter(|n| *n < 100 || n % 20 != 0)).await;
        let parked = db.json("dead-letters list").await;
        assert_eq!((parked.len(), &parked[0]["key"], &parked[0]["attempts"]), (1, &json!("0"), &json!(2)));
        assert!(parked[0]["error"].as_str().unwrap().contains("the process ended") && !service.has_ended());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rolling_restarts_with_slow_and_failing_handlers_end_with_no_lag() {
    let (db, topic) = (Db::new(Server::Postgres).await, Topic::new().await);
    let unreliable = "SELECT $1, CASE WHEN random() > 0.03 THEN $2::bigint END FROM pg_sleep(random() / 20)";
    let config = topic.section()
        + &db.consumer_section(&topic.name, &topic.name).replace("VALUES ($1, $2::bigint)", unreliable);
    let mut instances = [(); 2].map(|()| db.spawn("serve --listen 127.0.0.1:0", &config));
    for round in 0..6 {
        db.enqueue_numbers(&topic.name, round * 300..round * 300 + 300, 40).await;
        until("they are at work", async || db.count("effects").await > round * 300).await;
        // The second stop comes while the group rebalances after the first one's start.
        let instance = &mut instances[round as usize % 2];
        instance.until_logged("listening").await;
        instance.terminate().await;
        instance.start_again();
    }
    db.expect_effects(0..1800).await;
    until("the group has no lag", async || topic.lag(&topic.name) == 0).await;
    assert_eq!(db.count("evenkeel_held").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_in_a_rebalance_that_cannot_finish_ends_the_process_in_time() {
    let (db, topic) = (Db::new(Server::Sqlite).await, Topic::new().await);
    let config =
        topic.section().replace("= 3000", "= 60000") + &db.consumer_section(&topic.name, &topic.name);
    let mut members = [(); 2].map(|()| db.spawn("consume", &config));
    until("both read", async || db.number("SELECT count(DISTINCT holder) FROM evenkeel_offsets").await == 2)
        .await;
    // The group now waits a minute for the paused one to rejoin.
    members[0].signal("STOP");
    let mut newcomer = db.spawn("consume", &config);
    until("the other has let go", async || {
        db.number("SELECT count(DISTINCT holder) FROM evenkeel_offsets").await == 1
    })
    .await;
    tokio::join!(members[1].terminate(), newcomer.terminate());
}

on_every_database!(a_renewal_that_arrives_after_the_release_does_not_take_the_lease_back);

async fn a_renewal_that_arrives_after_the_release_does_not_take_the_lease_back(db: Db) {
    let acquire =
        async |holder| Lease::acquire(&db.app, "run", holder, Duration::from_secs(3)).await.unwrap();
    let lease = acquire("first").await.unwrap();
    lease.release().await.unwrap();
    tokio::time::timeout(Duration::from_secs(10), lease.keep()).await.expect("it goes on renewing");
    assert!(acquire("second").await.is_some());
}
