//! PostgreSQL, in its binary format: by `COPY`, or by a plain `SELECT` when there are arguments.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use evenkeel_store::{
    DatabaseUrl,
    defaults::{adopt_postgres_defaults, postgres_options},
};
use futures_util::TryStreamExt;
use sqlx::{
    AssertSqlSafe, Column as _, Connection, Executor, PgConnection, Postgres, Row as _, SqlSafeStr,
    Statement,
    postgres::{PgColumn, PgRow},
};

use super::{Failure, Relation, connect, positions, postgres_binary::Wire, undecodable};
use crate::{Column, Part, Precision, Request, Result, Row, Sink, Type, Value};

/// The transaction stays idle while the other side gets ready, and while rows are spilled. Floats that arrive as
/// text, as in an array, need all their digits.
pub(super) const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
                                SET LOCAL idle_in_transaction_session_timeout = 0;
                                SET LOCAL extra_float_digits = 3";

pub(super) async fn open(url: &DatabaseUrl) -> Result<PgConnection, Failure> {
    connect(async { PgConnection::connect_with(&postgres_options(url)?).await }).await
}

pub(super) async fn read(
    mut connection: PgConnection,
    relation: &Relation,
    request: &Request,
    sink: &mut dyn Sink,
) -> Result<(), Failure> {
    // A table stays in UTC, so that its arrays and ranges of times print alike on servers in different zones.
    if relation.path.is_empty() || is_view(&mut connection, relation).await? {
        connect(adopt_postgres_defaults(&mut connection, &relation.url)).await?;
    }
    let (columns, wires) = describe(&mut connection, relation).await?;
    let names: Vec<_> = columns.iter().map(|column| relation.quote(&column.name)).collect();
    if !relation.path.is_empty() && request.only.is_none() {
        let estimate = sqlx::query_scalar("SELECT reltuples::bigint FROM pg_class WHERE oid = $1::regclass");
        let rows: i64 = estimate.bind(&relation.from).persistent(false).fetch_one(&mut connection).await?;
        request.gauge.expected_rows.store(rows.try_into().unwrap_or(0), Relaxed);
    }
    let wanted = sink.begin(Part::new(&relation.name, columns))?;

    let selected = |column: usize| format!("{}{}", names[column], wires[column].cast());
    let (sql, args) = relation.select(&wanted, selected, |column, parameter| {
        let ty = match wires[column].ty() {
            Some(Type::Integer) => "bigint",
            Some(Type::Uuid) => "uuid",
            _ => "text",
        };
        format!("{} = ${parameter}::{ty}", selected(column))
    });
    let layout = Layout { positions: positions(&wanted, wires.len()), wires };
    if args.is_empty() {
        copy(&mut connection, &sql, &layout, sink).await?;
    } else {
        let query = args.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, arg| query.bind(arg));
        let mut rows = query.persistent(false).fetch(&mut connection);
        while let Some(row) = rows.try_next().await? {
            sink.row(0, &Selected { layout: &layout, row })?;
        }
    }
    connection.execute("ROLLBACK").await?;
    Ok(connection.close().await?)
}

async fn is_view(connection: &mut PgConnection, relation: &Relation) -> sqlx::Result<bool> {
    let kind = sqlx::query_scalar("SELECT relkind = 'v' FROM pg_class WHERE oid = $1::regclass");
    kind.bind(&relation.from).persistent(false).fetch_one(connection).await
}

async fn describe(
    connection: &mut PgConnection,
    relation: &Relation,
) -> sqlx::Result<(Vec<Column>, Vec<Wire>)> {
    let parameters = vec![<str as sqlx::Type<Postgres>>::type_info(); relation.args.len()];
    let statement =
        connection.prepare_with(AssertSqlSafe(relation.everything()).into_sql_str(), &parameters).await?;
    let (mut columns, mut wires) = (Vec::new(), Vec::new());
    for column in statement.columns() {
        let wire = Wire::of(column.type_info().oid().map_or(0, |oid| oid.0));
        let precision = match wire {
            Wire::Float4 => Some(Precision::Single),
            Wire::Float8 => Some(Precision::Double),
            Wire::Local | Wire::Instant => Some(Precision::Digits(time_digits(connection, column).await?)),
            _ => None,
        };
        columns.push(Column::new(column.name(), wire.ty()).rounded_to(precision));
        wires.push(wire);
    }
    // Behind a pooler, a statement left prepared would be in the next client's way.
    connection.clear_cached_statements().await?;
    Ok((columns, wires))
}

async fn time_digits(connection: &mut PgConnection, column: &PgColumn) -> sqlx::Result<u8> {
    let declared: Option<i32> =
        sqlx::query_scalar("SELECT atttypmod FROM pg_attribute WHERE attrelid = $1 AND attnum = $2")
            .bind(column.relation_id())
            .bind(column.relation_attribute_no())
            .persistent(false)
            .fetch_optional(connection)
            .await?;
    Ok(declared.and_then(|digits| digits.try_into().ok()).unwrap_or(6))
}

async fn copy(
    connection: &mut PgConnection,
    sql: &str,
    layout: &Layout,
    sink: &mut dyn Sink,
) -> Result<(), Failure> {
    /// The signature, the flags and the length of an extension that no version has.
    const HEADER: usize = 19;
    let mut messages = connection.copy_out_raw(&format!("COPY ({sql}) TO STDOUT (FORMAT binary)")).await?;
    let (mut skip, mut cells) = (HEADER, Vec::new());
    // The protocol sends one row in each message, with the header before the first.
    while let Some(message) = messages.try_next().await? {
        let bytes = message.get(std::mem::take(&mut skip)..).unwrap_or_default();
        if !matches!(bytes, [] | [0xff, 0xff]) {
            split(bytes, &mut cells)
                .ok_or_else(|| sqlx::Error::Protocol("a malformed row in COPY".into()))?;
            sink.row(0, &Copied { layout, bytes, cells: &cells })?;
        }
    }
    Ok(())
}

/// Finds the cells of a row: a count, then for each a length, which is negative for NULL, and the bytes.
fn split(bytes: &[u8], cells: &mut Vec<Option<Range<usize>>>) -> Option<()> {
    cells.clear();
    let mut at = 2;
    for _ in 0..u16::from_be_bytes(*bytes.first_chunk()?) {
        let length = usize::try_from(i32::from_be_bytes(*bytes.get(at..)?.first_chunk()?)).ok();
        cells.push(length.map(|length| at + 4..at + 4 + length));
        at += 4 + length.unwrap_or(0);
    }
    (at == bytes.len()).then_some(())
}

struct Layout {
    wires: Vec<Wire>,
    positions: Vec<usize>,
}

struct Copied<'a> {
    layout: &'a Layout,
    bytes: &'a [u8],
    cells: &'a [Option<Range<usize>>],
}

impl Row for Copied<'_> {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        match self.cells.get(self.layout.positions[column]) {
            Some(Some(cell)) => self.layout.wires[column].decode(&self.bytes[cell.clone()]),
            _ => Ok(Value::Null),
        }
    }
}

struct Selected<'a> {
    layout: &'a Layout,
    row: PgRow,
}

impl Row for Selected<'_> {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        let cell = self.row.try_get_raw(self.layout.positions[column]).map_err(undecodable)?;
        // Only NULL has no bytes.
        cell.as_bytes().map_or(Ok(Value::Null), |bytes| self.layout.wires[column].decode(bytes))
    }
}
