//! A monotonic clock that is cheap enough to read on every hit.

use std::time::Duration;

/// The most that a reading lags behind: one tick of the slowest kernel timer.
pub(crate) const LAG: Duration = Duration::from_millis(10);

/// Milliseconds since some fixed moment.
#[cfg(target_os = "linux")]
#[inline]
pub(crate) fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn now() -> u64 {
    static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
    START.elapsed().as_millis() as u64
}
