//! How far a comparison has come, for another task to watch.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::Hand;

/// A live view of one comparison. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Progress([Arc<Gauge>; 2]);

impl Progress {
    /// The rows read from a side so far.
    pub fn rows(&self, hand: Hand) -> u64 {
        self.0[hand as usize].rows.load(Relaxed)
    }

    /// The share of a side that has been read, from 0 to 1, if its size is known.
    pub fn share(&self, hand: Hand) -> Option<f64> {
        let gauge = &self.0[hand as usize];
        let (done, total) = match gauge.total.load(Relaxed) {
            0 => (gauge.rows.load(Relaxed), gauge.expected_rows.load(Relaxed)),
            total => (gauge.done.load(Relaxed), total),
        };
        (total > 0).then(|| done.min(total) as f64 / total as f64)
    }

    pub(crate) fn gauge(&self, hand: Hand) -> Arc<Gauge> {
        self.0[hand as usize].clone()
    }
}

/// One side's counters. A database or an API estimates its rows; files count bytes, `done` of `total`.
#[derive(Debug, Default)]
pub(crate) struct Gauge {
    pub rows: AtomicU64,
    pub expected_rows: AtomicU64,
    pub done: AtomicU64,
    pub total: AtomicU64,
}

impl Gauge {
    pub(crate) fn finish(&self) {
        self.total.fetch_max(1, Relaxed);
        self.done.store(self.total.load(Relaxed), Relaxed);
    }
}
