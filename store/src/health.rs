//! Whether a running service is getting its work done.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A service's own account of itself, for a readiness check. Clones share it.
///
/// Silence counts as a stall, so a service that hangs is noticed as well as one that fails.
#[derive(Clone, Debug)]
pub struct Health(Arc<Mutex<State>>);

#[derive(Debug)]
enum State {
    Working { since: Instant, allowed: Duration },
    Failing(String),
}

impl Default for Health {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(State::Failing("it has not started".into()))))
    }
}

impl Health {
    /// How long a service may stay silent.
    pub const STALL: Duration = Duration::from_secs(10);

    /// What is wrong, if anything.
    pub fn problem(&self) -> Option<String> {
        match &*self.0.lock() {
            State::Working { since, allowed } => (since.elapsed() > *allowed)
                .then(|| format!("stalled: no progress for {} s", since.elapsed().as_secs())),
            State::Failing(problem) => Some(problem.clone()),
        }
    }

    /// Records that work was done, or that there is none to do.
    pub fn beat(&self) {
        self.beat_within(Self::STALL);
    }

    /// Like [`beat`](Self::beat), where the next may take longer.
    pub fn beat_within(&self, allowed: Duration) {
        *self.0.lock() = State::Working { since: Instant::now(), allowed };
    }

    /// Records a problem, which stands until the next beat.
    pub fn fail(&self, problem: impl Into<String>) {
        *self.0.lock() = State::Failing(problem.into());
    }
}
