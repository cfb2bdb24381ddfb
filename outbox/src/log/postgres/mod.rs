//! Reading the log on PostgreSQL.
//!
//! A row can commit after one with a higher `seq`, so `seq` alone is no cursor. A *mark* is a snapshot with the
//! highest `seq` given out when it was taken, and a *batch* is the rows that are visible in one mark and not in the
//! one before, in `seq` order. That is first the rows of *late* transactions, which took their numbers before the
//! earlier mark and committed after it, and then all visible rows between the two marks' numbers.
//!
//! An open transaction thus holds up nothing, and a row that was committed before another was written comes first.
//!
//! No message may outlive its transaction, so a mark is made durable before its rows are handed on.

mod restore;

use evenkeel_store::{Cause, Error, Result, Session, Sql, Tx, Value, sql};

use super::Page;

/// The limit is hidden from the planner, which for a high one would read the whole log.
pub(super) const FIRST_UNPASSED: &str = "
    SELECT min(least(greatest(s.done_seq, s.floor_seq) + 1, (
        SELECT min(seq) FROM (
            SELECT seq FROM evenkeel_outbox
            WHERE txid >= pg_snapshot_xmin(s.done_snapshot) AND seq + 0 > s.floor_seq AND s.done_seq > s.floor_seq
            ORDER BY txid LIMIT (SELECT $1)
        ) recent
    )))
    FROM evenkeel_subscriptions s";

const LAST_SEQ: &str = "coalesce(pg_sequence_last_value('evenkeel_outbox_seq'), 0)";

/// Whether all that a statement sees is durable already. It mostly is: a commit shows only once it is on disk,
/// unless its writer asked not to wait.
const ALL_FLUSHED: &str = "current_setting('synchronous_standby_names') = ''
                           AND pg_current_wal_insert_lsn() <= pg_current_wal_flush_lsn()";

#[derive(Clone, Debug, PartialEq, Eq)]
struct Mark {
    snapshot: String,
    seq: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    floor: i64,
    done: Mark,
    open: Mark,
    /// The last row read of the batch between `done` and `open`.
    last: i64,
    restored: bool,
}

/// What a reader knows beyond its stored position.
#[derive(Default)]
pub(super) struct Progress {
    /// The late transactions of the open batch that may have unread rows, once they are listed.
    late: Option<Vec<i64>>,
    /// The latest snapshot that was looked into.
    seen: String,
    /// After a restore, the last `seq` that may belong to the old cluster.
    restored_until: Option<i64>,
    /// Set if the server refuses to show its WAL positions, as a managed one may.
    wal_hidden: bool,
}

impl Progress {
    /// A mark of the present, and whether it is known to be durable.
    async fn mark(&mut self, session: &mut Session) -> Result<(Mark, bool)> {
        loop {
            let flushed = if self.wal_hidden { "FALSE" } else { ALL_FLUSHED };
            let now = sql(format!("SELECT pg_current_snapshot()::text, {LAST_SEQ}, ({flushed})::int"));
            match now.row(session).await {
                Ok(row) => {
                    return Ok((Mark { snapshot: row.get(0)?, seq: row.get(1)? }, row.get::<i64>(2)? == 1));
                }
                Err(error) if error.cause() != Cause::Outage && !self.wal_hidden => self.wal_hidden = true,
                Err(error) => return Err(error),
            }
        }
    }
}

impl Position {
    pub(super) async fn end(session: &mut Session) -> Result<Self> {
        let row = sql(format!("SELECT pg_current_snapshot()::text, {LAST_SEQ}")).row(session).await?;
        let mark = Mark { snapshot: row.get(0)?, seq: row.get(1)? };
        Ok(Self { floor: 0, done: mark.clone(), open: mark, last: 0, restored: false })
    }

    pub(super) async fn load(tx: &mut Tx<'_>, subscription: &str) -> Result<Self> {
        // A row's `xmin` survives freezing and rewriting, and changes only when it is inserted anew.
        // A subscription that has never saved its position asks the log's own row.
        let row = sql(format!(
            "SELECT floor_seq, done_snapshot::text, done_seq, open_snapshot::text, open_seq, last_seq,
                    coalesce(s.written_as <> s.xmin || '/' || s.tableoid, l.written_as <> l.xmin || '/' || l.tableoid)::int,
                    greatest(open_seq, floor_seq, (SELECT max(seq) FROM evenkeel_outbox)), {LAST_SEQ}
             FROM evenkeel_subscriptions s, evenkeel_log l WHERE name = $1"
        ));
        let row = row.bind(subscription).row(tx).await?;
        let (used, given_out): (i64, i64) = (row.get(7)?, row.get(8)?);
        if given_out < used {
            return Err(Error::Setup(format!(
                "the outbox's sequence is at {given_out}, behind the {used} already used, as after logical replication: \
                 before anything is enqueued, run `SELECT setval('evenkeel_outbox_seq', {used})` as the tables' owner"
            )));
        }
        Ok(Self {
            floor: row.get(0)?,
            done: Mark { snapshot: row.get(1)?, seq: row.get(2)? },
            open: Mark { snapshot: row.get(3)?, seq: row.get(4)? },
            last: row.get(5)?,
            restored: row.get::<i64>(6)? == 1,
        })
    }

    pub(super) fn update(&self) -> Sql<'_> {
        sql("UPDATE evenkeel_subscriptions
             SET floor_seq = $1, done_snapshot = $2::pg_snapshot, done_seq = $3,
                 open_snapshot = $4::pg_snapshot, open_seq = $5, last_seq = $6,
                 written_as = CASE WHEN $7 = 1 THEN 'restored' ELSE pg_current_xact_id()::xid || '/' || tableoid END
             WHERE TRUE")
        .bind(self.floor)
        .bind(&self.done.snapshot)
        .bind(self.done.seq)
        .bind(&self.open.snapshot)
        .bind(self.open.seq)
        .bind(self.last)
        .bind(i64::from(self.restored))
    }

    pub(super) async fn read(
        &mut self,
        progress: &mut Progress,
        session: &mut Session,
        page: &mut Page<'_>,
    ) -> Result<()> {
        if self.restored {
            self.read_restored(progress, session, page).await?;
            if page.is_full() {
                return Ok(());
            }
        }
        let mut durable = false;
        if self.open == self.done {
            let mark;
            (mark, durable) = progress.mark(session).await?;
            if mark.snapshot == progress.seen {
                return Ok(());
            }
            progress.seen.clone_from(&mark.snapshot);
            self.open = mark;
        }
        let mut tx = session.begin().await?;
        let late = match &mut progress.late {
            Some(late) => late,
            unlisted => {
                let late = self.late_transactions(&mut tx).await?;
                if late.is_empty() && self.open.seq == self.done.seq {
                    // Only other tables were written. This mark may not be durable, so the old one stays.
                    self.open = self.done.clone();
                    return tx.commit().await;
                }
                if !durable {
                    make_durable(&mut tx).await?;
                }
                unlisted.insert(late)
            }
        };
        if !late.is_empty() {
            self.last = page.fill(self.late_rows(late, page), &mut tx).await?.unwrap_or(self.last);
        }
        if !page.is_full() {
            late.clear();
            self.last = page.fill(self.new_rows(page), &mut tx).await?.unwrap_or(self.last);
        }
        tx.commit().await?;
        if !page.is_full() {
            (self.done, self.last, progress.late) = (self.open.clone(), 0, None);
        }
        Ok(())
    }

    /// Those that were open at the earlier mark, and those that had a number by then and no id within it.
    async fn late_transactions(&self, tx: &mut Tx<'_>) -> Result<Vec<i64>> {
        // `seq + 0` keeps the planner off the index on `seq`, which would read the whole log.
        sql("SELECT txid::text::bigint FROM (
                 SELECT pg_snapshot_xip($1::pg_snapshot) AS txid
                 UNION
                 SELECT txid FROM evenkeel_outbox
                 WHERE txid >= (SELECT pg_snapshot_xmax($1::pg_snapshot))
                   AND txid < (SELECT pg_snapshot_xmax($2::pg_snapshot))
                   AND seq + 0 <= $3 AND seq + 0 > $4 AND $3 > $4
             ) candidates
             WHERE pg_visible_in_snapshot(txid, $2::pg_snapshot)")
        .bind(&self.done.snapshot)
        .bind(&self.open.snapshot)
        .bind(self.done.seq)
        .bind(self.floor)
        .patient()
        .column(tx)
        .await
    }

    fn late_rows(&self, late: &[i64], page: &Page<'_>) -> Sql<'_> {
        let columns = page.columns();
        // A range on `txid`, not an equality, leaves the index on (txid, seq) as the only one that gives this order.
        sql(format!(
            "SELECT o.* FROM (SELECT unnest($1)::text::xid8 AS id) late, LATERAL (
                 SELECT {columns} FROM evenkeel_outbox
                 WHERE txid >= late.id AND txid <= late.id AND (txid, seq) > (late.id, $2) AND (txid, seq) <= (late.id, $3)
                 ORDER BY txid, seq LIMIT $4
             ) o
             ORDER BY o.seq LIMIT $4"
        ))
        .bind(Value::list(late.iter().copied()))
        .bind(self.last.max(self.floor))
        .bind(self.done.seq)
        .bind(page.room())
    }

    fn new_rows(&self, page: &Page<'_>) -> Sql<'_> {
        let columns = page.columns();
        sql(format!(
            "SELECT {columns} FROM evenkeel_outbox
             WHERE seq > $1 AND seq <= $2 AND pg_visible_in_snapshot(txid, (SELECT $3::pg_snapshot))
             ORDER BY seq LIMIT $4"
        ))
        .bind(self.last.max(self.done.seq))
        .bind(self.open.seq)
        .bind(&self.open.snapshot)
        .bind(page.room())
        .patient()
    }
}

/// Makes this transaction's commit wait until all before it is on disk and on the synchronous standbys, so that
/// no published message can lose its transaction. If that wait is cancelled, the commit fails.
/// A row lock is the cheapest write: it leaves no dead row.
async fn make_durable(tx: &mut Tx<'_>) -> Result<()> {
    sql("SELECT FROM evenkeel_log FOR KEY SHARE").execute(tx).await.map(drop)
}
