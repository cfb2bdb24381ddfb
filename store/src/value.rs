//! The values that statements take.

use std::{borrow::Cow, time::Duration};

use jiff::{Timestamp, tz::Offset};

/// A parameter of a statement. Each variant carries its type, also when it is NULL.
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    /// An integer.
    Int(Option<i64>),
    /// Text.
    Text(Option<Cow<'a, str>>),
    /// Bytes.
    Bytes(Option<&'a [u8]>),
    /// An instant. It travels as UTC text, since sqlx has no binding for jiff.
    Time(Option<Timestamp>),
    /// Values of one type, at least one.
    List(Vec<Value<'a>>),
}

impl<'a> Value<'a> {
    /// A list, for `= ANY($1)`.
    pub fn list<T: Into<Value<'a>>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }

    /// A duration into the past, for `{now + $1}`.
    pub fn ago(duration: Duration) -> Self {
        Self::Int(Some(-millis(duration)))
    }

    /// Text or an instant, as the text that is sent.
    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Text(text) => text.as_deref().map(Cow::Borrowed),
            Self::Time(time) => time.map(|time| {
                let time = time.max(Timestamp::UNIX_EPOCH);
                Offset::UTC.to_datetime(time).strftime("%Y-%m-%d %H:%M:%S.%6f").to_string().into()
            }),
            _ => None,
        }
    }

    /// PostgreSQL's expression for this value, given the one that yields what is sent.
    pub(crate) fn postgres_expression(&self, sent: &str) -> String {
        match self {
            Self::Time(_) => format!("({sent}::text::timestamp AT TIME ZONE 'UTC')"),
            _ => sent.to_owned(),
        }
    }

    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Text(Some(text)) => text.len(),
            Self::Bytes(Some(bytes)) => bytes.len(),
            _ => 8,
        }
    }
}

/// Capped at a century, which every database can add to the present.
fn millis(duration: Duration) -> i64 {
    duration.min(Duration::from_secs(100 * 365 * 86_400)).as_millis() as i64
}

macro_rules! value_from {
    ($($type:ty => $variant:ident($convert:expr)),* $(,)?) => {$(
        impl<'a> From<$type> for Value<'a> {
            fn from(value: $type) -> Self {
                Some(value).into()
            }
        }

        impl<'a> From<Option<$type>> for Value<'a> {
            fn from(value: Option<$type>) -> Self {
                Self::$variant(value.map($convert))
            }
        }
    )*};
}

value_from! {
    i64 => Int(Into::into),
    bool => Int(Into::into),
    usize => Int(|count| i64::try_from(count).unwrap_or(i64::MAX)),
    Duration => Int(millis),
    &'a str => Text(Into::into),
    &'a String => Text(Into::into),
    String => Text(Into::into),
    &'a [u8] => Bytes(Into::into),
    Timestamp => Time(Into::into),
}
