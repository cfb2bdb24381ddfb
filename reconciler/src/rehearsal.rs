//! Trying a job's SQL without running it.

use evenkeel_compare::Hand;
use evenkeel_store::{Database, DatabaseUrl, Error, Result, rehearse};

use crate::{Job, Remedy, rule};

impl Job {
    /// Has the databases prepare the SQL of its sides and its rules. Gives each fault, after the side or the rule
    /// that has it.
    pub async fn rehearse(&self) -> Vec<(String, Error)> {
        let mut faults = Vec::new();
        for hand in Hand::BOTH {
            let Some(settings) = self.feed(hand).settings() else { continue };
            let Some(statement) = settings.statement() else { continue };
            for url in settings.databases() {
                let fault = rehearse_on(url, &statement, settings.args.len()).await.err();
                faults.extend(fault.map(|fault| (format!("the {hand} side"), fault)));
                if let Some(lookup) = &settings.lookup {
                    let fault = rehearse_on(url, &lookup.0, self.matching.key.len()).await.err();
                    faults.extend(fault.map(|fault| (format!("the {hand} side's lookup"), fault)));
                }
            }
        }
        for rule in &self.compensations {
            let Remedy::Sql { on, statement, args, .. } = &rule.remedy else { continue };
            let rehearsed = async { rehearse_on(rule::target(*on, self)?.1, statement, args.len()).await };
            faults.extend(rehearsed.await.err().map(|fault| (format!("the rule {}", rule.name), fault)));
        }
        faults
    }
}

async fn rehearse_on(url: &DatabaseUrl, statement: &str, values: usize) -> Result<()> {
    rehearse(&mut Database::open(url)?.session().await?, statement, values).await
}
