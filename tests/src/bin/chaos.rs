//! A long chaos run on servers of its own. It exits with 1 if a promise was broken.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use clap::Parser;
use evenkeel_servers::{Flavor, Kafka, MySql, Postgres};
use evenkeel_tests::{
    Db, Server, Topic,
    chaos::{self, Fault, Plan, Restart, checker::Violations},
};

#[derive(Parser)]
struct Args {
    /// postgres, mysql or mariadb
    server: Server,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value_t = 1_000_000)]
    messages: u64,
    #[arg(long, default_value_t = 200)]
    faults: u64,
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let Args { server, seed, messages, faults } = Args::parse();
    let (url, mut database): (_, Box<dyn Restart>) = match server {
        Server::Postgres => Postgres::start().map(|server| (server.url(), Box::new(server) as _))?,
        Server::MySql => MySql::start(Flavor::MySql).map(|server| (server.url(), Box::new(server) as _))?,
        Server::MariaDb => {
            MySql::start(Flavor::MariaDb).map(|server| (server.url(), Box::new(server) as _))?
        }
        Server::Sqlite => anyhow::bail!("SQLite has no server to restart; its run is among the tests"),
    };
    let mut kafka = Kafka::start()?;
    let (db, topic) = (Db::on(&url).await, Topic::missing(&kafka.brokers(), 6).create(&[]).await);
    // Restarts take long, so they are one fault in twenty. A loss has the whole topic replayed, and is as rare.
    let often = [&Fault::OF_PROCESSES[..], &Fault::KILLS, &[Fault::CutConnections; 3]].concat();
    let kinds = [&often.repeat(8)[..], &Fault::OF_THE_REST.repeat(2), &Fault::LOSSES].concat();
    let plan = Plan { seed, messages, keys: 1000, faults, kinds, patience: Duration::from_secs(90) };

    let started = Instant::now();
    let outcome = chaos::run(&plan, &db, &topic, Some([&mut *database, &mut kafka])).await;
    println!("{server:?}, seed {seed}, {} s: {outcome:#?}", started.elapsed().as_secs());
    Ok(ExitCode::from(u8::from(outcome.violations != Violations::default())))
}
