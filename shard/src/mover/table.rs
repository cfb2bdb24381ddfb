//! The tables whose rows move, and how a bucket's rows are found in each.

use evenkeel_consumer::sharded::SHARDED;
use evenkeel_store::{Bucket, Database, Dialect, Error, Result, Session, sql};
use serde::{Deserialize, Serialize};

use super::{
    catalog::{self, Cascade, Column},
    end::End,
    fence,
};

/// A table of yours whose rows live on their key's shard, and move with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Table {
    pub(super) name: String,
    pub(super) key: String,
    pub(super) bucket: Option<String>,
    #[serde(default)]
    allow_triggers: bool,
}

impl Table {
    /// The table `name`, or `schema.name`, whose column `key` prints as the key that its transactions are opened for.
    /// It needs a primary key whose values no two shards share.
    pub fn new(name: &str, key: &str) -> Self {
        Self { name: name.into(), key: key.into(), bucket: None, allow_triggers: false }
    }

    /// Names an indexed column that holds the key's bucket, so that a move need not work it out for every row.
    /// SQLite needs one.
    pub fn bucket(self, column: &str) -> Self {
        Self { bucket: Some(column.into()), ..self }
    }

    /// Accepts that its triggers fire as a move inserts and deletes its rows.
    pub fn allow_triggers(self) -> Self {
        Self { allow_triggers: true, ..self }
    }

    pub(super) fn path(&self) -> Path {
        match self.name.split_once('.') {
            Some((schema, name)) => Path { schema: Some(schema.into()), name: name.into() },
            None => Path { schema: None, name: self.name.clone() },
        }
    }
}

/// A table's name, and its schema's unless that is the default one.
#[derive(Clone, Debug)]
pub(super) struct Path {
    pub(super) schema: Option<String>,
    pub(super) name: String,
}

impl Path {
    fn own(database: &Database, name: &str) -> Self {
        Self { schema: database.schema().map(|schema| schema.name().into()), name: name.into() }
    }

    pub(super) fn quoted(&self, dialect: Dialect) -> String {
        self.schema.iter().chain([&self.name]).map(|part| dialect.quote(part)).collect::<Vec<_>>().join(".")
    }
}

/// The name of a table or function of evenkeel's, for a statement that is sent as written.
pub(crate) fn own_table(database: &Database, name: &str) -> String {
    Path::own(database, name).quoted(database.dialect())
}

/// Whether any of these tables is there and has a row.
pub(crate) async fn has_rows(database: &Database, tables: &[Table]) -> Result<bool> {
    let mut session = database.session().await?;
    for path in tables.iter().map(Table::path) {
        let any = sql(format!("SELECT 1 FROM {} LIMIT 1", path.quoted(database.dialect()))).verbatim();
        if !catalog::columns(&mut session, &path).await?.is_empty()
            && any.optional(&mut session).await?.is_some()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A table as one shard has it.
pub(super) struct Layout {
    pub(super) name: String,
    pub(super) dialect: Dialect,
    pub(super) quoted: String,
    /// By name.
    pub(super) columns: Vec<Column>,
    pub(super) cascades: Vec<Cascade>,
    /// The expression for a row's bucket.
    bucket: String,
    /// For one of evenkeel's own, what else a row must meet to move.
    own: Option<String>,
    /// For one of evenkeel's own whose rows change, the clause by which a row replaces an older copy of it.
    pub(super) on_conflict: Option<&'static str>,
}

impl Layout {
    /// The declared tables, and then evenkeel's own.
    pub(super) async fn all(database: &Database, tables: &[Table]) -> Result<Vec<Self>> {
        let (mut session, mut layouts) = (database.session().await?, Vec::new());
        for table in tables {
            layouts.push(Self::declared(database, &mut session, table).await?);
        }
        for (name, condition) in [("evenkeel_inbox", SHARDED), ("evenkeel_requests", "TRUE")] {
            layouts.push(Self::own(database, &mut session, name, condition).await?);
        }
        let update =
            "ON CONFLICT (gid, branch_id) DO UPDATE SET state = excluded.state, bucket = excluded.bucket";
        let on_mysql = "ON DUPLICATE KEY UPDATE state = VALUES(state), bucket = VALUES(bucket)";
        let branches = Self::own(database, &mut session, "evenkeel_branches", "TRUE").await?;
        layouts
            .push(Self { on_conflict: Some(database.dialect().pick(update, on_mysql, update)), ..branches });
        Ok(layouts)
    }

    /// The request keys and guarded branches that have no bucket, as if all were of bucket 0.
    pub(super) async fn unrouted(database: &Database) -> Result<Vec<Self>> {
        let (mut session, mut layouts) = (database.session().await?, Vec::new());
        for (name, condition) in [
            ("evenkeel_requests", "bucket IS NULL AND expires_at > {now}"),
            ("evenkeel_branches", "bucket IS NULL"),
        ] {
            let layout = Self::own(database, &mut session, name, condition).await?;
            layouts.push(Self { bucket: "0".into(), ..layout });
        }
        Ok(layouts)
    }

    async fn own(database: &Database, session: &mut Session, name: &str, condition: &str) -> Result<Self> {
        let (dialect, path) = (database.dialect(), Path::own(database, name));
        Ok(Self {
            name: name.into(),
            dialect,
            quoted: path.quoted(dialect),
            columns: catalog::columns(session, &path).await?,
            cascades: Vec::new(),
            bucket: "bucket".into(),
            own: Some(sql(condition).render(dialect, database.schema()).0),
            on_conflict: None,
        })
    }

    async fn declared(database: &Database, session: &mut Session, table: &Table) -> Result<Self> {
        let (dialect, path) = (database.dialect(), table.path());
        let unfit = |why: &str| Err(Error::Setup(format!("the declared table {} {why}", table.name)));
        let columns = catalog::columns(session, &path).await?;
        if columns.is_empty() {
            return unfit("is not there, or the role has no right to it");
        }
        let find = |name: &String| columns.iter().find(|column| column.name == *name);
        if let Some(name) = table.bucket.iter().chain([&table.key]).find(|name| find(name).is_none()) {
            return unfit(&format!("has no column {name:?}"));
        }
        if !columns.iter().any(|column| column.primary) {
            return unfit("has no primary key, by which its copy could be compared");
        }
        if find(&table.key).is_some_and(|column| column.binary) {
            return unfit(
                "has a binary `key`, which does not print as the key: name a column of text or integers",
            );
        }
        let triggers = catalog::triggers(session, &path).await?;
        if !table.allow_triggers && triggers.iter().any(|name| !name.starts_with(fence::PREFIX)) {
            return unfit("has triggers, which a move would fire: set `allow_triggers` if that does no harm");
        }
        if catalog::has_heirs(session, &path).await? {
            return unfit("is inherited by others, whose own columns a move would lose");
        }
        let computed = computed_bucket(database, &dialect.quote(&table.key));
        let Some(bucket) = table.bucket.as_ref().map(|column| dialect.quote(column)).or(computed) else {
            return unfit("needs a `bucket` column, since SQLite cannot work a key's bucket out");
        };
        let primary: Vec<_> = columns.iter().filter(|column| column.primary).collect();
        let cascades = catalog::cascades(session, &path, &primary).await?;
        Ok(Self {
            name: table.name.clone(),
            dialect,
            quoted: path.quoted(dialect),
            columns,
            cascades,
            bucket,
            own: None,
            on_conflict: None,
        })
    }

    /// The tables of the old shard, once it is known that the new one has the same and that no row would be missed.
    pub(super) async fn for_move(from: &End<'_>, to: &End<'_>, tables: &[Table]) -> Result<Vec<Self>> {
        let ours = Self::all(&from.database, tables).await.map_err(|error| from.shard.blame(error))?;
        let theirs = Self::all(&to.database, tables).await.map_err(|error| to.shard.blame(error))?;
        for (ours, theirs) in ours.iter().zip(&theirs) {
            let mut all = ours.columns.iter().chain(&theirs.columns);
            if let Some(odd) = all.find(|it| !ours.columns.contains(it) || !theirs.columns.contains(it)) {
                return Err(Error::Setup(format!(
                    "the column {} of {} is not the same on the shards {} and {}: give them the same schema",
                    odd.name,
                    ours.name,
                    from.name(),
                    to.name()
                )));
            }
        }
        for (table, layout) in tables.iter().zip(&ours).filter(|(table, _)| table.bucket.is_some()) {
            layout
                .check_buckets(&from.database, &table.key)
                .await
                .map_err(|error| from.shard.blame(error))?;
        }
        Ok(ours)
    }

    /// A row with the wrong bucket would stay behind when its key moves.
    async fn check_buckets(&self, database: &Database, key: &str) -> Result<()> {
        let (column, Self { quoted, bucket, .. }) = (self.dialect.quote(key), self);
        let text = |of: &str| format!("CAST({of} AS {})", self.dialect.pick("text", "CHAR", "TEXT"));
        let suspects = computed_bucket(database, &column)
            .map_or_else(|| "TRUE".into(), |computed| format!("{bucket} IS NULL OR {bucket} <> {computed}"));
        let rows = format!(
            "SELECT {}, {} FROM {quoted} WHERE {column} IS NOT NULL AND ({suspects})",
            text(&column),
            text(bucket)
        );
        let check = |row: evenkeel_store::Row| {
            let (key, stored) =
                (row.get::<String>(0)?, row.get::<Option<String>>(1)?.unwrap_or_else(|| "NULL".into()));
            match Bucket::of(&key) {
                due if due.to_string() == stored => Ok(()),
                due => Err(Error::Setup(format!(
                    "a row of {} with the key {} has the bucket {stored} in place of {due}: correct it",
                    self.name,
                    evenkeel_store::quoted(&key)
                ))),
            }
        };
        sql(rows).verbatim().patient().for_each(&mut database.session().await?, check).await
    }

    /// The columns that a move copies.
    pub(super) fn stored_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| !column.generated)
    }

    pub(super) fn is_declared(&self) -> bool {
        self.own.is_none()
    }

    /// The condition for the rows of these buckets.
    pub(super) fn within(&self, buckets: &[Bucket]) -> String {
        let numbers = buckets.iter().map(Bucket::to_string).collect::<Vec<_>>().join(", ");
        format!("{} IN ({numbers}) AND {}", self.bucket, self.own.as_deref().unwrap_or("TRUE"))
    }
}

/// The SQL for the bucket of the expression `key`, where the database can work it out.
pub(super) fn computed_bucket(database: &Database, key: &str) -> Option<String> {
    match database.dialect() {
        Dialect::Postgres => Some(format!("{}({key}::text)", own_table(database, "evenkeel_bucket"))),
        Dialect::MySql => {
            Some(format!("CONV(LEFT(SHA2(CONVERT({key} USING utf8mb4), 256), 4), 16, 10) % 1024"))
        }
        Dialect::Sqlite => None,
    }
}
