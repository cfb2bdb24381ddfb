//! A transaction of ours in which users' code runs. Its writes must commit together with our own row, such as the
//! inbox's, or not at all, so the server is made to refuse a commit by that code:
//!
//! - On MySQL it is an XA transaction, in which `COMMIT`, `ROLLBACK` and DDL are errors, also in a procedure.
//! - On PostgreSQL it has a `WITH HOLD` cursor over a query that fails. A commit must first run such a query, so
//!   every commit fails but ours, which closes the cursor.
//! - On SQLite a commit hook turns every commit but ours into a rollback.
//!
//! The code may still lose the transaction, by a `ROLLBACK` or by ignoring an error, and go on. A savepoint shows that,
//! since it is gone with the transaction.
//!
//! Two things cannot be refused: on PostgreSQL what the code writes after it has lost the transaction, and on MySQL
//! what it writes to a table with no transactions. Both end in an [`Error::NotRolledBack`], after which only a person
//! may have the code run again.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use jiff::civil::DateTime;
use sqlx::error::DatabaseError;

use crate::{
    Cause, Database, Dialect, Error, Executor, Link, Result, Session, Sql, Tx, Value,
    defaults::{RESTORE_ZONE, localize_arguments},
    sql,
};

/// The setting that the cursor's query asks for, which no server has.
const MISSING_SETTING: &str = "evenkeel_refuses_this_commit";
/// PostgreSQL's codes for a statement outside any transaction, and for an unknown savepoint.
const NO_SAVEPOINT: [&str; 2] = ["25P01", "3B001"];
const FAILED_TRANSACTION: &str = "25P02";
/// MySQL's warning that a rollback has left changes standing.
const INCOMPLETE_ROLLBACK: i64 = 1196;

/// How a [`UserTransaction`] begins.
#[derive(Clone, Copy, Debug, Default)]
pub struct TransactionOptions<'a> {
    /// As in `SET TRANSACTION`, such as `ISOLATION LEVEL SERIALIZABLE`. SQLite has none.
    pub characteristics: Option<&'a str>,
    /// The longest wait for a lock.
    pub lock_wait: Duration,
    /// How long it may sit idle before the server ends it. By default, the database's patience.
    pub idle: Option<Duration>,
    /// How long PostgreSQL lets a statement run.
    pub statement_timeout: Option<Duration>,
    /// Its name, if it is a branch of a two-phase commit.
    pub xid: Option<&'a str>,
}

/// A durable transaction for users' code, which that code cannot commit. It derefs to a [`Tx`] for our own statements.
pub struct UserTransaction<'s> {
    tx: Tx<'s>,
    /// Quoted. On MySQL it also names a lock, by which the connection can be found.
    name: String,
}

impl<'s> UserTransaction<'s> {
    /// Begins one, in one round trip, on a session of [`Database::for_handlers`].
    pub async fn begin(session: &'s mut Session, options: TransactionOptions<'_>) -> Result<Self> {
        let name = match options.xid {
            Some(xid) => format!("'{xid}'"),
            None => format!("'evenkeel-{:032x}'", fastrand::u128(..)),
        };
        let patience = session.database().patience();
        let begin = match session.dialect() {
            Dialect::Postgres => begin_on_postgres(options, patience),
            Dialect::MySql => begin_on_mysql(options, patience, &name),
            Dialect::Sqlite => "BEGIN IMMEDIATE".into(),
        };
        let tx = session.begin_with(format!("{begin}; SAVEPOINT evenkeel")).await?;
        tx.allow_commits(false);
        Ok(Self { tx, name })
    }

    /// Fails if the code has lost the transaction. Call it before any write of ours that follows the code, which
    /// could otherwise commit alone. A commit checks this by itself.
    pub async fn ensure_open(&mut self) -> Result<()> {
        self.run("RELEASE SAVEPOINT evenkeel; SAVEPOINT evenkeel").await
    }

    /// Commits, in one round trip. After an outage error it may or may not have. After any other it is rolled back,
    /// as by [`rollback`](Self::rollback).
    pub async fn commit(mut self) -> Result<()> {
        let commit = match self.dialect() {
            Dialect::MySql => format!("XA COMMIT {} ONE PHASE", self.name),
            _ => "COMMIT".into(),
        };
        self.conclude(&commit).await.map(|this| this.tx.ended())
    }

    /// Prepares a branch of a two-phase commit. It fails as a commit does.
    pub async fn prepare(mut self) -> Result<PreparedTransaction<'s>> {
        let prepare = self.dialect().pick("PREPARE TRANSACTION", "XA PREPARE", "");
        let prepare = format!("{prepare} {}", self.name);
        self.conclude(&prepare).await.map(|this| PreparedTransaction(this.tx))
    }

    async fn conclude(mut self, statement: &str) -> Result<Self> {
        let lift_refusal = match self.dialect() {
            Dialect::Postgres => "CLOSE evenkeel;".into(),
            Dialect::MySql => format!("DO RELEASE_LOCK({0}); XA END {0};", self.name),
            Dialect::Sqlite => String::new(),
        };
        self.tx.allow_commits(true);
        let error = match self.run(&format!("RELEASE SAVEPOINT evenkeel; {lift_refusal} {statement}")).await {
            Ok(()) => return Ok(self),
            Err(error) if error.cause() == Cause::Outage => return Err(error),
            Err(error) => error,
        };
        // On PostgreSQL any other error came after the savepoint was released, so the transaction was still ours.
        let was_intact = self.dialect() == Dialect::Postgres
            && !has_code(&error, &NO_SAVEPOINT)
            && !has_code(&error, &[FAILED_TRANSACTION]);
        match if was_intact { self.end_with("ROLLBACK").await } else { self.rollback().await } {
            Err(incomplete @ Error::NotRolledBack(_)) => Err(incomplete),
            _ => Err(error),
        }
    }

    /// Rolls back. `Ok` means that nothing of the code's remains, and an [`Error::NotRolledBack`] that something may.
    pub async fn rollback(mut self) -> Result<()> {
        match self.dialect() {
            Dialect::Postgres => match self.end_with("ROLLBACK TO SAVEPOINT evenkeel; ROLLBACK").await {
                Err(error) if has_code(&error, &NO_SAVEPOINT) => Err(Error::NotRolledBack(
                    "the code ended evenkeel's transaction, so what ran after that may have taken effect"
                        .into(),
                )),
                ended => ended,
            },
            Dialect::MySql => self.rollback_on_mysql().await,
            // The savepoint begins a transaction if none is left, where a rollback would be an error.
            Dialect::Sqlite => self.end_with("SAVEPOINT evenkeel; ROLLBACK").await,
        }
    }

    async fn rollback_on_mysql(mut self) -> Result<()> {
        let name = self.name.clone();
        // After a deadlock the server has rolled back already, and has warned along with that error.
        let mut warnings = sql("SHOW WARNINGS").unprepared_rows(&mut self.tx).await?;
        // This then fails.
        let _ = self.run(&format!("XA END {name}")).await;
        let rollback = sql(format!("XA ROLLBACK {name}; SHOW WARNINGS; DO RELEASE_LOCK({name})"));
        warnings.extend(rollback.verbatim().unprepared_rows(&mut self.tx).await?);
        if warnings.iter().any(|warning| warning.get::<i64>(1).is_ok_and(|code| code == INCOMPLETE_ROLLBACK))
        {
            return Err(Error::NotRolledBack(
                "the code wrote to a table that cannot roll back, such as a MyISAM or MEMORY one, so it may have \
                 taken effect; convert that table to InnoDB"
                    .into(),
            ));
        }
        self.tx.ended();
        Ok(())
    }

    /// Gives it up while a statement may still be running. Drop its session next, which closes the connection.
    pub fn abandon(self) -> AbandonedTransaction {
        AbandonedTransaction { name: self.name }
    }

    async fn end_with(mut self, script: &str) -> Result<()> {
        self.run(script).await.map(|()| self.tx.ended())
    }

    async fn run(&mut self, script: &str) -> Result<()> {
        sql(script).verbatim().script(&mut self.tx).await
    }
}

fn begin_on_postgres(options: TransactionOptions<'_>, patience: Duration) -> String {
    let limit =
        |setting, limit: Duration| format!("SET LOCAL {setting} = {}", limit.as_millis().clamp(1, 1 << 30));
    let mut statements = vec![
        format!("BEGIN {}", options.characteristics.unwrap_or_default()),
        "SET LOCAL synchronous_commit = on".into(),
        Dialect::Postgres.lock_limit(options.lock_wait),
        limit("idle_in_transaction_session_timeout", options.idle.unwrap_or(patience)),
    ];
    statements.extend(options.statement_timeout.map(|timeout| limit("statement_timeout", timeout)));
    statements
        .push(format!("DECLARE evenkeel CURSOR WITH HOLD FOR SELECT current_setting('{MISSING_SETTING}')"));
    statements.join("; ")
}

fn begin_on_mysql(options: TransactionOptions<'_>, patience: Duration, name: &str) -> String {
    // The idle limit also holds between transactions, so it must outlast the time for which we keep a connection.
    let idle = options.idle.map_or(0, |idle| idle.as_secs().min(1 << 20) + 1).max(patience.as_secs());
    // A prepared branch is finished outside any transaction.
    let autocommit = u8::from(options.xid.is_some());
    let mut statements = vec![
        Dialect::MySql.lock_limit(options.lock_wait),
        format!("SET wait_timeout = {idle}, autocommit = {autocommit}, {RESTORE_ZONE}"),
        format!("DO GET_LOCK({name}, 0)"),
    ];
    statements.extend(options.characteristics.map(|it| format!("SET TRANSACTION {it}")));
    statements.push(format!("XA START {name}"));
    statements.join("; ")
}

fn has_code(error: &Error, codes: &[&str]) -> bool {
    let Error::Database(sqlx::Error::Database(refusal)) = error else { return false };
    refusal.code().is_some_and(|code| codes.contains(&&*code))
}

/// Like [`run_statement_as_given`], for values from a comparison, whose times are in UTC.
pub async fn run_statement(on: &mut impl Executor, text: &str, mut values: Vec<Value<'_>>) -> Result<u64> {
    let times = values.iter_mut().enumerate().filter_map(|(index, value)| match value {
        Value::Text(Some(text)) if DateTime::strptime("%F %T%.f", &**text).is_ok() => {
            Some((index, text.to_mut()))
        }
        _ => None,
    });
    let times = times.collect();
    localize_arguments(on, text, times).await?;
    run_statement_as_given(on, text, values).await
}

/// Runs a user's statement within a [`UserTransaction`], and counts the rows that it changed.
///
/// A procedure on MySQL can catch the refusal of its own `START TRANSACTION` or `COMMIT`, and return as if it had done
/// its work. The server counts such statements even when it refuses them, and that is then an error here.
pub async fn run_statement_as_given(
    on: &mut impl Executor,
    text: &str,
    values: Vec<Value<'_>>,
) -> Result<u64> {
    let statement = values.into_iter().fold(sql(text).verbatim().patient(), Sql::bind);
    let calls = || {
        text.split(|it: char| !it.is_alphanumeric() && it != '_')
            .any(|word| word.eq_ignore_ascii_case("call"))
    };
    if on.dialect() != Dialect::MySql || !calls() {
        return statement.execute(on).await;
    }
    let before = refusable_statements(on).await?;
    let changed = statement.execute(on).await?;
    if refusable_statements(on).await? != before {
        return Err(Error::Invalid(
            "the procedure caught an error of its own and did not do all its work: code that runs in evenkeel's \
             transaction must not commit it, roll it back or start another, as DDL does too"
                .into(),
        ));
    }
    Ok(changed)
}

/// How often this connection has tried each statement that an XA transaction refuses.
async fn refusable_statements(on: &mut impl Executor) -> Result<Vec<String>> {
    // A temporary table is counted as any other, and only a recent MySQL refuses it.
    let counters = sql("SHOW SESSION STATUS
                        WHERE Variable_name IN ('Com_begin', 'Com_commit', 'Com_rollback', 'Com_lock_tables',
                                                'Com_truncate', 'Com_alter_table')
                        /*!80029 OR Variable_name = 'Com_create_table' AND @@xa_detach_on_prepare */");
    counters.verbatim().unprepared_rows(on).await?.iter().map(|row| row.get(1)).collect()
}

/// Whether this is how a server refuses to let users' code end a [`UserTransaction`].
pub fn refuses_commit(refusal: &dyn DatabaseError) -> bool {
    match refusal.code().as_deref() {
        // PostgreSQL's for a procedure, and SQLite's for its commit hook.
        Some("2D000" | "531") => true,
        Some("XAE07") => refusal.message().contains("ACTIVE"),
        _ => refusal.message().contains(MISSING_SETTING),
    }
}

impl<'s> Deref for UserTransaction<'s> {
    type Target = Tx<'s>;

    fn deref(&self) -> &Tx<'s> {
        &self.tx
    }
}

impl DerefMut for UserTransaction<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.tx
    }
}

impl Executor for UserTransaction<'_> {
    fn link(&mut self) -> Link<'_> {
        self.tx.link()
    }
}

/// A branch that is prepared. Dropping it closes its connection, so that another can finish it.
pub struct PreparedTransaction<'s>(Tx<'s>);

impl PreparedTransaction<'_> {
    /// Runs the statement that commits it or rolls it back, and leaves the connection fit for the next.
    pub async fn finish(mut self, verdict: &str) -> Result<()> {
        sql(verdict).verbatim().script(&mut self.0).await.map(|()| self.0.ended())
    }
}

/// A transaction whose connection we have closed.
pub struct AbandonedTransaction {
    name: String,
}

impl AbandonedTransaction {
    /// Stops what still runs in it. Only MySQL needs that, since it has no time limit for writes.
    pub async fn stop(self, database: &Database) -> Result<()> {
        if database.dialect() != Dialect::MySql {
            return Ok(());
        }
        let mut session = database.session().await?;
        let holder =
            sql(format!("SELECT CAST(IS_USED_LOCK({}) AS SIGNED)", self.name)).row(&mut session).await?;
        if let Some(connection) = holder.get::<Option<i64>>(0)? {
            // It may have ended by itself just now.
            let _ = sql(format!("KILL {connection}")).script(&mut session).await;
        }
        Ok(())
    }
}

impl Database {
    /// One of its tables whose changes no rollback undoes, if this role can see any. Only MySQL has such tables.
    pub async fn table_without_rollback(&self) -> Result<Option<String>> {
        if self.dialect() != Dialect::MySql {
            return Ok(None);
        }
        let first = sql("SELECT table_name FROM information_schema.tables
             WHERE table_schema = DATABASE() AND table_type = 'BASE TABLE'
               AND engine IN (SELECT engine FROM information_schema.engines WHERE transactions = 'NO')
             ORDER BY table_name LIMIT 1");
        let mut session = self.session().await?;
        let mut tx = session.begin().await?;
        let table = first.column(&mut tx).await?.pop();
        tx.commit().await.map(|()| table)
    }
}
