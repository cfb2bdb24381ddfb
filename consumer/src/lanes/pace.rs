//! How large batches are, and how many run at once.
//!
//! Large batches save commits, but hold their locks long, and two that update the same rows deadlock. Quick
//! handlers that contend do best in large batches one after another; slow ones, singly and side by side.
//! Setting messages aside calls no handler, so it has a size of its own.

use std::time::{Duration, Instant};

/// A handler that takes less than this a message gains more from batches than from lanes.
const QUICK: Duration = Duration::from_millis(1);
/// After contention, what was cut back stays so for this long.
const CALM: Duration = Duration::from_secs(1);
/// The most messages that one transaction sets aside.
const MAX_ASIDE: usize = 1000;

/// What a batch showed.
pub(super) enum Signal {
    Nothing,
    /// This many messages took this long in their handlers, which were allowed `budget`.
    Committed {
        messages: usize,
        busy: Duration,
        budget: Duration,
    },
    Contended,
    Failed,
}

pub(super) struct Pace {
    size: usize,
    max_size: usize,
    /// How many messages to take in the hope that they only have to be set aside.
    aside_size: usize,
    lanes: usize,
    max_lanes: usize,
    /// The best recent time a message, since the others include waits for locks.
    quickest: Duration,
    /// The worst recent time a message. Sized for a lucky batch, the next would be cut short and redone in part.
    slowest: Duration,
    grow_size_at: Instant,
    grow_lanes_at: Instant,
}

impl Pace {
    pub(super) fn new(max_size: usize, max_lanes: usize) -> Self {
        let now = Instant::now();
        Self {
            size: 1,
            max_size,
            aside_size: 0,
            lanes: max_lanes,
            max_lanes,
            quickest: QUICK * 1000,
            slowest: Duration::ZERO,
            grow_size_at: now,
            grow_lanes_at: now,
        }
    }

    /// The most messages that a batch gives to handlers.
    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// The most messages that a lane takes.
    pub(super) fn reach(&self) -> usize {
        self.size.max(self.aside_size)
    }

    pub(super) fn lanes(&self) -> usize {
        self.lanes
    }

    /// Learns from a batch, which has also set this many messages `aside`.
    pub(super) fn learn(&mut self, signal: Signal, aside: usize) {
        self.aside_size = (self.aside_size / 2).max(aside * 2).min(MAX_ASIDE);
        let now = Instant::now();
        match signal {
            Signal::Nothing => {}
            Signal::Committed { messages, busy, budget } => {
                let each = busy.div_f64(messages as f64);
                self.quickest = each.min(self.quickest.mul_f64(1.02).max(QUICK / 100));
                self.slowest = each.max(self.slowest.mul_f64(0.9));
                let fits = budget.div_duration_f64(self.slowest) as usize;
                let grown = if now >= self.grow_size_at { self.size.max(messages * 2) } else { self.size };
                self.size = grown.min(fits).clamp(1, self.max_size);
                if now >= self.grow_lanes_at && self.lanes < self.max_lanes {
                    (self.lanes, self.grow_lanes_at) = (self.lanes + 1, now + CALM / 5);
                }
            }
            Signal::Contended if self.quickest < QUICK && self.lanes > 1 => {
                (self.lanes, self.grow_lanes_at) = (self.lanes / 2, now + CALM);
            }
            // The lanes were just cut, and this batch began before that.
            Signal::Contended if self.quickest < QUICK && now + CALM * 4 / 5 < self.grow_lanes_at => {}
            Signal::Contended => (self.size, self.grow_size_at) = (1, now + CALM),
            Signal::Failed => self.size = self.size.div_ceil(2),
        }
    }
}
