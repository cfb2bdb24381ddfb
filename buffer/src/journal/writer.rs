//! The one task that changes the file. Whatever arrives during a commit shares the next, and its one flush.
//! Removals go the same way, so no caller ever waits for SQLite's write lock.

use std::fs::File;

use evenkeel_store::{Database, Insert, Result, Session, sql};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{QUEUE, checkpoints::Checkpoints};
use crate::Error;

/// About what a row and its index entry take besides the key and the value.
const OVERHEAD: usize = 96;

pub(super) enum Change {
    Append { key: String, value: Option<Vec<u8>> },
    Forget { last: i64 },
}

pub(super) struct Command {
    pub(super) change: Change,
    pub(super) done: oneshot::Sender<Result<(), Error>>,
}

/// What the file holds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) writes: u64,
    pub(crate) bytes: u64,
    /// The number of the latest write. The pending ones are the last `writes` up to it.
    pub(crate) last: i64,
}

impl Counts {
    pub(crate) fn applied(&self) -> i64 {
        self.last - self.writes.cast_signed()
    }
}

pub(crate) struct Writer {
    database: Database,
    /// `None` after a failure, when the counts are in doubt too.
    session: Option<Session>,
    limit: u64,
    commands: mpsc::Receiver<Command>,
    counts: watch::Sender<Counts>,
    gauges: [metrics::Gauge; 2],
    refused: metrics::Counter,
    _lock: File,
}

impl Writer {
    pub(super) async fn new(
        database: Database,
        lock: File,
        name: &str,
        limit: u64,
        commands: mpsc::Receiver<Command>,
    ) -> Result<Self> {
        let labels = [("buffer", name.to_owned())];
        let gauges =
            ["evenkeel_buffer_pending", "evenkeel_buffer_bytes"].map(|gauge| metrics::gauge!(gauge, &labels));
        let (counts, refused) =
            (watch::Sender::default(), metrics::counter!("evenkeel_buffer_refused_total", &labels));
        let mut writer =
            Self { database, session: None, limit, commands, counts, gauges, refused, _lock: lock };
        writer.session = Some(writer.connect().await?);
        Ok(writer)
    }

    pub(super) fn counts(&self) -> watch::Receiver<Counts> {
        self.counts.subscribe()
    }

    /// Once stopped, it still commits what was handed in.
    pub(crate) async fn run(mut self, stop: CancellationToken) {
        let (mut group, mut checkpoints) = (Vec::new(), Checkpoints::new(self.database.clone()));
        loop {
            match stop.run_until_cancelled(self.commands.recv_many(&mut group, QUEUE)).await {
                None => {
                    self.commands.close();
                    if self.commands.recv_many(&mut group, QUEUE).await == 0 {
                        return;
                    }
                }
                Some(0) => return,
                Some(_) => {}
            }
            let outcome = self.commit(&mut group).await.map_err(Error::of_file);
            for command in group.drain(..) {
                let _ = command.done.send(outcome.clone());
            }
            if let Some(session) = &mut self.session {
                checkpoints.advance(session).await;
            }
        }
    }

    async fn connect(&self) -> Result<Session> {
        let mut session = self.database.session().await?;
        let totals = sql("SELECT count(*), coalesce(sum(size), 0), max(seq) FROM evenkeel_buffer_writes");
        let row = totals.patient().row(&mut session).await?;
        let last = row.get::<Option<i64>>(2)?.unwrap_or(self.counts.borrow().last);
        self.publish(Counts {
            writes: row.get::<i64>(0)?.unsigned_abs(),
            bytes: row.get::<i64>(1)?.unsigned_abs(),
            last,
        });
        Ok(session)
    }

    /// Answers those that it refuses, and leaves the others in the group.
    async fn commit(&mut self, group: &mut Vec<Command>) -> Result<()> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => self.connect().await?,
        };
        let mut counts = *self.counts.borrow();
        let first = counts.last + 1;
        for refused in group.extract_if(.., |command| !admit(&mut counts, &command.change, self.limit)) {
            let pending = self.counts.borrow().writes;
            let _ = refused.done.send(Err(Error::Full { pending, limit: self.limit }));
            self.refused.increment(1);
        }
        if !group.is_empty() {
            write(&mut session, group, first, &mut counts).await?;
            self.publish(counts);
        }
        self.session = Some(session);
        Ok(())
    }

    fn publish(&self, counts: Counts) {
        self.counts.send_replace(counts);
        self.gauges[0].set(counts.writes as f64);
        self.gauges[1].set(counts.bytes as f64);
    }
}

/// The key counts twice, since the index has it too.
pub(crate) fn size(key: &str, value: Option<&[u8]>) -> usize {
    OVERHEAD + 2 * key.len() + value.map_or(0, <[u8]>::len)
}

fn admit(counts: &mut Counts, change: &Change, limit: u64) -> bool {
    let Change::Append { key, value } = change else { return true };
    let bytes = counts.bytes + size(key, value.as_deref()) as u64;
    if bytes <= limit {
        *counts = Counts { writes: counts.writes + 1, bytes, last: counts.last + 1 };
    }
    bytes <= limit
}

async fn write(session: &mut Session, group: &[Command], first: i64, counts: &mut Counts) -> Result<()> {
    let (mut tx, mut writes) = (session.begin().await?, Vec::new());
    for command in group {
        match &command.change {
            Change::Append { key, value } => writes.push((key, value.as_deref())),
            Change::Forget { last } => {
                let removed = sql(
                    "SELECT count(*), coalesce(sum(size), 0) FROM evenkeel_buffer_writes WHERE seq <= $1",
                );
                let removed = removed.bind(*last).row(&mut tx).await?;
                sql("DELETE FROM evenkeel_buffer_writes WHERE seq <= $1")
                    .bind(*last)
                    .execute(&mut tx)
                    .await?;
                counts.writes -= removed.get::<i64>(0)?.unsigned_abs();
                counts.bytes -= removed.get::<i64>(1)?.unsigned_abs();
            }
        }
    }
    Insert::into("evenkeel_buffer_writes")
        .column("seq", (first..).take(writes.len()))
        .column("size", writes.iter().map(|(key, value)| size(key, *value)))
        .column("id", writes.iter().map(|_| evenkeel_idgen::ulid().to_string()))
        .constant("created_at", Timestamp::now())
        .column("key", writes.iter().map(|(key, _)| *key))
        .column("value", writes.iter().map(|(_, value)| *value))
        .execute(&mut tx)
        .await?;
    tx.commit().await
}
