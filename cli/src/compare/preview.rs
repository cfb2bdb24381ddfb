//! `evenkeel preview`: prints every row of a source as it is read.

use std::{
    io::{self, BufWriter, Write},
    process::ExitCode,
};

use anyhow::Result;
use evenkeel_compare::{Error, ErrorKind, Seen};

use super::{
    arguments::{SourceArgs, with_flag},
    rows,
};
use crate::{Global, output::Format, terminal};

/// How many rows decide the widths of the columns on a terminal.
const ALIGNED: usize = 200;

#[derive(clap::Args)]
pub(crate) struct PreviewArgs {
    /// A file or a glob pattern, a database URL with #table, or an API's URL
    #[arg(required_unless_present = "settings")]
    source: Option<String>,
    #[command(flatten)]
    sources: SourceArgs,
}

pub(crate) async fn preview(args: PreviewArgs, global: &Global) -> Result<ExitCode> {
    let side = args.sources.side(args.sources.file()?, args.source.as_deref(), &[])?;
    side.fetch().await?;
    let mut printer = Printer {
        format: global.format,
        names: Vec::new(),
        held: Vec::new(),
        out: BufWriter::new(io::stdout()),
    };
    tokio::task::spawn_blocking(move || {
        let mut written = Ok(());
        let read = side.preview(|seen| {
            written = printer.show(seen);
            written.as_ref().copied().map_err(|_| Error::new(ErrorKind::Cancelled, "the output has ended"))
        });
        // The rows before a fault are shown too, since they help to find it.
        let stopped = written.is_err();
        rows::delivered(written.and_then(|()| printer.release()).and_then(|()| printer.out.flush()))?;
        if stopped { Ok(()) } else { read.map_err(with_flag) }
    })
    .await??;
    Ok(ExitCode::SUCCESS)
}

struct Printer {
    format: Format,
    names: Vec<String>,
    /// As text, the rows that wait to be lined up.
    held: Vec<Vec<String>>,
    out: BufWriter<io::Stdout>,
}

impl Printer {
    fn show(&mut self, seen: Seen<'_>) -> io::Result<()> {
        let mut line = String::new();
        match (seen, self.format) {
            (Seen::Note(note), _) => eprintln!("note: {}", terminal::printable(note)),
            (Seen::Columns(names), _) if names == self.names => {}
            (Seen::Columns(names), format) => {
                self.release()?;
                self.names = names.to_vec();
                match format {
                    Format::Text => self.held.push(names.to_vec()),
                    Format::Csv => evenkeel_compare::write_csv(names, &mut line),
                    Format::Json => {}
                }
            }
            (Seen::Row(cells), Format::Text) => {
                if self.held.len() >= ALIGNED {
                    self.release()?;
                    self.held.extend([Vec::new(), self.names.clone()]);
                }
                self.held.push(cells.iter().map(|cell| cell.clone().unwrap_or_default()).collect());
            }
            (Seen::Row(cells), Format::Csv) => {
                evenkeel_compare::write_csv(cells.iter().map(|cell| cell.as_deref().unwrap_or("")), &mut line)
            }
            (Seen::Row(cells), Format::Json) => {
                let mut serializer = serde_json::Serializer::new(&mut self.out);
                serde::Serializer::collect_map(&mut serializer, self.names.iter().zip(cells))?;
                line.push('\n');
            }
        }
        self.out.write_all(line.as_bytes())
    }

    fn release(&mut self) -> io::Result<()> {
        self.out.write_all(terminal::aligned(&std::mem::take(&mut self.held), |_| false).as_bytes())
    }
}
