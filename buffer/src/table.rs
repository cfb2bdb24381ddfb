//! What a buffer stands in front of.

use std::sync::Arc;

use evenkeel_consumer::{Consumer, Failure, Received};
use evenkeel_store::Backend;
use serde::{Serialize, de::DeserializeOwned};

type Connection<T> = <<T as Table>::Database as sqlx::Database>::Connection;

/// Your table in the main database, as values by key.
///
/// `put` and `delete` are a consumer's handlers: what they write in `tx` commits once, but they may be called again.
pub trait Table: Send + Sync + 'static {
    /// `sqlx::Postgres`, `MySql` or `Sqlite`.
    type Database: Backend;
    /// What a key has. It waits as JSON, so a new release must still read what the last one wrote.
    type Value: Serialize + DeserializeOwned + Send + 'static;

    /// Gives the key this value, whether or not it has one.
    fn put(
        &self,
        tx: &mut Connection<Self>,
        key: &str,
        value: Self::Value,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Removes the key, if it is there.
    fn delete(
        &self,
        tx: &mut Connection<Self>,
        key: &str,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Looks up a key that has no pending write.
    fn get(
        &self,
        pool: &sqlx::Pool<Self::Database>,
        key: &str,
    ) -> impl Future<Output = sqlx::Result<Option<Self::Value>>> + Send;
}

/// Has the consumer apply the writes of this topic.
pub(crate) fn handle<T: Table>(
    consumer: Consumer<T::Database>,
    topic: &str,
    table: Arc<T>,
) -> Consumer<T::Database> {
    fn handler<T: Table, F>(handler: F) -> F
    where
        F: for<'c> FnOnce(Received, &'c mut Connection<T>) -> Applying<'c>,
    {
        handler
    }
    consumer.on(topic, handler::<T, _>(move |write, tx| Box::pin(apply(table, write, tx))))
}

/// Boxed, since the compiler cannot prove that a generic async closure's future is `Send`.
type Applying<'c> = std::pin::Pin<Box<dyn Future<Output = Result<(), Failure>> + Send + 'c>>;

async fn apply<T: Table>(table: Arc<T>, write: Received, tx: &mut Connection<T>) -> Result<(), Failure> {
    let key = write.key().unwrap_or_default();
    match write.payload() {
        Some(_) => table.put(tx, key, write.json()?).await,
        None => table.delete(tx, key).await,
    }
}
