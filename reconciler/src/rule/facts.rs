//! The values that a rule can name.

use evenkeel_compare::{Decimal, Hand, Kind, Layout, Type, Variables};
use evenkeel_ops::template;
use evenkeel_store::{Dialect, Error, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{Discrepancy, Evidence, Stake, evidence::KeyValues};

/// The names beside `key.FIELD`, `left.FIELD` and `right.FIELD`.
pub(super) const PLAIN: [&str; 7] =
    ["job", "kind", "date", "stake", "difference", "currency", "idempotency_key"];

/// One discrepancy, as rules see it.
#[derive(Clone)]
pub(crate) struct Facts<'a> {
    pub discrepancy: &'a Discrepancy,
    pub evidence: Evidence,
    pub layout: &'a Layout,
    key: KeyValues,
    idempotency_key: &'a str,
    is_anonymous: bool,
}

/// The side and the field in `left.FIELD` or `right.FIELD`.
pub(super) fn side_and_field(name: &str) -> Option<(Hand, &str)> {
    let (side, field) = name.split_once('.')?;
    Some((Hand::BOTH.into_iter().find(|hand| hand.name() == side)?, field))
}

impl<'a> Facts<'a> {
    /// The idempotency key stays a placeholder, so that equal actions look equal.
    pub(crate) fn new(discrepancy: &'a Discrepancy, layout: &'a Layout) -> Result<Self> {
        let (evidence, key) = (discrepancy.evidence.get()?, discrepancy.key.get()?);
        Ok(Self {
            discrepancy,
            evidence,
            layout,
            key,
            idempotency_key: "{idempotency_key}",
            is_anonymous: false,
        })
    }

    pub(crate) fn keyed(self, idempotency_key: &'a str) -> Self {
        Self { idempotency_key, ..self }
    }

    /// The same, without what can differ when one repair is found twice: the job's name, the date, and in the default
    /// payload the fields that a repair may have changed.
    pub(crate) fn anonymous(&self) -> Self {
        Self { is_anonymous: true, ..self.clone() }
    }

    /// Which record it is: the key's values and the currency, whether or not that is a part of the key.
    pub(crate) fn record(&self) -> Value {
        let key = self.key.iter().filter(|(name, _)| Some(*name) != self.layout.currency.as_ref());
        json!([key.map(|(_, value)| value).collect::<Vec<_>>(), self.discrepancy.stake.currency])
    }

    /// What is wrong with the record.
    pub(crate) fn gist(&self) -> Value {
        json!([self.discrepancy.kind, self.difference().map(Decimal::normalized)])
    }

    /// A value, or why it cannot be told.
    pub(super) fn get(&self, name: &str) -> Result<Option<String>> {
        let value = self.as_written(name)?;
        // A bill that is fetched again may write 25.00 as 25.
        let number =
            value.as_ref().filter(|_| self.is_anonymous).and_then(|text| text.parse::<Decimal>().ok());
        Ok(number.map(|number| number.normalized().to_string()).or(value))
    }

    fn as_written(&self, name: &str) -> Result<Option<String>> {
        let Discrepancy { job, kind, period, stake, .. } = self.discrepancy;
        let Some((source, field)) = name.split_once('.') else {
            return Ok(match name {
                "job" | "date" if self.is_anonymous => Some(name.into()),
                "job" => Some(job.clone()),
                "kind" => Some(kind.to_string()),
                "date" => period.clone(),
                "difference" => self.difference().map(|sum| sum.to_string()),
                "stake" => stake.amount.as_ref().map(ToString::to_string),
                "currency" => Some(stake.currency.clone()),
                _ => Some(self.idempotency_key.into()),
            });
        };
        let unknown = || Error::Invalid(format!("the evidence has no {name}; run its period again"));
        let field = &self.layout.slot(field).ok_or_else(unknown)?.name;
        if let Some(value) = self.key.get(field) {
            return Ok(value.clone());
        }
        let hand = if source == "left" { Hand::Left } else { Hand::Right };
        let rows = self.evidence.rows(hand);
        let is_split_sum = rows.len() > 1 && self.layout.summed[hand as usize] && *kind != Kind::Duplicate;
        if is_split_sum && Some(field) == self.layout.amount.as_ref() {
            return Ok(self.evidence.sum(hand, field, &self.key).map(|sum| sum.to_string()));
        }
        let mut values = rows.iter().map(|row| row.values.get(field).ok_or_else(unknown));
        let first = values.next().transpose()?.cloned().flatten();
        let only_a_part =
            rows.len() > 1 && (*kind != Kind::Duplicate || rows.iter().any(|row| row.count.is_some()));
        if only_a_part || values.any(|value| value.ok() != Some(&first)) {
            return Err(Error::Invalid(format!("the rows do not agree on {name}")));
        }
        Ok(first)
    }

    /// The left side's amount less the right's, where an absent row is zero.
    fn difference(&self) -> Option<Decimal> {
        let Stake { amount, currency } = &self.discrepancy.stake;
        let field = self.layout.amount.as_ref().filter(|_| amount.is_some() && !currency.contains('/'))?;
        self.evidence.gap(field, &self.key)
    }

    /// A value as this database reads it from text.
    pub(super) fn argument(&self, name: &str, dialect: Dialect) -> Result<Option<String>> {
        let hand = side_and_field(name).map_or(Hand::Left, |(hand, _)| hand);
        let ty = name
            .split_once('.')
            .and_then(|(_, field)| self.layout.slot(field))
            .map(|slot| slot.types[hand as usize]);
        Ok(self.get(name)?.map(|text| match (ty, dialect, text.as_str()) {
            (Some(Type::Boolean), Dialect::MySql | Dialect::Sqlite, "true") => "1".into(),
            (Some(Type::Boolean), Dialect::MySql | Dialect::Sqlite, "false") => "0".into(),
            (Some(Type::Timestamp), Dialect::MySql | Dialect::Sqlite, _) => {
                text.parse().map_or(text.clone(), |time: Timestamp| time.strftime("%F %T%.f").to_string())
            }
            _ => text,
        }))
    }

    /// A template with each `{name}` replaced by its value, after `escape`. None may be NULL.
    pub(super) fn fill(&self, template: &str, escape: impl Fn(&str) -> String) -> Result<String> {
        let mut variables = Variables::default();
        for name in Variables::names(template) {
            variables = variables
                .with(name, self.get(name)?.ok_or_else(|| Error::Invalid(format!("{name} is NULL")))?);
        }
        Ok(variables.fill(template, escape)?)
    }

    /// A JSON template filled in, or without one, all that is known. A string that is one placeholder can become null.
    pub(super) fn json(&self, template: Option<&Value>) -> Result<Value> {
        let Some(template) = template else {
            if self.is_anonymous {
                return Ok(self.gist());
            }
            let Discrepancy { job, kind, period, stake, .. } = self.discrepancy;
            let values = |hand| self.evidence.rows(hand).first().map(|row| &row.values);
            return Ok(json!({
                "job": job, "kind": kind, "key": self.key, "date": period, "fields": self.evidence.fields,
                "left": values(Hand::Left), "right": values(Hand::Right),
                "difference": self.difference(), "currency": stake.currency, "idempotency_key": self.idempotency_key,
            }));
        };
        template::fill(template, &mut |text| match Variables::names(text).next() {
            Some(name) if text.len() == name.len() + 2 => Ok(self.get(name)?.into()),
            _ => Ok(self.fill(text, str::to_owned)?.into()),
        })
    }

    /// The key's values, joined by commas.
    pub(super) fn bare_key(&self) -> String {
        let values = self
            .layout
            .key
            .iter()
            .map(|slot| self.key.get(&slot.name).and_then(Option::as_deref).unwrap_or_default());
        values.collect::<Vec<_>>().join(",")
    }
}
