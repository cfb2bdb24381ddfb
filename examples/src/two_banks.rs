//! Two-phase commit: money leaves a PostgreSQL database and reaches a MySQL one, or neither happens.

use std::future::pending;

use anyhow::{Result, ensure};
use evenkeel_coordinator::Coordinator;
use sqlx::{MySql, MySqlPool, PgPool, Postgres};

async fn transfer(coordinator: &Coordinator, cents: i64) -> Result<()> {
    let commit = coordinator.two_phase(["east", "west"]);
    commit
        .run(async |on| {
            let credit = sqlx::query("UPDATE account SET cents = cents + ?").bind(cents);
            credit.execute(on.database::<MySql>("west")?).await?;
            let debit = sqlx::query("UPDATE account SET cents = cents - $1 WHERE cents >= $1").bind(cents);
            let debited = debit.execute(on.database::<Postgres>("east")?).await?;
            ensure!(debited.rows_affected() == 1, "not enough money");
            Ok(())
        })
        .await
}

/// Tries to move 600 of 1,000 twice, and gives both balances. `east` is migrated, and has the log.
pub async fn run(east: PgPool, west: MySqlPool) -> Result<(i64, i64)> {
    let account = "CREATE TABLE account (cents bigint); INSERT INTO account VALUES (1000)";
    sqlx::raw_sql(account).execute(&east).await?;
    sqlx::raw_sql(account).execute(&west).await?;
    let coordinator = Coordinator::new(&east, "banks")?.database("east", &east)?.database("west", &west)?;
    // This is what finishes the branches of a process that died.
    let serving = tokio::spawn(coordinator.clone().serve(pending()));

    for _ in 0..2 {
        match transfer(&coordinator, 600).await {
            Ok(()) => println!("moved 600"),
            Err(error) => println!("moved nothing: {error}"),
        }
    }
    serving.abort();
    let balance = "SELECT cents FROM account";
    Ok((
        sqlx::query_scalar(balance).fetch_one(&east).await?,
        sqlx::query_scalar(balance).fetch_one(&west).await?,
    ))
}
