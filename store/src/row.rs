//! Rows of any driver.

use std::borrow::Cow;

use jiff::{Timestamp, civil::DateTime, tz::Offset};
use sqlx::Row as _;

use crate::Result;

pub(crate) enum AnyRow {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::postgres::PgRow),
    #[cfg(feature = "mysql")]
    MySql(sqlx::mysql::MySqlRow),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::sqlite::SqliteRow),
}

macro_rules! any_row_from {
    ($feature:literal, $driver:ident, $row:ty) => {
        #[cfg(feature = $feature)]
        impl From<$row> for AnyRow {
            fn from(row: $row) -> Self {
                Self::$driver(row)
            }
        }
    };
}

any_row_from!("postgres", Postgres, sqlx::postgres::PgRow);
any_row_from!("mysql", MySql, sqlx::mysql::MySqlRow);
any_row_from!("sqlite", Sqlite, sqlx::sqlite::SqliteRow);

/// A row of a result.
pub struct Row(pub(crate) AnyRow);

impl Row {
    /// The column at this index.
    pub fn get<'r, T: Column<'r>>(&'r self, index: usize) -> Result<T> {
        T::read(self, index)?.ok_or_else(|| undecodable(index, "it is NULL").into())
    }

    /// The JSON text at this index, parsed. NULL is read as JSON's `null`.
    pub fn json<T: serde::de::DeserializeOwned>(&self, index: usize) -> Result<T> {
        Ok(serde_json::from_slice(self.get::<Option<&[u8]>>(index)?.unwrap_or(b"null"))?)
    }
}

/// A type that a column can be read as.
pub trait Column<'r>: Sized {
    /// The value, or `None` for NULL.
    fn read(row: &'r Row, index: usize) -> Result<Option<Self>>;
}

impl<'r, T: Column<'r>> Column<'r> for Option<T> {
    fn read(row: &'r Row, index: usize) -> Result<Option<Self>> {
        T::read(row, index).map(Some)
    }
}

impl Column<'_> for i64 {
    fn read(row: &Row, index: usize) -> Result<Option<Self>> {
        Ok(each_driver!(&row.0, AnyRow(row) => row.try_get_unchecked(index))?)
    }
}

/// From an integer column, since the databases share no other type for it.
impl Column<'_> for bool {
    fn read(row: &Row, index: usize) -> Result<Option<Self>> {
        Ok(i64::read(row, index)?.map(|number| number != 0))
    }
}

impl<'r> Column<'r> for &'r [u8] {
    fn read(row: &'r Row, index: usize) -> Result<Option<Self>> {
        Ok(each_driver!(&row.0, AnyRow(row) => row.try_get_unchecked(index))?)
    }
}

/// Lossy, since SQLite lets any bytes into a text column and one such row must not stop a reader.
impl<'r> Column<'r> for Cow<'r, str> {
    fn read(row: &'r Row, index: usize) -> Result<Option<Self>> {
        let text =
            |bytes| str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed);
        Ok(<&[u8]>::read(row, index)?.map(text))
    }
}

impl Column<'_> for String {
    fn read(row: &Row, index: usize) -> Result<Option<Self>> {
        Ok(Cow::read(row, index)?.map(Cow::into_owned))
    }
}

impl Column<'_> for Timestamp {
    fn read(row: &Row, index: usize) -> Result<Option<Self>> {
        let Some(bytes) = <&[u8]>::read(row, index)? else { return Ok(None) };
        let time = match row.0 {
            #[cfg(feature = "postgres")]
            AnyRow::Postgres(_) => postgres_time(bytes),
            #[cfg(feature = "mysql")]
            AnyRow::MySql(_) => mysql_time(bytes).map(in_utc),
            #[cfg(feature = "sqlite")]
            AnyRow::Sqlite(_) => str::from_utf8(bytes).ok().and_then(|text| text.parse().ok()).map(in_utc),
        };
        Ok(Some(time.ok_or_else(|| undecodable(index, "it is not a time"))?))
    }
}

/// Microseconds since 2000, where the extremes stand for the infinities.
#[cfg(feature = "postgres")]
fn postgres_time(bytes: &[u8]) -> Option<Timestamp> {
    let micros = i64::from_be_bytes(bytes.try_into().ok()?).saturating_add(946_684_800_000_000);
    Some(Timestamp::from_microsecond(micros).unwrap_or(if micros < 0 {
        Timestamp::MIN
    } else {
        Timestamp::MAX
    }))
}

/// A length, then the fields from the year down, with trailing zeros left out.
#[cfg(feature = "mysql")]
fn mysql_time(bytes: &[u8]) -> Option<DateTime> {
    let field = |index: usize| bytes.get(index + 1).copied().unwrap_or(0);
    let year = i16::from_le_bytes([0, 1].map(field));
    let [month, day, hour, minute, second] = [2, 3, 4, 5, 6].map(|index| field(index).cast_signed());
    let micros = i32::from_le_bytes([7, 8, 9, 10].map(field));
    DateTime::new(year, month, day, hour, minute, second, micros.checked_mul(1000)?).ok()
}

#[allow(dead_code, reason = "PostgreSQL alone has no use for it")]
fn in_utc(time: DateTime) -> Timestamp {
    Offset::UTC.to_timestamp(time).unwrap_or(Timestamp::MAX)
}

fn undecodable(index: usize, why: &str) -> sqlx::Error {
    sqlx::Error::ColumnDecode { index: index.to_string(), source: why.into() }
}
