//! The main job under faults, and proof that its checker can fail.

use std::time::Duration;

use evenkeel_servers::{Kafka, Postgres};
use evenkeel_tests::{
    Db, Server, Topic,
    chaos::{self, Fault, Plan, checker::Violations},
};
use tokio::task::block_in_place;

fn plan(messages: u64, faults: u64, kinds: &[Fault]) -> Plan {
    Plan { seed: 1, messages, keys: 1000, faults, kinds: kinds.into(), patience: Duration::from_secs(90) }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_main_job_takes_effect_once_and_in_order_through_sigkills() {
    let (db, topic) = (Db::new(Server::Postgres).await, Topic::new().await);
    let outcome = chaos::run(&plan(200_000, 8, &Fault::KILLS), &db, &topic, None).await;
    assert_eq!((outcome.committed, &outcome.violations), (200_000, &Violations::default()));
    assert!(outcome.rolled_back > 1000, "{outcome:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_fault_on_postgres() {
    let (mut postgres, mut kafka) = block_in_place(|| (Postgres::start().unwrap(), Kafka::start().unwrap()));
    let (db, topic) = (Db::on(&postgres.url()).await, Topic::missing(&kafka.brokers(), 4).create(&[]).await);
    let plan = plan(16_000, 8, &[Fault::OF_PROCESSES, Fault::OF_THE_REST].concat());
    let outcome = chaos::run(&plan, &db, &topic, Some([&mut postgres, &mut kafka])).await;
    assert_eq!((outcome.faults.len(), outcome.violations), (8, Violations::default()));
}

async fn kills_and_pauses(server: Server) {
    let (db, topic) = (Db::new(server).await, Topic::new().await);
    let mut kinds = Fault::OF_PROCESSES.to_vec();
    kinds.extend(db.role().map(|_| Fault::CutConnections));
    let outcome = chaos::run(&plan(10_000, kinds.len() as u64, &kinds), &db, &topic, None).await;
    assert_eq!(outcome.violations, Violations::default());
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_and_pauses_on_mysql() {
    kills_and_pauses(Server::MySql).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_and_pauses_on_mariadb() {
    kills_and_pauses(Server::MariaDb).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_and_pauses_on_sqlite() {
    kills_and_pauses(Server::Sqlite).await;
}

on_every_database!(each_loss_is_reported_and_mended_in_order);

async fn each_loss_is_reported_and_mended_in_order(db: Db) {
    let plan = Plan { keys: 100, ..plan(4000, 4, &Fault::LOSSES) };
    let outcome = chaos::run(&plan, &db, &Topic::new().await, None).await;
    assert_eq!((outcome.faults.len(), outcome.violations), (4, Violations::default()));
}

/// A run with one mechanism broken from inside the database, by a trigger that changes each row that `tables` get.
async fn sabotaged(tables: &[&str], change: &str, patience: u64) -> Violations {
    let (db, topic) = (Db::new(Server::Postgres).await, Topic::new().await);
    db.run(&format!(
        "CREATE FUNCTION sabotage() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {change}; RETURN NEW; END $$"
    ))
    .await;
    for table in tables {
        db.run(&format!(
            "CREATE TRIGGER sabotage BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION sabotage()"
        ))
        .await;
    }
    let plan = Plan {
        keys: 100,
        patience: Duration::from_secs(patience),
        ..plan(20_000, 2, &[Fault::CutConnections])
    };
    chaos::run(&plan, &db, &topic, None).await.violations
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_catches_broken_dedup() {
    // No inbox row is ever met again.
    let violations = sabotaged(&["evenkeel_inbox"], "NEW.id := NEW.id || random()", 90).await;
    assert!(violations.doubled > 0 && violations.lost == 0, "{violations:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_catches_a_cursor_that_misses_late_commits() {
    // With one ancient id for every transaction, the cursor is a plain sequence number.
    // Some writers dawdle until the relay has read past their rows, however busy the machine is.
    let change = "NEW.txid := '1';
                  FOR i IN 1..CASE WHEN NEW.seq % 7000 = 100 THEN 200 ELSE 0 END LOOP
                      EXIT WHEN EXISTS (SELECT FROM evenkeel_subscriptions WHERE done_seq >= NEW.seq);
                      PERFORM pg_sleep(0.1);
                  END LOOP";
    let violations = sabotaged(&["evenkeel_outbox"], change, 10).await;
    assert!(violations.lost > 0 && violations.doubled == 0, "{violations:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_catches_broken_order() {
    // A failed message is filed under another key, so its followers do not wait.
    let violations =
        sabotaged(&["evenkeel_held", "evenkeel_held_keys"], "NEW.key_hash := NEW.key_hash # 1", 90).await;
    assert!(violations.reordered > 0 && violations.doubled == 0, "{violations:?}");
}
