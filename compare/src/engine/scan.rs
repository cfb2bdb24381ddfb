//! Reads one side into partitions.

use std::{
    collections::HashSet,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
};

use super::{
    filter::Sieve,
    partition::{Partitions, Space},
    plan::{self, Offer, Plan},
    record::{self, Buffer},
    shape::{self, Shaper},
};
use crate::{
    Hand, Matching, Part, Precision, Request, Row, Settings, Side, Sink, Type, Value, Wanted,
    error::{Error, Result, invalid, listed, quoted},
    notation::Reader,
    source::{Style, folded},
    summary::{Notes, SideSummary},
    totals::Ledger,
};

/// Few enough that their latest records stay in the cache, and enough that one of millions of rows does too.
const PARTITIONS: usize = 512;

/// The room that is made ready for a row's next fields.
const USUAL_BYTES: usize = 1 << 10;

/// One side's thread's share of the work.
pub(crate) struct Scan {
    pub hand: Hand,
    pub sides: [Side; 2],
    pub matching: Arc<Matching>,
    pub request: Request,
    pub space: Space,
    /// The two threads swap their first parts, and each works out the same plan.
    pub to_other: mpsc::Sender<Part>,
    pub from_other: mpsc::Receiver<Part>,
}

/// One side, read whole.
pub(crate) struct Scanned {
    pub plan: Plan,
    pub partitions: Partitions,
    pub places: Places,
    pub time_digits: Vec<u8>,
    pub summary: SideSummary,
    pub ledger: Ledger,
    pub notes: Notes,
}

/// The lines of a side's parts are numbered in one run, so that a record needs one number for its place.
#[derive(Debug, Default)]
pub(crate) struct Places(Vec<(u64, String)>);

impl Places {
    /// The part and the line.
    pub(crate) fn find(&self, place: u64) -> Option<(&str, u64)> {
        let (start, name) = self.0[..self.0.partition_point(|(start, _)| *start <= place)].last()?;
        (place > *start).then(|| (name.as_str(), place - start))
    }
}

impl Scan {
    pub(crate) fn run(&self) -> Result<Scanned> {
        let mut intake = Intake { scan: self, notes: Notes::default(), state: None };
        self.side().source.read(&self.request, &mut intake)?;
        if intake.state.is_none() {
            intake.begin(Part::new("the source", []).styled(Style::Objects))?;
        }
        let (mut scanned, bound) = intake.state.ok_or_else(Error::cancelled)?;
        bound.close(&mut scanned, self.hand)?;
        scanned.notes = intake.notes;
        scanned.summary.spilled = scanned.partitions.spilled();
        self.request.gauge.rows.store(scanned.summary.rows, Relaxed);
        self.request.gauge.finish();
        Ok(scanned)
    }

    fn side(&self) -> &Side {
        &self.sides[self.hand as usize]
    }

    fn agree_on_plan(&self, part: &Part) -> Result<Scanned> {
        // If the other side has failed, its error is the one to report.
        self.to_other.send(part.clone()).map_err(|_| Error::cancelled())?;
        let other = self.from_other.recv().map_err(|_| Error::cancelled())?;
        let offers = Hand::BOTH.map(|hand| Offer {
            settings: &self.sides[hand as usize].settings,
            part: if hand == self.hand { part } else { &other },
        });
        let plan = Plan::new(&self.matching, offers)?;
        Ok(Scanned {
            time_digits: vec![0; plan.fields.len()],
            plan,
            partitions: Partitions::new(PARTITIONS, 0, &self.space),
            places: Places::default(),
            summary: SideSummary::default(),
            ledger: Ledger::default(),
            notes: Notes::default(),
        })
    }
}

struct Intake<'a> {
    scan: &'a Scan,
    notes: Notes,
    state: Option<(Scanned, Bound)>,
}

/// The plan, bound to the columns of the part that is being read.
struct Bound {
    part: Part,
    shapers: Vec<Shaper>,
    /// Reads the currency ahead of its turn, for a scale that depends on it.
    currency: Option<Shaper>,
    sieve: Option<Sieve>,
    /// During a look-up, the one key that is wanted.
    only: Option<Buffer>,
    first_place: u64,
    last_line: u64,
    body: Buffer,
    /// Where in `body` each field starts.
    starts: Vec<usize>,
}

impl Sink for Intake<'_> {
    fn begin(&mut self, part: Part) -> Result<Wanted> {
        let scan = self.scan;
        let (mut scanned, first_place) = match self.state.take() {
            None => (scan.agree_on_plan(&part)?, 0),
            Some((mut scanned, bound)) => {
                bound.close(&mut scanned, scan.hand)?;
                self.check_new_columns(&scanned.plan, &bound.part, &part)?;
                (scanned, bound.first_place + bound.last_line + 1)
            }
        };
        let (plan, settings) = (&scanned.plan, &scan.side().settings);
        let shaper = |field| Shaper::new(field, scan.hand, &part, settings, plan.tidy_text);
        let shapers = plan.fields.iter().map(shaper).collect::<Result<Vec<_>>>()?;
        let currency = plan.currency.filter(|_| shapers.iter().any(Shaper::needs_currency));
        let currency = currency.map(|at| shaper(&plan.fields[at])).transpose()?;
        let sieve = scan.side().filter.as_ref().map(|filter| filter.bind(&part, settings)).transpose()?;

        let mut wanted = Wanted::default();
        wanted
            .columns
            .extend(shapers.iter().flat_map(Shaper::columns).chain(sieve.iter().flat_map(Sieve::columns)));
        wanted.columns.sort_unstable();
        wanted.columns.dedup();
        let only =
            scan.request.key().map(|key| look_for(key, plan, &shapers, &part, &mut wanted)).transpose()?;

        scanned.places.0.push((first_place, part.name.clone()));
        if scanned.summary.parts.last() != Some(&part.name) {
            scanned.summary.parts.push(part.name.clone());
        }
        let (body, starts) = (Buffer::default(), vec![0; shapers.len() + 1]);
        let bound = Bound { part, shapers, currency, sieve, only, first_place, last_line: 0, body, starts };
        self.state = Some((scanned, bound));
        Ok(wanted)
    }

    fn row(&mut self, line: u64, row: &dyn Row) -> Result<()> {
        let Some((scanned, bound)) = &mut self.state else {
            return Err(invalid!("the source gave a row before its columns"));
        };
        let Scanned { plan, partitions, summary, ledger, .. } = scanned;
        if (summary.rows + summary.filtered) % 1024 == 0 {
            self.scan.request.gauge.rows.store(summary.rows, Relaxed);
            self.scan.request.check()?;
        }
        let key_length = match bound.pack(row, line, plan.keys, &self.scan.side().settings) {
            Ok(Some(key_length)) => key_length,
            Ok(None) => {
                summary.filtered += 1;
                return Ok(());
            }
            Err(error) => return Err(bound.locate(error, line, plan.keys)),
        };
        let field = |at: Option<usize>| record::values(&bound.body[bound.starts[at?]..]).next();
        ledger
            .add(field(plan.amount), field(plan.currency))
            .map_err(|error| bound.locate(error, line, plan.keys))?;
        summary.rows += 1;
        bound.last_line = bound.last_line.max(line);
        let (body, place) = (&bound.body[..], bound.first_place + line);
        partitions.add(
            &body[..key_length],
            body.len() + record::OVERHEAD,
            #[inline(always)]
            |cursor| cursor.record(body, key_length, place),
        )
    }

    fn note(&mut self, note: String) {
        self.notes.add(note);
    }
}

impl Intake<'_> {
    /// The shared columns were settled by the first part. One that turns up later must not go unnoticed.
    fn check_new_columns(&mut self, plan: &Plan, before: &Part, part: &Part) -> Result<()> {
        let Some(unshared) = &plan.unshared else { return Ok(()) };
        let ignored = self.scan.matching.ignore.iter().chain(plan.fields.iter().map(|field| &field.name));
        let known: HashSet<_> = before.names().chain(ignored.map(String::as_str)).map(folded).collect();
        let new: Vec<_> =
            part.names().filter(|name| !name.is_empty() && !known.contains(&folded(name))).collect();
        let theirs = &unshared[self.scan.hand.other() as usize];
        if let Some(name) = new.iter().find(|name| theirs.iter().any(|other| folded(other) == folded(name))) {
            return Err(invalid!(
                "{} has a column {} that the rows before lacked; name the fields to compare",
                part.name,
                quoted(name)
            ));
        }
        if !new.is_empty() {
            self.notes.add(format!("not compared, being absent from the first rows: {}", listed(new)));
        }
        Ok(())
    }
}

impl Bound {
    /// Packs the row into `body` and returns its key's length, unless the row is not wanted.
    #[inline(always)]
    fn pack(&mut self, row: &dyn Row, line: u64, keys: usize, settings: &Settings) -> Result<Option<usize>> {
        self.body.clear();
        if let Some(sieve) = &mut self.sieve
            && !sieve.keeps(row, line)?
        {
            return Ok(None);
        }
        let (texts, count) = (row.texts(), self.shapers.len());
        // A look-up reads no more than the key of the rows that it does not want.
        let (mut at, mut until) = (0, if self.only.is_some() { keys } else { count });
        loop {
            at = self.pack_usual(texts, at..until, keys);
            if at < until {
                let packed = self.pack_field(at, at < keys, row, line, settings);
                packed.map_err(|error| error.in_column(&self.shapers[at].label))?;
                at += 1;
            } else if self.only.as_deref().is_some_and(|only| *only != self.body[..self.starts[keys]]) {
                return Ok(None);
            } else if std::mem::replace(&mut until, count) == count {
                return Ok(Some(self.starts[keys]));
            }
        }
    }

    /// Packs fields for as long as they are text in its usual spelling, and returns the first that is not.
    #[inline(always)]
    fn pack_usual(&mut self, texts: &[&str], fields: Range<usize>, keys: usize) -> usize {
        self.body.write(
            USUAL_BYTES,
            #[inline(always)]
            |cursor| {
                for at in fields.clone() {
                    self.starts[at] = cursor.at;
                    let Shaper { plain, reader, .. } = &mut self.shapers[at];
                    let Some(text) = plain.and_then(|column| texts.get(column)) else { return at };
                    let fits = cursor.at + text.len() + record::OVERHEAD <= cursor.bytes.len();
                    if !(fits
                        && reader.read_usual(
                            text,
                            at < keys,
                            #[inline(always)]
                            |value| cursor.value(value),
                        ))
                    {
                        return at;
                    }
                }
                self.starts[fields.end] = cursor.at;
                fields.end
            },
        )
    }

    #[inline(never)]
    fn pack_field(
        &mut self,
        at: usize,
        in_key: bool,
        row: &dyn Row,
        line: u64,
        settings: &Settings,
    ) -> Result<()> {
        let shaper = &mut self.shapers[at];
        let Some(column) = shaper.plain else {
            let mut minor_unit = || {
                let currency =
                    self.currency.as_mut().map(|shaper| shaper.shape(row, line, &mut || Ok(1.into())));
                let code = currency.transpose()?.and_then(Value::into_text).unwrap_or_default();
                shape::minor_unit(&code, &settings.minor_units)
            };
            put(&mut self.body, &shaper.shape(row, line, &mut minor_unit)?, in_key);
            return Ok(());
        };
        match row.value(column) {
            Ok(ref value) if shaper.reader.accepts(value) => put(&mut self.body, value, in_key),
            Ok(Value::Text(text))
                if self.body.write(text.len() + record::OVERHEAD, |cursor| {
                    shaper.reader.read_usual(&text, in_key, |value| cursor.value(value))
                }) => {}
            value => put(&mut self.body, &shaper.reader.read(value?, line)?, in_key),
        }
        Ok(())
    }

    /// Says which row an error is about: by its line, or in a table by its key.
    #[cold]
    fn locate(&self, error: Error, line: u64, keys: usize) -> Error {
        let key =
            record::values(&self.body).take(keys).map(|value| value.unpack().into_text().unwrap_or_default());
        match (line, key.collect::<Vec<_>>()) {
            (0, key) if key.len() == keys => {
                error.at(format_args!("{}, key {}", self.part.name, listed(key)))
            }
            (0, _) => error.at(&self.part.name),
            _ => error.on_line(&self.part.name, line),
        }
    }

    /// Ends the part, with what can only be known of a column once all of it has been seen.
    fn close(&self, scanned: &mut Scanned, hand: Hand) -> Result<()> {
        let commas_likely = self.part.style == Style::Cells { commas_likely: true };
        for (at, shaper) in self.shapers.iter().enumerate() {
            if let Some((line, error)) = shaper.reader.doubt(commas_likely) {
                return Err(self.locate(error.in_column(&shaper.label), line, usize::MAX));
            }
            scanned.time_digits[at] = match scanned.plan.fields[at].precisions[hand as usize] {
                Some(Precision::Digits(declared)) => declared,
                _ => scanned.time_digits[at].max(shaper.reader.time_digits()),
            };
        }
        match self.sieve.as_ref().and_then(|sieve| sieve.doubt(commas_likely)) {
            Some((line, error)) => Err(self.locate(error, line, usize::MAX)),
            None => Ok(()),
        }
    }
}

/// Equal keys must be equal bytes, so a number in a key loses the zeros at the end of its fraction.
#[inline(always)]
fn put(body: &mut Buffer, value: &Value<'_>, in_key: bool) {
    match value {
        Value::Number(number) if in_key && number.has_places() => {
            body.put(&Value::Number(number.clone().normalized()));
        }
        value => body.put(value),
    }
}

/// Packs the key of a look-up, and tells the source by which columns it can safely narrow its search.
fn look_for(
    key: &[(String, String)],
    plan: &Plan,
    shapers: &[Shaper],
    part: &Part,
    wanted: &mut Wanted,
) -> Result<Buffer> {
    let (mut packed, plain) = (Buffer::default(), Arc::new(Settings::default()));
    for (((name, text), field), shaper) in key.iter().zip(&plan.fields).zip(shapers) {
        let value = Reader::new(field.ty, &plain).text(plan.tidy_text, field.ignore_case).read_text(text, 0);
        let value = value.map_err(|error| error.at(format_args!("the key's {}", quoted(name))))?;
        let searchable = match &value {
            Value::Number(number) => field.ty == Type::Integer && number.to_string().parse::<i64>().is_ok(),
            Value::Text(_) => matches!(field.ty, Type::Text | Type::Uuid) && !field.ignore_case,
            _ => false,
        };
        let column = shaper.plain.filter(|column| searchable && part.columns[*column].ty == Some(field.ty));
        wanted.equal.extend(column.zip(value.borrowed().into_text().map(String::from)));
        put(&mut packed, &value, true);
    }
    Ok(packed)
}

/// The columns in which a side finds these fields.
pub(crate) fn columns_of<'a>(
    fields: impl IntoIterator<Item = &'a String>,
    matching: &Matching,
    settings: &Settings,
) -> Vec<String> {
    let origins: Vec<_> =
        fields.into_iter().map(|name| plan::origin(name, &matching.key, settings)).collect();
    origins.iter().flat_map(|origin| origin.columns()).map(str::to_owned).collect()
}
