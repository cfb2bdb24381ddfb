//! Settings that are one word, which a file may spell as a number and a command line only as text.

use std::{collections::BTreeMap, fmt, marker::PhantomData, str::FromStr};

use jiff::tz::{Offset, TimeZone};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor};

use crate::error::{Error, invalid, quoted};

/// A `T` parsed from a string, a number or a boolean.
pub(super) struct Word<T>(pub T);

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for Word<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.deserialize_any(Shapes::<T, Refused>(PhantomData))? {
            Shape::Word(word) => Ok(Self(word)),
            Shape::Table(refused) => match refused {},
            Shape::List(_) => Err(de::Error::custom("expected one value, not a list")),
        }
    }
}

/// A setting as it was written.
enum Shape<W, T> {
    Word(W),
    List(Vec<W>),
    Table(T),
}

enum Refused {}

impl<'de> Deserialize<'de> for Refused {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(de::Error::custom("expected a value, not a table"))
    }
}

struct Shapes<W, T>(PhantomData<(W, T)>);

impl<'de, W: FromStr<Err: fmt::Display>, T: Deserialize<'de>> Visitor<'de> for Shapes<W, T> {
    type Value = Shape<W, T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        text.parse().map(Shape::Word).map_err(E::custom)
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<Self::Value, E> {
        self.visit_str(&truth.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let words = std::iter::from_fn(|| items.next_element().transpose());
        words.map(|word| word.map(|Word(word)| word)).collect::<Result<_, _>>().map(Shape::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        T::deserialize(de::value::MapAccessDeserializer::new(map)).map(Shape::Table)
    }
}

/// One word.
pub fn word<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(from: D) -> Result<T, D::Error> {
    Word::deserialize(from).map(|Word(word)| word)
}

/// One word, for a setting that may be left out.
pub fn some<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    word(from).map(Some)
}

/// One word, or a list of them.
pub fn words<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match from.deserialize_any(Shapes::<String, Refused>(PhantomData))? {
        Shape::Word(word) => Ok(vec![word]),
        Shape::List(words) => Ok(words),
        Shape::Table(refused) => match refused {},
    }
}

/// A table whose values are words.
pub(super) fn table<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(
    from: D,
) -> Result<BTreeMap<String, T>, D::Error> {
    let table = BTreeMap::<String, Word<T>>::deserialize(from)?;
    Ok(table.into_iter().map(|(name, Word(word))| (name, word)).collect())
}

/// A table of such tables.
pub(super) fn tables<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<String, BTreeMap<String, String>>, D::Error> {
    #[derive(serde::Deserialize)]
    struct Table(#[serde(deserialize_with = "table")] BTreeMap<String, String>);
    let tables = BTreeMap::<String, Table>::deserialize(from)?;
    Ok(tables.into_iter().map(|(name, Table(table))| (name, table)).collect())
}

/// A setting with a short form, which is a word, and a long form, which is a table.
pub fn word_or_table<'de, D: Deserializer<'de>, W: Deserialize<'de>, T: Deserialize<'de>>(
    from: D,
    lengthen: impl FnOnce(W) -> T,
) -> Result<T, D::Error> {
    match from.deserialize_any(Shapes::<String, T>(PhantomData))? {
        Shape::Word(word) => W::deserialize(word.into_deserializer()).map(lengthen),
        Shape::Table(table) => Ok(table),
        Shape::List(_) => Err(de::Error::custom("expected a value or a table, not a list")),
    }
}

/// A time zone: a name such as `Asia/Shanghai`, or an offset such as `+08:00`.
#[derive(Clone, Debug)]
pub struct Zone(pub TimeZone);

impl FromStr for Zone {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let fixed = || {
            let offset: Offset = jiff::fmt::strtime::parse("%:z", text).ok()?.offset()?;
            Some(TimeZone::fixed(offset))
        };
        let zone = TimeZone::get(text).ok().or_else(fixed);
        zone.map(Self)
            .ok_or_else(|| invalid!("{} is not a time zone such as Asia/Shanghai or +08:00", quoted(text)))
    }
}

/// A size such as `512MB` or `2GB`, in powers of 1,024.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (count, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        let unit = unit.trim().to_ascii_uppercase();
        let power =
            ["", "K", "M", "G", "T"].iter().position(|name| *name == unit.trim_end_matches(['B', 'I']));
        let bytes = count
            .parse::<u64>()
            .ok()
            .zip(power)
            .and_then(|(count, power)| count.checked_mul(1 << (10 * power)));
        bytes.map(Self).ok_or_else(|| invalid!("{} is not a size such as 512MB or 2GB", quoted(text)))
    }
}
