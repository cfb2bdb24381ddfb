//! A database that takes part, and how each kind spells the steps of a branch.

use std::time::Duration;

use evenkeel_store::{Cause, Database, Dialect, Error, Result, Session, sql};

#[derive(Clone)]
pub(crate) struct Resource {
    pub name: String,
    database: Database,
    /// Connections apart, since a branch changes their settings.
    for_work: Database,
}

/// Whether a database can take part in a two-phase commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// It can.
    Ready,
    /// It cannot.
    Unable {
        /// Why not.
        problem: String,
        /// What to do about it.
        remedy: &'static str,
    },
}

impl Resource {
    pub(crate) fn new(name: &str, database: Database) -> Result<Self> {
        if database.dialect() == Dialect::Sqlite {
            return Err(Error::Invalid(format!(
                "the database {name} is SQLite, which has no prepared transactions"
            )));
        }
        let for_work = database.for_handlers(Duration::ZERO);
        Ok(Self { name: name.into(), database, for_work })
    }

    pub(super) async fn session(&self) -> Result<Session> {
        self.for_work.session().await
    }

    /// Finishes a branch from any connection. One that is no longer prepared was finished before.
    pub(crate) async fn finish(&self, xid: &str, commit: bool) -> Result<()> {
        let finished =
            sql(self.verdict(xid, commit)).verbatim().script(&mut self.database.session().await?).await;
        match finished {
            // The error cannot tell: MySQL also calls a branch unknown while another connection still has it.
            Err(error) if error.cause() != Cause::Outage && !self.has_prepared(xid).await? => Ok(()),
            finished => finished,
        }
    }

    pub(super) fn verdict(&self, xid: &str, commit: bool) -> String {
        let verdict = if commit { "COMMIT" } else { "ROLLBACK" };
        match self.database.dialect() {
            Dialect::Postgres => format!("{verdict} PREPARED '{xid}'"),
            _ => format!("XA {verdict} '{xid}'"),
        }
    }

    pub(super) async fn has_prepared(&self, xid: &str) -> Result<bool> {
        Ok(self.prepared().await?.iter().any(|(name, _)| name == xid))
    }

    /// Everyone's prepared transactions, each with its age where the server knows it.
    pub(super) async fn prepared(&self) -> Result<Vec<(String, Option<Duration>)>> {
        let mut session = self.database.session().await?;
        if self.database.dialect() == Dialect::Postgres {
            let list = sql("SELECT gid, extract(epoch FROM now() - prepared)::bigint FROM pg_prepared_xacts
                            WHERE database = current_database()");
            let age = |seconds: i64| Some(Duration::from_secs(seconds.try_into().unwrap_or(0)));
            return list
                .rows(&mut session)
                .await?
                .iter()
                .map(|row| Ok((row.get(0)?, age(row.get(1)?))))
                .collect();
        }
        let rows = sql("XA RECOVER").verbatim().unprepared_rows(&mut session).await?;
        rows.iter().map(|row| Ok((row.get(3)?, None))).collect()
    }

    /// Takes no lock.
    pub(super) async fn readiness(&self) -> Result<Readiness> {
        let limits = self.database.dialect().pick(
            "SELECT pg_is_in_recovery()::int::bigint, current_setting('max_prepared_transactions')::bigint,
                    (SELECT count(*) FROM pg_prepared_xacts)",
            "SELECT CAST(CAST(@@read_only AS CHAR) NOT IN ('0', 'OFF') AS SIGNED), 1, 0",
            "",
        );
        let row = sql(limits).row(&mut self.database.session().await?).await?;
        let (problem, remedy) = match (row.get::<bool>(0)?, row.get::<i64>(1)?, row.get::<i64>(2)?) {
            (true, ..) => ("it is read-only".into(), "name the primary"),
            (_, 0, _) => (
                "prepared transactions are turned off".into(),
                "set max_prepared_transactions above 0, and restart it",
            ),
            (_, room, used) if used >= room => {
                (format!("all {room} prepared transactions are in use"), "raise max_prepared_transactions")
            }
            _ => match self.prepared().await {
                Err(Error::Database(error)) if Cause::of(&error) != Cause::Outage => (
                    match error.as_database_error().and_then(|refusal| refusal.code()).as_deref() {
                        // MySQL words this refusal as a fatal error that calls for a check of the data.
                        Some("XAE03") => "its user may not list prepared transactions".into(),
                        _ => format!(
                            "its prepared transactions cannot be listed: {}",
                            evenkeel_store::explain(&error)
                        ),
                    },
                    "GRANT XA_RECOVER_ADMIN ON *.* to its user",
                ),
                listed => return listed.map(|_| Readiness::Ready),
            },
        };
        Ok(Readiness::Unable { problem, remedy })
    }
}
