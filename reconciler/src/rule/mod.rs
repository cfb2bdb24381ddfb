//! Rules: which discrepancies get which compensation, and who must agree.

mod approvals;
mod facts;
mod remedy;
mod section;

use std::time::Duration;

pub use approvals::{Approvals, Limit, Tier};
use evenkeel_compare::{Condition, Hand, Kind, Layout};
use evenkeel_store::{Result, RetryPolicy};
pub(crate) use facts::Facts;
pub(crate) use remedy::target;
pub use remedy::{Call, Publication, Remedy, Repair};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Action, Compensation, Evidence, Job, idempotency::Identity};

/// Gives the discrepancies that it matches a compensation.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "section::Section")]
pub struct Rule {
    pub(crate) name: String,
    trigger: Trigger,
    approvals: Approvals,
    pub(crate) remedy: Remedy,
    pub(crate) settles: bool,
    repeatable: bool,
    pub(crate) retry: RetryPolicy,
    pub(crate) timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Trigger {
    when: Vec<Kind>,
    fields: Vec<String>,
    condition: Option<Condition>,
}

/// A compensation that is yet to be stored.
#[derive(Debug)]
pub(crate) struct Proposal {
    pub rule: String,
    pub action: Action,
    pub needed: u8,
    pub digest: String,
    pub identity: Identity,
    pub repeatable: bool,
}

impl Proposal {
    fn new(rule: &str, action: Action, place: &str, needed: u8, identity: Identity) -> Result<Self> {
        let digest = hex::encode(&Sha256::digest(serde_json::to_vec(&(rule, &action, place, needed))?)[..16]);
        Ok(Self { rule: rule.into(), action, needed, digest, identity, repeatable: false })
    }

    pub(crate) fn write_off(needed: u8, facts: &Facts<'_>) -> Result<Self> {
        Self::new("write-off", Action::WriteOff, "", needed, Identity::of_task(&Action::WriteOff, facts))
    }

    /// One that a person does.
    pub(crate) fn manual(rule: &str, instructions: String, needed: u8, facts: &Facts<'_>) -> Result<Self> {
        let action = Action::Manual { instructions };
        let identity = Identity::of_task(&action, facts);
        Self::new(rule, action, "", needed, identity)
    }

    /// Whether its compensation is meant to take effect even if an equal one has.
    pub(crate) fn is_anew(&self, compensation: &Compensation) -> bool {
        self.repeatable || compensation.proposer.is_some()
    }
}

impl Rule {
    /// A rule for every discrepancy of a kind. One person must approve, unless the remedy is manual.
    pub fn new(name: &str, when: Kind, remedy: Remedy) -> Self {
        Self::triggered(name, Trigger { when: vec![when], fields: Vec::new(), condition: None }, remedy)
    }

    fn triggered(name: &str, trigger: Trigger, remedy: Remedy) -> Self {
        let approvals = u8::from(!matches!(remedy, Remedy::Manual(_))).into();
        let (retry, timeout) = (RetryPolicy::default(), Duration::from_secs(30));
        Self {
            name: name.into(),
            trigger,
            approvals,
            remedy,
            settles: false,
            repeatable: false,
            retry,
            timeout,
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is made for discrepancies of this kind.
    pub fn suits(&self, kind: Kind) -> bool {
        self.trigger.when.contains(&kind)
    }

    /// Only for mismatches in one of these fields.
    #[must_use]
    pub fn fields<'a>(mut self, fields: impl IntoIterator<Item = &'a str>) -> Self {
        self.trigger.fields = fields.into_iter().map(Into::into).collect();
        self
    }

    /// Only where a condition holds, such as `stake < 50 and right.status = 'paid'`.
    pub fn only_if(mut self, condition: &str) -> Result<Self> {
        self.trigger.condition = Some(condition.to_owned().try_into()?);
        Ok(self)
    }

    /// Sets how many people must approve. With 0 it is automatic.
    #[must_use]
    pub fn approvals(self, approvals: impl Into<Approvals>) -> Self {
        Self { approvals: approvals.into(), ..self }
    }

    /// Has the compensation close the discrepancy although the sides still differ, as a refund does.
    #[must_use]
    pub fn settles(self) -> Self {
        Self { settles: true, ..self }
    }

    /// Says that making it twice for one record does no harm, so that it stays automatic the second time.
    #[must_use]
    pub fn repeatable(self) -> Self {
        Self { repeatable: true, ..self }
    }

    /// Sets how often it is tried before it is parked.
    #[must_use]
    pub fn retry(self, retry: RetryPolicy) -> Self {
        Self { retry, ..self }
    }

    /// Sets how long one attempt may take. The default is 30 s.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether what it is for is gone from a difference that remains. A rule that `settles` mends nothing.
    pub(crate) fn has_mended(&self, kind: Kind, evidence: &Evidence, layout: &Layout) -> bool {
        let differs =
            |name: &String| layout.slot(name).is_some_and(|slot| evidence.fields.contains(&slot.name));
        let fields = &self.trigger.fields;
        !self.settles
            && kind == Kind::Mismatch
            && (!self.suits(kind) || !(fields.is_empty() || fields.iter().any(differs)))
    }

    /// Says what is wrong with it, or which of the rows' fields it names.
    pub(crate) fn check(&self, job: &Job) -> Result<Vec<String>, String> {
        let Trigger { when, fields, condition } = &self.trigger;
        if !(1..=100).contains(&self.name.len()) || self.name.contains(char::is_control) {
            return Err("a name has 1 to 100 bytes of plain text".into());
        }
        if when.is_empty() || self.timeout.is_zero() {
            return Err("`when` must name a kind, and `timeout` must be longer than zero".into());
        }
        let among = |names: &mut dyn Iterator<Item = &String>, name: &str| {
            names.map(|it| it.to_lowercase()).any(|it| it == name.to_lowercase())
        };
        let matching = &job.matching;
        let compared =
            |name| among(&mut matching.fields.keys().chain(&matching.amount).chain(&matching.currency), name);
        let compares_all = matching.all_shared || matching.fields.is_empty();
        if let Some(field) =
            fields.iter().find(|field| !self.suits(Kind::Mismatch) || !(compares_all || compared(field)))
        {
            return Err(format!(
                "{field:?} in `fields` must be a compared field, and `when` must be \"mismatch\""
            ));
        }
        self.remedy.check(job).map_err(|error| error.to_string())?;

        let (used, mut named) = (self.remedy.names(), Vec::new());
        for name in used.iter().map(String::as_str).chain(condition.iter().flat_map(Condition::names)) {
            let lacks = |hand| self.suits([Kind::OnlyRight, Kind::OnlyLeft][hand as usize]);
            match (facts::side_and_field(name), name.strip_prefix("key.")) {
                (Some((hand, _)), _) if lacks(hand as Hand) && used.iter().any(|it| it == name) => {
                    return Err(format!("it uses {name}, but is for keys that the {hand} side lacks"));
                }
                (Some((_, field)), _) => named.push(field.to_owned()),
                (_, Some(field)) if among(&mut matching.key.iter(), field) => {}
                _ if facts::PLAIN.contains(&name) => {}
                _ => {
                    let key = matching
                        .key
                        .iter()
                        .map(|field| format!("key.{field}"))
                        .collect::<Vec<_>>()
                        .join(", ");
                    return Err(format!(
                        "{name:?} is not one of {key}, left.FIELD, right.FIELD, {}",
                        facts::PLAIN.join(", ")
                    ));
                }
            }
        }
        Ok(named)
    }

    /// Its compensation for these facts. If its action cannot be made exact, a person gets the case.
    pub(crate) fn propose(&self, job: &Job, facts: &Facts<'_>) -> Result<Proposal> {
        let needed = self.approvals.needed(&facts.discrepancy.stake);
        match self.trigger.matches(facts).and_then(|_| self.remedy.render(job, facts)) {
            Ok((action, place)) => Ok(Proposal {
                repeatable: self.repeatable,
                ..Proposal::new(&self.name, action, &place, needed, Identity::of(self, job, facts)?)?
            }),
            Err(error) => Proposal::manual(
                &self.name,
                format!("The rule cannot be applied: {error}. Settle it by hand."),
                needed,
                facts,
            ),
        }
    }
}

impl Trigger {
    fn matches(&self, facts: &Facts<'_>) -> Result<bool> {
        let differing = &facts.evidence.fields;
        let listed = |field: &String| {
            self.fields.iter().any(|name| facts.layout.slot(name).is_some_and(|slot| slot.name == *field))
        };
        // An amount in another currency is no correction of this one.
        let other_currency =
            differing.iter().any(|field| Some(field) == facts.layout.currency.as_ref() && !listed(field));
        let fields_fit = self.fields.is_empty()
            || differing.is_empty()
            || (differing.iter().any(listed) && !other_currency);
        match &self.condition {
            _ if !self.when.contains(&facts.discrepancy.kind) || !fields_fit => Ok(false),
            None => Ok(true),
            Some(condition) => {
                condition.names().try_for_each(|name| facts.get(name).map(drop))?;
                Ok(condition.holds(|name| facts.get(name).ok().flatten())?)
            }
        }
    }

    /// A condition that cannot be decided must not let a milder rule after it take the case.
    fn takes(&self, facts: &Facts<'_>) -> bool {
        self.matches(facts).unwrap_or(true)
    }
}

impl Job {
    /// What the first matching rule proposes. None applies to a row that the other side has in another period.
    pub(crate) fn propose(&self, facts: &Facts<'_>) -> Result<Option<Proposal>> {
        let rule =
            self.compensations.iter().find(|rule| !facts.evidence.elsewhere && rule.trigger.takes(facts));
        rule.map(|rule| rule.propose(self, facts)).transpose()
    }

    pub(crate) fn rule_named(&self, name: &str) -> Option<&Rule> {
        self.compensations.iter().find(|rule| rule.name == name)
    }
}

/// What a job demands of people's own decisions. It is stored, so that deciding needs no configuration.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Policy {
    write_off: Limit,
    rules: Vec<(Trigger, Approvals)>,
}

impl Policy {
    pub(crate) fn of(job: &Job) -> Self {
        let rules =
            job.compensations.iter().map(|rule| (rule.trigger.clone(), rule.approvals.clone())).collect();
        Self { write_off: job.write_off.clone(), rules }
    }

    fn approvals(&self, facts: &Facts<'_>) -> Option<&Approvals> {
        self.rules.iter().find(|(trigger, _)| trigger.takes(facts)).map(|(_, approvals)| approvals)
    }

    /// The approvals for what a person proposes: those of the rules' own repair, and at least one.
    pub(crate) fn needed(&self, facts: &Facts<'_>) -> u8 {
        self.approvals(facts).map_or(0, |approvals| approvals.needed(&facts.discrepancy.stake)).max(1)
    }

    /// Whether one person may ignore it alone: its amount is known, within the job's limit and within its rule's first
    /// tier, and its repair would need no more than one person.
    pub(crate) fn is_small(&self, facts: &Facts<'_>) -> bool {
        let stake = &facts.discrepancy.stake;
        self.write_off.allows(stake)
            && self
                .approvals(facts)
                .is_none_or(|approvals| approvals.tier(stake) == 0 && approvals.needed(stake) <= 1)
    }
}
