//! How fast the backlog may go to the main database.
//!
//! Each new write earns the right to apply one, so a healthy buffer is not held back. What piled up earlier goes on
//! top of that, at a fixed rate. After a start or an outage both are let in by degrees, while the database warms up.

use std::time::{Duration, Instant};

const FIRST_SHARE: f64 = 1.0 / 16.0;
const DOUBLES_IN: Duration = Duration::from_millis(500);
/// Time that a slow slice took is not made up for with a burst.
const LONGEST_GAP: Duration = Duration::from_millis(250);

pub(crate) struct Pace {
    catch_up: f64,
    began: Instant,
    /// When it was last asked, and how many writes had arrived by then.
    asked: (Instant, i64),
    credit: f64,
}

impl Pace {
    pub(crate) fn new(catch_up: u32, now: Instant, arrived: i64) -> Self {
        Self { catch_up: catch_up.into(), began: now, asked: (now, arrived), credit: 0.0 }
    }

    /// How many writes to apply now, at most `room`.
    pub(crate) fn allow(&mut self, now: Instant, arrived: i64, pending: u64, room: usize) -> usize {
        let (then, before) = std::mem::replace(&mut self.asked, (now, arrived));
        let share = (FIRST_SHARE * (now - self.began).div_duration_f64(DOUBLES_IN).exp2()).min(1.0);
        let earned = (arrived - before) as f64 + self.catch_up * (now - then).min(LONGEST_GAP).as_secs_f64();
        self.credit = (self.credit + earned * share).min(pending.min(room as u64) as f64);
        let allowed = self.credit as usize;
        self.credit -= allowed as f64;
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_is_let_in_by_degrees_and_then_at_the_arrivals_plus_the_catch_up_rate() {
        let start = Instant::now();
        let (mut pace, mut seconds) = (Pace::new(1000, start, 0), [0; 4]);
        for tick in 1..=200 {
            let now = start + Duration::from_millis(20) * tick;
            seconds[(tick as usize - 1) / 50] += pace.allow(now, 40 * i64::from(tick), 1 << 20, 800);
        }
        assert!((300..500).contains(&seconds[0]) && (1500..1800).contains(&seconds[1]), "{seconds:?}");
        assert!(seconds[2..].iter().all(|applied| (2999..=3001).contains(applied)), "{seconds:?}");
    }
}
