//! Reading the log on MySQL and MariaDB.
//!
//! A row can commit after one with a higher `seq`, and there are no snapshot functions to tell. So a reader
//! stamps the committed rows that it finds with the next batch number, and the log's order is (batch, seq).
//! Until then a row's batch is -1.

use evenkeel_store::{Result, Session, Sql, Tx, Value, sql};

use super::Page;

const STAMP_ROWS: usize = 20_000;
/// So many consecutive numbers are cheaper to stamp as a range than in a list.
const LONG_RUN: usize = 100;

pub(super) const FIRST_UNPASSED: &str = "
    SELECT CASE WHEN s.last_batch IS NOT NULL THEN LEAST(
        COALESCE((SELECT min(seq) FROM evenkeel_outbox WHERE batch = -1), (SELECT max(seq) FROM evenkeel_outbox)),
        COALESCE((SELECT min(seq + 0) FROM evenkeel_outbox FORCE INDEX (by_batch) WHERE batch >= s.last_batch), 0x7fffffffffffffff + 0)
    ) END
    FROM (SELECT min(last_batch) AS last_batch FROM evenkeel_subscriptions) s";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    batch: i64,
    seq: i64,
}

impl Position {
    /// Rows that have no stamp yet come after it, however old they are.
    pub(super) async fn end(session: &mut Session) -> Result<Self> {
        Ok(Self {
            batch: sql("SELECT last_batch FROM evenkeel_log").row(session).await?.get(0)?,
            seq: i64::MAX,
        })
    }

    pub(super) async fn load(tx: &mut Tx<'_>, subscription: &str) -> Result<Self> {
        let stored = sql("SELECT last_batch, last_seq FROM evenkeel_subscriptions WHERE name = $1");
        let row = stored.bind(subscription).row(tx).await?;
        Ok(Self { batch: row.get(0)?, seq: row.get(1)? })
    }

    pub(super) fn update(&self) -> Sql<'_> {
        sql("UPDATE evenkeel_subscriptions SET last_batch = $1, last_seq = $2 WHERE TRUE")
            .bind(self.batch)
            .bind(self.seq)
    }

    pub(super) async fn read(&mut self, session: &mut Session, page: &mut Page<'_>) -> Result<()> {
        let (stamped, unstamped) = self.waiting(session).await?;
        if !stamped {
            if !unstamped {
                return Ok(());
            }
            stamp(session).await?;
        }
        let columns = page.columns();
        let rows = sql(format!(
            "SELECT {columns} FROM evenkeel_outbox FORCE INDEX (by_batch)
             WHERE batch = $1 AND seq > $2 OR batch > $1 ORDER BY batch, seq LIMIT $3"
        ));
        if let Some(seq) = page.fill(rows.bind(self.batch).bind(self.seq).bind(page.room()), session).await? {
            let batch = sql("SELECT batch FROM evenkeel_outbox WHERE seq = $1")
                .bind(seq)
                .row(session)
                .await?
                .get(0)?;
            *self = Self { batch, seq };
        }
        Ok(())
    }

    /// Whether there are stamped rows after this position, and if not, whether there are any to stamp.
    async fn waiting(&self, session: &mut Session) -> Result<(bool, bool)> {
        let found = sql("SELECT CASE
             WHEN (SELECT seq FROM evenkeel_outbox FORCE INDEX (by_batch)
                   WHERE batch = $1 AND seq > $2 OR batch > $1 LIMIT 1) IS NOT NULL THEN 1
             WHEN (SELECT seq FROM evenkeel_outbox FORCE INDEX (by_batch) WHERE batch = -1 LIMIT 1) IS NOT NULL THEN 2
             ELSE 0 END");
        let found: i64 = found.bind(self.batch).bind(self.seq).row(session).await?.get(0)?;
        Ok((found == 1, found == 2))
    }
}

/// Its commit also puts the rows on disk before they are published.
async fn stamp(session: &mut Session) -> Result<()> {
    let mut tx = session.begin().await?;
    let batch: i64 =
        sql("SELECT last_batch + 1 FROM evenkeel_log {for update}").row(&mut tx).await?.get(0)?;
    // This read takes no locks and the updates go by primary key, so none meets a writer's open rows.
    let committed: Vec<i64> = sql(format!(
        "SELECT seq FROM evenkeel_outbox FORCE INDEX (by_batch) WHERE batch = -1 ORDER BY batch, seq LIMIT {STAMP_ROWS}"
    ))
    .column(&mut tx)
    .await?;
    let stamped = sql("UPDATE evenkeel_log SET last_batch = $1, highest_seq = GREATEST(highest_seq, $2)");
    stamped.bind(batch).bind(committed.last().copied().unwrap_or(0)).execute(&mut tx).await?;
    let update = sql("UPDATE evenkeel_outbox FORCE INDEX (PRIMARY) SET batch = $1").bind(batch);
    let mut scattered = Vec::new();
    for run in committed.chunk_by(|a, b| a + 1 == *b) {
        if run.len() < LONG_RUN {
            scattered.extend_from_slice(run);
            continue;
        }
        // The limit ends the scan on the last row, where a bound alone would have it look at the next.
        let range = update.clone().push("WHERE seq BETWEEN $2 AND $3 ORDER BY seq LIMIT $4");
        range.bind(run[0]).bind(run[run.len() - 1]).bind(run.len()).execute(&mut tx).await?;
    }
    if !scattered.is_empty() {
        update.push("WHERE seq = ANY($2)").bind(Value::list(scattered)).execute(&mut tx).await?;
    }
    tx.commit().await
}
