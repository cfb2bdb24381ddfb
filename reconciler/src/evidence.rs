//! What the two sides have under a key, and the money that hangs on it.

use std::{borrow::Cow, collections::BTreeMap};

use evenkeel_compare::{Decimal, Found, Hand, Kind, Layout, Pair, Value};
use evenkeel_ops::clipped;
use serde::{Deserialize, Serialize};

/// A key's fields and their values.
pub(crate) type KeyValues = BTreeMap<String, Option<String>>;

/// Both sides' rows under one key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evidence {
    /// For a mismatch, the fields that differ.
    pub fields: Vec<String>,
    /// The left side's rows. Of a duplicate there are the first ten of each period.
    pub left: Vec<Row>,
    /// The right side's.
    pub right: Vec<Row>,
    /// The side that lacks the key has it in another period. It was booked late there, or twice here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub elsewhere: bool,
}

/// A row, after its side's maps and scales.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Row {
    /// Its fields, without the key.
    pub values: BTreeMap<String, Option<String>>,
    /// Its file or API.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// Its line there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    /// The period that has it, if its side has periods and it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub period: Option<String>,
    /// How many rows there are, if it is their sum or not all are shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
}

impl Evidence {
    /// One side's rows.
    pub fn rows(&self, hand: Hand) -> &[Row] {
        [&self.left, &self.right][hand as usize]
    }

    pub(crate) fn rows_mut(&mut self, hand: Hand) -> &mut Vec<Row> {
        match hand {
            Hand::Left => &mut self.left,
            Hand::Right => &mut self.right,
        }
    }

    /// A field's values in all rows of both sides.
    pub(crate) fn values(&self, field: &str) -> Vec<Option<&String>> {
        self.left.iter().chain(&self.right).map(|row| row.values.get(field)?.as_ref()).collect()
    }

    /// The sum of a field, which may be one of the key's, over a side's rows.
    pub(crate) fn sum(&self, hand: Hand, field: &str, key: &KeyValues) -> Option<Decimal> {
        self.rows(hand).iter().try_fold(Decimal::ZERO, |sum, row| {
            Some(&sum + &row.values.get(field).or(key.get(field))?.as_ref()?.parse().ok()?)
        })
    }

    /// The left side's sum less the right's.
    pub(crate) fn gap(&self, field: &str, key: &KeyValues) -> Option<Decimal> {
        Some(&self.sum(Hand::Left, field, key)? - &self.sum(Hand::Right, field, key)?)
    }

    /// Whether a side's rows are of more than one period.
    pub(crate) fn spans_periods(&self, hand: Hand) -> bool {
        self.rows(hand).windows(2).any(|rows| rows[0].period != rows[1].period)
    }

    /// Whether a side has more rows in a period than are kept. One row with a count is a whole sum.
    pub(crate) fn is_partial(&self) -> bool {
        let is_cut = |rows: &[Row]| rows[0].count.is_some() && rows[0].period == rows[1].period;
        self.left.windows(2).chain(self.right.windows(2)).any(is_cut)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.left.is_empty() && self.right.is_empty()
    }

    /// Whether it says the same. Where a row was found does not count, nor does a field that only one knows of.
    pub(crate) fn same_as(&self, other: &Self) -> bool {
        let among = |these: &[String], those: &[String]| these.iter().all(|field| those.contains(field));
        self.elsewhere == other.elsewhere
            && among(&self.fields, &other.fields)
            && among(&other.fields, &self.fields)
            && self.has_rows_of(other)
    }

    pub(crate) fn has_rows_of(&self, other: &Self) -> bool {
        Hand::BOTH.into_iter().all(|hand| self.has_same_on(hand, other))
    }

    pub(crate) fn has_same_on(&self, hand: Hand, other: &Self) -> bool {
        let mut unmatched: Vec<_> = other.rows(hand).iter().collect();
        let take =
            |row: &Row| unmatched.iter().position(|it| it.same_as(row)).map(|at| unmatched.swap_remove(at));
        self.rows(hand).iter().map(take).all(|taken| taken.is_some()) && unmatched.is_empty()
    }

    /// Writes what a comparison found as the JSON of an `Evidence`, without building one: there may be millions.
    pub(crate) fn write(pair: Pair<'_>, periods: [Option<&str>; 2], out: &mut String) {
        out.push_str("{\"fields\":[");
        for (at, field) in pair.fields().enumerate() {
            out.extend([if at == 0 { "" } else { "," }, &serde_json::Value::from(field).to_string()]);
        }
        for (hand, period) in Hand::BOTH.into_iter().zip(periods) {
            out.extend(["],\"", hand.name(), "\":["]);
            let count =
                Some(pair.count(hand)).filter(|count| *count > 1 && *count != pair.rows(hand).count() as u64);
            for (at, row) in pair.rows(hand).enumerate() {
                out.push_str(if at == 0 { "" } else { "," });
                row.write_open(out);
                out.extend(period.into_iter().flat_map(|period| [",\"period\":\"", period, "\""]));
                out.extend(count.map(|count| format!(",\"count\":{count}")));
                out.push('}');
            }
        }
        out.push_str("]}");
    }
}

impl Row {
    fn same_as(&self, other: &Self) -> bool {
        self.count == other.count
            && self
                .values
                .iter()
                .all(|(name, value)| other.values.get(name).is_none_or(|theirs| theirs == value))
    }
}

/// The money that a difference puts in doubt.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Stake {
    /// If only the amounts differ, the gap between them. For a duplicate, the rows beyond the one that the other side
    /// has. Otherwise the larger side's whole amount. It is never negative, and `None` if it cannot be told.
    pub amount: Option<Decimal>,
    /// In upper case, and empty if there is none. Two that differ are joined by a slash.
    pub currency: String,
}

impl Stake {
    pub(crate) fn of(pair: Pair<'_>, layout: &Layout) -> Self {
        let Some(difference) = pair.difference() else { return Self::default() };
        let rows = || Hand::BOTH.into_iter().flat_map(|hand| pair.rows(hand));
        let mut currencies: Vec<_> = rows().filter_map(|row| currency(pair, row, layout)).collect();
        currencies.sort_unstable();
        currencies.dedup();
        let currency = currencies.join("/").chars().take(60).collect();
        let Some(field) = &layout.amount else { return Self { amount: None, currency } };

        let amount = |row| match value(pair, row, field)? {
            Value::Number(amount) => Some(amount),
            _ => None,
        };
        let sum = |hand| {
            let shown = pair.rows(hand).count() as u64;
            let sum = pair.rows(hand).try_fold(Decimal::ZERO, |sum, row| Some(&sum + &amount(row)?));
            sum.filter(|_| shown <= 1 || shown == pair.count(hand))
        };
        let amounts = |hand| pair.rows(hand).filter_map(amount).collect::<Vec<_>>();
        let amount = sum(Hand::Left).zip(sum(Hand::Right)).map(|(left, right)| {
            let gap = (&left - &right).abs();
            match difference.kind() {
                Kind::Mismatch if pair.fields().all(|name| name == field) => gap,
                Kind::Duplicate => {
                    let [left, right] = Hand::BOTH.map(amounts);
                    gap.max(surplus(&left, &right)).max(surplus(&right, &left))
                }
                _ => gap.max(left.abs()).max(right.abs()),
            }
        });
        Self { amount, currency }
    }
}

/// The sum of a side's amounts, without their signs, beyond the one that is taken for genuine. That is one which the
/// other side has too, or else the largest.
fn surplus(amounts: &[Decimal], others: &[Decimal]) -> Decimal {
    let genuine = amounts.iter().max_by_key(|amount| (others.contains(amount), amount.abs()));
    let all = amounts.iter().fold(Decimal::ZERO, |sum, amount| &sum + &amount.abs());
    &all - &genuine.map(Decimal::abs).unwrap_or_default()
}

/// A row's value of a field, which may be one of the key's.
pub(crate) fn value<'a>(pair: Pair<'a>, row: Found<'a>, field: &str) -> Option<Value<'a>> {
    row.get(field).or_else(|| pair.key().find(|(name, _)| *name == field).map(|(_, value)| value))
}

fn currency<'a>(pair: Pair<'a>, row: Found<'a>, layout: &Layout) -> Option<Cow<'a, str>> {
    let text = value(pair, row, layout.currency.as_ref()?)?.into_text()?;
    Some(if text.bytes().all(|byte| byte.is_ascii_uppercase()) {
        text
    } else {
        clipped(text.trim().to_uppercase()).into()
    })
}
