//! Moving writes from the journal to the main database.
//!
//! A slice of the oldest writes goes to a consumer, which gives each an inbox row in the transaction that applies it.
//! Only then does the journal forget the slice. So a crash in between repeats the slice, and the inbox skips it.

use std::{
    collections::HashSet,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_consumer::{Local, Tally};
use evenkeel_outbox::{Publisher, Subscription};
use evenkeel_store::{Database, Error, Record, Result, Supervisor};
use tokio::time::{sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::{buffer::Parts, pace::Pace};

/// The least time between two slices that are not full, so that a trickle of writes still shares transactions.
const GAP: Duration = Duration::from_millis(20);
/// How long the workers get to finish when the buffer closes.
const GRACE: Duration = Duration::from_secs(5);

pub(crate) struct Drain {
    pub(crate) parts: Arc<Parts>,
    pub(crate) database: Database,
    pub(crate) local: Local,
    pub(crate) tally: Tally,
    pub(crate) subscription: Subscription,
    /// The most writes in a slice: a batch for each worker.
    pub(crate) room: usize,
    pub(crate) catch_up: u32,
}

impl Drain {
    pub(crate) async fn run(mut self, stop: &CancellationToken) {
        stop.run_until_cancelled(self.keep_going()).await;
        let _ = timeout(GRACE, self.local.close()).await;
    }

    async fn keep_going(&mut self) -> Infallible {
        let (name, parts) = (format!("the buffer `{}`", self.subscription.name), self.parts.clone());
        let mut supervisor = Supervisor::new(name.clone(), &self.database, &self.subscription.health);
        loop {
            let error = match self.probe().await {
                Err(error) => error,
                Ok(()) => {
                    if parts.breaker.problem().is_some() {
                        tracing::info!("{name} has its database back");
                        parts.breaker.close();
                    }
                    self.subscription.health.beat_within(Duration::MAX);
                    tokio::select! {
                        Err(error) = self.flow() => error,
                        problem = parts.breaker.opened() => Error::Unavailable(problem),
                    }
                }
            };
            parts.breaker.open(error.to_string());
            // Dropping this call ends the workers that it would wait for.
            let _ = timeout(Duration::from_millis(100), self.local.close()).await;
            supervisor.wait(&error).await;
        }
    }

    /// Connects anew, and applies one write if there is one. A database that answers may still be too slow for it.
    async fn probe(&mut self) -> Result<()> {
        let patience = self.parts.patience;
        timeout(3 * patience, self.local.open(&self.subscription))
            .await
            .map_err(|_| silence(3 * patience))??;
        let began = Instant::now();
        self.apply(1).await?;
        if began.elapsed() < patience { Ok(()) } else { Err(silence(patience)) }
    }

    async fn flow(&mut self) -> Result<Infallible> {
        let mut changes = self.parts.journal.counts.clone();
        let mut pace = Pace::new(self.catch_up, Instant::now(), changes.borrow().last);
        loop {
            let counts = tokio::select! {
                Ok(counts) = async { changes.wait_for(|counts| counts.writes > 0).await.map(|counts| *counts) } => counts,
                broken = self.local.watch() => return Err(broken),
            };
            let now = Instant::now();
            let count = pace.allow(now, counts.last, counts.writes, self.room);
            if count > 0 {
                self.apply(count).await?;
            }
            if count < self.room {
                sleep_until((now + GAP).into()).await;
            }
        }
    }

    async fn apply(&mut self, count: usize) -> Result<()> {
        let parts = self.parts.clone();
        let slice = parts.journal.oldest(count).await?;
        let (topic, source) = (self.subscription.name.clone(), &parts.journal.source);
        self.publish(slice.records(&topic, source)?).await?;
        timeout(3 * parts.patience, parts.set_aside.review())
            .await
            .map_err(|_| silence(3 * parts.patience))??;
        if slice.last > 0 {
            parts.journal.forget(slice.last).await.map_err(|error| Error::Setup(error.to_string()))?;
        }
        Ok(())
    }

    /// Fails if no write is applied for a while. That is long enough for one that hangs to time out in its batch,
    /// time out alone, and be set aside.
    async fn publish(&mut self, records: Vec<Record<'_>>) -> Result<()> {
        let (tally, limit) = (&self.tally, 3 * self.parts.patience);
        let stalled = async {
            loop {
                let before = tally.handled() + tally.duplicates();
                sleep(limit).await;
                if tally.handled() + tally.duplicates() == before {
                    return Error::Unavailable(format!("it applied no write in {limit:?}"));
                }
            }
        };
        tokio::select! {
            published = publish_all(&mut self.local, records) => published,
            stalled = stalled => Err(stalled),
        }
    }
}

/// A publisher may hand records back. Each then goes again, with the later ones of its key.
async fn publish_all(local: &mut Local, mut records: Vec<Record<'_>>) -> Result<()> {
    loop {
        let returned: HashSet<_> =
            local.publish(&records).await?.iter().map(|rejection| rejection.index).collect();
        if returned.is_empty() {
            return Ok(());
        }
        let mut keys = HashSet::new();
        let unfinished = |(index, record): (usize, _)| {
            let Record { key, .. } = record;
            keys.extend(returned.contains(&index).then_some(key));
            keys.contains(&key).then_some(record)
        };
        records = records.into_iter().enumerate().filter_map(unfinished).collect();
        sleep(GAP).await;
    }
}

fn silence(limit: Duration) -> Error {
    Error::Unavailable(format!("it did not answer in {limit:?}"))
}
