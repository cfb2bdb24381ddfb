//! A buffer's table on any database, which also records each write in `effects` and can be made to misbehave.

use std::{
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use evenkeel_buffer::{Failure, Table};
use evenkeel_store::{Backend, Error, Link, sql};

pub const COLUMNS: &str = "k VARCHAR(100) PRIMARY KEY, n BIGINT NOT NULL";

pub struct Ledger<DB>(pub Arc<Controls>, PhantomData<fn(DB)>);

#[derive(Default)]
pub struct Controls {
    /// The value, other than 0, whose write fails.
    pub failing: AtomicI64,
    /// The value, other than 0, whose write hangs.
    pub hanging: AtomicI64,
    pub delay_ms: AtomicU64,
    pub writing: AtomicU64,
    pub most_writing: AtomicU64,
    pub lookups: AtomicU64,
}

impl<DB> Default for Ledger<DB> {
    fn default() -> Self {
        Self(Arc::default(), PhantomData)
    }
}

impl<DB: Backend> Table for Ledger<DB> {
    type Database = DB;
    type Value = i64;

    async fn put(&self, tx: &mut DB::Connection, key: &str, n: i64) -> Result<(), Failure> {
        let Controls { failing, hanging, delay_ms, writing, most_writing, .. } = &*self.0;
        if n != 0 && n == failing.load(SeqCst) {
            return Err(Failure::give_up("this value is refused"));
        }
        if n != 0 && n == hanging.load(SeqCst) {
            std::future::pending::<()>().await;
        }
        if let delay @ 1.. = delay_ms.load(SeqCst) {
            most_writing.fetch_max(writing.fetch_add(1, SeqCst) + 1, SeqCst);
            tokio::time::sleep(Duration::from_millis(delay)).await;
            writing.fetch_sub(1, SeqCst);
        }
        let mut tx = Link::borrowed(DB::erase(tx), None);
        if sql("UPDATE requests SET n = $2 WHERE k = $1").bind(key).bind(n).execute(&mut tx).await? == 0 {
            sql("INSERT INTO requests VALUES ($1, $2)").bind(key).bind(n).execute(&mut tx).await?;
        }
        sql("INSERT INTO effects (k, n) VALUES ($1, $2)").bind(key).bind(n).execute(&mut tx).await?;
        Ok(())
    }

    async fn delete(&self, tx: &mut DB::Connection, key: &str) -> Result<(), Failure> {
        sql("DELETE FROM requests WHERE k = $1")
            .bind(key)
            .execute(&mut Link::borrowed(DB::erase(tx), None))
            .await?;
        Ok(())
    }

    async fn get(&self, pool: &sqlx::Pool<DB>, key: &str) -> sqlx::Result<Option<i64>> {
        self.0.lookups.fetch_add(1, SeqCst);
        let mut connection = pool.acquire().await?;
        let select = sql("SELECT n FROM requests WHERE k = $1").bind(key);
        let mut link = Link::borrowed(DB::erase(&mut connection), None);
        match select.column(&mut link).await {
            Ok(mut found) => Ok(found.pop()),
            Err(Error::Database(error)) => Err(error),
            Err(other) => Err(sqlx::Error::InvalidArgument(other.to_string())),
        }
    }
}
