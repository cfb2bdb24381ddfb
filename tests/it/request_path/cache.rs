//! A cache loads once, stores only what is whole and current, and hears of every commit.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use evenkeel_cache::{Cache, Caches, invalidation};
use evenkeel_consumer::Local;
use evenkeel_outbox::{Outbox, Relay, Tail};
use evenkeel_store::{Backend, Link, sql};
use evenkeel_tests::{Db, Server, until};
use futures_util::{FutureExt, future::join_all};

use super::prices::{Instance, LAX, behind_proxy, caches, with_prices, write};

on_every_driver!(a_writer_reads_its_own_write_and_every_other_instance_follows);
on_every_database!(a_tail_has_read_all_that_committed_before_the_time_it_gives);

async fn prices(server: Server) -> Db {
    with_prices(Db::new(server).await).await
}

async fn a_writer_reads_its_own_write_and_every_other_instance_follows<DB: Backend>(
    db: Db,
    pool: sqlx::Pool<DB>,
) {
    let db = with_prices(db).await;
    let (writer, other) = (Instance::new(&db).await, Instance::new(&db).await);
    let change = async |n: i64| {
        let mut tx = pool.begin().await.unwrap();
        let update = sql("UPDATE prices SET n = $1 WHERE k = 1").bind(n);
        update.execute(&mut Link::borrowed(DB::erase(&mut tx), None)).await.unwrap();
        writer.cache.invalidate(&mut tx, &1).await.unwrap();
        tx
    };
    for n in 1..=10 {
        let tx = change(n).await;
        // A read before the commit must not leave the old value behind.
        assert_eq!((writer.get(1).await, other.get(1).await), (Some(n - 1), Some(n - 1)));
        writer.caches.commit(tx).await.unwrap();
        assert_eq!(writer.get(1).await, Some(n));
        other.until_it_reads(1, n).await;
    }

    other.settle().await;
    other.get(1).await;
    let loads = other.loads();
    change(99).await.rollback().await.unwrap();
    other.settle().await;
    assert_eq!((other.get(1).await, other.loads()), (Some(10), loads));
}

/// Two tails, so that on MySQL each also reads what the other has stamped.
async fn a_tail_has_read_all_that_committed_before_the_time_it_gives(db: Db) {
    db.enqueue_numbers("earlier", 0..10, 1).await;
    let tails = [Tail::open(&db.app).await.unwrap(), Tail::open(&db.app).await.unwrap()];
    let (committed, finished) = (Mutex::new(Vec::new()), Mutex::new(None));
    let writer = async |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..30 {
            let ids = db.enqueue_numbers("t", 0..[1, 1, 2, 150][random.usize(..4)], 5).await;
            committed.lock().unwrap().extend(ids.iter().map(|id| (id.to_string(), Instant::now())));
        }
    };
    let writing = join_all([1, 2].map(writer)).map(|_| *finished.lock().unwrap() = Some(Instant::now()));
    let follow = async |mut tail: Tail| {
        let mut seen = HashSet::new();
        while finished.lock().unwrap().is_none_or(|finished| tail.complete_until() < finished) {
            seen.extend(tail.read().await.unwrap().iter().map(|record| record.id.to_owned()));
            let committed = committed.lock().unwrap();
            let missed = committed.iter().find(|(id, at)| *at < tail.complete_until() && !seen.contains(id));
            assert_eq!(missed, None);
        }
    };
    tokio::join!(writing, join_all(tails.map(follow)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_is_invalidated_while_its_load_is_in_flight_never_shows_the_old_value_again() {
    let db = prices(Server::Postgres).await;
    let instance = Instance::new(&db).await;

    // The old load ends first, and must not store.
    let old = instance.hold_a_read(1).await;
    write(&db, 1, 1).await;
    instance.settle().await;
    assert_eq!(old.finish().await, Some(0));
    assert_eq!(instance.get(1).await, Some(1));

    // A later reader must not join it, and it must not replace what that reader stored.
    let old = instance.hold_a_read(2).await;
    write(&db, 2, 1).await;
    instance.settle().await;
    assert_eq!(instance.get(2).await, Some(1));
    assert_eq!(old.finish().await, Some(0));
    assert_eq!(instance.get(2).await, Some(1));

    // It must not take the place of a later load that is still under way, after a whole cache was invalidated either.
    let old = instance.hold_a_read(3).await;
    db.run("UPDATE prices SET n = 7; INSERT INTO evenkeel_outbox (topic, message_key) VALUES ('evenkeel.cache', 'prices')").await;
    instance.settle().await;
    let new = instance.hold_a_read(3).await;
    assert_eq!((old.finish().await, new.finish().await), (Some(0), Some(7)));
    assert_eq!((instance.get(3).await, instance.loads()), (Some(7), 6));
    assert_eq!(instance.get(1).await, Some(7));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_invalidation_that_commits_late_is_neither_missed_nor_in_the_way() {
    for server in [Server::Postgres, Server::MySql] {
        let db = prices(server).await;
        let (instance, mut session) = (Instance::new(&db).await, db.app.session().await.unwrap());
        let mut slow = session.begin().await.unwrap();
        sql("UPDATE prices SET n = 1 WHERE k = 1").execute(&mut slow).await.unwrap();
        Outbox::new().enqueue(&mut slow.connection(), invalidation("prices", &1).unwrap()).await.unwrap();
        assert_eq!((instance.get(1).await, instance.get(2).await), (Some(0), Some(0)));
        write(&db, 2, 2).await;
        instance.until_it_reads(2, 2).await;
        slow.commit().await.unwrap();
        instance.until_it_reads(1, 1).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_instance_that_hears_nothing_reads_from_the_database_and_keeps_nothing_it_may_have_missed() {
    let db = prices(Server::Postgres).await;
    let bound = Duration::from_millis(500);
    let (caches, proxy) = behind_proxy(&db, bound).await;
    let instance = Instance::over(&db, caches, |cache| cache);
    instance.get(1).await;
    let old = instance.hold_a_read(2).await;

    proxy.freeze(true);
    write(&db, 1, 1).await;
    write(&db, 2, 1).await;
    tokio::time::sleep(bound).await;
    assert_eq!((instance.get(1).await, instance.get(2).await), (Some(1), Some(1)));
    assert_eq!(old.finish().await, Some(0));

    // This one is committed while no tail is open.
    proxy.refuse(true);
    proxy.cut();
    proxy.freeze(false);
    write(&db, 1, 2).await;
    until("the feed reports it", async || instance.caches.health().problem().is_some()).await;
    proxy.refuse(false);
    instance.settle().await;
    assert_eq!((instance.get(1).await, instance.get(2).await), (Some(2), Some(1)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_reads_its_own_write_also_while_its_feed_hangs() {
    let db = prices(Server::Postgres).await;
    let (caches, proxy) = behind_proxy(&db, LAX).await;
    let instance = Instance::over(&db, caches, |cache| cache);
    instance.get(1).await;
    let old = instance.hold_a_read(2).await;
    proxy.freeze(true);
    let mut tx = sqlx::PgPool::connect(&db.url).await.unwrap().begin().await.unwrap();
    sqlx::query("UPDATE prices SET n = 1").execute(&mut *tx).await.unwrap();
    instance.cache.invalidate_many(&mut tx, [1, 2]).await.unwrap();
    instance.caches.commit(tx).await.unwrap();
    assert_eq!(
        (instance.get(1).await, instance.get(2).await, old.finish().await),
        (Some(1), Some(1), Some(0))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn plain_sql_invalidates_too_and_a_relay_passes_over_it() {
    let db = prices(Server::Sqlite).await;
    let instance = Instance::new(&db).await;
    for (n, payload, fresh) in [(1, "1", [1, 0]), (2, "no key of this type", [2, 2])] {
        instance.cache.get_many([1, 2]).await.unwrap();
        db.run(&format!(
            "UPDATE prices SET n = {n};
             INSERT INTO evenkeel_outbox (topic, message_key, payload) VALUES ('evenkeel.cache', 'prices', '{payload}')"
        ))
        .await;
        instance.settle().await;
        assert_eq!([instance.get(1).await, instance.get(2).await], fresh.map(Some));
    }
    Relay::new(&db.app).drain(&mut Local::new()).await.unwrap();
    assert_eq!(db.messages().backlog().await.unwrap(), Default::default());
}

#[tokio::test(flavor = "multi_thread")]
async fn many_readers_share_one_load_which_outlives_the_first_and_absence_is_remembered() {
    let db = prices(Server::Sqlite).await;
    let instance = Instance::new(&db).await;
    let first = instance.hold_a_read(1).await;
    let mut others = Box::pin(join_all((0..100).map(|_| tokio::task::unconstrained(instance.get(1)))));
    assert!((&mut others).now_or_never().is_none());
    assert_eq!((first.finish().await, others.await, instance.loads()), (Some(0), vec![Some(0); 100], 1));

    let _gave_up = instance.get(404).now_or_never();
    assert_eq!((instance.get(404).await, instance.get(404).await, instance.loads()), (None, None, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_load_that_fails_panics_hangs_or_is_partial_stores_nothing() {
    let db = Db::new(Server::Sqlite).await;
    let calls = AtomicU64::new(0);
    let cache =
        caches(&db).await.cache("c").timeout(Duration::from_millis(100)).keep_if(|value| *value != "partial");
    let cache: Cache<String, &str> = cache
        .load(move |_| {
            let call = calls.fetch_add(1, SeqCst);
            async move {
                match call {
                    0 => Err(sqlx::Error::PoolTimedOut),
                    1 => panic!("on purpose"),
                    2 => std::future::pending().await,
                    _ => Ok(Some(["partial", "whole", "loaded again"][call as usize - 3])),
                }
            }
        })
        .unwrap();
    assert!(matches!(cache.get("k").await.unwrap_err().downcast_ref(), Some(sqlx::Error::PoolTimedOut)));
    for cause in ["panicked", "took more than 100ms"] {
        assert!(cache.get("k").await.unwrap_err().to_string().contains(cause));
    }
    for value in ["partial", "whole", "whole"] {
        assert_eq!(cache.get("k").await.unwrap(), Some(value));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_loads_only_what_is_missing_and_one_that_fails_stores_none_of_its_keys() {
    let db = Db::new(Server::Sqlite).await;
    let (caches, asked) = (caches(&db).await, Arc::new(Mutex::new(Vec::new())));
    let noted = asked.clone();
    let squares_of_evens = move |keys: Vec<i64>| {
        noted.lock().unwrap().push(keys.clone());
        let strays = keys.contains(&13).then_some((-1, 1));
        async move {
            Ok::<_, Infallible>(
                keys.into_iter().filter(|key| key % 2 == 0).map(|key| (key, key * key)).chain(strays),
            )
        }
    };
    let cache = caches.cache("c").load_many(squares_of_evens.clone()).unwrap();
    assert_eq!(cache.get_many([1, 2, 2]).await.unwrap(), HashMap::from([(2, 4)]));
    assert!(cache.get_many([4, 13]).await.unwrap_err().to_string().contains("not asked for"));
    assert_eq!(cache.get_many(1..=4).await.unwrap(), HashMap::from([(2, 4), (4, 16)]));
    assert_eq!(*asked.lock().unwrap(), [[1, 2], [4, 13], [3, 4]]);

    for (name, problem) in [("c", "already a cache"), ("a:b", "cannot name a cache")] {
        assert!(
            caches.cache(name).load_many(squares_of_evens.clone()).unwrap_err().to_string().contains(problem)
        );
    }
    let unmigrated = Db::empty(Server::Sqlite).await;
    assert!(
        Caches::builder(&unmigrated.app).start().await.unwrap_err().to_string().contains("evenkeel migrate")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn values_and_absences_expire_and_the_size_is_bounded() {
    let db = prices(Server::Sqlite).await;
    let brief = Duration::from_millis(100);
    let values = Instance::over(&db, caches(&db).await, |cache| cache.ttl(brief));
    let absences = Instance::over(&db, caches(&db).await, |cache| {
        cache.absent_ttl(brief).capacity_in_bytes(250, |_| 100)
    });
    assert_eq!((values.get(1).await, absences.get(1).await, absences.get(9).await), (Some(0), Some(0), None));
    db.run("UPDATE prices SET n = 1; INSERT INTO prices VALUES (9, 9)").await;
    tokio::time::sleep(brief * 2).await;
    assert_eq!(
        (values.get(1).await, absences.get(1).await, absences.get(9).await),
        (Some(1), Some(0), Some(9))
    );

    let bounded = Instance::over(&db, caches(&db).await, |cache| cache.capacity(50));
    bounded.cache.get_many(0..300).await.unwrap();
    absences.cache.get_many(0..4).await.unwrap();
    assert_eq!((bounded.cache.size(), absences.cache.size()), (50, 200));
}
