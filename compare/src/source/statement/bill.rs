//! The statements that are tables: a header, rows, and perhaps lines of totals below.

use std::borrow::Cow;

use jiff::tz::Offset;

use super::{Entry, alipay::Alipay, stripe::Stripe, wechat::Wechat};
use crate::{
    Decimal, Part, Preset, Row, Settings, Sink, Type, Value,
    error::{Result, invalid, listed},
    notation::{Numbers, time},
    source::file::{Cells, misfit},
};

/// What one provider's rows mean.
pub(super) trait Layout {
    /// Takes off what the provider puts around a row's cells.
    fn clean(&self, _cells: &mut Vec<Cow<'_, str>>, _width: usize) {}

    /// Takes the row if it belongs to the totals.
    fn totals(&mut self, _row: &mut Line<'_, '_>) -> Result<bool> {
        Ok(false)
    }

    fn entry<'a>(&mut self, row: &mut Line<'a, '_>) -> Result<Entry<'a>>;

    /// Checks the rows against the totals.
    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// A column that the provider's header always has.
pub(crate) fn telltale(preset: Preset) -> Option<&'static str> {
    match preset {
        Preset::Wechat => Some("微信订单号"),
        Preset::Alipay => Some("支付宝交易号"),
        Preset::Stripe => Some("balance_transaction_id"),
        Preset::Camt053 | Preset::Mt940 => None,
    }
}

/// One such statement being read.
pub(crate) struct Bill {
    layout: Box<dyn Layout>,
    notation: Notation,
    /// The file's columns that are passed on, after the standard ones, which replace any of their names.
    own: Vec<usize>,
}

struct Notation {
    names: Vec<String>,
    numbers: Numbers,
    settings: Settings,
}

impl Bill {
    /// Adds the standard columns to the part.
    pub(crate) fn new(preset: Preset, part: &mut Part, settings: &Settings) -> Result<Self> {
        let header = Header { part, preset };
        let layout: Box<dyn Layout> = match preset {
            Preset::Wechat => Box::new(Wechat::new(&header)?),
            Preset::Alipay => Box::new(Alipay::new(&header)?),
            Preset::Stripe => Box::new(Stripe::new(&header)?),
            Preset::Camt053 | Preset::Mt940 => {
                return Err(invalid!("{} is a workbook, not a bank's own format", part.name));
            }
        };
        let names = part.names().map(str::to_owned).collect();
        let standard = Entry::columns(Type::Timestamp);
        let is_own = |at: &usize| standard.iter().all(|column| column.folded != part.columns[*at].folded);
        let own: Vec<_> = (0..part.columns.len()).filter(is_own).collect();
        part.columns = standard.into_iter().chain(own.iter().map(|at| part.columns[*at].clone())).collect();
        let numbers = Numbers::new(settings.decimal_mark, &settings.strip);
        Ok(Self { layout, own, notation: Notation { names, numbers, settings: settings.clone() } })
    }

    /// `complete` says that a row must have all its cells, the empty ones too.
    pub(crate) fn row(
        &mut self,
        file: &str,
        line: u64,
        row: &dyn Cells,
        complete: bool,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let width = self.notation.names.len();
        let cell = |at| row.value(at).map(|_| row.trimmed(at)).map_err(|error| error.on_line(file, line));
        let mut cells = (0..row.width()).map(cell).collect::<Result<Vec<_>>>()?;
        self.layout.clean(&mut cells, width);

        let mut row = Line { cells: &cells, number: line, notation: &mut self.notation };
        if self.layout.totals(&mut row).map_err(|error| error.on_line(file, line))? {
            return Ok(());
        }
        if complete && cells.len() < width || cells.iter().skip(width).any(|cell| !cell.is_empty()) {
            return Err(misfit(cells.len(), width).on_line(file, line));
        }
        let standard = self.layout.entry(&mut row).map_err(|error| error.on_line(file, line))?.into_values();
        sink.row(line, &Extended { standard, cells: &cells, own: &self.own })
    }

    pub(crate) fn finish(self) -> Result<()> {
        match self.notation.numbers.doubt(false) {
            Some((line, error)) => Err(error.at(format_args!("line {line}"))),
            None => self.layout.finish(),
        }
    }
}

struct Extended<'a> {
    standard: [Value<'a>; 7],
    cells: &'a [Cow<'a, str>],
    own: &'a [usize],
}

impl Row for Extended<'_> {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        match column.checked_sub(self.standard.len()) {
            None => self.standard.value(column),
            Some(own) => Ok(self.cells.get(self.own[own]).map(|cell| &**cell).into()),
        }
    }
}

/// A statement's header, in which a layout finds its columns under any of their names.
pub(super) struct Header<'a> {
    part: &'a Part,
    preset: Preset,
}

impl Header<'_> {
    pub(super) fn optional(&self, names: &[&str]) -> Option<usize> {
        names.iter().find_map(|name| self.part.find(name).ok().flatten())
    }

    pub(super) fn required(&self, names: &[&str]) -> Result<usize> {
        self.optional(names).ok_or_else(|| {
            let (file, preset) = (&self.part.name, self.preset);
            invalid!(
                "{file} lacks the {preset:?} column {}; it has {}. Check `preset`, and `encoding` if those are garbled",
                names.join(" or "),
                listed(self.part.names())
            )
        })
    }
}

/// One row of a statement.
pub(super) struct Line<'a, 'n> {
    pub cells: &'a [Cow<'a, str>],
    number: u64,
    notation: &'n mut Notation,
}

impl<'a> Line<'a, '_> {
    pub(super) fn text(&self, column: impl Into<Option<usize>>) -> &'a str {
        column.into().and_then(|at| self.cells.get(at)).map_or("", |cell| cell)
    }

    pub(super) fn value(&self, column: impl Into<Option<usize>>) -> Value<'a> {
        Some(self.text(column)).filter(|text| !text.is_empty()).into()
    }

    pub(super) fn figure(&mut self, text: &str) -> Result<Decimal> {
        self.notation.numbers.read(text, self.number)
    }

    pub(super) fn amount(&mut self, column: usize) -> Result<Decimal> {
        self.figure(self.text(column)).map_err(|error| error.in_column(&self.notation.names[column]))
    }

    /// The number in a column that may be absent or empty.
    pub(super) fn optional_amount(&mut self, column: Option<usize>) -> Result<Option<Decimal>> {
        column.filter(|at| !self.text(*at).is_empty()).map(|at| self.amount(at)).transpose()
    }

    /// The time in ISO 8601, at `offset` if it names none itself.
    pub(super) fn time(&self, column: Option<usize>, offset: Option<Offset>) -> Result<Value<'static>> {
        let Some(at) = column.filter(|at| !self.text(*at).is_empty()) else { return Ok(Value::Null) };
        let written = time::read(self.text(at), &self.notation.settings);
        let written = written.map_err(|error| error.in_column(&self.notation.names[at]))?;
        Ok(match written.offset.or(offset) {
            None => written.civil.to_string(),
            Some(Offset::UTC) => format!("{}Z", written.civil),
            Some(offset) => {
                let time =
                    offset.to_timestamp(written.civil).map_err(|_| time::out_of_range(written.civil))?;
                time.display_with_offset(offset).to_string()
            }
        }
        .into())
    }
}

pub(super) const CHINA: Offset = Offset::constant(8);
