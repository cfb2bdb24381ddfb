//! How many people must agree, by amount and currency.

use std::{collections::BTreeMap, fmt};

use evenkeel_compare::{Decimal, scalar};
use evenkeel_store::{Error, Result};
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, SeqAccess, Visitor, value::SeqAccessDeserializer},
};

use crate::Stake;

/// An amount that must not be exceeded.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Limit {
    /// The same in every currency.
    Any(Decimal),
    /// One for each currency. Any amount in another exceeds it.
    ByCurrency(BTreeMap<String, Decimal>),
}

impl Limit {
    pub(crate) fn covers(&self, amount: &Decimal, currency: &str) -> bool {
        match self {
            Self::Any(limit) => amount <= limit,
            Self::ByCurrency(limits) => {
                limits.iter().any(|(code, limit)| code.eq_ignore_ascii_case(currency) && amount <= limit)
            }
        }
    }

    /// An amount that cannot be told exceeds every limit.
    pub(crate) fn allows(&self, stake: &Stake) -> bool {
        stake.amount.as_ref().is_some_and(|amount| self.covers(amount, &stake.currency))
    }
}

impl<'de> Deserialize<'de> for Limit {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(from = "BTreeMap<String, Decimal>")]
        struct Long(Limit);

        impl From<BTreeMap<String, Decimal>> for Long {
            fn from(limits: BTreeMap<String, Decimal>) -> Self {
                Self(Limit::ByCurrency(limits))
            }
        }
        scalar::word_or_table(from, |limit| Long(Self::Any(limit))).map(|Long(limit)| limit)
    }
}

/// The people that amounts up to a limit need.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tier {
    /// The last tier has none.
    pub up_to: Option<Limit>,
    /// 0 is automatic.
    pub people: u8,
}

/// A number of people, or tiers of which the first that covers the amount counts.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Approvals(Vec<Tier>);

impl From<u8> for Approvals {
    fn from(people: u8) -> Self {
        Self(vec![Tier { up_to: None, people }])
    }
}

impl Approvals {
    /// Tiers from the mildest to the strictest, which has no limit.
    pub fn tiers(tiers: impl IntoIterator<Item = Tier>) -> Result<Self> {
        let tiers: Vec<_> = tiers.into_iter().collect();
        let sound = tiers.split_last().is_some_and(|(last, others)| {
            last.up_to.is_none()
                && others.iter().all(|tier| tier.up_to.is_some())
                && tiers.is_sorted_by_key(|tier| tier.people)
        });
        sound.then_some(Self(tiers)).ok_or_else(|| {
            Error::Invalid(
                "tiers go from the fewest people to the most, and all but the last have `up_to`".into(),
            )
        })
    }

    pub(crate) fn needed(&self, stake: &Stake) -> u8 {
        self.0[self.tier(stake)].people
    }

    pub(crate) fn tier(&self, stake: &Stake) -> usize {
        self.0.iter().take_while(|tier| tier.up_to.as_ref().is_some_and(|limit| !limit.allows(stake))).count()
    }
}

impl<'de> Deserialize<'de> for Approvals {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(NumberOrTiers)
    }
}

struct NumberOrTiers;

impl<'de> Visitor<'de> for NumberOrTiers {
    type Value = Approvals;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "a number of people, or tiers like [{ up_to = { EUR = 50 }, people = 0 }, { people = 2 }]",
        )
    }

    fn visit_i64<E: de::Error>(self, people: i64) -> Result<Approvals, E> {
        u8::try_from(people)
            .map(Into::into)
            .map_err(|_| E::invalid_value(de::Unexpected::Signed(people), &self))
    }

    fn visit_u64<E: de::Error>(self, people: u64) -> Result<Approvals, E> {
        self.visit_i64(people.try_into().unwrap_or(i64::MAX))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, tiers: A) -> Result<Approvals, A::Error> {
        Approvals::tiers(Vec::deserialize(SeqAccessDeserializer::new(tiers))?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unlisted_currency_or_an_unknown_amount_takes_the_strictest_tier() {
        let tiers = r#"[{"up_to":{"EUR":50,"jpy":"8000"},"people":0},{"up_to":{"EUR":5000},"people":1},{"people":3}]"#;
        let approvals: Approvals = serde_json::from_str(tiers).unwrap();
        let needed = |amount: &str, currency: &str| {
            approvals.needed(&Stake { amount: amount.parse().ok(), currency: currency.into() })
        };
        let cases = [
            ("50.00", "EUR"),
            ("50.01", "EUR"),
            ("5000.01", "EUR"),
            ("8000", "JPY"),
            ("8001", "JPY"),
            ("0.01", "USD"),
            ("?", "EUR"),
        ];
        assert_eq!(cases.map(|(amount, currency)| needed(amount, currency)), [0, 1, 3, 0, 3, 3, 3]);
        assert_eq!(
            serde_json::from_str::<Approvals>(&serde_json::to_string(&approvals).unwrap()).unwrap(),
            approvals
        );
        for unsound in [r#"[{"up_to":5,"people":2},{"people":1}]"#, r#"[{"up_to":5,"people":1}]"#, "[]", "-1"]
        {
            assert!(serde_json::from_str::<Approvals>(unsound).is_err(), "{unsound}");
        }
    }
}
