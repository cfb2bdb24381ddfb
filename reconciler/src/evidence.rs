//! What the two sides have under a key, and the money that hangs on it.

use std::{borrow::Cow, collections::BTreeMap};

use evenkeel_compare::{Decimal, Found, Hand, Kind, Layout, Pair, Value};
use evenkeel_ops::clipped;
use serde::{Deserialize, Serialize};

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
    /// The gap, if only the amounts differ or a row is doubled, and otherwise the whole amount. It is never
    /// negative, and `None` if it cannot be told.
    pub amount: Option<Decimal>,
    /// In upper case, and empty if there is none. Two that differ are joined by a slash.
    pub currency: String,
}

impl Stake {
    pub(crate) fn of(pair: Pair<'_>, layout: &Layout) -> Self {
        let (Some(difference), Some(field)) = (pair.difference(), &layout.amount) else {
            return Self::default();
        };
        let rows = || Hand::BOTH.into_iter().flat_map(|hand| pair.rows(hand));
        let mut currencies: Vec<_> = rows().filter_map(|row| currency(row, layout)).collect();
        currencies.sort_unstable();
        currencies.dedup();

        // Of each side: its sum, and the part of that beyond its first row.
        let totals = Hand::BOTH.map(|hand| {
            let (mut sum, mut extra, mut shown) = (Decimal::ZERO, Decimal::ZERO, 0);
            for row in pair.rows(hand) {
                let Some(Value::Number(amount)) = row.get(field) else { return None };
                extra += &if shown == 0 { Decimal::ZERO } else { amount.abs() };
                sum += &amount;
                shown += 1;
            }
            (shown <= 1 || shown == pair.count(hand)).then_some((sum, extra))
        });
        let amount = totals[0].as_ref().zip(totals[1].as_ref()).map(|(left, right)| {
            let gap = (&left.0 - &right.0).abs();
            match difference.kind() {
                Kind::Mismatch if pair.fields().all(|name| name == field) => gap,
                Kind::Duplicate => gap.max(left.1.clone()).max(right.1.clone()),
                _ => gap.max(left.0.abs()).max(right.0.abs()),
            }
        });
        Self { amount, currency: currencies.join("/").chars().take(60).collect() }
    }
}

fn currency<'a>(row: Found<'a>, layout: &Layout) -> Option<Cow<'a, str>> {
    let text = row.get(layout.currency.as_ref()?)?.into_text()?;
    Some(if text.bytes().all(|byte| byte.is_ascii_uppercase()) {
        text
    } else {
        clipped(text.trim().to_uppercase()).into()
    })
}
