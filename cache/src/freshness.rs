//! Whether what is cached may be used.
//!
//! A reader may see nothing older than its *floor*: the staleness bound ago, or this instance's own last commit if
//! that is later. The caches are fresh while the feed is complete up to the floor. A deadline says so, not a flag,
//! so that a process that wakes from a pause knows before any of its tasks has run.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

use crate::clock;

/// How long a commit waits for the feed. After that, reads pass the caches by until it has caught up.
const COMMIT_WAIT: Duration = Duration::from_millis(100);

pub(crate) struct Freshness {
    bound: Duration,
    /// On [`clock::now`].
    fresh_until: AtomicU64,
    progress: watch::Sender<Progress>,
    pub(crate) hurry: Notify,
}

#[derive(Clone, Copy)]
struct Progress {
    /// Every invalidation that committed before this has been applied.
    applied: Instant,
    /// How far the feed has been asked to get.
    awaited: Instant,
    /// The last commit that gave up waiting for it.
    committed: Instant,
}

impl Freshness {
    pub(crate) fn new(bound: Duration, applied: Instant) -> Self {
        let progress = watch::Sender::new(Progress { applied, awaited: applied, committed: applied });
        let freshness = Self { bound, fresh_until: AtomicU64::new(0), progress, hurry: Notify::new() };
        freshness.advance(applied);
        freshness
    }

    #[inline]
    pub(crate) fn is_fresh(&self, now: u64) -> bool {
        now < self.fresh_until.load(Ordering::Acquire)
    }

    pub(crate) fn applied(&self) -> Instant {
        self.progress.borrow().applied
    }

    /// Whether something that was read from the database at this moment is new enough with no help from the feed.
    pub(crate) fn is_recent(&self, read_at: Instant) -> bool {
        read_at.elapsed() < self.bound && read_at >= self.progress.borrow().committed
    }

    pub(crate) fn advance(&self, applied: Instant) {
        self.change(|progress| progress.applied = applied);
    }

    pub(crate) fn is_awaited(&self) -> bool {
        let progress = self.progress.borrow();
        progress.applied < progress.awaited
    }

    /// Makes every later read see what was committed before this call.
    pub(crate) async fn catch_up(&self) {
        let now = Instant::now();
        self.change(|progress| progress.awaited = progress.awaited.max(now));
        self.hurry.notify_one();
        let mut changes = self.progress.subscribe();
        // Not `is_fresh`: commits that never waited would each put freshness off again.
        let wait = if self.applied().elapsed() < self.bound { COMMIT_WAIT } else { Duration::ZERO };
        if timeout(wait, changes.wait_for(|progress| progress.applied >= now)).await.is_err() {
            self.change(|progress| progress.committed = progress.committed.max(now));
        }
    }

    fn change(&self, change: impl FnOnce(&mut Progress)) {
        self.progress.send_modify(|progress| {
            change(progress);
            // In this order, a pause between the two readings only brings the deadline forward.
            let (now, age) = (clock::now(), progress.applied.elapsed());
            let left = self.bound.saturating_sub(age + clock::LAG).as_millis() as u64;
            let fresh = left > 0 && progress.applied >= progress.committed;
            self.fresh_until.store(if fresh { now + left } else { 0 }, Ordering::Release);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_commit_after_one_that_gave_up_still_waits_for_the_feed() {
        let freshness = Freshness::new(Duration::from_secs(60), Instant::now());
        freshness.catch_up().await;
        assert!(!freshness.is_fresh(clock::now()));
        let gave_up_at = freshness.progress.borrow().committed;
        let feed = async {
            tokio::time::sleep(Duration::from_millis(10)).await;
            freshness.advance(Instant::now());
        };
        tokio::join!(biased; freshness.catch_up(), feed);
        assert_eq!(freshness.progress.borrow().committed, gave_up_at);
    }
}
