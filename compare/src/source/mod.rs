//! Where rows come from: the trait, and the sources that come with the crate.

mod database;
mod fetch;
mod file;
mod http;
mod objects;
mod side;
mod statement;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

pub use side::Side;

use crate::{
    Type, Value,
    error::{Error, Result, listed, quoted},
    notation,
    progress::Gauge,
};

/// Anything that yields rows, in any order. It is read once, on a thread of its own, so it may block.
///
/// ```
/// use evenkeel_compare::{Column, Part, Request, Result, Sink, Source, Type, Value};
///
/// struct Balances(Vec<(String, i64)>);
///
/// impl Source for Balances {
///     fn read(&self, _: &Request, sink: &mut dyn Sink) -> Result<()> {
///         let columns = [Column::new("account", Type::Text), Column::new("cents", Type::Integer)];
///         sink.begin(Part::new("balances", columns))?;
///         self.0.iter().try_for_each(|(account, cents)| {
///             sink.row(0, &[Value::from(account.as_str()), Value::from(*cents)])
///         })
///     }
/// }
/// ```
pub trait Source: Send + Sync + 'static {
    /// Gives `sink` every row, or fails. Returning `Ok` after only some rows would report the rest as missing.
    fn read(&self, request: &Request, sink: &mut dyn Sink) -> Result<()>;
}

/// What a [`Source`] gives its rows to. An error from any method must end the reading.
pub trait Sink {
    /// Announces the columns of the rows that follow. A source of several files calls it for each.
    fn begin(&mut self, part: Part) -> Result<Wanted>;

    /// Takes a row. `line` is its line or position in the part, or 0 if it has none.
    fn row(&mut self, line: u64, row: &dyn Row) -> Result<()>;

    /// Tells the user about something that was passed over, such as a title above the header.
    fn note(&mut self, note: String);

    /// Tells the user about a sign that rows may be missing or cut short, although all that is there can be read.
    fn doubt(&mut self, doubt: String) {
        self.note(doubt);
    }
}

/// One row's cells. Only those that are needed are asked for, so a source can decode them on demand.
pub trait Row {
    /// The cell in that column of the [`Part`].
    fn value(&self, column: usize) -> Result<Value<'_>>;

    /// All the cells, if they are at hand as text, and otherwise none. It is only a short cut past [`Row::value`].
    fn texts(&self) -> &[&str] {
        &[]
    }
}

impl Row for Vec<Value<'_>> {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        Ok(self.get(column).map_or(Value::Null, Value::borrowed))
    }
}

impl<const N: usize> Row for [Value<'_>; N] {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        Ok(self.get(column).map_or(Value::Null, Value::borrowed))
    }
}

/// A run of rows with the same columns: a table, a file, an API's records.
#[derive(Clone, Debug)]
pub struct Part {
    pub(crate) name: String,
    pub(crate) columns: Vec<Column>,
    pub(crate) style: Style,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    /// A table: its text is exact.
    Table,
    /// A file of cells, which cannot tell NULL from empty text, and which people pad.
    Cells { commas_likely: bool },
    /// JSON objects: a column that no record has had so far may still come.
    Objects,
}

impl Part {
    /// `name` appears in messages, so it must hold no password.
    pub fn new(name: impl Into<String>, columns: impl IntoIterator<Item = Column>) -> Self {
        Self { name: name.into(), columns: columns.into_iter().collect(), style: Style::Table }
    }

    pub(crate) fn styled(self, style: Style) -> Self {
        Self { style, ..self }
    }

    /// JSON that has no records has no columns to show, and so lacks none.
    pub(crate) fn is_blank(&self) -> bool {
        self.style == Style::Objects && self.columns.is_empty()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|column| column.name.as_str())
    }

    /// The column of that name, or else the only one that differs from it in case or padding.
    pub(crate) fn find(&self, name: &str) -> Result<Option<usize>> {
        let wanted = folded(name);
        let alike = || self.columns.iter().enumerate().filter(|(_, column)| column.folded == wanted);
        let exact = alike().any(|(_, column)| column.name == name);
        let mut found = alike().filter(|(_, column)| !exact || column.name == name).map(|(at, _)| at);
        match (found.next(), found.next()) {
            (Some(_), Some(_)) => Err(Error::invalid(format!(
                "{} has several columns called {}; rename one, or leave it out of the comparison",
                self.name,
                quoted(name)
            ))),
            (first, _) => Ok(first),
        }
    }

    pub(crate) fn lacks(&self, name: &str) -> Error {
        Error::invalid(format!("{} has no column {}, only {}", self.name, quoted(name), listed(self.names())))
    }
}

/// A name without the differences that do not count: case, padding, and how accents are stored.
pub(crate) fn folded(name: &str) -> String {
    notation::tidy(name.trim()).to_lowercase()
}

/// A column of a [`Part`].
#[derive(Clone, Debug)]
pub struct Column {
    pub(crate) name: String,
    pub(crate) folded: String,
    pub(crate) ty: Option<Type>,
    pub(crate) precision: Option<Precision>,
}

impl Column {
    /// A column of that type, or of `None` to take the other side's.
    pub fn new(name: impl Into<String>, ty: impl Into<Option<Type>>) -> Self {
        let name = name.into();
        Self { folded: folded(&name), name, ty: ty.into(), precision: None }
    }

    /// Says that the column rounds what is stored in it.
    pub fn rounded_to(self, precision: impl Into<Option<Precision>>) -> Self {
        Self { precision: precision.into(), ..self }
    }
}

/// How finely a column stores its values. Two values are compared at the coarser of their precisions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// A 32-bit float.
    Single,
    /// A 64-bit float.
    Double,
    /// A time with this many digits of a second.
    Digits(u8),
}

/// What the comparison needs of a [`Part`]. A source may use it to read less, or ignore it.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// The columns that will be asked for, in ascending order.
    pub columns: Vec<usize>,
    /// During a look-up: for each key, columns and the values, as text, that its rows have in them. Empty if
    /// the source cannot search for all of them.
    pub equal: Vec<Vec<(usize, String)>>,
}

/// What a [`Source`] is asked for.
#[derive(Debug, Default)]
pub struct Request {
    /// The columns that hold the key, by which a header is known.
    pub(crate) key_columns: Vec<String>,
    /// Every column that the settings name.
    pub(crate) columns: Vec<String>,
    pub(crate) only: Option<Arc<Only>>,
    pub(crate) key: Option<Vec<(String, String)>>,
    pub(crate) gauge: Arc<Gauge>,
    pub(crate) cancelled: Arc<AtomicBool>,
}

/// Runs a read on a runtime of this thread's, which spares every row a hop between threads.
fn block_on(read: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::unavailable(format!("cannot start to read: {error}")))?;
    let read = runtime.block_on(read);
    runtime.shutdown_background();
    read
}

/// The keys of a look-up, each with a value or NULL for each field.
#[derive(Debug)]
pub(crate) struct Only {
    pub keys: Vec<Vec<Option<String>>>,
    /// Whether a source may search for them, and need not be read through.
    pub search: bool,
}

impl Request {
    /// During a look-up of one key, its fields and values. Rows with other keys may be given too, and are dropped.
    pub fn key(&self) -> Option<&[(String, String)]> {
        self.key.as_deref()
    }

    /// During any look-up, the keys that are wanted, each with a value or NULL for each of its fields.
    pub fn keys(&self) -> Option<&[Vec<Option<String>>]> {
        self.only.as_ref().filter(|only| only.search).map(|only| &only.keys[..])
    }

    /// Fails once nobody waits for the rows. A source that waits for long should ask now and then.
    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Relaxed) { Err(Error::cancelled()) } else { Ok(()) }
    }

    /// The runtime goes on meanwhile, and so notices a connection that the server closes.
    pub(crate) async fn sleep(&self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = time.checked_sub(start.elapsed()) {
            self.check()?;
            tokio::time::sleep(left.min(Duration::from_millis(100))).await;
        }
        Ok(())
    }
}
