//! The messages that consumers gave up on, and those that wait with them.

use evenkeel_store::{
    Database, Result, Seen,
    held::{self, Attempt, Decision, Entry, Selection, Side, State},
};
use jiff::Timestamp;
use serde::Serialize;

use crate::Received;

/// A message that a consumer has set aside, without its payload.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The message's id.
    pub id: String,
    /// The consumer.
    pub consumer: String,
    /// Its topic.
    pub topic: String,
    /// Its key.
    pub key: Option<String>,
    /// `Parked` if the consumer gave up on it.
    pub status: State,
    /// Why it last failed.
    pub error: Option<String>,
    /// How often it has failed.
    pub attempts: i64,
    /// Its first failure and the latest ones.
    pub history: Vec<Attempt>,
    /// When it was enqueued.
    pub created_at: Timestamp,
    /// When it is tried again.
    pub due_at: Option<Timestamp>,
    /// The cursor for [`DeadLetters::list`].
    pub place: i64,
}

/// Which dead letters. Every field that is set must match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct DeadLetterFilter {
    /// Where they stand. With none, only those that are parked.
    pub states: Vec<State>,
    /// Their consumer.
    pub consumer: Option<String>,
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

impl DeadLetterFilter {
    /// The states of a message that is not settled.
    pub const WAITING: [State; 3] = [State::Parked, State::Retrying, State::Held];

    /// The message with this id, wherever it waits.
    pub fn id(id: &str) -> Self {
        Self { id: Some(id.into()), states: Self::WAITING.into(), ..Self::default() }
    }

    fn selection(&self) -> Selection<'_> {
        Selection {
            side: Side::Consumer,
            states: if self.states.is_empty() { &[State::Parked] } else { &self.states },
            owner: self.consumer.as_deref(),
            id: self.id.as_deref(),
            topic: self.topic.as_deref(),
            key: self.key.as_deref(),
            error: self.error.as_deref(),
            since: self.since,
            until: self.until,
        }
    }
}

/// The dead letters of the consumers of one database.
#[derive(Clone, Debug)]
pub struct DeadLetters {
    database: Database,
    seen: Option<Seen>,
}

impl DeadLetters {
    /// Those in this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into(), seen: None }
    }

    /// Refuses to retry or discard unless the messages are exactly those that were `seen`, in a group of
    /// [`failures`](Self::failures) or a [`preview`](Self::preview).
    #[must_use]
    pub fn expecting(self, seen: Option<Seen>) -> Self {
        Self { seen, ..self }
    }

    /// A page, newest first. For the next page, pass the last one's `place` as `before`.
    pub async fn list(
        &self,
        filter: &DeadLetterFilter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<DeadLetter>> {
        let entries = filter.selection().list(&mut self.database.session().await?, before, limit).await?;
        let letter = |entry| {
            let Entry {
                place,
                owner,
                id,
                topic,
                key,
                state,
                attempts,
                error,
                history,
                created_at,
                due_at,
                ..
            } = entry;
            DeadLetter {
                id,
                consumer: owner,
                topic,
                key,
                status: state,
                error,
                attempts,
                history,
                created_at,
                due_at,
                place,
            }
        };
        Ok(entries.into_iter().map(letter).collect())
    }

    /// The message itself.
    pub async fn message(&self, letter: &DeadLetter) -> Result<Received> {
        let records = held::read(&mut self.database.session().await?, &[letter.place]).await?;
        Ok(Received::from_held(&records.iter().next().unwrap_or_default()).0)
    }

    /// How many messages each consumer has in each state.
    pub async fn counts(&self) -> Result<Vec<(String, State, i64)>> {
        Selection::all(Side::Consumer).count(&mut self.database.session().await?).await
    }

    /// The most frequent errors among the messages that are parked or being retried.
    pub async fn failures(&self, limit: usize) -> Result<Vec<held::Group>> {
        let failed =
            Selection { states: &[State::Parked, State::Retrying], ..Selection::all(Side::Consumer) };
        failed.by_error(&mut self.database.session().await?, limit).await
    }

    /// The fingerprint of the messages that a retry or a discard would change.
    pub async fn preview(&self, filter: &DeadLetterFilter, decision: Decision) -> Result<Seen> {
        filter.selection().preview(&self.database, decision).await
    }

    /// Has the matching failed messages tried now, with all their attempts, and counts them.
    pub async fn retry(&self, filter: &DeadLetterFilter) -> Result<u64> {
        filter.selection().decide(&self.database, Decision::Retry, self.seen).await
    }

    /// Gives the matching messages up, and counts them. Those behind them go on.
    pub async fn discard(&self, filter: &DeadLetterFilter) -> Result<u64> {
        filter.selection().decide(&self.database, Decision::Discard, self.seen).await
    }
}
