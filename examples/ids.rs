//! The three kinds of id. Run it with `cargo run -p evenkeel-examples --example ids`; it needs no server.

use evenkeel_idgen::{Counter, Database, Id, Space, Ulid, ulid};

const REFUND: u16 = 2;

#[derive(Debug, PartialEq, serde::Serialize)]
struct Refund {
    id: Id,
    receipt: Id,
    trace: Ulid,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let pool =
        sqlx::SqlitePool::connect(&format!("sqlite:{}/shop.db?mode=rwc", folder.path().display())).await?;
    Database::from(&pool).migrate(None).await?;
    sqlx::query("CREATE TABLE refunds (id BIGINT PRIMARY KEY, receipt BIGINT, trace CHAR(26))")
        .execute(&pool)
        .await?;

    // Every instance of the service starts its generators in the same way.
    let refunds = Space::new(&pool).snowflakes().await?.business(REFUND)?;
    let receipts = Counter::new(&pool, "receipts").start(100_000).segments().await?;

    let refund = Refund { id: refunds.next().await?, receipt: receipts.next().await?, trace: ulid() };
    let insert = sqlx::query("INSERT INTO refunds VALUES (?, ?, ?)");
    insert.bind(refund.id).bind(refund.receipt).bind(refund.trace).execute(&pool).await?;

    let (id, receipt, trace) = sqlx::query_as("SELECT * FROM refunds").fetch_one(&pool).await?;
    assert_eq!(Refund { id, receipt, trace }, refund);
    println!("{}", serde_json::to_string(&refund)?);
    println!("{id} says {:?}", refunds.layout().decode(id)?);
    refunds.close().await;
    Ok(())
}

#[test]
fn the_ids_example_runs() -> anyhow::Result<()> {
    main()
}
