//! Whether the main database is called.
//!
//! The breaker opens when the drain fails or a few lookups in a row do. Only the drain's probe closes it, so no
//! caller ever waits for a database that is known to be sick.

use std::time::Instant;

use tokio::sync::watch;

const FAILURES_TO_OPEN: u32 = 3;

pub(crate) struct Breaker {
    state: watch::Sender<State>,
    gauge: metrics::Gauge,
}

enum State {
    Closed { since: Instant, failures: u32 },
    Open(String),
}

impl Breaker {
    pub(crate) fn new(buffer: &str) -> Self {
        let gauge = metrics::gauge!("evenkeel_buffer_breaker_open", "buffer" => buffer.to_owned());
        Self { state: watch::Sender::new(State::Closed { since: Instant::now(), failures: 0 }), gauge }
    }

    /// Why it is open, if it is.
    pub(crate) fn problem(&self) -> Option<String> {
        match &*self.state.borrow() {
            State::Open(problem) => Some(problem.clone()),
            State::Closed { .. } => None,
        }
    }

    pub(crate) async fn opened(&self) -> String {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(problem) = self.problem() {
                return problem;
            }
            let _ = changes.changed().await;
        }
    }

    pub(crate) fn open(&self, problem: String) {
        self.state.send_replace(State::Open(problem));
        self.gauge.set(1);
    }

    pub(crate) fn close(&self) {
        self.state.send_replace(State::Closed { since: Instant::now(), failures: 0 });
        self.gauge.set(0);
    }

    /// Counts a lookup. One that began before the last probe says nothing new.
    pub(crate) fn record(&self, began: Instant, problem: Option<&str>) {
        self.state.send_if_modified(|state| {
            let State::Closed { since, failures } = state else { return false };
            if began < *since {
                return false;
            }
            *failures = if problem.is_some() { *failures + 1 } else { 0 };
            let opens = problem.filter(|_| *failures >= FAILURES_TO_OPEN);
            opens.map(|problem| *state = State::Open(problem.into())).is_some()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_three_failures_in_a_row_since_the_last_probe_open_it() {
        let (early, breaker) = (Instant::now() - std::time::Duration::from_millis(1), Breaker::new("b"));
        (0..5).for_each(|_| breaker.record(early, Some("late news")));
        for problem in [Some("a"), Some("b"), None, Some("c"), Some("d")] {
            breaker.record(Instant::now(), problem);
            assert_eq!(breaker.problem(), None);
        }
        breaker.record(Instant::now(), Some("e"));
        breaker.record(Instant::now(), None);
        assert_eq!(breaker.problem().as_deref(), Some("e"));
    }
}
