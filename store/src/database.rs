//! The handle on a database, and how it connects.

use std::{fmt, panic::Location, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use sqlx::ConnectOptions;
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use crate::{
    Backend, DatabaseUrl, Dialect, Error, Result, Schema, Session,
    connections::Connections,
    session::{DEADLINE, Driver, Owned},
    sql, standby,
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) enum Pool {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::PgPool),
    #[cfg(feature = "mysql")]
    MySql(sqlx::MySqlPool),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::SqlitePool),
}

/// A database with evenkeel's tables. Cheap to clone.
///
/// Connections are taken out of the pool for good, with the pool's options and hooks applied. So background
/// work never keeps a request waiting for a connection, and one that was interrupted is closed, never reused.
/// All handles over one pool share as many as the pool may have, or 10 for a URL, and one more for each further kind of
/// work that runs at that moment. Calls beyond that wait their turn.
#[derive(Clone)]
pub struct Database {
    connections: Arc<Connections>,
    dialect: Dialect,
    schema: Option<Schema>,
    /// Set if the pool is ours, and serves only to hold the options.
    url: Option<DatabaseUrl>,
    patience: Duration,
    for_handlers: bool,
}

impl<DB: Backend> From<sqlx::Pool<DB>> for Database {
    fn from(pool: sqlx::Pool<DB>) -> Self {
        DB::database(pool)
    }
}

impl<DB: Backend> From<&sqlx::Pool<DB>> for Database {
    fn from(pool: &sqlx::Pool<DB>) -> Self {
        DB::database(pool.clone())
    }
}

impl From<&Database> for Database {
    fn from(database: &Database) -> Self {
        database.clone()
    }
}

impl Database {
    pub(crate) fn over(pool: Pool, dialect: Dialect) -> Self {
        let patience = Duration::from_secs(10);
        Self {
            connections: Connections::of(pool),
            dialect,
            schema: None,
            url: None,
            patience,
            for_handlers: false,
        }
    }

    /// Names a database. It connects at first use.
    pub fn open(url: &DatabaseUrl) -> Result<Self> {
        Self::from_url(url, false)
    }

    /// Like [`open`](Self::open), but a missing SQLite file is created.
    pub fn create(url: &DatabaseUrl) -> Result<Self> {
        Self::from_url(url, true)
    }

    fn from_url(
        url: &DatabaseUrl,
        #[allow(unused, reason = "only SQLite has files")] create: bool,
    ) -> Result<Self> {
        let invalid =
            |error: sqlx::Error| Error::Invalid(format!("the URL of {url} cannot be used: {error}"));
        let pool = match url.dialect() {
            #[cfg(feature = "postgres")]
            Dialect::Postgres => {
                let options = crate::defaults::postgres_options(url).map_err(invalid)?;
                Pool::Postgres(sqlx::Pool::connect_lazy_with(options))
            }
            #[cfg(feature = "mysql")]
            Dialect::MySql => {
                let options: sqlx::mysql::MySqlConnectOptions = url.expose().parse().map_err(invalid)?;
                Pool::MySql(sqlx::Pool::connect_lazy_with(options.disable_statement_logging()))
            }
            #[cfg(feature = "sqlite")]
            Dialect::Sqlite => {
                let options: sqlx::sqlite::SqliteConnectOptions = url.expose().parse().map_err(invalid)?;
                let options = options.disable_statement_logging().create_if_missing(create);
                Pool::Sqlite(sqlx::Pool::connect_lazy_with(options))
            }
            #[allow(unreachable_patterns, reason = "every driver may be compiled in")]
            dialect => {
                let feature = dialect.pick("postgres", "mysql", "sqlite");
                return Err(Error::Setup(format!("{url} needs the cargo feature `{feature}`")));
            }
        };
        Ok(Self { url: Some(url.clone()), ..Self::over(pool, url.dialect()) })
    }

    /// Keeps evenkeel's tables in this schema, whatever the connection's default.
    pub fn in_schema(mut self, name: &str) -> Result<Self> {
        if self.dialect == Dialect::Sqlite {
            return Err(Error::Invalid("SQLite has no schemas: remove the `schema` setting".into()));
        }
        self.schema = Some(name.parse()?);
        Ok(self)
    }

    /// A handle with connections of its own for users' code, which may leave a transaction idle for `patience`.
    /// They must be used only inside transactions, and the caller decides how many of those run at once.
    ///
    /// Over a pool they have the pool's time zone and SQL mode, so that the code's statements mean what they mean in
    /// the rest of its service. Over a URL they have the server's own.
    pub fn for_handlers(&self, patience: Duration) -> Self {
        Self {
            patience: patience.max(self.patience),
            for_handlers: true,
            ..self.with_connections(usize::MAX)
        }
    }

    /// A handle with connections of its own, of which one kind of work can have `limit` at once.
    pub fn with_connections(&self, limit: usize) -> Self {
        Self { connections: Connections::new(self.connections.pool.clone(), limit), ..self.clone() }
    }

    /// The kind of database.
    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// Whether it was opened with this URL.
    pub fn is_at(&self, url: &DatabaseUrl) -> bool {
        self.url.as_ref() == Some(url)
    }

    /// The schema, if one was named.
    pub fn schema(&self) -> Option<&Schema> {
        self.schema.as_ref()
    }

    /// How long the server lets a transaction of ours sit idle, so that a paused process gives up its locks.
    pub fn patience(&self) -> Duration {
        self.patience
    }

    /// A connection, reused if one is at hand. If too many are in use it waits, for up to 30 s.
    #[track_caller]
    pub fn session(&self) -> impl Future<Output = Result<Session>> + Send {
        let caller = Location::caller();
        async move {
            let permit = timeout(DEADLINE, self.connections.permit(caller)).await.map_err(|_| {
                Error::Unavailable(format!(
                    "no connection to {self} came free in {} s: it is slow, or is asked too much at once",
                    DEADLINE.as_secs()
                ))
            })?;
            self.session_with(Some(permit)).await
        }
    }

    /// A connection that waits for no other, for a lease. Each lease uses one at a time.
    pub(crate) async fn urgent_session(&self) -> Result<Session> {
        self.session_with(None).await
    }

    async fn session_with(&self, permit: Option<OwnedSemaphorePermit>) -> Result<Session> {
        if let Some(connection) = self.connections.reuse() {
            return Ok(Session::new(self.clone(), connection, permit));
        }
        // Boxed, or every future that asks for a session would be as large as a login.
        let connection = timeout(CONNECT_DEADLINE, Box::pin(self.connect()))
            .await
            .map_err(|_| self.unreachable("it did not answer in 10 s"))?
            .map_err(|error| self.unreachable(error))?;
        let mut session = Session::new(self.clone(), connection, permit);
        if self.dialect == Dialect::Postgres && !self.for_handlers {
            standby::listen_if_needed(&mut session).await?;
        }
        if self.dialect == Dialect::MySql {
            // With autocommit, a handler that ignored a deadlock would go on outside any transaction.
            let mode = if self.for_handlers { "autocommit = 0" } else { "time_zone = '+00:00'" };
            let seconds = self.patience.as_secs();
            let settings = format!(
                "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; SET wait_timeout = {seconds}, {mode}"
            );
            sql(settings).script(&mut session).await?;
        }
        Ok(session)
    }

    async fn connect(&self) -> sqlx::Result<Owned> {
        let driver = match (&self.connections.pool, &self.url) {
            #[cfg(feature = "postgres")]
            (Pool::Postgres(pool), Some(url)) if self.for_handlers => {
                let mut connection = connect_like(pool).await?;
                crate::defaults::adopt_postgres_defaults(&mut connection, url).await?;
                Driver::Postgres(connection)
            }
            #[cfg(feature = "mysql")]
            (Pool::MySql(_), Some(url)) if self.for_handlers => {
                Driver::MySql(crate::defaults::connect_to_mysql(url).await?)
            }
            // A pool would retry in silence until it timed out, and hide the cause.
            (pool, Some(_)) => {
                each_driver!(pool, Pool(pool) => Driver: connect_like(pool).await?)
            }
            (pool, None) => each_driver!(pool, Pool(pool) => Driver: pool.acquire().await?.detach()),
        };
        Owned::new(driver).await
    }

    fn unreachable(&self, cause: impl fmt::Display) -> Error {
        match self.dialect {
            Dialect::Sqlite => Error::Setup(format!(
                "cannot open {self}: {cause}; check the path, or create it with `evenkeel migrate`"
            )),
            _ => Error::Unavailable(format!(
                "cannot connect to {self}: {cause}; check that it is running, and the host, port and login in its URL"
            )),
        }
    }

    pub(crate) fn keep(&self, connection: Owned) {
        self.connections.keep(connection);
    }

    /// Closes the idle connections, which after an outage are dead or lead to a demoted primary.
    pub fn disconnect(&self) {
        self.connections.close_idle();
    }
}

/// Connects with a pool's options, and not through it.
fn connect_like<DB: Backend>(pool: &sqlx::Pool<DB>) -> BoxFuture<'static, sqlx::Result<DB::Connection>> {
    let options = pool.connect_options();
    Box::pin(async move { options.connect().await })
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.url {
            Some(url) => url.fmt(f),
            None => write!(f, "the {} database", self.dialect.pick("PostgreSQL", "MySQL", "SQLite")),
        }
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
