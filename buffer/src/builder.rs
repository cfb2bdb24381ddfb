//! Describing a buffer, and putting it together.

use std::{path::Path, sync::Arc, time::Duration};

use evenkeel_consumer::{Consumer, Local, RetryPolicy};
use evenkeel_outbox::{Subscription, check_topic};
use evenkeel_store::{Database, Health, NameRule};
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Buffer, Error, Table, breaker::Breaker, buffer::Parts, drain::Drain, journal::Journal,
    set_aside::SetAside, table,
};

/// The most writes that one worker takes. A further worker starts only for what is left.
const BATCH: usize = 100;
/// An acknowledged write is never given up for its age. Only bad data is parked.
const RETRY: RetryPolicy = RetryPolicy {
    max_attempts: u32::MAX,
    first_delay: Duration::from_millis(200),
    max_delay: Duration::from_secs(30),
};

/// A buffer's settings.
#[must_use]
pub struct Builder<T: Table> {
    pool: sqlx::Pool<T::Database>,
    name: String,
    table: T,
    schema: Option<String>,
    max_bytes: u64,
    workers: usize,
    catch_up: u32,
    patience: Duration,
    retention: Duration,
}

impl<T: Table> Builder<T> {
    pub(crate) fn new(pool: sqlx::Pool<T::Database>, name: &str, table: T) -> Self {
        Self {
            pool,
            name: name.into(),
            table,
            schema: None,
            max_bytes: 1 << 30,
            workers: 8,
            catch_up: 5000,
            patience: Duration::from_secs(2),
            retention: Duration::from_secs(3 * 86_400),
        }
    }

    /// Uses evenkeel's tables in this schema of the main database.
    pub fn in_schema(self, name: &str) -> Self {
        Self { schema: Some(name.into()), ..self }
    }

    /// The size of the backlog at which writes are refused. The default is 1 GiB.
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self { max_bytes: bytes, ..self }
    }

    /// The most transactions at once on the main database, each on a connection beside the pool's. The default is 8.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: workers.clamp(1, 256), ..self }
    }

    /// How many writes a second a backlog adds to those that arrive. The default is 5,000.
    pub fn catch_up_rate(self, writes_a_second: u32) -> Self {
        Self { catch_up: writes_a_second.max(1), ..self }
    }

    /// How long a call to the main database may take before it counts as failed. The default is 2 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { patience: timeout.clamp(Duration::from_millis(50), Duration::from_secs(600)), ..self }
    }

    /// How long the main database remembers that it applied a write. One that has waited longer may be parked for a
    /// person. The default is 3 days.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Opens or creates the file, and starts to apply what it holds. The main database need not be up.
    pub async fn open(self, path: impl AsRef<Path>) -> Result<Buffer<T>, Error> {
        let Self { pool, name, table, schema, max_bytes: limit, workers, catch_up, patience, retention } =
            self;
        let invalid = |error: evenkeel_store::Error| Error::Invalid(error.to_string());
        NameRule::ASCII.check("buffer", &name).and_then(|()| check_topic(&name)).map_err(invalid)?;
        let (table, mut database) = (Arc::new(table), Database::from(&pool));
        let consumer =
            Consumer::new(pool.clone(), &format!("buffer.{name}")).retry(RETRY).retention(retention);
        let mut consumer =
            table::handle(consumer, &name, table.clone()).lanes(workers).batch_size(BATCH).timeout(patience);
        if let Some(schema) = schema {
            database = database.in_schema(&schema).map_err(invalid)?;
            consumer = consumer.in_schema(&schema).map_err(invalid)?;
        }
        // No write is accepted for a database that is known to be unable to take it.
        let breaker = Breaker::new(&name);
        match timeout(patience, database.check()).await {
            Ok(Ok(())) => {}
            Ok(Err(error @ evenkeel_store::Error::Setup(_))) => return Err(invalid(error)),
            Ok(Err(error)) => breaker.open(error.to_string()),
            Err(_) => breaker.open(format!("it did not answer in {patience:?}")),
        }

        let (journal, writer) = Journal::open(path.as_ref(), &name, limit).await?;
        let subscription = Subscription { name, source: journal.source.clone(), health: Health::default() };
        let set_aside = SetAside::new(
            database.clone(),
            consumer.name(),
            &subscription.name,
            Local::partition(&subscription),
        );
        let parts = Arc::new(Parts { journal, set_aside, breaker, patience, limit });
        let (tally, local) = (consumer.tally(), Local::new().consumer(consumer).map_err(invalid)?);
        let drain = Drain {
            parts: parts.clone(),
            database,
            local,
            tally,
            subscription,
            room: workers * BATCH,
            catch_up,
        };

        let (tasks, stop, drained) = (TaskTracker::new(), CancellationToken::new(), CancellationToken::new());
        let running = Arc::new(stop.clone().drop_guard());
        // The writer holds the file's lock, which must outlast the workers.
        tasks.spawn(writer.run(drained.clone()));
        tasks.spawn(async move {
            let _drained = drained.drop_guard();
            drain.run(&stop).await;
        });
        tasks.close();
        Ok(Buffer { table, pool, parts, tasks, running })
    }
}

impl<T: Table> std::fmt::Debug for Builder<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Builder").field(&self.name).finish()
    }
}
