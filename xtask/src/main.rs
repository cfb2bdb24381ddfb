//! `cargo xtask`: runs the tests and the benchmarks against real servers.

mod features;

use std::any::Any;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use evenkeel_servers::{Flavor, Kafka, MySql, Postgres, install, shared};

const USAGE: &str = "usage: cargo xtask COMMAND

  test [ARGS]     Start the servers and run `cargo test --workspace ARGS`
  bench [ARGS]    Build for release and run a benchmark; `bench --help` lists them
  features        Check that the crates build with each database alone
  drill [FAULTS]  Build deploy/failover/ in network namespaces and play its faults; needs root
  servers         Start the servers, print the variables that name them, and wait
  prerequisites   Install what the build needs";

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.split_first().map(|(command, rest)| (command.as_str(), rest)) {
        Some(("test", rest)) => test(rest),
        Some(("bench", rest)) => bench(rest),
        Some(("features", [])) => features::check().map(|()| ExitCode::SUCCESS),
        Some(("drill", rest)) => drill(rest),
        Some(("servers", [])) => serve(),
        Some(("prerequisites", [])) => install::build_prerequisites().map(|()| ExitCode::SUCCESS),
        _ => bail!(USAGE),
    }
}

fn test(arguments: &[String]) -> Result<ExitCode> {
    install::build_prerequisites()?;
    let servers = start_servers()?;
    let variables = servers.iter().map(|server| (server.variable, &server.address));
    exit_code(cargo().args(["test", "--workspace"]).args(arguments).envs(variables))
}

fn bench(arguments: &[String]) -> Result<ExitCode> {
    install::build_prerequisites()?;
    let built = exit_code(cargo().args(["build", "--release", "-p", "evenkeel", "-p", "evenkeel-bench"]))?;
    if built != ExitCode::SUCCESS {
        return Ok(built);
    }
    let benchmark = env::current_exe()?.with_file_name("../release/evenkeel-bench");
    exit_code(Command::new(benchmark).args(arguments))
}

fn drill(arguments: &[String]) -> Result<ExitCode> {
    install::build_prerequisites()?;
    let built = exit_code(cargo().args(["build", "--workspace", "--bin", "evenkeel", "--bin", "drill"]))?;
    if built != ExitCode::SUCCESS {
        return Ok(built);
    }
    // In this process's place, so that whatever ends this one ends the drill.
    Err(Command::new(env::current_exe()?.with_file_name("drill")).args(arguments).exec().into())
}

fn cargo() -> Command {
    let mut cargo = Command::new("cargo");
    // These describe xtask itself. Build scripts that watch them would run again after every plain build.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

fn exit_code(command: &mut Command) -> Result<ExitCode> {
    let status =
        command.status().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}

fn serve() -> Result<ExitCode> {
    let servers = start_servers()?;
    for Server { variable, address, .. } in &servers {
        println!("export {variable}='{address}'");
    }
    eprintln!("The servers are running. Ctrl-C stops them and removes their data.");
    loop {
        thread::park();
    }
}

/// A running server's address, and the value that keeps it running.
type Started = (String, Box<dyn Any + Send>);

struct Server {
    variable: &'static str,
    address: String,
    _running: Box<dyn Any + Send>,
}

/// Starts, in parallel, each shared server that the environment does not name. No test crashes these, so
/// they need not wait for the disk.
fn start_servers() -> Result<Vec<Server>> {
    type Start = fn() -> Result<Started>;
    let servers: [(&str, Start); 4] = [
        (shared::POSTGRES, postgres),
        (shared::MYSQL, || mysql(Flavor::MySql)),
        (shared::MARIADB, || mysql(Flavor::MariaDb)),
        (shared::KAFKA, kafka),
    ];
    let starting = servers.map(|(variable, start)| {
        thread::spawn(move || {
            let (address, running) = match env::var(variable) {
                Ok(address) => (address, Box::new(()) as _),
                Err(_) => {
                    start().with_context(|| format!("cannot start a server; {variable} can name one"))?
                }
            };
            Ok(Server { variable, address, _running: running })
        })
    });
    starting.map(|thread| thread.join().expect("starting a server does not panic")).into_iter().collect()
}

fn postgres() -> Result<Started> {
    let server = Postgres::start_with(&[("fsync", "off")])?;
    Ok((server.url(), Box::new(server)))
}

fn mysql(flavor: Flavor) -> Result<Started> {
    let server = MySql::start_with(flavor, &[("innodb_flush_log_at_trx_commit", "2"), ("sync_binlog", "0")])?;
    Ok((server.url(), Box::new(server)))
}

fn kafka() -> Result<Started> {
    let server = Kafka::start()?;
    Ok((server.brokers(), Box::new(server)))
}
