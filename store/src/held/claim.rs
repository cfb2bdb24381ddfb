//! Trying held messages again: claiming the keys that are due, and recording what came of it.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
};

use jiff::Timestamp;

use super::{Fault, HeldKeys, KeyHash, Next, State, by_key, large};
use crate::{Error, Executor, Records, Result, Row, Session, Sql, Tx, Value, sql};

const MAX_KEYS: usize = 500;
const MAX_MESSAGES: usize = 2000;
const MAX_BYTES: i64 = 4 << 20;

/// Held messages that are to run now: per key, either its failed message or the next of those that waited.
#[derive(Debug, Default)]
pub struct Claim {
    /// In order within each key.
    pub messages: Vec<Claimed>,
    /// Their contents, in the same order.
    pub records: Records,
}

/// One message of a [`Claim`].
#[derive(Clone, Debug)]
pub struct Claimed {
    /// Its row.
    pub place: i64,
    /// Its key.
    pub key: KeyHash,
    /// The partition that it came from.
    pub part: String,
    /// Whether it has failed before.
    pub failed_before: bool,
    /// Whether a person has retried it while it waited in doubt.
    pub cleared: bool,
    /// Whether its key was claimed when a process died. See [`HeldKeys::start`].
    pub suspect: bool,
    /// Whether it is the last of its key in the claim, whose success ends the claim on the key.
    pub last: bool,
}

impl HeldKeys {
    fn our_keys(&self, select: &str) -> Sql<'_> {
        sql(format!("{select} WHERE side = $1 AND owner = $2 AND part = ANY($3)"))
            .bind(self.side.name())
            .bind(&self.owner)
            .bind(Value::list(&self.parts))
    }

    /// Becomes the owner, in the transaction that fences the former one out, and ends that one's claims.
    /// In the partitions where it `crashed`, what it had claimed is suspect, and what it had started is charged.
    pub async fn take_over(&self, tx: &mut Tx<'_>, crashed: &[&str]) -> Result<()> {
        if !crashed.is_empty() {
            let in_crashed = |select| {
                self.our_keys(select)
                    .and("claimed = 1 AND part = ANY(?)", Some(Value::list(crashed.iter().copied())))
            };
            in_crashed("UPDATE evenkeel_held_keys SET suspect = 1").execute(tx).await?;
            let started =
                in_crashed("SELECT started FROM evenkeel_held_keys").push("AND started IS NOT NULL");
            let fault = Fault {
                error: "the process ended while it was handling this message".into(),
                next: Next::Retry,
            };
            let started = started.column(tx).await?;
            self.fail(tx, &started.into_iter().map(|place| (place, &fault)).collect()).await?;
        }
        let unclaim = self
            .our_keys("UPDATE evenkeel_held_keys SET claimed = 0, started = NULL")
            .push("AND claimed = 1");
        unclaim.patient().execute(tx).await?;
        Ok(())
    }

    /// Learns which keys are held. Call it once the takeover has committed.
    pub async fn load(&self, session: &mut Session) -> Result<()> {
        let keys = self.our_keys("SELECT key_hash FROM evenkeel_held_keys").patient();
        keys.for_each(session, |row| self.remember(&row)).await
    }

    fn due_keys(&self, limit: usize) -> Sql<'_> {
        self.our_keys("SELECT key_hash, part, suspect FROM evenkeel_held_keys")
            .push(&format!("AND due_at <= {{now}} AND claimed = 0 ORDER BY due_at LIMIT {limit}"))
    }

    /// Whether a claim would find anything. It takes no lock.
    pub async fn any_due(&self, session: &mut Session) -> Result<bool> {
        Ok(!self.is_unused() && self.due_keys(1).optional(session).await?.is_some())
    }

    /// Whether a key is due, be it claimed or not.
    pub async fn any_due_or_claimed(&self, session: &mut Session) -> Result<bool> {
        let due = self.our_keys("SELECT 1 FROM evenkeel_held_keys").push("AND due_at <= {now} LIMIT 1");
        Ok(!self.is_unused() && due.optional(session).await?.is_some())
    }

    /// Claims keys that are due. Commit, and then [`read`] the messages: no lock waits for their transfer.
    pub async fn claim(&self, tx: &mut Tx<'_>) -> Result<Vec<Claimed>> {
        let mut due = HashMap::new();
        for row in self.due_keys(MAX_KEYS).push("{skip locked}").rows(tx).await? {
            due.insert(KeyHash(row.get(0)?), (row.get::<String>(1)?, row.get::<i64>(2)? == 1));
        }
        let mut rest: HashSet<_> = due.keys().copied().collect();
        let (mut messages, mut bytes) = (Vec::<Claimed>::new(), 0);
        for state in [State::Retrying, State::Held] {
            for row in in_state(tx, &rest, state).await? {
                if bytes > MAX_BYTES {
                    break;
                }
                let key = KeyHash(row.get(1)?);
                let Some((part, suspect)) = due.get(&key).cloned() else { continue };
                bytes += row.get::<i64>(2)?;
                if let Some(previous) = messages.last_mut() {
                    previous.last = previous.key != key;
                }
                let failed_before = state == State::Retrying;
                let place = row.get(0)?;
                let cleared = row.get::<Option<Timestamp>>(3)?.is_some();
                messages.push(Claimed { place, key, part, failed_before, cleared, suspect, last: true });
                rest.remove(&key);
            }
        }
        let claimed: Vec<_> =
            messages.iter().filter(|message| message.last).map(|message| message.key).collect();
        if !claimed.is_empty() {
            let claim = sql("UPDATE evenkeel_held_keys SET claimed = 1 WHERE key_hash = ANY($1)");
            claim.bind(Value::list(claimed)).execute(tx).await?;
        }
        // A person may have discarded the last message of a key.
        forget_empty(tx, rest.into_iter().collect()).await?;
        Ok(messages)
    }

    /// Records, before it runs, that a suspect message is about to. If the process dies, it is charged the attempt.
    pub async fn start(&self, tx: &mut Tx<'_>, message: &Claimed) -> Result<()> {
        let mark = sql("UPDATE evenkeel_held_keys SET started = $2 WHERE key_hash = $1");
        mark.bind(message.key).bind(message.place).execute(tx).await.map(drop)
    }

    /// Removes claimed messages that succeeded, and ends the claims that they complete.
    pub async fn succeed(&self, tx: &mut Tx<'_>, messages: &[&Claimed]) -> Result<()> {
        if messages.is_empty() {
            return Ok(());
        }
        let places = Value::list(messages.iter().map(|message| message.place));
        let removal =
            sql("DELETE FROM evenkeel_held WHERE place = ANY($1) AND state <> 'discarded'").bind(places);
        if removal.execute(tx).await? != messages.len() as u64 {
            return Err(Error::Fenced("another instance has settled these held messages".into()));
        }
        let completed: Vec<_> =
            messages.iter().filter(|message| message.last).map(|message| message.key).collect();
        if !completed.is_empty() {
            sql("UPDATE evenkeel_held_keys SET claimed = 0, suspect = 0, started = NULL, due_at = {now}
                 WHERE key_hash = ANY($1)")
            .bind(Value::list(completed.iter().copied()))
            .execute(tx)
            .await?;
        }
        forget_empty(tx, completed).await
    }

    /// Charges claimed messages, given by their places, an attempt each, and ends the claims on their keys.
    pub async fn fail(&self, tx: &mut Tx<'_>, failures: &HashMap<i64, &Fault>) -> Result<()> {
        if failures.is_empty() {
            return Ok(());
        }
        let before =
            sql("SELECT place, key_hash, attempts, history FROM evenkeel_held WHERE place = ANY($1)");
        // Thousands may fail together, as for a missing topic, and those with one past share their statements.
        let mut alike = HashMap::<_, Vec<_>>::new();
        for row in before.bind(Value::list(failures.keys().copied())).rows(tx).await? {
            let (place, key): (i64, i64) = (row.get(0)?, row.get(1)?);
            let past: (i64, Option<String>) = (row.get(2)?, row.get(3)?);
            alike.entry((failures[&place], past)).or_default().push((place, key));
        }
        for ((fault, (attempts, history)), messages) in alike {
            let charge = self.charge(fault, attempts, history.as_deref());
            sql("UPDATE evenkeel_held_keys SET claimed = 0, started = NULL, due_at = {now + $2} WHERE key_hash = ANY($1)")
                .bind(Value::list(messages.iter().map(|(_, key)| *key)))
                .bind(charge.delay)
                .execute(tx)
                .await?;
            sql("UPDATE evenkeel_held SET state = $2, attempts = $3, error = $4, history = $5, due_at = {now + $6}
                 WHERE place = ANY($1)")
            .bind(Value::list(messages.iter().map(|(place, _)| *place)))
            .bind(charge.state.name())
            .bind(charge.attempts)
            .bind(charge.error)
            .bind(charge.history)
            .bind(charge.delay)
            .execute(tx)
            .await?;
        }
        Ok(())
    }
}

async fn in_state(tx: &mut Tx<'_>, keys: &HashSet<KeyHash>, state: State) -> Result<Vec<Row>> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let by_key = by_key(tx);
    sql(format!(
        "SELECT place, key_hash, size, CASE WHEN error IS NULL THEN due_at END
         FROM evenkeel_held {by_key} WHERE key_hash = ANY($1) AND state = $2
         ORDER BY key_hash, state, place LIMIT {MAX_MESSAGES}"
    ))
    .bind(Value::list(keys.iter().copied()))
    .bind(state.name())
    .rows(tx)
    .await
}

async fn forget_empty(tx: &mut Tx<'_>, keys: Vec<KeyHash>) -> Result<()> {
    if keys.is_empty() {
        return Ok(());
    }
    let by_key = by_key(tx);
    // A scalar subquery, so that no planner turns it into a join over all held messages.
    sql(format!("DELETE FROM evenkeel_held_keys WHERE key_hash = ANY($1) AND (
             SELECT 1 FROM evenkeel_held h {by_key}
             WHERE h.key_hash = evenkeel_held_keys.key_hash AND h.state IN ('held', 'retrying', 'parked') LIMIT 1
         ) IS NULL"))
    .bind(Value::list(keys))
    .execute(tx)
    .await
    .map(drop)
}

/// The contents of these rows of `evenkeel_held`, in the order given.
pub async fn read(on: &mut impl Executor, places: &[i64]) -> Result<Records> {
    read_up_to(on, places, usize::MAX).await
}

/// Leaves the messages of more than `max_size` bytes unread.
async fn read_up_to(on: &mut impl Executor, places: &[i64], max_size: usize) -> Result<Records> {
    let mut records = Records::default();
    if places.is_empty() {
        return Ok(records);
    }
    let [payload, headers] = large::contents(on.dialect());
    let select = sql(format!(
        "SELECT log_seq, id, topic, message_key, CASE WHEN size <= $2 THEN {payload} END, event_type, content_type,
                CASE WHEN size <= $2 THEN {headers} END, created_at, NULL, CASE WHEN size > $2 THEN size END,
                source, place
         FROM evenkeel_held WHERE place = ANY($1)"
    ));
    let max_size = i64::try_from(max_size).unwrap_or(i64::MAX);
    let mut rows = HashMap::new();
    for row in select.bind(Value::list(places.iter().copied())).bind(max_size).rows(on).await? {
        rows.insert(row.get::<i64>(12)?, row);
    }
    for place in places {
        let row = rows
            .remove(place)
            .ok_or_else(|| Error::Fenced("a held message has been settled meanwhile".into()))?;
        records.push_row(&row, &row.get::<Cow<'_, str>>(11)?)?;
    }
    Ok(records)
}

impl Claim {
    /// Reads the contents of claimed messages, but for those of more than `max_size` bytes.
    pub async fn read(session: &mut Session, messages: Vec<Claimed>, max_size: usize) -> Result<Self> {
        let places: Vec<_> = messages.iter().map(|message| message.place).collect();
        Ok(Self { records: read_up_to(session, &places, max_size).await?, messages })
    }
}
