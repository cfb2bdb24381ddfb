//! A buffered write is seen at once, and applied once and in its key's order.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use evenkeel_buffer::{Buffer, Builder, Error};
use evenkeel_consumer::{DeadLetterFilter, DeadLetters};
use evenkeel_store::Backend;
use evenkeel_tests::{
    Db, Server,
    ledger::{COLUMNS, Controls, Ledger},
    until,
};
use futures_util::future::{join_all, try_join_all};
use sqlx::{PgPool, SqlitePool};

on_every_driver!(
    reads_follow_every_write_and_delete_while_they_drain_and_across_a_restart,
    a_write_that_the_database_refuses_holds_up_only_its_key_and_is_still_read,
);

pub(super) async fn with_requests(db: Db) -> Db {
    db.create_table("requests", COLUMNS).await;
    db
}

pub(super) async fn open<DB: Backend>(
    db: &Db,
    pool: &sqlx::Pool<DB>,
    set: impl FnOnce(Builder<Ledger<DB>>) -> Builder<Ledger<DB>>,
) -> (Buffer<Ledger<DB>>, Arc<Controls>) {
    let ledger = Ledger::default();
    let controls = ledger.0.clone();
    // So long that a busy machine does not open the breaker.
    let builder = Buffer::builder(pool.clone(), "requests", ledger).timeout(Duration::from_secs(20));
    (set(builder).open(db.folder.path().join("buffer.db")).await.unwrap(), controls)
}

pub(super) async fn flush<DB: Backend>(buffer: &Buffer<Ledger<DB>>) {
    let flushed = tokio::time::timeout(Duration::from_secs(90), buffer.flush()).await;
    flushed.unwrap_or_else(|_| panic!("{buffer:?} did not drain")).unwrap();
}

/// Each number goes to a key of its own.
pub(super) async fn put_all<DB: Backend>(buffer: &Buffer<Ledger<DB>>, numbers: std::ops::Range<i64>) {
    try_join_all(numbers.map(async |n| buffer.put(&n.to_string(), &n).await)).await.unwrap();
}

async fn reads_follow_every_write_and_delete_while_they_drain_and_across_a_restart<DB: Backend>(
    db: Db,
    pool: sqlx::Pool<DB>,
) {
    let db = with_requests(db).await;
    let mut models = [(); 4].map(|()| (HashMap::new(), Vec::new()));
    for round in 0..2 {
        let (buffer, _) = open(&db, &pool, |buffer| buffer).await;
        let caller = async |(caller, (model, written)): (i64, &mut (HashMap<String, i64>, Vec<i64>))| {
            let mut random = fastrand::Rng::with_seed((round * 4 + caller) as u64);
            for step in 0..60 {
                let (key, n) = (format!("{caller}/{}", random.u8(..8)), round * 1000 + step * 4 + caller);
                assert_eq!(buffer.get(&key).await.unwrap(), model.get(&key).copied(), "{key} at {n}");
                if random.u8(..4) == 0 {
                    buffer.delete(&key).await.unwrap();
                    model.remove(&key);
                } else {
                    buffer.put(&key, &n).await.unwrap();
                    model.insert(key, n);
                    written.push(n);
                }
            }
        };
        join_all((0..).zip(&mut models).map(caller)).await;
        buffer.close().await;
        assert!(matches!(buffer.put("k", &1).await, Err(Error::Closed)));
    }

    let (buffer, _) = open(&db, &pool, |buffer| buffer).await;
    flush(&buffer).await;
    db.expect_effects(models.iter().flat_map(|(_, written)| written.clone())).await;
    let values = || models.iter().flat_map(|(model, _)| model);
    assert_eq!((db.count("requests").await, buffer.status().bytes), (values().count() as i64, 0));
    // Once a write is applied, the main database has the say again.
    db.run("UPDATE requests SET n = n + 1").await;
    for (key, n) in values() {
        assert_eq!(buffer.get(key).await.unwrap(), Some(n + 1));
    }
}

async fn a_write_that_the_database_refuses_holds_up_only_its_key_and_is_still_read<DB: Backend>(
    db: Db,
    pool: sqlx::Pool<DB>,
) {
    let db = with_requests(db).await;
    let (buffer, controls) = open(&db, &pool, |buffer| buffer).await;
    controls.failing.store(2, SeqCst);
    for (key, n) in [("a", 1), ("a", 2), ("b", 3)] {
        buffer.put(key, &n).await.unwrap();
    }
    flush(&buffer).await;
    db.expect_effects([1, 3]).await;
    assert_eq!(buffer.get("a").await.unwrap(), Some(2));
    buffer.delete("a").await.unwrap();
    flush(&buffer).await;
    assert_eq!(buffer.get("a").await.unwrap(), None);
    buffer.put("a", &4).await.unwrap();
    flush(&buffer).await;
    buffer.close().await;

    let (buffer, _) = open(&db, &pool, |buffer| buffer).await;
    assert_eq!(buffer.get("a").await.unwrap(), Some(4));
    assert_eq!(DeadLetters::new(&db.app).retry(&DeadLetterFilter::default()).await.unwrap(), 1);
    db.expect_effects(1..=4).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_follow_the_backlog_up_to_their_limit() {
    let db = with_requests(Db::new(Server::Postgres).await).await;
    let (buffer, controls) =
        open(&db, &PgPool::connect_lazy(&db.url).unwrap(), |buffer| buffer.workers(3)).await;
    controls.delay_ms.store(10, SeqCst);
    for (numbers, workers) in [(0..1, 1), (1..200, 3), (200..201, 1)] {
        put_all(&buffer, numbers).await;
        flush(&buffer).await;
        assert_eq!(controls.most_writing.swap(0, SeqCst), workers);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_is_not_let_in_faster_than_the_catch_up_rate() {
    let db = with_requests(Db::new(Server::Postgres).await).await;
    let away = evenkeel_servers::Port::claim().unwrap();
    let (buffer, _) = open(&db, &PgPool::connect_lazy(&db.url_through(away.number())).unwrap(), |it| {
        it.timeout(Duration::ZERO)
    })
    .await;
    put_all(&buffer, 0..100).await;
    buffer.close().await;

    let began = Instant::now();
    let _buffer =
        open(&db, &PgPool::connect_lazy(&db.url).unwrap(), |buffer| buffer.catch_up_rate(100)).await;
    until("all are applied", async || {
        let applied = db.count("effects").await;
        assert!(
            applied as f64 <= 1.0 + 100.0 * began.elapsed().as_secs_f64(),
            "{applied} in {:?}",
            began.elapsed()
        );
        applied == 100
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_work_is_refused_with_its_cause() {
    let db = Db::new(Server::Sqlite).await;
    let pool = SqlitePool::connect_lazy(&db.url).unwrap();
    let (buffer, _) = open(&db, &pool, |buffer| buffer.max_bytes(500)).await;
    for (key, cause) in
        [("".into(), "1 to 1024 bytes"), ("a\0".into(), "NUL"), ("k".repeat(300), "too large")]
    {
        assert!(buffer.put(&key, &1).await.unwrap_err().to_string().contains(cause), "{cause}");
    }
    // The table is missing, which is no outage.
    for _ in 0..5 {
        assert!(matches!(buffer.get("k").await, Err(Error::Lookup(_))));
    }

    let refusal = async |pool: &SqlitePool, name, file| {
        let builder = Buffer::builder(pool.clone(), name, Ledger::default()).timeout(Duration::from_secs(20));
        builder.open(db.folder.path().join(file)).await.unwrap_err().to_string()
    };
    assert!(refusal(&pool, "requests", "buffer.db").await.contains("another buffer has it open"));
    buffer.close().await;
    assert!(refusal(&pool, "replies", "buffer.db").await.contains("belongs to the buffer `requests`"));
    assert!(refusal(&pool, "a b", "new.db").await.contains("cannot name a buffer"));
    assert!(refusal(&pool, "requests", "no/such/folder.db").await.contains("no/such/folder.db"));
    let unmigrated = Db::empty(Server::Sqlite).await;
    unmigrated.run("CREATE TABLE unrelated (n BIGINT)").await;
    let unmigrated_pool = SqlitePool::connect_lazy(&unmigrated.url).unwrap();
    assert!(refusal(&unmigrated_pool, "requests", "new.db").await.contains("evenkeel migrate"));
}
