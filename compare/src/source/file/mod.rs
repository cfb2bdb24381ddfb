//! Files: found by path or pattern, unpacked, and handed to the reader of their format.

mod delimited;
mod grid;
mod header;
mod json_lines;
mod split;
mod text;
mod unpack;
mod xlsx;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
};

pub(super) use grid::{Cells, misfit};
pub(super) use text::Text;

use super::{Request, Sink, Source, statement};
use crate::{
    Format, Preset, Settings, Variables,
    error::{Error, ErrorKind, Result, invalid},
};

pub(super) struct Files {
    /// Each as a path, and as a pattern in which the variables' values are literal.
    names: Vec<(String, String)>,
    settings: Arc<Settings>,
}

/// One file that is being read.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    pub name: &'a str,
    pub settings: &'a Settings,
    pub request: &'a Request,
}

impl Files {
    pub(super) fn new(settings: &Arc<Settings>, variables: &Variables) -> Result<Self> {
        let name = |template: &String| {
            // It would otherwise be repeated, password and all, as a file that does not exist.
            if template.contains("://") {
                return Err(invalid!("`file` takes a path; a URL goes in `database` or `url`"));
            }
            if std::path::Path::new(template).exists() {
                return Ok((template.clone(), glob::Pattern::escape(template)));
            }
            Ok((variables.fill(template, str::to_owned)?, variables.fill(template, glob::Pattern::escape)?))
        };
        Ok(Self { names: settings.file.iter().map(name).collect::<Result<_>>()?, settings: settings.clone() })
    }

    pub(super) fn paths(&self) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for (path, pattern) in &self.names {
            let before = paths.len();
            if std::fs::exists(path).map_err(|error| unreadable(path, &error))? {
                paths.push(path.into());
                continue;
            }
            // As in a shell, a wildcard does not match hidden files.
            let options =
                glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
            for found in glob::glob_with(pattern, options).into_iter().flatten() {
                paths.push(found.map_err(|error| unreadable(path, error.error()))?);
            }
            if paths.len() == before {
                return Err(Error::new(
                    ErrorKind::Missing,
                    format!("there is no file {path}; check the path"),
                ));
            }
        }
        Ok(paths)
    }
}

impl Source for Files {
    fn read(&self, request: &Request, sink: &mut dyn Sink) -> Result<()> {
        let paths = self.paths()?;
        request
            .gauge
            .total
            .store(paths.iter().flat_map(std::fs::metadata).map(|file| file.len()).sum(), Relaxed);
        paths.iter().try_for_each(|path| {
            unpack::open(
                path,
                Reading { name: &path.to_string_lossy(), settings: &self.settings, request },
                sink,
            )
        })
    }
}

impl Reading<'_> {
    /// Reads a file that is neither an archive nor a workbook.
    fn plain(self, bytes: &mut dyn io::BufRead, sink: &mut dyn Sink) -> Result<()> {
        let by_extension =
            if self.has_extension(&["jsonl", "ndjson", "json"]) { Format::Jsonl } else { Format::Csv };
        match (self.settings.preset, self.settings.format.unwrap_or(by_extension)) {
            (Some(Preset::Camt053), _) => statement::camt053::read(self, bytes, sink),
            (Some(Preset::Mt940), _) => statement::mt940::read(self, Text::new(self, bytes)?, sink),
            (None, Format::Jsonl) => json_lines::read(self, Text::new(self, bytes)?, sink),
            (_, Format::Xlsx) => Err(invalid!("{} is not an xlsx workbook", self.name)),
            (None, _)
                if self.settings.format.is_none() && self.has_extension(&["xml", "sta", "mt940", "940"]) =>
            {
                Err(invalid!("{} looks like a bank statement", self.name)
                    .set("preset", "to \"camt053\" or \"mt940\""))
            }
            _ => delimited::read(self, Text::new(self, bytes)?, sink),
        }
    }

    fn has_extension(self, extensions: &[&str]) -> bool {
        let name = self.name.to_ascii_lowercase();
        name.trim_end_matches(".gz")
            .rsplit_once('.')
            .is_some_and(|(_, extension)| extensions.contains(&extension))
    }

    pub(super) fn failed(self, error: io::Error) -> Error {
        error.downcast().map_or_else(|error| unreadable(self.name, &error), |ours: Error| ours.at(self.name))
    }
}

fn unreadable(name: &str, error: &io::Error) -> Error {
    use io::ErrorKind::*;
    match error.kind() {
        UnexpectedEof | InvalidData | InvalidInput => {
            invalid!("{name} is damaged or cut off ({error}); fetch it again")
        }
        IsADirectory => invalid!("{name} is a folder; name the files in it, as in '{name}/*.csv'"),
        _ => Error::unavailable(format!("cannot read {name}: {error}")),
    }
}
