//! Copying and deleting the rows of buckets, whatever their columns' types.
//!
//! Each value travels in the form that its own database prints and reads back exactly. Rows wait in a file between the
//! one read and the many inserts, so memory stays bounded and no index is needed to page by.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

use evenkeel_store::{Bucket, Dialect, Error, Executor, Result, Row, Sql, Tx, Value, sql};
use xxhash_rust::xxh3::xxh3_128;

use super::{
    catalog::{Cascade, Column},
    end::End,
    table::Layout,
};

const IN_MEMORY: usize = 8 << 20;
/// Below MariaDB's default `max_allowed_packet`, and SQLite's limit on parameters.
const CHUNK_BYTES: usize = 4 << 20;
const CHUNK_CELLS: usize = 30_000;
const NULL: u32 = u32::MAX;

type Cell = Option<Vec<u8>>;

/// The expression for a column's exact value, as text or bytes.
pub(super) fn printed(dialect: Dialect, column: &Column) -> String {
    let name = dialect.quote(&column.name);
    match dialect {
        Dialect::Postgres => format!("{name}::text"),
        Dialect::MySql if column.binary => format!("CAST({name} AS BINARY)"),
        // A FLOAT alone prints with six digits.
        Dialect::MySql if column.ty == "float" => format!("CAST({name} + 0e0 AS CHAR)"),
        Dialect::MySql => format!("CAST({name} AS CHAR CHARACTER SET utf8mb4)"),
        // Each value has its own type there, whose initial comes first.
        Dialect::Sqlite => {
            format!(
                "substr(typeof({name}), 1, 1) || CASE typeof({name}) WHEN 'real' THEN quote({name}) ELSE {name} END"
            )
        }
    }
}

pub(super) async fn any(on: &mut impl Executor, layout: &Layout, buckets: &[Bucket]) -> Result<bool> {
    let any = format!("SELECT 1 FROM {} WHERE {} LIMIT 1", layout.quoted, layout.within(buckets));
    Ok(sql(any).verbatim().patient().optional(on).await?.is_some())
}

/// What a table held of some buckets, whatever the order of the rows.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Digest {
    pub(super) rows: u64,
    hashes: u128,
}

/// Writes the buckets' rows to `spool`.
async fn read(
    on: &mut impl Executor,
    layout: &Layout,
    buckets: &[Bucket],
    lock: &str,
    spool: &mut (impl Write + Send),
) -> Result<Digest> {
    let values: Vec<_> = layout.stored_columns().map(|column| printed(layout.dialect, column)).collect();
    let select = format!(
        "SELECT {} FROM {} WHERE {} {lock}",
        values.join(", "),
        layout.quoted,
        layout.within(buckets)
    );
    let (mut digest, mut cells) = (Digest::default(), Vec::new());
    let keep = |row: Row| {
        cells.clear();
        for index in 0..values.len() {
            append_cell(&mut cells, row.get(index)?);
        }
        digest.rows += 1;
        digest.hashes = digest.hashes.wrapping_add(xxh3_128(&cells));
        spool.write_all(&cells).map_err(spool_failed)
    };
    sql(select).verbatim().patient().for_each(on, keep).await?;
    Ok(digest)
}

/// Keeps everyone else from changing the buckets' rows, and says what they are now.
pub(super) async fn lock(tx: &mut Tx<'_>, layout: &Layout, buckets: &[Bucket]) -> Result<Digest> {
    read(tx, layout, buckets, layout.dialect.pick("FOR UPDATE", "FOR UPDATE", ""), &mut io::sink()).await
}

pub(super) async fn copy(
    from: &End<'_>,
    to: &End<'_>,
    layout: &Layout,
    buckets: &[Bucket],
) -> Result<Digest> {
    let columns: Vec<_> = layout.stored_columns().collect();
    let mut spool = BufWriter::new(tempfile::spooled_tempfile(IN_MEMORY));
    let mut session = from.session().await?;
    // Only PostgreSQL needs the transaction's settings, and on SQLite one would stop every writer.
    let digest = if layout.dialect == Dialect::Postgres {
        let mut tx = from.begin(&mut session).await?;
        let digest = read(&mut tx, layout, buckets, "", &mut spool).await?;
        tx.commit().await?;
        digest
    } else {
        read(&mut session, layout, buckets, "", &mut spool).await?
    };
    drop(session);

    let mut spool = spool.into_inner().map_err(|error| spool_failed(error.into_error()))?;
    spool.rewind().map_err(spool_failed)?;
    let mut spool = BufReader::new(spool);
    loop {
        let cells = read_chunk(&mut spool, columns.len()).map_err(spool_failed)?;
        if cells.is_empty() {
            return Ok(digest);
        }
        let mut session = to.session().await?;
        let mut tx = to.begin(&mut session).await?;
        // Whoever removes the copy then waits for this part, even if we have stopped waiting for its commit.
        let arriving = sql("SELECT 1 FROM evenkeel_buckets WHERE bucket = ANY($1) {for share}");
        arriving.bind(Bucket::list(buckets)).rows(&mut tx).await?;
        insert(layout, &columns, &cells).verbatim().patient().execute(&mut tx).await?;
        to.commit(tx).await?;
    }
}

fn spool_failed(error: io::Error) -> Error {
    Error::Setup(format!("cannot keep the rows in a temporary file: {error}"))
}

fn append_cell(cells: &mut Vec<u8>, cell: Option<&[u8]>) {
    cells.extend(cell.map_or(NULL, |bytes| bytes.len() as u32).to_le_bytes());
    cells.extend(cell.unwrap_or_default());
}

/// The cells of the next rows, one row after another.
fn read_chunk(spool: &mut BufReader<impl Read>, width: usize) -> io::Result<Vec<Cell>> {
    let (mut cells, mut bytes) = (Vec::new(), 0);
    while bytes < CHUNK_BYTES && cells.len() + width <= CHUNK_CELLS && !spool.fill_buf()?.is_empty() {
        for _ in 0..width {
            let mut length = [0; 4];
            spool.read_exact(&mut length)?;
            let mut cell =
                Some(u32::from_le_bytes(length)).filter(|it| *it != NULL).map(|it| vec![0; it as usize]);
            cell.iter_mut().try_for_each(|cell| spool.read_exact(cell))?;
            bytes += cell.as_ref().map_or(0, Vec::len);
            cells.push(cell);
        }
    }
    Ok(cells)
}

fn insert<'a>(layout: &Layout, columns: &[&Column], cells: &'a [Cell]) -> Sql<'a> {
    let (dialect, rows) = (layout.dialect, cells.chunks(columns.len()));
    let text = |cell: &'a Cell| Value::Text(cell.as_deref().map(String::from_utf8_lossy));
    let mut values = Vec::new();
    let source = if dialect == Dialect::Postgres {
        values.extend(
            (0..columns.len()).map(|index| Value::List(rows.clone().map(|row| text(&row[index])).collect())),
        );
        let list =
            |each: &dyn Fn(usize) -> String| (0..columns.len()).map(each).collect::<Vec<_>>().join(", ");
        format!(
            "OVERRIDING SYSTEM VALUE SELECT {} FROM unnest({}) AS given ({})",
            list(&|index| format!("c{index}::{}", columns[index].ty)),
            list(&|index| format!("${}", index + 1)),
            list(&|index| format!("c{index}"))
        )
    } else {
        let mut placeholder = |(column, cell): (&&Column, &'a Cell)| {
            let (expression, value) = match (dialect, cell.as_deref()) {
                (Dialect::Sqlite, Some([b'i', digits @ ..])) => ("CAST(? AS INTEGER)", digits.into()),
                (Dialect::Sqlite, Some([b'r', digits @ ..])) => ("CAST(? AS REAL)", digits.into()),
                (Dialect::Sqlite, Some([b't', text @ ..])) => ("CAST(? AS TEXT)", text.into()),
                (Dialect::Sqlite, Some([_, bytes @ ..])) => ("?", bytes.into()),
                (_, bytes) if column.binary => ("?", bytes.into()),
                _ => ("?", text(cell)),
            };
            values.push(value);
            expression
        };
        let tuples =
            rows.map(|row| columns.iter().zip(row).map(&mut placeholder).collect::<Vec<_>>().join(", "));
        format!("VALUES ({})", tuples.collect::<Vec<_>>().join("), ("))
    };
    // Two shards may each have met one business key or request key, and either row serves.
    let (ignore, if_absent) = match dialect {
        // A table's own `ON CONFLICT REPLACE` would overwrite another bucket's row.
        Dialect::Sqlite if layout.is_declared() => ("OR ABORT", ""),
        _ if layout.is_declared() => ("", ""),
        _ if let Some(replace) = layout.on_conflict => ("", replace),
        Dialect::MySql => ("IGNORE", ""),
        _ => ("", "ON CONFLICT DO NOTHING"),
    };
    let names = columns.iter().map(|column| dialect.quote(&column.name)).collect::<Vec<_>>().join(", ");
    let statement = format!("INSERT {ignore} INTO {} ({names}) {source} {if_absent}", layout.quoted);
    values.into_iter().fold(sql(statement), Sql::bind)
}

/// Returns how many rows there were. It refuses where a foreign key would take rows along that are not the buckets'.
pub(super) async fn delete(tx: &mut Tx<'_>, layout: &Layout, buckets: &[Bucket]) -> Result<u64> {
    let (Layout { dialect, quoted, .. }, within) = (layout, layout.within(buckets));
    for Cascade { child, own, columns } in &layout.cascades {
        let (theirs, ours): (Vec<_>, Vec<_>) =
            columns.iter().map(|(a, b)| (dialect.quote(a), dialect.quote(b))).unzip();
        let others = if *own { format!("({within}) IS NOT TRUE") } else { "TRUE".into() };
        let dependants = sql(format!(
            "SELECT 1 FROM {} WHERE ({}) IN (SELECT {} FROM {quoted} WHERE {within}) AND {others} LIMIT 1",
            child.quoted(*dialect),
            theirs.join(", "),
            ours.join(", ")
        ));
        if dependants.verbatim().patient().optional(tx).await?.is_some() {
            return Err(Error::Conflict(format!(
                "rows of {} refer to it and do not move with it, so they would be deleted or left behind: \
                 declare that table after this one, with the same key",
                child.name
            )));
        }
    }
    let rows = format!("FROM {quoted} WHERE {within}");
    // Rows that a cascade within the table takes are not always counted as deleted.
    let counted = match layout.cascades.iter().any(|cascade| cascade.own) {
        true => {
            Some(sql(format!("SELECT count(*) {rows}")).verbatim().patient().row(tx).await?.get::<i64>(0)?)
        }
        false => None,
    };
    // MySQL shows no foreign key of a table that the role has no right to, and would cascade into it all the same.
    let checks = |on: u8| (*dialect == Dialect::MySql).then(|| sql(format!("SET foreign_key_checks = {on}")));
    if let Some(off) = checks(0) {
        off.script(tx).await?;
    }
    let deleted = sql(format!("DELETE {rows}")).verbatim().patient().execute(tx).await?;
    if let Some(on) = checks(1) {
        on.script(tx).await?;
    }
    Ok(counted.map_or(deleted, i64::cast_unsigned))
}
