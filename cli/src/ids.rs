//! `evenkeel id`.

use std::{
    fmt::Display,
    io::{self, BufWriter, Stdout, Write},
};

use anyhow::{Result, ensure};
use evenkeel_idgen::{Counter, Id, Skip, Snowflakes, Space, ulid};
use evenkeel_ops::Act;
use evenkeel_store::Length;
use serde_json::json;

use crate::{Global, output::Format, settings::Settings, users};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    kind: Kind,
    /// How many
    #[arg(short = 'n', long, global = true, value_name = "N", default_value_t = 1)]
    count: u64,
}

#[derive(clap::Subcommand)]
enum Kind {
    /// ULIDs, which need no database
    Ulid,
    /// Time-based 64-bit ids, under a worker number that is leased from the database
    Snowflake {
        /// The space within which they are unique
        #[arg(long, value_name = "NAME", default_value = "default")]
        space: String,
        /// The business code that they carry
        #[arg(long, value_name = "CODE", default_value_t = 0)]
        business: u16,
        /// Prints what this id says, in place of new ones
        #[arg(long, value_name = "ID", conflicts_with = "business")]
        decode: Option<Id>,
    },
    /// Consecutive numbers from a counter in the database
    Segment {
        /// The counter, which its first use creates
        #[arg(long, value_name = "NAME", default_value = "default")]
        counter: String,
        /// The lowest number to give out. A counter never moves back
        #[arg(long, value_name = "N", default_value_t = 1)]
        start: i64,
    },
    /// After a restore or a failover that lost commits, passes over the ids that those may have reserved
    Skip {
        /// How far every counter moves: more than any can have given out in the time that was lost
        #[arg(long, value_name = "N", default_value_t = Skip::BY)]
        by: u64,
        /// The longest lease of any generator of time-based ids [default: 30s]
        #[arg(long, value_name = "LENGTH")]
        lease: Option<Length>,
    },
}

pub(crate) async fn run(Args { kind, count }: Args, global: &Global) -> Result<()> {
    let format = global.format.without_csv()?;
    let mut lines = Lines { out: BufWriter::with_capacity(64 << 10, io::stdout()), format };
    let database = async || Settings::load(global)?.checked_database().await;
    match kind {
        Kind::Ulid => (0..count).try_for_each(|_| lines.print(ulid()))?,
        Kind::Snowflake { space: name, business, decode } => {
            let space = Space::new(database().await?).named(&name);
            if let Some(id) = decode {
                ensure!(
                    space.exists().await?,
                    "this database has no space named {name:?}, so its layout is not known"
                );
                let parts = space.current_layout().await?.decode(id)?;
                let (time, business, worker, counter) =
                    (parts.time, parts.business, parts.worker, parts.counter);
                let text = format!("{time:.3}, business {business}, worker {worker}, counter {counter}");
                return format.print(&parts, text);
            }
            let ids = space.snowflakes().await?;
            let printed = print_snowflakes(&ids, business, count, &mut lines).await;
            // Also after an error, or a loop in a shell would use up the worker numbers.
            ids.close().await;
            printed?;
        }
        Kind::Segment { counter, start } => {
            let counter = Counter::new(database().await?, &counter).start(start);
            counter.reserve(count).await?.try_for_each(|id| lines.print(id))?;
        }
        Kind::Skip { by, lease } => {
            let database = database().await?;
            let operator = users::operator(&database).await?;
            let act = Act::new(&operator, "ids.skip", "ids").after(json!({ "by": by }));
            act.record(&mut database.session().await?).await?;
            let skip = Skip::new(database).by(by);
            let skipped = lease.iter().fold(skip, |skip, lease| skip.lease(lease.0)).run().await?;
            let counters =
                skipped.counters.iter().map(|(name, next)| format!("counter {name} goes on at {next}"));
            let spaces =
                skipped.spaces.iter().map(|name| format!("space {name} goes on at {:.3}", skipped.time));
            let text: Vec<_> = counters.chain(spaces).collect();
            let text = if text.is_empty() {
                "this database has no counter and no space".into()
            } else {
                text.join("\n")
            };
            return format.print(&skipped, text);
        }
    }
    Ok(lines.out.flush()?)
}

async fn print_snowflakes(ids: &Snowflakes, business: u16, count: u64, lines: &mut Lines) -> Result<()> {
    let ids = ids.business(business)?;
    for _ in 0..count {
        lines.print(ids.next().await?)?;
    }
    Ok(())
}

struct Lines {
    out: BufWriter<Stdout>,
    format: Format,
}

impl Lines {
    fn print(&mut self, id: impl Display) -> io::Result<()> {
        match self.format {
            Format::Json => writeln!(self.out, r#"{{"id":"{id}"}}"#),
            _ => writeln!(self.out, "{id}"),
        }
    }
}
