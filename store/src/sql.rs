//! Portable statements.

use std::{borrow::Cow, time::Duration};

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, query::Query};

use crate::{
    Column, Connection, Dialect, Error, Executor, Link, Result, Row, Schema, Value,
    row::AnyRow,
    session::{DEADLINE, guarded},
};

/// MySQL and SQLite spell lists out, so longer statements seldom recur and would only fill the cache.
const CACHED_PARAMETERS: usize = 64;

/// A statement that is written once for every database.
///
/// - `$1`, `$2`… are its parameters, and `= ANY($1)` takes a [`Value::list`].
/// - `{now}` and `{now + $1}`, given a duration, are database time.
/// - `{for update}`, `{skip locked}`, `{for share}` and `{for key share}` lock what is selected.
/// - `INSERT {ignore} INTO … {if absent}` skips rows that exist, and counts only the others.
/// - Names that begin with `evenkeel_` get the schema.
pub fn sql<'a>(text: impl Into<Cow<'a, str>>) -> Sql<'a> {
    Sql { text: text.into(), values: Vec::new(), deadline: DEADLINE, verbatim: false, recurring: false }
}

/// The database's time.
pub async fn now(on: &mut impl Executor) -> Result<jiff::Timestamp> {
    sql("SELECT {now}").row(on).await?.get(0)
}

/// A statement with its parameters; see [`sql`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Sql<'a> {
    text: Cow<'a, str>,
    values: Vec<Value<'a>>,
    deadline: Duration,
    verbatim: bool,
    recurring: bool,
}

impl<'a> Sql<'a> {
    /// Gives the next parameter.
    pub fn bind(mut self, value: impl Into<Value<'a>>) -> Self {
        self.values.push(value.into());
        self
    }

    /// Adds `AND condition`, where `?` stands for the value, if there is a value.
    pub fn and(self, condition: &str, value: Option<impl Into<Value<'a>>>) -> Self {
        let Some(value) = value else { return self };
        let condition = condition.replace('?', &format!("${}", self.values.len() + 1));
        self.push(&format!("AND {condition}")).bind(value)
    }

    /// Adds text at the end.
    pub fn push(mut self, text: &str) -> Self {
        self.text = format!("{} {text}", self.text).into();
        self
    }

    /// Marks it as a user's: it is sent as written, and its errors are not taken for ours.
    pub fn verbatim(mut self) -> Self {
        self.verbatim = true;
        self
    }

    /// Says whether it will run again in this shape, and should stay prepared however long it is.
    pub(crate) fn recurring(self, recurring: bool) -> Self {
        Self { recurring, ..self }
    }

    /// Allows an hour, for a statement whose time grows with a table.
    pub fn patient(mut self) -> Self {
        self.deadline = Duration::from_secs(3600);
        self
    }

    /// The text and the parameters, as a driver takes them.
    pub fn render(self, dialect: Dialect, schema: Option<&Schema>) -> (String, Vec<Value<'a>>) {
        if self.verbatim {
            return (self.text.into_owned(), self.values);
        }
        let (mut text, values) = place(&expand(&self.text, dialect), self.values, dialect);
        if let Some(schema) = schema {
            text = text.replace("evenkeel_", &format!("{}.evenkeel_", dialect.quote(schema.name())));
        }
        (text, values)
    }

    /// Runs it, and counts the rows that it matched.
    pub async fn execute(self, on: &mut impl Executor) -> Result<u64> {
        self.run(on.link(), None).await
    }

    /// Runs it, and passes on each row as it arrives.
    pub async fn for_each(
        self,
        on: &mut impl Executor,
        mut each: impl FnMut(Row) -> Result<()> + Send,
    ) -> Result<()> {
        self.run(on.link(), Some(&mut each)).await.map(drop)
    }

    /// Its rows.
    pub async fn rows(self, on: &mut impl Executor) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        self.for_each(on, |row| {
            rows.push(row);
            Ok(())
        })
        .await?;
        Ok(rows)
    }

    /// Its only row, if there is one.
    pub async fn optional(self, on: &mut impl Executor) -> Result<Option<Row>> {
        Ok(self.rows(on).await?.pop())
    }

    /// Its only row.
    pub async fn row(self, on: &mut impl Executor) -> Result<Row> {
        Ok(self.optional(on).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Runs an insert of one row, and gives the `id` that the database chose.
    pub async fn new_id(self, on: &mut impl Executor) -> Result<i64> {
        if on.dialect() != Dialect::MySql {
            return self.push("RETURNING id").row(on).await?.get(0);
        }
        self.execute(on).await?;
        sql("SELECT CAST(LAST_INSERT_ID() AS SIGNED)").row(on).await?.get(0)
    }

    /// The first column of each row.
    pub async fn column<T: for<'r> Column<'r>>(self, on: &mut impl Executor) -> Result<Vec<T>> {
        self.rows(on).await?.iter().map(|row| row.get(0)).collect()
    }

    /// Runs it unprepared, so that it may hold several statements and no parameters.
    pub async fn script(self, on: &mut impl Executor) -> Result<()> {
        let Link { connection, schema, unfinished } = on.link();
        let deadline = self.deadline;
        let script = AssertSqlSafe(self.render(connection.dialect(), schema).0);
        let call = async {
            Ok(
                each_driver!(connection, Connection(typed) => sqlx::Executor::execute(typed, script).await.map(drop))?,
            )
        };
        guarded(unfinished, deadline, call).await
    }

    /// Its rows, for a statement that cannot be prepared. Only text columns can be read from them.
    pub async fn unprepared_rows(self, on: &mut impl Executor) -> Result<Vec<Row>> {
        let Link { connection, schema, unfinished } = on.link();
        let deadline = self.deadline;
        let text = AssertSqlSafe(self.render(connection.dialect(), schema).0);
        let call = async {
            Ok(each_driver!(connection, Connection(typed) => {
                sqlx::Executor::fetch_all(typed, text).await?.into_iter().map(AnyRow::from).map(Row).collect()
            }))
        };
        guarded(unfinished, deadline, call).await
    }

    async fn run(
        self,
        link: Link<'_>,
        each: Option<&mut (dyn FnMut(Row) -> Result<()> + Send)>,
    ) -> Result<u64> {
        let Link { connection, schema, unfinished } = link;
        let (dialect, deadline, recurring) = (connection.dialect(), self.deadline, self.recurring);
        let explain = if self.verbatim { Error::Database } else { Error::of_our_statement };
        let (text, values) = self.render(dialect, schema);
        let cached = recurring || dialect == Dialect::Postgres || values.len() <= CACHED_PARAMETERS;
        let call = async {
            let Some(each) = each else {
                return each_driver!(connection, Connection(typed) => {
                    let query = values.iter().fold(sqlx::query(AssertSqlSafe(text)), Bind::value).persistent(cached);
                    Ok(query.execute(typed).await.map_err(explain)?.rows_affected())
                });
            };
            each_driver!(connection, Connection(typed) => {
                let query = values.iter().fold(sqlx::query(AssertSqlSafe(text)), Bind::value).persistent(cached);
                let mut rows = query.fetch(typed);
                while let Some(row) = rows.try_next().await.map_err(explain)? {
                    each(Row(AnyRow::from(row)))?;
                }
            });
            Ok(0)
        };
        guarded(unfinished, deadline, call).await
    }
}

fn expand(mut rest: &str, dialect: Dialect) -> String {
    let mut text = String::with_capacity(rest.len());
    while let Some((before, after)) = rest.split_once('{') {
        let known = after.split_once('}').and_then(|(word, after)| Some((dialect.expand(word)?, after)));
        let (expansion, after) = known.unwrap_or(("{".into(), after));
        text.extend([before, &expansion]);
        rest = after;
    }
    text + rest
}

/// Spells the placeholders. MySQL and SQLite take one value per `?`, in the order of the text.
fn place<'a>(template: &str, values: Vec<Value<'a>>, dialect: Dialect) -> (String, Vec<Value<'a>>) {
    let mut pieces = template.split('$');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    let mut in_order = Vec::new();
    for piece in pieces {
        let (number, after) = piece.split_at(piece.bytes().take_while(u8::is_ascii_digit).count());
        match (number.parse().ok().and_then(|number: usize| values.get(number.wrapping_sub(1))), dialect) {
            (None, _) => text.extend(["$", number]),
            (Some(value), Dialect::Postgres) => text += &value.postgres_expression(&format!("${number}")),
            (Some(Value::List(items)), _) => {
                text.truncate(text.strip_suffix("= ANY(").map_or(text.len(), str::len));
                text.extend(["IN (", &vec!["?"; items.len()].join(", ")]);
                in_order.extend_from_slice(items);
            }
            (Some(value), _) => {
                text.push('?');
                in_order.push(value.clone());
            }
        }
        text += after;
    }
    (text, if dialect == Dialect::Postgres { values } else { in_order })
}

trait Bind {
    fn value(self, value: &Value<'_>) -> Self;
}

macro_rules! bind {
    ($feature:literal, $driver:ty, $list:expr) => {
        #[cfg(feature = $feature)]
        impl Bind for Query<'_, $driver, <$driver as sqlx::Database>::Arguments> {
            fn value(self, value: &Value<'_>) -> Self {
                match value {
                    Value::Int(int) => self.bind(*int),
                    Value::Bytes(bytes) => self.bind(*bytes),
                    Value::Text(_) | Value::Time(_) => self.bind(value.as_text().as_deref()),
                    Value::List(items) => $list(self, items),
                }
            }
        }
    };
}

bind!("postgres", sqlx::Postgres, bind_array);
bind!("mysql", sqlx::MySql, bind_each);
bind!("sqlite", sqlx::Sqlite, bind_each);

#[cfg(any(feature = "mysql", feature = "sqlite"))]
fn bind_each<Q: Bind>(query: Q, items: &[Value<'_>]) -> Q {
    items.iter().fold(query, Bind::value)
}

#[cfg(feature = "postgres")]
fn bind_array<'q>(
    query: Query<'q, sqlx::Postgres, sqlx::postgres::PgArguments>,
    items: &[Value<'_>],
) -> Query<'q, sqlx::Postgres, sqlx::postgres::PgArguments> {
    let items = items.iter();
    match items.clone().next() {
        Some(Value::Int(_)) | None => query
            .bind(items.map(|item| if let Value::Int(int) = item { *int } else { None }).collect::<Vec<_>>()),
        Some(Value::Bytes(_)) => query.bind(
            items.map(|item| if let Value::Bytes(bytes) = item { *bytes } else { None }).collect::<Vec<_>>(),
        ),
        Some(_) => query.bind(items.map(Value::as_text).collect::<Vec<_>>()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_follow_the_order_of_the_text_where_placeholders_have_no_number() {
        let statement = sql("SELECT $2 FROM evenkeel_log WHERE a = ANY($1) AND b = $2 {for share}")
            .bind(Value::list([1_i64, 2]))
            .bind("x");
        let (text, values) = statement.render(Dialect::MySql, Some(&"shop".parse().unwrap()));
        assert_eq!(text, "SELECT ? FROM `shop`.evenkeel_log WHERE a IN (?, ?) AND b = ? LOCK IN SHARE MODE");
        assert_eq!(values, ["x".into(), 1_i64.into(), 2_i64.into(), "x".into()]);
    }
}
