//! Choosing messages, in the log and among those that were set aside.

use evenkeel_store::{
    Dialect, Result, Session, Sql,
    held::{Selection, Side, State},
    sql,
};
use jiff::Timestamp;

use crate::{Status, log};

/// Which messages. Every field that is set must match.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Filter {
    /// Where they stand.
    pub status: Option<Status>,
    /// Their id.
    pub id: Option<String>,
    /// Their topic.
    pub topic: Option<String>,
    /// Their key.
    pub key: Option<String>,
    /// Their latest failure, word for word.
    pub error: Option<String>,
    /// Enqueued at this time or later.
    pub since: Option<Timestamp>,
    /// Enqueued before this time.
    pub until: Option<Timestamp>,
}

impl Filter {
    /// The message with this id.
    pub fn id(id: &str) -> Self {
        Self { id: Some(id.into()), ..Self::default() }
    }

    /// The messages of this topic and key.
    pub fn key(topic: &str, key: impl ToString) -> Self {
        Self { topic: Some(topic.into()), key: Some(key.to_string()), ..Self::default() }
    }

    /// Narrows it to failed messages, unless it names an id or a status. Those that wait behind a failure are sound,
    /// and a person who discards does not mean to lose them.
    #[must_use]
    pub fn failed_by_default(self) -> Self {
        Self { status: self.status.or(self.id.is_none().then_some(Status::Failed)), ..self }
    }

    /// The messages with this status.
    pub fn status(status: Status) -> Self {
        Self { status: Some(status), ..Self::default() }
    }

    /// The matching messages that were set aside, if that status can be among them.
    pub(crate) fn set_aside(&self) -> Option<Selection<'_>> {
        let states = self.status.map_or(State::ALL, Status::states);
        (!states.is_empty()).then_some(Selection {
            side: Side::Relay,
            states,
            owner: None,
            id: self.id.as_deref(),
            topic: self.topic.as_deref(),
            key: self.key.as_deref(),
            error: self.error.as_deref(),
            since: self.since,
            until: self.until,
        })
    }

    /// Selects from the matching messages that are only in the log, if that status can be among them.
    pub(crate) fn in_log(&self, columns: &str, dialect: Dialect) -> Option<Sql<'_>> {
        let status = self
            .status
            .map_or(Some("TRUE"), |status| status.in_log(dialect))
            .filter(|_| self.error.is_none())?;
        // A scalar subquery, so that no planner turns it into a join over all held messages.
        let select = sql(format!(
            "SELECT {columns} FROM evenkeel_logged l
             WHERE {status} AND replay_of IS NULL
               AND (SELECT 1 FROM evenkeel_held h WHERE h.log_seq = l.seq LIMIT 1) IS NULL"
        ));
        Some(
            select
                .and("id = ?", self.id.as_ref())
                .and("topic = ?", self.topic.as_ref())
                .and("message_key = ?", self.key.as_ref())
                .and("created_at >= ?", self.since)
                .and("created_at < ?", self.until)
                .patient(),
        )
    }

    /// A `seq` below which nothing matches, where that saves reading the whole log. Ask once for all pages.
    pub(crate) async fn lowest_seq(&self, session: &mut Session) -> Result<i64> {
        if self.id.is_some() || !matches!(self.status, Some(Status::Pending | Status::Scheduled)) {
            return Ok(0);
        }
        let mut tx = session.snapshot().await?;
        let first = log::first_unpassed(&mut tx, i64::MAX).await?;
        tx.rollback().await.map(|()| first)
    }
}
