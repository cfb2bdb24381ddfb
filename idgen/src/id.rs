//! 64-bit ids.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A 64-bit id, never negative. It is a `BIGINT` in SQL, and a string in JSON, where JavaScript would round a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub(crate) i64);

/// Text or a number that is not an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidId {
    given: String,
    expected: &'static str,
}

impl InvalidId {
    pub(crate) fn new(given: impl ToString, expected: &'static str) -> Self {
        Self { given: given.to_string().chars().take(40).collect(), expected }
    }
}

impl fmt::Display for InvalidId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is not {}", self.given, self.expected)
    }
}

impl std::error::Error for InvalidId {}

const EXPECTED: &str = "an id: a whole number from 0 to 9223372036854775807";

impl Id {
    /// Its number.
    pub const fn get(self) -> i64 {
        self.0
    }
}

impl From<Id> for i64 {
    fn from(id: Id) -> Self {
        id.0
    }
}

impl TryFrom<i64> for Id {
    type Error = InvalidId;

    fn try_from(number: i64) -> Result<Self, InvalidId> {
        if number < 0 { Err(InvalidId::new(number, EXPECTED)) } else { Ok(Self(number)) }
    }
}

impl FromStr for Id {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let digits = text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse().ok().filter(|_| digits).map(Self).ok_or_else(|| InvalidId::new(text, EXPECTED))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Only from a string: a number may have been rounded on its way, and would name another row.
impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::Id;

    #[test]
    fn an_id_is_a_string_in_json_and_nothing_inexact_is_read() {
        let json = serde_json::to_string(&Id(i64::MAX)).unwrap();
        assert_eq!(json, r#""9223372036854775807""#);
        assert_eq!(serde_json::from_str::<Id>(&json).unwrap(), Id(i64::MAX));
        for bad in [r#""9223372036854775808""#, r#""-1""#, r#""+1""#, r#""""#, r#""1.0""#, "9007199254740993"]
        {
            assert!(serde_json::from_str::<Id>(bad).is_err(), "{bad}");
        }
    }
}
