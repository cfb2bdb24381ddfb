//! The local file: a row for each pending write, in the order of their acknowledgement.

mod checkpoints;
mod writer;

use std::{
    fs::{File, TryLockError},
    path::Path,
};

use evenkeel_store::{Database, Record, Result, Row, sql};
use jiff::Timestamp;
use sqlx::{
    ConnectOptions, SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous},
};
use tokio::sync::{mpsc, oneshot, watch};
use writer::{Change, Command};
pub(crate) use writer::{Counts, Writer, size};

use crate::Error;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS evenkeel_buffer (name TEXT NOT NULL, source TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS evenkeel_buffer_writes (
        seq        INTEGER PRIMARY KEY,
        size       INTEGER NOT NULL,
        id         TEXT NOT NULL,
        created_at TEXT NOT NULL,
        key        TEXT NOT NULL,
        value      BLOB
    );
    CREATE INDEX IF NOT EXISTS evenkeel_buffer_writes_by_key ON evenkeel_buffer_writes (key);";

/// How many writes may wait for a commit before their callers have to.
const QUEUE: usize = 1024;
const SLICE_BYTES: i64 = 4 << 20;

/// A key's latest write that is not applied: a value as JSON, or `None` for a delete.
pub(crate) struct Pending(pub(crate) Option<Vec<u8>>);

impl Pending {
    pub(crate) fn of(row: &Row) -> Result<Self> {
        Ok(Self(row.get::<Option<&[u8]>>(0)?.map(Vec::from)))
    }
}

/// The oldest writes.
pub(crate) struct Slice {
    rows: Vec<Row>,
    pub(crate) last: i64,
}

impl Slice {
    pub(crate) fn records<'a>(&'a self, topic: &'a str, source: &'a str) -> Result<Vec<Record<'a>>> {
        let record = |row: &'a Row| {
            let id = str::from_utf8(row.get(0)?).unwrap_or_default();
            let (created_at, key, payload) = (row.get::<Timestamp>(1)?, row.get(2)?, row.get(3)?);
            Ok(Record { id, source, topic, key, payload, created_at, ..Record::default() })
        };
        self.rows.iter().map(record).collect()
    }
}

pub(crate) struct Journal {
    database: Database,
    /// The file's identity, within which its writes' ids are unique.
    pub(crate) source: String,
    pub(crate) counts: watch::Receiver<Counts>,
    commands: mpsc::Sender<Command>,
}

impl Journal {
    /// Nothing is written until the writer runs.
    pub(crate) async fn open(path: &Path, name: &str, limit: u64) -> Result<(Self, Writer), Error> {
        let failed = |error: &dyn std::fmt::Display| Error::File(format!("{}: {error}", path.display()));
        let lock = claim(path).map_err(|error| match error {
            TryLockError::WouldBlock => {
                failed(&"another buffer has it open; give each process a file of its own")
            }
            TryLockError::Error(error) => failed(&error),
        })?;
        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .pragma("fullfsync", "on")
            .pragma("wal_autocheckpoint", checkpoints::BACKSTOP)
            .disable_statement_logging();
        let database =
            Database::from(SqlitePool::connect_with(options).await.map_err(|error| failed(&error))?);
        let (owner, source) = identify(&database, name).await.map_err(|error| failed(&error))?;
        if owner != name {
            return Err(failed(&format!("it belongs to the buffer `{owner}`, and this is `{name}`")));
        }
        let (commands, received) = mpsc::channel(QUEUE);
        let writer = Writer::new(database.clone(), lock, name, limit, received)
            .await
            .map_err(|error| failed(&error))?;
        Ok((Self { database, source, counts: writer.counts(), commands }, writer))
    }

    /// Returns once the write is on disk.
    pub(crate) async fn append(&self, key: &str, value: Option<Vec<u8>>) -> Result<(), Error> {
        self.commit(Change::Append { key: key.into(), value }).await
    }

    /// Removes the writes up to this one, which the main database has.
    pub(crate) async fn forget(&self, last: i64) -> Result<(), Error> {
        self.commit(Change::Forget { last }).await
    }

    async fn commit(&self, change: Change) -> Result<(), Error> {
        let (done, outcome) = oneshot::channel();
        self.commands.send(Command { change, done }).await.map_err(|_| Error::Closed)?;
        outcome.await.unwrap_or(Err(Error::Closed))
    }

    pub(crate) async fn latest(&self, key: &str) -> Result<Option<Pending>, Error> {
        let read = async {
            let latest =
                sql("SELECT value FROM evenkeel_buffer_writes WHERE key = $1 ORDER BY seq DESC LIMIT 1");
            let row = latest.bind(key).optional(&mut self.database.session().await?).await?;
            row.map(|row| Pending::of(&row)).transpose()
        };
        read.await.map_err(Error::of_file)
    }

    /// Up to this many, and fewer if they are large.
    pub(crate) async fn oldest(&self, count: usize) -> Result<Slice> {
        let rows = sql("SELECT id, created_at, key, value, seq FROM evenkeel_buffer_writes WHERE seq <= (
                            SELECT max(seq) FROM (
                                SELECT seq, sum(size) OVER (ORDER BY seq) - size AS before
                                FROM (SELECT seq, size FROM evenkeel_buffer_writes ORDER BY seq LIMIT $1)
                            ) WHERE before < $2
                        ) ORDER BY seq");
        let rows = rows.bind(count).bind(SLICE_BYTES).rows(&mut self.database.session().await?).await?;
        Ok(Slice { last: rows.last().map_or(Ok(0), |row| row.get(4))?, rows })
    }
}

/// Takes the lock, which the system frees when the process dies, and makes a new file private to its owner.
fn claim(path: &Path) -> Result<File, TryLockError> {
    let mut options = File::options();
    options.write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    // An existing one is not opened: closing it would drop the locks that SQLite has on it in this process.
    match options.clone().create_new(true).open(path) {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => {
            return Err(TryLockError::Error(error));
        }
        _ => {}
    }
    let lock =
        path.canonicalize().and_then(|path| options.create(true).open(path.with_added_extension("lock")));
    let lock = lock.map_err(TryLockError::Error)?;
    lock.try_lock().map(|()| lock)
}

/// The name and the source of the buffer that the file belongs to. A new file becomes this one's.
async fn identify(database: &Database, name: &str) -> Result<(String, String)> {
    let mut session = database.session().await?;
    let mut tx = session.begin().await?;
    sql(SCHEMA).script(&mut tx).await?;
    let adopt =
        sql("INSERT INTO evenkeel_buffer SELECT $1, $2 WHERE NOT EXISTS (SELECT 1 FROM evenkeel_buffer)");
    adopt.bind(name).bind(format!("buffer:{}", evenkeel_idgen::ulid())).execute(&mut tx).await?;
    let row = sql("SELECT name, source FROM evenkeel_buffer").row(&mut tx).await?;
    tx.commit().await?;
    Ok((row.get(0)?, row.get(1)?))
}
