//! The time from sending a commit until the last of three other instances has read the new value.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_cache::{Cache, Caches, Redis, invalidation};
use evenkeel_outbox::{Message, Outbox};
use evenkeel_servers::{Flavor, MySql, Postgres};
use evenkeel_store::{Database, Insert, sql};
use futures_util::future::try_join_all;
use tokio::time::{sleep, sleep_until};

use super::{migrated, percentile};
use crate::report::{Figures, Table};

const WRITES: i64 = 1000;
/// Not a divisor of the poll, so that commits fall on all its phases.
const GAP: Duration = Duration::from_millis(7);

pub(super) async fn run() -> Result<()> {
    let (postgres, redis) = (Postgres::start()?, evenkeel_servers::Redis::start()?);
    let (database, redis) =
        (migrated(&format!("{}?sslmode=disable", postgres.url())).await?, Redis::new(&redis.url())?);
    let mut table = Table::default();
    table.record("PostgreSQL", &measure(&database, None, 0).await?);
    table.record("PostgreSQL and Redis", &measure(&database, Some(&redis), 0).await?);
    table.record("PostgreSQL, 5,000 messages/s", &measure(&database, None, 35).await?);
    let mysql = MySql::start(Flavor::MySql)?;
    table.record(
        "MySQL",
        &measure(&migrated(&format!("{}?ssl-mode=disabled", mysql.url())).await?, None, 0).await?,
    );
    println!("{table}");
    Ok(())
}

async fn instance(database: &Database, redis: Option<&Redis>) -> Result<Cache<i64, i64>> {
    let cache = Caches::builder(database).start().await?.cache("prices");
    let database = database.clone();
    let cache = redis.into_iter().fold(cache, |cache, redis| cache.shared(redis)).load(move |key: i64| {
        let (database, select) = (database.clone(), sql("SELECT n FROM prices WHERE k = $1").bind(key));
        async move { anyhow::Ok(select.column(&mut database.session().await?).await?.pop()) }
    })?;
    while redis.is_some() && !cache.is_shared() {
        sleep(GAP).await;
    }
    cache.get_many(0..WRITES).await?;
    Ok(cache)
}

/// Each write also enqueues `others` messages that are no invalidations.
async fn measure(database: &Database, redis: Option<&Redis>, others: usize) -> Result<Figures> {
    let mut session = database.session().await?;
    sql("DROP TABLE IF EXISTS prices; CREATE TABLE prices (k BIGINT PRIMARY KEY, n BIGINT)")
        .script(&mut session)
        .await?;
    Insert::into("prices").column("k", 0..WRITES).constant("n", 0_i64).execute(&mut session).await?;
    let instances = try_join_all([(); 3].map(|()| instance(database, redis))).await?;
    let writer = Caches::builder(database).start().await?;

    let start = tokio::time::Instant::now();
    let write = async |key: i64| {
        sleep_until(start + GAP * key as u32).await;
        let mut session = database.session().await?;
        let mut tx = session.begin().await?;
        sql("UPDATE prices SET n = 1 WHERE k = $1").bind(key).execute(&mut tx).await?;
        let messages = vec![Message::bytes("orders", [b'x'; 256]); others].into_iter();
        Outbox::new()
            .enqueue_all(&mut tx.connection(), messages.chain([invalidation("prices", &key)?]))
            .await?;
        let sent = Instant::now();
        tx.commit().await?;
        drop(session);
        let committed = sent.elapsed();
        let own = async {
            writer.catch_up().await;
            anyhow::Ok(sent.elapsed())
        };
        let seen = async |cache: &Cache<i64, i64>| {
            while cache.get(&key).await? != Some(1) {
                ensure!(sent.elapsed() < Duration::from_secs(5), "an invalidation did not arrive");
                sleep(Duration::from_millis(1)).await;
            }
            Ok(sent.elapsed())
        };
        let (own, seen) = tokio::try_join!(own, try_join_all(instances.iter().map(seen)))?;
        anyhow::Ok(
            [committed, own, seen.into_iter().max().unwrap_or_default()].map(|time| time.as_secs_f64() * 1e3),
        )
    };
    let times = try_join_all((0..WRITES).map(write)).await?;
    let figure =
        |which: usize, percent| percentile(&mut Vec::from_iter(times.iter().map(|it| it[which])), percent);
    Ok(vec![
        ("ms to the others, p50", figure(2, 50)),
        ("ms to the others, p99", figure(2, 99)),
        ("ms to commit, p50", figure(0, 50)),
        ("and to catch up, p50", figure(1, 50)),
    ])
}
