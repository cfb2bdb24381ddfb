//! The limits on input. Each is far above what real exports need, and is refused as soon as it is passed.

/// Bytes in one record: a CSV row, a JSON line, an XML text, an MT940 field.
pub(crate) const RECORD_BYTES: usize = 16 << 20;
/// Columns in one source, which is also a spreadsheet's limit.
pub(crate) const COLUMNS: usize = 16_384;
/// Distinct members among all the JSON objects of one file or API.
pub(crate) const MEMBERS: usize = 2_000;
/// Levels of JSON, of XML, and of brackets in a filter.
pub(crate) const NESTING: usize = 64;
/// Digits in a number, before and after its point.
pub(crate) const DIGITS: i64 = 1_000;
/// Distinct values of the currency field.
pub(crate) const CURRENCIES: usize = 1_000;
/// An archive may unpack to this many times its size...
pub(crate) const UNPACK_RATIO: u64 = 200;
/// ...or to this many bytes, if that is more.
pub(crate) const UNPACK_FLOOR: u64 = 32 << 20;
/// Archives within archives.
pub(crate) const ARCHIVE_DEPTH: usize = 3;
/// Bytes in one HTTP response, unpacked.
pub(crate) const RESPONSE_BYTES: u64 = 128 << 20;
/// Details in one camt.053 entry.
pub(crate) const ENTRY_DETAILS: usize = 1_000_000;

pub(crate) fn record_too_long() -> crate::Error {
    crate::error::invalid!(
        "the record is longer than the limit of {} MiB; look for a quote that is never closed, or a file of \
         another format",
        RECORD_BYTES >> 20
    )
}
