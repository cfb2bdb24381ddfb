//! Measures evenkeel against its peers on real servers. Run it with `cargo xtask bench`.

mod compare;
mod coordinate;
mod delivery;
mod features;
mod load;
mod reconcile;
mod report;
mod request_path;
mod shards;
mod store;

use anyhow::Result;
use clap::Parser;

/// Measures evenkeel against its peers on real servers
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
enum Benchmark {
    /// The outbox, the relay and the consumer, against Debezium and the usual consumer loop
    Delivery(delivery::Options),
    /// The library's features on each database, against a plain transaction
    Features(features::Options),
    /// `evenkeel reconcile`, against the bare comparison
    Reconcile(reconcile::Options),
    /// The dashboard's pages, the API and the commands, over a large database
    Dashboard(reconcile::pages::Options),
    /// `evenkeel diff`, against DuckDB and reladiff
    Compare(compare::Options),
    /// Ids, the cache and the buffer, against the `ulid` crate, moka and writing directly
    #[command(subcommand)]
    RequestPath(request_path::Part),
    /// Sagas over HTTP, against dtmrs
    Coordinator(coordinate::Options),
    /// Routing, merged reads and bucket moves, against one database and no router
    Shards(shards::Options),
}

fn main() -> Result<()> {
    match Benchmark::parse() {
        Benchmark::Delivery(options) => delivery::run(options),
        Benchmark::Features(options) => features::run(options),
        Benchmark::Reconcile(options) => reconcile::run(options),
        Benchmark::Dashboard(options) => reconcile::pages::run(options),
        Benchmark::Compare(options) => compare::run(options),
        Benchmark::RequestPath(part) => request_path::run(part),
        Benchmark::Coordinator(options) => coordinate::run(options),
        Benchmark::Shards(options) => shards::run(options),
    }
}
