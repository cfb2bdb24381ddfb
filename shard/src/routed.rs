//! A transaction on a key's shard.

use std::ops::{Deref, DerefMut};

use evenkeel_store::{Backend, Bucket, Connection, InTransaction, Result, Route};

/// A transaction on the shard that has its key. It derefs to sqlx's connection, and rolls back if it is dropped.
///
/// Touch only the rows of that key: others of the same shard may be moving.
#[derive(Debug)]
pub struct Routed<DB: Backend> {
    pub(crate) tx: sqlx::Transaction<'static, DB>,
    pub(crate) route: Route,
}

impl<DB: Backend> Routed<DB> {
    /// The key's bucket, for a table that has a column for it.
    pub fn bucket(&self) -> Bucket {
        self.route.bucket
    }

    /// Commits, and wakes the relays of this process.
    pub async fn commit(self) -> Result<()> {
        evenkeel_outbox::Outbox::new().commit(self.tx).await
    }

    /// Rolls back.
    pub async fn rollback(self) -> Result<()> {
        Ok(self.tx.rollback().await?)
    }
}

impl<DB: Backend> Deref for Routed<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.tx
    }
}

impl<DB: Backend> DerefMut for Routed<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.tx
    }
}

impl<DB: Backend> InTransaction for Routed<DB> {
    fn connection(&mut self) -> Connection<'_> {
        self.tx.connection()
    }

    fn route(&self) -> Option<&Route> {
        Some(&self.route)
    }
}
