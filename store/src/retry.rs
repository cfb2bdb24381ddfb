//! Which failures are tried again, and when.

use std::time::Duration;

use crate::Error;

/// What a failure says about trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A server cannot serve anyone. Wait, and blame no message.
    Outage,
    /// Transactions got in each other's way. Try again at once, and blame no message.
    Contention,
    /// It may work later.
    Transient,
    /// It will fail in the same way again.
    Permanent,
}

impl Cause {
    /// Sorts a driver's error.
    pub fn of(error: &sqlx::Error) -> Self {
        use sqlx::Error as E;
        let refusal = match error {
            E::Database(refusal) => refusal,
            E::Io(_) | E::Tls(_) | E::Protocol(_) | E::PoolTimedOut | E::PoolClosed | E::WorkerCrashed => {
                return Self::Outage;
            }
            _ => return Self::Transient,
        };
        let code = refusal.code().unwrap_or_default();
        #[cfg(feature = "sqlite")]
        if refusal.try_downcast_ref::<sqlx::sqlite::SqliteError>().is_some() {
            return match code.parse().map(|extended: u32| extended & 0xff) {
                Ok(5 | 6) => Self::Contention,        // busy, locked
                Ok(8 | 10 | 13 | 14) => Self::Outage, // read-only, I/O, full, cannot open
                _ => Self::Transient,
            };
        }
        #[cfg(feature = "mysql")]
        match refusal.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>().map(|error| error.number()) {
            Some(1020 | 1205) => return Self::Contention, // row changed since read, lock wait
            Some(1021 | 1114 | 1290 | 1836 | 1927 | 4031) => return Self::Outage, // full, read-only, disconnected
            _ => {}
        }
        match code.as_bytes() {
            b"40001" | b"40P01" | b"55P03" => Self::Contention,
            // Read-only, idle too long, connection, resources, system, shutdown.
            b"25006" | b"25P03" | [b'0', b'8', ..] | [b'5', b'3' | b'8', ..] | [b'5', b'7', b'P', ..] => {
                Self::Outage
            }
            [b'2', b'2', ..] => Self::Permanent, // bad data
            _ => Self::Transient,
        }
    }
}

impl Error {
    /// What it says about trying again.
    pub fn cause(&self) -> Cause {
        match self {
            Self::Database(error) => Cause::of(error),
            Self::Unavailable(_) | Self::Fenced(_) => Cause::Outage,
            Self::Setup(_) | Self::Missing(_) | Self::Later(_) => Cause::Transient,
            Self::Invalid(_) | Self::Denied(_) | Self::Conflict(_) | Self::NotRolledBack(_) => {
                Cause::Permanent
            }
        }
    }
}

/// How often something is tried, and how long the waits in between are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPolicy {
    /// After this many failures it is parked for a person.
    pub max_attempts: u32,
    /// The wait after the first failure. It doubles with each further one.
    pub first_delay: Duration,
    /// The longest wait.
    pub max_delay: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            max_attempts: 10,
            first_delay: Duration::from_millis(200),
            max_delay: Duration::from_secs(300),
        }
    }
}

impl RetryPolicy {
    /// The wait after this many failures, or `None` if they are too many.
    pub fn delay(&self, failures: u32) -> Option<Duration> {
        (failures < self.max_attempts).then(|| self.wait(failures))
    }

    /// The wait after this many failures, for what is never given up.
    /// Up to a quarter is taken off at random, so that what failed together does not return together.
    pub fn wait(&self, failures: u32) -> Duration {
        let doubled = self.first_delay.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
        doubled.min(self.max_delay).mul_f64(1.0 - fastrand::f64() / 4.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_cap_and_end_at_the_last_attempt() {
        let policy = RetryPolicy { max_attempts: 100, ..RetryPolicy::default() };
        for failures in 1..100 {
            let full = (0.2 * 2_f64.powi(failures - 1)).min(300.0);
            let delay = policy.delay(failures.cast_unsigned()).unwrap().as_secs_f64();
            assert!((full * 0.749..=full * 1.001).contains(&delay), "{delay} s after {failures} failures");
        }
        assert_eq!(policy.delay(100), None);
    }
}
