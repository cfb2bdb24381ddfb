//! The breaker, which keeps a wrong or empty source from being acted on without people.

use std::collections::BTreeMap;

use evenkeel_compare::{Decimal, Hand, Summary, scalar};
use serde::{Deserialize, Deserializer};

use crate::{Limit, Stake};

/// A run with no match at all and more differences than this had the wrong input.
const FEW: u64 = 10;
/// On a quiet day, fewer differences than this pass any share and mean nothing.
const FEWEST_FOR_A_SHARE: u64 = 3;

/// How much drift in one run is plausible. Past any limit, its automatic compensations become proposals.
#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub struct Breaker {
    /// `breaker = false` turns it off.
    pub on: bool,
    /// Differences.
    pub count: u64,
    /// Differences among all keys, from 0 to 1.
    #[serde(deserialize_with = "share")]
    pub share: f64,
    /// The sum that is at stake, in each currency.
    pub amount: Limit,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { on: true, count: 1000, share: 0.1, amount: Limit::Any(100_000.into()) }
    }
}

impl<'de> Deserialize<'de> for Breaker {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(transparent)]
        struct Long(#[serde(with = "Breaker")] Breaker);
        #[derive(Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Switch {
            True,
            False,
        }
        let lengthen = |switch| Long(Self { on: matches!(switch, Switch::True), ..Self::default() });
        scalar::word_or_table(from, lengthen).map(|Long(breaker)| breaker)
    }
}

fn share<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    let text: String = scalar::word(from)?;
    let share = text
        .strip_suffix('%')
        .map_or_else(|| text.parse(), |percent| Ok(percent.trim().parse::<f64>()? / 100.0));
    let share = share.ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| serde::de::Error::custom(format!("{text:?} is not a share such as 5% or 0.05")))
}

/// The differences of one run that nobody has settled.
#[derive(Debug, Default)]
pub(crate) struct Drift {
    pub count: u64,
    amounts: BTreeMap<String, Decimal>,
}

impl Drift {
    /// So many differences, whose amounts are not known.
    pub(crate) fn of(count: u64) -> Self {
        Self { count, ..Self::default() }
    }

    pub(crate) fn add(&mut self, Stake { amount, currency }: &Stake) {
        self.count += 1;
        match (amount, self.amounts.get_mut(currency)) {
            (Some(amount), Some(sum)) => *sum += amount,
            (Some(amount), None) => _ = self.amounts.insert(currency.clone(), amount.clone()),
            (None, _) => {}
        }
    }
}

impl Breaker {
    /// Whether a run so plainly had the wrong input that the absence of a row from it means nothing.
    pub(crate) fn distrusts_absence(&self, summary: &Summary) -> bool {
        self.on && summary.counts.matched + summary.counts.mismatch == 0 && summary.counts.differences() > FEW
    }

    /// Why a whole run is implausible, if it is.
    pub(crate) fn judge(&self, drift: &Drift, summary: &Summary) -> Option<String> {
        let (count, keys) = (drift.count, summary.counts.matched + summary.counts.differences());
        let empty =
            Hand::BOTH.into_iter().zip([&summary.left, &summary.right]).find(|(_, side)| side.rows == 0);
        let share = count as f64 / keys as f64;
        let is_telling = count >= FEWEST_FOR_A_SHARE || (count > 1 && count == keys);
        let reason = match empty {
            _ if count == 0 => None,
            Some((hand, _)) if self.share < 1.0 => Some(format!("the {hand} side is empty")),
            _ if share > self.share && is_telling => Some(format!("{count} of {keys} keys differ")),
            _ => None,
        };
        reason.filter(|_| self.on).or_else(|| self.judge_size(drift))
    }

    /// Why this much drift is implausible, among any number of keys.
    pub(crate) fn judge_size(&self, drift: &Drift) -> Option<String> {
        let excess = drift.amounts.iter().find(|(currency, sum)| !self.amount.covers(sum, currency));
        match excess {
            _ if !self.on => None,
            _ if drift.count > self.count => Some(format!("more than {} keys differ", self.count)),
            Some((currency, sum)) => Some(format!("{} is at stake", format!("{sum} {currency}").trim_end())),
            None => None,
        }
    }
}
