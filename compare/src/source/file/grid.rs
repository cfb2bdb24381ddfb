//! Makes a table of the rows of a CSV file or a sheet: a header, then rows that fit it.

use std::{borrow::Cow, collections::VecDeque};

use super::{
    Reading,
    header::{self, SAMPLE},
};
use crate::{
    Column, Part, Row, Sink, Value,
    error::{Error, Result, invalid},
    limits, notation,
    source::{Style, statement::Bill},
};

/// A row of a file, which knows how many cells it has.
pub(crate) trait Cells: Row {
    fn width(&self) -> usize;

    /// A cell's text without its padding. One that cannot be read is `#`, as a spreadsheet would begin it.
    fn trimmed(&self, column: usize) -> Cow<'_, str> {
        match self.value(column).map(Value::into_text) {
            Ok(Some(Cow::Borrowed(text))) => notation::trim(text).into(),
            Ok(Some(Cow::Owned(text))) => text.trim().to_owned().into(),
            Ok(None) => "".into(),
            Err(_) => "#".into(),
        }
    }

    /// The width without the empty cells at the end.
    #[inline(never)]
    fn extent(&self) -> usize {
        (0..self.width()).rfind(|at| !self.trimmed(*at).is_empty()).map_or(0, |at| at + 1)
    }
}

/// A row that outlives its reader's buffer. A cell that cannot be read fails only if it is asked for.
#[derive(Default)]
pub(super) struct Kept {
    pub line: u64,
    pub cells: Vec<Result<Value<'static>, String>>,
}

impl Kept {
    pub(super) fn of(line: u64, row: &impl Cells, most: usize) -> Self {
        let cell = |at| row.value(at).map(Value::into_owned).map_err(|error| error.to_string());
        Self { line, cells: (0..row.width().min(most)).map(cell).collect() }
    }

    pub(super) fn extent(&self) -> usize {
        Cells::extent(self)
    }

    /// The cells for finding a header by, among which any number is `0`.
    pub(super) fn texts(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(|cell| match cell {
            Ok(Value::Text(text)) => text.trim(),
            Ok(Value::Null) => "",
            _ => "0",
        })
    }
}

impl Row for Kept {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        self.cells
            .get(column)
            .map_or(Ok(Value::Null), |cell| cell.as_ref().map(Value::borrowed).map_err(Error::invalid))
    }
}

impl Cells for Kept {
    fn width(&self) -> usize {
        self.cells.len()
    }
}

pub(super) struct Grid<'a> {
    reading: Reading<'a>,
    sink: &'a mut dyn Sink,
    /// In delimited text every row has all its cells, so a short one is a fault. A sheet leaves empty ones out.
    delimiter: Option<u8>,
    /// The first rows, until the header is found among them, and their bytes.
    sample: Vec<Kept>,
    sample_bytes: usize,
    /// The header's width, once it is found.
    width: Option<usize>,
    /// The last rows, which may turn out to be the footer.
    tail: VecDeque<Kept>,
    bill: Option<Bill>,
}

impl<'a> Grid<'a> {
    pub(super) fn new(reading: Reading<'a>, sink: &'a mut dyn Sink) -> Self {
        let (sample, tail) = Default::default();
        Self { reading, sink, delimiter: None, sample, sample_bytes: 0, width: None, tail, bill: None }
    }

    pub(super) fn delimited_by(self, delimiter: u8) -> Self {
        Self { delimiter: Some(delimiter), ..self }
    }

    #[inline(always)]
    pub(super) fn row(&mut self, line: u64, row: &impl Cells) -> Result<()> {
        let ends_in_text =
            row.texts().last().and_then(|text| text.as_bytes().last()).is_some_and(u8::is_ascii_graphic);
        let extent = if ends_in_text { row.width() } else { row.extent() };
        match (extent, self.width) {
            (0, _) => Ok(()),
            (extent, Some(width)) if self.reading.settings.footer_rows == 0 => {
                self.data(line, row, extent, width)
            }
            (extent, _) => self.keep(Kept::of(line, row, limits::COLUMNS + 1), extent),
        }
    }

    pub(super) fn finish(mut self) -> Result<()> {
        if self.width.is_none() {
            self.begin()?;
        }
        if let (Some(first), Some(last)) = (self.tail.front(), self.tail.back()) {
            self.sink.note(format!(
                "{}: skipped {} as the footer",
                self.reading.name,
                lines(first.line, last.line)
            ));
        }
        self.bill.map_or(Ok(()), |bill| bill.finish().map_err(|error| error.at(self.reading.name)))
    }

    #[inline(always)]
    fn data(&mut self, line: u64, row: &impl Cells, extent: usize, width: usize) -> Result<()> {
        if let Some(bill) = &mut self.bill {
            return bill.row(self.reading.name, line, row, self.delimiter.is_some(), self.sink);
        }
        if extent > width || row.width() < width && self.delimiter.is_some() {
            return Err(misfit(if extent > width { extent } else { row.width() }, width)
                .on_line(self.reading.name, line));
        }
        self.sink.row(line, row)
    }

    #[inline(never)]
    fn keep(&mut self, row: Kept, extent: usize) -> Result<()> {
        if extent > limits::COLUMNS {
            let error = invalid!("the row has more than the limit of {} cells", limits::COLUMNS);
            return Err(error.on_line(self.reading.name, row.line));
        }
        let Some(width) = self.width else {
            // With the header's line known, only the first of the rows above it is needed, for the note.
            if self.sample.is_empty() || self.reading.settings.header_line.is_none_or(|line| row.line >= line)
            {
                self.sample_bytes += row.texts().map(str::len).sum::<usize>();
                self.sample.push(row);
            }
            let enough = self.sample.len() == SAMPLE || self.sample_bytes > limits::RECORD_BYTES;
            return if enough { self.begin() } else { Ok(()) };
        };
        self.tail.push_back(row);
        let surplus = self.tail.len() > self.reading.settings.footer_rows;
        match self.tail.pop_front_if(|_| surplus) {
            Some(row) => self.data(row.line, &row, row.extent(), width),
            None => Ok(()),
        }
    }

    fn begin(&mut self) -> Result<()> {
        let (Reading { name, settings, .. }, mut sample) = (self.reading, std::mem::take(&mut self.sample));
        let at = header::find(&sample, &header::telltales(self.reading), settings.header_line).ok_or_else(
            || match settings.header_line {
                Some(line) => {
                    invalid!("{name} has no header on line {line}").set("header_line", "to the right one")
                }
                None => invalid!("{name} is empty, without even a header; the export may have failed"),
            },
        )?;
        let (rows, header) = (sample.split_off(at + 1), &sample[at]);
        // A column may have no name and yet have data, but a delimiter at the end of each line makes no column.
        let width = rows.iter().map(Kept::extent).fold(header.extent(), usize::max).min(header.width());
        let columns = (0..width).map(|at| Column::new(header.trimmed(at), None));
        let mut part =
            Part::new(name, columns).styled(Style::Cells { commas_likely: self.delimiter == Some(b';') });
        match settings.preset {
            Some(preset) => self.bill = Some(Bill::new(preset, &mut part, settings)?),
            None if at > 0 => {
                self.sink.note(format!(
                    "{name}: skipped {} above the header",
                    lines(sample[0].line, header.line - 1)
                ));
            }
            None => {}
        }
        self.sink.begin(part)?;
        self.width = Some(width);
        rows.into_iter().try_for_each(|row| self.keep(row, 0))
    }
}

#[cold]
pub(crate) fn misfit(cells: usize, width: usize) -> Error {
    let error = invalid!(
        "the row has {cells} cell{} where the header has {width}",
        if cells == 1 { "" } else { "s" }
    );
    if cells < width {
        error.set("footer_rows", "if it is a footer; otherwise the file is cut off or damaged")
    } else {
        error.set(
            "header_line",
            "if the header is on another line; otherwise quote the cell that holds a delimiter",
        )
    }
}

fn lines(first: u64, last: u64) -> String {
    if first == last { format!("line {first}") } else { format!("lines {first} to {last}") }
}
