//! Joins a partition of the left with the same partition of the right.

use std::{
    hash::{BuildHasher, Hasher},
    sync::Arc,
};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::{
    Context,
    agree::{Agreement, closely},
    group::Group,
    partition::{Partitions, Space},
    record::{self, Record},
};
use crate::{Batch, Hand, Kind, Result, difference::Evidence, summary::Tally, totals::Cause};

/// A pair of partitions that is larger is split first, so that its table stays in the processor's cache.
const JOIN_BYTES: usize = 4 << 20;

/// One thread's joining. Its tables are kept from one partition to the next.
pub(crate) struct Join<'a> {
    space: Space,
    hasher: RandomState,
    /// Each key's position in `keys`, and its first record's in `records`.
    table: HashTable<(u32, u32)>,
    /// What the left and the right have under each key.
    keys: Vec<[Rows; 2]>,
    records: Vec<u8>,
    groups: Vec<Group>,
    buffer: Vec<u8>,
    judge: Judge<'a>,
}

#[derive(Clone, Copy, PartialEq)]
enum Rows {
    None,
    /// The position of a record.
    One(usize),
    /// One row, with the same bytes as the left's, at this place in its source. Nearly all are these.
    Twin(u64),
    /// The position of a group.
    Many(usize),
}

impl Rows {
    #[inline(always)]
    fn evidence<'a>(self, records: &'a [u8], groups: &'a [Group]) -> Evidence<'a> {
        match self {
            Self::One(at) => Evidence::one(Record::first(&records[at..]).map_or(&[], |one| one.bytes), 1),
            Self::Many(at) => groups[at].evidence(),
            // A key with a twin is equal, and is not judged.
            Self::None | Self::Twin(_) => Evidence::one(&[], 0),
        }
    }
}

impl<'a> Join<'a> {
    /// `send` takes each full batch of differences.
    pub(crate) fn new(context: Arc<Context>, space: Space, send: &'a dyn Fn(Batch) -> Result<()>) -> Self {
        let batch = Batch::new(context.clone());
        Self {
            space,
            hasher: RandomState::default(),
            table: HashTable::new(),
            keys: Vec::new(),
            records: Vec::new(),
            groups: Vec::new(),
            buffer: Vec::new(),
            judge: Judge {
                context,
                batch,
                send,
                tally: Tally::default(),
                differing: Vec::new(),
                twin: record::Buffer::default(),
            },
        }
    }

    /// Sends a partition's differences, and returns its counts.
    pub(crate) fn partition(&mut self, sides: &[Partitions; 2], partition: usize) -> Result<Tally> {
        self.join_or_split(sides, partition, u64::MAX)?;
        self.judge.flush()?;
        Ok(std::mem::take(&mut self.judge.tally))
    }

    fn join_or_split(&mut self, sides: &[Partitions; 2], partition: usize, parent_size: u64) -> Result<()> {
        let size = sides[0].size(partition) + sides[1].size(partition);
        let most = (self.space.memory / 8).clamp(1 << 10, JOIN_BYTES) as u64;
        // If splitting did not shrink it, it is nearly all one key, whose group takes little room.
        if size <= most || size == parent_size {
            return self.join(sides, partition);
        }
        let count = (4 * size / most).clamp(16, 256).next_power_of_two() as usize;
        let seed = self.hasher.hash_one((size, partition));
        let space = Space { memory: self.space.memory / 2, ..self.space.clone() };
        let mut pieces = [(); 2].map(|()| Partitions::new(count, seed, &space));
        for (whole, pieces) in sides.iter().zip(&mut pieces) {
            whole.visit(partition, &mut self.buffer, |record| {
                pieces.add(record.body, record.key.len(), record.place())
            })?;
        }
        (0..count).try_for_each(|piece| self.join_or_split(&pieces, piece, size))
    }

    fn join(&mut self, sides: &[Partitions; 2], partition: usize) -> Result<()> {
        let mut buffer = std::mem::take(&mut self.buffer);
        sides[0].visit(partition, &mut buffer, |record| self.add(Hand::Left, record))?;
        sides[1].visit(partition, &mut buffer, |record| self.add(Hand::Right, record))?;
        self.buffer = buffer;
        for rows in &self.keys {
            match rows {
                [Rows::One(at), Rows::Twin(place)] => self.judge.twins(&self.records[*at..], *place)?,
                _ => self.judge.key(*rows, &self.records, &self.groups)?,
            }
        }
        self.table.clear();
        self.keys.clear();
        self.records.clear();
        self.groups.clear();
        Ok(())
    }

    #[inline(always)]
    fn add(&mut self, hand: Hand, record: Record<'_>) -> Result<()> {
        let Self { hasher, table, keys, records, .. } = self;
        let key_at = |(_, first): &(u32, u32)| Record::key_of(&records[*first as usize..]);
        let hash = |key: &[u8]| {
            let mut state = hasher.build_hasher();
            state.write(key);
            state.finish()
        };
        let wanted = hash(record.key);
        let Some(&(found, first)) = table.find(
            wanted,
            #[inline(always)]
            |at| key_at(at) == record.key,
        ) else {
            table.insert_unique(wanted, (keys.len() as u32, records.len() as u32), |at| hash(key_at(at)));
            keys.push_mut([Rows::None; 2])[hand as usize] = Rows::One(records.len());
            records.extend_from_slice(record.bytes);
            return Ok(());
        };
        let rows = &mut keys[found as usize];
        match rows {
            [Rows::One(_), Rows::None]
                if hand == Hand::Right
                    && Record::first(&records[first as usize..])
                        .is_some_and(|left| left.body == record.body) =>
            {
                rows[1] = Rows::Twin(record.place());
            }
            _ if rows[hand as usize] == Rows::None => {
                rows[hand as usize] = Rows::One(records.len());
                records.extend_from_slice(record.bytes);
            }
            _ => self.add_another(hand, found as usize, first as usize, record)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn add_another(&mut self, hand: Hand, key: usize, first: usize, record: Record<'_>) -> Result<()> {
        let (plan, rows) = (&self.judge.context.plan, &mut self.keys[key][hand as usize]);
        let mut twin = record::Buffer::default();
        let only = match *rows {
            Rows::One(at) => Record::first(&self.records[at..]),
            Rows::Twin(place) => Record::first(&self.records[first..]).and_then(|left| {
                twin.put_record(left.body, left.key.len(), place);
                Record::first(&twin)
            }),
            Rows::None | Rows::Many(_) => None,
        };
        if let Some(only) = only {
            *rows = Rows::Many(self.groups.len());
            self.groups.push(Group::new(only, plan.summed[hand as usize], plan)?);
        }
        if let Rows::Many(group) = *rows { self.groups[group].add(record, plan) } else { Ok(()) }
    }
}

/// Decides what each key is, and keeps the differences and the counts.
struct Judge<'a> {
    context: Arc<Context>,
    batch: Batch,
    send: &'a dyn Fn(Batch) -> Result<()>,
    tally: Tally,
    differing: Vec<usize>,
    twin: record::Buffer,
}

impl Judge<'_> {
    /// Counts a key whose right row, at `place`, has the bytes of the first of `records`.
    #[inline(always)]
    fn twins(&mut self, records: &[u8], place: u64) -> Result<()> {
        self.tally.counts.matched += 1;
        let Some(left) = self.context.with_equal.then(|| Record::first(records)).flatten() else {
            return Ok(());
        };
        self.twin.clear();
        self.twin.put_record(left.body, left.key.len(), place);
        self.batch.push(None, &[], &Evidence::one(left.bytes, 1), &Evidence::one(&self.twin, 1));
        if self.batch.is_full() { self.flush() } else { Ok(()) }
    }

    fn key(&mut self, rows: [Rows; 2], records: &[u8], groups: &[Group]) -> Result<()> {
        let (left, right) = (rows[0].evidence(records, groups), rows[1].evidence(records, groups));
        self.differing.clear();
        let cause = match (left.count, right.count) {
            _ if left.repeated || right.repeated => Cause::Difference(Kind::Duplicate),
            (_, 0) => Cause::Difference(Kind::OnlyLeft),
            (0, _) => Cause::Difference(Kind::OnlyRight),
            _ => self.compare(left.body(), right.body()),
        };
        self.tally.counts.add(cause);
        for (hand, side) in
            [(Hand::Left, &left), (Hand::Right, &right)].into_iter().filter(|_| cause != Cause::Equal)
        {
            let ledger = self.tally.explained.of(cause, hand);
            match rows[hand as usize] {
                Rows::Many(at) => ledger.merge(&groups[at].ledger),
                _ => ledger.count(&self.context.plan, side.body())?,
            }
        }
        match cause {
            Cause::Difference(kind) => self.batch.push(Some(kind), &self.differing, &left, &right),
            _ if self.context.with_equal => self.batch.push(None, &[], &left, &right),
            _ => {}
        }
        if self.batch.is_full() { self.flush() } else { Ok(()) }
    }

    fn compare(&mut self, left: &[u8], right: &[u8]) -> Cause {
        let (plan, mut cause) = (&self.context.plan, Cause::Equal);
        let mut theirs = record::values(right);
        for (at, left) in record::values(left).enumerate().take(plan.compared) {
            let Some(right) = theirs.next().filter(|right| *right != left) else { continue };
            match closely(&plan.fields[at], self.context.time_digits[at], left, right) {
                Agreement::Equal => {}
                Agreement::Tolerated => cause = Cause::Tolerated,
                Agreement::Different => self.differing.push(at),
            }
        }
        if self.differing.is_empty() { cause } else { Cause::Difference(Kind::Mismatch) }
    }

    fn flush(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        (self.send)(std::mem::replace(&mut self.batch, Batch::new(self.context.clone())))
    }
}
