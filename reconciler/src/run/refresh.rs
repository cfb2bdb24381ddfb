//! Runs a period again when its file has been replaced.

use std::collections::BTreeSet;

use evenkeel_compare::Hand;
use evenkeel_store::{Cause, Error, Result};
use jiff::Timestamp;

use super::{Basis, Order, files, latest};
use crate::{book::rows, job::Reach, worker::Worker};

impl Worker {
    /// If a file that these discrepancies rest on has been replaced, compares its period again. Only a whole run
    /// passes the breaker. A file that is gone leaves the stored rows standing.
    pub(crate) async fn refresh_files(&self, ids: &[i64]) -> Result<()> {
        let hands: Vec<_> = Hand::BOTH.into_iter().filter(|hand| self.job.feed(*hand).is_file()).collect();
        if hands.is_empty() {
            return Ok(());
        }
        let mut sources = BTreeSet::new();
        for case in rows::cases_by_id(ids, Timestamp::now(), &mut self.database.session().await?).await? {
            let (evidence, discrepancy) = (case.discrepancy.evidence.get()?, case.discrepancy);
            for hand in &hands {
                let periods = evidence.rows(*hand).iter().filter_map(|row| row.period.clone().map(Some));
                let mut periods = periods.peekable();
                let own = periods.peek().is_none().then(|| discrepancy.period.clone());
                sources.extend(periods.chain(own).map(|period| (period, *hand as usize, discrepancy.run)));
            }
        }
        for (name, hand, run) in sources {
            let (hand, period) = (Hand::BOTH[hand], self.job.period_or_any(name.as_deref())?);
            let present = match files::list(hand, &self.job.feed(hand).side(&period, Reach::Period)?) {
                Err(Error::Missing(_)) => continue,
                present => present?,
            };
            let mut session = self.database.session().await?;
            let mut known = latest(&self.name, name.as_deref().unwrap_or_default(), &mut session).await?;
            let own = Basis::of(run, &mut session).await?.report.files;
            drop(session);
            let own_covers_it = own.iter().any(|stamp| present.iter().any(|it| it.path == stamp.path));
            let known = match known.take_if(|latest| latest.id >= run || !own_covers_it) {
                Some(latest) => latest.report.files,
                None => own,
            };
            if !files::are_unchanged(present, &known).await? {
                let order = Order { period: name.map(|_| period), unattended: true, ..Order::default() };
                let failed = |error: Error| {
                    let passing = matches!(error, Error::Conflict(_)) || error.cause() == Cause::Outage;
                    (if passing { Error::Unavailable } else { Error::Later })(format!(
                        "the file has changed, and cannot be compared: {error}"
                    ))
                };
                Box::pin(self.run(&order)).await.map_err(failed)?;
            }
        }
        Ok(())
    }
}
