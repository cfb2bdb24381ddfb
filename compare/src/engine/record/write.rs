//! Writes values and records.

use super::{BIG_NUMBER, BOOLEAN, DATE, INSTANT, NULL, NUMBER, SECONDS, TEXT, WIDE_NUMBER};
use crate::{Value, notation::Take};

/// The most bytes that a value needs beside its text, and a record beside its body.
pub(crate) const OVERHEAD: usize = 24;

/// Writes into bytes that are known to be enough. Unlike a vector's length, its position can stay in a register.
pub(crate) struct Cursor<'a> {
    pub bytes: &'a mut [u8],
    pub at: usize,
}

impl Take for Cursor<'_> {
    /// Writes a value that a field's reader gave, unless it is a number of more than 38 digits.
    #[inline(always)]
    fn take(&mut self, value: &Value<'_>) {
        match value {
            Value::Text(text) => self.text(TEXT, text),
            Value::Number(number) => match number.parts().unwrap_or_default() {
                (units, places) if units.unsigned_abs() < 1 << 47 => {
                    let units = units as i64;
                    let packed = ((units << 1) ^ (units >> 63)).cast_unsigned() << 8 | u64::from(places);
                    self.short(NUMBER, packed, (packed | 1).ilog2() as usize / 8 + 1);
                }
                (units, places) => {
                    self.length(17 << 3 | WIDE_NUMBER);
                    self.copy(&[places]);
                    self.copy(&units.to_le_bytes());
                }
            },
            Value::Boolean(truth) => self.short(BOOLEAN, u64::from(*truth), 1),
            Value::Date(date) => {
                let packed =
                    i32::from(date.year()) << 16 | i32::from(date.month()) << 8 | i32::from(date.day());
                self.short(DATE, packed.cast_unsigned().into(), 4);
            }
            Value::Instant(time) if time.subsec_nanosecond() == 0 => {
                self.short(INSTANT, time.as_second().cast_unsigned(), SECONDS);
            }
            Value::Instant(time) => {
                self.length((SECONDS + 4) << 3 | INSTANT);
                self.word(time.as_second().cast_unsigned(), SECONDS);
                self.copy(&time.subsec_nanosecond().to_le_bytes());
            }
            // A reader has put every wall-clock time in a zone.
            Value::Null | Value::Local(_) => self.short(NULL, 0, 0),
        }
    }
}

impl Cursor<'_> {
    #[inline(always)]
    pub(crate) fn has_room_for(&self, text: &str) -> bool {
        self.at + text.len() + OVERHEAD <= self.bytes.len()
    }

    /// Writes a record. `body` is all its values, of which the first `key_length` bytes are the key.
    #[inline(always)]
    pub(crate) fn record(&mut self, body: &[u8], key_length: usize, place: u64) {
        let place_length = ((place | 1).ilog2() as usize / 8 + 1).min(7);
        self.length(key_length << 3 | place_length);
        self.length(body.len());
        self.copy(body);
        self.word(place, place_length);
    }

    #[inline(always)]
    pub(crate) fn copy(&mut self, bytes: &[u8]) {
        self.bytes[self.at..][..bytes.len()].copy_from_slice(bytes);
        self.at += bytes.len();
    }

    #[inline(always)]
    fn text(&mut self, tag: usize, text: &str) {
        self.length(text.len() << 3 | tag);
        self.copy(text.as_bytes());
    }

    #[inline(always)]
    fn short(&mut self, tag: usize, payload: u64, length: usize) {
        self.word(payload << 8 | (length << 3 | tag) as u64, 1 + length);
    }

    /// Writing all eight bytes and keeping some is quicker than copying a few.
    #[inline(always)]
    fn word(&mut self, word: u64, kept: usize) {
        self.bytes[self.at..][..8].copy_from_slice(&word.to_le_bytes());
        self.at += kept;
    }

    #[inline(always)]
    fn length(&mut self, mut length: usize) {
        while length >= 0x80 {
            self.copy(&[length as u8 | 0x80]);
            length >>= 7;
        }
        self.copy(&[length as u8]);
    }
}

/// Bytes that grow as they are written.
#[derive(Clone, Default)]
pub(crate) struct Buffer {
    /// All of it is initialised, so that a cursor can write past `length`.
    bytes: Vec<u8>,
    length: usize,
}

impl Buffer {
    /// A cursor at the end, with room for at least that many bytes. They count once they are kept.
    #[inline(always)]
    pub(crate) fn cursor(&mut self, room: usize) -> Cursor<'_> {
        if self.length + room > self.bytes.len() {
            self.bytes.resize(self.length + room, 0);
        }
        Cursor { bytes: &mut self.bytes, at: self.length }
    }

    #[inline(always)]
    pub(crate) fn keep(&mut self, length: usize) {
        self.length = length;
    }

    /// Lets `write` add up to `most` bytes.
    #[inline(always)]
    pub(crate) fn write<T>(&mut self, most: usize, write: impl FnOnce(&mut Cursor<'_>) -> T) -> T {
        let mut cursor = self.cursor(most);
        let result = write(&mut cursor);
        self.length = cursor.at;
        result
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, value: &Value<'_>) {
        match value {
            Value::Number(number) if number.parts().is_none() => {
                let digits = number.to_string();
                self.write(digits.len() + OVERHEAD, |cursor| cursor.text(BIG_NUMBER, &digits));
            }
            _ => {
                let mut cursor =
                    self.cursor(OVERHEAD + if let Value::Text(text) = value { text.len() } else { 0 });
                cursor.take(value);
                self.length = cursor.at;
            }
        }
    }

    pub(crate) fn put_record(&mut self, body: &[u8], key_length: usize, place: u64) {
        self.write(body.len() + OVERHEAD, |cursor| cursor.record(body, key_length, place));
    }

    #[inline(always)]
    pub(crate) fn clear(&mut self) {
        self.length = 0;
    }
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}
