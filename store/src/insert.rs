//! Writing many rows at once.

use std::ops::Range;

use crate::{Dialect, Error, Executor, Result, Sql, Value, sql};

/// For MySQL and SQLite, which spell each value out. Preparing costs as much as running, so a statement is kept small
/// enough to be prepared once and used for every full share of the rows.
const MAX_PARAMETERS: usize = 4000;
/// Below MariaDB's default `max_allowed_packet` of 16 MB.
const MAX_BYTES: usize = 8 << 20;

/// An insert of many rows, given by column. They are written in order, in one statement where they fit.
#[must_use]
pub struct Insert<'a> {
    table: &'static str,
    columns: Vec<Column<'a>>,
    rows: usize,
    if_absent: bool,
    /// The unique key, if rows that it already has are overwritten.
    replace_by: Option<&'static str>,
}

struct Column<'a> {
    name: &'static str,
    expression: &'static str,
    /// A list, or one value for every row.
    values: Value<'a>,
}

impl<'a> Column<'a> {
    fn at(&self, row: usize) -> &Value<'a> {
        match &self.values {
            Value::List(values) => &values[row],
            constant => constant,
        }
    }
}

impl<'a> Insert<'a> {
    /// Starts one.
    pub fn into(table: &'static str) -> Self {
        Self { table, columns: Vec::new(), rows: 0, if_absent: false, replace_by: None }
    }

    /// Adds a column, with a value for each row.
    pub fn column<T: Into<Value<'a>>>(self, name: &'static str, values: impl IntoIterator<Item = T>) -> Self {
        self.converted(name, "?", values)
    }

    /// Adds a column whose values pass through an expression, in which `?` stands for the value.
    pub fn converted<T: Into<Value<'a>>>(
        mut self,
        name: &'static str,
        expression: &'static str,
        values: impl IntoIterator<Item = T>,
    ) -> Self {
        let values: Vec<_> = values.into_iter().map(Into::into).collect();
        self.rows = values.len();
        self.columns.push(Column { name, expression, values: Value::List(values) });
        self
    }

    /// Adds a column with the same value in every row.
    pub fn constant(mut self, name: &'static str, value: impl Into<Value<'a>>) -> Self {
        self.columns.push(Column { name, expression: "?", values: value.into() });
        self
    }

    /// Leaves out the columns that are NULL in every row, which must then be their default.
    pub fn without_nulls(mut self) -> Self {
        let is_null = |value: &Value<'_>| matches!(value, Value::Text(None) | Value::Time(None));
        self.columns.retain(|column| self.rows == 0 || !(0..self.rows).all(|row| is_null(column.at(row))));
        self
    }

    /// Sends a value only once if every row has it.
    pub fn sharing_repeats(mut self) -> Self {
        // The first column keeps its list, since it is the lists that make the rows.
        for column in self.columns.iter_mut().skip(1) {
            if let Value::List(values) = &mut column.values
                && values.len() > 1
                && values.iter().all(|value| *value == values[0])
            {
                column.values = values.swap_remove(0);
            }
        }
        self
    }

    /// Skips the rows that a unique key already has.
    pub fn if_absent(mut self) -> Self {
        self.if_absent = true;
        self
    }

    /// Overwrites the rows that this unique key, a list of columns, already has. The count then means nothing.
    pub fn or_replace(mut self, key: &'static str) -> Self {
        self.replace_by = Some(key);
        self
    }

    /// Writes the rows, and counts those that were inserted.
    pub async fn execute(self, on: &mut impl Executor) -> Result<u64> {
        let dialect = on.dialect();
        let max_rows = self.max_rows(dialect);
        let (mut start, mut bytes, mut inserted) = (0, 0, 0);
        for row in 0..self.rows {
            let size: usize = self.columns.iter().map(|column| column.at(row).size()).sum();
            if row > start && (bytes + size > MAX_BYTES || row - start == max_rows) {
                inserted += self.write(on, start..row, bytes).await?;
                (start, bytes) = (row, 0);
            }
            bytes += size;
        }
        if start < self.rows {
            inserted += self.write(on, start..self.rows, bytes).await?;
        }
        Ok(inserted)
    }

    fn max_rows(&self, dialect: Dialect) -> usize {
        dialect.pick(usize::MAX, MAX_PARAMETERS, MAX_PARAMETERS) / self.columns.len()
    }

    /// Only a row that is alone can be over the limit. MySQL may store one that no packet can carry whole,
    /// so its large values go ahead, in variables.
    async fn write(&self, on: &mut impl Executor, rows: Range<usize>, bytes: usize) -> Result<u64> {
        let dialect = on.dialect();
        if dialect != Dialect::MySql || bytes <= MAX_BYTES {
            let is_full = rows.len() == self.max_rows(dialect);
            return self.statement(dialect, rows).recurring(is_full).execute(on).await;
        }
        let (mut cells, mut values, mut resets) = (Vec::new(), Vec::new(), Vec::new());
        for column in &self.columns {
            let value = column.at(rows.start);
            let cell = if value.size() > MAX_BYTES / self.columns.len() {
                let variable = format!("@large_{}", column.name);
                resets.push(format!("SET {variable} = NULL"));
                upload(on, &variable, value).await?
            } else {
                values.push(value.clone());
                format!("${}", values.len())
            };
            cells.push(column.expression.replace('?', &cell));
        }
        let inserted = self
            .with_source(on.dialect(), format!("VALUES ({})", cells.join(", ")), values)
            .execute(on)
            .await?;
        sql(resets.join("; ")).script(on).await?;
        Ok(inserted)
    }

    /// The one statement that writes these rows.
    pub fn statement(&self, dialect: Dialect, rows: Range<usize>) -> Sql<'a> {
        let (source, values) = if dialect == Dialect::Postgres && rows.len() > 1 {
            self.arrays(rows)
        } else {
            self.tuples(rows)
        };
        self.with_source(dialect, source, values)
    }

    fn with_source(&self, dialect: Dialect, source: String, values: Vec<Value<'a>>) -> Sql<'a> {
        let names = self.columns.iter().map(|column| column.name).collect::<Vec<_>>().join(", ");
        let (ignore, if_absent) = if self.if_absent { ("{ignore} ", " {if absent}") } else { ("", "") };
        let replace = self.replace_by.map(|key| self.replacing(dialect, key)).unwrap_or_default();
        let text = format!("INSERT {ignore}INTO {} ({names}) {source}{if_absent}{replace}", self.table);
        values.into_iter().fold(sql(text), Sql::bind)
    }

    fn replacing(&self, dialect: Dialect, key: &str) -> String {
        let assign = |Column { name, .. }: &Column<'_>| match dialect {
            Dialect::MySql => format!("{name} = VALUES({name})"),
            _ => format!("{name} = excluded.{name}"),
        };
        let assignments = self.columns.iter().map(assign).collect::<Vec<_>>().join(", ");
        match dialect {
            Dialect::MySql => format!(" ON DUPLICATE KEY UPDATE {assignments}"),
            _ => format!(" ON CONFLICT ({key}) DO UPDATE SET {assignments}"),
        }
    }

    fn tuples(&self, rows: Range<usize>) -> (String, Vec<Value<'a>>) {
        let (mut text, mut values) =
            ("VALUES".to_owned(), Vec::with_capacity(rows.len() * self.columns.len()));
        let expressions: Vec<Vec<_>> =
            self.columns.iter().map(|it| it.expression.split('?').collect()).collect();
        for row in rows {
            text += if values.is_empty() { " (" } else { ", (" };
            for (at, (column, pieces)) in self.columns.iter().zip(&expressions).enumerate() {
                values.push(column.at(row).clone());
                text.extend([if at == 0 { "" } else { ", " }, pieces[0]]);
                for piece in &pieces[1..] {
                    text.extend(["$", itoa::Buffer::new().format(values.len()), piece]);
                }
            }
            text.push(')');
        }
        (text, values)
    }

    /// One array per column, so that one prepared statement serves any number of rows.
    fn arrays(&self, rows: Range<usize>) -> (String, Vec<Value<'a>>) {
        let (mut cells, mut arrays, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (column, number) in self.columns.iter().zip(1..) {
            let Value::List(list) = &column.values else {
                // A subquery, so that a time is parsed once and not for every row.
                cells.push(format!("(SELECT ${number})"));
                values.push(column.values.clone());
                continue;
            };
            cells.push(column.expression.replace('?', &list[0].postgres_expression(column.name)));
            arrays.push(format!("unnest(${number}) AS {}", column.name));
            values.push(Value::List(list[rows.clone()].to_vec()));
        }
        // In FROM, `unnest` would copy each array to a temporary store first.
        (format!("SELECT {} FROM (SELECT {}) given", cells.join(", "), arrays.join(", ")), values)
    }
}

/// Fills a variable of MySQL's piece by piece, and returns the expression for its value.
async fn upload(on: &mut impl Executor, variable: &str, value: &Value<'_>) -> Result<String> {
    let (bytes, expression) = match value {
        Value::Text(Some(text)) => (text.as_bytes(), format!("CONVERT({variable} USING utf8mb4)")),
        Value::Bytes(Some(bytes)) => (*bytes, variable.into()),
        _ => unreachable!("no other value is large"),
    };
    sql(format!("SET {variable} = _binary''")).script(on).await?;
    for piece in bytes.chunks(MAX_BYTES) {
        sql(format!("SET {variable} = CONCAT({variable}, CAST($1 AS BINARY))"))
            .bind(piece)
            .execute(on)
            .await?;
    }
    // Past the limit, CONCAT gives NULL and only warns.
    match sql(format!("SELECT 1 FROM DUAL WHERE {variable} IS NULL")).optional(on).await? {
        None => Ok(expression),
        Some(_) => {
            Err(Error::Setup(format!("a value of {} bytes needs a larger max_allowed_packet", bytes.len())))
        }
    }
}
