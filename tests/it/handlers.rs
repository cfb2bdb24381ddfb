//! What handlers are given, and what they can do.

use std::sync::{Arc, Mutex, atomic::Ordering::SeqCst};

use evenkeel_consumer::{Consumer, DeadLetterFilter, Failure, Isolation, Json, Local, Received, RetryPolicy};
use evenkeel_outbox::{Message, Outbox, testing};
use evenkeel_store::{Connection, Dialect};
use evenkeel_tests::{Db, Server, until, until_some};
use serde_json::json;
use sqlx::Postgres;

use crate::rig::{Broker, QUICK_RETRIES, Rig, Step, record};

on_every_database!(
    a_drain_waits_for_retried_dead_letters,
    sql_that_does_not_take_its_arguments_never_runs,
    mended_retries_share_transactions_and_only_the_culprit_is_charged,
    a_business_key_stands_in_for_the_id,
    handlers_that_deadlock_are_charged_nothing
);

async fn a_drain_waits_for_retried_dead_letters(db: Db) {
    let rig = Rig::over(db, Broker::Local).await;
    let local = |statement: &str| {
        let topics = [rig.topic.name.clone()];
        let consumer = Consumer::sql(rig.db.app.clone(), "billing", &topics, statement, &[]).unwrap();
        Local::new().consumer(consumer.retry(RetryPolicy { max_attempts: 1, ..QUICK_RETRIES })).unwrap()
    };
    rig.enqueue_numbers(0..600, 600).await;
    rig.relay().drain(&mut local("INSERT INTO effects (n) VALUES (NULL)")).await.unwrap();
    assert_eq!(rig.dead_letters().retry(&DeadLetterFilter::default()).await.unwrap(), 600);
    rig.relay().drain(&mut local("INSERT INTO effects (n) VALUES (1)")).await.unwrap();
    assert_eq!([rig.db.count("effects").await, rig.db.count("evenkeel_held").await], [600, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_is_chosen_by_type_and_sees_the_same_message_from_either_publisher() {
    for broker in [Broker::Kafka, Broker::Local] {
        let mut rig = Rig::new(Server::Postgres, broker).await;
        let seen = Arc::new(Mutex::new(Vec::<Received>::new()));
        let (topic, noted) = (rig.topic.name.clone(), seen.clone());
        let consumer = (rig.typed::<Postgres>())
            .on_type(&topic, "order.paid", async move |message: Received, _| {
                noted.lock().unwrap().push(message);
                Ok(())
            })
            .on_type(&topic, "order.placed", async |step: Json<Step>, tx| {
                record(Connection::Postgres(tx), None, step.n).await
            });
        let paid = Message::bytes(&topic, [0, 255])
            .key("ключ")
            .event_type("order.paid")
            .header("traceparent", "00-ab");
        let others = [
            rig.message("k", 1, "").event_type("order.placed"),
            rig.message("k", 2, "").event_type("order.lost"),
        ];
        let ids = rig.db.enqueue([paid].into_iter().chain(others)).await;
        rig.start_with(rig.relay(), consumer.erase());

        let message = until_some("it has come", async || seen.lock().unwrap().pop()).await;
        assert_eq!((message.id(), message.topic(), message.key()), (&*ids[0], &*topic, Some("ключ")));
        assert_eq!((message.payload(), message.header("traceparent")), (Some(&[0, 255][..]), Some("00-ab")));
        let enqueued = rig.db.messages().get(&ids[0]).await.unwrap().unwrap();
        assert_eq!(message.time().as_millisecond(), enqueued.created_at.as_millisecond());
        rig.db.expect_effects([1]).await;
        until("the third is skipped", async || rig.tally.skipped() == 1).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_handler_gets_many_at_once_and_only_the_culprit_is_charged() {
    let mut rig = Rig::new(Server::Postgres, Broker::Kafka).await;
    rig.db.run("ALTER TABLE effects ADD CHECK (n <> 2500)").await;
    let largest = Arc::new(Mutex::new(0));
    let noted = largest.clone();
    let consumer = rig.typed::<Postgres>().batch_size(200).on_batch(
        &rig.topic.name,
        async move |steps: Vec<Json<Step>>, tx| {
            let keys: Vec<_> = steps.iter().map(|step| step.message().key()).collect();
            let numbers: Vec<_> = steps.iter().map(|step| step.n).collect();
            sqlx::query("INSERT INTO effects (k, n) SELECT * FROM unnest($1, $2)")
                .bind(keys)
                .bind(numbers)
                .execute(tx)
                .await?;
            let mut largest = noted.lock().unwrap();
            *largest = steps.len().max(*largest);
            Ok(())
        },
    );
    rig.enqueue_numbers(0..3000, 100).await;
    rig.start_with(rig.relay(), consumer.erase());
    assert_eq!(rig.until_parked(1).await[0].key.as_deref(), Some("0"));
    rig.db.expect_effects((0..3000).filter(|n| *n < 2500 || n % 100 != 0)).await;
    assert!((20..=200).contains(&*largest.lock().unwrap()));
    until("only its attempts were counted", async || rig.tally.failures() == 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_test_kit_drains_a_chain_of_handlers_with_everything_delivered_twice() {
    let rig = Rig::new(Server::Postgres, Broker::Local).await;
    let consumer = (rig.typed::<Postgres>())
        .on("orders", async |step: Json<Step>, tx| {
            Outbox::new()
                .enqueue(
                    tx,
                    Message::json("invoices", &json!({ "n": step.n }))?.key("k").header("by", "billing"),
                )
                .await?;
            if step.n == 2 { Err(Failure::give_up("no")) } else { Ok(()) }
        })
        .on("invoices", async |step: Json<Step>, tx| record(Connection::Postgres(tx), None, step.n).await);
    let tally = consumer.tally();
    rig.db.enqueue_numbers("orders", 1..3, 2).await;
    rig.relay().drain(&mut Local::new().consumer(consumer).unwrap().deliver_twice()).await.unwrap();

    assert_eq!(rig.db.effects().await, [(String::new(), 1)]);
    assert_eq!((tally.handled(), tally.duplicates()), (2, 3));
    let [invoice] = &testing::enqueued(&rig.db.app, "invoices").await.unwrap()[..] else {
        panic!("the failed one's is undone")
    };
    assert_eq!((invoice.json::<Step>().unwrap().n, invoice.headers["by"].as_str()), (1, "billing"));
}

#[tokio::test(flavor = "multi_thread")]
async fn serializable_handlers_lose_no_update_and_no_attempt() {
    let mut rig = Rig::new(Server::Postgres, Broker::Local).await;
    rig.db.create_table("stock", "count BIGINT").await;
    rig.db.run("INSERT INTO stock VALUES (0)").await;
    let consumer = rig.typed::<Postgres>().isolation(Isolation::Serializable).on(
        &rig.topic.name,
        async |_: Received, tx| {
            let count: i64 = sqlx::query_scalar("SELECT count FROM stock")
                .fetch_one(&mut *tx)
                .await
                .map_err(anyhow::Error::from)?;
            sqlx::query("UPDATE stock SET count = $1")
                .bind(count + 1)
                .execute(tx)
                .await
                .map_err(anyhow::Error::from)?;
            Ok(())
        },
    );
    rig.enqueue_numbers(0..400, 50).await;
    rig.start_with(rig.relay(), consumer.erase());
    until("all are handled", async || rig.tally.handled() == 400).await;
    assert_eq!((rig.db.number("SELECT count FROM stock").await, rig.tally.failures()), (400, 0));
}

async fn handlers_that_deadlock_are_charged_nothing(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    rig.db.create_table("stock", "id BIGINT PRIMARY KEY, sold BIGINT").await;
    rig.db.run("INSERT INTO stock VALUES (0, 0), (1, 0), (2, 0), (3, 0), (4, 0)").await;
    let mut random = fastrand::Rng::with_seed(3);
    let mut sale = || format!("UPDATE stock SET sold = sold + 1 WHERE id = {}", random.u8(..5));
    rig.db.enqueue((0..3000).map(|n| rig.message(&(n % 300).to_string(), n, &sale()))).await;
    rig.start_with(rig.relay(), rig.consumer().retry(RetryPolicy { max_attempts: 1, ..QUICK_RETRIES }));
    rig.db.expect_effects(0..3000).await;
    let sold = rig.db.dialect().pick("sum(sold)::bigint", "CAST(sum(sold) AS SIGNED)", "sum(sold)");
    assert_eq!((rig.db.number(&format!("SELECT {sold} FROM stock")).await, rig.tally.failures()), (3000, 0));
}

async fn a_business_key_stands_in_for_the_id(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    // Keys that differ only in case, in a trailing space, or past what an index could hold, are different.
    let long = "x".repeat(5000);
    let payments = ["a", "A", "a ", "a", &format!("{long}1"), &format!("{long}2"), &format!("{long}1"), "A"];
    let messages = (0..).zip(payments).map(|(n, payment)| rig.message("k", n, "").header("payment", payment));
    rig.db.enqueue(messages.chain([rig.message("k", 8, "give up").header("payment", "b")])).await;
    rig.db.enqueue([rig.message("k", 9, "").header("payment", "b")]).await;
    rig.start_with(
        rig.relay(),
        rig.consumer().dedup_by(|message| Ok(message.header("payment").ok_or("no payment")?.into())),
    );
    rig.until_parked(1).await;
    // A discarded message has not used its business key up.
    rig.dead_letters().discard(&Default::default()).await.unwrap();
    rig.db.expect_effects([0, 1, 2, 4, 5, 9]).await;
}

async fn sql_that_does_not_take_its_arguments_never_runs(db: Db) {
    let rig = Rig::over(db, Broker::Local).await;
    let (topics, dialect) = ([rig.topic.name.clone()], rig.db.dialect());
    let cases = [
        (dialect.pick("$1, 1", "?, 1", "?, 1"), 0, "takes 1 value, and is given 0"),
        (dialect.pick("$1, 1", "?, 1", "?, 1"), 2, "takes 1 value, and is given 2"),
        (dialect.pick("$1 || $2, 1", "concat(?, ?), 1", "$2, 1"), 1, "takes 2 values, and is given 1"),
    ];
    for (values, given, cause) in cases {
        let (statement, args) =
            (format!("INSERT INTO effects (k, n) VALUES ({values})"), vec!["key".into(); given]);
        let consumer = Consumer::sql(rig.db.app.clone(), "billing", &topics, &statement, &args).unwrap();
        rig.enqueue_numbers(0..1, 1).await;
        rig.relay().drain(&mut Local::new().consumer(consumer).unwrap()).await.unwrap();
        let error = rig.until_parked(1).await[0].error.clone().unwrap();
        assert!(error.contains(cause), "{error}");
        rig.dead_letters().discard(&DeadLetterFilter::default()).await.unwrap();
    }
    assert_eq!(rig.db.count("effects").await, 0);
}

async fn mended_retries_share_transactions_and_only_the_culprit_is_charged(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    rig.db.enqueue((0..600).map(|n| rig.message(&(n % 300).to_string(), n, "give up"))).await;
    rig.start_with(rig.relay(), rig.consumer().retry(RetryPolicy { max_attempts: 1, ..QUICK_RETRIES }));
    rig.until_parked(300).await;
    rig.db.run("CREATE UNIQUE INDEX once ON effects (n); INSERT INTO effects (n) VALUES (250)").await;
    rig.script.mended.store(true, SeqCst);
    rig.dead_letters().retry(&DeadLetterFilter::default()).await.unwrap();

    rig.db.expect_effects((0..600).filter(|n| *n != 550)).await;
    let culprit = &rig.until_parked(1).await[0];
    assert_eq!((culprit.key.as_deref(), rig.tally.failures()), (Some("250"), 301));
    assert!(!culprit.error.as_ref().unwrap().contains("at line"), "{culprit:?}");
    if rig.db.dialect() == Dialect::Postgres {
        assert!(rig.db.number("SELECT count(DISTINCT xmin::text) FROM effects WHERE n < 300").await < 250);
    }
}
