//! When a job runs, when its days end, and when its bill should be there.

use std::{fmt, str::FromStr, time::Duration};

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use evenkeel_compare::scalar;
use evenkeel_store::{Error, Length, Result};
use jiff::{Timestamp, civil::Time, tz::TimeZone};
use serde::{Deserialize, Deserializer};

use super::Period;

/// A cron expression of five fields. A fixed time that a clock change skips fires right after the gap, and one
/// that it repeats fires once.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Schedule {
    text: String,
    cron: Cron,
}

impl Schedule {
    /// The first firing after `time`.
    pub fn after(&self, time: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        self.cron
            .find_next_occurrence(&time.to_zoned_datetime(zone.clone()), false)
            .ok()
            .map(|time| time.timestamp())
    }

    /// The last firing up to `time`.
    pub(crate) fn latest(&self, time: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let second = Timestamp::from_second(time.as_second()).ok()?.to_zoned_datetime(zone.clone());
        self.cron.find_previous_occurrence(&second, true).ok().map(|time| time.timestamp())
    }
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |cause: &dyn fmt::Display| {
            Error::Invalid(format!(
                "{text:?} is not a schedule of five fields, such as \"30 10 * * *\": {cause}"
            ))
        };
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
        let cron = parser
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build()
            .parse(text)
            .map_err(|error| refuse(&error))?;
        let schedule = Self { text: text.into(), cron };
        schedule.after(Timestamp::now(), &TimeZone::UTC).ok_or_else(|| refuse(&"it never fires"))?;
        Ok(schedule)
    }
}

impl TryFrom<String> for Schedule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Where one day ends, and which rows may have been booked on the other side of that line.
#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub struct Cutoff {
    /// The time of day.
    pub at: Time,
    /// A row on one side only that was booked this close to a period's end waits for the next period's run.
    #[serde(deserialize_with = "Length::duration")]
    pub window: Duration,
    /// The field that says when a row was booked. It need not be compared, nor be on both sides.
    pub field: Option<String>,
}

impl Default for Cutoff {
    fn default() -> Self {
        Self { at: Time::midnight(), window: Duration::from_secs(600), field: None }
    }
}

impl<'de> Deserialize<'de> for Cutoff {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(transparent)]
        struct Long(#[serde(with = "Cutoff")] Cutoff);
        let lengthen = |short| match short {
            BillDue::At(at) => Long(Self { at, ..Self::default() }),
            BillDue::After(window) => Long(Self { window, ..Self::default() }),
        };
        scalar::word_or_table(from, lengthen).map(|Long(cutoff)| cutoff)
    }
}

/// From when on a period's missing file is a fault.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub enum BillDue {
    /// The first time that the job's clock shows this after the period's end.
    At(Time),
    /// This long after the period's end.
    After(Duration),
}

impl Default for BillDue {
    fn default() -> Self {
        Self::After(Duration::from_secs(25 * 3600))
    }
}

impl BillDue {
    pub(crate) fn of(self, Period { end, .. }: &Period) -> Timestamp {
        let due = match self {
            Self::After(length) => end.checked_add(length),
            Self::At(time) if time > end.time() => end.with().time(time).build(),
            Self::At(time) => end.tomorrow().and_then(|day| day.with().time(time).build()),
        };
        due.map_or(Timestamp::MAX, |due| due.timestamp())
    }
}

impl TryFrom<String> for BillDue {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let parsed = match text.contains(':') {
            true => Time::strptime("%H:%M", &text).ok().or_else(|| text.parse().ok()).map(Self::At),
            false => text.parse().ok().map(|Length(length)| Self::After(length)),
        };
        parsed.ok_or_else(|| {
            Error::Invalid(format!("{text:?} is neither a time such as 23:00 nor a length such as 10m"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daily_schedule_fires_once_on_the_days_of_both_clock_changes() {
        let (zone, schedule) =
            (TimeZone::get("Europe/Berlin").unwrap(), "30 2 * * *".parse::<Schedule>().unwrap());
        let firings = |from: &str| {
            let start: Timestamp = from.parse().unwrap();
            let minutes = (0..48 * 60).map(|minute| start + Duration::from_millis(minute * 60_000 + 700));
            let mut seen: Vec<_> =
                minutes.map(|time| schedule.latest(time, &zone).unwrap().to_string()).collect();
            seen.dedup();
            seen
        };
        assert_eq!(
            firings("2026-03-28T12:00Z"),
            ["2026-03-28T01:30:00Z", "2026-03-29T01:00:00Z", "2026-03-30T00:30:00Z"]
        );
        assert_eq!(
            firings("2026-10-24T12:00Z"),
            ["2026-10-24T00:30:00Z", "2026-10-25T00:30:00Z", "2026-10-26T01:30:00Z"]
        );
    }

    #[test]
    fn a_schedule_that_cannot_work_is_refused() {
        for text in ["0 30 10 * * *", "61 * * * *", "0 0 30 2 *", "daily"] {
            assert!(text.parse::<Schedule>().unwrap_err().to_string().contains("five fields"), "{text}");
        }
    }
}
