//! A row as bytes.
//!
//! A value is a header, which holds its tag and its length, then its payload. So a run of values has one
//! reading, and NULL, the empty text and the text "NULL" all differ. A record is two lengths, the key's
//! values, the other values, and the row's place in its source.
//!
//! These bytes never outlive the process that wrote them, so reading them cannot fail.

mod write;

use jiff::{Timestamp, civil::Date};
pub(crate) use write::{Buffer, Cursor, OVERHEAD};

use crate::{Decimal, Value};

const NULL: usize = 0;
const TEXT: usize = 1;
const NUMBER: usize = 2;
const WIDE_NUMBER: usize = 3;
const BIG_NUMBER: usize = 4;
const BOOLEAN: usize = 5;
const DATE: usize = 6;
const INSTANT: usize = 7;

/// The bytes of a moment's seconds, which its nanoseconds follow if it has any.
const SECONDS: usize = 5;

#[inline(always)]
fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    let first = *bytes.split_off_first()?;
    let (mut length, mut shift, mut more) = (usize::from(first & 0x7f), 7, first >= 0x80);
    while more {
        let byte = *bytes.split_off_first()?;
        (length, shift, more) = (length | usize::from(byte & 0x7f) << shift, shift + 7, byte >= 0x80);
    }
    Some(length)
}

#[inline(always)]
fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// One packed value. Two that are equal as bytes are equal as values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packed<'a> {
    tag: usize,
    payload: &'a [u8],
}

impl<'a> Packed<'a> {
    #[inline]
    pub(crate) fn unpack(self) -> Value<'a> {
        let number = || little_endian(self.payload);
        match self.tag {
            TEXT => str::from_utf8(self.payload).ok().into(),
            NUMBER | WIDE_NUMBER | BIG_NUMBER => self.number().map_or(Value::Null, Value::Number),
            BOOLEAN => Value::Boolean(number() == 1),
            DATE => {
                let packed = number() as i32;
                Date::new((packed >> 16) as i16, (packed >> 8) as i8, packed as i8)
                    .map_or(Value::Null, Value::Date)
            }
            INSTANT => {
                let (seconds, nanoseconds) = self.payload.split_at(SECONDS);
                let seconds = little_endian(seconds).cast_signed() << 24 >> 24;
                Timestamp::new(seconds, little_endian(nanoseconds) as i32).map_or(Value::Null, Value::Instant)
            }
            _ => Value::Null,
        }
    }

    #[inline(always)]
    pub(crate) fn number(self) -> Option<Decimal> {
        match self.tag {
            NUMBER => {
                let packed = little_endian(self.payload);
                let units = (packed >> 9).cast_signed() ^ -((packed >> 8).cast_signed() & 1);
                Some(Decimal::new(units.into(), packed as u8))
            }
            WIDE_NUMBER => {
                Some(Decimal::new(i128::from_le_bytes(*self.payload.last_chunk()?), self.payload[0]))
            }
            BIG_NUMBER => str::from_utf8(self.payload).ok().and_then(Decimal::unlimited),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn is_null(self) -> bool {
        self.tag == NULL
    }

    /// The bytes of a text, and none for anything else.
    #[inline(always)]
    pub(crate) fn text(self) -> Option<&'a [u8]> {
        (self.tag == TEXT).then_some(self.payload)
    }
}

/// The values in a run of them.
#[inline(always)]
pub(crate) fn values(mut bytes: &[u8]) -> impl Iterator<Item = Packed<'_>> + Clone {
    std::iter::from_fn(
        #[inline(always)]
        move || {
            let header = take_length(&mut bytes)?;
            Some(Packed { tag: header & 7, payload: bytes.split_off(..header >> 3)? })
        },
    )
}

/// One packed row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record<'a> {
    /// All of it, for copying.
    pub bytes: &'a [u8],
    /// All its values, the key's first.
    pub body: &'a [u8],
    pub key: &'a [u8],
    place: &'a [u8],
}

impl<'a> Record<'a> {
    /// The record at the start of `bytes`, unless they are empty.
    #[inline(always)]
    pub(crate) fn first(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = bytes;
        let (header, body_length) = (take_length(&mut rest)?, take_length(&mut rest)?);
        let (body, place) = (rest.split_off(..body_length)?, rest.split_off(..header & 7)?);
        Some(Self { bytes: &bytes[..bytes.len() - rest.len()], body, key: body.get(..header >> 3)?, place })
    }

    /// The key of the record at the start of `bytes`.
    #[inline(always)]
    pub(crate) fn key_of(mut bytes: &[u8]) -> &[u8] {
        take_length(&mut bytes).zip(take_length(&mut bytes)).map_or(&[], |(header, _)| &bytes[..header >> 3])
    }

    #[inline(always)]
    pub(crate) fn place(&self) -> u64 {
        little_endian(self.place)
    }
}

/// The records in a run of them.
#[inline(always)]
pub(crate) fn records(mut bytes: &[u8]) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        let record = Record::first(bytes)?;
        bytes = &bytes[record.bytes.len()..];
        Some(record)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_comes_back_as_it_went_in() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2_000 {
            let row: Vec<Value> = (0..random.usize(1..8))
                .map(|_| match random.u8(0..6) {
                    0 => Value::Null,
                    1 => (0..random.usize(..300)).map(|_| random.char(..)).collect::<String>().into(),
                    2 => Value::Number(Decimal::new(random.i128(..) >> random.u32(..128), random.u8(..))),
                    3 => Value::Boolean(random.bool()),
                    4 => Value::Date(Date::new(random.i16(-9999..=9999), random.i8(1..=12), 28).unwrap()),
                    _ => {
                        let range = Timestamp::MIN.as_nanosecond()..=Timestamp::MAX.as_nanosecond();
                        Value::Instant(Timestamp::from_nanosecond(random.i128(range)).unwrap())
                    }
                })
                .collect();
            let (mut body, mut bytes, place) =
                (Buffer::default(), Buffer::default(), random.u64(..) >> random.u32(8..64));
            row.iter().for_each(|value| body.put(value));
            bytes.put_record(&body, 0, place);

            let record = Record::first(&bytes).unwrap();
            let back: Vec<_> = values(record.body).map(Packed::unpack).collect();
            assert_eq!(
                (format!("{back:?}"), record.place(), record.bytes),
                (format!("{row:?}"), place, &bytes[..])
            );
        }
    }
}
