//! Writing and reading through a buffer.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_store::Cause;
use tokio::time::timeout;
use tokio_util::{sync::DropGuard, task::TaskTracker};

use crate::{
    Builder, Error, Table,
    breaker::Breaker,
    journal::{self, Journal, Pending},
    set_aside::SetAside,
};

const MAX_KEY: usize = 1024;
const MAX_WRITE: u64 = 1_000_000;

/// A table, behind a file that takes its writes. Cheap to clone.
pub struct Buffer<T: Table> {
    pub(crate) table: Arc<T>,
    pub(crate) pool: sqlx::Pool<T::Database>,
    pub(crate) parts: Arc<Parts>,
    pub(crate) tasks: TaskTracker,
    pub(crate) running: Arc<DropGuard>,
}

/// What callers and the drain share.
pub(crate) struct Parts {
    pub(crate) journal: Journal,
    pub(crate) set_aside: SetAside,
    pub(crate) breaker: Breaker,
    pub(crate) patience: Duration,
    pub(crate) limit: u64,
}

/// How a buffer stands.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The writes in its file.
    pub pending: u64,
    /// What they count against the limit.
    pub bytes: u64,
    /// The limit.
    pub max_bytes: u64,
    /// Why the breaker is open, if it is.
    pub problem: Option<String>,
}

impl<T: Table> Buffer<T> {
    /// Describes a buffer for a table in this database, which must have evenkeel's tables too.
    /// Every instance of a service gives the same name.
    pub fn builder(pool: sqlx::Pool<T::Database>, name: &str, table: T) -> Builder<T> {
        Builder::new(pool, name, table)
    }

    /// Gives the key a value, and returns once that is on the local disk.
    pub async fn put(&self, key: &str, value: &T::Value) -> Result<(), Error> {
        // Refused now, or else it would fail after its acknowledgement, as a NaN does.
        let json = serde_json::to_vec(value)
            .and_then(|json| serde_json::from_slice::<T::Value>(&json).map(|_| json));
        let json =
            json.map_err(|error| Error::Invalid(format!("the value does not survive JSON: {error}")))?;
        self.write(key, Some(json)).await
    }

    /// Removes the key, and returns once that is on the local disk.
    pub async fn delete(&self, key: &str) -> Result<(), Error> {
        self.write(key, None).await
    }

    async fn write(&self, key: &str, value: Option<Vec<u8>>) -> Result<(), Error> {
        if !(1..=MAX_KEY).contains(&key.len()) || key.contains('\0') {
            return Err(Error::Invalid(format!(
                "a key must have 1 to {MAX_KEY} bytes, and no NUL character"
            )));
        }
        let (size, limit) = (journal::size(key, value.as_deref()) as u64, MAX_WRITE.min(self.parts.limit));
        if size > limit {
            return Err(Error::Invalid(format!(
                "the write is too large, at {size} bytes where the limit is {limit}"
            )));
        }
        self.parts.journal.append(key, value).await
    }

    /// The key's value: that of its latest pending write or delete, or else the main database's.
    pub async fn get(&self, key: &str) -> Result<Option<T::Value>, Error> {
        // A write moves from the journal, maybe aside, to the table. Looking in that order cannot miss it.
        let Parts { journal, breaker, patience, .. } = &*self.parts;
        if self.running.token().is_cancelled() {
            return Err(Error::Closed);
        }
        if let Some(pending) = journal.latest(key).await? {
            return decode(pending);
        }
        if let Some(problem) = breaker.problem() {
            return Err(Error::Unavailable(problem));
        }
        let began = Instant::now();
        let silence = |_| Err(Error::Unavailable(format!("a lookup took more than {patience:?}")));
        let found = timeout(*patience, self.look_up(key)).await.unwrap_or_else(silence);
        breaker
            .record(began, if let Err(Error::Unavailable(problem)) = &found { Some(problem) } else { None });
        found
    }

    async fn look_up(&self, key: &str) -> Result<Option<T::Value>, Error> {
        let aside = self.parts.set_aside.latest(key).await;
        if let Some(pending) = aside.map_err(|error| Error::Unavailable(error.to_string()))? {
            return decode(pending);
        }
        self.table.get(&self.pool, key).await.map_err(|error| match Cause::of(&error) {
            Cause::Outage => Error::Unavailable(error.to_string()),
            _ => Error::Lookup(error.into()),
        })
    }

    /// Waits until the main database has every write that was acknowledged before this call, however long that takes.
    /// One that failed there counts too: it is among the dead letters.
    pub async fn flush(&self) -> Result<(), Error> {
        let mut counts = self.parts.journal.counts.clone();
        let last = counts.borrow().last;
        counts.wait_for(|counts| counts.applied() >= last).await.map(drop).map_err(|_| Error::Closed)
    }

    /// Its backlog and its breaker.
    pub fn status(&self) -> Status {
        let Parts { journal, breaker, limit, .. } = &*self.parts;
        let counts = *journal.counts.borrow();
        Status { pending: counts.writes, bytes: counts.bytes, max_bytes: *limit, problem: breaker.problem() }
    }

    /// Ends this buffer and its clones within a few seconds. What is pending stays in the file for the next start.
    pub async fn close(&self) {
        self.running.token().cancel();
        self.tasks.wait().await;
    }
}

fn decode<V: serde::de::DeserializeOwned>(Pending(json): Pending) -> Result<Option<V>, Error> {
    let value = json.map(|json| serde_json::from_slice(&json)).transpose();
    value.map_err(|error| Error::Invalid(format!("a pending write is not of the buffer's type: {error}")))
}

impl<T: Table> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        let Self { table, pool, parts, tasks, running } = self;
        Self {
            table: table.clone(),
            pool: pool.clone(),
            parts: parts.clone(),
            tasks: tasks.clone(),
            running: running.clone(),
        }
    }
}

impl<T: Table> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Buffer").field(&self.status()).finish()
    }
}
