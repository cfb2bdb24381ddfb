//! Moments, as people give them.

use jiff::{Timestamp, civil::Date, tz::TimeZone};

/// A time with its offset, or a date for its start in UTC. A time without an offset is neither.
pub fn moment(text: &str) -> Option<Timestamp> {
    let date = || text.parse::<Date>().ok().filter(|_| text.len() == 10);
    text.parse().ok().or_else(|| TimeZone::UTC.to_timestamp(date()?.into()).ok())
}
