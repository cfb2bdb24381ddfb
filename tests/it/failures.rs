//! A message that a handler cannot take holds up its own key and nothing else.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use evenkeel_consumer::{Consumer, DeadLetterFilter, Local, RetryPolicy, State};
use evenkeel_outbox::{Filter, Message, Relay, Status};
use evenkeel_store::sql;
use evenkeel_tests::{Db, Server, until};

use crate::rig::{Broker, QUICK_RETRIES, Rig};

on_every_rig!(every_kind_of_failure_is_parked_with_its_cause_and_released_in_order);
on_every_database!(
    a_discarded_message_stays_discarded_when_it_comes_again,
    the_wait_between_attempts_outlives_a_restart,
    seeded_failures_and_decisions_never_reorder_or_lose,
    a_transaction_that_a_handler_breaks_commits_nothing,
    a_statement_that_never_ends_is_stopped_and_charged,
    pages_and_decisions_miss_nothing_however_dense_the_failures_are,
);

async fn every_kind_of_failure_is_parked_with_its_cause_and_released_in_order(mut rig: Rig) {
    let kinds = [
        ("fail", "out of paper", 3),
        ("give up", "no such account", 1),
        ("panic", "panicked: the handler's own bug", 3),
        ("hang", "timed out", 3),
        ("SELECT * FROM no_such_table", "no_such_table", 3),
    ];
    let mut messages = Vec::new();
    for (base, (act, ..)) in (1..).map(|kind| kind * 1000).zip(kinds) {
        messages
            .extend([(0, ""), (1, act), (2, ""), (3, "")].map(|(n, this)| rig.message(act, base + n, this)));
        messages.extend((0..40).map(|n| rig.message(&format!("free {}", n % 9), base / 25 - 40 + n, "")));
    }
    messages.extend([Message::bytes(&rig.topic.name, "not json").key("junk"), rig.message("junk", 9000, "")]);
    rig.db.enqueue(messages).await;
    rig.start_with(rig.relay(), rig.consumer().timeout(Duration::from_millis(700)));

    let parked = rig.until_parked(6).await;
    for (letter, (_, cause, attempts)) in
        parked.iter().zip(kinds.into_iter().chain([("", "cannot decode", 1)]))
    {
        assert!(letter.error.as_ref().unwrap().contains(cause), "{letter:?}");
        assert_eq!((letter.attempts, letter.history.len()), (attempts, attempts as usize), "{letter:?}");
    }
    let before = || (0..200).chain((1..=5).map(|kind| kind * 1000));
    rig.db.expect_effects(before()).await;
    assert_eq!(rig.dead_letters().message(&parked[5]).await.unwrap().payload(), Some(&b"not json"[..]));

    rig.script.mended.store(true, SeqCst);
    assert_eq!(rig.dead_letters().discard(&DeadLetterFilter::id(&parked[5].id)).await.unwrap(), 1);
    assert_eq!(rig.dead_letters().retry(&DeadLetterFilter::default()).await.unwrap(), 5);
    rig.db
        .expect_effects(
            before().chain((1..=5).flat_map(|kind| kind * 1000 + 1..kind * 1000 + 4)).chain([9000]),
        )
        .await;
    until("no key is held", async || rig.db.count("evenkeel_held_keys").await == 0).await;
}

async fn a_discarded_message_stays_discarded_when_it_comes_again(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    let ids = rig.db.enqueue([rig.message("k", 1, "give up"), rig.message("k", 2, "")]).await;
    rig.start();
    rig.until_parked(1).await;
    let replay = async |repeats| {
        until("both are published", async || rig.db.messages().backlog().await.unwrap().pending == 0).await;
        assert_eq!(rig.db.messages().replay(&Filter::default()).await.unwrap(), 2);
        until("the repeats have come", async || rig.tally.duplicates() == repeats).await;
    };
    replay(2).await;
    assert_eq!(rig.db.count("evenkeel_held").await, 2);
    rig.dead_letters().discard(&DeadLetterFilter::id(&ids[0])).await.unwrap();
    rig.script.mended.store(true, SeqCst);
    replay(4).await;
    rig.db.expect_effects([2]).await;
}

async fn the_wait_between_attempts_outlives_a_restart(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    rig.db.enqueue([rig.message("k", 1, "later")]).await;
    rig.start();
    until("it has failed", async || rig.tally.failures() == 1).await;
    rig.stop().await;
    rig.start();
    assert_eq!(rig.until_parked(1).await[0].attempts, 3);
    let calls = rig.script.calls_of(1);
    assert_eq!(calls.len(), 3);
    assert!(calls.windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_millis(1490)), "{calls:?}");
}

async fn seeded_failures_and_decisions_never_reorder_or_lose(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    let mut random = fastrand::Rng::with_seed(7);
    let mut act =
        || ["give up", "fail twice", "fail twice", "dawdle"].get(random.usize(..70)).copied().unwrap_or("");
    let acts: Vec<_> = (0..1200).map(|_| act()).collect();
    rig.start_with(rig.relay(), rig.consumer().retry(RetryPolicy { max_attempts: 9, ..QUICK_RETRIES }));
    let mut discarded = 0;
    for numbers in (0..1200).collect::<Vec<i64>>().chunks(40) {
        let messages: Vec<_> = numbers
            .iter()
            .map(|n| rig.message(&random.u8(..25).to_string(), *n, acts[*n as usize]))
            .collect();
        rig.db.enqueue(messages).await;
        discarded += rig.dead_letters().discard(&DeadLetterFilter::default()).await.unwrap();
    }
    let hopeless = acts.iter().filter(|act| **act == "give up").count() as u64;
    until("all that give up are discarded", async || {
        discarded += rig.dead_letters().discard(&DeadLetterFilter::default()).await.unwrap();
        discarded == hopeless
    })
    .await;
    rig.db.expect_effects((0..1200).filter(|n| acts[*n as usize] != "give up")).await;
}

async fn a_statement_that_never_ends_is_stopped_and_charged(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    let endless =
        "WITH RECURSIVE up (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up) SELECT count(*) FROM up";
    let act =
        rig.db.dialect().pick("SELECT pg_sleep(600)", "DO BENCHMARK(100000000000, md5(rand()))", endless);
    rig.db.enqueue([rig.message("k", 0, act), rig.message("other", 1, "")]).await;
    rig.start_with(rig.relay(), rig.consumer().timeout(Duration::from_millis(500)));
    assert!(rig.until_parked(1).await[0].error.as_ref().unwrap().contains("timed out"));
    rig.enqueue_numbers(2..3, 1).await;
    rig.db.expect_effects(1..3).await;
}

/// PostgreSQL would report the commit of an aborted transaction as a success, SQLite would go on in a new one,
/// and on MySQL a procedure's own `COMMIT` would commit the inbox rows of the whole batch.
async fn a_transaction_that_a_handler_breaks_commits_nothing(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    let act = rig.db.dialect().pick("ignore SELECT 1 / 0", "COMMIT", "ignore ROLLBACK; BEGIN");
    rig.db.enqueue((0..60).map(|n| rig.message(&n.to_string(), n, if n == 40 { act } else { "" }))).await;
    rig.start();
    let error = rig.until_parked(1).await.remove(0).error.unwrap();
    assert!(error.contains("ignored a database error") || error.contains("XAER_RMFAIL"), "{error}");
    rig.db.expect_effects((0..60).filter(|n| *n != 40)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hanging_handler_does_not_keep_other_keys_waiting_for_its_timeout() {
    let mut rig = Rig::new(Server::Postgres, Broker::Kafka).await;
    let act = |n| if n == 700 { "SELECT pg_sleep(600)" } else { "" };
    rig.db.enqueue((0..1500).map(|n| rig.message(&n.to_string(), n, act(n)))).await;
    rig.start_with(rig.relay(), rig.consumer().timeout(Duration::from_secs(600)));
    rig.db.expect_effects((0..1500).filter(|n| *n != 700)).await;
    assert_eq!(rig.tally.failures(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_broker_a_hanging_handler_holds_up_no_later_page() {
    for (server, act) in
        [(Server::Postgres, "linger"), (Server::Postgres, "fail, then linger"), (Server::MySql, "linger")]
    {
        let mut rig = Rig::new(server, Broker::Local).await;
        rig.db.enqueue([rig.message("slow", 100, act)]).await;
        let once = RetryPolicy { max_attempts: 1, ..QUICK_RETRIES };
        rig.start_with(rig.relay().retry(once), rig.consumer().timeout(Duration::from_secs(600)));
        let calls = if act == "linger" { 1 } else { 2 };
        until("it hangs", async || rig.script.calls_of(100).len() == calls).await;
        for n in 0..3 {
            let ids = rig.db.enqueue([rig.message("slow", 101 + n, ""), rig.message("other", n, "")]).await;
            rig.db.expect_effects(0..=n).await;
            rig.until_status(&ids[0], Status::Held).await;
        }

        rig.script.mended.store(true, SeqCst);
        rig.db.expect_effects((0..3).chain(100..104)).await;
        assert_eq!(rig.script.calls_of(100).len(), calls, "the slow call was left to finish");
        until("no key is held", async || rig.db.count("evenkeel_held_keys").await == 0).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drain_waits_for_a_slow_handler_and_those_behind_it() {
    let rig = Rig::new(Server::Postgres, Broker::Local).await;
    rig.db.enqueue([rig.message("k", 0, "SELECT pg_sleep(2)"), rig.message("k", 1, "")]).await;
    rig.relay().drain(&mut Local::new().consumer(rig.consumer()).unwrap()).await.unwrap();
    assert_eq!(rig.db.count("effects").await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_no_packet_can_carry_is_set_aside_whole() {
    for server in [Server::MySql, Server::MariaDb] {
        let mut rig = Rig::new(server, Broker::Local).await;
        let (topic, large) =
            (&rig.topic.name, "CONCAT(x'ff', REPEAT('x', @@max_allowed_packet - 20), x'00')");
        // The relay holds the first. The second waits for its time, is appended again, and is held by the consumer.
        rig.db
            .run(&format!(
            "INSERT INTO evenkeel_outbox (id, topic, payload) VALUES ('refused', 'no such topic', {large});
             INSERT INTO evenkeel_outbox (id, topic, payload, deliver_at)
             VALUES ('undecodable', '{topic}', {large}, NOW(6) + INTERVAL 1 SECOND)"
        ))
            .await;
        rig.enqueue_numbers(0..3, 1).await;
        rig.start_with(rig.relay().max_size(usize::MAX), rig.consumer());
        rig.db.expect_effects(0..3).await;
        rig.until_parked(1).await;
        assert_eq!(
            rig.db.count(&format!("evenkeel_held WHERE state = 'parked' AND payload = {large}")).await,
            2
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_always_breaks_its_connection_is_no_outage() {
    let mut rig = Rig::new(Server::Postgres, Broker::Local).await;
    let act = |n| if n == 20 { "SELECT pg_terminate_backend(pg_backend_pid())" } else { "" };
    rig.db.enqueue((0..40).map(|n| rig.message(&n.to_string(), n, act(n)))).await;
    rig.start();
    assert!(rig.until_parked(1).await[0].error.as_ref().unwrap().contains("the connection broke"));
    rig.db.expect_effects((0..40).filter(|n| *n != 20)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_fails_is_bisected_to_its_culprit() {
    let mut rig = Rig::new(Server::Postgres, Broker::Local).await;
    rig.db.run("ALTER TABLE effects ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED; INSERT INTO effects (n) VALUES (333)").await;
    rig.enqueue_numbers(0..500, 500).await;
    rig.start();
    assert_eq!(rig.until_parked(1).await[0].key.as_deref(), Some("333"));
    rig.db.expect_effects(0..500).await;
    until("only its attempts were counted", async || rig.tally.failures() == 3).await;
    assert_eq!(rig.dead_letters().counts().await.unwrap(), [(rig.topic.name.clone(), State::Parked, 1)]);
}

async fn pages_and_decisions_miss_nothing_however_dense_the_failures_are(db: Db) {
    let mut random = fastrand::Rng::with_seed(11);
    let failing: Vec<_> = (0..2400).map(|n| random.u8(..100) < [100, 3, 60, 97][n / 100 % 4]).collect();
    let topic = |n: usize| if !failing[n] { "orders" } else { ["lost", "gone"][n / 800 % 2] };
    let ids = db.enqueue((0..failing.len()).map(|n| Message::bytes(topic(n), "").key(n))).await;
    for name in ["default", "audit"] {
        let consumer = Consumer::sql(db.app.clone(), name, &["orders".into()], "SELECT 1", &[]).unwrap();
        let consumer = consumer.beside("default");
        let relay =
            Relay::new(&db.app).subscription(name).retry(RetryPolicy { max_attempts: 1, ..QUICK_RETRIES });
        relay.drain(&mut Local::new().consumer(consumer).unwrap()).await.unwrap();
    }

    let listed = async |filter: Filter| {
        let (mut all, mut before) = (Vec::new(), None);
        loop {
            let page = db.messages().list(&filter, before, 23).await.unwrap();
            all.extend(page.iter().map(|message| message.id.to_string()));
            let Some(last) = page.get(22) else { return all };
            before = Some(last.seq);
        }
    };
    let expected = |wanted: &dyn Fn(usize) -> bool| {
        Vec::from_iter((0..ids.len()).rev().filter(|n| wanted(*n)).map(|n| ids[n].to_string()))
    };
    assert_eq!(listed(Filter::default()).await, expected(&|_| true));
    assert_eq!(listed(Filter::status(Status::Failed)).await, expected(&|n| failing[n]));
    let (lost, filter) =
        (expected(&|n| topic(n) == "lost"), Filter { topic: Some("lost".into()), ..Filter::default() });
    assert_eq!(db.messages().discard(&filter.failed_by_default()).await.unwrap(), 2 * lost.len() as u64);
    assert!(lost.len() > 1000 && listed(Filter::status(Status::Discarded)).await == lost);
    assert_eq!(listed(Filter::status(Status::Failed)).await, expected(&|n| topic(n) == "gone"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancellation_that_loses_to_the_relay_says_so() {
    let db = Db::new(Server::Postgres).await;
    let ids = db.enqueue([Message::bytes("orders", "").deliver_in(Duration::from_secs(600))]).await;
    Relay::new(&db.app).drain(&mut Local::new()).await.unwrap();
    let mut session = db.admin.session().await.unwrap();
    let mut appending = session.begin().await.unwrap();
    sql("UPDATE evenkeel_held SET state = 'appended'").execute(&mut appending).await.unwrap();
    let append = async {
        let waiting = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        until("the cancellation waits", async || db.count(waiting).await > 0).await;
        appending.commit().await.unwrap();
    };
    let messages = db.messages();
    assert!(!tokio::join!(messages.cancel(&ids[0]), append).0.unwrap());
}
