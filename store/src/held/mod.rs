//! Held keys: the messages that wait, in order and durably, behind a failed one of their key.
//!
//! The relay and the consumers share this. A key is held while it has a row in `evenkeel_held_keys`, and its
//! messages are rows of `evenkeel_held` in the order of their `place`:
//!
//! ```text
//! held ──fails──▶ retrying ──too often, or for good──▶ parked
//!                    ▲────────────a person retries───────┘
//! ```
//!
//! One that succeeds is deleted, and a person may turn any into `discarded`. These rules keep the order:
//!
//! - A key has at most one `retrying` or `parked` message, and none of its others runs before that one.
//! - Only the key's owner, under its lease or fence, runs its messages or deletes its row.
//! - A key that has moved to another partition may come to another instance. That one adds its messages under the
//!   lock on the key's row, and becomes the owner unless the key is claimed.
//! - Messages run only while their key is *claimed*, and people can change them only while it is not.
//!
//! A consumer's `held` message may be *in doubt*: it may have taken effect already, so it will be parked when its turn
//! comes. People see it as parked from the start, and can thus decide about all of a key's at once. Such a row has a
//! `due_at`, by which the index of states finds it, and the doubt as its `error` until a person retries it.

mod claim;
mod filter;
pub mod large;
mod review;
mod transfer;

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    time::Duration,
};

pub use claim::{Claim, Claimed, read};
use filter::Filter;
use jiff::Timestamp;
pub use review::{Attempt, Decision, Entry, Group, Selection, State, sweep};
pub use transfer::Transfer;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Bucket, Error, Executor, Insert, Record, Result, RetryPolicy, Row, Tx, Value, sql};

const MAX_ERROR_CHARS: usize = 2000;
const MAX_HISTORY: usize = 20;

/// Who holds a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// A subscription of the outbox.
    Relay,
    /// A consumer.
    Consumer,
}

impl Side {
    fn name(self) -> &'static str {
        match self {
            Self::Relay => "relay",
            Self::Consumer => "consumer",
        }
    }
}

/// A message's key, hashed with its owner, scope and topic. It is stored, so the hash must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyHash(i64);

impl From<KeyHash> for Value<'_> {
    fn from(key: KeyHash) -> Self {
        key.0.into()
    }
}

/// A failed attempt.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fault {
    /// What went wrong.
    pub error: String,
    /// When to try again.
    pub next: Next,
}

/// What follows a failed attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Next {
    /// Try again when the retry policy says.
    Retry,
    /// Try again after this long, if attempts are left.
    RetryAfter(Duration),
    /// Wait for a person.
    Park,
    /// It has not failed, but its outcome is not known yet: ask again after this long. That counts as no attempt.
    Wait(Duration),
}

/// A message to be held.
#[derive(Debug)]
pub struct Hold<'a> {
    /// Its key.
    pub key: KeyHash,
    /// The partition that it came from, which decides the instance that retries it.
    pub part: &'a str,
    /// The message.
    pub record: Record<'a>,
    /// Its own failure, unless it only waits.
    pub fault: Option<&'a Fault>,
    /// Why it may have taken effect already, so that it must not run unless a person retries it.
    pub doubt: Option<&'a str>,
}

/// The held keys of one subscription or consumer.
#[derive(Debug)]
pub struct HeldKeys {
    side: Side,
    owner: String,
    parts: Vec<String>,
    retry: RetryPolicy,
    seed: u64,
    filter: Filter,
}

/// What is stored of a message after a failure.
struct Charge {
    state: State,
    attempts: i64,
    delay: Option<Duration>,
    error: String,
    history: String,
}

impl HeldKeys {
    /// The keys that `owner` holds in these partitions. Call [`take_over`](Self::take_over) before any other use.
    pub fn new(side: Side, owner: &str, parts: Vec<String>, retry: RetryPolicy) -> Self {
        let seed = xxh3_64_with_seed(owner.as_bytes(), side as u64);
        Self { side, owner: owner.into(), parts, retry, seed, filter: Filter::new() }
    }

    /// The key of a message. One with no key is a key of its own, and keys of different scopes never meet.
    pub fn key(&self, scope: &str, topic: &str, key: Option<&[u8]>, id: &str) -> KeyHash {
        let seed = self.seed ^ u64::from(key.is_none());
        let parts = [scope.as_bytes(), topic.as_bytes(), key.unwrap_or(id.as_bytes())];
        KeyHash(parts.iter().fold(seed, |seed, part| xxh3_64_with_seed(part, seed)).cast_signed())
    }

    /// False if the key is certainly not held, which is the usual case and costs no query.
    pub fn may_hold(&self, key: KeyHash) -> bool {
        self.filter.may_contain(key)
    }

    /// Whether nothing has been held since the takeover.
    pub fn is_unused(&self) -> bool {
        self.filter.is_empty()
    }

    /// Learns which of these keys are held in other partitions, so that [`may_hold`](Self::may_hold) knows them too.
    pub async fn look_up(&self, on: &mut impl Executor, keys: Vec<KeyHash>) -> Result<()> {
        let held = sql("SELECT key_hash FROM evenkeel_held_keys WHERE key_hash = ANY($1)");
        held.bind(Value::list(keys)).for_each(on, |row| self.remember(&row)).await
    }

    fn remember(&self, row: &Row) -> Result<()> {
        row.get(0).map(|key| self.filter.insert(KeyHash(key)))
    }

    /// Which of these keys are held. In a transaction, they stay so until it ends.
    pub async fn among(&self, on: &mut impl Executor, mut keys: Vec<KeyHash>) -> Result<HashSet<KeyHash>> {
        keys.retain(|key| self.may_hold(*key));
        keys.sort_unstable();
        keys.dedup();
        if keys.is_empty() {
            return Ok(HashSet::new());
        }
        let held = sql(
            "SELECT key_hash FROM evenkeel_held_keys WHERE key_hash = ANY($1) ORDER BY key_hash {for update}",
        );
        Ok(held.bind(Value::list(keys)).column(on).await?.into_iter().map(KeyHash).collect())
    }

    /// Adds messages to the ends of their keys. A key that was not held falls due at once, unless its first
    /// message comes with a fault.
    pub async fn hold(&self, tx: &mut Tx<'_>, holds: &[Hold<'_>]) -> Result<()> {
        let mut by_fault = HashMap::new();
        for fault in holds.iter().filter_map(|hold| hold.fault) {
            by_fault.entry(fault).or_insert_with(|| self.charge(fault, 0, None));
        }
        let charges: Vec<_> = holds.iter().map(|hold| by_fault.get(hold.fault?)).collect();
        let delay = |charge: &Option<&Charge>| charge.map_or(Some(Duration::ZERO), |charge| charge.delay);
        let mut seen = HashSet::new();
        let firsts: Vec<_> = holds.iter().zip(&charges).filter(|(hold, _)| seen.insert(hold.key)).collect();
        firsts.iter().for_each(|(hold, _)| self.filter.insert(hold.key));
        let keys = Insert::into("evenkeel_held_keys")
            .constant("side", self.side.name())
            .constant("owner", &self.owner)
            .column("key_hash", firsts.iter().map(|(hold, _)| hold.key))
            .column("part", firsts.iter().map(|(hold, _)| hold.part))
            .converted("due_at", "{now + ?}", firsts.iter().map(|(_, charge)| delay(charge)))
            .if_absent();
        let mut others = HashSet::new();
        if keys.execute(tx).await? < firsts.len() as u64 && self.side == Side::Consumer {
            others = self.adopt(tx, firsts.iter().map(|(hold, _)| (hold.key, hold.part)).collect()).await?;
        }
        // Such a key may have a failed message already, so ours only waits.
        let charges =
            holds.iter().zip(&charges).map(|(hold, charge)| charge.filter(|_| !others.contains(&hold.key)));
        let errors = holds.iter().zip(charges.clone()).map(|(hold, charge)| match charge {
            Some(charge) => Some(Cow::from(&charge.error)),
            None => hold.doubt.map(|doubt| as_filter(&shortened(doubt)).into()),
        });
        let delays = holds.iter().zip(charges.clone()).map(|(hold, charge)| match charge {
            Some(charge) => charge.delay,
            None => hold.doubt.map(|_| Duration::ZERO),
        });
        let records: Vec<_> = holds.iter().map(|hold| hold.record).collect();
        let messages = copies(self.side, &self.owner, &records)
            .column("key_hash", holds.iter().map(|hold| hold.key))
            .column(
                "state",
                charges.clone().map(|charge| charge.map_or(State::Held, |charge| charge.state).name()),
            )
            .column("attempts", charges.clone().map(|charge| charge.map_or(0, |charge| charge.attempts)))
            .column("error", errors.map(Value::Text))
            .column("history", charges.clone().map(|charge| charge.map(|charge| &charge.history)))
            .converted("due_at", "{now + ?}", delays)
            // Only a subscription that reads the log again can meet its own rows.
            .if_absent();
        messages.execute(tx).await?;
        large::complete(tx, &self.owner, &records).await
    }

    /// Puts a message that is held already in doubt, and stores the `headers` that say so to its consumer.
    pub async fn doubt(&self, tx: &mut Tx<'_>, place: i64, doubt: &str, headers: &str) -> Result<()> {
        let update = sql("UPDATE evenkeel_held
                          SET headers = $2, error = $3, due_at = CASE WHEN state = 'held' THEN {now} ELSE due_at END
                          WHERE place = $1");
        update.bind(place).bind(headers).bind(as_filter(&shortened(doubt))).execute(tx).await.map(drop)
    }

    /// Locks these keys, and returns those that another instance held. They move to the partitions given.
    async fn adopt(&self, tx: &mut Tx<'_>, keys: HashMap<KeyHash, &str>) -> Result<HashSet<KeyHash>> {
        let stored = sql("SELECT key_hash, part FROM evenkeel_held_keys
                          WHERE key_hash = ANY($1) ORDER BY key_hash {for update}");
        let rows = stored.bind(Value::list(keys.keys().copied())).rows(tx).await?;
        if rows.len() < keys.len() {
            return Err(Error::Fenced("another instance has just released a held key".into()));
        }
        let mut moved = HashMap::<_, Vec<_>>::new();
        for row in rows {
            let key = KeyHash(row.get(0)?);
            if !self.parts.contains(&row.get(1)?) {
                moved.entry(keys[&key]).or_default().push(key);
            }
        }
        for (part, keys) in &moved {
            // A claimed key is written too, so that an attempt with an older snapshot cannot take it for empty.
            sql("UPDATE evenkeel_held_keys SET part = CASE WHEN claimed = 0 THEN $2 ELSE part END
                 WHERE key_hash = ANY($1)")
            .bind(Value::list(keys.iter().copied()))
            .bind(*part)
            .execute(tx)
            .await?;
        }
        Ok(moved.into_values().flatten().collect())
    }

    fn charge(&self, fault: &Fault, earlier_attempts: i64, history: Option<&str>) -> Charge {
        let attempts = earlier_attempts + 1;
        let by_policy = self.retry.delay(u32::try_from(attempts).unwrap_or(u32::MAX));
        let delay = match fault.next {
            Next::Retry => by_policy,
            Next::RetryAfter(delay) => by_policy.map(|_| delay),
            Next::Park => None,
            Next::Wait(delay) => {
                let (error, history) = (fault.error.clone(), history.unwrap_or("[]").into());
                return Charge {
                    state: State::Held,
                    attempts: earlier_attempts,
                    delay: Some(delay),
                    error,
                    history,
                };
            }
        };
        let error = shortened(&fault.error);
        let mut history = Attempt::history(history);
        history.push(Attempt { at: Timestamp::now(), error: error.clone() });
        if history.len() > MAX_HISTORY {
            // The first error often explains the rest, so it stays.
            history.remove(1);
        }
        let state = if delay.is_some() { State::Retrying } else { State::Parked };
        let (error, history) = (as_filter(&error), serde_json::json!(history).to_string());
        Charge { state, attempts, delay, error, history }
    }
}

/// For queries of `evenkeel_held` by key and state. Planners may prefer the index of states, which reads all in one.
fn by_key(tx: &mut Tx<'_>) -> &'static str {
    tx.dialect().pick("", "FORCE INDEX (by_key)", "INDEXED BY evenkeel_held_by_key")
}

/// PostgreSQL's text cannot hold NUL, and an error may quote a payload.
fn shortened(error: &str) -> String {
    error.chars().filter(|c| *c != '\0').take(MAX_ERROR_CHARS).collect()
}

/// An error is also what people select messages by. A form would change its line ends, and leave out an empty one.
fn as_filter(error: &str) -> String {
    if error.is_empty() { "no reason was given".into() } else { error.replace(['\r', '\n'], " ") }
}

/// The columns that copy messages into `evenkeel_held`, payload included, so that they pin nothing in a log.
pub fn copies<'a>(side: Side, owner: &'a str, records: &[Record<'a>]) -> Insert<'a> {
    copies_under(side.name(), side, owner, records)
}

fn copies_under<'a>(name: &'a str, side: Side, owner: &'a str, records: &[Record<'a>]) -> Insert<'a> {
    // With no key, a message stays with its relay, and a consumer spreads it by its id.
    let bucket = |record: &Record<'_>| {
        let key = record.key.or((side == Side::Consumer).then_some(record.id.as_bytes()));
        key.map(|key| i64::from(Bucket::of(key).number()))
    };
    let records = records.iter();
    Insert::into("evenkeel_held")
        .constant("side", name)
        .constant("owner", owner)
        .column("bucket", records.clone().map(bucket))
        .column("log_seq", records.clone().map(|record| record.seq))
        .column("size", records.clone().map(Record::size))
        .column("id", records.clone().map(|record| record.id))
        .column("source", records.clone().map(|record| record.source))
        .column("topic", records.clone().map(|record| record.topic))
        .column("message_key", records.clone().map(|record| record.key))
        .column("event_type", records.clone().map(|record| record.event_type))
        .column("content_type", records.clone().map(|record| record.content_type))
        .column("headers", records.clone().map(|record| record.headers))
        .column("payload", records.clone().map(|record| record.payload))
        .column("created_at", records.map(|record| record.created_at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_hash_of_a_key_never_changes() {
        let keys = HeldKeys::new(Side::Consumer, "billing", Vec::new(), RetryPolicy::default());
        assert_eq!(
            keys.key("orders/0", "orders", Some(b"42"), "ignored"),
            KeyHash(-8_761_820_972_963_892_143)
        );
    }

    #[test]
    fn an_error_comes_back_from_a_form_unchanged() {
        assert_eq!(as_filter("left: 1\nright: 2"), "left: 1 right: 2");
        assert!(!as_filter("").is_empty());
    }
}
