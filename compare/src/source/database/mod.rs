//! A table or a query, read in one read-only snapshot on a connection of its own.

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "postgres")]
mod postgres_binary;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::time::Duration;

use evenkeel_store::{Cause, DatabaseUrl, Dialect};

use super::{Request, Sink, Source, Wanted};
use crate::{
    Settings, Variables,
    error::{Error, ErrorKind, Result, invalid},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Database {
    url: DatabaseUrl,
    relation: Relation,
    lookup: Option<String>,
}

/// What is read.
#[derive(Clone)]
struct Relation {
    name: String,
    /// What follows `FROM`.
    from: String,
    args: Vec<String>,
    /// If it is a table: its name, after its schema's if that was given.
    path: Vec<String>,
    dialect: Dialect,
}

impl Database {
    pub(super) fn new(url: &DatabaseUrl, settings: &Settings, variables: &Variables) -> Result<Self> {
        let relation = match (&settings.table, &settings.query) {
            (Some(table), None) => Relation::table(url, table),
            (None, Some(query)) => {
                let args = settings.args.iter().map(|name| variables.get(name).map(str::to_owned));
                Relation::query(url, query, args.collect::<Result<_>>()?)
            }
            _ => return Err(invalid!("{url} needs either a `table`, as in URL#table, or a `query`")),
        };
        Ok(Self { url: url.clone(), relation, lookup: settings.lookup.clone().map(|lookup| lookup.0) })
    }
}

impl Source for Database {
    fn read(&self, request: &Request, sink: &mut dyn Sink) -> Result<()> {
        let relation = match self.lookup.as_ref().zip(request.key()) {
            Some((lookup, key)) => {
                &Relation::query(&self.url, lookup, key.iter().map(|(_, text)| text.clone()).collect())
            }
            None => &self.relation,
        };
        // A runtime on this thread spares every row a hop between threads.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Error::unavailable(format!("{}: {error}", relation.name)))?;
        let read = runtime.block_on(async {
            match self.url.dialect() {
                #[cfg(feature = "postgres")]
                Dialect::Postgres => postgres::read(&self.url, relation, request, sink).await,
                #[cfg(feature = "mysql")]
                Dialect::MySql => mysql::read(&self.url, relation, request, sink).await,
                #[cfg(feature = "sqlite")]
                Dialect::Sqlite => sqlite::read(&self.url, relation, request, sink).await,
                #[allow(unreachable_patterns, reason = "reachable when a database's feature is off")]
                _ => {
                    Err(invalid!("{} needs evenkeel-compare's cargo feature for its database", self.url)
                        .into())
                }
            }
        });
        runtime.shutdown_background();
        read.map_err(|failure| failure.explain(&relation.name))
    }
}

impl Relation {
    fn table(url: &DatabaseUrl, table: &str) -> Self {
        // A dot separates the schema from the table, unless it is within quotes.
        let mut in_quotes = false;
        let pieces = table.split(|character| {
            in_quotes ^= matches!(character, '"' | '`');
            character == '.' && !in_quotes
        });
        let path: Vec<_> = pieces.map(|piece| piece.trim_matches(['"', '`']).to_owned()).collect();
        let from = path.iter().map(|name| quote(url.dialect(), name)).collect::<Vec<_>>().join(".");
        Self { name: format!("{url}#{table}"), from, args: Vec::new(), path, dialect: url.dialect() }
    }

    fn query(url: &DatabaseUrl, query: &str, args: Vec<String>) -> Self {
        // The line break ends a comment that the query may end in.
        let from = format!("({}\n) AS source", query.trim().trim_end_matches(';'));
        Self { name: format!("a query on {url}"), from, args, path: Vec::new(), dialect: url.dialect() }
    }

    fn everything(&self) -> String {
        format!("SELECT * FROM {}", self.from)
    }

    /// The statement and its arguments for what is wanted. `selected` gives the expression for a column, and
    /// `condition` compares a column with the parameter of that number.
    fn select(
        &self,
        wanted: &Wanted,
        selected: impl Fn(usize) -> String,
        condition: impl Fn(usize, usize) -> String,
    ) -> (String, Vec<String>) {
        let columns: Vec<_> = wanted.columns.iter().map(|column| selected(*column)).collect();
        let columns = if columns.is_empty() { "1".to_owned() } else { columns.join(", ") };
        let (mut sql, mut args) = (format!("SELECT {columns} FROM {}", self.from), self.args.clone());
        for (number, key) in wanted.equal.iter().enumerate() {
            for (at, (column, value)) in key.iter().enumerate() {
                args.push(value.clone());
                let joint = if at > 0 {
                    " AND "
                } else if number > 0 {
                    " OR "
                } else {
                    " WHERE "
                };
                sql.extend([joint, &condition(*column, args.len())]);
            }
        }
        (sql, args)
    }

    fn quote(&self, name: &str) -> String {
        quote(self.dialect, name)
    }
}

fn quote(dialect: Dialect, name: &str) -> String {
    let mark = if dialect == Dialect::Postgres { "\"" } else { "`" };
    format!("{mark}{}{mark}", name.replace(mark, &mark.repeat(2)))
}

/// For each column of the relation, its position among those selected.
fn positions(wanted: &Wanted, width: usize) -> Vec<usize> {
    (0..width).map(|column| wanted.columns.partition_point(|selected| *selected < column)).collect()
}

async fn connect<C>(connecting: impl Future<Output = sqlx::Result<C>>) -> Result<C, Failure> {
    match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
        Ok(connected) => connected.map_err(Failure::Connecting),
        Err(_) => Err(Failure::Connecting(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()))),
    }
}

enum Failure {
    Connecting(sqlx::Error),
    Reading(sqlx::Error),
    Other(Error),
}

impl Failure {
    fn explain(self, name: &str) -> Error {
        let cause = |error: &sqlx::Error| {
            error.as_database_error().map_or_else(|| error.to_string(), |e| e.message().to_owned())
        };
        match self {
            Self::Connecting(error) => Error::unavailable(format!(
                "cannot open {name}: {}; check the URL, and that the database is there",
                cause(&error)
            )),
            Self::Reading(error) => {
                let (kind, remedy) = match Cause::of(&error) {
                    Cause::Outage | Cause::Contention => {
                        (ErrorKind::Unavailable, "try again when the server is well")
                    }
                    _ => {
                        (ErrorKind::Invalid, "check the table's name or the query, and the right to read it")
                    }
                };
                Error::new(kind, format!("cannot read {name}: {}; {remedy}", cause(&error)))
            }
            Self::Other(error) => error,
        }
    }
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self::Reading(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

fn undecodable(error: impl std::fmt::Display) -> Error {
    invalid!("the value cannot be decoded ({error}); convert it in a query")
}
