//! Reading runs, discrepancies and compensations.

use evenkeel_compare::Kind;
use evenkeel_store::{Dialect, Error, Executor, Result, Session, Sql, Value, sql};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Desk;
use crate::{
    Compensation, CompensationStatus, Discrepancy, DiscrepancyStatus, Event, Evidence, Happened, Json, Run,
    Stamp, Tally,
    book::rows,
    discrepancy::{job_seed, key_hash},
    run::Basis,
};

/// Which discrepancies. Every field that is set must match.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct DiscrepancyFilter {
    /// Their job.
    pub job: Option<String>,
    /// Their status.
    pub status: Option<DiscrepancyStatus>,
    /// Their kind.
    pub kind: Option<Kind>,
    /// Their key's values, joined by commas.
    pub key: Option<String>,
    /// Their period.
    pub period: Option<String>,
    /// Their currency.
    pub currency: Option<String>,
    /// Who looks after them.
    pub assignee: Option<String>,
    /// Opened at this time or later.
    pub since: Option<Timestamp>,
    /// Opened before this time.
    pub until: Option<Timestamp>,
}

/// Which compensations. Every field that is set must match.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct CompensationFilter {
    /// Their job.
    pub job: Option<String>,
    /// Their status.
    pub status: Option<CompensationStatus>,
    /// Only those that this person has neither proposed nor approved.
    pub awaiting: Option<String>,
}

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
    /// A page of discrepancies, newest first. For the next, pass the last one's `id` as `before`.
    pub async fn discrepancies(
        &self,
        filter: &DiscrepancyFilter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<Discrepancy>> {
        let mut session = self.database.session().await?;
        let narrow = |select: Sql<'static>| {
            select
                .and("period = ?", filter.period.clone())
                .and("currency = ?", filter.currency.as_ref().map(|currency| currency.to_uppercase()))
                .and("opens_at >= ?", filter.since)
                .and("opens_at < ?", filter.until)
        };
        let (jobs, mut select) =
            (jobs(filter.job.as_ref(), &mut session).await?, narrow(rows::select_discrepancies()));
        let only = if let Some(key) = &filter.key {
            Some(("key_hash = ANY(?)", jobs.iter().map(|job| key_hash(job_seed(job), key)).collect()))
        } else if filter.assignee.is_none()
            && (filter.job.is_some() || filter.status.is_some() || filter.kind.is_some())
        {
            let statuses =
                DiscrepancyStatus::ALL.iter().filter(|it| filter.status.is_none_or(|status| status == **it));
            let kinds = || Kind::ALL.into_iter().filter(|it| filter.kind.is_none_or(|kind| kind == *it));
            let shelves: Vec<_> =
                statuses.flat_map(|status| kinds().map(|kind| vec![status.name(), kind.name()])).collect();
            let index = Shelved {
                table: "evenkeel_discrepancies",
                columns: &["job", "status", "kind"],
                before,
                limit,
            };
            Some(("id = ANY(?)", index.newest(&jobs, &shelves, &narrow, &mut session).await?))
        } else {
            None
        };
        if let Some((condition, numbers)) = only {
            if numbers.is_empty() {
                return Ok(Vec::new());
            }
            // With no other condition, no planner is tempted by another index.
            let all = rows::select_discrepancies().and(condition, Some(Value::list(numbers)));
            let mut found =
                rows::discrepancies(if filter.key.is_some() { narrow(all) } else { all }, &mut session)
                    .await?;
            found.retain(|it| {
                jobs.contains(&it.job)
                    && before.is_none_or(|before| it.id < before)
                    && filter.status.is_none_or(|status| status == it.status)
                    && filter.kind.is_none_or(|kind| kind == it.kind)
                    && (filter.assignee.is_none() || filter.assignee == it.assignee)
            });
            found.sort_by_key(|it| -it.id);
            found.truncate(limit);
            return Ok(found);
        }
        select = select.and("assignee = ?", filter.assignee.clone()).and("id < ?", before);
        // Concatenation hides these from the index of statuses.
        let plain = |column| {
            session.dialect().pick(
                format!("{column} || '' = ?"),
                format!("CONCAT({column}) = ?"),
                format!("+{column} = ?"),
            )
        };
        let [job, status, kind] = ["job", "status", "kind"].map(plain);
        select = select
            .and(&job, filter.job.clone())
            .and(&status, filter.status)
            .and(&kind, filter.kind.map(Kind::name));
        rows::discrepancies(select.push(&format!("ORDER BY id DESC LIMIT {limit}")), &mut session).await
    }

    /// These discrepancies, in no order.
    pub async fn discrepancies_by_id(&self, ids: &[i64]) -> Result<Vec<Discrepancy>> {
        let select = rows::select_discrepancies()
            .and("id = ANY(?)", Some(Value::list(ids.iter().copied().chain([0]))));
        rows::discrepancies(select, &mut self.database.session().await?).await
    }

    /// One discrepancy, with its compensations and its timeline.
    pub async fn discrepancy(&self, id: i64) -> Result<Dossier> {
        let mut session = self.database.session().await?;
        let case = rows::cases_by_id(&[id], Timestamp::now(), &mut session).await?.pop();
        let case = case.ok_or_else(|| Error::Missing(format!("there is no discrepancy {id}")))?;
        // The two most frequent events are not stored, since the rows that they would repeat say it all.
        let event = |at, what, actor, note| Event { at, what, actor, note, evidence: None };
        let mut timeline = vec![event(case.discrepancy.created_at, Happened::Found, None, None)];
        timeline.extend(rows::events(id, &mut session).await?);
        timeline.extend(case.compensations.iter().map(|it| {
            let note =
                it.note.as_ref().map_or_else(|| it.rule.clone(), |note| format!("{}: {note}", it.rule));
            event(it.created_at, Happened::Proposed, it.proposer.clone(), Some(note))
        }));
        timeline.sort_by_key(|event| event.at);
        let files = Basis::of(case.discrepancy.run, &mut session).await?.report.files;
        Ok(Dossier { discrepancy: case.discrepancy, compensations: case.compensations, timeline, files })
    }

    /// A page of compensations, newest first. For the next, pass the last one's `id` as `before`.
    pub async fn compensations(
        &self,
        filter: &CompensationFilter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<Compensation>> {
        let mut session = self.database.session().await?;
        let narrow = |select: Sql<'static>| {
            select.and("(proposer IS NULL OR proposer <> ?)", filter.awaiting.clone()).and(
                "REPLACE(approvers, ?, '') = approvers",
                filter.awaiting.as_ref().map(|name| format!("\"{name}\"")),
            )
        };
        let statuses =
            CompensationStatus::ALL.iter().filter(|it| filter.status.is_none_or(|status| status == **it));
        let (shelves, jobs) = (
            statuses.map(|status| vec![status.name()]).collect::<Vec<_>>(),
            jobs(filter.job.as_ref(), &mut session).await?,
        );
        let index = Shelved { table: "evenkeel_compensations", columns: &["job", "status"], before, limit };
        let ids = index.newest(&jobs, &shelves, &narrow, &mut session).await?;
        drop(session);
        self.compensations_by_id(&ids).await
    }

    /// These compensations, newest first.
    pub async fn compensations_by_id(&self, ids: &[i64]) -> Result<Vec<Compensation>> {
        let select = rows::select_compensations()
            .and("id = ANY(?)", Some(Value::list(ids.iter().copied().chain([0]))));
        rows::compensations(select.push("ORDER BY id DESC"), &mut self.database.session().await?).await
    }

    /// One compensation.
    pub async fn compensation(&self, id: i64) -> Result<Compensation> {
        self.compensations_by_id(&[id])
            .await?
            .pop()
            .ok_or_else(|| Error::Missing(format!("there is no compensation {id}")))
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
        jobs(None, &mut self.database.session().await?).await
    }

    /// Counts and sums of all that is unsettled, in one job or in all.
    pub async fn tallies(&self, job: Option<&str>) -> Result<Vec<Tally>> {
        Tally::read(Tally::select().and("job = ?", job), &mut self.database.session().await?).await
    }
}

async fn jobs(only: Option<&String>, session: &mut Session) -> Result<Vec<String>> {
    sql("SELECT name FROM evenkeel_jobs WHERE TRUE")
        .and("name = ?", only)
        .push("ORDER BY name")
        .column(session)
        .await
}

/// A table's index `by_status`, which keeps each combination of its first columns, a shelf, in the order of ids.
struct Shelved {
    table: &'static str,
    columns: &'static [&'static str],
    before: Option<i64>,
    limit: usize,
}

impl Shelved {
    /// Takes the end of each shelf, so that a page costs the same however rare or common its rows are.
    async fn newest(
        &self,
        jobs: &[String],
        shelves: &[Vec<&'static str>],
        narrow: &(dyn Fn(Sql<'static>) -> Sql<'static> + Sync),
        session: &mut Session,
    ) -> Result<Vec<i64>> {
        let (Self { table, columns, limit, .. }, dialect, mut ids) =
            (self, session.dialect(), Vec::<i64>::new());
        let equal: Vec<_> =
            columns.iter().zip(2..).map(|(column, number)| format!("{column} = ${number}")).collect();
        let (last, number) = (columns[columns.len() - 1], columns.len() + 1);
        let (leading, equal) = (equal[..columns.len() - 1].join(" AND "), equal.join(" AND "));
        let (source, order) = match dialect {
            // It takes no hints, but with a range in place of `=`, only that index gives this order.
            Dialect::Postgres => (
                format!("WHERE {leading} AND {last} BETWEEN ${number} AND ${number} AND id < $1"),
                format!("{last} DESC, id"),
            ),
            Dialect::MySql => (format!("FORCE INDEX (by_status) WHERE {equal} AND id < $1"), "id".into()),
            Dialect::Sqlite => {
                (format!("INDEXED BY {table}_by_status WHERE {equal} AND id < $1"), "id".into())
            }
        };
        for job in jobs {
            for shelf in shelves {
                let select = sql(format!("SELECT id FROM {table} {source}"))
                    .bind(self.before.unwrap_or(i64::MAX))
                    .bind(job.clone());
                let select = narrow(shelf.iter().fold(select, |select, value| select.bind(*value)));
                ids.extend(
                    select
                        .push(&format!("ORDER BY {order} DESC LIMIT {limit}"))
                        .column::<i64>(session)
                        .await?,
                );
            }
        }
        ids.sort_unstable_by_key(|id| -id);
        ids.truncate(*limit);
        Ok(ids)
    }
}
