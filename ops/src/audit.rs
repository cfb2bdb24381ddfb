//! The append-only record of what people did.

use std::time::Duration;

use evenkeel_store::{Database, Error, Executor, Result, Value, sql};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::{Role, User, clipped};

const SHORTEST_TERM: Duration = Duration::from_secs(366 * 86_400);

/// Something that a person does, on its way into the log.
#[derive(Debug)]
#[must_use]
pub struct Act<'a> {
    by: &'a User,
    action: &'a str,
    subject: String,
    reason: Option<&'a str>,
    before: Option<Json>,
    after: Option<Json>,
}

impl<'a> Act<'a> {
    /// `action` is like `compensation.approve`, and `subject` like `compensation 12`.
    pub fn new(by: &'a User, action: &'a str, subject: impl ToString) -> Self {
        Self {
            by,
            action,
            subject: format!("{:.255}", clipped(subject)),
            reason: None,
            before: None,
            after: None,
        }
    }

    /// An act on the message with this id, or on all that match a filter.
    pub fn on_messages(by: &'a User, action: &'a str, id: Option<&str>, filter: &impl Serialize) -> Self {
        let subject = id.map_or_else(|| "messages".into(), |id| format!("message {id}"));
        Self::new(by, action, subject).before(json!({ "matching": filter }))
    }

    /// Why, if they said.
    pub fn reason(self, reason: Option<&'a str>) -> Self {
        Self { reason, ..self }
    }

    /// The subject as it was.
    pub fn before(self, state: Json) -> Self {
        Self { before: Some(state), ..self }
    }

    /// The subject as it is now.
    pub fn after(self, state: Json) -> Self {
        Self { after: Some(state), ..self }
    }

    /// Writes the entry. Do it in the transaction that makes the change.
    pub async fn record(self, on: &mut impl Executor) -> Result<()> {
        sql("INSERT INTO evenkeel_audit (at, actor, action, subject, reason, state_before, state_after)
             VALUES ({now}, $1, $2, $3, $4, $5, $6)")
        .bind(self.by.name())
        .bind(self.action)
        .bind(&self.subject)
        .bind(self.reason.map(clipped))
        .bind(self.before.as_ref().map(Json::to_string))
        .bind(self.after.as_ref().map(Json::to_string))
        .execute(on)
        .await
        .map(drop)
    }

    /// For an operator's change of many messages, which takes many transactions. The request is recorded before the
    /// first, so that no crash can hide it, and the count in a second entry after the last.
    pub async fn around(self, database: &Database, change: impl Future<Output = Result<u64>>) -> Result<u64> {
        self.by.require(Role::Operator)?;
        let (by, action, subject) = (self.by, format!("{}.done", self.action), self.subject.clone());
        self.record(&mut database.session().await?).await?;
        let count = change.await?;
        Act::new(by, &action, subject)
            .after(json!({ "count": count }))
            .record(&mut database.session().await?)
            .await?;
        Ok(count)
    }
}

/// An entry of the log.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AuditEntry {
    /// Its number, which is the cursor for [`AuditLog::list`].
    pub id: i64,
    /// When.
    pub at: Timestamp,
    /// Who: a user's name, or `shell:` and a login.
    pub actor: String,
    /// What.
    pub action: String,
    /// To what.
    pub subject: String,
    /// Why.
    pub reason: Option<String>,
    /// The subject as it was.
    pub before: Json,
    /// The subject as it became.
    pub after: Json,
}

/// Which entries. Every field that is set must match.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct AuditFilter {
    /// Who.
    pub actor: Option<String>,
    /// What.
    pub action: Option<String>,
    /// To what.
    pub subject: Option<String>,
    /// At this time or later.
    pub since: Option<Timestamp>,
    /// Before this time.
    pub until: Option<Timestamp>,
}

/// The audit log of a database.
#[derive(Clone, Debug)]
pub struct AuditLog(Database);

impl AuditLog {
    /// The one in this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self(database.into())
    }

    /// A page of entries, newest first. For the next, pass the last one's `id` as `before`.
    pub async fn list(
        &self,
        filter: &AuditFilter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<AuditEntry>> {
        let page = sql("SELECT id, at, actor, action, subject, reason, state_before, state_after FROM evenkeel_audit WHERE TRUE")
            .and("actor = ?", filter.actor.as_ref())
            .and("action = ?", filter.action.as_ref())
            .and("subject = ?", filter.subject.as_ref())
            .and("at >= ?", filter.since)
            .and("at < ?", filter.until)
            .and("id < ?", before)
            .push(&format!("ORDER BY id DESC LIMIT {limit}"));
        let entry = |row: &evenkeel_store::Row| {
            Ok(AuditEntry {
                id: row.get(0)?,
                at: row.get(1)?,
                actor: row.get(2)?,
                action: row.get(3)?,
                subject: row.get(4)?,
                reason: row.get(5)?,
                before: row.json(6)?,
                after: row.json(7)?,
            })
        };
        page.rows(&mut self.0.session().await?).await?.iter().map(entry).collect()
    }

    /// Removes the entries that are older than `term`, and counts them. Only the tables' owner has the right.
    pub async fn prune(&self, by: &User, term: Duration) -> Result<u64> {
        by.require(Role::Admin)?;
        if term < SHORTEST_TERM {
            return Err(Error::Invalid("the audit log keeps each entry for at least 366 days".into()));
        }
        let mut session = self.0.session().await?;
        let mut tx = session.begin().await?;
        let old = sql("DELETE FROM evenkeel_audit WHERE at < {now + $1}").bind(Value::ago(term)).patient();
        let removed = old.execute(&mut tx).await.map_err(|error| match error {
            Error::Setup(_) => {
                Error::Denied("only the tables' owner may prune the audit log: connect as that role".into())
            }
            other => other,
        })?;
        let outcome = json!({ "removed": removed, "older_than_days": term.as_secs() / 86_400 });
        Act::new(by, "audit.prune", "audit log").after(outcome).record(&mut tx).await?;
        tx.commit().await?;
        Ok(removed)
    }
}
