//! Reading on after a restore.
//!
//! After a restore from a dump, the stored transaction ids mean nothing to the new cluster. The reader then sends
//! every row that the old marks had not passed, in `seq` order, and raises a *floor* below which ids are never
//! looked at again.

use std::time::Duration;

use evenkeel_store::{Result, Session, Value, sql};

use super::{LAST_SEQ, Mark, Position, Progress, make_durable};
use crate::log::Page;

impl Position {
    pub(super) async fn read_restored(
        &mut self,
        progress: &mut Progress,
        session: &mut Session,
        page: &mut Page<'_>,
    ) -> Result<()> {
        let until = match progress.restored_until {
            Some(until) => until,
            None => *progress.restored_until.insert(settled_seq(session).await?),
        };
        let columns = page.columns();
        let unpassed = sql(format!(
            "SELECT {columns} FROM evenkeel_outbox
             WHERE seq > $1 AND seq <= $2
               AND NOT (seq <= $3 AND pg_visible_in_snapshot(txid, (SELECT $4::pg_snapshot)))
               AND NOT (seq <= $5 AND pg_visible_in_snapshot(txid, (SELECT $6::pg_snapshot)))
             ORDER BY seq LIMIT $7"
        ))
        .bind(self.floor)
        .bind(until)
        .bind(self.done.seq)
        .bind(&self.done.snapshot)
        .bind(self.last)
        .bind(&self.open.snapshot)
        .bind(page.room())
        .patient();
        let mut tx = session.begin().await?;
        make_durable(&mut tx).await?;
        self.floor = page.fill(unpassed, &mut tx).await?.unwrap_or(self.floor);
        tx.commit().await?;
        if !page.is_full() {
            let start = Mark { snapshot: "1:1:".into(), seq: until };
            *self = Self { floor: until, done: start.clone(), open: start, last: 0, restored: false };
        }
        Ok(())
    }
}

/// The highest `seq` given out, once every transaction that may hold a number up to it has ended.
async fn settled_seq(session: &mut Session) -> Result<i64> {
    tracing::info!(
        "the outbox was restored from a dump; resuming once the transactions now enqueueing have ended"
    );
    let seq = sql(format!("SELECT {LAST_SEQ}")).row(session).await?.get(0)?;
    // A transaction that is prepared meanwhile changes its name, and has no process.
    let writers = sql("SELECT virtualtransaction FROM pg_locks
                       WHERE relation = 'evenkeel_outbox'::regclass AND mode = 'RowExclusiveLock'
                         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())");
    let mut open: Vec<String> = writers.clone().column(session).await?;
    while !open.is_empty() {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let still =
            writers.clone().and("(virtualtransaction = ANY(?) OR pid IS NULL)", Some(Value::list(&open)));
        open = still.column(session).await?;
    }
    Ok(seq)
}
