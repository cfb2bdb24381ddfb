//! What is kept of a run.

use std::ops::AddAssign;

use evenkeel_compare::{Counts, Hand, Kind, Layout, Total};
use evenkeel_store::{Error, Executor, Result, Row, Sql, named, sql};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Action, Compensation, CompensationStatus as C, Discrepancy, DiscrepancyStatus as D, Json, Key, Period,
    Stake,
};

named! {
    /// How a run ended.
    pub enum RunStatus {
        /// It has not.
        Running = "running",
        /// Both sides were read whole, and what differs is stored.
        Succeeded = "succeeded",
        /// A file is not there, and not due yet.
        Waiting = "waiting",
        /// It changed nothing.
        Failed = "failed",
    }
}

/// One comparison of a job's sides.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Run {
    /// Its number, or 0 for a dry run.
    pub id: i64,
    /// Its job.
    pub job: String,
    /// Its period, if the job has them.
    pub period: Option<String>,
    /// The one key that it checked, if that is all it did.
    pub key: Option<String>,
    /// How it ended.
    pub status: RunStatus,
    /// When it began.
    pub started_at: Timestamp,
    /// How long it took.
    pub duration_ms: Option<i64>,
    /// Why it did not succeed.
    pub error: Option<String>,
    /// What it found.
    #[serde(flatten)]
    pub report: Report,
}

/// What a run found and did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// The rows on the left.
    pub left_rows: u64,
    /// The rows on the right.
    pub right_rows: u64,
    /// What became of the keys, within the period alone.
    pub counts: Counts,
    /// Both sides' sums, by currency.
    pub totals: Vec<Total>,
    /// What it changed.
    pub changes: Changes,
    /// Why the breaker tripped, if it did.
    pub breaker: Option<String>,
    /// Why its input may not be whole, so that nothing is repaired from it without approval.
    pub doubt: Option<String>,
    /// The files that it read.
    pub files: Vec<Stamp>,
    /// What it passed over.
    pub notes: Vec<String>,
    /// For a dry run, the first thousand discrepancies that it would change.
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub preview: Vec<Change>,
}

/// A file as a run saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stamp {
    /// Its side.
    pub side: Hand,
    /// Its path.
    pub path: String,
    /// Its size in bytes.
    pub size: u64,
    /// When it was last written.
    pub modified: Option<Timestamp>,
    /// Its hash.
    pub sha256: String,
}

/// What a dry run would make of a discrepancy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// Its key.
    pub key: Key,
    /// How the sides disagree.
    pub kind: Kind,
    /// Its new status.
    pub status: D,
    /// The money in doubt.
    #[serde(flatten)]
    pub stake: Stake,
    /// The rule that would apply, to a waiting one once it opens.
    pub rule: Option<String>,
    /// What that would do.
    pub action: Option<Json<Action>>,
    /// The approvals that it would need.
    pub needed: Option<i64>,
    /// What tells a mask the values in the action.
    #[serde(skip)]
    pub(crate) evidence: Json<crate::Evidence>,
}

/// Counts of what happened to discrepancies and compensations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Changes {
    /// Discrepancies that were found, or came back.
    pub found: u64,
    /// Discrepancies that opened.
    pub opened: u64,
    /// Unsettled discrepancies whose evidence changed.
    pub changed: u64,
    /// Discrepancies that closed.
    pub resolved: u64,
    /// Compensations that wait for people.
    pub proposed: u64,
    /// Compensations that need no approval.
    pub automatic: u64,
    /// Compensations that took effect.
    pub done: u64,
    /// Compensations that became obsolete.
    pub obsolete: u64,
    /// Attempts that failed and will be repeated.
    pub retrying: u64,
    /// Compensations that failed for good.
    pub parked: u64,
}

impl Changes {
    pub(crate) fn discrepancy(&mut self, before: Option<&Discrepancy>, after: &Discrepancy) {
        let became = |status| after.status == status && before.is_none_or(|before| before.status != status);
        let unsettled = |it: &Discrepancy| matches!(it.status, D::Waiting | D::Open);
        let was_unsettled = before.is_some_and(unsettled);
        self.found += u64::from(unsettled(after) && !was_unsettled);
        self.opened += u64::from(became(D::Open));
        self.changed +=
            u64::from(was_unsettled && before.is_some_and(|before| before.version != after.version));
        self.resolved += u64::from(became(D::Resolved));
    }

    pub(crate) fn compensation(&mut self, before: Option<&Compensation>, after: &Compensation) {
        match (before.map(|it| it.status), after.status) {
            (Some(C::Approved), C::Proposed) => {
                (self.automatic, self.proposed) = (self.automatic.saturating_sub(1), self.proposed + 1);
            }
            (Some(C::Manual), C::Proposed) => {}
            (_, C::Proposed | C::Manual) => self.proposed += 1,
            (None, C::Approved) => self.automatic += 1,
            (_, C::Done) => self.done += 1,
            (_, C::Obsolete) => self.obsolete += 1,
            (_, C::Failed) => self.parked += 1,
            _ => {}
        }
    }
}

impl AddAssign for Changes {
    fn add_assign(&mut self, more: Self) {
        self.found += more.found;
        self.opened += more.opened;
        self.changed += more.changed;
        self.resolved += more.resolved;
        self.proposed += more.proposed;
        self.automatic += more.automatic;
        self.done += more.done;
        self.obsolete += more.obsolete;
        self.retrying += more.retrying;
        self.parked += more.parked;
    }
}

impl Run {
    /// Whether it compared the whole of this period, after its end and on input that looked right.
    pub(crate) fn has_settled(&self, period: &Period) -> bool {
        self.started_at >= period.end.timestamp()
            && self.report.breaker.is_none()
            && self.report.doubt.is_none()
    }

    pub(crate) fn select<'a>() -> Sql<'a> {
        sql(
            "SELECT id, job, period, record_key, status, started_at, finished_at, error, report FROM evenkeel_runs WHERE TRUE",
        )
    }

    pub(crate) async fn read(select: Sql<'_>, on: &mut impl Executor) -> Result<Vec<Self>> {
        let read = |row: &Row| {
            let (started_at, finished_at) = (row.get(5)?, row.get::<Option<Timestamp>>(6)?);
            Ok(Self {
                id: row.get(0)?,
                job: row.get(1)?,
                period: Some(row.get::<String>(2)?).filter(|period| !period.is_empty()),
                key: row.get(3)?,
                status: row.get(4)?,
                started_at,
                duration_ms: finished_at.map(|end| end.duration_since(started_at).as_millis() as i64),
                error: row.get(7)?,
                report: row.json::<Option<_>>(8)?.unwrap_or_default(),
            })
        };
        select.rows(on).await?.iter().map(read).collect()
    }

    pub(crate) async fn start(&mut self, on: &mut impl Executor) -> Result<()> {
        let insert = sql("INSERT INTO evenkeel_runs (job, period, record_key, status, started_at) VALUES ($1, $2, $3, $4, $5)")
            .bind(&self.job)
            .bind(self.period.as_deref().unwrap_or_default())
            .bind(self.key.as_ref())
            .bind(self.status)
            .bind(self.started_at);
        self.id = insert.new_id(on).await?;
        Ok(())
    }

    /// Does nothing to a run that has succeeded, as one may have whose commit got no answer.
    pub(crate) async fn finish(&mut self, layout: Option<&Layout>, on: &mut impl Executor) -> Result<()> {
        let now = evenkeel_store::now(on).await?;
        self.duration_ms = Some(now.duration_since(self.started_at).as_millis() as i64);
        sql("UPDATE evenkeel_runs SET status = $2, finished_at = $3, error = $4, report = $5, layout = $6
             WHERE id = $1 AND status <> 'succeeded'")
        .bind(self.id)
        .bind(self.status)
        .bind(now)
        .bind(self.error.as_ref())
        .bind(serde_json::to_string(&self.report)?)
        .bind(layout.map(serde_json::to_string).transpose()?)
        .execute(on)
        .await
        .map(drop)
    }
}

/// The latest run that compared the whole of a period. A job with no periods has only the empty one.
pub(crate) async fn latest(job: &str, period: &str, on: &mut impl Executor) -> Result<Option<Run>> {
    let select = Run::select().and("job = ?", Some(job)).and("period = ?", Some(period));
    let select = select.push("AND status = 'succeeded' AND record_key IS NULL ORDER BY id DESC LIMIT 1");
    Ok(Run::read(select, on).await?.pop())
}

/// Whether a period has been compared whole, after its end and on input that looked right.
pub(crate) async fn is_settled(job: &str, period: &Period, on: &mut impl Executor) -> Result<bool> {
    let latest = latest(job, &period.name, on).await?;
    Ok(latest.is_some_and(|run| run.has_settled(period)))
}

/// What it takes to understand the evidence that a run gave.
pub(crate) struct Basis {
    pub layout: Layout,
    pub report: Report,
}

impl Basis {
    /// Why nothing that the run found is repaired without people.
    pub(crate) fn doubt(&self) -> Option<&str> {
        self.report.breaker.as_deref().or(self.report.doubt.as_deref())
    }

    pub(crate) async fn of(run: i64, on: &mut impl Executor) -> Result<Self> {
        let row =
            sql("SELECT layout, report FROM evenkeel_runs WHERE id = $1").bind(run).optional(on).await?;
        let row = row.ok_or_else(|| {
            Error::Setup(format!("run {run} has been deleted, though a discrepancy needs it"))
        })?;
        Ok(Self { layout: row.json(0)?, report: row.json(1)? })
    }
}
