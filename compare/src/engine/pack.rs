//! Turns the rows of one part into bytes.

use std::{ops::Range, sync::Arc};

use foldhash::HashSet;

use super::{
    filter::Sieve,
    plan::Plan,
    record::{self, Buffer, Packed},
    shape::{self, Shaper},
};
use crate::{
    Hand, Part, Row, Settings, Side, Type, Value, Wanted,
    error::{Error, Result, listed, quoted},
    notation::{Reader, time::Written},
    source::{Only, Style},
};

/// The room that is made ready for a row's next fields.
const USUAL_BYTES: usize = 1 << 10;

/// The plan, bound to the columns of one part.
pub(crate) struct Packer {
    pub part: Part,
    settings: Arc<Settings>,
    keys: usize,
    shapers: Vec<Shaper>,
    /// Reads the currency ahead of its turn, for a scale that depends on it.
    currency: Option<Shaper>,
    sieve: Option<Sieve>,
    /// During a look-up, the keys that are wanted.
    only: Option<HashSet<Vec<u8>>>,
    /// The last row's values, and where each starts.
    body: Buffer,
    starts: Vec<usize>,
}

impl Packer {
    pub(crate) fn new(plan: &Plan, hand: Hand, side: &Side, part: Part) -> Result<Self> {
        let shaper = |field| Shaper::new(field, hand, &part, &side.settings, plan.tidy_text);
        let shapers = plan.fields.iter().map(shaper).collect::<Result<Vec<_>>>()?;
        let currency = plan.currency.filter(|_| shapers.iter().any(Shaper::needs_currency));
        Ok(Self {
            settings: side.settings.clone(),
            keys: plan.keys,
            currency: currency.map(|at| shaper(&plan.fields[at])).transpose()?,
            sieve: side.filter.as_ref().map(|filter| filter.bind(&part, &side.settings)).transpose()?,
            only: None,
            body: Buffer::default(),
            starts: vec![0; shapers.len() + 1],
            shapers,
            part,
        })
    }

    /// Says what the source must give. With keys, rows of any other are dropped from now on.
    pub(crate) fn want(&mut self, plan: &Plan, only: Option<&Only>) -> Result<Wanted> {
        let mut wanted = Wanted::default();
        wanted.columns.extend(self.shapers.iter().flat_map(Shaper::columns));
        wanted.columns.extend(self.sieve.iter().flat_map(Sieve::columns));
        wanted.columns.sort_unstable();
        wanted.columns.dedup();

        let Some(Only { keys, search }) = only else { return Ok(wanted) };
        let (standard, mut packed_keys) = (Arc::new(Settings::default()), HashSet::default());
        for key in keys {
            let (mut packed, mut equal) = (Buffer::default(), Vec::new());
            for ((text, field), shaper) in key.iter().zip(&plan.fields).zip(&self.shapers) {
                let mut reader = Reader::new(field.ty, &standard).text(plan.tidy_text, field.ignore_case);
                let value = (text.as_ref().map_or(Ok(Value::Null), |text| reader.read_text(text, 0)))
                    .map_err(|error| error.at(format_args!("the key's {}", quoted(&field.name))))?;
                // The source may search only where its own equality finds every row that ours does.
                let searchable = match &value {
                    Value::Number(number) => {
                        field.ty == Type::Integer && number.to_string().parse::<i64>().is_ok()
                    }
                    Value::Text(_) => matches!(field.ty, Type::Text | Type::Uuid) && !field.ignore_case,
                    _ => false,
                };
                let column =
                    shaper.plain.filter(|at| searchable && self.part.columns[*at].ty == Some(field.ty));
                equal.extend(column.zip(value.borrowed().into_text().map(String::from)));
                put(&mut packed, &value, true);
            }
            packed_keys.insert(packed.to_vec());
            wanted.equal.push(equal);
        }
        if !search || wanted.equal.iter().any(Vec::is_empty) {
            wanted.equal.clear();
        }
        self.only = Some(packed_keys);
        Ok(wanted)
    }

    /// Packs a row, and returns whether it is wanted.
    #[inline(always)]
    pub(crate) fn pack(&mut self, row: &dyn Row, line: u64) -> Result<bool> {
        self.body.clear();
        if let Some(sieve) = &mut self.sieve
            && !sieve.keeps(row, line)?
        {
            return Ok(false);
        }
        let (texts, count) = (row.texts(), self.shapers.len());
        // A look-up reads no more than the key of the rows that it does not want.
        let (mut at, mut until) = (0, if self.only.is_some() { self.keys } else { count });
        loop {
            at = self.pack_usual(texts, at..until);
            if at < until {
                self.pack_field(at, row, line).map_err(|error| error.in_column(&self.shapers[at].label))?;
                at += 1;
            } else if self.only.as_ref().is_some_and(|only| !only.contains(self.key())) {
                return Ok(false);
            } else if std::mem::replace(&mut until, count) == count {
                return Ok(true);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn body(&self) -> &[u8] {
        &self.body
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> &[u8] {
        &self.body[..self.starts[self.keys]]
    }

    #[inline(always)]
    pub(crate) fn field(&self, at: Option<usize>) -> Option<Packed<'_>> {
        record::values(&self.body[self.starts[at?]..]).next()
    }

    /// Packs fields for as long as they are text in its usual spelling, and returns the first that is not.
    #[inline(always)]
    fn pack_usual(&mut self, texts: &[&str], fields: Range<usize>) -> usize {
        if texts.is_empty() {
            self.starts[fields.start] = self.body.len();
            return fields.start;
        }
        let (mut cursor, mut stop) = (self.body.cursor(USUAL_BYTES), fields.end);
        for at in fields {
            self.starts[at] = cursor.at;
            let Shaper { plain, reader, .. } = &mut self.shapers[at];
            let text = plain.and_then(|column| texts.get(column));
            match text {
                Some(text)
                    if cursor.has_room_for(text) && reader.read_usual(text, at < self.keys, &mut cursor) => {}
                _ => {
                    stop = at;
                    break;
                }
            }
        }
        let end = cursor.at;
        self.body.keep(end);
        self.starts[stop] = end;
        stop
    }

    #[inline(never)]
    fn pack_field(&mut self, at: usize, row: &dyn Row, line: u64) -> Result<()> {
        let (shaper, body, in_key) = (&mut self.shapers[at], &mut self.body, at < self.keys);
        let Some(column) = shaper.plain else {
            let mut minor_unit = || {
                let currency =
                    self.currency.as_mut().map(|shaper| shaper.shape(row, line, &mut || Ok(1.into())));
                let code = currency.transpose()?.and_then(Value::into_text).unwrap_or_default();
                shape::minor_unit(&code, &self.settings.minor_units)
            };
            put(body, &shaper.shape(row, line, &mut minor_unit)?, in_key);
            return Ok(());
        };
        let reader = &mut shaper.reader;
        let value = row.value(column);
        let mut cursor =
            body.cursor(record::OVERHEAD + if let Ok(Value::Text(text)) = &value { text.len() } else { 0 });
        let usual = match &value {
            Ok(Value::Text(text)) => reader.read_usual(text, in_key, &mut cursor),
            Ok(Value::Local(time)) => reader.read_usual_time(Written::local(*time, 9), &mut cursor),
            _ => false,
        };
        let end = cursor.at;
        match value {
            _ if usual => body.keep(end),
            Ok(ref value) if reader.accepts(value) => put(body, value, in_key),
            value => put(body, &reader.read(value?, line)?, in_key),
        }
        Ok(())
    }

    /// Says which row an error is about: by its line, or in a table by its key.
    #[cold]
    pub(crate) fn locate(&self, error: Error, line: u64) -> Error {
        let key = record::values(&self.body)
            .take(self.keys)
            .map(|value| value.unpack().into_text().unwrap_or_default());
        match key.collect::<Vec<_>>() {
            key if line == 0 && key.len() == self.keys => {
                error.at(format_args!("{}, key {}", self.part.name, listed(key)))
            }
            _ => error.on_line(&self.part.name, line),
        }
    }

    /// Ends the part, with what is known of a column only once all of it has been seen. It returns the most digits
    /// of a second that each field had.
    pub(crate) fn finish(&self) -> Result<impl Iterator<Item = u8>> {
        let commas_likely = self.part.style == Style::Cells { commas_likely: true };
        let fields = self.shapers.iter().map(|shaper| (shaper.label.as_str(), &shaper.reader));
        for (column, reader) in fields.chain(self.sieve.iter().flat_map(Sieve::readers)) {
            if let Some((line, error)) = reader.doubt(commas_likely) {
                return Err(error.in_column(column).on_line(&self.part.name, line));
            }
        }
        Ok(self.shapers.iter().map(|shaper| shaper.reader.time_digits()))
    }
}

/// Equal keys must be equal bytes, so a number in a key loses the zeros at the end of its fraction.
#[inline(always)]
fn put(body: &mut Buffer, value: &Value<'_>, in_key: bool) {
    match value {
        Value::Number(number) if in_key && number.has_places() => {
            body.put(&Value::Number(number.clone().normalized()))
        }
        value => body.put(value),
    }
}
