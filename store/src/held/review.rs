//! What people see of held messages, and what they decide.

use std::{
    borrow::Cow,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Side;
use crate::{Cause, Database, Error, Executor, Result, Row, Seen, Sql, Tx, Value, named, sql};

const PAGE: usize = 1000;
/// A list first looks among this many times as many rows as it shows.
const LOOK_AHEAD: usize = 4;
/// A decision waits this long for a running attempt, which a handler's default time limit bounds.
const WAIT_FOR_ATTEMPT: Duration = Duration::from_secs(25);
/// The condition for a message that waits in doubt.
const IN_DOUBT: &str = "(side = 'consumer' AND state = 'held' AND due_at IS NOT NULL AND error IS NOT NULL)";

named! {
    /// Where a message that was set aside stands.
    pub enum State {
        /// It waits behind a failed message of its key.
        Held = "held",
        /// It failed, and will be tried again.
        Retrying = "retrying",
        /// It failed, or may have taken effect already, and waits for a person.
        Parked = "parked",
        /// It waits for its time.
        Scheduled = "scheduled",
        /// A person gave it up.
        Discarded = "discarded",
    }
}

/// A failure in a message's history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    /// When it failed.
    pub at: Timestamp,
    /// Why.
    pub error: String,
}

impl Attempt {
    pub(super) fn history(stored: Option<&str>) -> Vec<Self> {
        stored.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }
}

/// A message that was set aside, without its payload.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its row, for [`read`](super::read).
    pub place: i64,
    /// Its number in the outbox, on the relay's side.
    pub seq: Option<i64>,
    /// The subscription or the consumer.
    pub owner: String,
    /// The message's id.
    pub id: String,
    /// Its topic.
    pub topic: String,
    /// Its key, as text.
    pub key: Option<String>,
    /// Its event type.
    pub event_type: Option<String>,
    /// Where it stands.
    pub state: State,
    /// How often it has failed since it arrived or a person retried it.
    pub attempts: i64,
    /// The latest failure.
    pub error: Option<String>,
    /// The first failure and the latest ones.
    pub history: Vec<Attempt>,
    /// When it was enqueued.
    pub created_at: Timestamp,
    /// When it is next tried or falls due.
    pub due_at: Option<Timestamp>,
}

/// Messages that last failed with the same error.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Group {
    /// The subscription or the consumer.
    pub owner: String,
    /// The error.
    pub error: String,
    /// How many.
    pub count: i64,
    /// When the first was enqueued.
    pub oldest: Timestamp,
    /// The fingerprint of exactly these messages.
    pub seen: Seen,
}

impl Group {
    /// Takes in the messages of another group.
    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.oldest = self.oldest.min(other.oldest);
        self.seen += other.seen;
    }
}

/// What a person decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Try a failed message now, with all its attempts again.
    Retry,
    /// Give a message up. Those behind it go on.
    Discard,
}

impl Decision {
    fn applies_to(self, state: State) -> bool {
        match self {
            Self::Retry => matches!(state, State::Retrying | State::Parked),
            Self::Discard => state != State::Discarded,
        }
    }
}

/// Which messages. Every field that is set must match.
#[derive(Clone, Copy, Debug)]
pub struct Selection<'a> {
    /// The relay's, or the consumers'.
    pub side: Side,
    /// Any of these states.
    pub states: &'a [State],
    /// The subscription or the consumer.
    pub owner: Option<&'a str>,
    /// The message's id.
    pub id: Option<&'a str>,
    /// Its topic.
    pub topic: Option<&'a str>,
    /// Its key.
    pub key: Option<&'a str>,
    /// Its latest failure.
    pub error: Option<&'a str>,
    /// Enqueued at this time or later.
    pub since: Option<Timestamp>,
    /// Enqueued before this time.
    pub until: Option<Timestamp>,
}

impl<'a> Selection<'a> {
    /// Every message of one side.
    pub fn all(side: Side) -> Self {
        Self {
            side,
            states: State::ALL,
            owner: None,
            id: None,
            topic: None,
            key: None,
            error: None,
            since: None,
            until: None,
        }
    }

    fn select(&self, columns: &str) -> Sql<'a> {
        self.select_from(columns, "evenkeel_held")
    }

    fn select_from(&self, columns: &str, rows: &str) -> Sql<'a> {
        let states = match [State::Parked, State::Held].map(|state| self.states.contains(&state)) {
            [true, false] if self.side == Side::Consumer => format!("(state = ANY($2) OR {IN_DOUBT})"),
            [false, true] if self.side == Side::Consumer => format!("state = ANY($2) AND NOT {IN_DOUBT}"),
            _ => "state = ANY($2)".into(),
        };
        sql(format!("SELECT {columns} FROM {rows} WHERE side = $1 AND {states}"))
            .bind(self.side.name())
            .bind(Value::list(self.states.iter().map(|state| state.name())))
            .and("owner = ?", self.owner)
            .and("id = ?", self.id)
            .and("topic = ?", self.topic)
            .and("message_key = ?", self.key.map(str::as_bytes))
            .and("error = ?", self.error)
            .and("created_at >= ?", self.since)
            .and("created_at < ?", self.until)
    }

    /// A page, newest first. `before` is the last entry's `seq` on the relay's side, and else its `place`.
    pub async fn list(
        &self,
        on: &mut impl Executor,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<Entry>> {
        let order = if self.side == Side::Relay { "log_seq" } else { "place" };
        let columns =
            "place, log_seq, owner, id, topic, message_key, event_type, state, attempts, error, history,
                       created_at, due_at";
        let earlier = before.map_or("TRUE".into(), |before| format!("{order} < {before}"));
        let newest = |limit| format!("{earlier} ORDER BY {order} DESC LIMIT {limit}");
        // The index of states has them in another order. Where they are many, the newest rows fill a page at once.
        let recent = format!(
            "(SELECT {columns}, side FROM evenkeel_held WHERE {}) recent",
            newest(limit.min(1 << 20) * LOOK_AHEAD)
        );
        let columns = columns.replace("state", &shown_state());
        let mut page = Vec::new();
        for rows in self.id.is_none().then_some(&*recent).into_iter().chain(["evenkeel_held"]) {
            page = self.select_from(&columns, rows).push("AND").push(&newest(limit)).rows(on).await?;
            if page.len() == limit {
                break;
            }
        }
        page.iter().map(entry).collect()
    }

    /// How many there are, by owner and state.
    pub async fn count(&self, on: &mut impl Executor) -> Result<Vec<(String, State, i64)>> {
        let counts =
            self.select(&format!("owner, {}, count(*)", shown_state())).push("GROUP BY 1, 2 ORDER BY 1, 2");
        counts.rows(on).await?.iter().map(|row| Ok((row.get(0)?, state(row, 1)?, row.get(2)?))).collect()
    }

    /// The most frequent errors, by owner.
    pub async fn by_error(&self, on: &mut impl Executor, limit: usize) -> Result<Vec<Group>> {
        let groups = self.select("owner, error, min(created_at)").push(&format!(
            "AND error IS NOT NULL GROUP BY owner, error ORDER BY count(*) DESC, owner, error LIMIT {limit}"
        ));
        let group = |row: &Row| {
            Ok(Group {
                owner: row.get(0)?,
                error: row.get(1)?,
                count: 0,
                oldest: row.get(2)?,
                seen: Seen::default(),
            })
        };
        let mut groups: Vec<_> = groups.rows(on).await?.iter().map(group).collect::<Result<_>>()?;
        if groups.is_empty() {
            return Ok(groups);
        }
        // The count and the fingerprint come from one reading, so that both are of the same messages.
        let errors = Value::list(groups.iter().map(|group| group.error.clone()));
        let members = self.select("place, id, owner, error").and("error = ANY(?)", Some(errors));
        let add = |row: Row| {
            let owner: Cow<'_, str> = row.get(2)?;
            let error: Cow<'_, str> = row.get(3)?;
            if let Some(group) = groups.iter_mut().find(|group| group.owner == owner && group.error == error)
            {
                group.count += 1;
                group.seen += fingerprint(&row)?;
            }
            Ok(())
        };
        members.for_each(on, add).await?;
        groups.retain(|group| group.count > 0);
        Ok(groups)
    }

    /// The fingerprint of the messages that a decision would change.
    pub async fn preview(&self, database: &Database, decision: Decision) -> Result<Seen> {
        Ok(self.choose(&mut database.session().await?, decision).await?.1)
    }

    /// The place and the key of each message that a decision applies to, and the fingerprint of them all.
    async fn choose(
        &self,
        on: &mut impl Executor,
        decision: Decision,
    ) -> Result<(Vec<(i64, Option<i64>)>, Seen)> {
        let mut chosen = Vec::new();
        let mut seen = Seen::default();
        let add = |row: Row| {
            if decision.applies_to(state(&row, 3)?) {
                chosen.push((row.get(0)?, row.get(2)?));
                seen += fingerprint(&row)?;
            }
            Ok(())
        };
        // Newest first: a discard then never frees followers that it is about to discard,
        // and what fails anew because of this decision is not swept up by it.
        // In one reading, since no index has them in this order.
        self.select(&format!("place, id, key_hash, {}", shown_state()))
            .push("ORDER BY place DESC")
            .patient()
            .for_each(on, add)
            .await?;
        Ok((chosen, seen))
    }

    /// Applies a decision, and counts the messages that it changed. One that is running is waited for. With `seen`,
    /// it is refused unless that is the fingerprint of the messages that it would change.
    pub async fn decide(&self, database: &Database, decision: Decision, seen: Option<Seen>) -> Result<u64> {
        let mut session = database.session().await?;
        let (chosen, found) = self.choose(&mut session, decision).await?;
        found.check(seen, "the set of messages")?;
        let (mut pages, mut changed) = (chosen.chunks(PAGE).peekable(), 0);
        let mut waiting_since = Instant::now();
        while let Some(page) = pages.peek() {
            let mut tx = session.begin().await?;
            match self.decide_page(&mut tx, page, decision).await {
                Ok(Some(count)) => {
                    tx.commit().await?;
                    pages.next();
                    (changed, waiting_since) = (changed + count, Instant::now());
                    continue;
                }
                Err(error) if error.cause() != Cause::Contention => return Err(error),
                _ => tx.rollback().await?,
            }
            if waiting_since.elapsed() > WAIT_FOR_ATTEMPT {
                return Err(Error::Unavailable(format!(
                    "changed {changed} messages; another is in the middle of an attempt, whose outcome is not known \
                     yet: try again when its relay or consumer is running and healthy"
                )));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(changed)
    }

    /// `None` if one of the keys is claimed.
    async fn decide_page(
        &self,
        tx: &mut Tx<'_>,
        page: &[(i64, Option<i64>)],
        decision: Decision,
    ) -> Result<Option<u64>> {
        let keys = Value::list(page.iter().map(|(_, key)| *key));
        let claims = sql(
            "SELECT claimed FROM evenkeel_held_keys WHERE key_hash = ANY($1) ORDER BY key_hash {for update}",
        );
        if claims.bind(keys).column::<i64>(tx).await?.contains(&1) {
            return Ok(None);
        }
        // Under the locks the rows are settled, and some may no longer match. That is checked here, since a planner
        // that is told the states may read all rows in them.
        let rows = sql(format!(
            "SELECT place, key_hash, {}, side, error, state FROM evenkeel_held WHERE place = ANY($1) {{for update}}",
            shown_state()
        ));
        let (mut places, mut freed) = (Vec::new(), Vec::new());
        for row in rows.bind(Value::list(page.iter().map(|(place, _)| *place))).rows(tx).await? {
            let (state, side, error): (String, String, Option<String>) =
                (row.get(2)?, row.get(3)?, row.get(4)?);
            let matches =
                side == self.side.name() && (self.error.is_none() || self.error == error.as_deref());
            let Some(&state) = self.states.iter().find(|chosen| matches && chosen.name() == state) else {
                continue;
            };
            // One that waits in doubt is not what holds its key up.
            if matches!(self::state(&row, 5)?, State::Retrying | State::Parked) {
                freed.push(row.get::<i64>(1)?);
            }
            if decision.applies_to(state) {
                places.push(row.get::<i64>(0)?);
            }
        }
        if !freed.is_empty() {
            let wake = sql("UPDATE evenkeel_held_keys SET due_at = {now} WHERE key_hash = ANY($1)");
            wake.bind(Value::list(freed)).execute(tx).await?;
        }
        if places.is_empty() {
            return Ok(Some(0));
        }
        let change = match decision {
            Decision::Retry => {
                "error = CASE WHEN state <> 'held' THEN error END, attempts = 0,
                 state = CASE WHEN state = 'held' THEN state ELSE 'retrying' END"
            }
            Decision::Discard => "state = 'discarded'",
        };
        let update =
            sql(format!("UPDATE evenkeel_held SET {change}, due_at = {{now}} WHERE place = ANY($1)"));
        update.bind(Value::list(places)).execute(tx).await.map(Some)
    }
}

/// The expression for a message's state as people see it.
fn shown_state() -> String {
    format!("CASE WHEN {IN_DOUBT} THEN 'parked' ELSE state END")
}

/// From a row that starts with `place` and `id`. The place alone would not tell the shards' messages apart.
fn fingerprint(row: &Row) -> Result<Seen> {
    Ok(Seen::of(&format!("{} {}", row.get::<i64>(0)?, row.get::<Cow<'_, str>>(1)?)))
}

fn state(row: &Row, index: usize) -> Result<State> {
    let name: String = row.get(index)?;
    name.parse()
        .map_err(|_| Error::Setup(format!("a held message has the unknown state {name:?}: upgrade evenkeel")))
}

fn entry(row: &Row) -> Result<Entry> {
    let state = state(row, 7)?;
    Ok(Entry {
        place: row.get(0)?,
        seq: row.get(1)?,
        owner: row.get(2)?,
        id: row.get(3)?,
        topic: row.get(4)?,
        key: row.get(5)?,
        event_type: row.get(6)?,
        state,
        attempts: row.get(8)?,
        error: row.get(9)?,
        history: Attempt::history(row.get::<Option<String>>(10)?.as_deref()),
        created_at: row.get(11)?,
        due_at: row
            .get::<Option<Timestamp>>(12)?
            .filter(|_| !matches!(state, State::Discarded | State::Parked)),
    })
}

/// Removes the messages that were discarded, or appended to the outbox, longer ago than `retention`.
/// While the outbox still has the message, this row is its status, and stays.
pub async fn sweep(database: &Database, side: Side, owner: &str, retention: Duration) -> Result<()> {
    let find = sql(format!(
        "SELECT place FROM evenkeel_held h
         WHERE state IN ('discarded', 'appended') AND due_at < {{now + $1}} AND side = $2 AND owner = $3
           AND (SELECT 1 FROM evenkeel_outbox o WHERE o.seq = h.log_seq) IS NULL
         LIMIT {PAGE}"
    ));
    let find = find.bind(Value::ago(retention)).bind(side.name()).bind(owner).patient();
    database.sweep::<i64>(find, sql("DELETE FROM evenkeel_held WHERE place = ANY($1)")).await
}
