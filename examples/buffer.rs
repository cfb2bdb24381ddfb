//! A gateway records requests and matches their replies, while a long transaction blocks its database.
//! Run it with `cargo run -p evenkeel-examples --example buffer`; it needs no server.

use std::time::Instant;

use evenkeel_buffer::{Buffer, Failure, Table};
use evenkeel_outbox::Database;
use sqlx::{Sqlite, SqliteConnection, SqlitePool};

#[derive(serde::Serialize, serde::Deserialize)]
struct Request {
    cents: i64,
    state: String,
}

struct Requests;

impl Table for Requests {
    type Database = Sqlite;
    type Value = Request;

    async fn put(&self, tx: &mut SqliteConnection, id: &str, request: Request) -> Result<(), Failure> {
        let upsert = sqlx::query("INSERT OR REPLACE INTO requests VALUES (?, ?, ?)");
        upsert.bind(id).bind(request.cents).bind(request.state).execute(tx).await?;
        Ok(())
    }

    async fn delete(&self, tx: &mut SqliteConnection, id: &str) -> Result<(), Failure> {
        sqlx::query("DELETE FROM requests WHERE id = ?").bind(id).execute(tx).await?;
        Ok(())
    }

    async fn get(&self, pool: &SqlitePool, id: &str) -> sqlx::Result<Option<Request>> {
        let row = sqlx::query_as("SELECT cents, state FROM requests WHERE id = ?")
            .bind(id)
            .fetch_optional(pool)
            .await?;
        Ok(row.map(|(cents, state)| Request { cents, state }))
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let pool = SqlitePool::connect(&format!("sqlite:{}/main.db?mode=rwc", folder.path().display())).await?;
    Database::from(&pool).migrate(None).await?;
    sqlx::query("CREATE TABLE requests (id TEXT PRIMARY KEY, cents BIGINT, state TEXT)")
        .execute(&pool)
        .await?;
    let requests =
        Buffer::builder(pool.clone(), "requests", Requests).open(folder.path().join("buffer.db")).await?;

    let (blocker, began) = (pool.begin_with("BEGIN IMMEDIATE").await?, Instant::now());
    for number in 0..100 {
        let id = format!("r-{number}");
        requests.put(&id, &Request { cents: 1250, state: "sent".into() }).await?;
        // The reply comes.
        let request = requests.get(&id).await?.ok_or_else(|| anyhow::anyhow!("{id} is unknown"))?;
        requests.put(&id, &Request { state: "paid".into(), ..request }).await?;
    }
    println!("Served 100 requests in {:.0?} with the database blocked.", began.elapsed());
    println!("{} writes are pending.", requests.status().pending);

    blocker.rollback().await?;
    requests.flush().await?;
    let paid: i64 =
        sqlx::query_scalar("SELECT count(*) FROM requests WHERE state = 'paid'").fetch_one(&pool).await?;
    assert_eq!(paid, 100);
    println!("The database is back, and has all {paid} as paid.");
    requests.close().await;
    Ok(())
}

#[test]
fn the_buffer_example_runs() -> anyhow::Result<()> {
    main()
}
