//! Order and deduplication across a move.

use std::time::Duration;

use evenkeel_consumer::{Consumer, DeadLetterFilter, DeadLetters, Local, RetryPolicy};
use evenkeel_outbox::{Filter, Kafka, Message, Outbox, Relay, Status};
use evenkeel_shard::Router;
use evenkeel_store::Backend;
use evenkeel_tests::{Server, Topic, until};
use serde_json::json;
use tokio::task::JoinSet;

use super::{Fleet, NAMES, bucket, deposit};

on_every_driver!(
    new_messages_wait_for_those_that_the_old_shard_has_pending_failed_or_scheduled,
    a_consumer_takes_its_inbox_and_its_dead_letters_along,
);

const ONCE: RetryPolicy =
    RetryPolicy { max_attempts: 1, first_delay: Duration::ZERO, max_delay: Duration::ZERO };

async fn enqueue<DB: Backend>(router: &Router<DB>, account: i64, message: Message) {
    let mut tx = router.begin(account).await.unwrap();
    Outbox::new().enqueue(&mut tx, message.key(account)).await.unwrap();
    tx.commit().await.unwrap();
}

/// Delivers what a shard has to a consumer of these topics, which notes it in the first shard's `effects`.
async fn drain(fleet: &Fleet, shard: usize, topics: &[&str]) {
    let insert = format!(
        "INSERT INTO effects (k, n) VALUES ({})",
        fleet.dialect().pick("$1, $2::bigint", "?, ?", "?, ?")
    );
    let (topics, args) =
        (Vec::from_iter(topics.iter().map(|it| it.to_string())), ["key", "payload.n"].map(String::from));
    let consumer = Consumer::sql(fleet.dbs[0].app.clone(), "books", &topics, &insert, &args).unwrap();
    let mut local = Local::new().across_shards().consumer(consumer.retry(ONCE)).unwrap();
    Relay::new(&fleet.dbs[shard].app).retry(ONCE).drain(&mut local).await.unwrap();
}

async fn new_messages_wait_for_those_that_the_old_shard_has_pending_failed_or_scheduled<DB: Backend>(
    server: Server,
) {
    let fleet = Fleet::new(server, 2).await;
    let (router, mover, [old, new]) = (fleet.router::<DB>(), fleet.mover(), [&fleet.dbs[0], &fleet.dbs[1]]);
    let (account, resident) = (fleet.accounts_on(0).next().unwrap(), fleet.accounts_on(1).next().unwrap());
    let send = async |topic, n: i64| {
        enqueue(&router, account, Message::json(topic, &json!({ "n": n })).unwrap()).await
    };
    let effects = async || Vec::from_iter(old.effects().await.into_iter().map(|(_, n)| n));
    let all = ["open", "closed", "stuck"];
    for (topic, n) in [("open", 1), ("closed", 11), ("closed", 12)] {
        send(topic, n).await;
    }
    enqueue(&router, account, Message::bytes("stuck", "no JSON").id("poison")).await;
    enqueue(&router, account, Message::bytes("open", "{}").id("later").deliver_in(Duration::from_secs(3600)))
        .await;

    // No relay is running, and no writer waits for one.
    assert_eq!(mover.move_to(&[bucket(account)], "b").await.unwrap().awaiting_relay, 1);
    for (topic, n) in [("open", 2), ("closed", 13), ("stuck", 21)] {
        send(topic, n).await;
    }
    enqueue(&router, resident, Message::json("open", &json!({ "n": 0 })).unwrap()).await;
    drain(&fleet, 1, &all).await;
    assert_eq!(effects().await, [0]);

    drain(&fleet, 0, &["open", "stuck"]).await;
    assert_eq!(mover.move_to(&[], "b").await.unwrap().awaiting_relay, 0);
    drain(&fleet, 1, &all).await;
    assert_eq!(effects().await, [0, 1, 2], "a message overtook a failed one of its key");
    let waiting = async |db: &evenkeel_tests::Db| {
        let backlog = db.messages().backlog().await.unwrap();
        [backlog.failed, backlog.held, backlog.scheduled]
    };
    assert_eq!((waiting(old).await, waiting(new).await), ([0; 3], [1, 2, 1]));
    assert!(old.messages().get("later").await.unwrap().is_none(), "it must not pass for published");

    // And back again, while they are still held.
    mover.move_to(&[bucket(account)], "a").await.unwrap();
    send("closed", 14).await;
    drain(&fleet, 0, &all).await;
    let failed = old.messages().list(&Filter::status(Status::Failed), None, 10).await.unwrap();
    assert!(failed[0].error.as_ref().unwrap().contains("no local consumer reads"));
    assert_eq!(old.messages().retry(&Filter::id(&failed[0].id)).await.unwrap(), 1);
    drain(&fleet, 0, &all).await;
    assert_eq!(effects().await, [0, 1, 2, 11, 12, 13, 14]);
    assert!(old.messages().cancel("later").await.unwrap());

    DeadLetters::new(&old.app).discard(&DeadLetterFilter::id("poison")).await.unwrap();
    let released = async || {
        drain(&fleet, 0, &all).await;
        drain(&fleet, 1, &all).await;
        effects().await.last() == Some(&21)
    };
    until("the message behind the discarded one is handled", released).await;
}

async fn a_consumer_takes_its_inbox_and_its_dead_letters_along<DB: Backend>(server: Server) {
    let (fleet, topic) = tokio::join!(Fleet::new(server, 2), Topic::new());
    let (router, kafka, mut services) = (fleet.router::<DB>(), Kafka::new(&topic.brokers), JoinSet::new());
    let (statement, args) = fleet.seeing();
    for (name, db) in NAMES.into_iter().zip(&fleet.dbs) {
        let consumer =
            Consumer::sql(db.app.clone(), &topic.name, std::slice::from_ref(&topic.name), statement, &args);
        services
            .spawn(consumer.unwrap().retry(ONCE).on_shard(name).run(kafka.clone(), std::future::pending()));
        services.spawn(Relay::new(&db.app).run(kafka.clone().publisher(), std::future::pending()));
    }
    let account = fleet.accounts_on(0).next().unwrap();
    deposit(&router, account, &topic.name).await.unwrap();
    enqueue(&router, account, Message::bytes(&topic.name, "no JSON").id("poison")).await;
    deposit(&router, account, &topic.name).await.unwrap();
    let held = "evenkeel_held WHERE side = 'consumer'";
    until("one is parked and one waits", async || fleet.counts(held).await == [2, 0]).await;

    fleet.mover().move_to(&[bucket(account)], "b").await.unwrap();
    // As after a move back that was given up.
    until("it has gone", async || fleet.dbs[0].count("evenkeel_buckets WHERE state = 'gone'").await == 1)
        .await;
    fleet.dbs[0].run("DELETE FROM evenkeel_buckets WHERE state = 'gone'").await;
    assert_eq!(fleet.dbs[0].messages().replay(&Filter::key(&topic.name, account)).await.unwrap(), 3);
    until("the repeats are on Kafka", async || topic.size() == 6).await;
    deposit(&router, account, &topic.name).await.unwrap();
    until("the new one waits too", async || fleet.counts(held).await == [0, 3]).await;
    assert_eq!((fleet.counts("seen").await, fleet.counts("evenkeel_inbox").await), (vec![0, 1], vec![0, 4]));

    assert_eq!(
        DeadLetters::new(&fleet.dbs[1].app).discard(&DeadLetterFilter::id("poison")).await.unwrap(),
        1
    );
    until("they are handled", async || fleet.counts("seen").await == [0, 3]).await;
    assert_eq!(fleet.dbs[1].count("seen WHERE place = n").await, 3);
    until("the old shard has passed them", async || topic.lag(&format!("{}@a", topic.name)) == 0).await;
    services.shutdown().await;
}

/// The new shard's consumer has skipped messages that the old one has not come to.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_new_shard_goes_back_for_what_the_old_one_had_not_handled() {
    let (fleet, topic) = tokio::join!(Fleet::new(Server::Postgres, 2), Topic::new());
    let (router, kafka, mut services) =
        (fleet.router::<sqlx::Postgres>(), Kafka::new(&topic.brokers), JoinSet::new());
    let ((statement, args), new) = (fleet.seeing(), &fleet.dbs[1]);
    let consumer = || {
        Consumer::sql(new.app.clone(), &topic.name, std::slice::from_ref(&topic.name), statement, &args)
            .unwrap()
    };
    services.spawn(consumer().on_shard("b").run(kafka.clone(), std::future::pending()));
    let account = fleet.accounts_on(0).next().unwrap();
    for _ in 0..3 {
        deposit(&router, account, &topic.name).await.unwrap();
    }
    Relay::new(&fleet.dbs[0].app).drain(&mut kafka.clone().publisher()).await.unwrap();
    until("it has skipped them", async || new.count("evenkeel_offsets WHERE next_offset = 3").await == 1)
        .await;

    fleet.mover().move_to(&[bucket(account)], "b").await.unwrap();
    until("they are handled", async || new.count("seen WHERE place = n").await == 3).await;
    services.shutdown().await;
    let unsharded = Relay::new(&new.app).drain(&mut Local::new().consumer(consumer()).unwrap()).await;
    assert!(unsharded.unwrap_err().to_string().contains("has run across shards"));
}
