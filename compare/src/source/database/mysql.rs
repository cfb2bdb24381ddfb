//! MySQL and MariaDB.

use std::sync::atomic::Ordering::Relaxed;

use evenkeel_store::DatabaseUrl;
use futures_util::TryStreamExt;
use sqlx::{
    AssertSqlSafe, Column as _, ConnectOptions, Connection, Decode, Executor, MySql, Row as _, SqlSafeStr,
    Statement, TypeInfo, ValueRef,
    mysql::{MySqlConnectOptions, MySqlRow, MySqlTypeInfo},
};

use super::{Failure, Relation, connect, positions, undecodable};
use crate::{Column, Decimal, Part, Precision, Request, Result, Row, Sink, Type, Value};

pub(super) async fn read(
    url: &DatabaseUrl,
    relation: &Relation,
    request: &Request,
    sink: &mut dyn Sink,
) -> Result<(), Failure> {
    let options = url.expose().parse::<MySqlConnectOptions>().map_err(Failure::Connecting)?;
    // The user's query runs in the server's own SQL mode, and a TIMESTAMP arrives in UTC.
    let options = options.pipes_as_concat(false).timezone("+00:00".to_owned());
    let mut connection = connect(options.connect()).await?;
    connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
    connection.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await?;

    let statement = connection.prepare(AssertSqlSafe(relation.everything()).into_sql_str()).await?;
    let names: Vec<_> = statement.columns().iter().map(|column| relation.quote(column.name())).collect();
    let wires: Vec<_> = statement.columns().iter().map(|column| Wire::of(column.type_info())).collect();
    let mut columns: Vec<_> =
        statement.columns().iter().zip(&wires).map(|(column, wire)| wire.column(column.name())).collect();
    if let [schema @ .., table] = &relation.path[..] {
        let rows = catalogue(&mut connection, schema.last(), table, &mut columns).await?;
        request.gauge.expected_rows.store(rows, Relaxed);
    }
    // A time whose precision the catalogue does not give is read as text, whose digits show it.
    let wires: Vec<_> = wires.iter().zip(&columns).map(|(wire, column)| wire.given(column)).collect();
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

/// Adds what only the catalogue knows of a table's columns, and returns its estimate of the rows.
async fn catalogue(
    connection: &mut sqlx::MySqlConnection,
    schema: Option<&String>,
    table: &str,
    columns: &mut [Column],
) -> sqlx::Result<u64> {
    let times = sqlx::query_as::<_, (String, i64)>(
        "SELECT CAST(column_name AS CHAR), CAST(datetime_precision AS SIGNED)
         FROM information_schema.columns
         WHERE table_schema = COALESCE(?, DATABASE()) AND table_name = ?
           AND data_type IN ('datetime', 'timestamp')",
    );
    for (name, digits) in times.bind(schema).bind(table).fetch_all(&mut *connection).await? {
        for column in columns.iter_mut().filter(|column| column.name == name) {
            column.precision = digits.try_into().ok().map(Precision::Digits);
        }
    }
    let estimate = sqlx::query_scalar::<_, Option<u64>>(
        "SELECT CAST(table_rows AS UNSIGNED)
         FROM information_schema.tables
         WHERE table_schema = COALESCE(?, DATABASE()) AND table_name = ?",
    );
    Ok(estimate.bind(schema).bind(table).fetch_optional(connection).await?.flatten().unwrap_or(0))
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
    /// `DATETIME`, which has no zone, or `TIMESTAMP`, which is in UTC.
    Time {
        utc: bool,
    },
    TimeText {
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

    fn given(self, column: &Column) -> Self {
        match self {
            Self::Time { utc } if column.precision.is_none() => Self::TimeText { utc },
            other => other,
        }
    }

    fn column(self, name: &str) -> Column {
        let (ty, precision) = match self {
            Self::Boolean => (Type::Boolean, None),
            Self::Signed | Self::Unsigned => (Type::Integer, None),
            Self::Float => (Type::Decimal, Some(Precision::Single)),
            Self::Double => (Type::Decimal, Some(Precision::Double)),
            Self::Decimal => (Type::Decimal, None),
            Self::Date => (Type::Date, None),
            Self::Time { .. } | Self::TimeText { .. } => (Type::Timestamp, None),
            Self::Json => (Type::Json, None),
            Self::Text | Self::Clock => (Type::Text, None),
            Self::Bytes => return Column::new(name, None),
        };
        Column::new(name, ty).rounded_to(precision)
    }

    fn selected(self, name: &str) -> String {
        match self {
            Self::TimeText { utc: true } => format!("CONCAT({name}, 'Z')"),
            Self::TimeText { utc: false } | Self::Clock => format!("CAST({name} AS CHAR)"),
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
        // This also holds of the zero date, which stands for no date.
        if cell.is_null() {
            return Ok(Value::Null);
        }
        let text = <&str as Decode<MySql>>::decode;
        let bytes = <&[u8] as Decode<MySql>>::decode;
        let value = match self.wires[column] {
            Wire::Boolean | Wire::Signed => <i64 as Decode<MySql>>::decode(cell).map(Value::from),
            Wire::Unsigned => {
                <u64 as Decode<MySql>>::decode(cell).map(|n| Value::Number(Decimal::new(n.into(), 0)))
            }
            Wire::Float => <f32 as Decode<MySql>>::decode(cell).map(Value::float),
            Wire::Double => <f64 as Decode<MySql>>::decode(cell).map(Value::float),
            Wire::Decimal => text(cell).and_then(|text| Ok(Value::Number(text.parse()?))),
            Wire::Date => bytes(cell).and_then(|bytes| Ok(Value::Date(time(bytes)?.date()))),
            Wire::Time { utc } => bytes(cell).and_then(|bytes| {
                let time = time(bytes)?;
                let instant = utc.then(|| jiff::tz::Offset::UTC.to_timestamp(time)).transpose()?;
                Ok(instant.map_or(Value::Local(time), Value::Instant))
            }),
            Wire::TimeText { .. } => {
                text(cell).map(|text| (!text.starts_with("0000-00-00")).then_some(text).into())
            }
            // As PostgreSQL prints it, with no zeros at the end of the fraction.
            Wire::Clock => text(cell).map(|text| match text.contains('.') {
                true => text.trim_end_matches('0').trim_end_matches('.').into(),
                false => text.into(),
            }),
            Wire::Json | Wire::Text => text(cell).map(Value::from),
            Wire::Bytes => bytes(cell).map(Value::bytes),
        };
        value.map_err(undecodable)
    }
}

/// A length, then the year, month, day, hour, minute, second and microsecond, less any zeros at the end.
fn time(bytes: &[u8]) -> Result<jiff::civil::DateTime, jiff::Error> {
    let mut padded = [0; 12];
    padded.iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = *byte);
    let [_, year_low, year_high, month, day, hour, minute, second, micros @ ..] = padded;
    let [month, day, hour, minute, second] = [month, day, hour, minute, second].map(u8::cast_signed);
    let (year, micros) = (i16::from_le_bytes([year_low, year_high]), i32::from_le_bytes(micros));
    jiff::civil::DateTime::new(year, month, day, hour, minute, second, micros.saturating_mul(1_000))
}
