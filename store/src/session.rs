//! Our own connections and transactions. Both are safe to cancel at any point: a connection is reused only
//! if its last call and its last transaction ran to their end.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use sqlx::{AssertSqlSafe, Connection as _};
use tokio::sync::OwnedSemaphorePermit;

use crate::{Cause, Connection, Database, Dialect, Error, Result, Schema, sql, standby};

/// sqlx sets no keepalive, so without a deadline a call over a dead link would wait for ever.
pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

/// A connection that is ours alone.
pub(crate) struct Owned {
    driver: Driver,
    /// SQLite runs a statement on a thread that outlives the connection, and stops it once this is gone.
    _wanted: Arc<()>,
    /// While this is false, SQLite turns a commit into a rollback.
    may_commit: Arc<AtomicBool>,
}

impl Owned {
    pub(crate) async fn new(
        #[allow(unused_mut, reason = "only SQLite changes it")] mut driver: Driver,
    ) -> sqlx::Result<Self> {
        let wanted = Arc::new(());
        let may_commit = Arc::new(AtomicBool::new(true));
        #[cfg(feature = "sqlite")]
        #[allow(irrefutable_let_patterns, reason = "it may be the only driver")]
        if let Driver::Sqlite(connection) = &mut driver {
            let wanted = Arc::downgrade(&wanted);
            let may_commit = may_commit.clone();
            let mut handle = connection.lock_handle().await?;
            handle.set_progress_handler(10_000, move || wanted.strong_count() > 0);
            handle.set_commit_hook(move || may_commit.load(Ordering::SeqCst));
        }
        Ok(Self { driver, _wanted: wanted, may_commit })
    }
}

pub(crate) enum Driver {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::PgConnection),
    #[cfg(feature = "mysql")]
    MySql(sqlx::MySqlConnection),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::SqliteConnection),
}

enum Open<'s> {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::Transaction<'s, sqlx::Postgres>),
    #[cfg(feature = "mysql")]
    MySql(sqlx::Transaction<'s, sqlx::MySql>),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::Transaction<'s, sqlx::Sqlite>),
}

/// How a transaction was begun. sqlx must count one as open, since users' code asks it that, and nests its own in it.
enum Begun<'s> {
    ByDriver(Open<'s>),
    /// On a connection where sqlx still counts an earlier one; see [`Tx::ended`].
    ByStatement(Connection<'s>),
}

/// Whatever a statement can run on.
pub trait Executor: Send {
    /// Lends its connection.
    fn link(&mut self) -> Link<'_>;

    /// The kind of database behind it.
    fn dialect(&mut self) -> Dialect {
        self.link().connection.dialect()
    }
}

/// A borrowed connection, and where evenkeel's tables are on it.
pub struct Link<'c> {
    pub(crate) connection: Connection<'c>,
    pub(crate) schema: Option<&'c Schema>,
    /// The calls and transactions that began and did not end cleanly. `None` on a user's connection.
    pub(crate) unfinished: Option<&'c mut u32>,
}

impl<'c> Link<'c> {
    /// A user's connection. Calls on it have no deadline: its owner decides how long to wait.
    pub fn borrowed(connection: Connection<'c>, schema: Option<&'c Schema>) -> Self {
        Self { connection, schema, unfinished: None }
    }
}

impl Executor for Link<'_> {
    fn link(&mut self) -> Link<'_> {
        Link {
            connection: self.connection.reborrow(),
            schema: self.schema,
            unfinished: self.unfinished.as_deref_mut(),
        }
    }
}

/// Runs a call on a connection of ours under a deadline, and keeps count of whether it ended cleanly.
pub(crate) async fn guarded<T>(
    unfinished: Option<&mut u32>,
    deadline: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(unfinished) = unfinished else { return call.await };
    *unfinished += 1;
    let result = tokio::time::timeout(deadline, call).await.map_err(|_| {
        Error::Unavailable(format!("the database did not answer in {} s", deadline.as_secs()))
    })?;
    if !result.as_ref().is_err_and(|error| error.cause() == Cause::Outage) {
        *unfinished -= 1;
    }
    result
}

/// A connection of our own. Statements on it commit one by one.
pub struct Session {
    database: Database,
    connection: Option<Owned>,
    unfinished: u32,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Session {
    pub(crate) fn new(database: Database, connection: Owned, permit: Option<OwnedSemaphorePermit>) -> Self {
        Self { database, connection: Some(connection), unfinished: 0, _permit: permit }
    }

    pub(crate) fn database(&self) -> &Database {
        &self.database
    }

    /// Begins a durable READ COMMITTED transaction for our own statements.
    pub async fn begin(&mut self) -> Result<Tx<'_>> {
        let statement = match self.database.dialect() {
            // Our tables go from empty to huge faster than statistics follow, and every query has its index.
            Dialect::Postgres => format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED;
                 SET LOCAL synchronous_commit = on;
                 SET LOCAL client_min_messages = warning;
                 SET LOCAL idle_in_transaction_session_timeout = {};
                 SET LOCAL enable_seqscan = off;
                 SET LOCAL enable_bitmapscan = off;
                 SET LOCAL jit = off;
                 SET LOCAL plan_cache_mode = force_generic_plan",
                self.database.patience().as_millis()
            ),
            Dialect::MySql => "START TRANSACTION".into(),
            Dialect::Sqlite => "BEGIN IMMEDIATE".into(),
        };
        let hears_warnings = self.database.dialect() == Dialect::Postgres;
        Ok(Tx { hears_warnings, ..self.begin_with(statement).await? })
    }

    /// Begins a transaction with these statements.
    pub async fn begin_with(&mut self, statement: String) -> Result<Tx<'_>> {
        let Self { database, connection, unfinished, .. } = self;
        let Owned { driver, may_commit, .. } = connection.as_mut().expect("it is taken only on drop");
        *unfinished += 1;
        let statement = AssertSqlSafe(statement);
        let begin = async {
            Ok(if each_driver!(&*driver, Driver(typed) => typed.is_in_transaction()) {
                Begun::ByStatement(each_driver!(driver, Driver(typed) => Connection: {
                    sqlx::Executor::execute(&mut *typed, statement).await?;
                    typed
                }))
            } else {
                Begun::ByDriver(
                    each_driver!(driver, Driver(typed) => Open: typed.begin_with(statement).await?),
                )
            })
        };
        let begun = guarded(Some(&mut *unfinished), DEADLINE, begin).await?;
        Ok(Tx { begun, schema: database.schema(), unfinished, may_commit, hears_warnings: false })
    }

    /// Closes the connection on drop, for when it carries settings or locks of its own.
    pub(crate) fn discard_on_drop(&mut self) {
        self.unfinished += 1;
    }
}

impl Executor for Session {
    fn link(&mut self) -> Link<'_> {
        let connection = self.connection.as_mut().expect("it is taken only on drop");
        Link {
            connection: each_driver!(&mut connection.driver, Driver(typed) => Connection: typed),
            schema: self.database.schema(),
            unfinished: Some(&mut self.unfinished),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().filter(|_| self.unfinished == 0) {
            self.database.keep(connection);
        }
    }
}

/// A transaction of our own. If it is dropped unfinished, its session closes the connection.
pub struct Tx<'s> {
    begun: Begun<'s>,
    schema: Option<&'s Schema>,
    unfinished: &'s mut u32,
    may_commit: &'s AtomicBool,
    /// Not where users' statements run, whose triggers may warn as they like.
    hears_warnings: bool,
}

impl Tx<'_> {
    /// The connection, for a user's code.
    pub fn connection(&mut self) -> Connection<'_> {
        self.link().connection
    }

    /// Commits. After an outage error it may or may not have.
    pub async fn commit(self) -> Result<()> {
        let commit = async {
            match self.begun {
                Begun::ByDriver(open) => Ok(each_driver!(open, Open(tx) => tx.commit().await)?),
                Begun::ByStatement(connection) => {
                    sql("COMMIT").script(&mut Link::borrowed(connection, None)).await
                }
            }
        };
        let commit =
            async { if self.hears_warnings { standby::awaited(commit).await } else { commit.await } };
        guarded(Some(&mut *self.unfinished), DEADLINE, commit).await?;
        *self.unfinished -= 1;
        Ok(())
    }

    /// Rolls back.
    pub async fn rollback(self) -> Result<()> {
        let rollback = async {
            match self.begun {
                Begun::ByDriver(open) => Ok(each_driver!(open, Open(tx) => tx.rollback().await)?),
                Begun::ByStatement(connection) => {
                    sql("ROLLBACK").script(&mut Link::borrowed(connection, None)).await
                }
            }
        };
        guarded(Some(&mut *self.unfinished), DEADLINE, rollback).await?;
        *self.unfinished -= 1;
        Ok(())
    }

    /// Says whether SQLite's commit hook lets commits through.
    pub(crate) fn allow_commits(&self, allowed: bool) {
        self.may_commit.store(allowed, Ordering::SeqCst);
    }

    /// Notes that a statement has ended it. sqlx goes on counting it, since telling sqlx would cost a round trip.
    pub(crate) fn ended(self) {
        self.allow_commits(true);
        std::mem::forget(self.begun);
        *self.unfinished -= 1;
    }
}

impl Executor for Tx<'_> {
    fn link(&mut self) -> Link<'_> {
        let connection = match &mut self.begun {
            Begun::ByDriver(open) => each_driver!(open, Open(tx) => Connection: &mut **tx),
            Begun::ByStatement(connection) => connection.reborrow(),
        };
        Link { connection, schema: self.schema, unfinished: Some(self.unfinished) }
    }
}
