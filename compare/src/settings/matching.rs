//! Which rows belong together, and when their fields agree.

use std::{collections::BTreeMap, str::FromStr};

use evenkeel_store::Length;
use jiff::SignedDuration;
use serde::{Deserialize, Deserializer};

use super::scalar;
use crate::{
    Decimal, Type,
    error::{Error, invalid, quoted},
};

/// The key, and the fields to compare.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Matching {
    /// The fields that identify a row.
    #[serde(deserialize_with = "scalar::words")]
    pub key: Vec<String>,
    /// The fields to compare; naming a key field here sets its type. If empty, all shared columns are compared.
    pub fields: BTreeMap<String, Field>,
    /// Compares all shared columns even though `fields` names some.
    pub all_shared: bool,
    /// Shared columns that are not compared.
    #[serde(deserialize_with = "scalar::words")]
    pub ignore: Vec<String>,
    /// The field that totals count. By default, a number field called `amount`.
    pub amount: Option<String>,
    /// The field that says which currency a row is in. By default, one called `currency`.
    pub currency: Option<String>,
    /// Compares text with a file's byte for byte: padding counts, and an empty cell is not NULL.
    pub exact_text: bool,
    /// Fields that come along with the rows and are not compared, unless they are among the compared ones.
    /// A side may lack them. Each has the type that is given, or else its own column's.
    #[serde(skip)]
    pub carried: BTreeMap<String, Option<Type>>,
}

impl Matching {
    /// Matches rows by these fields, and compares all the other columns that the sides share.
    pub fn on<S: Into<String>>(key: impl IntoIterator<Item = S>) -> Self {
        Self { key: key.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Adds a field. Once there is one, only those added are compared.
    pub fn field(mut self, name: impl Into<String>, field: impl Into<Field>) -> Self {
        self.fields.insert(name.into(), field.into());
        self
    }

    pub(crate) fn compares_all_shared(&self) -> bool {
        self.all_shared || self.fields.is_empty()
    }
}

/// How one field is compared. It deserialises from a type's name, or from a table of these.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub struct Field {
    /// By default, the type of its columns.
    #[serde(rename = "type")]
    pub ty: Option<Type>,
    /// The largest gap that still counts as equal.
    #[serde(deserialize_with = "scalar::some")]
    pub tolerance: Option<Tolerance>,
    /// Compares text in upper case.
    #[serde(deserialize_with = "scalar::word")]
    pub ignore_case: bool,
    /// Under `sum_by`, `false` makes a number field one on which the rows must agree.
    #[serde(deserialize_with = "scalar::some")]
    pub sum: Option<bool>,
}

impl From<Type> for Field {
    fn from(ty: Type) -> Self {
        Self { ty: Some(ty), ..Self::default() }
    }
}

impl<'de> Deserialize<'de> for Field {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(transparent)]
        struct Long(#[serde(with = "Field")] Field);
        scalar::word_or_table(from, |ty: Type| Long(ty.into())).map(|Long(field)| field)
    }
}

/// How far apart two values may be.
#[derive(Clone, Debug, PartialEq)]
pub enum Tolerance {
    /// For a number, such as `0.01`.
    Amount(Decimal),
    /// For a date or a timestamp, such as `5s` or `1d`.
    Time(SignedDuration),
}

impl FromStr for Tolerance {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let time = || text.parse::<Length>().ok()?.0.try_into().ok();
        let tolerance = match text.parse::<Decimal>() {
            Ok(amount) => (!amount.is_negative()).then_some(Self::Amount(amount)),
            Err(_) => time().map(Self::Time),
        };
        tolerance.ok_or_else(|| invalid!("{} is not a tolerance such as 0.01, 5s or 1d", quoted(text)))
    }
}
