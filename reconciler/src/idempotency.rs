//! Idempotency keys. They are derived and not drawn, so that a repair which is found again after a restore, or by a
//! renamed job, reaches its receiver as the same repair.
//!
//! A key is a hash of the repair's identity and of its number among the equal repairs of that record. What goes into
//! either must never change, since receivers remember the keys.

use std::collections::HashSet;

use evenkeel_idgen::Ulid;
use evenkeel_store::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{Action, Compensation, CompensationStatus, Job, Rule, rule::Facts};

/// Which record a repair is for, and what it does to it. It leaves out the job's name and the database's address.
#[derive(Clone, Debug)]
pub(crate) struct Identity(Value);

impl Identity {
    pub(crate) fn of(rule: &Rule, job: &Job, facts: &Facts<'_>) -> Result<Self> {
        let facts = facts.anonymous();
        let effect = match rule.remedy.render(job, &facts)?.0 {
            Action::Sql { statement, args, .. } => {
                let words: Vec<_> = statement.split_whitespace().collect();
                json!(["sql", words, args.into_iter().map(|(_, value)| value).collect::<Vec<_>>()])
            }
            Action::Publish { topic, event_type, payload, .. } => {
                json!(["publish", topic, event_type, payload])
            }
            Action::Http { method, url, body } => json!(["http", method, url, body]),
            Action::Function => json!(["function", rule.name, facts.gist()]),
            action @ (Action::Manual { .. } | Action::WriteOff) => json!(action),
        };
        let period = facts.discrepancy.period.as_ref().filter(|_| job.keys_recur);
        Ok(Self(json!([facts.record(), period, effect])))
    }

    /// For a compensation that nothing receives, because people make it.
    pub(crate) fn of_task(action: &Action, facts: &Facts<'_>) -> Self {
        Self(json!([facts.record(), action]))
    }

    /// One that differs from that of an equal repair for any other discrepancy.
    pub(crate) fn only_for(&self, compensation: &Compensation) -> Self {
        Self(json!([self.0, compensation.job, compensation.key]))
    }

    /// The key for a compensation that follows the `earlier` ones of its record.
    ///
    /// It repeats an earlier key unless that repair is known to have done its work, so that the record needs a new one.
    /// `anew` takes every finished repair for that, because a person or a `repeatable` rule has said so.
    pub(crate) fn key(&self, compensation: &Compensation, earlier: &[&Compensation], anew: bool) -> String {
        let is_spent = |it: &Compensation| it.status == CompensationStatus::Done && (anew || !it.unconfirmed);
        let is_equal = |it: &Compensation| {
            (&it.rule, &it.action, &it.stake)
                == (&compensation.rule, &compensation.action, &compensation.stake)
        };
        // Its key may be one that was not derived, or was derived from a key of other fields.
        let latest = earlier.iter().rfind(|it| it.may_take_effect() && is_equal(it));
        if let Some(latest) = latest.filter(|it| !is_spent(it)) {
            return latest.idempotency_key.clone();
        }
        let spent: HashSet<_> =
            earlier.iter().filter(|it| is_spent(it)).map(|it| &it.idempotency_key).collect();
        let last_spent = (0..earlier.len()).rfind(|number| spent.contains(&self.nth(*number)));
        self.nth(last_spent.map_or(0, |number| number + 1))
    }

    fn nth(&self, number: usize) -> String {
        let mut named = json!([self.0, number]);
        // Another crate's feature can make objects keep the order in which they were written.
        named.sort_all_objects();
        let digest = Sha256::digest(named.to_string());
        Ulid::from(digest[..16].iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte))).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_the_same_in_every_release() {
        let identity = Identity(json!([[["7"], "EUR"], null, ["http", "POST", "/", { "b": 1, "a": 2 }]]));
        assert_eq!(
            [identity.nth(0), identity.nth(1)],
            ["287SQVBEN03NRE8JC6CMABPX05", "73PHPSP9D0YSXF72178QPSC5PT"]
        );
    }
}
