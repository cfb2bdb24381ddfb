//! Lengths of time, as settings spell them.

use std::{str::FromStr, time::Duration};

use jiff::{Span, SpanRelativeTo};

use crate::Error;

/// A length of time, such as `0s`, `500ms`, `10m` or `7d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Length(pub Duration);

impl Length {
    /// For `#[serde(deserialize_with)]` on a `Duration`.
    pub fn duration<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        serde::Deserialize::deserialize(from).map(|Self(length)| length)
    }
}

impl FromStr for Length {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let span = if text == "0" { Ok(Span::new()) } else { text.parse::<Span>() };
        let length = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
        length.ok().and_then(|length| length.try_into().ok()).map(Self).ok_or_else(|| {
            Error::Invalid(format!("{text:?} is not a length of time such as 500ms, 10s, 5m, 2h or 7d"))
        })
    }
}

impl TryFrom<String> for Length {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
