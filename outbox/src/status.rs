//! Looking messages up, and deciding about those that wait.

use std::{cmp::Reverse, fmt, str::FromStr};

use evenkeel_store::{
    Database, Error, Executor, Records, Result, Row, Sql,
    held::{self, Attempt, Decision, Entry, Selection, Side, State},
    sql,
};
use jiff::Timestamp;
use serde::Serialize;

use crate::{MessageId, log};

/// Pending messages are counted one by one up to here, and estimated beyond.
const EXACT_COUNT: i64 = 100_000;

/// Where a message stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It waits for its time.
    Scheduled,
    /// It is committed, and a relay has yet to send it.
    Pending,
    /// The broker, or every local consumer, has it.
    Published,
    /// It waits behind a failed message of its key.
    Held,
    /// It could not be published. It is tried again at `due_at`, or else waits for a person.
    Failed,
    /// A person gave it up or cancelled it.
    Discarded,
}

impl Status {
    const ALL: [Self; 6] =
        [Self::Scheduled, Self::Pending, Self::Published, Self::Held, Self::Failed, Self::Discarded];

    fn states(self) -> &'static [State] {
        match self {
            Self::Scheduled => &[State::Scheduled],
            Self::Pending | Self::Published => &[],
            Self::Held => &[State::Held],
            Self::Failed => &[State::Retrying, State::Parked],
            Self::Discarded => &[State::Discarded],
        }
    }

    fn of(state: State) -> Self {
        match state {
            State::Scheduled => Self::Scheduled,
            State::Held => Self::Held,
            State::Retrying | State::Parked => Self::Failed,
            State::Discarded => Self::Discarded,
        }
    }

    /// The condition for a row of `evenkeel_logged` that was not set aside.
    fn in_log(self) -> Option<&'static str> {
        match self {
            Self::Scheduled => Some("passed = 0 AND deliver_at > created_at"),
            Self::Pending => Some("passed = 0 AND (deliver_at IS NULL OR deliver_at <= created_at)"),
            Self::Published => Some("passed = 1"),
            Self::Held | Self::Failed | Self::Discarded => None,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Status {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|status| status.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Error::Invalid(format!(
                "a status is one of {}",
                Self::ALL.map(|status| status.to_string()).join(", ")
            ))
        })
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
    /// Its number in the outbox, which is the cursor for [`Messages::list`].
    pub seq: i64,
    #[serde(skip)]
    place: Option<i64>,
}

/// Which messages. Every field that is set must match.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// Where they stand.
    pub status: Option<Status>,
    /// Their id.
    pub id: Option<String>,
    /// Their topic.
    pub topic: Option<String>,
    /// Their key.
    pub key: Option<String>,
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

    /// The messages with this status.
    pub fn status(status: Status) -> Self {
        Self { status: Some(status), ..Self::default() }
    }

    /// The matching messages that were set aside, if that status can be among them.
    fn set_aside(&self) -> Option<Selection<'_>> {
        let states = self.status.map_or(&State::ALL[..], Status::states);
        (!states.is_empty()).then_some(Selection {
            side: Side::Relay,
            states,
            owner: None,
            id: self.id.as_deref(),
            topic: self.topic.as_deref(),
            key: self.key.as_deref(),
            since: self.since,
            until: self.until,
        })
    }

    /// Selects from the matching messages that are only in the log, if that status can be among them.
    pub(crate) fn in_log(&self, columns: &str) -> Option<Sql<'_>> {
        let status = self.status.map_or(Some("TRUE"), Status::in_log)?;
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
    pub(crate) async fn lowest_seq(&self, on: &mut impl Executor) -> Result<i64> {
        let unpassed = matches!(self.status, Some(Status::Pending | Status::Scheduled));
        if unpassed && self.id.is_none() { log::first_unpassed(on, i64::MAX).await } else { Ok(0) }
    }
}

/// What an outbox has not delivered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Backlog {
    /// Messages that a relay has yet to read. Above 100,000 it is an estimate.
    pub pending: i64,
    /// When the first of them was enqueued.
    pub oldest_pending: Option<Timestamp>,
    /// Messages that wait for their time.
    pub scheduled: i64,
    /// Messages that wait behind a failed one.
    pub held: i64,
    /// Messages that could not be published.
    pub failed: i64,
}

/// The messages of an outbox.
#[derive(Clone, Debug)]
pub struct Messages {
    pub(crate) database: Database,
}

impl Messages {
    /// Those in this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into() }
    }

    /// The message with this id, until retention removes it.
    pub async fn get(&self, id: &str) -> Result<Option<MessageStatus>> {
        Ok(self.list(&Filter::id(id), None, 1).await?.pop())
    }

    /// A page of messages, newest first. For the next page, pass the last one's `seq` as `before`.
    pub async fn list(
        &self,
        filter: &Filter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<MessageStatus>> {
        let limit = limit.min(i32::MAX as usize);
        let mut session = self.database.session().await?;
        let mut found = Vec::new();
        // The log comes first: a message that is set aside between the two reads is then found twice, not missed.
        let columns = "id, topic, message_key, event_type, created_at, deliver_at, passed, seq";
        if let Some(select) = filter.in_log(columns) {
            let lowest = if before.is_none() { filter.lowest_seq(&mut session).await? } else { 0 };
            let page = select
                .and("seq >= ?", Some(lowest).filter(|seq| *seq > 0))
                .and("seq < ?", before)
                .push(&format!("ORDER BY seq DESC LIMIT {limit}"));
            found = page.rows(&mut session).await?.iter().map(logged).collect::<Result<_>>()?;
        }
        if let Some(selection) = filter.set_aside() {
            found.extend(selection.list(&mut session, before, limit).await?.into_iter().map(set_aside));
        }
        found.sort_by_key(|message| (Reverse(message.seq), message.place.is_none()));
        found.dedup_by_key(|message| message.seq);
        found.truncate(limit);
        Ok(found)
    }

    /// The message's payload and headers, as a page of one record, or of none if it has been removed since.
    pub async fn contents(&self, message: &MessageStatus) -> Result<Records> {
        let mut session = self.database.session().await?;
        if let Some(place) = message.place {
            return held::read(&mut session, &[place]).await;
        }
        let mut pages = log::Pages::new(log::source(&mut session).await?);
        let mut page = pages.start();
        let row = sql(format!(
            "SELECT {} FROM evenkeel_outbox WHERE seq = $1",
            log::columns(self.database.dialect())
        ));
        page.fill(row.bind(message.seq), &mut session).await?;
        Ok(page.finish())
    }

    /// Has the relay try the matching failed messages now, and counts them.
    pub async fn retry(&self, filter: &Filter) -> Result<u64> {
        self.decide(filter, Decision::Retry).await
    }

    /// Gives up the matching failed, held and scheduled messages, and counts them. Those behind them go on.
    pub async fn discard(&self, filter: &Filter) -> Result<u64> {
        if filter.status.is_none_or(|status| status == Status::Scheduled) {
            self.set_scheduled_aside(filter).await?;
        }
        self.decide(filter, Decision::Discard).await
    }

    /// Cancels a scheduled message. If this returns true, it will never be published.
    pub async fn cancel(&self, id: &str) -> Result<bool> {
        Ok(self.discard(&Filter { status: Some(Status::Scheduled), ..Filter::id(id) }).await? > 0)
    }

    async fn decide(&self, filter: &Filter, decision: Decision) -> Result<u64> {
        let Some(selection) = filter.set_aside() else { return Ok(0) };
        selection.decide(&self.database, decision).await
    }

    /// Counts what is not delivered.
    pub async fn backlog(&self) -> Result<Backlog> {
        let mut session = self.database.session().await?;
        let first = log::first_unpassed(&mut session, EXACT_COUNT).await?;
        let counted = sql(format!(
            "SELECT count(*), min(created_at), max(seq), (SELECT max(seq) FROM evenkeel_outbox)
             FROM (SELECT seq, created_at FROM evenkeel_logged WHERE seq >= $1 AND passed = 0
                   ORDER BY seq LIMIT {EXACT_COUNT}) pending"
        ));
        let row = counted.bind(first).row(&mut session).await?;
        let mut backlog = Backlog { pending: row.get(0)?, oldest_pending: row.get(1)?, ..Backlog::default() };
        if backlog.pending == EXACT_COUNT {
            backlog.pending += row.get::<i64>(3)? - row.get::<i64>(2)?;
        }
        for (_, state, count) in Selection::all(Side::Relay).count(&mut session).await? {
            match Status::of(state) {
                Status::Scheduled => backlog.scheduled += count,
                Status::Held => backlog.held += count,
                Status::Failed => backlog.failed += count,
                _ => {}
            }
        }
        Ok(backlog)
    }
}

fn logged(row: &Row) -> Result<MessageStatus> {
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

fn set_aside(entry: Entry) -> MessageStatus {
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
