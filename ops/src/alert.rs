//! Alerts: stored with the change that causes them, and sent afterwards.

use std::time::Duration;

use evenkeel_store::{Database, Insert, Queue, Result, Row, Tx, Value, named, now, sql};
use jiff::Timestamp;
use serde::Serialize;

use crate::clipped;

const RETENTION: Duration = Duration::from_secs(30 * 86_400);
pub(crate) const COLUMNS: &str = "subject, kind, job, message, raised_at, sent_at";

named! {
    /// What an alert is about.
    pub enum AlertKind {
        /// A run failed.
        RunFailed = "run_failed",
        /// A run was missed, or its bill is overdue.
        RunLate = "run_late",
        /// A run found an implausible amount of drift.
        Breaker = "breaker",
        /// Discrepancies have opened.
        Discrepancies = "discrepancies",
        /// Compensations wait for people.
        Approvals = "approvals",
        /// A compensation has run, and the books do not bear it out.
        Unconfirmed = "unconfirmed",
        /// Work has failed for good, and waits for a person.
        Parked = "parked",
        /// A replica is too far behind, or its replication is broken.
        Replica = "replica",
        /// A bucket's move was cut short, and cannot be finished.
        Move = "move",
    }
}

/// Something that people should hear of.
#[derive(Clone, Debug)]
pub struct Alert<'a> {
    /// What it is about.
    pub kind: AlertKind,
    /// The job or service that it concerns.
    pub job: &'a str,
    /// What tells it apart from others of that kind and job, such as a date. A later alert with the same occasion
    /// replaces it, and is not sent until some time has passed.
    pub occasion: &'a str,
    /// What people read.
    pub message: String,
}

/// A stored alert.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RaisedAlert {
    #[serde(skip)]
    pub(crate) subject: String,
    /// What it is about.
    pub kind: AlertKind,
    /// The job or service that it concerns.
    pub job: String,
    /// What people read.
    pub message: String,
    /// When it was last raised.
    pub raised_at: Timestamp,
    /// When the webhook last took it.
    pub sent_at: Option<Timestamp>,
}

impl Alert<'_> {
    /// The due work of sending them.
    pub fn queue() -> Queue {
        Queue::named("alerts")
    }

    /// Stores it. It is sent if and only if the transaction commits.
    pub async fn raise(self, tx: &mut Tx<'_>) -> Result<()> {
        let subject = format!("{} {:.150} {:.60}", self.kind, self.job, self.occasion);
        Insert::into("evenkeel_alerts")
            .column("subject", [&subject])
            .column("kind", [self.kind])
            .column("job", [self.job])
            .column("message", [clipped(&self.message)])
            .column("raised_at", [now(tx).await?])
            .or_replace("subject")
            .execute(tx)
            .await?;
        Self::queue().add(tx, &[subject], Duration::ZERO).await
    }
}

impl RaisedAlert {
    /// The latest ones, newest first.
    pub async fn recent(database: &Database, limit: usize) -> Result<Vec<Self>> {
        let latest =
            sql(format!("SELECT {COLUMNS} FROM evenkeel_alerts ORDER BY raised_at DESC LIMIT {limit}"));
        latest.rows(&mut database.session().await?).await?.iter().map(Self::read).collect()
    }

    /// Removes those that are older than 30 days, sent or not.
    pub async fn prune(database: &Database) -> Result<()> {
        let mut session = database.session().await?;
        let old = sql("DELETE FROM evenkeel_alerts WHERE raised_at < {now + $1}").bind(Value::ago(RETENTION));
        if old.execute(&mut session).await? > 0 {
            let orphans = sql(
                "DELETE FROM evenkeel_due WHERE queue = $1 AND subject NOT IN (SELECT subject FROM evenkeel_alerts)",
            );
            orphans.bind(Alert::queue().name()).execute(&mut session).await?;
        }
        Ok(())
    }

    pub(crate) fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            subject: row.get(0)?,
            kind: row.get(1)?,
            job: row.get(2)?,
            message: row.get(3)?,
            raised_at: row.get(4)?,
            sent_at: row.get(5)?,
        })
    }
}
