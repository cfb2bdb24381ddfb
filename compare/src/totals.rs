//! Totals by currency, and the differences' share in the gap between them.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::{
    Decimal, Hand, Kind,
    engine::{plan::Plan, record},
    error::{Result, invalid},
    limits,
};

/// Both sides' amounts in one currency, and why they differ.
///
/// The sides are added up as they are read, and the causes as rows are matched. Each cause is its rows on the
/// left less its rows on the right, so the five add up to [`Total::gap`] exactly.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Total {
    /// In upper case. It is empty where there is no currency field, or that is NULL.
    pub currency: String,
    /// The sum on the left.
    pub left: Decimal,
    /// The sum on the right.
    pub right: Decimal,
    /// From keys that only the left has.
    pub only_left: Decimal,
    /// From keys that only the right has.
    pub only_right: Decimal,
    /// From keys whose fields differ.
    pub mismatch: Decimal,
    /// From keys that occur more than once.
    pub duplicate: Decimal,
    /// From keys that count as equal within a tolerance or a column's precision.
    pub tolerated: Decimal,
}

impl Total {
    /// The left less the right.
    pub fn gap(&self) -> Decimal {
        &self.left - &self.right
    }
}

/// What became of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Equal,
    Tolerated,
    Difference(Kind),
}

/// Sums by currency, as it is spelled.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// Of currencies of three letters, which are found without allocating. Rows with none are under zero.
    codes: HashMap<u32, Decimal>,
    others: HashMap<String, Decimal>,
}

impl Ledger {
    /// Adds a packed row's amount.
    pub(crate) fn count(&mut self, plan: &Plan, body: &[u8]) -> Result<()> {
        let (mut amount, mut currency) = (None, None);
        for (at, value) in
            record::values(body).take(plan.amount.max(plan.currency).map_or(0, |last| last + 1)).enumerate()
        {
            amount = if Some(at) == plan.amount { Some(value) } else { amount };
            currency = if Some(at) == plan.currency { Some(value) } else { currency };
        }
        self.add(amount, currency)
    }

    #[inline(always)]
    pub(crate) fn add(
        &mut self,
        amount: Option<record::Packed<'_>>,
        currency: Option<record::Packed<'_>>,
    ) -> Result<()> {
        let Some(amount) = amount.and_then(record::Packed::number) else { return Ok(()) };
        let code = match currency.map(record::Packed::text) {
            Some(Some(&[a, b, c])) => Some(u32::from_le_bytes([a, b, c, 1])),
            Some(_) => None,
            None => Some(0),
        };
        match code.and_then(|code| self.codes.get_mut(&code)) {
            Some(sum) => *sum += &amount,
            None => self.add_unusual(code, currency, amount)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn add_unusual(
        &mut self,
        code: Option<u32>,
        currency: Option<record::Packed<'_>>,
        amount: Decimal,
    ) -> Result<()> {
        let name =
            || currency.and_then(|currency| currency.unpack().into_text()).unwrap_or_default().into_owned();
        match code {
            Some(code) => _ = self.codes.insert(code, amount),
            None => *self.others.entry(name()).or_default() += &amount,
        }
        if self.codes.len() + self.others.len() > limits::CURRENCIES {
            return Err(invalid!(
                "the currency field has more than {} values; name the field that holds currencies as `currency`",
                limits::CURRENCIES
            ));
        }
        Ok(())
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other.codes.iter().for_each(|(code, sum)| *self.codes.entry(*code).or_default() += sum);
        other.others.iter().for_each(|(name, sum)| *self.others.entry(name.clone()).or_default() += sum);
    }

    fn sums(&self) -> impl Iterator<Item = (String, &Decimal)> {
        let name = |code: u32| {
            String::from_utf8_lossy(&code.to_le_bytes()[..if code == 0 { 0 } else { 3 }]).to_uppercase()
        };
        let codes = self.codes.iter().map(move |(code, sum)| (name(*code), sum));
        codes.chain(self.others.iter().map(|(name, sum)| (name.to_uppercase(), sum)))
    }
}

/// Each side's ledger for each cause.
#[derive(Debug, Default)]
pub(crate) struct Explained([[Ledger; 2]; 5]);

impl Explained {
    pub(crate) fn of(&mut self, cause: Cause, hand: Hand) -> &mut Ledger {
        let at = if let Cause::Difference(kind) = cause { kind as usize } else { Kind::ALL.len() };
        &mut self.0[at][hand as usize]
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.0
            .iter_mut()
            .flatten()
            .zip(other.0.iter().flatten())
            .for_each(|(ours, theirs)| ours.merge(theirs));
    }

    pub(crate) fn totals(&self, sides: &[Ledger; 2]) -> Vec<Total> {
        type Column = fn(&mut Total) -> &mut Decimal;
        let mut totals = BTreeMap::<String, Total>::new();
        let mut post = |ledger: &Ledger, column: Column, sign: i64| {
            for (currency, amount) in ledger.sums() {
                let total = totals.entry(currency).or_default();
                *column(total) += &amount.times(&sign.into());
            }
        };
        post(&sides[0], |total| &mut total.left, 1);
        post(&sides[1], |total| &mut total.right, 1);
        let causes: [Column; 5] = [
            |total| &mut total.only_left,
            |total| &mut total.only_right,
            |total| &mut total.mismatch,
            |total| &mut total.duplicate,
            |total| &mut total.tolerated,
        ];
        for ([left, right], column) in self.0.iter().zip(causes) {
            post(left, column, 1);
            post(right, column, -1);
        }
        totals.into_iter().map(|(currency, total)| Total { currency, ..total }).collect()
    }
}
