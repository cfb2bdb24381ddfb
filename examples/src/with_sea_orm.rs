//! Enqueueing in a SeaORM transaction.

use evenkeel_outbox::{Dialect, Message, Outbox, Parameter};
use sea_orm::{ConnectionTrait, Database, DbBackend, Statement, TransactionTrait, Value};

/// Stores an order and its message together.
pub async fn place_order(url: &str, id: i64, message: Message) -> anyhow::Result<()> {
    let database = Database::connect(url).await?;
    let tx = database.begin().await?;
    let order =
        Statement::from_sql_and_values(DbBackend::Postgres, "INSERT INTO orders VALUES ($1)", [id.into()]);

    let enqueue = Outbox::new().statement(Dialect::Postgres, message)?;
    let values = enqueue.values.into_iter().map(|value| match value {
        Parameter::Text(text) => Value::from(text),
        Parameter::Bytes(bytes) => Value::from(bytes),
    });
    tx.execute_raw(Statement::from_sql_and_values(DbBackend::Postgres, enqueue.sql, values)).await?;

    tx.execute_raw(order).await?;
    Ok(tx.commit().await?)
}
