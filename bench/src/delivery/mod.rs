//! The delivery benchmark: each scenario's contenders run in turn, on the same servers, for some rounds.

mod arrivals;
mod consume;
mod debezium;
mod drain;
mod effects;
mod enqueue;
mod latency;
mod program;
mod relay;
mod scenarios;
mod testbed;
mod topics;
pub(crate) mod usage;
mod usual_loop;
mod workload;
mod writers;

use std::iter;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser};

use self::scenarios::{Scenario, Trial};
use self::testbed::Testbed;
use crate::report::{Figures, Table, rounded};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Scenarios, or groups of them
    #[arg(default_value = "targets", value_parser = names())]
    scenarios: Vec<String>,
    /// How often each contender runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Multiplies every count of messages and every duration
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Leaves out Debezium and the usual consumer loop
    #[arg(long)]
    no_peers: bool,
    /// The limit on Debezium's heap, as for -Xmx
    #[arg(long, default_value = "2g")]
    debezium_heap: String,
}

fn groups() -> [(&'static str, Vec<Scenario>); 2] {
    [("targets", scenarios::targets()), ("shapes", scenarios::shapes())]
}

fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(groups().into_iter().flat_map(|(group, scenarios)| {
        let heading =
            PossibleValue::new(group).help(format!("The {} scenarios that follow", scenarios.len()));
        iter::once(heading).chain(scenarios.into_iter().map(|it| PossibleValue::new(it.name).help(it.about)))
    }))
}

impl Options {
    fn chosen(&self) -> Vec<Scenario> {
        let named = |name| self.scenarios.iter().any(|chosen| chosen == name);
        let mut chosen = Vec::new();
        for (group, scenarios) in groups() {
            chosen.extend(scenarios.into_iter().filter(|scenario| named(group) || named(scenario.name)));
        }
        for scenario in &mut chosen {
            scenario.contenders.retain(|(_, trial)| !(self.no_peers && trial.is_peer()));
        }
        chosen
    }
}

#[tokio::main]
pub(crate) async fn run(options: Options) -> Result<()> {
    let scenarios = options.chosen();
    let mut testbed = Testbed::start(options.scale, options.debezium_heap).await?;
    println!("{}\nRounds: {}. Scale: {}.", testbed.describe().await?, options.rounds, options.scale);

    let needs_debezium = scenarios.iter().flat_map(|it| &it.contenders).any(|(_, trial)| trial.is_debezium());
    for trial in scenarios::warm_up().into_iter().filter(|trial| needs_debezium || !trial.is_debezium()) {
        trial.run(&mut testbed).await.context("warming up failed")?;
    }

    // Scenarios share baselines, which are measured once a round.
    let mut measured: Vec<((u32, Trial), Figures)> = Vec::new();
    for Scenario { name, about, contenders } in scenarios {
        let mut table = Table::default();
        for round in 1..=options.rounds {
            for &(contender, trial) in &contenders {
                let run = (if trial.is_repeated() { round } else { 1 }, trial);
                if let Some((_, figures)) = measured.iter().find(|(earlier, _)| *earlier == run) {
                    table.record(contender, figures);
                    continue;
                }
                let (label, start) = (format!("{name}, round {round}, {contender}"), Instant::now());
                let figures = trial.run(&mut testbed).await.with_context(|| format!("{label} failed"))?;
                let values = figures.iter().map(|(unit, value)| format!("{} {unit}", rounded(*value)));
                eprintln!("{label} ({:.0?}): {}", start.elapsed(), Vec::from_iter(values).join("; "));
                table.record(contender, &figures);
                measured.push((run, figures));
            }
        }
        println!("\n## {name}\n\n{about}.\n\n{table}");
    }
    Ok(())
}
