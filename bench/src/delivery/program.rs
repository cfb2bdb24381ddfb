//! The `evenkeel` binary that was built beside this one, on its default settings.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};
use evenkeel_servers::{Daemon, Run, Scratch};

pub(super) fn migrate(url: &str) -> Result<()> {
    evenkeel("migrate", url)?.run().map(drop)
}

/// Starts a command that keeps running, with `settings` as its `evenkeel.toml`.
pub(super) fn start(command: &str, url: &str, brokers: &str, settings: &str) -> Result<Daemon> {
    let scratch = Scratch::new(command)?;
    let mut program = evenkeel(command, url)?;
    program.args(["--brokers", brokers, "--config"]).arg(scratch.write("evenkeel.toml", settings)?);
    let mut daemon = Daemon::new(scratch, program);
    daemon.start()?;
    Ok(daemon)
}

fn evenkeel(command: &str, url: &str) -> Result<Command> {
    let binary = env::current_exe()?.with_file_name("evenkeel");
    ensure!(binary.exists(), "{} is missing; `cargo xtask bench` builds it", binary.display());
    let mut program = Command::new(binary);
    program.args([command, "--database-url", url]);
    Ok(program)
}
