//! How far a replica is behind, by a row that is written on the primary and read on the replica.
//!
//! That needs no right beyond the table, and proves the same for any kind of replication: a replica that shows a beat
//! has all that was committed before it. A server's own figure reads zero when replication has stopped.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::{Database, Error, Executor, Result, now, sql};

/// A beat of a primary, and when this process asked for it.
#[derive(Clone, Debug)]
pub struct Heartbeat {
    source: String,
    at: Timestamp,
    asked: Instant,
}

impl Heartbeat {
    /// Writes one.
    pub async fn write(primary: &Database) -> Result<Self> {
        let (asked, mut session) = (Instant::now(), primary.session().await?);
        // Every instance locks this row, so one that is frozen must give it up.
        let postgres = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '2s'";
        let mut tx =
            session.begin_with(primary.dialect().pick(postgres, "BEGIN", "BEGIN IMMEDIATE").into()).await?;
        // It must rise from one beat to the next, also if the server's clock steps back.
        let last: Timestamp =
            sql("SELECT beat_at FROM evenkeel_heartbeat {for update}").row(&mut tx).await?.get(0)?;
        let next = now(&mut tx).await?.max(last.checked_add(Duration::from_millis(1)).unwrap_or(last));
        sql("UPDATE evenkeel_heartbeat SET beat_at = $1").bind(next).execute(&mut tx).await?;
        let (source, at) = latest(&mut tx).await?;
        tx.commit().await?;
        Ok(Self { source, at, asked })
    }

    /// When this process asked for it.
    pub fn asked(&self) -> Instant {
        self.asked
    }

    /// Waits up to `patience` for a replica to show this beat. Returns how much older the beat is that it shows then.
    pub async fn await_on(&self, replica: &Database, patience: Duration) -> Result<Duration> {
        let started = Instant::now();
        loop {
            let (source, at) = latest(&mut replica.session().await?).await?;
            if source != self.source {
                return Err(Error::Invalid(format!(
                    "{replica} is a copy of another database: correct its URL"
                )));
            }
            let behind = self.at.duration_since(at).try_into().unwrap_or(Duration::ZERO);
            if behind.is_zero() || started.elapsed() >= patience {
                return Ok(behind);
            }
            let pause = (started.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100));
            tokio::time::sleep(pause).await;
        }
    }
}

async fn latest(on: &mut impl Executor) -> Result<(String, Timestamp)> {
    let row = sql("SELECT source, beat_at FROM evenkeel_log, evenkeel_heartbeat").row(on).await?;
    Ok((row.get(0)?, row.get(1)?))
}
