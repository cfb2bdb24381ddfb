//! The caches of one database, and what they share.

use std::{fmt, sync::Arc, time::Duration};

use evenkeel_outbox::{Outbox, Tail};
use evenkeel_store::{Backend, Database, Health, Result};
use tokio_util::task::AbortOnDropHandle;

use crate::{Builder, Key, feed::Feed, freshness::Freshness};

/// The settings of [`Caches`], before they start.
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    database: Database,
    poll: Duration,
    staleness: Duration,
}

impl Settings {
    /// How often the log is asked for invalidations. The default is 20 ms, and the most a fifth of the staleness.
    pub fn poll(self, gap: Duration) -> Self {
        Self { poll: gap, ..self }
    }

    /// The longest that a value is served after its invalidation committed, whatever fails. An instance that has not
    /// heard from the log for this long reads from the database. The default is 1 s, within 100 ms to 10 s.
    pub fn max_staleness(self, bound: Duration) -> Self {
        Self { staleness: bound.clamp(Duration::from_millis(100), Duration::from_secs(10)), ..self }
    }

    /// Starts a task that follows the log until the last of these caches is dropped.
    pub async fn start(self) -> Result<Caches> {
        let Self { database, poll, staleness } = self;
        database.check().await?;
        let tail = Tail::open(&database).await?;
        let outbox = Outbox::of(&database);
        let feed = Arc::new(Feed {
            database,
            poll: poll.clamp(Duration::from_millis(1), staleness / 5),
            freshness: Arc::new(Freshness::new(staleness, tail.complete_until())),
            health: Health::default(),
            targets: Default::default(),
        });
        feed.health.beat();
        Ok(Caches {
            #[cfg(feature = "redis")]
            source: tail.source().into(),
            _task: Arc::new(AbortOnDropHandle::new(tokio::spawn(feed.clone().run(tail)))),
            feed,
            outbox,
        })
    }
}

/// The caches of one database in this process, which share one reader of its outbox. Cheap to clone.
#[derive(Clone)]
pub struct Caches {
    pub(crate) feed: Arc<Feed>,
    pub(crate) outbox: Outbox,
    #[cfg(feature = "redis")]
    pub(crate) source: Arc<str>,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl Caches {
    /// Describes those of this database, which must be the primary that writers commit to.
    pub fn builder(database: impl Into<Database>) -> Settings {
        Settings {
            database: database.into(),
            poll: Duration::from_millis(20),
            staleness: Duration::from_secs(1),
        }
    }

    /// Describes a cache. Invalidations find it by its name, which is the same in every instance.
    pub fn cache<K: Key, V: Clone + Send + Sync + 'static>(&self, name: &str) -> Builder<K, V> {
        Builder::new(self.clone(), name)
    }

    /// Commits, and makes every later read in this process see the write. A plain `tx.commit()` invalidates just as
    /// surely, but this instance then learns of it as the others do, some milliseconds later.
    pub async fn commit<DB: Backend>(&self, tx: sqlx::Transaction<'_, DB>) -> Result<()> {
        let committed = self.outbox.commit(tx).await;
        // A commit that reports an error may still have happened.
        self.catch_up().await;
        committed
    }

    /// Makes every later read in this process see all that has committed so far, here or anywhere.
    /// It waits for one look at the log, and for 100 ms at most.
    pub async fn catch_up(&self) {
        self.feed.freshness.catch_up().await;
    }

    /// Whether reads are served from the caches. If not, they go to the database.
    pub fn is_fresh(&self) -> bool {
        self.feed.freshness.is_fresh(crate::clock::now())
    }

    /// The health of the task that follows the log.
    pub fn health(&self) -> Health {
        self.feed.health.clone()
    }
}

impl fmt::Debug for Caches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Caches").field(&self.feed.database).finish()
    }
}
