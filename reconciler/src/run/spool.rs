//! Holds a run's findings between the comparison and the database, in bounded memory.
//!
//! They come back in the order of their keys' hashes. That brings each together with the mark of its stored
//! discrepancy, and has the index grow at one end instead of everywhere.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
};

use evenkeel_compare::Kind;
use evenkeel_store::{Error, Result};

pub(crate) const BUCKET_BITS: u32 = 10;
const MEMORY: usize = 32 << 20;
/// With a million marks, one other key in 17 is kept in vain.
const FILTER_BITS: usize = 1 << 24;

/// What a run found under one key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Entry<'a> {
    /// `None` if the sides agree.
    pub kind: Option<Kind>,
    /// Whether it was booked near the start of the period, and near its end.
    pub near: [bool; 2],
    pub key: &'a str,
    pub evidence: &'a str,
    pub amount: &'a str,
    pub currency: &'a str,
}

#[derive(Default)]
struct Bucket {
    spilled: Vec<Range<u64>>,
    bytes: Vec<u8>,
}

pub(crate) struct Spool {
    /// The last is given out first.
    buckets: Vec<Bucket>,
    held: usize,
    file: Option<File>,
    marked: Vec<u64>,
}

/// The entries and marks of a range of hashes.
#[derive(Default)]
pub(crate) struct Sheaf(Vec<u8>);

impl Spool {
    pub(super) fn new() -> Self {
        let buckets = (0..1 << BUCKET_BITS).map(|_| Bucket::default()).collect();
        Self { buckets, held: 0, file: None, marked: Vec::new() }
    }

    /// Notes that a discrepancy with this hash is stored, and must be looked at even if nothing is found.
    pub(super) fn mark(&mut self, hash: i64) -> Result<()> {
        self.marked.resize(FILTER_BITS / 64, 0);
        self.marked[hash as usize % FILTER_BITS / 64] |= 1 << (hash & 63);
        self.add_bare(hash)
    }

    /// Adds a hash with no entry.
    pub(super) fn add_bare(&mut self, hash: i64) -> Result<()> {
        self.append(hash, u8::MAX, &[])
    }

    pub(super) fn has_marks(&self) -> bool {
        !self.marked.is_empty()
    }

    pub(super) fn may_be_marked(&self, hash: i64) -> bool {
        self.marked.get(hash as usize % FILTER_BITS / 64).is_some_and(|word| word & 1 << (hash & 63) != 0)
    }

    pub(super) fn add(&mut self, hash: i64, entry: Entry<'_>) -> Result<()> {
        let tag = entry.kind.map_or(4, |kind| kind as u8) << 2
            | u8::from(entry.near[0]) << 1
            | u8::from(entry.near[1]);
        self.append(hash, tag, &[entry.key, entry.evidence, entry.amount, entry.currency])
    }

    fn append(&mut self, hash: i64, tag: u8, texts: &[&str]) -> Result<()> {
        let descending = (i64::MAX.wrapping_sub(hash).cast_unsigned() >> (64 - BUCKET_BITS)) as usize;
        let bytes = &mut self.buckets[descending].bytes;
        let before = bytes.len();
        bytes.extend(hash.to_le_bytes());
        bytes.push(tag);
        for text in texts {
            bytes.extend((text.len() as u32).to_le_bytes());
            bytes.extend(text.as_bytes());
        }
        self.held += bytes.len() - before;
        if self.held > MEMORY { self.spill().map_err(no_room) } else { Ok(()) }
    }

    fn spill(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        let mut end = file.stream_position()?;
        for bucket in self.buckets.iter_mut().filter(|bucket| !bucket.bytes.is_empty()) {
            file.write_all(&bucket.bytes)?;
            bucket.spilled.push(end..end + bucket.bytes.len() as u64);
            end += bucket.bytes.len() as u64;
            bucket.bytes.clear();
        }
        self.held = 0;
        Ok(())
    }

    /// The next range, of at least `bytes` unless it is the last.
    pub(crate) fn take(&mut self, bytes: usize) -> Result<Option<Sheaf>> {
        let mut sheaf = Sheaf::default();
        while sheaf.0.len() < bytes
            && let Some(bucket) = self.buckets.pop()
        {
            for (range, file) in bucket.spilled.iter().zip(self.file.iter().cycle()) {
                let mut file: &File = file;
                file.seek(SeekFrom::Start(range.start)).map_err(no_room)?;
                file.take(range.end - range.start).read_to_end(&mut sheaf.0).map_err(no_room)?;
            }
            sheaf.0.extend(bucket.bytes);
        }
        Ok((!sheaf.0.is_empty()).then_some(sheaf))
    }
}

impl Sheaf {
    /// The hashes of a spool that has no entries. Those of one bucket come together.
    pub(crate) fn bare_hashes(&self) -> impl Iterator<Item = i64> {
        self.0.as_chunks::<9>().0.iter().map(|[hash @ .., _]| i64::from_le_bytes(*hash))
    }

    /// Each hash, ascending, with its entry or with `None` for a mark.
    pub(super) fn entries(&self) -> Result<Vec<(i64, Option<Entry<'_>>)>> {
        let (mut rest, mut entries) = (&self.0[..], Vec::new());
        while !rest.is_empty() {
            entries.push(read(&mut rest).ok_or_else(|| no_room(io::ErrorKind::InvalidData.into()))?);
        }
        entries.sort_unstable_by_key(|(hash, _)| *hash);
        Ok(entries)
    }
}

fn read<'a>(bytes: &mut &'a [u8]) -> Option<(i64, Option<Entry<'a>>)> {
    let (hash, tag) = (i64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?), *bytes.split_off_first()?);
    if tag == u8::MAX {
        return Some((hash, None));
    }
    let mut text = || {
        let length = u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?);
        str::from_utf8(bytes.split_off(..length as usize)?).ok()
    };
    let (kind, near) = (Kind::ALL.get(usize::from(tag >> 2)).copied(), [tag & 2 != 0, tag & 1 != 0]);
    Some((
        hash,
        Some(Entry { kind, near, key: text()?, evidence: text()?, amount: text()?, currency: text()? }),
    ))
}

fn no_room(error: io::Error) -> Error {
    Error::Unavailable(format!(
        "cannot keep the differences in {}: {error}; TMPDIR names another folder",
        std::env::temp_dir().display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everything_comes_back_in_order_after_spilling() {
        let (mut spool, evidence) = (Spool::new(), "é".repeat(2000));
        let hashes = (0..20_000_i64)
            .map(|number| number.wrapping_mul(0x1e37_79b9_7f4a_7c15))
            .chain([i64::MIN, i64::MAX]);
        let entry = |hash: i64| {
            let (kind, near) = (Kind::ALL.get(hash as usize % 5).copied(), [hash % 3 == 0, hash % 11 == 0]);
            (hash % 7 != 0).then_some(Entry {
                kind,
                near,
                key: "k",
                evidence: &evidence,
                amount: "",
                currency: "EUR",
            })
        };
        for hash in hashes.clone() {
            match entry(hash) {
                Some(entry) => spool.add(hash, entry).unwrap(),
                None => spool.mark(hash).unwrap(),
            }
        }
        assert!(spool.file.is_some() && spool.may_be_marked(0));
        let mut expected: Vec<_> = hashes.collect();
        expected.sort_unstable();
        let mut expected = expected.into_iter();
        while let Some(sheaf) = spool.take(1 << 20).unwrap() {
            for found in sheaf.entries().unwrap() {
                assert_eq!(Some(found), expected.next().map(|hash| (hash, entry(hash))));
            }
        }
        assert_eq!(expected.next(), None);
    }
}
