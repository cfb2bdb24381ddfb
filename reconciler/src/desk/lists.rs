//! Reading runs, discrepancies and compensations.

use evenkeel_store::{Error, Result, Seen, Sql, Value, sql};
use jiff::Timestamp;
use serde::Serialize;

use super::{Desk, fingerprint};
use crate::{
    Compensation, Discrepancy, Event, Evidence, Happened, Json, Run, RunStatus, Stamp, Tally, book::rows,
    run::Basis,
};

/// All that is known of a discrepancy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Dossier {
    /// The discrepancy.
    #[serde(flatten)]
    pub discrepancy: Discrepancy,
    /// Its compensations, oldest first.
    pub compensations: Vec<Compensation>,
    /// Its history, oldest first.
    pub timeline: Vec<Event>,
    /// The files that its run read.
    pub files: Vec<Stamp>,
    /// Its fingerprint, for [`Desk::expecting`].
    pub seen: Seen,
}

impl Dossier {
    /// The evidence on which a compensation was proposed.
    pub fn evidence_of(&self, compensation: &Compensation) -> &Json<Evidence> {
        // Each version ends with the first event that replaces its evidence, and the next begins with a change.
        let (mut version, mut replaced) =
            (1, self.timeline.iter().filter_map(|event| Some((event.what, event.evidence.as_ref()?))));
        let ending = replaced.find(|(what, _)| {
            let ends_it = version == compensation.version;
            version += i64::from(*what != Happened::Resolved);
            ends_it
        });
        ending.map_or(&self.discrepancy.evidence, |(_, evidence)| evidence)
    }
}

impl Desk {
    /// These discrepancies, in no order.
    pub async fn discrepancies_by_id(&self, ids: &[i64]) -> Result<Vec<Discrepancy>> {
        let select = rows::select_discrepancies()
            .and("id = ANY(?)", Some(Value::list(ids.iter().copied().chain([0]))));
        rows::discrepancies(select, &mut self.database.session().await?).await
    }

    /// The evidence that these discrepancies had before their present one, each with its discrepancy's number.
    pub async fn earlier_evidence(&self, ids: &[i64]) -> Result<Vec<(i64, Json<Evidence>)>> {
        let select = sql(
            "SELECT discrepancy, evidence FROM evenkeel_events WHERE discrepancy = ANY($1) AND evidence IS NOT NULL",
        );
        let rows = select
            .bind(Value::list(ids.iter().copied().chain([0])))
            .rows(&mut self.database.session().await?)
            .await?;
        rows.iter().map(|row| Ok((row.get(0)?, Json::written(row.get(1)?)))).collect()
    }

    /// One discrepancy, with its compensations and its timeline.
    pub async fn discrepancy(&self, id: i64) -> Result<Dossier> {
        let of_it = || rows::select_compensations().and("discrepancy = ?", Some(id)).push("ORDER BY id");
        let compensations = self.current(|| self.select_compensations(of_it())).await?;
        let discrepancy = self.discrepancies_by_id(&[id]).await?.pop();
        let discrepancy =
            discrepancy.ok_or_else(|| Error::Missing(format!("there is no discrepancy {id}")))?;
        let mut session = self.database.session().await?;
        // The two most frequent events are not stored, since the rows that they would repeat say it all.
        let event = |at, what, actor, note| Event { at, what, actor, note, evidence: None };
        let mut timeline = vec![event(discrepancy.created_at, Happened::Found, None, None)];
        timeline.extend(rows::events(id, &mut session).await?);
        timeline.extend(compensations.iter().map(|it| {
            let note =
                it.note.as_ref().map_or_else(|| it.rule.clone(), |note| format!("{}: {note}", it.rule));
            event(it.created_at, Happened::Proposed, it.proposer.clone(), Some(note))
        }));
        timeline.sort_by_key(|event| event.at);
        let files = Basis::of(discrepancy.run, &mut session).await?.report.files;
        let seen = fingerprint(&discrepancy, &compensations);
        Ok(Dossier { discrepancy, compensations, timeline, files, seen })
    }

    /// These compensations, newest first.
    pub async fn compensations_by_id(&self, ids: &[i64]) -> Result<Vec<Compensation>> {
        let select = rows::select_compensations()
            .and("id = ANY(?)", Some(Value::list(ids.iter().copied().chain([0]))));
        self.current(|| self.select_compensations(select.clone().push("ORDER BY id DESC"))).await
    }

    /// One compensation.
    pub async fn compensation(&self, id: i64) -> Result<Compensation> {
        self.compensations_by_id(&[id])
            .await?
            .pop()
            .ok_or_else(|| Error::Missing(format!("there is no compensation {id}")))
    }

    async fn select_compensations(&self, select: Sql<'_>) -> Result<Vec<Compensation>> {
        rows::compensations(select, &mut self.database.session().await?).await
    }

    /// A page of runs, newest first. For the next, pass the last one's `id` as `before`.
    pub async fn runs(&self, job: Option<&str>, before: Option<i64>, limit: usize) -> Result<Vec<Run>> {
        let page = Run::select()
            .and("job = ?", job)
            .and("id < ?", before)
            .push(&format!("ORDER BY id DESC LIMIT {limit}"));
        Run::read(page, &mut self.database.session().await?).await
    }

    /// A job's latest runs of whole periods, newest first.
    pub async fn whole_runs(&self, job: &str, limit: usize) -> Result<Vec<Run>> {
        let page = Run::select()
            .and("job = ?", Some(job))
            .push(&format!("AND record_key IS NULL ORDER BY id DESC LIMIT {limit}"));
        Run::read(page, &mut self.database.session().await?).await
    }

    /// The run that tells how a job stands: its latest of a whole period. One that is running or waits for its bill
    /// has shown nothing yet, so it does not hide a failure or a tripped breaker.
    pub async fn last_run(&self, job: &str) -> Result<Option<Run>> {
        let latest = self.whole_runs(job, 1).await?.pop();
        if latest.as_ref().is_none_or(|run| matches!(run.status, RunStatus::Succeeded | RunStatus::Failed)) {
            return Ok(latest);
        }
        let ended = Run::select()
            .and("job = ?", Some(job))
            .push("AND record_key IS NULL AND status IN ('succeeded', 'failed') ORDER BY id DESC LIMIT 1");
        let ended = Run::read(ended, &mut self.database.session().await?).await?.pop();
        Ok(ended.filter(|run| run.status == RunStatus::Failed || run.report.breaker.is_some()).or(latest))
    }

    /// When a job's latest successful run of a whole period began.
    pub async fn last_success(&self, job: &str) -> Result<Option<Timestamp>> {
        let latest = sql(
            "SELECT started_at FROM evenkeel_runs WHERE job = $1 AND status = 'succeeded' AND record_key IS NULL ORDER BY id DESC LIMIT 1",
        );
        Ok(latest.bind(job).column(&mut self.database.session().await?).await?.pop())
    }

    /// One run.
    pub async fn run(&self, id: i64) -> Result<Run> {
        let found = Run::read(Run::select().and("id = ?", Some(id)), &mut self.database.session().await?)
            .await?
            .pop();
        found.ok_or_else(|| Error::Missing(format!("there is no run {id}")))
    }

    /// The names of the jobs that have run, here or in any other process.
    pub async fn jobs(&self) -> Result<Vec<String>> {
        sql("SELECT name FROM evenkeel_jobs ORDER BY name").column(&mut self.database.session().await?).await
    }

    /// Counts and sums of all that is unsettled, in one job or in all.
    pub async fn tallies(&self, job: Option<&str>) -> Result<Vec<Tally>> {
        Tally::read(Tally::select().and("job = ?", job), &mut self.database.session().await?).await
    }
}
