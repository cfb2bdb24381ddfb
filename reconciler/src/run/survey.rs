//! Reads another period only for its keys, where no run has left them.
//!
//! That is the period before a job's first, one whose run is older than what is remembered, and the recent ones that ran
//! under another name, key or release. Its differences are not stored. A later period that has never run is not surveyed, since its run will also match the rows that were late.

use evenkeel_compare::{Hand, Layout};
use evenkeel_store::{Cause, Error, Result, now, sql};

use super::{Order, files, is_settled, latest};
use crate::{
    Period,
    book::Book,
    job::{Drift, Reach},
    proof::keys::{self, ReadPeriod},
    worker::Worker,
};

impl Worker {
    /// Surveys those of these periods that need it. `own` is the period of the rows that are to be proven.
    pub(crate) async fn survey_around(
        &self,
        own: &Period,
        periods: &[Period],
        layout: &Layout,
    ) -> Result<()> {
        let known = keys::periods(&self.name, &mut self.database.session().await?).await?;
        let inherited = self.inherited_periods(&mut self.database.session().await?).await?;
        let is_lost = |period: &Period| period != own && !known.contains_key(&period.name);
        let inherited: Vec<_> = inherited
            .iter()
            .filter_map(|name| self.job.calendar().named(name).ok())
            .filter(is_lost)
            .collect();
        for period in periods.iter().filter(|period| !inherited.contains(period)).chain(&inherited) {
            let has_run =
                latest(&self.name, &period.name, &mut self.database.session().await?).await?.is_some();
            let is_needed = match known.get(&period.name) {
                None => has_run || period.start < own.start || inherited.contains(period),
                Some(read) => !has_run && !files::are_unchanged(self.files_of(period)?, &read.files).await?,
            };
            if is_needed {
                Box::pin(self.survey(period, has_run, layout)).await?;
            }
        }
        Ok(())
    }

    async fn survey(&self, period: &Period, has_run: bool, layout: &Layout) -> Result<()> {
        let read_at = now(&mut self.database.session().await?).await?;
        let (whole, files, keys) =
            match self.read(&Order { period: Some(period.clone()), ..Order::default() }).await {
                Ok(reading) => {
                    let (summary, drift) =
                        (&reading.summary, Drift::of(reading.summary.counts.differences()));
                    let looks_whole =
                        summary.doubts.is_empty() && self.job.breaker.judge(&drift, summary).is_none();
                    (looks_whole, reading.files, reading.keys)
                }
                Err(Error::Missing(_)) if self.precedes_all_records(period, layout).await? => {
                    (true, Vec::new(), [None, None])
                }
                Err(error) if error.cause() == Cause::Outage => return Err(error),
                Err(_) => (false, files::hashed(self.files_of(period)?).await?, [None, None]),
            };
        let mut session = self.database.session().await?;
        let mut book = Book::open(&mut session, &self.name).await?;
        let whole = whole && (!has_run || is_settled(&self.name, period, &mut book.tx).await?);
        let read = ReadPeriod { whole: whole && period.end.timestamp() <= read_at, read_at, files };
        let known = keys::periods(&self.name, &mut book.tx).await?;
        if known.get(&period.name).is_none_or(|meanwhile| meanwhile.read_at < read_at) {
            keys::remember(&self.name, &period.name, &read, keys, &mut book.tx).await?;
        }
        book.commit().await.map(drop)
    }

    /// Whether no bill is to be expected for a period: the job began after it, and its table or API has no row in it.
    async fn precedes_all_records(&self, period: &Period, layout: &Layout) -> Result<bool> {
        let tried =
            sql("SELECT 1 FROM evenkeel_runs WHERE job = $1 AND period <= $2 AND period <> '' LIMIT 1");
        let tried =
            tried.bind(&self.name).bind(&period.name).optional(&mut self.database.session().await?).await?;
        let other = Hand::BOTH.into_iter().find(|hand| !self.job.feed(*hand).is_file());
        let Some(hand) = other.filter(|_| tried.is_none()) else { return Ok(false) };
        let rows = layout.read(&self.job.matching, hand, self.job.feed(hand).side(period, Reach::Period)?)?;
        match async { rows.run().await?.summary().await }.await.map_err(Error::from) {
            Err(error) if error.cause() == Cause::Outage => Err(error),
            summary => Ok(summary.is_ok_and(|summary| summary.left.rows + summary.right.rows == 0)),
        }
    }
}
