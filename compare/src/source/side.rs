//! A source together with the settings that shape its rows.

use std::{fmt, path::PathBuf, sync::Arc};

use evenkeel_store::DatabaseUrl;

use super::{Source, database::Database, file::Files, http::Api};
use crate::{
    Settings, Variables,
    engine::filter::Filter,
    error::{Result, invalid},
};

/// One side of a comparison. It holds no connection, and can be compared any number of times.
#[derive(Clone)]
pub struct Side {
    pub(crate) source: Arc<dyn Source>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) filter: Option<Arc<Filter>>,
    pub(super) variables: Variables,
}

impl Side {
    /// The side that the settings describe. Nothing is read yet.
    pub fn new(settings: Settings, variables: &Variables) -> Result<Self> {
        let settings = Arc::new(settings);
        let databases = u8::from(settings.database.is_some()) + u8::from(!settings.shards.is_empty());
        let source: Arc<dyn Source> = match (databases, settings.file.is_empty(), &settings.url) {
            (1, true, None) => Arc::new(Database::new(&settings, variables)?),
            (0, false, None) => Arc::new(Files::new(&settings, variables)?),
            (0, true, Some(url)) => Arc::new(Api::new(url, &settings, variables)?),
            _ => {
                return Err(invalid!("a source needs exactly one of `database`, `shards`, `file` and `url`"));
            }
        };
        refuse_stray(&settings)?;
        Self::assemble(source, settings, variables)
    }

    /// A whole table.
    pub fn table(database: DatabaseUrl, table: impl Into<String>) -> Result<Self> {
        let settings =
            Settings { database: Some(database), table: Some(table.into()), ..Settings::default() };
        Self::new(settings, &Variables::default())
    }

    /// The rows of a query that takes no arguments.
    pub fn query(database: DatabaseUrl, query: impl Into<String>) -> Result<Self> {
        let settings =
            Settings { database: Some(database), query: Some(query.into()), ..Settings::default() };
        Self::new(settings, &Variables::default())
    }

    /// A file, or all those that match a glob pattern.
    pub fn file(path: impl Into<String>) -> Result<Self> {
        Self::new(Settings { file: vec![path.into()], ..Settings::default() }, &Variables::default())
    }

    /// Your own source. The settings for notation and for fields apply to it as to any other.
    pub fn custom(source: impl Source, settings: Settings) -> Result<Self> {
        Self::assemble(Arc::new(source), Arc::new(settings), &Variables::default())
    }

    /// The files that it would read now. A side of another kind has none.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        Files::new(&self.settings, &self.variables)?.paths()
    }

    fn assemble(source: Arc<dyn Source>, settings: Arc<Settings>, variables: &Variables) -> Result<Self> {
        let filter =
            settings.filter.as_ref().map(|text| Filter::new(text, &settings, variables)).transpose()?;
        Ok(Self { source, settings, filter: filter.map(Arc::new), variables: variables.clone() })
    }
}

/// A setting for another kind of source would do nothing, which its author does not expect.
fn refuse_stray(settings: &Settings) -> Result<()> {
    let (database, file, url) =
        (settings.dialect().is_some(), !settings.file.is_empty(), settings.url.is_some());
    let rules = [
        ("table", settings.table.is_some(), "database", database),
        ("query", settings.query.is_some(), "database", database),
        ("replica", !settings.replica.is_empty(), "database", database),
        ("max_lag", settings.max_lag.is_some(), "replica", !settings.replica.is_empty()),
        ("args", !settings.args.is_empty(), "query", settings.query.is_some()),
        ("lookup", settings.lookup.is_some(), "database` or `url", !file),
        ("fetch", !settings.fetch.is_empty(), "file", file),
        ("preset", settings.preset.is_some(), "file", file),
        ("format", settings.format.is_some(), "file", file),
        ("encoding", settings.encoding.is_some(), "file", file),
        ("delimiter", settings.delimiter.is_some(), "file", file),
        ("header_line", settings.header_line.is_some(), "file", file),
        ("footer_rows", settings.footer_rows > 0, "file", file),
        ("sheet", settings.sheet.is_some(), "file", file),
        ("entry", settings.entry.is_some(), "file", file),
        ("headers", !settings.headers.is_empty(), "url", url),
        ("records", settings.records.is_some(), "url", url),
    ];
    match rules.iter().find(|(_, set, _, applies)| *set && !applies) {
        Some((name, _, needs, _)) => Err(invalid!("`{name}` applies only to a source with `{needs}`")),
        None => Ok(()),
    }
}

impl fmt::Debug for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Side").field("settings", &self.settings).finish_non_exhaustive()
    }
}
