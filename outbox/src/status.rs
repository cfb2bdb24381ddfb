//! Where a message stands.

use evenkeel_store::{
    Dialect, Result, Row,
    held::{Attempt, Entry, State},
    named,
};
use jiff::Timestamp;
use serde::Serialize;

use crate::MessageId;

pub(crate) const LOGGED_COLUMNS: &str =
    "id, topic, message_key, event_type, created_at, deliver_at, passed, seq";

named! {
    /// Where a message stands.
    pub enum Status {
        /// It waits for its time.
        Scheduled = "scheduled",
        /// It is committed, and a relay has yet to send it.
        Pending = "pending",
        /// The broker, or every local consumer, has it.
        Published = "published",
        /// It waits behind a failed message of its key, or for a slow local handler.
        Held = "held",
        /// It could not be published. It is tried again at `due_at`, or else waits for a person.
        Failed = "failed",
        /// A person gave it up or cancelled it.
        Discarded = "discarded",
    }
}

impl Status {
    pub(crate) fn states(self) -> &'static [State] {
        match self {
            Self::Scheduled => &[State::Scheduled],
            Self::Pending | Self::Published => &[],
            Self::Held => &[State::Held],
            Self::Failed => &[State::Retrying, State::Parked],
            Self::Discarded => &[State::Discarded],
        }
    }

    pub(crate) fn of(state: State) -> Self {
        match state {
            State::Scheduled => Self::Scheduled,
            State::Held => Self::Held,
            State::Retrying | State::Parked => Self::Failed,
            State::Discarded => Self::Discarded,
        }
    }

    /// The condition for a row of `evenkeel_logged` that was not set aside.
    /// PostgreSQL takes `passed = 1` to be rare, and would sort the whole log for it.
    pub(crate) fn in_log(self, dialect: Dialect) -> Option<&'static str> {
        match self {
            // MySQL and SQLite must be led to the index.
            Self::Scheduled => Some(dialect.pick(
                "passed <> 1 AND deliver_at > created_at",
                "passed <> 1 AND deliver_at > created_at AND deliver_at IS NOT NULL",
                "passed <> 1 AND deliver_at > created_at
                 AND seq IN (SELECT seq FROM evenkeel_outbox WHERE deliver_at IS NOT NULL)",
            )),
            Self::Pending => Some("passed <> 1 AND (deliver_at IS NULL OR deliver_at <= created_at)"),
            Self::Published => Some("passed <> 0"),
            Self::Held | Self::Failed | Self::Discarded => None,
        }
    }
}

/// A message in the outbox, without its payload.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MessageStatus {
    /// Its id.
    pub id: MessageId,
    /// Its topic.
    pub topic: String,
    /// Its key.
    pub key: Option<String>,
    /// Where it stands.
    pub status: Status,
    /// Why it last failed.
    pub error: Option<String>,
    /// Its event type.
    pub event_type: Option<String>,
    /// When it was enqueued.
    pub created_at: Timestamp,
    /// When it falls due, or is tried again.
    pub due_at: Option<Timestamp>,
    /// How often it has failed.
    pub attempts: i64,
    /// Its first failure and the latest ones.
    pub history: Vec<Attempt>,
    /// Its number in the outbox, which is the cursor for [`Messages::list`](crate::Messages::list).
    pub seq: i64,
    #[serde(skip)]
    pub(crate) place: Option<i64>,
}

/// From a row of [`LOGGED_COLUMNS`].
pub(crate) fn logged(row: &Row) -> Result<MessageStatus> {
    let created_at = row.get(4)?;
    let due_at = row.get::<Option<Timestamp>>(5)?.filter(|due| *due > created_at);
    let unpassed = if due_at.is_some() { Status::Scheduled } else { Status::Pending };
    Ok(MessageStatus {
        id: MessageId(row.get(0)?),
        topic: row.get(1)?,
        key: row.get(2)?,
        status: if row.get::<i64>(6)? == 1 { Status::Published } else { unpassed },
        error: None,
        event_type: row.get(3)?,
        created_at,
        due_at,
        attempts: 0,
        history: Vec::new(),
        seq: row.get(7)?,
        place: None,
    })
}

pub(crate) fn set_aside(entry: Entry) -> MessageStatus {
    let Entry {
        place,
        seq,
        id,
        topic,
        key,
        event_type,
        state,
        attempts,
        error,
        history,
        created_at,
        due_at,
        ..
    } = entry;
    let (id, status, seq, place) = (MessageId(id), Status::of(state), seq.unwrap_or_default(), Some(place));
    MessageStatus {
        id,
        topic,
        key,
        status,
        error,
        event_type,
        created_at,
        due_at,
        attempts,
        history,
        seq,
        place,
    }
}
