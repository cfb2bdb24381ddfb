//! Counting what consumers do.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

/// What a consumer has done since it started. Clones share the counts.
#[derive(Clone, Debug, Default)]
pub struct Tally(Arc<[AtomicU64; 4]>);

#[derive(Clone, Copy)]
pub(crate) enum Count {
    Handled,
    Duplicate,
    Skipped,
    Failed,
}

impl Tally {
    /// Messages whose effects were committed.
    pub fn handled(&self) -> u64 {
        self.get(Count::Handled)
    }

    /// Messages that had come before.
    pub fn duplicates(&self) -> u64 {
        self.get(Count::Duplicate)
    }

    /// Messages of an event type that has no handler.
    pub fn skipped(&self) -> u64 {
        self.get(Count::Skipped)
    }

    /// Attempts that failed and were charged to their message.
    pub fn failures(&self) -> u64 {
        self.get(Count::Failed)
    }

    fn get(&self, count: Count) -> u64 {
        self.0[count as usize].load(Ordering::Relaxed)
    }

    pub(crate) fn add(&self, consumer: &str, count: Count, messages: usize) {
        if messages > 0 {
            self.0[count as usize].fetch_add(messages as u64, Ordering::Relaxed);
            let outcome = ["handled", "duplicate", "skipped", "failed"][count as usize];
            metrics::counter!("evenkeel_consumed_total", "consumer" => consumer.to_owned(), "outcome" => outcome)
                .increment(messages as u64);
        }
    }
}
