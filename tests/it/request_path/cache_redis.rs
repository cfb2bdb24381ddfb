//! What instances share through Redis is never older than what each has been told.

use std::{
    sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    time::Duration,
};

use evenkeel_cache::{Caches, Redis};
use evenkeel_servers::Proxy;
use evenkeel_tests::{Db, Server, until};
use futures_util::future::join_all;
use tokio::task::block_in_place;

use super::{
    prices::{Instance, LAX, behind_proxy, caches, with_prices, write},
    service,
};

async fn servers() -> (Db, evenkeel_servers::Redis) {
    (
        with_prices(Db::new(Server::Postgres).await).await,
        block_in_place(evenkeel_servers::Redis::start).unwrap(),
    )
}

/// It keeps nothing in memory, so that every read shows what Redis has.
async fn sharing(db: &Db, caches: Caches, url: &str) -> Instance {
    let redis = Redis::new(url).unwrap().timeout(Duration::from_secs(2));
    let instance = Instance::over(db, caches, |cache| cache.shared(&redis).capacity(0));
    until_shared(&instance).await;
    instance
}

async fn until_shared(instance: &Instance) {
    until("it trusts Redis", async || instance.cache.is_shared()).await;
}

/// Reads until an answer comes with no load, and returns it.
async fn from_redis(instance: &Instance, key: i64) -> Option<i64> {
    evenkeel_tests::until_some("Redis answers", async || {
        let (loads, value) = (instance.loads(), instance.get(key).await);
        (instance.loads() == loads).then_some(value)
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn an_instance_that_joins_finds_what_the_others_have_loaded() {
    let (db, redis) = servers().await;
    let first = sharing(&db, caches(&db).await, &redis.url()).await;
    assert_eq!((from_redis(&first, 1).await, from_redis(&first, 404).await), (Some(0), None));
    let second = sharing(&db, caches(&db).await, &redis.url()).await;
    assert_eq!((second.get(1).await, second.get(404).await, second.loads()), (Some(0), None, 0));

    let mut tx = sqlx::PgPool::connect(&db.url).await.unwrap().begin().await.unwrap();
    sqlx::query("UPDATE prices SET n = 5").execute(&mut *tx).await.unwrap();
    second.cache.invalidate_all(&mut tx).await.unwrap();
    second.caches.commit(tx).await.unwrap();
    assert_eq!(second.get(1).await, Some(5));
    first.settle().await;
    assert_eq!((first.get(1).await, from_redis(&first, 1).await), (Some(5), Some(5)));

    let refusal = Redis::new("http://:hunter2@localhost").unwrap_err().to_string();
    assert!(refusal.contains("Redis URL") && !refusal.contains("hunter2"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_instance_that_has_not_heard_of_an_invalidation_cannot_fill_redis_with_the_old_value() {
    let (db, redis) = servers().await;
    let informed = sharing(&db, caches(&db).await, &redis.url()).await;
    let (lagging, proxy) = behind_proxy(&db, LAX).await;
    let lagging = sharing(&db, lagging, &redis.url()).await;

    // The old load ends while the key is empty, while it is claimed anew, and after it was filled anew.
    let old = [lagging.hold_a_read(1).await, lagging.hold_a_read(2).await, lagging.hold_a_read(3).await];
    proxy.freeze(true);
    join_all([1, 2, 3].map(|key| write(&db, key, 1))).await;
    informed.settle().await;
    let claimed = informed.hold_a_read(2).await;
    assert_eq!(from_redis(&informed, 3).await, Some(1));
    for read in old {
        assert_eq!(read.finish().await, Some(0));
    }
    // Its fills share a connection with this one, and were sent before it.
    from_redis(&lagging, 0).await;
    for key in [1, 3] {
        assert_eq!(informed.get(key).await, Some(1));
    }
    assert_eq!((claimed.finish().await, from_redis(&informed, 2).await), (Some(1), Some(1)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_that_dies_right_after_its_commit_leaves_no_old_value_even_if_no_instance_was_running() {
    let (db, redis) = servers().await;
    let commit_and_die = async |value| {
        assert_eq!(service(&["commit-and-die", &db.url, value]).status().await.unwrap().code(), Some(9));
    };
    let running = sharing(&db, caches(&db).await, &redis.url()).await;
    let in_memory = Instance::new(&db).await;
    assert_eq!((from_redis(&running, 1).await, in_memory.get(1).await), (Some(0), Some(0)));
    commit_and_die("1").await;
    running.until_it_reads(1, 1).await;
    in_memory.until_it_reads(1, 1).await;

    running.settle().await;
    assert_eq!(from_redis(&running, 1).await, Some(1));
    drop(running);
    commit_and_die("2").await;
    assert_eq!(sharing(&db, caches(&db).await, &redis.url()).await.get(1).await, Some(2));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_instance_whose_own_feed_hangs_vouches_for_nobody() {
    let (db, redis) = servers().await;
    let (deaf, proxy) = behind_proxy(&db, LAX).await;
    let deaf = sharing(&db, deaf, &redis.url()).await;
    assert_eq!(from_redis(&deaf, 1).await, Some(0));
    proxy.freeze(true);
    write(&db, 1, 1).await;
    assert_eq!(sharing(&db, caches(&db).await, &redis.url()).await.get(1).await, Some(1));
}

#[tokio::test(flavor = "multi_thread")]
async fn while_redis_is_down_or_hangs_reads_go_to_the_database_and_what_it_kept_is_not_believed() {
    let db = with_prices(Db::new(Server::Postgres).await).await;
    let survives_a_crash = [("appendonly", "yes"), ("appendfsync", "no")];
    let mut redis = block_in_place(|| evenkeel_servers::Redis::start_with(&survives_a_crash)).unwrap();
    let proxy = Proxy::start(redis.port()).unwrap();
    let instance = sharing(&db, caches(&db).await, &redis.url_through(proxy.port())).await;
    assert_eq!(from_redis(&instance, 1).await, Some(0));

    redis.stop();
    write(&db, 1, 1).await;
    instance.settle().await;
    assert_eq!((instance.get(1).await, instance.cache.is_shared()), (Some(1), false));
    block_in_place(|| redis.resume()).unwrap();
    assert_eq!(from_redis(&instance, 1).await, Some(1));

    proxy.freeze(true);
    assert_eq!((instance.get(2).await, instance.cache.is_shared()), (Some(0), false));
    write(&db, 1, 2).await;
    instance.settle().await;
    proxy.freeze(false);
    assert_eq!(from_redis(&instance, 1).await, Some(2));
}

#[tokio::test(flavor = "multi_thread")]
async fn under_races_and_cuts_no_instance_reads_below_what_it_has_caught_up_with() {
    let (db, redis) = servers().await;
    let proxy = Proxy::start(redis.port()).unwrap();
    let mut instances = Vec::new();
    for url in [redis.url(), redis.url_through(proxy.port())] {
        let (redis, caches) = (Redis::new(&url).unwrap(), caches(&db).await);
        instances.push(Instance::over(&db, caches, |cache| cache.shared(&redis)));
        until_shared(&instances[instances.len() - 1]).await;
    }
    let (committed, done) = ([(); 4].map(|()| AtomicI64::new(0)), AtomicBool::new(false));
    let writing = async {
        let mut random = fastrand::Rng::with_seed(1);
        for version in 1..=300 {
            let key = random.usize(..4);
            write(&db, key as i64, version).await;
            committed[key].store(version, SeqCst);
            if version % 120 == 0 {
                proxy.cut();
            }
        }
        done.store(true, SeqCst);
    };
    let reading = async |instance: &Instance| {
        while !done.load(SeqCst) {
            let floors = committed.each_ref().map(|version| version.load(SeqCst));
            instance.caches.catch_up().await;
            let values = join_all([0, 1, 2, 3].map(|key| instance.get(key))).await;
            assert!(
                values.iter().zip(floors).all(|(value, floor)| *value >= Some(floor)),
                "{values:?} < {floors:?}"
            );
        }
    };
    tokio::join!(writing, join_all(instances.iter().chain(&instances).map(reading)));
}
