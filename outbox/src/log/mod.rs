//! The outbox as an append-only log. The seam between the dialects is "the next page after this position".

mod mysql;
mod postgres;
mod retention;
mod sqlite;
pub(crate) mod tail;

use evenkeel_store::{Dialect, Executor, Records, Result, Session, Sql, Tx, held::large, sql};
pub(crate) use retention::remove_old;

/// What a page aims at. The relay has three in memory, and the Kafka client a copy of one.
const PAGE_BYTES: usize = 3 << 20;
const PAGE_ROWS: usize = 8192;

/// The largest message that is read by default. A relay needs about four times a message's size in memory.
pub(crate) const MAX_SIZE: usize = 16 << 20;

/// The columns that [`Records::push_row`] takes. A row of more than `max_size` bytes is left unread.
fn columns(dialect: Dialect, max_size: usize) -> String {
    let max_size = i64::try_from(max_size).unwrap_or(i64::MAX);
    // Headers must be turned into text to be measured, which would slow every row. On PostgreSQL that is done only for
    // large ones, and on MySQL `max_allowed_packet` bounds them.
    let size = dialect.pick(
        "coalesce(octet_length(payload), octet_length(payload_text), 0)::bigint
         + CASE WHEN pg_column_size(headers) > 2000 THEN octet_length(headers::text) ELSE 0 END",
        "COALESCE(LENGTH(payload), LENGTH(payload_text), 0)",
        "coalesce(octet_length(payload), octet_length(payload_text), 0) + coalesce(octet_length(headers), 0)",
    );
    let payload = large::logged_payload(dialect);
    let headers = dialect.pick("headers::text", "headers", "headers");
    let deliver_at = dialect.pick("deliver_at", "deliver_at", "strftime('%Y-%m-%d %H:%M:%f', deliver_at)");
    format!(
        "seq, id, topic, message_key, CASE WHEN {size} <= {max_size} THEN {payload} END AS contents,
         event_type, content_type, CASE WHEN {size} <= {max_size} THEN {headers} END AS own_headers,
         created_at, {deliver_at}, CASE WHEN {size} > {max_size} THEN {size} END AS unread"
    )
}

/// The identity of this outbox, which consumers see as `ce_source`.
pub(crate) async fn source(on: &mut impl Executor) -> Result<String> {
    sql("SELECT source FROM evenkeel_log").row(on).await?.get(0)
}

/// A `seq` below which every subscription has passed every row. It is exact if the backlog has at most
/// `look_at` rows; beyond that it may miss a few that committed late.
pub(crate) async fn first_unpassed(on: &mut impl Executor, look_at: i64) -> Result<i64> {
    let query = on.dialect().pick(postgres::FIRST_UNPASSED, mysql::FIRST_UNPASSED, sqlite::FIRST_UNPASSED);
    Ok(sql(query).bind(look_at).patient().row(on).await?.get::<Option<i64>>(0)?.unwrap_or(0))
}

/// A `seq` above which no row has been passed by all subscriptions.
pub(crate) async fn last_passed(on: &mut impl Executor) -> Result<i64> {
    let query = on.dialect().pick(
        "SELECT coalesce(min(greatest(floor_seq, done_seq, last_seq)), 0) FROM evenkeel_subscriptions",
        "SELECT highest_seq FROM evenkeel_log",
        "SELECT coalesce(min(last_seq), 0) FROM evenkeel_subscriptions",
    );
    sql(query).row(on).await?.get(0)
}

/// How far a subscription has read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Position {
    Postgres(postgres::Position),
    MySql(mysql::Position),
    Sqlite(sqlite::Position),
}

impl Position {
    pub(crate) async fn load(tx: &mut Tx<'_>, subscription: &str) -> Result<Self> {
        Ok(match tx.dialect() {
            Dialect::Postgres => Self::Postgres(postgres::Position::load(tx, subscription).await?),
            Dialect::MySql => Self::MySql(mysql::Position::load(tx, subscription).await?),
            Dialect::Sqlite => Self::Sqlite(sqlite::Position::load(tx, subscription).await?),
        })
    }

    pub(crate) async fn save(&self, tx: &mut Tx<'_>, subscription: &str) -> Result<()> {
        let update = match self {
            Self::Postgres(position) => position.update(),
            Self::MySql(position) => position.update(),
            Self::Sqlite(position) => position.update(),
        };
        update.and("name = ?", Some(subscription)).execute(tx).await.map(drop)
    }
}

/// Reads one page after another. After an error, start a new one from the stored position.
pub(crate) struct Reader {
    position: Position,
    snapshots: postgres::Progress,
    pages: Pages,
}

impl Reader {
    pub(crate) fn new(position: Position, pages: Pages) -> Self {
        Self { position, snapshots: postgres::Progress::default(), pages }
    }

    /// The position after the last page.
    pub(crate) fn position(&self) -> &Position {
        &self.position
    }

    /// The next committed rows, none if there are none yet, and whether more are known to be waiting.
    pub(crate) async fn read(&mut self, session: &mut Session) -> Result<(Records, bool)> {
        let mut page = self.pages.start();
        match &mut self.position {
            Position::Postgres(position) => position.read(&mut self.snapshots, session, &mut page).await?,
            Position::MySql(position) => position.read(session, &mut page).await?,
            Position::Sqlite(position) => position.read(session, &mut page).await?,
        }
        let full = page.is_full();
        Ok((page.finish(), full))
    }
}

/// Sizes pages by their bytes, from what the last one held.
pub(crate) struct Pages {
    source: String,
    columns: String,
    limit: usize,
    last_shape: [usize; 3],
}

impl Pages {
    /// Messages of more than `max_size` bytes are left [unread](evenkeel_store::Record::unread).
    pub(crate) fn new(dialect: Dialect, source: String, max_size: usize) -> Self {
        Self { source, columns: columns(dialect, max_size), limit: 64, last_shape: [0; 3] }
    }

    pub(crate) fn start(&mut self) -> Page<'_> {
        Page { records: Records::with_room(self.last_shape), pages: self }
    }
}

/// A page that is being read.
pub(crate) struct Page<'p> {
    pages: &'p mut Pages,
    records: Records,
}

impl Page<'_> {
    /// What the queries that fill it must select from the outbox.
    pub(crate) fn columns(&self) -> &str {
        &self.pages.columns
    }

    /// How many more rows to ask for.
    pub(crate) fn room(&self) -> usize {
        self.pages.limit - self.records.len()
    }

    /// If it is not full, the queries that filled it have no further rows.
    pub(crate) fn is_full(&self) -> bool {
        self.room() == 0 || self.records.size() > 2 * PAGE_BYTES
    }

    /// Adds the rows of a query, and returns the last one's `seq`. Rows past the size limit are let go by.
    pub(crate) async fn fill(&mut self, query: Sql<'_>, on: &mut impl Executor) -> Result<Option<i64>> {
        let before = self.records.len();
        let add = |row| if self.is_full() { Ok(()) } else { self.records.push_row(&row, &self.pages.source) };
        query.for_each(on, add).await?;
        Ok(self.records.iter().next_back().filter(|_| self.records.len() > before).and_then(|last| last.seq))
    }

    pub(crate) fn finish(self) -> Records {
        if let Some(average) = self.records.size().checked_div(self.records.len()) {
            // It grows by steps, since a few small rows say little about the next thousands.
            let ceiling = if self.is_full() { self.pages.limit * 4 } else { self.pages.limit };
            self.pages.limit = (PAGE_BYTES / average.max(1)).min(ceiling).clamp(1, PAGE_ROWS);
        }
        self.pages.last_shape = self.records.shape();
        self.records
    }
}
