//! Turns a source's cells into values of their field's type.

mod number;
mod text;
pub(crate) mod time;

use std::{borrow::Cow, sync::Arc};

use jiff::{
    Timestamp,
    civil::DateTime,
    tz::{AmbiguousOffset, Offset, TimeZone},
};
pub(crate) use number::Numbers;
use text::is_tidy;
pub(crate) use text::{tidy, trim};
use time::Written;
use uuid::Uuid;

use crate::{
    Decimal, Settings, Type, Value,
    error::{Error, Result, invalid, quoted},
    settings::ClockChange,
    value::json,
};

/// Where a value goes. Unlike a closure, it can insist on being inlined.
pub(crate) trait Take {
    fn take(&mut self, value: &Value<'_>);
}

/// Reads one column as one type, under its source's settings.
pub(crate) struct Reader {
    ty: Type,
    settings: Arc<Settings>,
    /// Whether text is compared as a spreadsheet would have saved it: see [`tidy`].
    tidy_text: bool,
    ignore_case: bool,
    /// Whether a setting changes what even the usual spelling means.
    particular: bool,
    /// Whether the source itself says that the column is of this type.
    declared: bool,
    numbers: Numbers,
    /// The most digits of a second seen so far.
    time_digits: u8,
}

impl Reader {
    pub(crate) fn new(ty: Type, settings: &Arc<Settings>) -> Self {
        Self {
            ty,
            settings: settings.clone(),
            tidy_text: true,
            ignore_case: false,
            particular: !settings.null.is_empty()
                || ty == Type::Timestamp && !settings.date_format.is_empty(),
            declared: false,
            numbers: Numbers::new(settings.decimal_mark, &settings.strip),
            time_digits: 0,
        }
    }

    pub(crate) fn text(self, tidy_text: bool, ignore_case: bool) -> Self {
        Self { tidy_text, ignore_case, particular: self.particular || ignore_case, ..self }
    }

    pub(crate) fn declared(self, column: Option<Type>) -> Self {
        let declared = column.is_some_and(|ty| ty == self.ty || ty.is_number() && self.ty.is_number());
        Self { declared, ..self }
    }

    pub(crate) fn time_digits(&self) -> u8 {
        self.time_digits
    }

    pub(crate) fn doubt(&self, commas_likely: bool) -> Option<(u64, Error)> {
        self.numbers.doubt(commas_likely)
    }

    /// The quick way to [`Reader::read_text`], for text in the usual spelling of its type. It gives the value to
    /// `out` where it is made, so that it stays in registers, and returns whether it did.
    #[inline(always)]
    pub(crate) fn read_usual(&mut self, text: &str, in_key: bool, out: &mut impl Take) -> bool {
        match self.ty {
            _ if self.particular => return false,
            Type::Text if !self.tidy_text || is_tidy(text) => out.take(&text.into()),
            Type::Integer | Type::Decimal => match self.numbers.usual(text) {
                Some((units, places)) if places == 0 || self.ty == Type::Decimal && !in_key => {
                    out.take(&Value::Number(Decimal::new(units.into(), places)));
                }
                _ => return false,
            },
            Type::Timestamp => {
                let Some(written) = time::iso(text) else { return false };
                return self.read_usual_time(written, out);
            }
            _ => return false,
        }
        true
    }

    /// The same for a time that needs no zone looked up.
    #[inline(always)]
    pub(crate) fn read_usual_time(&mut self, written: Written, out: &mut impl Take) -> bool {
        let offset = written.offset.or(self.settings.timezone.is_none().then_some(Offset::UTC));
        let Some(Ok(time)) =
            offset.filter(|_| self.ty == Type::Timestamp).map(|offset| offset.to_timestamp(written.civil))
        else {
            return false;
        };
        self.time_digits = self.time_digits.max(written.digits);
        out.take(&Value::Instant(time));
        true
    }

    /// Whether [`Reader::read`] would return the value as it is.
    #[inline(always)]
    pub(crate) fn accepts(&mut self, value: &Value<'_>) -> bool {
        match (value, self.ty) {
            (Value::Null, _) | (Value::Number(_), Type::Decimal) => true,
            (Value::Boolean(_), Type::Boolean) | (Value::Date(_), Type::Date) => true,
            (Value::Number(number), Type::Integer) => !number.has_places(),
            (Value::Instant(_), Type::Timestamp) => {
                self.time_digits = 9;
                true
            }
            _ => false,
        }
    }

    pub(crate) fn read<'a>(&mut self, value: Value<'a>, line: u64) -> Result<Value<'a>> {
        match value {
            Value::Text(Cow::Borrowed(text)) => self.read_text(text, line),
            value if self.accepts(&value) => Ok(value),
            value => self.convert(value, line),
        }
    }

    pub(crate) fn read_text<'a>(&mut self, text: &'a str, line: u64) -> Result<Value<'a>> {
        let trimmed = trim(text);
        if !self.settings.null.is_empty() && self.settings.null.iter().any(|null| null == trimmed) {
            return Ok(Value::Null);
        }
        match self.ty {
            Type::Text if self.ignore_case => Ok(self.fold_case(text)),
            Type::Text if !self.tidy_text => Ok(text.into()),
            _ if trimmed.is_empty() => Ok(Value::Null),
            Type::Text => Ok(Value::Text(tidy(trimmed))),
            Type::Decimal | Type::Integer => match self.numbers.read(trimmed, line) {
                Ok(_) if self.ty == Type::Integer && trimmed.contains("E+") => Err(invalid!(
                    "{} has lost digits in a spreadsheet; export the column as text",
                    quoted(trimmed)
                )),
                Ok(number) if self.ty == Type::Integer && number.has_places() => self.whole(number),
                Ok(number) => Ok(Value::Number(number)),
                Err(error) => self.special(trimmed, error),
            },
            Type::Date | Type::Timestamp => match time::read(trimmed, &self.settings) {
                Ok(written) => self.place(written),
                Err(error) => self.special(trimmed, error),
            },
            Type::Boolean => boolean(trimmed),
            Type::Json => json::canonical(trimmed).map(Value::from),
            Type::Uuid => uuid(trimmed),
        }
    }

    #[inline(never)]
    fn convert<'a>(&mut self, value: Value<'a>, line: u64) -> Result<Value<'a>> {
        match (value, self.ty) {
            (Value::Boolean(truth), Type::Integer | Type::Decimal) => Ok(i64::from(truth).into()),
            (Value::Number(number), Type::Integer) => self.whole(number),
            (Value::Number(number), Type::Boolean) => match number.clone().normalized().parts() {
                Some((bit @ (0 | 1), 0)) => Ok(Value::Boolean(bit == 1)),
                // MySQL's and SQLite's booleans are integers, and can hold any.
                _ if self.declared => Ok(Value::Number(number)),
                _ => boolean(&number.to_string()),
            },
            (Value::Date(date), Type::Timestamp) => self.place(Written::local(date.into(), 0)),
            (Value::Local(time), Type::Date | Type::Timestamp) => self.place(Written::local(time, 9)),
            (Value::Instant(time), Type::Date) => Ok(self.day_of(time)),
            (value, _) => {
                let text = value.into_text().unwrap_or_default();
                self.read_text(&text, line).map(Value::into_owned)
            }
        }
    }

    fn fold_case(&self, text: &str) -> Value<'static> {
        match trim(text) {
            _ if !self.tidy_text => text.to_uppercase().into(),
            "" => Value::Null,
            trimmed => tidy(trimmed).to_uppercase().into(),
        }
    }

    fn whole(&self, number: Decimal) -> Result<Value<'static>> {
        let number = number.normalized();
        // SQLite keeps a fraction in an integer column.
        if number.has_places() && !self.declared {
            return Err(invalid!("\"{number}\" is not an integer; give its field the type decimal"));
        }
        Ok(Value::Number(number))
    }

    /// A typed column may hold one of a few words that are values of its type. They are compared as text.
    #[cold]
    fn special<'a>(&self, text: &'a str, error: Error) -> Result<Value<'a>> {
        let special = matches!(text, "NaN" | "Infinity" | "-Infinity" | "infinity" | "-infinity");
        if self.declared && special { Ok(text.into()) } else { Err(error) }
    }

    /// Puts a written time on the time line, or on the calendar if the field is a date.
    #[inline(always)]
    fn place(&mut self, written: Written) -> Result<Value<'static>> {
        let zone = self.settings.timezone.as_ref();
        let by_zone = written.offset.is_some() && (zone.is_some() || written.counted);
        if self.ty == Type::Date && !by_zone {
            return Ok(Value::Date(written.civil.date()));
        }
        let offset = match (written.offset, zone) {
            (Some(offset), _) => offset,
            (None, None) => Offset::UTC,
            (None, Some(zone)) => self.offset_in(&zone.0, written.civil)?,
        };
        let Ok(time) = offset.to_timestamp(written.civil) else { return beyond(written.civil) };
        self.time_digits = self.time_digits.max(written.digits);
        Ok(if self.ty == Type::Date { self.day_of(time) } else { Value::Instant(time) })
    }

    fn day_of(&self, time: Timestamp) -> Value<'static> {
        let offset = self.settings.timezone.as_ref().map_or(Offset::UTC, |zone| zone.0.to_offset(time));
        Value::Date(offset.to_datetime(time).date())
    }

    fn offset_in(&self, zone: &TimeZone, civil: DateTime) -> Result<Offset> {
        use {AmbiguousOffset::*, ClockChange::*};
        match (zone.to_ambiguous_timestamp(civil).offset(), self.settings.clock_change) {
            (Unambiguous { offset }, _)
            | (Fold { before: offset, .. } | Gap { after: offset, .. }, Some(Earlier))
            | (Fold { after: offset, .. } | Gap { before: offset, .. }, Some(Later)) => Ok(offset),
            (change, None) => {
                let fate = if matches!(change, Fold { .. }) { "occurs twice" } else { "is skipped" };
                Err(invalid!(
                    "\"{civil}\" {fate} when the clocks change in {}",
                    zone.iana_name().unwrap_or("its zone")
                )
                .set("clock_change", "to \"earlier\" or \"later\""))
            }
        }
    }
}

/// `9999-12-31`, the usual stand-in for "never", is a day past the last moment that has a time in every zone.
#[cold]
fn beyond(civil: DateTime) -> Result<Value<'static>> {
    if civil.year() == 9999 { Ok(civil.to_string().into()) } else { Err(time::out_of_range(civil)) }
}

fn boolean(text: &str) -> Result<Value<'static>> {
    let among = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    match (among(["true", "t", "yes", "y", "1"]), among(["false", "f", "no", "n", "0"])) {
        (false, false) => {
            Err(invalid!("{} is neither true nor false", quoted(text)).set("map", "to translate it"))
        }
        (truth, _) => Ok(Value::Boolean(truth)),
    }
}

fn uuid(text: &str) -> Result<Value<'_>> {
    if text.len() == 36
        && Uuid::try_parse(text).is_ok()
        && !text.bytes().any(|byte| byte.is_ascii_uppercase())
    {
        return Ok(text.into());
    }
    let digits = text.trim_start_matches("\\x").trim_matches(['{', '}']).replace('-', "");
    let uuid = Uuid::try_parse(&digits).map(Value::uuid);
    uuid.map_err(|_| invalid!("{} is not a UUID; give its field the type text", quoted(text)))
}
