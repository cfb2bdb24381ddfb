//! The comparison benchmark: `evenkeel diff` and its peers run in turn on the same data, for some rounds.
//!
//! A run counts only if it reports exactly the keys that were made to differ.

mod contender;
mod data;
mod scenarios;
mod stage;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser};

pub(crate) use self::{
    data::{Data, Layout, Version},
    stage::{Place, Stage},
};
use crate::report::{Table, rounded};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The scenarios to run. By default, all
    #[arg(value_parser = names())]
    scenarios: Vec<String>,
    /// How often each contender runs. With 0, the data is only prepared
    #[arg(long, default_value_t = 3)]
    rounds: u32,
    /// Rows on each side
    #[arg(long, default_value_t = 5_000_000)]
    rows: u64,
    /// Keeps the files and the peers here, for later runs
    #[arg(long)]
    folder: Option<PathBuf>,
    /// Leaves out DuckDB and reladiff
    #[arg(long)]
    no_peers: bool,
}

fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(
        scenarios::all(1).into_iter().map(|it| PossibleValue::new(it.name).help(it.about)),
    )
}

#[tokio::main]
pub(crate) async fn run(options: Options) -> Result<()> {
    let mut stage = Stage::new(options.folder)?;
    println!("Rows a side: {}. Rounds: {}.", options.rows, options.rounds);
    for mut scenario in scenarios::all(options.rows) {
        if !options.scenarios.is_empty() && !options.scenarios.iter().any(|name| name == scenario.name) {
            continue;
        }
        scenario.contenders.retain(|(_, contender)| !(options.no_peers && contender.is_peer()));
        let mut commands = Vec::new();
        for (_, contender) in &scenario.contenders {
            commands.push(contender.command(&mut stage).await?);
        }
        let mut table = Table::default();
        for round in 1..=options.rounds {
            for ((name, contender), command) in scenario.contenders.iter().zip(&mut commands) {
                let label = format!("{}, round {round}, {name}", scenario.name);
                let figures =
                    contender.measure(command, &stage).with_context(|| format!("{label} failed"))?;
                let values = figures.iter().map(|(unit, value)| format!("{} {unit}", rounded(*value)));
                eprintln!("{label}: {}", Vec::from_iter(values).join("; "));
                table.record(name, &figures);
            }
        }
        println!("\n## {}\n\n{}.\n\n{table}", scenario.name, scenario.about);
    }
    Ok(())
}
