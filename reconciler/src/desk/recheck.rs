//! Keeps what people see of a compensation current.
//!
//! A worker reads the sides again before it makes a compensation. One that a person makes has no such moment, so the
//! sides are read whenever it is shown, approved or completed.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use evenkeel_ops::clipped;
use evenkeel_store::{Error, Result};
use jiff::Timestamp;

use super::Desk;
use crate::{
    Compensation, Discrepancy,
    book::rows,
    history::History,
    look,
    run::{self, Basis, files},
};

/// How long a person waits for the tables and APIs.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a recheck reads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    /// Only files that were replaced. A person's own repair changes tables, and must not count against it.
    Files,
    /// Tables and APIs as well.
    BothSides,
}

impl Desk {
    /// The compensations that `read` gives, once none that is for a person rests on stale evidence.
    pub(super) async fn current<F>(&self, read: impl Fn() -> F) -> Result<Vec<Compensation>>
    where
        F: Future<Output = Result<Vec<Compensation>>>,
    {
        if !self.is_current {
            return read().await;
        }
        // By discrepancy, why it could not be checked.
        let mut checked = HashMap::<i64, Option<String>>::new();
        let mut found = loop {
            let found = read().await?;
            let stale =
                found.iter().filter(|it| it.is_for_a_person() && !checked.contains_key(&it.discrepancy));
            let stale: Vec<_> = stale.map(|it| it.discrepancy).collect();
            if stale.is_empty() {
                break found;
            }
            checked.extend(stale.iter().map(|id| (*id, None)));
            // A period's damaged bill must not hold up the others.
            let mut by_period = BTreeMap::<_, Vec<Discrepancy>>::new();
            for it in self.discrepancies_by_id(&stale).await? {
                by_period.entry((it.job.clone(), it.period.clone())).or_default().push(it);
            }
            for some in by_period.values().flat_map(|all| all.chunks(look::KEYS)) {
                if let Err(error) = self.recheck(some, Depth::BothSides).await {
                    checked.extend(some.iter().map(|it| (it.id, Some(error.to_string()))));
                }
            }
        };
        for it in found.iter_mut().filter(|it| it.is_for_a_person()) {
            if let Some(Some(cause)) = checked.get(&it.discrepancy) {
                let failure = it.error.take().map(|error| format!(". It had failed with: {error}"));
                it.error = Some(format!("{cause}{}", failure.unwrap_or_default()));
            }
        }
        self.add_earlier(&mut found).await?;
        Ok(found)
    }

    /// Brings a compensation's discrepancy up to date, if a person is to make it.
    pub(super) async fn recheck_one(&self, compensation: &Compensation, depth: Depth) -> Result<()> {
        if !compensation.is_for_a_person() {
            return Ok(());
        }
        self.recheck(&self.discrepancies_by_id(&[compensation.discrepancy]).await?, depth).await
    }

    /// The discrepancies must be of one job and period.
    async fn recheck(&self, discrepancies: &[Discrepancy], depth: Depth) -> Result<()> {
        let Some(first) = discrepancies.first() else { return Ok(()) };
        let check = async {
            let Some(worker) = self.workers.get(&first.job) else {
                return self.expect_same_files(first).await;
            };
            let ids: Vec<_> = discrepancies.iter().map(|it| it.id).collect();
            worker.refresh_files(&ids).await.map_err(|error| worker.conceal(error))?;
            if depth == Depth::BothSides {
                let review = tokio::time::timeout(PATIENCE, worker.review(&ids, true)).await;
                let reviewed =
                    review.map_err(|_| Error::Unavailable("the sides did not answer in time".into()))?;
                reviewed.map_err(|error| worker.conceal(error))?;
            }
            Ok(())
        };
        Box::pin(check).await.map_err(|error| {
            Error::Conflict(clipped(format!(
                "it could not be checked against the sides, so do not act on it yet: {error}"
            )))
        })
    }

    /// Without the job's settings no side can be read, but a file can still be seen to have changed.
    async fn expect_same_files(&self, Discrepancy { job, period, run, .. }: &Discrepancy) -> Result<()> {
        let mut session = self.database.session().await?;
        let latest = run::latest(job, period.as_deref().unwrap_or_default(), &mut session).await?;
        let known = match latest.filter(|latest| latest.id >= *run) {
            Some(latest) => latest.report.files,
            None => Basis::of(*run, &mut session).await?.report.files,
        };
        drop(session);
        if files::are_unchanged(known.iter().filter_map(files::look_again).collect(), &known).await? {
            return Ok(());
        }
        Err(Error::Conflict(format!(
            "a file has changed since it was compared; run the job {job} for that period again"
        )))
    }

    /// Gives each compensation that may still take effect its record's earlier repairs.
    pub(super) async fn add_earlier(&self, compensations: &mut [Compensation]) -> Result<()> {
        let mut active: Vec<_> = compensations.iter_mut().filter(|it| it.status.is_active()).collect();
        for some in active.chunks_mut(1000) {
            let mut session = self.database.session().await?;
            let ids: Vec<_> = some.iter().map(|it| it.discrepancy).collect();
            let cases = rows::cases_by_id(&ids, Timestamp::now(), &mut session).await?;
            let mut histories = History::of(&cases, &mut session).await?;
            let cases: HashMap<_, _> = cases.iter().map(|case| (case.discrepancy.id, case)).collect();
            for it in some {
                let Some(case) = cases.get(&it.discrepancy) else { continue };
                it.earlier = histories.remove(&it.discrepancy).unwrap_or_default().earlier_repairs(it, case);
            }
        }
        Ok(())
    }
}
