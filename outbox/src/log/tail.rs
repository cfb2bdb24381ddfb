//! Following the log from its end, with a position that is kept only in memory.

use std::{collections::VecDeque, time::Instant};

use evenkeel_store::{Database, Dialect, Records, Result};

use super::{MAX_SIZE, Pages, Position, Reader, mysql, postgres, source, sqlite};

/// The topic of cache invalidations. Caches read them from the log, and a relay passes over them.
pub const INVALIDATIONS: &str = "evenkeel.cache";

/// Reads every message that commits after it was opened, and maybe some earlier ones.
///
/// It takes no lease and holds back no retention, so any number may run. After an error, a cancelled read or a long
/// pause it may have missed messages: open a new one, and take whatever depended on it for unknown.
pub struct Tail {
    database: Database,
    source: String,
    reader: Reader,
    complete_until: Instant,
    /// When each of the latest reads began, of those that neither filled a page nor followed one that did.
    short_reads: VecDeque<Instant>,
    was_full: bool,
}

impl Tail {
    /// Starts at the end of this database's log.
    pub async fn open(database: &Database) -> Result<Self> {
        let (complete_until, mut session) = (Instant::now(), database.session().await?);
        let source = source(&mut session).await?;
        let end = match database.dialect() {
            Dialect::Postgres => Position::Postgres(postgres::Position::end(&mut session).await?),
            Dialect::MySql => Position::MySql(mysql::Position::end(&mut session).await?),
            Dialect::Sqlite => Position::Sqlite(sqlite::Position::end(&mut session).await?),
        };
        let reader = Reader::new(end, Pages::new(database.dialect(), source.clone(), MAX_SIZE));
        let database = database.clone();
        Ok(Self { database, source, reader, complete_until, short_reads: VecDeque::new(), was_full: false })
    }

    /// The identity of the outbox.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The next page, which is empty if nothing is new. A message of more than 16 MiB comes without its payload.
    pub async fn read(&mut self) -> Result<Records> {
        let began = Instant::now();
        let (records, full) = self.reader.read(&mut self.database.session().await?).await?;
        // A read after a full page may only finish a batch that was cut earlier.
        if std::mem::replace(&mut self.was_full, full) || full {
            self.short_reads.clear();
            return Ok(records);
        }
        self.short_reads.push_back(began);
        // On MySQL a read may find rows that another reader stamped, and not look for newer ones. Of the stamps that
        // three such reads find, the last began after the first read did.
        let needed = if records.is_empty() { 1 } else { self.database.dialect().pick(1, 3, 1) };
        let proven = (self.short_reads.len() + 1).saturating_sub(needed);
        self.complete_until = self.short_reads.drain(..proven).next_back().unwrap_or(self.complete_until);
        Ok(records)
    }

    /// Every message that committed between the opening and this moment has been read.
    pub fn complete_until(&self) -> Instant {
        self.complete_until
    }

    /// Whether the last page was full, so that more is waiting.
    pub fn is_behind(&self) -> bool {
        self.was_full
    }
}

impl std::fmt::Debug for Tail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tail").field("source", &self.source).finish_non_exhaustive()
    }
}
