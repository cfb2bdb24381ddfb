//! Old rows go, and needed ones stay.

use std::time::Duration;

use evenkeel_consumer::{DeadLetterFilter, Local};
use evenkeel_outbox::{Filter, Outbox, Status};
use evenkeel_store::sql;
use evenkeel_tests::{Db, Server, until};

use crate::rig::{Broker, Rig};

const BRIEF: Duration = Duration::from_millis(600);

on_every_database!(
    the_log_keeps_what_a_subscription_needs_and_what_is_set_aside,
    a_message_older_than_the_inbox_is_parked_for_a_person,
);

async fn the_log_keeps_what_a_subscription_needs_and_what_is_set_aside(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    let (audit, mut auditor) =
        (rig.relay().subscription("audit"), Local::new().consumer(rig.consumer()).unwrap());
    audit.drain(&mut auditor).await.unwrap();
    let later =
        rig.db.enqueue([rig.message("k", -1, "").deliver_in(Duration::from_secs(3600))]).await.remove(0);
    let failed = rig.db.enqueue_numbers("nobody-reads-this", 0..1, 1).await.remove(0);
    rig.enqueue_numbers(0..100, 5).await;
    rig.start_with(rig.relay().retention(BRIEF), rig.consumer());
    rig.db.expect_effects(0..100).await;
    // Nothing is to happen, so there is nothing to wait for but time: many rounds of cleaning.
    tokio::time::sleep(BRIEF * 3).await;
    assert_eq!(rig.db.count("evenkeel_outbox").await, 102);

    audit.drain(&mut auditor).await.unwrap();
    // Once round the ring of partitions, and further.
    for round in 1..=5 {
        until("the log is empty", async || rig.db.count("evenkeel_outbox").await == 0).await;
        rig.enqueue_numbers(round * 100..round * 100 + 100, 5).await;
        audit.drain(&mut auditor).await.unwrap();
    }
    rig.db.expect_effects(0..600).await;
    rig.until_status(&later, Status::Scheduled).await;
    rig.until_status(&failed, Status::Failed).await;

    rig.db.messages().cancel(&later).await.unwrap();
    until("the cancelled one is gone", async || rig.db.messages().get(&later).await.unwrap().is_none()).await;
}

async fn a_message_older_than_the_inbox_is_parked_for_a_person(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    rig.enqueue_numbers(0..2, 1).await;
    rig.start_with(rig.relay(), rig.consumer().retention(BRIEF));
    rig.db.expect_effects(0..2).await;
    until("the inbox is empty", async || rig.db.count("evenkeel_inbox").await == 0).await;

    assert_eq!(rig.db.messages().replay(&Filter::default()).await.unwrap(), 2);
    rig.enqueue_numbers(2..3, 1).await;
    for letter in rig.until_parked(2).await {
        assert!(letter.error.unwrap().contains("older than what the inbox remembers"));
        rig.dead_letters().discard(&DeadLetterFilter::id(&letter.id)).await.unwrap();
    }
    rig.db.expect_effects(0..3).await;
    until("the discarded ones are gone", async || rig.db.count("evenkeel_held").await == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cleaning_spares_an_open_transaction_and_lets_writers_by() {
    for server in [Server::Postgres, Server::MySql] {
        let mut rig = Rig::new(server, Broker::Local).await;
        let mut session = rig.db.app.for_handlers(Duration::from_secs(600)).session().await.unwrap();
        let mut slow = session.begin().await.unwrap();
        Outbox::new().enqueue(&mut slow.connection(), rig.message("slow", 0, "")).await.unwrap();
        rig.start_with(rig.relay().retention(BRIEF), rig.consumer());
        // A writer that waited for the cleaner, which waited for the open transaction, would hang here.
        for n in 1..=30 {
            rig.enqueue_numbers(n..n + 1, 1).await;
            tokio::time::sleep(BRIEF / 6).await;
        }
        slow.commit().await.unwrap();
        rig.db.expect_effects(0..=30).await;
        until("the log is empty", async || rig.db.count("evenkeel_outbox").await == 0).await;
    }
}

/// The counters are those of the one connection that each call is given in turn.
#[tokio::test]
async fn mysql_finds_either_end_of_the_log_without_reading_it_all() {
    for server in [Server::MySql, Server::MariaDb] {
        let db = Db::new(server).await;
        db.enqueue_numbers("orders", 0..5000, 10).await;
        db.run("INSERT INTO evenkeel_subscriptions (name, publisher) VALUES ('main', 'local'); ANALYZE TABLE evenkeel_outbox").await;
        let rows_read = async || {
            let counters = sql("SHOW SESSION STATUS LIKE 'Handler_read%'");
            let counters = counters.unprepared_rows(&mut db.app.session().await.unwrap()).await.unwrap();
            counters.iter().map(|row| row.get::<String>(1).unwrap().parse::<i64>().unwrap()).sum::<i64>()
        };
        let before = rows_read().await;
        assert_eq!(db.messages().list(&Filter::default(), None, 10).await.unwrap().len(), 10);
        assert!(db.messages().list(&Filter::status(Status::Published), None, 10).await.unwrap().is_empty());
        let oldest = sql("SELECT seq, passed FROM evenkeel_logged ORDER BY seq LIMIT 10");
        assert_eq!(oldest.rows(&mut db.app.session().await.unwrap()).await.unwrap().len(), 10);
        let read = rows_read().await - before;
        assert!((20..1000).contains(&read), "{read} rows were read");
    }
}
