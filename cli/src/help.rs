//! The examples under each command's `--help`, and completions for shells.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::Cli;

/// A line is shown under the command that it names.
const EXAMPLES: &str = "\
demo
demo --once --database-url postgres://localhost/demo --brokers localhost:9092
migrate --database-url postgres://owner@db/shop --grant shop_app
migrate --database-url postgres:// --print
relay --brokers localhost:9092 --listen 127.0.0.1:9464
consume
consume billing --brokers localhost:9092
serve --config /etc/evenkeel/evenkeel.toml
status --format json
doctor
messages list --status failed
messages retry --topic orders
messages replay --topic orders --since 2h
consumers resume billing --topic orders --replayed
consumers rename billing invoicing
consumers add statistics
dead-letters list --consumer billing
dead-letters retry --consumer billing
diff ours.csv theirs.csv --key id --field amount:decimal
diff 'postgres://app@db/shop#payments' bill.csv --key id --right 'columns.id=Order No'
preview statement.xml --preset camt053
reconcile payments --dry-run
reconcile payments --date 2027-01-31
reconcile payments --key 1042
runs list --job payments
discrepancies list --job payments --status open
discrepancies ignore 17 --reason 'a test payment'
compensations list --status proposed
compensations approve 4
compensations run
transactions list --status stuck
transactions retry order-7
users add ada --role approver --password-stdin
users token ada
audit list --actor ada --since 7d
shards status
shards move 0-63 --to b
shards rebalance --dry-run
shards rebalance --drain a --batch 8
id ulid -n 3
id snowflake
completions bash";

const FIRST_STEPS: &str = "\
Start with `evenkeel demo`, which needs no server. `evenkeel COMMAND --help` has examples.";

/// The command line, with its examples.
pub(crate) fn command() -> Command {
    Cli::command().after_help(FIRST_STEPS).mut_subcommands(|command| {
        let lines: String = examples(command.get_name()).map(|line| format!("\n  evenkeel {line}")).collect();
        command.after_help(format!("Examples:{lines}"))
    })
}

fn examples(command: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.lines().filter(move |line| line.split(' ').next() == Some(command))
}

pub(crate) fn print_completions(shell: Shell) -> Result<()> {
    // The generator panics if its output is closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "evenkeel", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        for name in command().get_subcommands().map(Command::get_name) {
            assert!(examples(name).next().is_some(), "{name} has no example");
        }
        for line in EXAMPLES.lines() {
            let words = shlex::split(&format!("evenkeel {line}")).unwrap();
            command().try_get_matches_from(words).unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }
}
