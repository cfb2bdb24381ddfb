//! Judges what was paid, from the provider's and the people's own records. It knows nothing of evenkeel.

use std::collections::{BTreeMap, BTreeSet};

/// What the world outside evenkeel saw, in order.
#[derive(Debug)]
pub(super) enum Fact {
    /// Our books have a payment on this day, from now on.
    Booked {
        record: i64,
        day: usize,
        amount: u32,
    },
    /// The provider has it on this day, whether or not that bill has arrived.
    Billed {
        record: i64,
        day: usize,
    },
    Approved {
        record: i64,
        compensation: i64,
        by: &'static str,
    },
    /// The provider was asked for a refund. It makes one for each idempotency key.
    Called {
        record: i64,
        key: String,
    },
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Violation {
    PaidTwice(i64),
    PaidWithoutCause(i64),
    PaidWithoutItsPeople(i64),
    NeverPaid(i64),
}

/// The merchant's rule: who must agree to a refund.
fn people_needed(amount: u32) -> usize {
    usize::from(amount > 50) + usize::from(amount > 500)
}

pub(super) fn check(facts: &[Fact]) -> Vec<Violation> {
    let (mut booked, mut billed) = (BTreeMap::new(), BTreeMap::new());
    let mut approvers = BTreeMap::<i64, BTreeMap<i64, BTreeSet<&str>>>::new();
    let (mut keys, mut paid, mut violations) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for fact in facts {
        match *fact {
            Fact::Booked { record, day, amount } => _ = booked.insert(record, (day, amount)),
            Fact::Billed { record, day } => _ = billed.insert(record, day),
            Fact::Approved { record, compensation, by } => {
                approvers.entry(record).or_default().entry(compensation).or_default().insert(by);
            }
            Fact::Called { record, ref key } if keys.insert(key) => {
                let (day, amount) = booked[&record];
                let people =
                    approvers.get(&record).into_iter().flat_map(|all| all.values().map(BTreeSet::len));
                let people = people.max().unwrap_or(0);
                if !paid.insert(record) {
                    violations.push(Violation::PaidTwice(record));
                }
                if people == 0 && billed.get(&record).is_some_and(|theirs| day.abs_diff(*theirs) <= 1) {
                    violations.push(Violation::PaidWithoutCause(record));
                }
                if people < people_needed(amount) {
                    violations.push(Violation::PaidWithoutItsPeople(record));
                }
            }
            Fact::Called { .. } => {}
        }
    }
    let owed = booked.keys().filter(|record| !billed.contains_key(record) && !paid.contains(record));
    violations.extend(owed.copied().map(Violation::NeverPaid));
    violations
}
