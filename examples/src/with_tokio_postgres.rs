//! Enqueueing in a tokio-postgres transaction.

use evenkeel_outbox::{Dialect, Message, Outbox, Parameter};
use tokio_postgres::{NoTls, types::ToSql};

/// Stores an order and its message together.
pub async fn place_order(url: &str, id: i64, message: Message) -> anyhow::Result<()> {
    let (mut client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    let tx = client.transaction().await?;

    let enqueue = Outbox::new().statement(Dialect::Postgres, message)?;
    let values = enqueue.values.iter().map(|value| match value {
        Parameter::Text(text) => text as &(dyn ToSql + Sync),
        Parameter::Bytes(bytes) => bytes,
    });
    tx.execute(&enqueue.sql, &values.collect::<Vec<_>>()).await?;

    tx.execute("INSERT INTO orders VALUES ($1)", &[&id]).await?;
    Ok(tx.commit().await?)
}
