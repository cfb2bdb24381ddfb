//! The benchmarks of the request path. The servers flush to disk as they would in production.

mod gateway;
mod hits;
mod ids;
mod invalidation;
mod outage;

use std::{thread, time::Instant};

use anyhow::Result;
use evenkeel_store::Database;
use tokio::runtime::Handle;

#[derive(clap::Subcommand)]
pub(crate) enum Part {
    /// ULIDs against the `ulid` crate, time-based ids against their ceiling, and segments
    Ids,
    /// A cache hit, against bare moka
    Hits,
    /// The time from a commit until other instances read the new value
    Invalidation,
    /// A gateway whose database stops, with and without the buffer
    Outage(outage::Options),
    #[command(hide = true)]
    Gateway(gateway::Options),
}

#[tokio::main]
pub(crate) async fn run(part: Part) -> Result<()> {
    match part {
        Part::Ids => ids::run().await,
        Part::Hits => hits::run().await,
        Part::Invalidation => invalidation::run().await,
        Part::Outage(options) => outage::run(options).await,
        Part::Gateway(options) => gateway::run(options).await,
    }
}

async fn migrated(url: &str) -> Result<Database> {
    let database = Database::create(&url.parse()?)?;
    database.migrate(None).await?;
    Ok(database)
}

/// Makes this many calls on each of some threads, and returns the nanoseconds that a thread took for one.
fn nanoseconds_each<T>(threads: usize, calls: usize, call: impl AsyncFn(usize) -> T + Sync) -> f64 {
    let (runtime, began) = (Handle::current(), Instant::now());
    let calling = async || {
        for number in 0..calls {
            std::hint::black_box(call(number).await);
        }
    };
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(|| runtime.block_on(calling())))));
    began.elapsed().as_secs_f64() * 1e9 / calls as f64
}

/// The value that this many percent do not exceed.
fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
}
