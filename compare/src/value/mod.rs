//! The values that sources yield and comparisons report.

pub(crate) mod decimal;
pub(crate) mod json;

use std::{borrow::Cow, fmt, str::FromStr};

pub use decimal::Decimal;
use jiff::{Timestamp, civil, fmt::temporal::DateTimePrinter};

use crate::error::{Error, invalid, quoted};

/// One cell.
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    /// No value.
    Null,
    /// Text. It is parsed if its field has another type.
    Text(Cow<'a, str>),
    /// An exact number.
    Number(Decimal),
    /// True or false.
    Boolean(bool),
    /// A day.
    Date(civil::Date),
    /// A time on a wall clock, which is taken to be in the source's `timezone`.
    Local(civil::DateTime),
    /// A moment.
    Instant(Timestamp),
}

impl<'a> Value<'a> {
    /// Whether there is no value.
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The value as text, with times in ISO 8601. `None` is NULL.
    pub fn into_text(self) -> Option<Cow<'a, str>> {
        match self {
            Self::Null => None,
            Self::Text(text) => Some(text),
            other => {
                let mut text = String::new();
                other.write(&mut text);
                Some(text.into())
            }
        }
    }

    /// The same value, borrowing its text from this one.
    pub(crate) fn borrowed(&self) -> Value<'_> {
        match self {
            Self::Text(text) => Value::Text(Cow::Borrowed(text)),
            other => other.clone(),
        }
    }

    /// The same value, borrowing nothing.
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Number(number) => Value::Number(number),
            Self::Boolean(truth) => Value::Boolean(truth),
            Self::Date(date) => Value::Date(date),
            Self::Local(time) => Value::Local(time),
            Self::Instant(time) => Value::Instant(time),
        }
    }

    /// Appends the value as text. NULL appends nothing.
    pub fn write(&self, out: &mut String) {
        const ISO: DateTimePrinter = DateTimePrinter::new();
        // Printing to a `String` cannot fail.
        match self {
            Self::Null => {}
            Self::Text(text) => out.push_str(text),
            Self::Number(number) => number.write(out),
            Self::Boolean(truth) => out.push_str(if *truth { "true" } else { "false" }),
            Self::Date(date) => _ = ISO.print_date(date, out),
            Self::Local(time) => _ = ISO.print_datetime(time, out),
            Self::Instant(time) => _ = ISO.print_timestamp(time, out),
        }
    }

    /// A binary float as the shortest decimal that reads back as the same float.
    pub(crate) fn float(float: impl fmt::Display) -> Value<'static> {
        match float.to_string().as_str() {
            "inf" => "Infinity".into(),
            "-inf" => "-Infinity".into(),
            text => text.parse().map_or("NaN".into(), Value::Number),
        }
    }

    /// Bytes in hexadecimal after `\x`, as PostgreSQL prints them.
    pub(crate) fn bytes(bytes: &[u8]) -> Value<'static> {
        format!("\\x{}", hex::encode(bytes)).into()
    }

    /// A UUID in lower case, with its hyphens.
    pub(crate) fn uuid(uuid: uuid::Uuid) -> Value<'static> {
        uuid.to_string().into()
    }
}

impl<'a> From<&'a str> for Value<'a> {
    #[inline]
    fn from(text: &'a str) -> Self {
        Self::Text(Cow::Borrowed(text))
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        Self::Text(Cow::Owned(text))
    }
}

impl From<i64> for Value<'_> {
    #[inline]
    fn from(number: i64) -> Self {
        Self::Number(number.into())
    }
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// How a field's values are read and compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", rename_all = "lowercase")]
pub enum Type {
    /// Text, compared by its characters under no collation.
    Text,
    /// A whole number of any size.
    Integer,
    /// An exact number; `1.50` equals `1.5`.
    Decimal,
    /// True or false.
    Boolean,
    /// A day.
    Date,
    /// A moment.
    Timestamp,
    /// A JSON document; spacing and the order of keys do not count.
    Json,
    /// A UUID, in either case, with or without hyphens, or as 16 bytes.
    Uuid,
}

impl Type {
    const NAMES: [(Self, &str); 8] = [
        (Self::Text, "text"),
        (Self::Integer, "integer"),
        (Self::Decimal, "decimal"),
        (Self::Boolean, "boolean"),
        (Self::Date, "date"),
        (Self::Timestamp, "timestamp"),
        (Self::Json, "json"),
        (Self::Uuid, "uuid"),
    ];

    /// Whether it is an integer or a decimal.
    pub fn is_number(self) -> bool {
        matches!(self, Self::Integer | Self::Decimal)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Type {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        found.map(|(ty, _)| *ty).ok_or_else(|| {
            let names = Self::NAMES.map(|(_, name)| name).join(", ");
            invalid!("{} is not a type; the types are {names}", quoted(text))
        })
    }
}

impl TryFrom<String> for Type {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
