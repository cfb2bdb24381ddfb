//! PostgreSQL's binary values.

use std::fmt::Write;

use jiff::{SignedDuration, Timestamp, civil, tz::Offset};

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

    /// Each arm builds its value in place: moving one costs more than decoding it.
    #[inline(always)]
    pub(super) fn decode(self, bytes: &[u8]) -> Result<Value<'_>> {
        match self {
            Self::Text | Self::Json | Self::Other => Ok(str::from_utf8(bytes).map_err(undecodable)?.into()),
            Self::Boolean => Ok(Value::Boolean(bytes != [0])),
            Self::Integer => Ok(integer(bytes)?.into()),
            Self::Float4 => Ok(Value::float(f32::from_be_bytes(fixed(bytes)?))),
            Self::Float8 => Ok(Value::float(f64::from_be_bytes(fixed(bytes)?))),
            Self::Numeric => numeric(bytes),
            Self::Date => date(i32::from_be_bytes(fixed(bytes)?)),
            Self::Local | Self::Instant => {
                time(i64::from_be_bytes(fixed(bytes)?), matches!(self, Self::Local))
            }
            Self::Uuid => Ok(Value::uuid(uuid::Uuid::from_bytes(fixed(bytes)?))),
            Self::Bytes => Ok(Value::bytes(bytes)),
        }
    }
}

#[inline(always)]
fn fixed<const N: usize>(bytes: &[u8]) -> Result<[u8; N]> {
    bytes.try_into().map_err(undecodable)
}

#[inline(always)]
fn integer(bytes: &[u8]) -> Result<i64> {
    Ok(match bytes.len() {
        2 => i16::from_be_bytes(fixed(bytes)?).into(),
        4 => i32::from_be_bytes(fixed(bytes)?).into(),
        _ => i64::from_be_bytes(fixed(bytes)?),
    })
}

const EPOCH: civil::Date = civil::date(2000, 1, 1);

fn date(days: i32) -> Result<Value<'static>> {
    match days {
        i32::MAX => Ok("infinity".into()),
        i32::MIN => Ok("-infinity".into()),
        _ => EPOCH
            .checked_add(SignedDuration::from_hours(24 * i64::from(days)))
            .map(Value::Date)
            .map_err(undecodable),
    }
}

#[inline(always)]
fn time(micros: i64, local: bool) -> Result<Value<'static>> {
    const EPOCH_MICROS: i64 = 946_684_800_000_000;
    match Timestamp::from_microsecond(micros.saturating_add(EPOCH_MICROS)) {
        Ok(time) if local => Ok(Value::Local(Offset::UTC.to_datetime(time))),
        Ok(time) => Ok(Value::Instant(time)),
        Err(_) if micros == i64::MAX => Ok("infinity".into()),
        Err(_) if micros == i64::MIN => Ok("-infinity".into()),
        Err(_) => {
            let time = civil::DateTime::from(EPOCH).checked_add(SignedDuration::from_micros(micros));
            time.map(Value::Local).map_err(undecodable)
        }
    }
}

/// A `numeric` is a count of digits, the weight of the first, a sign and the places, then digits in base 10,000.
#[inline(always)]
fn numeric(bytes: &[u8]) -> Result<Value<'static>> {
    let ([_, weight, sign, places], digits) =
        bytes.as_chunks::<2>().0.split_first_chunk().ok_or_else(|| undecodable("it is too short"))?;
    let (weight, places) = (i32::from(i16::from_be_bytes(*weight)), i32::from(u16::from_be_bytes(*places)));
    let negative = match u16::from_be_bytes(*sign) {
        0x0000 => false,
        0x4000 => true,
        0xd000 => return Ok("Infinity".into()),
        0xf000 => return Ok("-Infinity".into()),
        _ => return Ok("NaN".into()),
    };
    let digit = |at: i32| {
        usize::try_from(at).ok().and_then(|at| digits.get(at)).map_or(0, |digit| u16::from_be_bytes(*digit))
    };
    let (first, last) = (weight.min(0), weight + (places + 3) / 4);
    let surplus = (last - weight) * 4 - places;

    if last - first < 4 {
        let units = (first..=last).fold(0, |units, at| units * 10_000 + i64::from(digit(at)));
        let units = (0..surplus).fold(units, |units, _| units / 10);
        return Ok(Value::Number(Decimal::new(if negative { -units } else { units }.into(), places as u8)));
    }
    let mut text = String::from(if negative { "-" } else { "" });
    for at in first..=last {
        write!(text, "{}{:04}", if at == weight + 1 { "." } else { "" }, digit(at)).map_err(undecodable)?;
    }
    text[..text.len() - surplus as usize].parse().map(Value::Number)
}
