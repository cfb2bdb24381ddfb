//! What a job compares, when, and what it does about the differences.

mod breaker;
mod feed;
mod period;
mod timing;

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

pub use breaker::Breaker;
pub(crate) use breaker::Drift;
use evenkeel_compare::{Field, Hand, Layout, Matching, Type, Zone, scalar};
use evenkeel_http::Address;
use evenkeel_store::{Error, Length, Result};
pub use feed::Feed;
pub(crate) use feed::Reach;
use jiff::{Timestamp, civil::Time, tz::TimeZone};
use period::Calendar;
pub use period::{Period, Unit};
use serde::Deserialize;
pub use timing::{BillDue, Cutoff, Schedule};

use crate::{Limit, Rule};

/// A comparison that is made again and again, as in `[jobs.NAME]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Section")]
#[non_exhaustive]
pub struct Job {
    /// One side.
    pub left: Feed,
    /// The other.
    pub right: Feed,
    /// The key, and the fields to compare.
    pub matching: Matching,
    /// When [`Reconciler::serve`](crate::Reconciler::serve) runs it.
    pub schedule: Option<Schedule>,
    /// The zone of the schedule and the periods. The default is UTC.
    pub timezone: TimeZone,
    /// How long its periods are, if a side depends on them. The default is a day.
    pub period: Unit,
    /// Whether each period has the same keys anew, as daily balances do.
    pub keys_recur: bool,
    /// Where a day ends. If this is set, a row whose booking time is unknown counts as near that line.
    pub cutoff: Option<Cutoff>,
    /// From when on a missing file is a fault. The default is 25 hours after the period's end.
    pub bill_due: BillDue,
    /// How long a difference may wait before it opens. The default is 10 minutes.
    pub grace: Duration,
    /// How much drift is plausible.
    pub breaker: Breaker,
    /// The most that one person may ignore alone. The default is 1,000 of any currency.
    pub write_off: Limit,
    /// Called with GET after each run that succeeds.
    pub heartbeat_url: Option<Address>,
    /// How long settled discrepancies and runs are kept. The default is 400 days.
    pub retention: Duration,
    /// The rules. The first that matches wins.
    pub compensations: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Section {
    left: Feed,
    right: Feed,
    #[serde(deserialize_with = "scalar::words")]
    key: Vec<String>,
    #[serde(default)]
    fields: BTreeMap<String, Field>,
    #[serde(default)]
    all_shared: bool,
    #[serde(default)]
    ignore: Vec<String>,
    #[serde(default)]
    evidence: Vec<String>,
    amount: Option<String>,
    currency: Option<String>,
    #[serde(default)]
    exact_text: bool,
    schedule: Option<Schedule>,
    #[serde(default, deserialize_with = "scalar::some")]
    timezone: Option<Zone>,
    period: Option<Unit>,
    #[serde(default)]
    keys_recur: bool,
    cutoff: Option<Cutoff>,
    #[serde(default)]
    bill_due: BillDue,
    grace: Option<Length>,
    #[serde(default)]
    breaker: Breaker,
    write_off: Option<Limit>,
    heartbeat_url: Option<Address>,
    retention: Option<Length>,
    #[serde(default)]
    compensations: Vec<Rule>,
}

impl From<Section> for Job {
    fn from(section: Section) -> Self {
        let Section { key, fields, all_shared, ignore, amount, currency, exact_text, .. } = section;
        let carried = section.evidence.into_iter().map(|name| (name, None)).collect();
        let matching = Matching { key, fields, all_shared, ignore, amount, currency, exact_text, carried };
        let job = Self::new(section.left, section.right, matching);
        Self {
            schedule: section.schedule,
            timezone: section.timezone.map_or(job.timezone, |zone| zone.0),
            period: section.period.unwrap_or(job.period),
            keys_recur: section.keys_recur,
            cutoff: section.cutoff,
            bill_due: section.bill_due,
            grace: section.grace.map_or(job.grace, |grace| grace.0),
            breaker: section.breaker,
            write_off: section.write_off.unwrap_or(job.write_off),
            heartbeat_url: section.heartbeat_url,
            retention: section.retention.map_or(job.retention, |retention| retention.0),
            compensations: section.compensations,
            ..job
        }
    }
}

impl Job {
    /// A job with no schedule and no rules.
    pub fn new(left: impl Into<Feed>, right: impl Into<Feed>, matching: Matching) -> Self {
        Self {
            left: left.into(),
            right: right.into(),
            matching,
            schedule: None,
            timezone: TimeZone::UTC,
            period: Unit::Day,
            keys_recur: false,
            cutoff: None,
            bill_due: BillDue::default(),
            grace: Duration::from_secs(600),
            breaker: Breaker::default(),
            write_off: Limit::Any(1000.into()),
            heartbeat_url: None,
            retention: Duration::from_secs(400 * 86_400),
            compensations: Vec::new(),
        }
    }

    /// Sets the schedule and the zone.
    pub fn scheduled(self, cron: &str, zone: &str) -> Result<Self> {
        Ok(Self { schedule: Some(cron.parse()?), timezone: zone.parse::<Zone>()?.0, ..self })
    }

    /// Sets the grace period.
    #[must_use]
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Adds a rule after the others.
    #[must_use]
    pub fn rule(mut self, rule: Rule) -> Self {
        self.compensations.push(rule);
        self
    }

    /// One of its sides.
    pub fn feed(&self, hand: Hand) -> &Feed {
        [&self.left, &self.right][hand as usize]
    }

    /// Whether a side depends on the period. If none does, each run compares everything.
    pub fn is_periodic(&self) -> bool {
        self.left.is_periodic() || self.right.is_periodic()
    }

    /// Whether each key belongs to one period, on either side, though not always to the same on both.
    pub(crate) fn is_sliced(&self) -> bool {
        self.left.is_periodic() && self.right.is_periodic() && !self.keys_recur
    }

    /// Whether a run that had this layout used the present key.
    pub(crate) fn has_key_of(&self, layout: &Layout) -> bool {
        self.matching.key.iter().eq(layout.key.iter().map(|slot| &slot.name))
    }

    pub(crate) fn calendar(&self) -> Calendar<'_> {
        let cutoff = self.cutoff.as_ref().map_or(Time::midnight(), |cutoff| cutoff.at);
        Calendar { unit: self.period, zone: &self.timezone, cutoff }
    }

    /// The period of this name, or where none is needed, any.
    pub(crate) fn period_or_any(&self, name: Option<&str>) -> Result<Period> {
        name.map_or_else(
            || self.calendar().last_complete(Timestamp::now()),
            |name| self.calendar().named(name),
        )
    }

    /// The field that says when a row was booked, if one is known, and the type to read it as.
    pub(crate) fn booking_field(&self) -> Option<(&str, Option<Type>)> {
        let named = self.cutoff.as_ref().and_then(|cutoff| cutoff.field.as_deref());
        let compared = self.matching.fields.iter().find(|(_, field)| field.ty == Some(Type::Timestamp));
        let has_preset =
            Hand::BOTH.iter().any(|hand| self.feed(*hand).settings().is_some_and(|it| it.preset.is_some()));
        let timestamp =
            named.or(compared.map(|(name, _)| name.as_str())).map(|name| (name, Some(Type::Timestamp)));
        timestamp
            .or(has_preset.then_some(("booked", None)))
            .filter(|_| self.is_periodic() && !self.keys_recur)
    }

    /// Refuses what cannot work, and has the rows carry each field that a rule or the cut-off needs.
    pub(crate) fn prepare(mut self) -> Result<Self> {
        if self.matching.key.is_empty() {
            return Err(Error::Invalid("`key` must name the fields that identify a row".into()));
        }
        if self.retention < Duration::from_secs(86_400) {
            return Err(Error::Invalid("`retention` must be at least a day".into()));
        }
        for hand in Hand::BOTH {
            let side = self.feed(hand).side(&self.period_or_any(None)?, Reach::Everywhere);
            side.map_err(|error| Error::Invalid(format!("on the {hand}: {error}")))?;
        }
        let (mut names, mut carried) = (HashSet::new(), Vec::new());
        for rule in &self.compensations {
            let refuse = |cause: String| Error::Invalid(format!("the rule {:?}: {cause}", rule.name));
            if !names.insert(&rule.name) {
                return Err(refuse("another has the same name".into()));
            }
            carried.extend(rule.check(&self).map_err(refuse)?.into_iter().map(|name| (name, None)));
        }
        carried.extend(self.booking_field().map(|(name, ty)| (name.to_owned(), ty)));
        self.matching.carried.extend(carried);
        Ok(self)
    }
}
