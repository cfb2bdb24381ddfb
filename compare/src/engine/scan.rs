//! Reads one side into partitions.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
};

use super::{
    pack::Packer,
    partition::{Partitions, Space},
    plan::{Offer, Plan},
};
use crate::{
    Hand, Matching, Part, Precision, Request, Row, Side, Sink, Wanted,
    error::{Error, Result, invalid, listed, quoted},
    source::{Style, folded},
    summary::{Notes, SideSummary},
    totals::Ledger,
    value::json,
};

/// Few enough that their latest records stay in the cache, and enough that one of millions of rows does too.
const PARTITIONS: usize = 512;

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
pub(crate) struct Places(Vec<Place>);

#[derive(Debug)]
pub(crate) struct Place {
    start: u64,
    pub name: String,
    pub json_name: String,
}

impl Places {
    /// The part and the line.
    pub(crate) fn find(&self, place: u64) -> Option<(&Place, u64)> {
        let part = self.0[..self.0.partition_point(|part| part.start <= place)].last()?;
        (place > part.start).then(|| (part, place - part.start))
    }
}

impl Scan {
    pub(crate) fn run(&self) -> Result<Scanned> {
        let blank = Part::new("the source", []).styled(Style::Objects);
        let mut intake =
            Intake { scan: self, notes: Notes::default(), blank, state: None, first_place: 0, last_line: 0 };
        self.side().source.read(&self.request, &mut intake)?;
        if intake.state.is_none() {
            intake.open(intake.blank.clone())?;
        }
        let (mut scanned, _) = intake.close()?.ok_or_else(Error::cancelled)?;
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
    /// Stands in if no part has any columns.
    blank: Part,
    state: Option<(Scanned, Packer)>,
    first_place: u64,
    last_line: u64,
}

impl Sink for Intake<'_> {
    fn begin(&mut self, part: Part) -> Result<Wanted> {
        if part.is_blank() {
            self.blank = part;
            return Ok(Wanted::default());
        }
        self.open(part)
    }

    fn row(&mut self, line: u64, row: &dyn Row) -> Result<()> {
        let Some((Scanned { plan, partitions, summary, ledger, .. }, packer)) = &mut self.state else {
            return Err(invalid!("{} has a row but no columns", self.blank.name));
        };
        if (summary.rows + summary.filtered) % 1024 == 0 {
            self.scan.request.gauge.rows.store(summary.rows, Relaxed);
            self.scan.request.check()?;
        }
        if !packer.pack(row, line).map_err(|error| packer.locate(error, line))? {
            summary.filtered += 1;
            return Ok(());
        }
        ledger
            .add(packer.field(plan.amount), packer.field(plan.currency))
            .map_err(|error| packer.locate(error, line))?;
        summary.rows += 1;
        self.last_line = self.last_line.max(line);
        partitions.add(packer.body(), packer.key().len(), self.first_place + line)
    }

    fn note(&mut self, note: String) {
        self.notes.add(note);
    }

    fn doubt(&mut self, doubt: String) {
        self.notes.doubt.get_or_insert_with(|| doubt.clone());
        self.notes.add(doubt);
    }
}

impl Intake<'_> {
    fn open(&mut self, part: Part) -> Result<Wanted> {
        let mut scanned = match self.close()? {
            None => self.scan.agree_on_plan(&part)?,
            Some((scanned, before)) => {
                self.check_new_columns(&scanned.plan, &before, &part)?;
                scanned
            }
        };
        scanned.places.0.push(Place {
            start: self.first_place,
            name: part.name.clone(),
            json_name: json::spelled(&part.name),
        });
        if scanned.summary.parts.last() != Some(&part.name) {
            scanned.summary.parts.push(part.name.clone());
        }
        let mut packer = Packer::new(&scanned.plan, self.scan.hand, self.scan.side(), part)?;
        let wanted = packer.want(&scanned.plan, self.scan.request.only.as_deref())?;
        self.state = Some((scanned, packer));
        Ok(wanted)
    }

    /// Ends the part that was being read, if any, and returns it.
    fn close(&mut self) -> Result<Option<(Scanned, Part)>> {
        let Some((mut scanned, packer)) = self.state.take() else { return Ok(None) };
        for ((digits, seen), field) in
            scanned.time_digits.iter_mut().zip(packer.finish()?).zip(&scanned.plan.fields)
        {
            *digits = match field.precisions[self.scan.hand as usize] {
                Some(Precision::Digits(declared)) => declared,
                // Exports drop zeros at the end, so ".5" is taken as milliseconds.
                _ => seen.next_multiple_of(3).max(*digits),
            };
        }
        self.first_place += std::mem::take(&mut self.last_line) + 1;
        Ok(Some((scanned, packer.part)))
    }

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
