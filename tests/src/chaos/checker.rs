//! Judges a run from what it left behind: the ledger, the topic and the effects.

use std::collections::{HashMap, HashSet};

use evenkeel_store::sql;

use crate::{Db, Topic};

/// Counts of broken promises.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Violations {
    /// Committed, and missing from Kafka or from the effects.
    pub lost: usize,
    /// Found there, and never committed.
    pub phantoms: usize,
    /// First seen after a later one of its key.
    pub reordered: usize,
    /// Took effect more than once.
    pub doubled: usize,
}

impl Violations {
    /// Adds what one sequence breaks, and returns how many of its entries were repeats.
    pub fn judge(&mut self, committed: &HashSet<(String, i64)>, sequence: &[(String, i64)]) -> usize {
        let (mut seen, mut latest) = (HashSet::new(), HashMap::new());
        for entry @ (key, n) in sequence.iter().filter(|entry| seen.insert(*entry)) {
            let latest = latest.entry(key).or_insert(n);
            self.reordered += usize::from(*latest > n);
            *latest = n.max(latest);
            self.phantoms += usize::from(!committed.contains(entry));
        }
        self.lost += committed.iter().filter(|entry| !seen.contains(entry)).count();
        sequence.len() - seen.len()
    }
}

/// The key and number of each message that committed.
pub async fn ledger(db: &Db) -> HashSet<(String, i64)> {
    let mut committed = HashSet::new();
    let note = |row: evenkeel_store::Row| Ok(_ = committed.insert((row.get(0)?, row.get(1)?)));
    sql("SELECT k, n FROM ledger")
        .patient()
        .for_each(&mut db.admin.session().await.unwrap(), note)
        .await
        .unwrap();
    committed
}

/// Also returns how many records are on Kafka, where repeats are allowed. `published` has those that it once had.
pub async fn check(db: &Db, topic: &Topic, mut published: Vec<(String, i64)>) -> (Violations, usize) {
    let committed = ledger(db).await;
    topic.read(|record| published.push(record.numbered()));

    let mut violations = Violations::default();
    violations.judge(&committed, &published);
    violations.doubled = violations.judge(&committed, &db.effects().await);
    (violations, published.len())
}
