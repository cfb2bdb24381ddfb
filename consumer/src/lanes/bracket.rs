//! Beginning and ending a transaction that users' code runs in, so that it commits whole or not at all.
//!
//! On MySQL a procedure's `COMMIT`, or any DDL, would commit the inbox rows of messages that are yet to be handled.
//! So there it is an XA transaction, committed in one phase, in which the server refuses those statements.

use std::time::Duration;

use evenkeel_store::{Database, Dialect, Executor, Result, Session, Tx, sql};

use super::Lanes;
use crate::Isolation;

const BATCH_LOCK_WAIT: Duration = Duration::from_millis(20);

pub(super) struct Bracket {
    /// On MySQL, the name of the transaction, and of a lock by which its connection can be found.
    name: String,
}

impl Bracket {
    pub(super) fn new() -> Self {
        Self { name: format!("'evenkeel-{:032x}'", fastrand::u128(..)) }
    }

    /// A message that is `alone` may wait for locks. A batch, which holds many, gives up soon.
    pub(super) async fn begin<'s>(
        &self,
        session: &'s mut Session,
        lanes: &Lanes,
        alone: bool,
        deadline: Duration,
    ) -> Result<Tx<'s>> {
        let isolation = match lanes.setup.isolation {
            Isolation::ReadCommitted => "READ COMMITTED",
            Isolation::RepeatableRead => "REPEATABLE READ",
            Isolation::Serializable => "SERIALIZABLE",
        };
        // The server's own limit ends a statement that we have stopped waiting for, and frees its locks.
        let (limit, name) = (deadline + Duration::from_millis(500), &self.name);
        let statements = match session.dialect() {
            Dialect::Postgres => {
                format!(
                    "BEGIN ISOLATION LEVEL {isolation}; SET LOCAL statement_timeout = {}",
                    limit.as_millis()
                )
            }
            Dialect::MySql => format!(
                "DO GET_LOCK({name}, 0); SET TRANSACTION ISOLATION LEVEL {isolation}; XA START {name}; SAVEPOINT evenkeel"
            ),
            Dialect::Sqlite => "BEGIN IMMEDIATE; SAVEPOINT evenkeel".into(),
        };
        let lock_wait = if alone { limit } else { BATCH_LOCK_WAIT };
        session.begin_limited(&statements, lock_wait, lanes.for_handlers.patience()).await
    }

    /// MySQL and SQLite roll a whole transaction back on some errors, and would let it go on as a new one.
    pub(super) async fn ensure_whole(&self, tx: &mut Tx<'_>) -> Result<()> {
        match tx.dialect() {
            Dialect::Postgres => Ok(()),
            _ => sql("RELEASE SAVEPOINT evenkeel").script(tx).await,
        }
    }

    pub(super) async fn commit(&self, mut tx: Tx<'_>) -> Result<()> {
        if tx.dialect() == Dialect::MySql {
            let name = &self.name;
            sql(format!("XA END {name}; XA COMMIT {name} ONE PHASE; DO RELEASE_LOCK({name})"))
                .script(&mut tx)
                .await?;
        }
        tx.commit().await
    }

    pub(super) async fn rollback(&self, mut tx: Tx<'_>) -> Result<()> {
        if tx.dialect() == Dialect::MySql {
            let name = &self.name;
            // This fails after a deadlock, which has ended it already.
            let _ = sql(format!("XA END {name}")).script(&mut tx).await;
            sql(format!("XA ROLLBACK {name}; DO RELEASE_LOCK({name})")).script(&mut tx).await?;
        }
        tx.rollback().await
    }

    /// Stops what still runs for a connection that we have closed. MySQL has no time limit for writes.
    pub(super) async fn abandon(&self, database: &Database) -> Result<()> {
        if database.dialect() == Dialect::MySql {
            let mut session = database.session().await?;
            let holder =
                sql(format!("SELECT CAST(IS_USED_LOCK({}) AS SIGNED)", self.name)).row(&mut session).await?;
            if let Some(connection) = holder.get::<Option<i64>>(0)? {
                // It may have ended by itself just now.
                let _ = sql(format!("KILL {connection}")).script(&mut session).await;
            }
        }
        Ok(())
    }
}
