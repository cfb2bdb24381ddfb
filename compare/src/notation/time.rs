//! Dates and times as people write them.

use jiff::{
    SignedDuration, Timestamp,
    civil::{Date, DateTime, Time},
    fmt::strtime,
    tz::Offset,
};

use crate::{
    Decimal, Settings,
    error::{Error, Result, invalid, quoted},
    settings::DateOrder,
};

/// A date or time as it was written, before any time zone is applied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Written {
    pub civil: DateTime,
    pub offset: Option<Offset>,
    /// How many digits its fraction of a second has.
    pub digits: u8,
    /// It was a count since the epoch, so its offset says nothing about the writer's day.
    pub counted: bool,
}

impl Written {
    #[inline(always)]
    pub(crate) fn local(civil: DateTime, digits: u8) -> Self {
        Self { civil, offset: None, digits, counted: false }
    }
}

/// Reads a date or time by the source's own formats, or else in any spelling that has one meaning.
pub(crate) fn read(text: &str, settings: &Settings) -> Result<Written> {
    let own = settings.date_format.iter().find_map(|format| formatted(text, format));
    own.or_else(|| iso(text)).map_or_else(|| spelled(text, settings.date_order), Ok)
}

/// Reads ISO 8601's usual form: `2026-03-04`, then perhaps a clock and a zone.
#[inline(always)]
pub(crate) fn iso(text: &str) -> Option<Written> {
    let ([y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2], rest) = text.as_bytes().split_first_chunk()? else {
        return None;
    };
    let year = i16::from(pair(*y1, *y2)?) * 100 + i16::from(pair(*y3, *y4)?);
    let date = Date::new(year, pair(*m1, *m2)?, pair(*d1, *d2)?).ok()?;
    match rest {
        [b'T' | b' ', clock @ ..] => with_clock(date, clock),
        [] => Some(midnight(date)),
        _ => None,
    }
}

/// Reads any other spelling that has one meaning, given the order of day and month if that is set.
fn spelled(text: &str, order: Option<DateOrder>) -> Result<Written> {
    let unreadable = || {
        invalid!("{} is not a date or time that exists, in a known spelling", quoted(text)).set(
            "date_format",
            "to its pattern, such as \"%d%m%Y\", or to \"unix\", \"unix_ms\" or \"excel\"",
        )
    };
    if let Some(written) = compact(text) {
        return Ok(written);
    }
    let clock_at =
        text.find(':').map(|colon| text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let (day, clock) = text.split_at(clock_at.unwrap_or(text.len()));
    let date = match readings(day, order).ok_or_else(unreadable)? {
        Readings::One(date) => date,
        Readings::Several => {
            return Err(invalid!(
                "{} is ambiguous, as its day, month and year could be in several orders",
                quoted(text)
            )
            .set("date_order", "to \"dmy\", \"mdy\" or \"ymd\""));
        }
    };
    if clock.is_empty() {
        Ok(midnight(date))
    } else {
        with_clock(date, clock.as_bytes()).ok_or_else(unreadable)
    }
}

/// Reads text by a `date_format`: a `strptime` pattern, or the name of a way to count.
fn formatted(text: &str, format: &str) -> Option<Written> {
    let (civil, offset) = match format {
        "unix" => (count(text, Date::constant(1970, 1, 1), 1_000_000_000)?, Some(Offset::UTC)),
        "unix_ms" => (count(text, Date::constant(1970, 1, 1), 1_000_000)?, Some(Offset::UTC)),
        // A fraction of a day is a float, good to about a millisecond.
        "excel" => {
            let time = count(text, Date::constant(1899, 12, 30), 86_400_000_000_000)?;
            (time.round(jiff::Unit::Millisecond).ok()?, None)
        }
        pattern => {
            let parsed = strtime::parse(pattern, text).ok()?;
            (parsed.to_datetime().ok()?, parsed.offset())
        }
    };
    let digits = match format {
        "unix_ms" => 3,
        _ => (0..9).find(|digits| civil.subsec_nanosecond() % 10_i32.pow(9 - digits) == 0).unwrap_or(9) as u8,
    };
    Some(Written { civil, offset, digits, counted: format.starts_with("unix") })
}

fn count(text: &str, epoch: Date, nanoseconds_each: i64) -> Option<DateTime> {
    let (units, places) = Decimal::plain(text)?.times(&nanoseconds_each.into()).parts()?;
    let nanoseconds = units / 10_i128.checked_pow(places.into())?;
    let elapsed: SignedDuration = Timestamp::from_nanosecond(nanoseconds).ok()?.as_duration();
    DateTime::from(epoch).checked_add(elapsed).ok()
}

/// `20260304` or `20260304101112`. With the year last, the month would be 19 or 20, so there is no doubt.
fn compact(text: &str) -> Option<Written> {
    let pattern = match text.len() {
        8 => "%Y%m%d",
        14 => "%Y%m%d%H%M%S",
        _ => return None,
    };
    let plausible =
        (text.starts_with("19") || text.starts_with("20")) && text.bytes().all(|b| b.is_ascii_digit());
    plausible.then(|| formatted(text, pattern))?
}

enum Readings {
    One(Date),
    Several,
}

#[derive(Clone, Copy)]
enum Token {
    Number { value: i16, width: usize },
    Month(i8),
}

fn readings(text: &str, order: Option<DateOrder>) -> Option<Readings> {
    let [a, b, c] = tokens(text)?;
    let read = |order| {
        let (year, month, day) = match order {
            DateOrder::Dmy => (c, b, a),
            DateOrder::Mdy => (c, a, b),
            DateOrder::Ymd => (a, b, c),
        };
        let small = |token| match token {
            Token::Number { value, width: 1 | 2 } => Some(value as i8),
            _ => None,
        };
        let year = match year {
            Token::Number { value, width: 4 } => value,
            Token::Number { value, width: 2 } => value + if value < 69 { 2000 } else { 1900 },
            _ => return None,
        };
        let month = if let Token::Month(month) = month { month } else { small(month)? };
        Date::new(year, month, small(day)?).ok()
    };
    let is_year = |token| matches!(token, Token::Number { width: 4, .. });
    let named = [a, b].iter().any(|token| matches!(token, Token::Month(_)));
    let orders: &[DateOrder] = match &order {
        _ if is_year(a) => &[DateOrder::Ymd],
        _ if is_year(c) && named => &[DateOrder::Dmy, DateOrder::Mdy],
        Some(order) => std::slice::from_ref(order),
        // Where dates are written with dots and the year last, the day is first.
        None if is_year(c) && text.contains('.') => &[DateOrder::Dmy],
        None => &[DateOrder::Dmy, DateOrder::Mdy, DateOrder::Ymd],
    };
    let mut dates = orders.iter().filter_map(|order| read(*order));
    let first = dates.next()?;
    Some(if dates.all(|date| date == first) { Readings::One(first) } else { Readings::Several })
}

/// The three numbers and month names in a date, without its punctuation and its day of the week.
fn tokens(mut text: &str) -> Option<[Token; 3]> {
    const MONTHS: &str =
        "january february march april may june july august september october november december";
    const DAYS: &str = "monday tuesday wednesday thursday friday saturday sunday";
    const FILLERS: [&str; 6] = ["t", "at", "st", "nd", "rd", "th"];
    let named = |names: &str, word: &str| {
        let begins =
            |name: &str| name.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word));
        names.split(' ').position(|name| word.len() >= 3 && begins(name))
    };
    let (mut tokens, mut count) = ([Token::Month(0); 3], 0);
    loop {
        text =
            text.trim_start_matches(['-', '/', '.', ',', ' ', '\u{a0}', '年', '月', '日', '년', '월', '일']);
        let Some(first) = text.bytes().next() else { return (count == 3).then_some(tokens) };
        let same_kind = if first.is_ascii_digit() { u8::is_ascii_digit } else { u8::is_ascii_alphabetic };
        let word;
        (word, text) = text.split_at(text.bytes().take_while(same_kind).count());
        let token = if first.is_ascii_digit() {
            Token::Number { value: word.parse().ok()?, width: word.len() }
        } else if let Some(month) = named(MONTHS, word) {
            Token::Month(month as i8 + 1)
        } else if named(DAYS, word).is_some()
            || FILLERS.iter().any(|filler| filler.eq_ignore_ascii_case(word))
        {
            continue;
        } else {
            return None;
        };
        *tokens.get_mut(count)? = token;
        count += 1;
    }
}

/// Reads `H:MM`, then perhaps seconds, their fraction, AM or PM, and a zone.
#[inline(always)]
fn with_clock(date: Date, clock: &[u8]) -> Option<Written> {
    let (mut hour, minute, mut rest) = match clock {
        [h1, h2, b':', m1, m2, rest @ ..] => (pair(*h1, *h2)?, pair(*m1, *m2)?, rest),
        [h, b':', m1, m2, rest @ ..] => (pair(b'0', *h)?, pair(*m1, *m2)?, rest),
        _ => return None,
    };
    let (mut second, mut nanosecond, mut digits) = (0, 0, 0);
    if let [b':', s1, s2, after @ ..] = rest {
        (second, rest) = (pair(*s1, *s2)?, after);
        if let [b'.' | b',', after @ ..] = rest {
            rest = after;
            while let ([digit @ b'0'..=b'9', after @ ..], 0..9) = (rest, digits) {
                (nanosecond, digits, rest) = (nanosecond * 10 + i32::from(digit - b'0'), digits + 1, after);
            }
            nanosecond *= 10_i32.pow(u32::from(9 - digits));
        }
    }
    let offset = match rest {
        [] => None,
        [b'Z'] => Some(Offset::UTC),
        _ => suffix(rest, &mut hour)?,
    };
    let time = Time::new(hour, minute, second, nanosecond).ok()?;
    Some(Written { civil: date.to_datetime(time), offset, digits, counted: false })
}

/// Reads what follows a clock. Zones such as `CST` or `IST` name several offsets, so they are not read.
fn suffix(text: &[u8], hour: &mut i8) -> Option<Option<Offset>> {
    let mut rest = text.strip_prefix("\u{202f}".as_bytes()).unwrap_or(text).trim_ascii_start();
    if let [half @ (b'A' | b'a' | b'P' | b'p'), b'M' | b'm', after @ ..] = rest {
        (1..=12).contains(hour).then_some(())?;
        *hour = *hour % 12 + if half.eq_ignore_ascii_case(&b'p') { 12 } else { 0 };
        rest = after.trim_ascii_start();
    }
    let (sign, amount) = match rest {
        [] => return Some(None),
        b"Z" | b"z" | b"UTC" | b"GMT" => return Some(Some(Offset::UTC)),
        _ => rest.strip_prefix(b"UTC").or(rest.strip_prefix(b"GMT")).unwrap_or(rest).split_first()?,
    };
    let (hours, minutes) = match *amount {
        [h] => (pair(b'0', h)?, 0),
        [h1, h2] => (pair(h1, h2)?, 0),
        [h1, h2, m1, m2] | [h1, h2, b':', m1, m2] => (pair(h1, h2)?, pair(m1, m2).filter(|m| *m < 60)?),
        _ => return None,
    };
    let seconds = i32::from(hours) * 3600 + i32::from(minutes) * 60;
    match sign {
        b'+' => Offset::from_seconds(seconds).ok().map(Some),
        b'-' => Offset::from_seconds(-seconds).ok().map(Some),
        _ => None,
    }
}

#[inline(always)]
fn pair(tens: u8, ones: u8) -> Option<i8> {
    let (tens, ones) = (tens.wrapping_sub(b'0'), ones.wrapping_sub(b'0'));
    (tens < 10 && ones < 10).then(|| (tens * 10 + ones) as i8)
}

fn midnight(date: Date) -> Written {
    Written::local(date.into(), 0)
}

pub(crate) fn out_of_range(time: impl std::fmt::Display) -> Error {
    invalid!("\"{time}\" is outside the years that can be compared")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, order: Option<DateOrder>) -> Result<String> {
        let written = super::read(text, &Settings { date_order: order, ..Settings::default() })?;
        Ok(format!(
            "{}{}",
            written.civil,
            written.offset.map(|offset| offset.to_string()).unwrap_or_default()
        ))
    }

    #[test]
    fn a_spelling_with_one_meaning_needs_no_setting() {
        for text in [
            "2026-03-25",
            "2026/3/25",
            "20260325",
            "25/03/2026",
            "3/25/2026",
            "25.03.2026",
            "25 Mar 2026",
            "Wednesday, March 25th, 2026",
            "25-MAR-2026",
            "2026年3月25日",
        ] {
            assert_eq!(read(text, None).unwrap(), "2026-03-25T00:00:00", "{text}");
        }
        for (text, time) in [
            ("2026-03-25 9:05", "2026-03-25T09:05:00"),
            ("20260325090501", "2026-03-25T09:05:01"),
            ("3/25/2026 12:05:01 AM", "2026-03-25T00:05:01"),
            ("2026-03-25T21:05:01,25-0530", "2026-03-25T21:05:01.25-05:30"),
            ("Wed, 25 Mar 2026 21:05:01 GMT", "2026-03-25T21:05:01+00"),
            ("04/04/2026 1:00 pm UTC+8", "2026-04-04T13:00:00+08"),
        ] {
            assert_eq!(read(text, None).unwrap(), time, "{text}");
        }
    }

    #[test]
    fn the_date_order_settles_an_ambiguous_spelling() {
        for text in ["03/04/2026", "03.04.26", "3-4-2026"] {
            assert_eq!(read(text, None).unwrap_err().setting(), Some("date_order"), "{text}");
            assert_eq!(read(text, Some(DateOrder::Dmy)).unwrap(), "2026-04-03T00:00:00");
            assert_eq!(read(text, Some(DateOrder::Mdy)).unwrap(), "2026-03-04T00:00:00");
        }
        assert!(read("25/03/2026", Some(DateOrder::Mdy)).is_err());
    }

    #[test]
    fn what_only_resembles_a_time_is_refused() {
        for text in
            ["2026-02-30", "46085", "2026-03-25 25:00", "2026-03-25 10:00 CST", "13:00 PM", "é:é", "1/2"]
        {
            assert!(read(text, None).is_err(), "{text}");
        }
    }

    #[test]
    fn counted_times_are_read_when_named() {
        let read = |text, format| formatted(text, format).unwrap().civil.to_string();
        assert_eq!(read("1774472701", "unix"), "2026-03-25T21:05:01");
        assert_eq!(read("1774472701250", "unix_ms"), "2026-03-25T21:05:01.25");
        assert_eq!(read("46106.333333333336", "excel"), "2026-03-25T08:00:00");
    }
}
