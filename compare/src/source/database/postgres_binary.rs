//! PostgreSQL's binary values.

use std::fmt::Write;

use jiff::{SignedDuration, Timestamp, civil};

use super::undecodable;
use crate::{Decimal, Result, Type, Value};

/// How a column's values arrive.
#[derive(Clone, Copy, Debug)]
pub(super) enum Wire {
    Boolean,
    Integer,
    Float4,
    Float8,
    Numeric,
    Date,
    Local,
    Instant,
    Uuid,
    Bytes,
    Json,
    Text,
    /// Any other type. The server turns it into text, which also takes the padding off a `char(n)`.
    Other,
}

impl Wire {
    pub(super) fn of(oid: u32) -> Self {
        match oid {
            16 => Self::Boolean,
            17 => Self::Bytes,
            20 | 21 | 23 => Self::Integer,
            25 | 1043 => Self::Text,
            114 | 3802 => Self::Json,
            700 => Self::Float4,
            701 => Self::Float8,
            790 | 1700 => Self::Numeric,
            1082 => Self::Date,
            1114 => Self::Local,
            1184 => Self::Instant,
            2950 => Self::Uuid,
            _ => Self::Other,
        }
    }

    /// What to select the column with. The cast to `numeric` is for `money`, and costs a `numeric` nothing.
    pub(super) fn cast(self) -> &'static str {
        match self {
            Self::Json | Self::Other => "::text",
            Self::Numeric => "::numeric",
            _ => "",
        }
    }

    pub(super) fn ty(self) -> Option<Type> {
        Some(match self {
            Self::Boolean => Type::Boolean,
            Self::Integer => Type::Integer,
            Self::Float4 | Self::Float8 | Self::Numeric => Type::Decimal,
            Self::Date => Type::Date,
            Self::Local | Self::Instant => Type::Timestamp,
            Self::Uuid => Type::Uuid,
            Self::Json => Type::Json,
            Self::Text | Self::Other => Type::Text,
            Self::Bytes => return None,
        })
    }

    #[inline]
    pub(super) fn decode(self, bytes: &[u8]) -> Result<Value<'_>> {
        let value = match self {
            Self::Text | Self::Json | Self::Other => str::from_utf8(bytes).ok().map(Value::from),
            Self::Boolean => Some(Value::Boolean(bytes != [0])),
            Self::Integer => integer(bytes).map(Value::from),
            Self::Float4 => bytes.try_into().ok().map(|bytes| Value::float(f32::from_be_bytes(bytes))),
            Self::Float8 => bytes.try_into().ok().map(|bytes| Value::float(f64::from_be_bytes(bytes))),
            Self::Numeric => numeric(bytes),
            Self::Date => integer(bytes).and_then(date),
            Self::Local | Self::Instant => {
                integer(bytes).and_then(|micros| time(micros, matches!(self, Self::Local)))
            }
            Self::Uuid => bytes.try_into().ok().map(|bytes| Value::uuid(u128::from_be_bytes(bytes))),
            Self::Bytes => Some(Value::bytes(bytes)),
        };
        value.ok_or_else(|| undecodable("it is out of range"))
    }
}

#[inline]
fn integer(bytes: &[u8]) -> Option<i64> {
    match bytes.len() {
        2 => Some(i16::from_be_bytes(bytes.try_into().ok()?).into()),
        4 => Some(i32::from_be_bytes(bytes.try_into().ok()?).into()),
        _ => Some(i64::from_be_bytes(bytes.try_into().ok()?)),
    }
}

const EPOCH: civil::Date = civil::date(2000, 1, 1);

fn date(days: i64) -> Option<Value<'static>> {
    match i32::try_from(days).ok()? {
        i32::MAX => Some("infinity".into()),
        i32::MIN => Some("-infinity".into()),
        _ => EPOCH.checked_add(SignedDuration::from_hours(24 * days)).ok().map(Value::Date),
    }
}

#[inline]
fn time(micros: i64, local: bool) -> Option<Value<'static>> {
    const EPOCH_MICROS: i64 = 946_684_800_000_000;
    let civil = || {
        civil::DateTime::from(EPOCH).checked_add(SignedDuration::from_micros(micros)).ok().map(Value::Local)
    };
    match micros {
        i64::MAX => Some("infinity".into()),
        i64::MIN => Some("-infinity".into()),
        _ if local => civil(),
        _ => Timestamp::from_microsecond(micros.checked_add(EPOCH_MICROS)?)
            .ok()
            .map(Value::Instant)
            .or_else(civil),
    }
}

/// A `numeric` is a count of digits, the weight of the first, a sign and the places, then digits in base 10,000.
#[inline]
fn numeric(bytes: &[u8]) -> Option<Value<'static>> {
    let ([_, weight, sign, places], digits) = bytes.as_chunks::<2>().0.split_first_chunk()?;
    let (weight, places) = (i32::from(i16::from_be_bytes(*weight)), i32::from(u16::from_be_bytes(*places)));
    let negative = match u16::from_be_bytes(*sign) {
        0x0000 => false,
        0x4000 => true,
        0xd000 => return Some("Infinity".into()),
        0xf000 => return Some("-Infinity".into()),
        _ => return Some("NaN".into()),
    };
    let digit = |at: i32| {
        usize::try_from(at).ok().and_then(|at| digits.get(at)).map_or(0, |digit| u16::from_be_bytes(*digit))
    };
    let (first, last) = (weight.min(0), weight + (places + 3) / 4);
    let surplus = (last - weight) * 4 - places;

    if last - first < 4 {
        let units = (first..=last).fold(0, |units, at| units * 10_000 + i64::from(digit(at)));
        let units = units / [1, 10, 100, 1_000][surplus as usize];
        return Some(Value::Number(Decimal::new(if negative { -units } else { units }.into(), places as u8)));
    }
    let mut text = String::from(if negative { "-" } else { "" });
    for at in first..=last {
        write!(text, "{}{:04}", if at == weight + 1 { "." } else { "" }, digit(at)).ok()?;
    }
    text[..text.len() - surplus as usize].parse().ok().map(Value::Number)
}
