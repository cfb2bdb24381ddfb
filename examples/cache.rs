//! Two instances of a service cache credit limits, and one of them changes a limit.
//! Run it with `cargo run -p evenkeel-examples --example cache`; it needs no server.

use std::time::{Duration, Instant};

use evenkeel_cache::{Cache, Caches, Database};
use sqlx::SqlitePool;

async fn instance(name: &'static str, pool: SqlitePool) -> anyhow::Result<(Caches, Cache<String, i64>)> {
    let caches = Caches::builder(&pool).start().await?;
    let limits = caches.cache("limits").load(move |account: String| {
        println!("{name} loads {account} from the database");
        let pool = pool.clone();
        async move {
            sqlx::query_scalar("SELECT cents FROM limits WHERE account = ?")
                .bind(account)
                .fetch_optional(&pool)
                .await
        }
    })?;
    Ok((caches, limits))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let pool = SqlitePool::connect(&format!("sqlite:{}/bank.db?mode=rwc", folder.path().display())).await?;
    Database::from(&pool).migrate(None).await?;
    sqlx::query("CREATE TABLE limits AS SELECT 'ada' AS account, 1000 AS cents").execute(&pool).await?;

    let (caches, here) = instance("A", pool.clone()).await?;
    let (_, there) = instance("B", pool.clone()).await?;
    for _ in 0..2 {
        println!("A reads {:?}, and B reads {:?}", here.get("ada").await?, there.get("ada").await?);
    }

    let mut tx = pool.begin_with("BEGIN IMMEDIATE").await?;
    sqlx::query("UPDATE limits SET cents = 250 WHERE account = 'ada'").execute(&mut *tx).await?;
    here.invalidate(&mut tx, "ada").await?;
    caches.commit(tx).await?;
    let committed = Instant::now();

    assert_eq!(here.get("ada").await?, Some(250));
    println!("A has lowered the limit, and reads its own write");
    while there.get("ada").await? != Some(250) {
        anyhow::ensure!(committed.elapsed() < Duration::from_secs(60), "B still reads the old limit");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    println!("B reads it after {:.0?}", committed.elapsed());
    Ok(())
}

#[test]
fn the_cache_example_runs() -> anyhow::Result<()> {
    main()
}
