//! Whether a row that one side lacks is really missing there.
//!
//! It may have been booked two seconds later, or a day earlier. A side that can be asked for a key, whatever its period,
//! is asked before each repair. Any other must have been read whole in the row's period and in both its neighbours, and
//! must not have had the key in any period that is remembered. The same goes for a sum, whose rest may be elsewhere.

pub(crate) mod keys;

use std::collections::{BTreeSet, HashMap, HashSet};

use evenkeel_compare::{Hand, Kind};
use evenkeel_store::{Executor, Result};

use crate::{Discrepancy, Evidence, Job, Period};

/// What the periods that have been read say about a discrepancy.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Proven,
    /// This period may have the row, and has not been read whole.
    Awaits(String),
    /// This speaks against it.
    Doubt(String),
}

impl Verdict {
    pub(crate) fn awaited(&self) -> Option<&str> {
        if let Self::Awaits(period) = self { Some(period) } else { None }
    }

    pub(crate) fn doubt(&self) -> Option<&str> {
        if let Self::Doubt(doubt) = self { Some(doubt) } else { None }
    }
}

/// What is remembered of a job's periods, as far as it concerns some keys.
#[derive(Debug, Default)]
pub(crate) struct Proof {
    /// The periods that have been read whole.
    whole: HashSet<String>,
    /// By a key's hash, the periods and sides that had it.
    seen: HashMap<i64, Vec<(String, Hand)>>,
}

impl Proof {
    pub(crate) async fn read(job: &str, hashes: &[i64], on: &mut impl Executor) -> Result<Self> {
        if hashes.is_empty() {
            return Ok(Self::default());
        }
        let periods = keys::periods(job, on).await?;
        let whole = periods.into_iter().filter(|(_, read)| read.whole).map(|(name, _)| name).collect();
        Ok(Self { whole, seen: keys::find(job, hashes, on).await? })
    }

    /// Puts a run that is under way in the place of what was remembered of its period.
    pub(crate) fn with_run(mut self, period: &str, whole: bool) -> Self {
        self.seen.values_mut().for_each(|places| places.retain(|(name, _)| name != period));
        self.whole.remove(period);
        self.whole.extend(whole.then(|| period.to_owned()));
        self
    }

    pub(crate) fn verdict(&self, job: &Job, discrepancy: &Discrepancy, evidence: &Evidence) -> Verdict {
        let may_overlap = |hand: &Hand| {
            let feed = job.feed(*hand);
            evidence.spans_periods(*hand)
                && !feed.is_file()
                && !feed.counts_everywhere()
                && !job.splits_sums(*hand)
        };
        if let Some(hand) = Hand::BOTH.into_iter().find(may_overlap) {
            return Verdict::Doubt(format!(
                "the {hand} side may give one and the same row in several periods"
            ));
        }
        let sides = job.sides_to_prove(discrepancy.kind, evidence);
        if sides.is_empty() {
            return Verdict::Proven;
        }
        let is_news = |(period, hand): &&(String, Hand)| {
            sides.contains(hand) && evidence.rows(*hand).iter().all(|row| row.period.as_ref() != Some(period))
        };
        if let Some((period, hand)) = self.seen.get(&discrepancy.hash).into_iter().flatten().find(is_news) {
            return Verdict::Doubt(format!("the {hand} side has it in {period}; run that period again"));
        }
        let has_moved = |hand: &Hand| {
            job.feed(*hand).is_periodic() && evidence.rows(*hand).iter().any(|row| row.period.is_none())
        };
        if let Some(hand) = Hand::BOTH.into_iter().find(has_moved) {
            return Verdict::Doubt(format!("its row on the {hand} side has moved to another period"));
        }
        let Ok(periods) = job.periods_around(discrepancy, evidence) else {
            return Verdict::Doubt("it was found when the job had other periods".into());
        };
        let unread = periods.into_iter().flatten().find(|period| !self.whole.contains(&period.name));
        unread.map_or(Verdict::Proven, |period| Verdict::Awaits(period.name))
    }
}

impl Job {
    /// Whether a key can be found on this side only by reading period after period.
    fn lacks_lookup(&self, hand: Hand) -> bool {
        !self.feed(hand).reaches_everywhere()
    }

    /// Whether a key's sum on this side may go on in another period.
    fn splits_sums(&self, hand: Hand) -> bool {
        let feed = self.feed(hand);
        feed.is_periodic() && feed.settings().is_some_and(|settings| !settings.sum_by.is_empty())
    }

    /// Whether the keys that this side has in each period are remembered.
    pub(crate) fn remembers_keys(&self, hand: Hand) -> bool {
        !self.keys_recur && (self.lacks_lookup(hand) || self.splits_sums(hand))
    }

    /// Whether a rule could act on a difference of this kind that needs proof.
    pub(crate) fn may_need_proof(&self, kind: Kind) -> bool {
        let side_may = |hand| match kind {
            Kind::OnlyLeft if hand == Hand::Right => self.lacks_lookup(hand),
            Kind::OnlyRight if hand == Hand::Left => self.lacks_lookup(hand),
            Kind::Duplicate => self.lacks_lookup(hand),
            _ => self.splits_sums(hand),
        };
        self.compensations.iter().any(|rule| rule.suits(kind)) && Hand::BOTH.into_iter().any(side_may)
    }

    /// The sides that may have more of this key in another period.
    pub(crate) fn sides_to_prove(&self, kind: Kind, evidence: &Evidence) -> Vec<Hand> {
        let is_unproven = |hand: &Hand| match evidence.rows(*hand) {
            [] => self.lacks_lookup(*hand),
            _ => kind != Kind::Duplicate && self.splits_sums(*hand),
        };
        Hand::BOTH.into_iter().filter(is_unproven).collect()
    }

    /// For each period that has rows of a discrepancy, the periods that must have been read.
    pub(crate) fn periods_around(
        &self,
        discrepancy: &Discrepancy,
        evidence: &Evidence,
    ) -> Result<Vec<Vec<Period>>> {
        let rows = evidence.left.iter().chain(&evidence.right);
        let mut names: BTreeSet<_> = rows.filter_map(|row| row.period.as_ref()).collect();
        if names.is_empty() {
            names.extend(&discrepancy.period);
        }
        names.into_iter().map(|name| self.with_neighbours(self.calendar().named(name)?)).collect()
    }

    /// The period, then the one after it and the one before it. Where keys recur, neighbours say nothing.
    pub(crate) fn with_neighbours(&self, period: Period) -> Result<Vec<Period>> {
        if self.keys_recur {
            return Ok(vec![period]);
        }
        let (after, before) = (self.calendar().after(&period)?, self.calendar().before(&period)?);
        Ok(vec![period, after, before])
    }
}
