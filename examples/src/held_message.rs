//! Held messages: a receipt is sent if and only if its order commits, also when the sender dies in between.

use std::{future::pending, time::Duration};

use evenkeel_coordinator::{Coordinator, Guard, HeldMessage};
use sqlx::PgPool;

/// Places three orders on a migrated database, and gives those that got a receipt.
pub async fn run(pool: PgPool) -> anyhow::Result<Vec<String>> {
    sqlx::raw_sql("CREATE TABLE sales (id text); CREATE TABLE receipts (id text)").execute(&pool).await?;
    let guard = Guard::new(&pool);
    let (sender, receiver) = (guard.clone(), guard.clone());
    let coordinator = Coordinator::new(&pool, "receipts")?
        .function("did-it-commit", async move |branch, (): ()| sender.answer(&branch).await)
        .function("receipt", async move |branch, order: String| {
            let insert = sqlx::query("INSERT INTO receipts VALUES ($1)").bind(order);
            receiver.run(&branch, async |tx| Ok(insert.execute(tx).await.map(drop)?)).await
        });
    let serving = tokio::spawn(coordinator.clone().serve(pending()));

    for (id, commits, confirms) in
        [("confirmed", true, true), ("quiet", true, false), ("failed", false, false)]
    {
        let message = HeldMessage::new(id, "did-it-commit").call("receipt", id)?;
        coordinator.start(message.check_after(Duration::from_secs(2))).await?;

        let mut tx = pool.begin().await?;
        guard.mark_sent(&mut tx, id).await?;
        sqlx::query("INSERT INTO sales VALUES ($1)").bind(id).execute(&mut *tx).await?;
        if commits {
            tx.commit().await?
        } else {
            tx.rollback().await?
        }
        if confirms {
            coordinator.confirm(id).await?;
        }
    }
    for id in ["confirmed", "quiet", "failed"] {
        println!("the message of the {id} sender is {}", coordinator.wait(id).await?.status);
    }
    serving.abort();
    Ok(sqlx::query_scalar("SELECT id FROM receipts ORDER BY id").fetch_all(&pool).await?)
}
