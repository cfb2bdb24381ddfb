//! The keys on which two sides disagree, with both sides' rows.

mod json;

use std::{
    fmt,
    ops::{Deref, Range},
    str::FromStr,
    sync::Arc,
};

use crate::{
    Value,
    engine::{
        Context,
        plan::Planned,
        record::{self, Record},
    },
    error::{Error, invalid, quoted},
};

/// One of the two sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hand {
    /// The first.
    Left,
    /// The second.
    Right,
}

impl Hand {
    /// The left, then the right.
    pub const BOTH: [Self; 2] = [Self::Left, Self::Right];

    /// `left` or `right`.
    pub fn name(self) -> &'static str {
        ["left", "right"][self as usize]
    }

    /// The other one.
    pub fn other(self) -> Self {
        Self::BOTH[1 - self as usize]
    }
}

impl fmt::Display for Hand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How the sides disagree about a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Only the left has it.
    OnlyLeft,
    /// Only the right has it.
    OnlyRight,
    /// Both have it, and some fields differ.
    Mismatch,
    /// A side has it more than once, or has rows of it that cannot be added up.
    Duplicate,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::OnlyLeft, Self::OnlyRight, Self::Mismatch, Self::Duplicate];

    /// `only_left`, `only_right`, `mismatch` or `duplicate`.
    pub fn name(self) -> &'static str {
        ["only_left", "only_right", "mismatch", "duplicate"][self as usize]
    }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL.into_iter().find(|kind| kind.name() == text);
        found.ok_or_else(|| {
            invalid!("{} is not one of {}", quoted(text), Self::ALL.map(Self::name).join(", "))
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What one side has under a key.
pub(crate) struct Evidence<'a> {
    pub records: &'a [u8],
    pub count: u64,
    /// Whether there are several rows that were not added up.
    pub repeated: bool,
}

impl<'a> Evidence<'a> {
    /// The values of the first record, if there is one.
    #[inline(always)]
    pub(crate) fn body(&self) -> &'a [u8] {
        Record::first(self.records).map_or(&[], |first| first.body)
    }

    /// One record, which stands for `count` rows.
    pub(crate) const fn one(records: &'a [u8], count: u64) -> Self {
        Self { records, count, repeated: false }
    }
}

/// Some differences: about a thousand at most. They stay packed until they are looked at.
pub struct Batch {
    context: Arc<Context>,
    entries: Vec<Entry>,
    fields: Vec<usize>,
    records: Vec<u8>,
}

struct Entry {
    /// `None` if the sides agree.
    kind: Option<Kind>,
    fields: Range<usize>,
    records: [Range<usize>; 2],
    counts: [u64; 2],
}

impl Batch {
    /// The differences.
    pub fn iter(&self) -> impl Iterator<Item = Difference<'_>> {
        self.pairs().filter_map(Pair::difference)
    }

    /// The differences, and under [`with_equal`](crate::Comparison::with_equal) the keys that agree.
    pub fn pairs(&self) -> impl ExactSizeIterator<Item = Pair<'_>> {
        self.entries.iter().map(|entry| Pair { batch: self, entry })
    }

    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self { context, entries: Vec::new(), fields: Vec::new(), records: Vec::new() }
    }

    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        kind: Option<Kind>,
        fields: &[usize],
        left: &Evidence<'_>,
        right: &Evidence<'_>,
    ) {
        #[inline(always)]
        fn append<T: Copy>(all: &mut Vec<T>, more: &[T]) -> Range<usize> {
            all.extend_from_slice(more);
            all.len() - more.len()..all.len()
        }
        self.entries.push(Entry {
            kind,
            fields: append(&mut self.fields, fields),
            records: [append(&mut self.records, left.records), append(&mut self.records, right.records)],
            counts: [left.count, right.count],
        });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.entries.len() >= 1024 || self.records.len() >= 256 << 10
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// One key on which the sides disagree. It has the methods of a [`Pair`].
#[derive(Clone, Copy)]
pub struct Difference<'a> {
    pair: Pair<'a>,
    kind: Kind,
}

impl Difference<'_> {
    /// How they disagree.
    pub fn kind(self) -> Kind {
        self.kind
    }
}

impl<'a> Deref for Difference<'a> {
    type Target = Pair<'a>;

    fn deref(&self) -> &Pair<'a> {
        &self.pair
    }
}

/// What the two sides have under one key.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    batch: &'a Batch,
    entry: &'a Entry,
}

impl<'a> Pair<'a> {
    /// The difference, unless they agree.
    pub fn difference(self) -> Option<Difference<'a>> {
        self.entry.kind.map(|kind| Difference { pair: self, kind })
    }

    /// The key's fields and values.
    pub fn key(self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        named(&self.batch.context.plan.fields, self.packed_key())
    }

    /// For a mismatch, the fields that differ.
    pub fn fields(self) -> impl Iterator<Item = &'a str> {
        self.differing().map(|field| field.name.as_str())
    }

    /// How many rows a side has under the key.
    pub fn count(self, hand: Hand) -> u64 {
        self.entry.counts[hand as usize]
    }

    /// A side's row, its first if it has several, or their sum under `sum_by`.
    pub fn row(self, hand: Hand) -> Option<Found<'a>> {
        self.rows(hand).next()
    }

    /// A side's rows. Of a duplicate there are the first ten.
    pub fn rows(self, hand: Hand) -> impl Iterator<Item = Found<'a>> {
        let records = &self.batch.records[self.entry.records[hand as usize].clone()];
        record::records(records).map(move |record| Found { context: &self.batch.context, hand, record })
    }

    fn packed_key(self) -> &'a [u8] {
        Record::key_of(&self.batch.records[self.entry.records[0].start..])
    }

    fn differing(self) -> impl Iterator<Item = &'a Planned> {
        self.batch.fields[self.entry.fields.clone()].iter().map(|at| &self.batch.context.plan.fields[*at])
    }
}

impl fmt::Debug for Difference<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut json = String::new();
        self.write_json(&mut json);
        f.write_str(&json)
    }
}

/// One side's row in a [`Difference`], after its maps and scales.
#[derive(Clone, Copy, Debug)]
pub struct Found<'a> {
    context: &'a Context,
    hand: Hand,
    record: Record<'a>,
}

impl<'a> Found<'a> {
    /// The compared fields and their values, without the key.
    pub fn values(self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        named(self.fields(), self.packed_values())
    }

    /// One compared field's value.
    pub fn get(self, field: &str) -> Option<Value<'a>> {
        self.values().find(|(name, _)| *name == field).map(|(_, value)| value)
    }

    /// The file and the line, or the API and the record's number. A table's rows have no place.
    pub fn place(self) -> Option<(&'a str, u64)> {
        self.context.places[self.hand as usize]
            .find(self.record.place())
            .map(|(part, line)| (part.name.as_str(), line))
    }

    fn fields(self) -> &'a [Planned] {
        &self.context.plan.fields[self.context.plan.keys..]
    }

    fn packed_values(self) -> &'a [u8] {
        &self.record.body[self.record.key.len()..]
    }
}

fn named<'a>(fields: &'a [Planned], values: &'a [u8]) -> impl Iterator<Item = (&'a str, Value<'a>)> {
    fields.iter().map(|field| field.name.as_str()).zip(record::values(values).map(record::Packed::unpack))
}
