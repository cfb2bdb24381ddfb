//! SQLite, where a column's type is only an intention and each value has its own.

use std::time::Duration;

use evenkeel_store::DatabaseUrl;
use futures_util::{FutureExt, TryStreamExt};
use sqlx::{
    AssertSqlSafe, Column as _, ConnectOptions, Connection, Executor, Row as _, SqlSafeStr, SqliteConnection,
    Statement, TypeInfo, ValueRef,
    sqlite::{SqliteConnectOptions, SqliteRow},
};

use super::{Failure, Relation, connect, positions, undecodable};
use crate::{Column, Part, Precision, Request, Result, Row, Sink, Type, Value};

pub(super) const BEGIN: &str = "BEGIN";

pub(super) async fn open(url: &DatabaseUrl) -> Result<SqliteConnection, Failure> {
    let options = url.expose().parse::<SqliteConnectOptions>().map_err(Failure::Connecting)?;
    let options = options
        .read_only(true)
        .create_if_missing(false)
        .busy_timeout(Duration::from_secs(30))
        .row_buffer_size(4096);
    connect(options.connect()).await
}

pub(super) async fn read(
    mut connection: SqliteConnection,
    relation: &Relation,
    request: &Request,
    sink: &mut dyn Sink,
) -> Result<(), Failure> {
    let columns = describe(&mut connection, relation).await?;
    let names: Vec<_> = columns.iter().map(|column| relation.quote(&column.name)).collect();
    let is_uuid: Vec<_> = columns.iter().map(|column| column.ty == Some(Type::Uuid)).collect();
    let wanted = sink.begin(Part::new(&relation.name, columns))?;

    let selected = |column: usize| names[column].clone();
    let condition = |column: usize, number| match (&names[column], is_uuid[column]) {
        (name, false) => format!("{name} = ?{number}"),
        // A UUID may be stored as bytes, or as text in any spelling.
        (name, true) => format!(
            "lower(replace(trim(iif(typeof({name}) = 'blob', hex({name}), {name}), '{{ }}'), '-', '')) = replace(?{number}, '-', '')"
        ),
    };
    let (sql, args) = relation.select(&wanted, selected, condition);
    let positions = positions(&wanted, names.len());
    let query = args.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, arg| query.bind(arg));
    let mut rows = query.fetch(&mut connection);
    loop {
        // sqlx's thread would wake this one for every row, which costs more than the row. So they gather meanwhile.
        match rows.try_next().now_or_never().transpose()? {
            Some(Some(row)) => sink.row(0, &Selected { positions: &positions, row })?,
            Some(None) => break,
            None => request.sleep(Duration::from_millis(1)).await?,
        }
    }
    drop(rows);
    Ok(connection.close().await?)
}

async fn describe(connection: &mut SqliteConnection, relation: &Relation) -> sqlx::Result<Vec<Column>> {
    let statement = connection.prepare(AssertSqlSafe(relation.everything()).into_sql_str()).await?;
    let declarations: Vec<(String, String)> = sqlx::query_as("SELECT name, type FROM pragma_table_xinfo(?)")
        .bind(relation.path.last())
        .fetch_all(&mut *connection)
        .await?;
    let mut columns = Vec::new();
    for column in statement.columns() {
        let declared = declarations.iter().find(|(name, _)| name == column.name());
        let declared = declared.map_or(column.type_info().name(), |(_, ty)| ty).to_ascii_uppercase();
        let (ty, precision) = match intended(&declared) {
            Some(known) => known,
            None => {
                (holds_numbers(connection, relation, column.name()).await?.then_some(Type::Decimal), None)
            }
        };
        columns.push(Column::new(column.name(), ty).rounded_to(precision));
    }
    Ok(columns)
}

/// What a declared type says of the values, unless it says nothing.
fn intended(declared: &str) -> Option<(Option<Type>, Option<Precision>)> {
    const WORDS: [(&[&str], Option<Type>); 9] = [
        (&["BOOL"], Some(Type::Boolean)),
        (&["DATETIME", "TIMESTAMP"], Some(Type::Timestamp)),
        (&["DATE"], Some(Type::Date)),
        (&["JSON"], Some(Type::Json)),
        (&["UUID"], Some(Type::Uuid)),
        (&["INT"], Some(Type::Integer)),
        (&["CHAR", "CLOB", "TEXT"], Some(Type::Text)),
        (&["NUM", "DEC", "MONEY"], Some(Type::Decimal)),
        (&["BLOB"], None),
    ];
    let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    if has(&["REAL", "FLOA", "DOUB"]) {
        return Some((Some(Type::Decimal), Some(Precision::Double)));
    }
    WORDS.iter().find(|(words, _)| has(words)).map(|(_, ty)| (*ty, None))
}

/// An expression has no declared type, so its first value speaks for it.
async fn holds_numbers(
    connection: &mut SqliteConnection,
    relation: &Relation,
    column: &str,
) -> sqlx::Result<bool> {
    let (column, from) = (relation.quote(column), &relation.from);
    let sql = format!(
        "SELECT typeof({column}) IN ('integer', 'real') FROM {from} WHERE {column} IS NOT NULL LIMIT 1"
    );
    let query =
        relation.args.iter().fold(sqlx::query_scalar(AssertSqlSafe(sql)), |query, arg| query.bind(arg));
    Ok(query.fetch_optional(connection).await?.unwrap_or(false))
}

struct Selected<'a> {
    positions: &'a [usize],
    row: SqliteRow,
}

impl Row for Selected<'_> {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        let (row, at) = (&self.row, self.positions[column]);
        let cell = row.try_get_raw(at).map_err(undecodable)?;
        let value = match cell.type_info().name() {
            _ if cell.is_null() => Ok(Value::Null),
            "INTEGER" => row.try_get_unchecked::<i64, _>(at).map(Value::from),
            "REAL" => row.try_get_unchecked::<f64, _>(at).map(Value::float),
            "BLOB" => row.try_get_unchecked::<&[u8], _>(at).map(Value::bytes),
            _ => row.try_get_unchecked::<&str, _>(at).map(Value::from),
        };
        value.map_err(undecodable)
    }
}
