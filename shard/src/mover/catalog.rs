//! What each database's catalogue says about a table.

use evenkeel_store::{Dialect, Executor, Result, Row, Session, sql};

use super::table::Path;

const BINARY_TYPES: [&str; 10] = [
    "bytea",
    "blob",
    "binary",
    "bit",
    "geometry",
    "point",
    "linestring",
    "polygon",
    "geomcollection",
    "vector",
];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Column {
    pub(super) name: String,
    pub(super) ty: String,
    pub(super) generated: bool,
    pub(super) primary: bool,
    /// Whether its values are bytes.
    pub(super) binary: bool,
}

/// A foreign key to a table, by which deleting a row there may change other rows.
pub(super) struct Cascade {
    pub(super) child: Path,
    /// Whether the child is the table itself.
    pub(super) own: bool,
    /// Each column of the child, with that of the parent.
    pub(super) columns: Vec<(String, String)>,
}

/// Runs the dialect's query. PostgreSQL's gets the quoted name, MySQL's the schema and the name, SQLite's the name.
async fn ask(
    session: &mut Session,
    path: &Path,
    [postgres, mysql, sqlite]: [&'static str; 3],
) -> Result<Vec<Row>> {
    let query = match session.dialect() {
        Dialect::Postgres => sql(postgres).bind(path.quoted(Dialect::Postgres)),
        Dialect::MySql => sql(mysql).bind(path.schema.as_ref()).bind(&path.name),
        Dialect::Sqlite => sql(sqlite).bind(&path.name),
    };
    query.verbatim().rows(session).await
}

/// By name. There are none if the table is not there.
pub(super) async fn columns(session: &mut Session, path: &Path) -> Result<Vec<Column>> {
    let queries = [
        "SELECT attname::text, format_type(atttypid, atttypmod), (attgenerated <> '')::int::bigint,
                (SELECT count(*) FROM pg_index WHERE indrelid = attrelid AND indisprimary AND attnum = ANY(indkey))
         FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped",
        "SELECT column_name, data_type, CAST(coalesce(generation_expression, '') <> '' AS SIGNED),
                CAST(column_key = 'PRI' AS SIGNED)
         FROM information_schema.columns WHERE table_schema = coalesce(?, DATABASE()) AND table_name = ?",
        "SELECT name, type, hidden > 1, pk > 0 FROM pragma_table_xinfo(?)",
    ];
    let (mysql, mut columns) = (session.dialect() == Dialect::MySql, Vec::new());
    for row in ask(session, path, queries).await? {
        let ty: String = row.get(1)?;
        let kinds = if mysql { &BINARY_TYPES[..] } else { &BINARY_TYPES[..2] };
        let binary = kinds.iter().any(|kind| ty.to_lowercase().contains(kind));
        columns.push(Column { name: row.get(0)?, ty, generated: row.get(2)?, primary: row.get(3)?, binary });
    }
    columns.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(columns)
}

/// The names of the triggers that inserting or deleting a row may fire.
pub(super) async fn triggers(session: &mut Session, path: &Path) -> Result<Vec<String>> {
    let queries = [
        // 4 and 8 are the bits for INSERT and DELETE. A partition may have triggers of its own.
        "SELECT tgname::text FROM pg_trigger
         WHERE (tgrelid = to_regclass($1) OR tgrelid IN (SELECT relid FROM pg_partition_tree(to_regclass($1))))
           AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & 12 <> 0",
        "SELECT trigger_name FROM information_schema.triggers
         WHERE event_object_schema = coalesce(?, DATABASE()) AND event_object_table = ? AND event_manipulation <> 'UPDATE'",
        "SELECT name FROM sqlite_master WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE",
    ];
    ask(session, path, queries).await?.iter().map(|row| row.get(0)).collect()
}

/// Whether tables other than its partitions inherit from it.
pub(super) async fn has_heirs(session: &mut Session, path: &Path) -> Result<bool> {
    let heirs = sql(
        "SELECT 1 FROM pg_inherits JOIN pg_class ON oid = inhparent WHERE oid = to_regclass($1) AND relkind = 'r'",
    );
    let heirs = heirs.verbatim().bind(path.quoted(Dialect::Postgres));
    Ok(session.dialect() == Dialect::Postgres && !heirs.rows(session).await?.is_empty())
}

pub(super) async fn cascades(
    session: &mut Session,
    path: &Path,
    primary: &[&Column],
) -> Result<Vec<Cascade>> {
    // The constraint, the child's schema and name, whether that is the parent, and a pair of columns.
    let queries = [
        "SELECT c.oid::text, n.nspname::text, t.relname::text, (conrelid = confrelid)::int::bigint,
                (SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = pair.child),
                (SELECT attname::text FROM pg_attribute WHERE attrelid = confrelid AND attnum = pair.parent)
         FROM pg_constraint c JOIN pg_class t ON t.oid = conrelid JOIN pg_namespace n ON n.oid = t.relnamespace,
              unnest(conkey, confkey) pair (child, parent)
         WHERE contype = 'f' AND confrelid = to_regclass($1) AND confdeltype NOT IN ('a', 'r') AND conparentid = 0
         ORDER BY 1",
        // Every foreign key, since MariaDB hides their rules from a role with rights on single tables.
        "SELECT CONCAT(k.table_schema, '.', k.table_name, '.', k.constraint_name), k.table_schema, k.table_name,
                CAST(k.table_schema = k.referenced_table_schema AND k.table_name = k.referenced_table_name AS SIGNED),
                k.column_name, k.referenced_column_name
         FROM information_schema.key_column_usage k
         WHERE k.referenced_table_schema = coalesce(?, DATABASE()) AND k.referenced_table_name = ?
         ORDER BY 1",
        "SELECT t.name || '.' || f.id, NULL, t.name, t.name = f.`table` COLLATE NOCASE, f.`from`, f.`to`
         FROM sqlite_master t, pragma_foreign_key_list(t.name) f
         WHERE t.type = 'table' AND f.`table` = ? COLLATE NOCASE AND f.on_delete NOT IN ('RESTRICT', 'NO ACTION')
         ORDER BY 1, f.seq",
    ];
    let (rows, mut cascades) = (ask(session, path, queries).await?, Vec::new());
    for rows in rows.chunk_by(|a, b| a.get::<&[u8]>(0).ok() == b.get::<&[u8]>(0).ok()) {
        // SQLite leaves the parent's columns out where they are its primary key.
        let pair = |(index, row): (usize, &Row)| {
            let implied = || primary.get(index).map(|column| column.name.clone());
            Ok((row.get(4)?, row.get::<Option<String>>(5)?.or_else(implied).unwrap_or_default()))
        };
        let child = Path { schema: rows[0].get(1)?, name: rows[0].get(2)? };
        let columns = rows.iter().enumerate().map(pair).collect::<Result<_>>()?;
        cascades.push(Cascade { child, own: rows[0].get(3)?, columns });
    }
    Ok(cascades)
}
