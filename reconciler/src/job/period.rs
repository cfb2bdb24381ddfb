//! Periods: the hours, days or months of a job's own zone, which clock changes make longer or shorter.

use std::{fmt, time::Duration};

use evenkeel_store::{Error, Result, named, quoted};
use jiff::{
    SignedDuration, Timestamp, ZonedDateTime,
    civil::{Date, DateTime, Time},
    tz::TimeZone,
};

named! {
    /// How long a job's periods are.
    pub enum Unit {
        /// Named like `2027-01-31T09:00+01:00`.
        Hour = "hour",
        /// Named like `2027-01-31`.
        Day = "day",
        /// Named like `2027-01`.
        Month = "month",
    }
}

impl Unit {
    pub(crate) fn longest(self) -> Duration {
        Duration::from_secs(3600 * [1, 25, 31 * 24 + 1][self as usize])
    }
}

/// The stretch of time that one run covers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Period {
    /// Its name.
    pub name: String,
    /// Its day, or its first.
    pub date: Date,
    /// Its first moment.
    pub start: ZonedDateTime,
    /// The first moment after it.
    pub end: ZonedDateTime,
}

/// Divides time into one job's periods.
pub(crate) struct Calendar<'a> {
    pub unit: Unit,
    pub zone: &'a TimeZone,
    /// When one day ends and the next begins.
    pub cutoff: Time,
}

impl fmt::Display for Calendar<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {} in {}", self.unit, self.cutoff, zone_name(self.zone))
    }
}

pub(super) fn zone_name(zone: &TimeZone) -> String {
    zone.iana_name().map_or_else(|| zone.to_offset(Timestamp::UNIX_EPOCH).to_string(), Into::into)
}

fn out_of_range(error: jiff::Error) -> Error {
    Error::Invalid(format!("the period is out of range: {error}"))
}

impl Calendar<'_> {
    pub(crate) fn named(&self, name: &str) -> Result<Period> {
        let day = |text: &str| self.start_of(text.parse().ok().filter(|_| text.len() == 10)?).ok();
        let (moment, example) = match self.unit {
            Unit::Day => (day(name), "2027-01-31"),
            Unit::Month => (day(&format!("{name}-01")).or_else(|| day(name)), "2027-01"),
            Unit::Hour => {
                let local = || {
                    self.zone
                        .to_zoned_datetime(name.parse::<DateTime>().ok().filter(|_| name.len() > 10)?)
                        .ok()
                };
                (
                    name.parse()
                        .map(|time: Timestamp| time.to_zoned_datetime(self.zone.clone()))
                        .ok()
                        .or_else(local),
                    "2027-01-31T09:00",
                )
            }
        };
        let moment = moment.ok_or_else(|| {
            Error::Invalid(format!("{} names no {}; write it like {example}", quoted(name), self.unit))
        })?;
        self.containing(moment.timestamp())
    }

    pub(crate) fn last_complete(&self, time: Timestamp) -> Result<Period> {
        self.before(&self.containing(time)?)
    }

    pub(crate) fn before(&self, period: &Period) -> Result<Period> {
        self.containing(
            period.start.timestamp().checked_sub(SignedDuration::from_secs(1)).map_err(out_of_range)?,
        )
    }

    pub(crate) fn after(&self, period: &Period) -> Result<Period> {
        self.containing(period.end.timestamp())
    }

    pub(crate) fn containing(&self, time: Timestamp) -> Result<Period> {
        self.try_containing(&time.to_zoned_datetime(self.zone.clone())).map_err(out_of_range)
    }

    fn try_containing(&self, time: &ZonedDateTime) -> Result<Period, jiff::Error> {
        if self.unit == Unit::Hour {
            let past = SignedDuration::new(
                i64::from(time.minute()) * 60 + i64::from(time.second()),
                time.subsec_nanosecond(),
            );
            let start = time.checked_sub(past)?;
            let (name, end) =
                (start.strftime("%FT%R%:z").to_string(), start.checked_add(SignedDuration::from_hours(1))?);
            return Ok(Period { name, date: start.date(), start, end });
        }
        let mut date = time.date().tomorrow()?;
        while self.start_of(date)? > *time {
            date = date.yesterday()?;
        }
        let (date, last, format) = match self.unit {
            Unit::Month => (date.first_of_month(), date.last_of_month(), "%Y-%m"),
            _ => (date, date, "%F"),
        };
        let name = date.strftime(format).to_string();
        Ok(Period { name, date, start: self.start_of(date)?, end: self.start_of(last.tomorrow()?)? })
    }

    /// A day is named for the date that has most of it.
    fn start_of(&self, day: Date) -> Result<ZonedDateTime, jiff::Error> {
        let date = if self.cutoff > Time::constant(12, 0, 0, 0) { day.yesterday()? } else { day };
        self.zone.to_zoned_datetime(date.to_datetime(self.cutoff))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_tile_time_across_clock_changes_and_are_found_by_their_names() {
        for zone in ["Europe/Berlin", "America/Havana", "America/Nuuk", "Asia/Kolkata"] {
            let zone = TimeZone::get(zone).unwrap();
            for (unit, count) in [(Unit::Hour, 9000), (Unit::Day, 400), (Unit::Month, 30)] {
                for cutoff in ["00:00", "02:30", "23:30"] {
                    let calendar = Calendar { unit, zone: &zone, cutoff: cutoff.parse().unwrap() };
                    let mut period = calendar.containing("2026-01-05T12:00Z".parse().unwrap()).unwrap();
                    for _ in 0..count {
                        let next = calendar.after(&period).unwrap();
                        assert!(
                            next.start == period.end && next.end > next.start,
                            "{next:?} after {period:?}"
                        );
                        assert_eq!(calendar.named(&next.name).unwrap(), next);
                        assert_eq!(calendar.last_complete(next.start.timestamp()).unwrap(), period);
                        period = next;
                    }
                }
            }
        }
    }

    #[test]
    fn a_day_is_as_long_as_its_clock_says() {
        let zone = TimeZone::get("Europe/Berlin").unwrap();
        let bounds = |cutoff: &str, name| {
            let period = Calendar { unit: Unit::Day, zone: &zone, cutoff: cutoff.parse().unwrap() }
                .named(name)
                .unwrap();
            format!("{} {}", period.start.timestamp(), period.end.timestamp())
        };
        assert_eq!(bounds("00:00", "2026-03-29"), "2026-03-28T23:00:00Z 2026-03-29T22:00:00Z");
        assert_eq!(bounds("00:00", "2026-10-25"), "2026-10-24T22:00:00Z 2026-10-25T23:00:00Z");
        assert_eq!(bounds("23:00", "2026-01-10"), "2026-01-09T22:00:00Z 2026-01-10T22:00:00Z");
    }
}
