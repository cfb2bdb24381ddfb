//! What a comparison found, in numbers.

use crate::{
    Kind, Total,
    totals::{Cause, Explained},
};

/// The outcome of a whole comparison.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// What was read on the left.
    pub left: SideSummary,
    /// What was read on the right.
    pub right: SideSummary,
    /// What became of the keys.
    pub counts: Counts,
    /// One for each currency, if there is an amount field.
    pub totals: Vec<Total>,
    /// What was passed over: titles, footers, columns that only one side has.
    pub notes: Vec<String>,
    /// The signs that a side may have been cut off. They are among the notes too.
    pub doubts: Vec<String>,
}

/// What was read on one side.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SideSummary {
    /// The names of its table, files or API.
    pub parts: Vec<String>,
    /// The rows that were compared.
    pub rows: u64,
    /// The rows that `where`, or a look-up, left out.
    pub filtered: u64,
    /// The bytes that went to disk, past the memory budget.
    pub spilled: u64,
}

/// Keys, by what became of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Counts {
    /// Equal on both sides, the tolerated included.
    pub matched: u64,
    /// Equal only within a tolerance or a column's precision.
    pub tolerated: u64,
    /// Only on the left.
    pub only_left: u64,
    /// Only on the right.
    pub only_right: u64,
    /// On both sides, with fields that differ.
    pub mismatch: u64,
    /// More than once on a side.
    pub duplicate: u64,
}

impl Counts {
    /// The keys that differ in any way.
    pub fn differences(&self) -> u64 {
        self.only_left + self.only_right + self.mismatch + self.duplicate
    }

    pub(crate) fn add(&mut self, cause: Cause) {
        self.tolerated += u64::from(cause == Cause::Tolerated);
        *match cause {
            Cause::Equal | Cause::Tolerated => &mut self.matched,
            Cause::Difference(Kind::OnlyLeft) => &mut self.only_left,
            Cause::Difference(Kind::OnlyRight) => &mut self.only_right,
            Cause::Difference(Kind::Mismatch) => &mut self.mismatch,
            Cause::Difference(Kind::Duplicate) => &mut self.duplicate,
        } += 1;
    }
}

/// The counts and amounts of some partitions.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub counts: Counts,
    pub explained: Explained,
}

impl Tally {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.counts.matched += other.counts.matched;
        self.counts.tolerated += other.counts.tolerated;
        self.counts.only_left += other.counts.only_left;
        self.counts.only_right += other.counts.only_right;
        self.counts.mismatch += other.counts.mismatch;
        self.counts.duplicate += other.counts.duplicate;
        self.explained.merge(&other.explained);
    }
}

/// A source's notes. Thousands of files may each have one, so only the first are kept.
#[derive(Debug, Default)]
pub(crate) struct Notes {
    kept: Vec<String>,
    dropped: u64,
    /// The first sign that the source may not be whole.
    pub doubt: Option<String>,
}

impl Notes {
    pub(crate) fn add(&mut self, note: String) {
        if self.kept.len() < 50 { self.kept.push(note) } else { self.dropped += 1 }
    }

    pub(crate) fn into_vec(mut self) -> Vec<String> {
        self.kept.extend((self.dropped > 0).then(|| format!("and {} more notes", self.dropped)));
        self.kept
    }
}
