//! The handle on a database, and the connections that it keeps.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sqlx::ConnectOptions;

use crate::{
    Backend, DatabaseUrl, Dialect, Error, Result, Schema, Session,
    session::{Driver, Owned},
    sql, standby,
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// Below [`Database::patience`], after which MySQL closes an idle connection.
const KEEP_IDLE: Duration = Duration::from_secs(5);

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
#[derive(Clone)]
pub struct Database {
    pool: Pool,
    dialect: Dialect,
    schema: Option<Schema>,
    /// Set if the pool is ours, and serves only to hold the options.
    url: Option<DatabaseUrl>,
    patience: Duration,
    for_handlers: bool,
    idle: Arc<Mutex<Vec<(Owned, Instant)>>>,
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
        Self { pool, dialect, schema: None, url: None, patience, for_handlers: false, idle: Arc::default() }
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
        fn options<O: ConnectOptions>(url: &DatabaseUrl) -> Result<O> {
            let options = url.expose().parse::<O>();
            let invalid = |error| Error::Invalid(format!("the URL of {url} cannot be used: {error}"));
            Ok(options.map_err(invalid)?.disable_statement_logging())
        }
        let pool = match url.dialect() {
            #[cfg(feature = "postgres")]
            Dialect::Postgres => {
                // PgBouncer refuses that start-up parameter.
                let options = options::<sqlx::postgres::PgConnectOptions>(url)?.extra_float_digits(None);
                Pool::Postgres(sqlx::Pool::connect_lazy_with(options))
            }
            #[cfg(feature = "mysql")]
            Dialect::MySql => Pool::MySql(sqlx::Pool::connect_lazy_with(options(url)?)),
            #[cfg(feature = "sqlite")]
            Dialect::Sqlite => {
                let options = options::<sqlx::sqlite::SqliteConnectOptions>(url)?.create_if_missing(create);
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
    /// They must be used only inside transactions.
    pub fn for_handlers(&self, patience: Duration) -> Self {
        Self {
            patience: patience.max(self.patience),
            for_handlers: true,
            idle: Arc::default(),
            ..self.clone()
        }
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

    /// A connection, reused if one is at hand.
    pub async fn session(&self) -> Result<Session> {
        let reused = {
            let mut idle = self.idle.lock();
            idle.retain(|(_, since)| since.elapsed() < KEEP_IDLE);
            idle.pop()
        };
        if let Some((connection, _)) = reused {
            return Ok(Session::new(self.clone(), connection));
        }
        let connection = tokio::time::timeout(CONNECT_DEADLINE, self.connect())
            .await
            .map_err(|_| self.unreachable("it did not answer in 10 s"))?
            .map_err(|error| self.unreachable(error))?;
        let mut session = Session::new(self.clone(), connection);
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
        Owned::new(each_driver!(&self.pool, Pool(pool) => Driver: match self.url {
            // A pool would retry in silence until it timed out, and hide the cause.
            Some(_) => pool.connect_options().connect().await?,
            None => pool.acquire().await?.detach(),
        }))
        .await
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
        self.idle.lock().push((connection, Instant::now()));
    }

    /// Closes the idle connections, which after an outage are dead or lead to a demoted primary.
    pub fn disconnect(&self) {
        self.idle.lock().clear();
    }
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
