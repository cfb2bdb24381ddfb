//! Clients that repeat a call.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use tokio_util::sync::CancellationToken;

use crate::report::Figures;

/// Has clients repeat a call until `stop`, and returns how long each call took, in order of length.
pub(crate) async fn load(
    clients: usize,
    stop: &CancellationToken,
    call: impl AsyncFn() -> Result<()>,
) -> Result<Vec<Duration>> {
    let client = async |_| {
        let mut times = Vec::new();
        while !stop.is_cancelled() {
            let started = Instant::now();
            call().await?;
            times.push(started.elapsed());
        }
        anyhow::Ok(times)
    };
    let mut times = try_join_all((0..clients).map(client)).await?.concat();
    ensure!(!times.is_empty(), "no call ended");
    times.sort_unstable();
    Ok(times)
}

pub(crate) async fn timed(
    clients: usize,
    seconds: f64,
    call: impl AsyncFn() -> Result<()>,
) -> Result<Figures> {
    let (stop, started) = (CancellationToken::new(), Instant::now());
    let end = async {
        tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
        stop.cancel();
    };
    let times = tokio::join!(load(clients, &stop, call), end).0?;
    let rate = times.len() as f64 / started.elapsed().as_secs_f64();
    Ok(vec![("calls/s", rate), ("median, ms", millis(times[times.len() / 2]))])
}

pub(crate) fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}
