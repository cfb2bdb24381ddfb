//! What another process has used, as Linux reports it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// The most memory that it has had resident, in MB.
pub(crate) fn peak_memory(process: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.context("the process has no VmHWM")?.trim().parse::<f64>()? * 1024.0 / 1e6)
}

/// The processor time of all its threads.
pub(super) fn processor_time(process: u32) -> Result<Duration> {
    const TICK: Duration = Duration::from_millis(10);
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let (_, after_name) = stat.rsplit_once(") ").context("the process has no name")?;
    let user_and_system = after_name.split(' ').skip(11).take(2).map(str::parse::<u32>);
    Ok(TICK * user_and_system.sum::<Result<u32, _>>()?)
}
