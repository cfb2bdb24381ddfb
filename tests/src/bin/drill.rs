//! The failover drill. It exits with 1 if a fault did not go as `docs/failover.md` says.

use std::{env, fs, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use evenkeel_tests::drill::{self, FAULTS, Verdict, sandbox};

/// Builds deploy/failover/ in namespaces of its own, and plays faults on it under load
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Args {
    /// By their numbers in docs/failover.md [default: all]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=FAULTS.len() as i64))]
    faults: Vec<u8>,
    /// In place of the default of `evenkeel id skip --by`. With 0, fault 10 should fail
    #[arg(long, value_name = "N", global = true)]
    skip_ids_by: Option<u64>,
    #[command(subcommand)]
    part: Option<Part>,
}

/// What the drill runs inside its namespaces.
#[derive(clap::Subcommand)]
enum Part {
    #[command(hide = true)]
    Play { fault: usize, logs: PathBuf },
    #[command(hide = true)]
    Write { url: String, topic: String },
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let Args { faults, skip_ids_by, part } = Args::parse();
    let passed = match part {
        None => play_each(faults, skip_ids_by)?,
        Some(Part::Write { url, topic }) => drill::write(&url, topic).await.map(|()| true)?,
        Some(Part::Play { fault: number, logs }) => {
            let (fault, mut passed) = (&FAULTS[number - 1], false);
            let report = |verdict: Verdict| {
                println!("| {number} | {} | {verdict} |", fault.name);
                verdict.failures.iter().for_each(|failure| eprintln!("    {failure}"));
                passed = verdict.failures.is_empty();
            };
            drill::play(fault, &logs, skip_ids_by, report).await?;
            passed
        }
    };
    Ok(ExitCode::from(u8::from(!passed)))
}

fn play_each(mut faults: Vec<u8>, skip_ids_by: Option<u64>) -> Result<bool> {
    sandbox::prepare()?;
    if faults.is_empty() {
        faults.extend(1..=FAULTS.len() as u8);
    }
    println!("{}", Verdict::HEADING);
    let mut passed = true;
    for fault in faults.iter().map(u8::to_string) {
        let logs = env::current_exe()?.with_file_name("drill-logs").join(&fault);
        let _ = fs::remove_dir_all(&logs);
        fs::create_dir_all(&logs)?;
        let mut play = sandbox::command()?;
        play.args(["play", &fault]).arg(&logs).args(skip_ids_by.map(|by| format!("--skip-ids-by={by}")));
        if !play.status()?.success() {
            eprintln!("Fault {fault} failed. The logs are in {}", logs.display());
            passed = false;
        }
    }
    Ok(passed)
}
