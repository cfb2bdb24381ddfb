//! Runs a period again when its file has been replaced.

use std::collections::BTreeSet;

use evenkeel_compare::Hand;
use evenkeel_store::{Cause, Error, Result};
use jiff::Timestamp;

use super::{Basis, Order, Stamp, files, latest};
use crate::{Discrepancy, Period, book::rows, job::Reach, worker::Worker};

impl Worker {
    /// If a file that these discrepancies rest on has been replaced, compares its period again. Only a whole run
    /// passes the breaker. A file that is gone leaves the stored rows standing. Gives the files as they are now.
    pub(crate) async fn refresh_files(&self, ids: &[i64]) -> Result<Vec<Stamp>> {
        let mut seen = Vec::new();
        if !self.job.left.is_file() && !self.job.right.is_file() {
            return Ok(seen);
        }
        let mut sources = BTreeSet::new();
        for case in rows::cases_by_id(ids, Timestamp::now(), &mut self.database.session().await?).await? {
            sources.extend(self.sources_of(&case.discrepancy)?);
        }
        for (name, run) in sources {
            let period = self.job.period_or_any(name.as_deref())?;
            let present = self.files_of(&period)?;
            seen.extend_from_slice(&present);
            let Some(known) = self.files_known(name.as_deref(), run, &present).await? else { continue };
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
        Ok(seen)
    }

    /// The periods whose files a discrepancy rests on, each with the run that gave its rows, if one did.
    fn sources_of(&self, discrepancy: &Discrepancy) -> Result<Vec<(Option<String>, Option<i64>)>> {
        let (evidence, mut sources) = (discrepancy.evidence.get()?, Vec::new());
        for hand in Hand::BOTH.into_iter().filter(|hand| self.job.feed(*hand).is_file()) {
            let mut periods: Vec<_> =
                evidence.rows(hand).iter().filter_map(|row| row.period.clone().map(Some)).collect();
            if periods.is_empty() {
                periods.push(discrepancy.period.clone());
            }
            sources.extend(periods.into_iter().map(|period| (period, Some(discrepancy.run))));
        }
        if !self.job.sides_to_prove(discrepancy.kind, &evidence).is_empty() {
            let around = self.job.periods_around(discrepancy, &evidence).unwrap_or_default();
            sources.extend(around.into_iter().flatten().map(|period| (Some(period.name), None)));
        }
        Ok(sources)
    }

    /// The files of a period as they were last compared, by a whole run or by this later run of one key.
    async fn files_known(
        &self,
        period: Option<&str>,
        run: Option<i64>,
        present: &[Stamp],
    ) -> Result<Option<Vec<Stamp>>> {
        let mut session = self.database.session().await?;
        let latest = latest(&self.name, period.unwrap_or_default(), &mut session).await?;
        let Some(run) = run else { return Ok(latest.map(|latest| latest.report.files)) };
        let own = Basis::of(run, &mut session).await?.report.files;
        let own_covers_it = own.iter().any(|stamp| present.iter().any(|it| it.path == stamp.path));
        let latest = latest.filter(|latest| latest.id >= run || !own_covers_it);
        Ok(Some(latest.map_or(own, |latest| latest.report.files)))
    }

    /// Those of a period's files that are there, not yet hashed.
    pub(super) fn files_of(&self, period: &Period) -> Result<Vec<Stamp>> {
        let mut stamps = Vec::new();
        for hand in Hand::BOTH.into_iter().filter(|hand| self.job.feed(*hand).is_file()) {
            match files::list(hand, &self.job.feed(hand).side(period, Reach::Period)?) {
                Err(Error::Missing(_)) => {}
                present => stamps.extend(present?),
            }
        }
        Ok(stamps)
    }
}
