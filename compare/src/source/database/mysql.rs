//! MySQL and MariaDB.

use std::sync::atomic::Ordering::Relaxed;

use evenkeel_store::{
    DatabaseUrl, Link,
    defaults::{connect_to_mysql, localize_arguments},
};
use futures_util::TryStreamExt;
use sqlx::{
    AssertSqlSafe, Column as _, Connection, Decode, Executor, MySql, Row as _, SqlSafeStr, Statement,
    TypeInfo, ValueRef,
    mysql::{MySqlConnection, MySqlRow, MySqlTypeInfo, MySqlValueRef},
};

use super::{Failure, Relation, connect, positions, undecodable};
use crate::{Column, Decimal, Part, Precision, Request, Result, Row, Sink, Type, Value, value::decimal};

pub(super) const BEGIN: &str =
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";

pub(super) async fn open(url: &DatabaseUrl) -> Result<MySqlConnection, Failure> {
    connect(connect_to_mysql(url)).await
}

pub(super) async fn read(
    mut connection: MySqlConnection,
    relation: &Relation,
    request: &Request,
    sink: &mut dyn Sink,
) -> Result<(), Failure> {
    let relation = &localized(&mut connection, relation).await?;
    let statement = connection.prepare(AssertSqlSafe(relation.everything()).into_sql_str()).await?;
    let names: Vec<_> = statement.columns().iter().map(|column| relation.quote(column.name())).collect();
    let wires: Vec<_> = statement.columns().iter().map(|column| Wire::of(column.type_info())).collect();
    let mut columns = Vec::new();
    for (column, wire) in statement.columns().iter().zip(&wires) {
        let precision = match wire {
            Wire::Float => Some(Precision::Single),
            Wire::Double => Some(Precision::Double),
            Wire::Time { .. } => {
                Some(Precision::Digits(time_digits(&mut connection, relation, column.name()).await?))
            }
            _ => None,
        };
        columns.push(Column::new(column.name(), wire.ty()).rounded_to(precision));
    }
    if request.only.is_none() {
        request.gauge.expected_rows.store(estimate(&mut connection, relation).await?, Relaxed);
    }
    let wanted = sink.begin(Part::new(&relation.name, columns))?;

    let selected = |column: usize| wires[column].selected(&names[column]);
    let (sql, args) = relation.select(&wanted, selected, |column, _| format!("{} = ?", selected(column)));
    let positions = positions(&wanted, wires.len());
    let query = args.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, arg| query.bind(arg));
    let mut rows = query.fetch(&mut connection);
    while let Some(row) = rows.try_next().await? {
        sink.row(0, &Selected { wires: &wires, positions: &positions, row })?;
    }
    drop(rows);
    Ok(connection.close().await?)
}

/// The relation, with its times as this session must be given them.
async fn localized(connection: &mut MySqlConnection, relation: &Relation) -> Result<Relation, Failure> {
    let mut localized = relation.clone();
    let times = localized.args.iter_mut().enumerate().filter(|(index, _)| relation.times.contains(index));
    let link = &mut Link::borrowed(evenkeel_store::Connection::MySql(connection), None);
    localize_arguments(link, &relation.from, times.collect())
        .await
        .map_err(|error| relation.failure(error))?;
    Ok(localized)
}

/// The driver does not tell a column's precision, but a time of the column's type prints with all its digits.
async fn time_digits(
    connection: &mut MySqlConnection,
    relation: &Relation,
    column: &str,
) -> sqlx::Result<u8> {
    let (column, from) = (relation.quote(column), &relation.from);
    let sql = format!(
        "SELECT CAST(COALESCE(MAX({column}), TIMESTAMP '2000-01-01 00:00:00') AS CHAR) FROM {from} WHERE FALSE"
    );
    let query =
        relation.args.iter().fold(sqlx::query_scalar(AssertSqlSafe(sql)), |query, arg| query.bind(arg));
    let printed: String = query.fetch_one(connection).await?;
    Ok(printed.split_once('.').map_or(0, |(_, digits)| digits.len() as u8))
}

async fn estimate(connection: &mut MySqlConnection, relation: &Relation) -> sqlx::Result<u64> {
    let [schema @ .., table] = &relation.path[..] else { return Ok(0) };
    let estimate = sqlx::query_scalar::<_, Option<u64>>(
        "SELECT CAST(table_rows AS UNSIGNED)
         FROM information_schema.tables
         WHERE table_schema = COALESCE(?, DATABASE()) AND table_name = ?",
    );
    Ok(estimate.bind(schema.last()).bind(table).fetch_optional(connection).await?.flatten().unwrap_or(0))
}

/// How a column's values arrive.
#[derive(Clone, Copy, PartialEq)]
enum Wire {
    Boolean,
    Signed,
    Unsigned,
    Float,
    Double,
    Decimal,
    Date,
    /// `DATETIME`, which has no zone, or `TIMESTAMP`, which is read in UTC.
    Time {
        utc: bool,
    },

    /// `TIME`.
    Clock,
    Json,
    Text,
    Bytes,
}

impl Wire {
    fn of(ty: &MySqlTypeInfo) -> Self {
        match ty.name() {
            _ if <str as sqlx::Type<MySql>>::compatible(ty) => Self::Text,
            "BOOLEAN" => Self::Boolean,
            "BIT" | "YEAR" => Self::Unsigned,
            name if name.ends_with("INT UNSIGNED") => Self::Unsigned,
            name if name.ends_with("INT") => Self::Signed,
            "FLOAT" => Self::Float,
            "DOUBLE" => Self::Double,
            "DECIMAL" => Self::Decimal,
            "DATE" => Self::Date,
            "DATETIME" => Self::Time { utc: false },
            "TIMESTAMP" => Self::Time { utc: true },
            "TIME" => Self::Clock,
            "JSON" => Self::Json,
            "SET" => Self::Text,
            _ => Self::Bytes,
        }
    }

    fn ty(self) -> Option<Type> {
        Some(match self {
            Self::Boolean => Type::Boolean,
            Self::Signed | Self::Unsigned => Type::Integer,
            Self::Float | Self::Double | Self::Decimal => Type::Decimal,
            Self::Date => Type::Date,
            Self::Time { .. } => Type::Timestamp,
            Self::Json => Type::Json,
            Self::Text | Self::Clock => Type::Text,
            Self::Bytes => return None,
        })
    }

    /// Times are read as text: sqlx 0.9.1 formats an error message for each binary one, which takes far longer.
    fn selected(self, name: &str) -> String {
        match self {
            // By way of the stored number, since the session's zone may have an hour twice. The zero date is 0.
            Self::Time { utc: true } => format!(
                "CONCAT(TIMESTAMP '1970-01-01 00:00:00' + INTERVAL NULLIF(UNIX_TIMESTAMP({name}), 0) SECOND, 'Z')"
            ),
            Self::Time { utc: false } | Self::Date | Self::Clock => format!("CAST({name} AS CHAR)"),
            _ => name.to_owned(),
        }
    }
}

struct Selected<'a> {
    wires: &'a [Wire],
    positions: &'a [usize],
    row: MySqlRow,
}

impl Row for Selected<'_> {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        let cell = self.row.try_get_raw(self.positions[column]).map_err(undecodable)?;
        if cell.is_null() {
            return Ok(Value::Null);
        }
        // Each arm builds its value in place: moving one costs more than decoding it.
        Ok(match self.wires[column] {
            Wire::Json | Wire::Text => decode::<&str>(cell)?.into(),
            Wire::Boolean | Wire::Signed => decode::<i64>(cell)?.into(),
            Wire::Unsigned => Value::Number(Decimal::new(decode::<u64>(cell)?.into(), 0)),
            Wire::Float => Value::float(decode::<f32>(cell)?),
            Wire::Double => Value::float(decode::<f64>(cell)?),
            Wire::Decimal => {
                let text = decode::<&str>(cell)?;
                match decimal::short(text) {
                    Some((units, places)) => Value::Number(Decimal::new(units.into(), places)),
                    None => Value::Number(text.parse()?),
                }
            }
            Wire::Date | Wire::Time { .. } => match decode::<&str>(cell)? {
                zero if zero.starts_with("0000-00-00") => Value::Null,
                time => time.into(),
            },
            // As PostgreSQL prints it, with no zeros at the end of the fraction.
            Wire::Clock => match decode::<&str>(cell)? {
                clock if clock.contains('.') => clock.trim_end_matches('0').trim_end_matches('.').into(),
                clock => clock.into(),
            },
            Wire::Bytes => Value::bytes(decode(cell)?),
        })
    }
}

#[inline(always)]
fn decode<'a, T: Decode<'a, MySql>>(cell: MySqlValueRef<'a>) -> Result<T> {
    T::decode(cell).map_err(undecodable)
}
