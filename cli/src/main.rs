//! The `evenkeel` command: configuration and wiring.

mod audit;
mod compare;
mod config;
mod consumers;
mod dead_letters;
mod demo;
mod doctor;
mod help;
mod ids;
mod kafka_settings;
mod messages;
mod migrate;
mod monitoring;
mod output;
mod paging;
mod reconcile;
mod selection;
mod services;
mod settings;
mod shard_settings;
mod shards;
mod status;
mod terminal;
mod transactions;
mod users;

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{FromArgMatches, Parser, Subcommand};
use output::Format;
use services::Parts;
use settings::Settings;
use tracing_subscriber::{filter::Targets, prelude::*};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Keeps services and their databases eventually consistent
#[derive(Parser)]
#[command(name = "evenkeel", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command")]
struct Global {
    /// The configuration [default: evenkeel.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The database [default: sqlite:evenkeel.db]
    // Text, since clap would repeat a value that it cannot parse, password and all.
    #[arg(long, global = true, value_name = "URL", env = "EVENKEEL_DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    /// The schema that has evenkeel's tables [default: the connection's]
    #[arg(long, global = true, value_name = "NAME", env = "EVENKEEL_SCHEMA")]
    schema: Option<String>,
    /// Kafka's brokers [default: none, and delivery is local]
    #[arg(long, global = true, value_name = "HOST:PORT", env = "EVENKEEL_BROKERS")]
    brokers: Option<String>,
    /// The shard that `messages` and `dead-letters` look into [default: the database]
    #[arg(long, global = true, value_name = "NAME")]
    shard: Option<String>,
    /// How results are printed
    #[arg(long, global = true, value_enum, default_value_t = Format::Text)]
    format: Format,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a small shop end to end, with faults and drift, and ends in the dashboard
    Demo(demo::Args),
    /// Creates or upgrades evenkeel's tables
    Migrate(migrate::Args),
    /// Publishes the outbox
    Relay(services::Args),
    /// Runs the configured SQL consumers
    Consume {
        /// Only this consumer
        name: Option<String>,
        #[command(flatten)]
        args: services::Args,
    },
    /// Runs all of it: the relay, consumers, schedules, compensations, the coordinator and the dashboard
    Serve(services::Args),
    /// Shows backlogs, failures and leaders
    Status,
    /// Checks the set-up, and names the remedy for each fault
    Doctor,
    /// Looks into the outbox, and retries, discards or replays its messages
    #[command(subcommand)]
    Messages(messages::Command),
    /// Resumes a consumer after a loss, renames it, or says that it is new
    #[command(subcommand)]
    Consumers(consumers::Command),
    /// Looks into what consumers gave up on, and retries or discards it
    #[command(subcommand)]
    DeadLetters(dead_letters::Command),
    /// Compares two sources once, storing nothing
    Diff(Box<compare::DiffArgs>),
    /// Prints every row of a source as it is read
    Preview(Box<compare::PreviewArgs>),
    /// Runs a job, then whatever is due; made for cron
    Reconcile(reconcile::Args),
    /// Looks into past runs
    #[command(subcommand)]
    Runs(reconcile::runs::Command),
    /// Looks into what runs found, and ignores, comments on or assigns it
    #[command(subcommand)]
    Discrepancies(reconcile::discrepancies::Command),
    /// Looks into repairs, decides about them, and makes them
    #[command(subcommand)]
    Compensations(reconcile::compensations::Command),
    /// Looks into sagas and other transactions across services, and steps in when one is stuck
    #[command(subcommand)]
    Transactions(transactions::Command),
    /// Manages users and their API tokens
    #[command(subcommand)]
    Users(users::Command),
    /// Looks into what people did
    #[command(subcommand)]
    Audit(audit::Command),
    /// Shows the bucket map, and moves buckets between shards
    #[command(subcommand)]
    Shards(shards::Command),
    /// Prints new ids, one a line, or skips those that a failover forgot
    Id(ids::Args),
    /// Prints a script that completes commands and flags in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

async fn run(Cli { command, global }: Cli) -> Result<ExitCode> {
    let settings = || Settings::load(&global);
    match command {
        Command::Diff(args) => return compare::diff(*args, &global).await,
        Command::Preview(args) => return compare::preview(*args, &global).await,
        Command::Demo(args) => return demo::run(args, settings()?).await,
        Command::Reconcile(args) => return reconcile::run(args, settings()?).await,
        Command::Doctor => return doctor::run(settings()?).await,
        Command::Shards(command) => return shards::run(command, settings()?).await,
        Command::Runs(command) => reconcile::runs::run(command, settings()?).await?,
        Command::Discrepancies(command) => reconcile::discrepancies::run(command, settings()?).await?,
        Command::Compensations(command) => reconcile::compensations::run(command, settings()?).await?,
        Command::Transactions(command) => transactions::run(command, settings()?).await?,
        Command::Users(command) => users::run(command, settings()?).await?,
        Command::Audit(command) => audit::run(command, settings()?).await?,
        Command::Id(args) => ids::run(args, &global).await?,
        Command::Completions { shell } => help::print_completions(shell)?,
        Command::Migrate(args) => migrate::run(args, settings()?).await?,
        Command::Relay(args) => services::run(Parts::Relay, args, settings()?).await?,
        Command::Consume { name, args } => services::run(Parts::Consumers(name), args, settings()?).await?,
        Command::Serve(args) => services::run(Parts::All, args, settings()?).await?,
        Command::Status => status::run(settings()?).await?,
        Command::Messages(command) => messages::run(command, settings()?).await?,
        Command::Consumers(command) => consumers::run(command, settings()?).await?,
        Command::DeadLetters(command) => dead_letters::run(command, settings()?).await?,
    }
    Ok(ExitCode::SUCCESS)
}

fn start_logging(command: &Command) {
    let default = if matches!(command, Command::Demo(_)) {
        "warn,sqlx=error"
    } else {
        "info,sqlx=error,tokio_cron_scheduler=warn"
    };
    let levels = std::env::var("RUST_LOG").ok().and_then(|levels| levels.parse::<Targets>().ok());
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    tracing_subscriber::registry().with(lines).with(levels.or_else(|| default.parse().ok())).init();
}

fn main() -> ExitCode {
    let cli = Cli::from_arg_matches(&help::command().get_matches()).unwrap_or_else(|error| error.exit());
    start_logging(&cli.command);
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(cli));
        // A call to a broker that is away would keep the process for its whole timeout.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        // The reader has seen enough, as with `| head`.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {}", evenkeel_store::explain(&*error));
        ExitCode::from(2)
    })
}
