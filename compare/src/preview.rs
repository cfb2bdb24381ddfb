//! Shows how one source is read.

use crate::{
    Part, Request, Row, Side, Sink, Value, Wanted,
    engine::filter::Sieve,
    error::{Error, Result},
    notation,
    source::Style,
};

/// What [`Side::preview`] comes across.
#[derive(Debug)]
pub enum Seen<'a> {
    /// The names of the columns of the rows that follow. Each is distinct.
    Columns(&'a [String]),
    /// A row: a text or NULL for each column.
    Row(&'a [Option<String>]),
    /// Something that was passed over.
    Note(&'a str),
}

impl Side {
    /// Reads the source through, and shows each row that passes `where`, with a preset's columns added. Cells
    /// stay text, since types and maps belong to a comparison's fields. It blocks until the source ends or
    /// `show` fails.
    pub fn preview(&self, mut show: impl FnMut(Seen<'_>) -> Result<()> + Send) -> Result<()> {
        let read = || {
            let mut sink =
                Preview { side: self, show: &mut show, part: None, cells: Vec::new(), failure: None };
            self.source.read(&Request::default(), &mut sink)?;
            sink.failure.map_or(Ok(()), Err)
        };
        // A source is promised a thread of its own, on which it may start a runtime.
        std::thread::scope(|scope| scope.spawn(read).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

struct Preview<'a> {
    side: &'a Side,
    show: &'a mut dyn FnMut(Seen<'_>) -> Result<()>,
    part: Option<(Part, Option<Sieve>)>,
    cells: Vec<Option<String>>,
    failure: Option<Error>,
}

impl Sink for Preview<'_> {
    fn begin(&mut self, part: Part) -> Result<Wanted> {
        let mut taken = std::collections::HashSet::new();
        let names = part.names().zip(1..).map(|(name, number)| match name {
            "" => format!("column {number}"),
            _ if !taken.insert(name) => format!("{name} (column {number})"),
            _ => name.to_owned(),
        });
        (self.show)(Seen::Columns(&names.collect::<Vec<_>>()))?;
        let sieve =
            self.side.filter.as_ref().map(|filter| filter.bind(&part, &self.side.settings)).transpose()?;
        let wanted = Wanted { columns: (0..part.columns.len()).collect(), ..Wanted::default() };
        self.part = Some((part, sieve));
        Ok(wanted)
    }

    fn row(&mut self, line: u64, row: &dyn Row) -> Result<()> {
        let Some((part, sieve)) = &mut self.part else { return Ok(()) };
        let locate = |error: Error| error.on_line(&part.name, line);
        if !sieve.as_mut().map_or(Ok(true), |sieve| sieve.keeps(row, line)).map_err(locate)? {
            return Ok(());
        }
        self.cells.clear();
        for (at, column) in part.columns.iter().enumerate() {
            let text =
                row.value(at).map(Value::into_text).map_err(|error| locate(error.in_column(&column.name)))?;
            let text = text.filter(|text| !self.side.settings.null.iter().any(|null| null == text.trim()));
            self.cells.push(match (text, part.style) {
                (Some(text), Style::Cells { .. }) => {
                    Some(notation::tidy(text.trim()).into_owned()).filter(|text| !text.is_empty())
                }
                (text, _) => text.map(String::from),
            });
        }
        (self.show)(Seen::Row(&self.cells))
    }

    fn note(&mut self, note: String) {
        self.failure = self.failure.take().or((self.show)(Seen::Note(&note)).err());
    }
}
