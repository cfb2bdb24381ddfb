//! Counting ids out of the time that is reserved.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use super::Layout;
use crate::Id;

/// How many milliseconds a burst may borrow from the future. Without it, a timer's lateness would cost throughput.
const AHEAD: i64 = 16;

/// The database's time in Unix milliseconds, carried forward on the monotonic clock.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clock {
    at: Instant,
    micros: i64,
}

impl Clock {
    pub(super) fn showing(micros: i64) -> Self {
        Self { at: Instant::now(), micros }
    }

    pub(super) fn now(&self) -> i64 {
        self.micros() / 1000
    }

    fn micros(&self) -> i64 {
        self.micros + self.at.elapsed().as_micros() as i64
    }

    /// Follows a new reading forward at once, and back by a millisecond at most, which makes up for drift.
    pub(super) fn corrected(self, reading: Self) -> Self {
        Self::showing(reading.micros().max(self.micros() - 1000))
    }

    pub(super) fn at_least(self, millisecond: i64) -> Self {
        Self::showing(self.micros().max(millisecond * 1000))
    }
}

/// A worker number, and the milliseconds in which nobody else uses it.
#[derive(Clone, Debug)]
pub(super) struct Grant {
    pub(super) worker: u16,
    pub(super) time: Range<i64>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Issued(Id),
    /// The counter has run too far ahead of the clock.
    Wait(Duration),
    Closed,
}

pub(super) struct Issuer {
    layout: Layout,
    pub(super) clock: Clock,
    /// `None` once it is closed.
    grant: Option<Grant>,
    /// The least millisecond and counter that are unused, as one number.
    next: i64,
}

impl Issuer {
    pub(super) fn new(layout: Layout, clock: Clock, grant: Grant) -> Self {
        Self { layout, clock, grant: Some(grant), next: 0 }
    }

    /// `None` if the reserved time is used up.
    pub(super) fn step(&mut self, now: i64, business: u16) -> Option<Step> {
        let Some(Grant { worker, time }) = &self.grant else { return Some(Step::Closed) };
        let bits = self.layout.counter_bits;
        let place = self.next.max(now.max(time.start) << bits);
        let (millisecond, counter) = (place >> bits, place & ((1 << bits) - 1));
        if millisecond >= time.end {
            return None;
        }
        if millisecond > now + AHEAD {
            return Some(Step::Wait(Duration::from_millis((millisecond - now - AHEAD).unsigned_abs())));
        }
        self.next = place + 1;
        Some(Step::Issued(self.layout.encode(millisecond, business, *worker, counter as u16)))
    }

    pub(super) fn adopt(&mut self, clock: Clock, grant: Grant) {
        if self.grant.as_ref().is_some_and(|old| old.worker != grant.worker) {
            // A lower worker number would give lower ids within the same millisecond.
            self.next = self.unused_from() << self.layout.counter_bits;
        }
        (self.clock, self.grant) = (clock, Some(grant));
    }

    /// Issues no more, and returns the first millisecond that no id has.
    pub(super) fn close(&mut self) -> i64 {
        self.grant = None;
        self.unused_from()
    }

    fn unused_from(&self) -> i64 {
        ((self.next - 1) >> self.layout.counter_bits) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_the_clock_does_ids_rise_and_stay_within_their_grant() {
        let layout = Layout { counter_bits: 2, ..Layout::default() };
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut now = layout.first() + 1_000_000;
            let mut grant = Grant { worker: 9, time: now..now + 30 };
            let (mut issuer, mut ids) = (Issuer::new(layout, Clock::showing(0), grant.clone()), Vec::new());
            for _ in 0..2000 {
                now += [0, 0, 0, 0, 0, 1, 1, random.i64(-20..25)][random.usize(..8)];
                match issuer.step(now, 3) {
                    Some(Step::Issued(id)) => {
                        let parts = layout.decode(id).unwrap();
                        assert_eq!((parts.worker, parts.business), (grant.worker, 3));
                        assert!(grant.time.contains(&parts.time.as_millisecond()), "seed {seed}");
                        ids.push(id);
                    }
                    Some(Step::Wait(time)) => now += time.as_millis() as i64,
                    _ => {}
                }
                if random.u8(..20) == 0 {
                    grant = Grant { worker: random.u16(..16), time: now + random.i64(-5..5)..now + 30 };
                    issuer.adopt(Clock::showing(0), grant.clone());
                }
            }
            assert!(ids.len() > 500 && ids.is_sorted_by(|a, b| a < b), "seed {seed}");
            let last = layout.decode(ids[ids.len() - 1]).unwrap().time.as_millisecond();
            assert_eq!(issuer.close(), last + 1);
            assert_eq!(issuer.step(now, 3), Some(Step::Closed));
        }
    }
}
