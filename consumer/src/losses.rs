//! Partitions that are stopped because Kafka no longer has what their consumer needs.
//!
//! Going on would apply each key's later messages before those that are lost, so a person decides:
//!
//! ```text
//! stopped ──accepts the loss──▶ read from the stored offset
//!    │                               ▲
//!    └──has replayed the topic──▶ replayed: only the replay is read, and the stored offset stays
//! ```
//!
//! While a partition is stopped, its stored offset follows the first one that Kafka has.

use std::fmt;

use evenkeel_store::{Error, Executor, Result, Seen, Tx, now, sql};
use jiff::Timestamp;
use serde::Serialize;

use crate::{Progress, offsets::on_kafka};

/// A partition of which a consumer has missed messages, or may have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Loss {
    /// The consumer.
    pub consumer: String,
    /// The topic.
    pub topic: String,
    /// The partition's number.
    pub partition: i32,
    /// The first offset that Kafka deleted unread. `None` if the topic was replaced or cut short, and what it held is not known.
    pub first_offset: Option<i64>,
    /// The offset from which Kafka has records.
    pub next_offset: i64,
    /// When the consumer stopped.
    pub noticed_at: Timestamp,
    /// How far it is mended.
    pub state: LossState,
}

/// How far a loss is mended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LossState {
    /// The partition waits for a person.
    Stopped,
    /// A person has replayed the topic, and the consumer has yet to get through that replay.
    Replayed,
    /// The partition waits again, since it had no replay in it.
    ReplayMissing,
}

/// What a person has decided about a loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// The whole topic was replayed after the partition stopped, and all of that is published.
    Replayed,
    /// The consumer goes on without the messages.
    AcceptLoss,
}

impl LossState {
    fn name(self) -> &'static str {
        match self {
            Self::Stopped => "stopped",
            Self::Replayed => "replayed",
            Self::ReplayMissing => "replay_missing",
        }
    }
}

impl Loss {
    /// Whether it waits for a person.
    pub fn is_stopped(&self) -> bool {
        self.state != LossState::Replayed
    }

    /// The steps that mend it.
    pub fn remedy(&self) -> String {
        let Self { consumer, topic, .. } = self;
        format!(
            "run `evenkeel messages replay --topic {topic}` on each outbox that writes to it, wait until that is \
             published, and run `evenkeel consumers resume {consumer} --topic {topic} --replayed`; to go on without \
             the messages, resume with `--accept-loss`"
        )
    }

    /// Its fingerprint, which changes if more is lost.
    pub fn seen(&self) -> Seen {
        Seen::of(&format!("{} {self} {}", self.consumer, self.noticed_at))
    }

    fn part(&self) -> String {
        format!("{}/{}", self.topic, self.partition)
    }

    /// Moves it on to `state`, or with `None` ends it. Says whether it was still the same loss.
    pub(crate) async fn advance(&self, on: &mut impl Executor, state: Option<LossState>) -> Result<bool> {
        let change = match state {
            Some(state) => format!("UPDATE evenkeel_losses SET state = '{}'", state.name()),
            None => "DELETE FROM evenkeel_losses".into(),
        };
        let change = sql(change).push("WHERE consumer = $1 AND part = $2 AND noticed_at = $3 AND state = $4");
        let change =
            change.bind(&self.consumer).bind(self.part()).bind(self.noticed_at).bind(self.state.name());
        Ok(change.execute(on).await? == 1)
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let doing = match self.state {
            LossState::Stopped => "is stopped",
            LossState::Replayed => "is to be mended from a replay",
            LossState::ReplayMissing => {
                "is stopped again, as it has no replay of the whole topic since the loss"
            }
        };
        write!(f, "{} {doing}: ", self.part())?;
        match self.first_offset {
            Some(first) => write!(f, "Kafka deleted offsets {first} to {} unread", self.next_offset - 1),
            None => write!(f, "the topic was replaced or cut short, and may have had unread messages"),
        }
    }
}

/// Stops a partition. An earlier decision about it, or a replay that began before now, no longer counts.
pub(crate) async fn record(
    tx: &mut Tx<'_>,
    consumer: &str,
    part: &str,
    first_offset: Option<i64>,
) -> Result<()> {
    let earlier = sql("DELETE FROM evenkeel_losses WHERE consumer = $1 AND part = $2");
    earlier.bind(consumer).bind(part).execute(tx).await?;
    // Bound, since SQLite compares times as text, and `advance` binds it too.
    let noticed_at = now(tx).await?;
    let insert = sql("INSERT INTO evenkeel_losses (consumer, part, first_offset, noticed_at, state)
                      VALUES ($1, $2, $3, $4, $5)");
    insert
        .bind(consumer)
        .bind(part)
        .bind(first_offset)
        .bind(noticed_at)
        .bind(LossState::Stopped.name())
        .execute(tx)
        .await
        .map(drop)
}

/// The losses of one consumer, or of all.
pub(crate) async fn read(on: &mut impl Executor, consumer: Option<&str>) -> Result<Vec<Loss>> {
    let select = sql("SELECT l.consumer, l.part, l.first_offset, o.next_offset, l.noticed_at, l.state
                      FROM evenkeel_losses l LEFT JOIN evenkeel_offsets o ON o.consumer = l.consumer AND o.part = l.part
                      WHERE TRUE");
    let mut losses = Vec::new();
    for row in select.and("l.consumer = ?", consumer).push("ORDER BY l.consumer, l.part").rows(on).await? {
        let part: String = row.get(1)?;
        let Some((topic, partition)) = on_kafka(&part) else { continue };
        let state: String = row.get(5)?;
        let state = [LossState::Replayed, LossState::ReplayMissing].into_iter().find(|it| it.name() == state);
        losses.push(Loss {
            consumer: row.get(0)?,
            topic: topic.into(),
            partition,
            first_offset: row.get(2)?,
            next_offset: row.get::<Option<i64>>(3)?.unwrap_or(0),
            noticed_at: row.get(4)?,
            state: state.unwrap_or(LossState::Stopped),
        });
    }
    Ok(losses)
}

impl Progress {
    /// The losses that are not mended yet.
    pub async fn losses(&self) -> Result<Vec<Loss>> {
        read(&mut self.database.session().await?, None).await
    }

    /// Lets these stopped partitions go on.
    ///
    /// # Errors
    ///
    /// [`Error::Conflict`] if one of the losses has been decided or replaced since it was read. None is changed then.
    pub async fn resume(&self, losses: &[Loss], recovery: Recovery) -> Result<()> {
        let state = (recovery == Recovery::Replayed).then_some(LossState::Replayed);
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        for loss in losses {
            if !loss.advance(&mut tx, state).await? {
                let part = loss.part();
                return Err(Error::Conflict(format!(
                    "the loss in {part} has changed; look again and then decide"
                )));
            }
        }
        tx.commit().await
    }

    /// Fails while the outbox of this database has replayed messages of the topic that are not published.
    pub async fn ensure_replay_published(&self, topic: &str) -> Result<()> {
        let waiting = sql("SELECT 1 FROM evenkeel_logged l
                           WHERE topic = $1 AND replay_of IS NOT NULL AND (passed = 0 OR EXISTS (
                               SELECT 1 FROM evenkeel_held h
                               WHERE h.log_seq = l.seq AND h.state IN ('held', 'retrying', 'parked')))
                           LIMIT 1");
        match waiting.bind(topic).patient().optional(&mut self.database.session().await?).await? {
            None => Ok(()),
            Some(_) => Err(Error::Later(format!(
                "the replay of {topic} is not all published yet: see `evenkeel status`, and try again"
            ))),
        }
    }
}
