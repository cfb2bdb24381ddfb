//! A table or a query, read in one read-only snapshot of each database, on a connection of its own.

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "postgres")]
mod postgres_binary;
mod snapshot;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::time::Duration;

use evenkeel_store::{Cause, DatabaseUrl, Dialect, Schema};
use jiff::Timestamp;

use super::{Request, Sink, Source, Wanted, block_on};
use crate::{
    Settings, Variables,
    error::{Error, ErrorKind, Result, invalid},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Database {
    /// One, or one for each shard.
    members: Vec<Member>,
    lookup: Option<String>,
    sharded: bool,
    max_lag: Duration,
    schema: Option<Schema>,
}

struct Member {
    url: DatabaseUrl,
    replica: Option<DatabaseUrl>,
    relation: Relation,
}

/// What is read.
#[derive(Clone)]
struct Relation {
    name: String,
    /// What follows `FROM`.
    from: String,
    args: Vec<String>,
    /// The indexes of the arguments that are times in UTC.
    times: Vec<usize>,
    /// If it is a table: its name, after its schema's if that was given.
    path: Vec<String>,
    url: DatabaseUrl,
}

impl Database {
    pub(super) fn new(settings: &Settings, variables: &Variables) -> Result<Self> {
        let urls: Vec<_> = settings.databases().collect();
        if ![0, urls.len()].contains(&settings.replica.len()) {
            return Err(invalid!(
                "`replica` needs one URL for the `database`, or one for each of the `shards`"
            ));
        }
        let member = |(index, url): (usize, &&DatabaseUrl)| {
            if urls[..index].contains(url) || url.dialect() != urls[0].dialect() {
                return Err(invalid!("`shards` must be distinct databases of one kind, and {url} is not"));
            }
            let relation = match (&settings.table, &settings.query) {
                (Some(table), None) => Relation::table(url, table),
                (None, Some(query)) => {
                    let args = settings.args.iter().map(|name| variables.get(name).map(str::to_owned));
                    let times =
                        (0..settings.args.len()).filter(|index| settings.args[*index].ends_with(".utc"));
                    Relation {
                        times: times.collect(),
                        ..Relation::query(url, query, args.collect::<Result<_>>()?)
                    }
                }
                _ => return Err(invalid!("{url} needs either a `table`, as in URL#table, or a `query`")),
            };
            let replica = settings.replica.get(index).filter(|replica| replica != url).cloned();
            Ok(Member { url: (*url).clone(), replica, relation })
        };
        Ok(Self {
            members: urls.iter().enumerate().map(member).collect::<Result<_>>()?,
            lookup: settings.lookup.clone().map(|lookup| lookup.0),
            sharded: !settings.shards.is_empty(),
            max_lag: settings.max_lag.map_or(Duration::from_secs(30), |lag| lag.0),
            schema: settings.evenkeel_schema.clone(),
        })
    }

    async fn read_all(&self, request: &Request, sink: &mut dyn Sink) -> Result<()> {
        for (member, mut snapshot) in self.members.iter().zip(self.snapshots(request).await?) {
            let relation = match self.lookup.as_ref().zip(request.key()) {
                Some((lookup, key)) => &Relation::lookup(&member.url, lookup, key),
                None => &member.relation,
            };
            let read = async {
                snapshot.rehearse(relation).await?;
                snapshot.read(relation, request, sink).await
            };
            read.await.map_err(|failure| failure.explain(&relation.name))?;
        }
        Ok(())
    }
}

impl Settings {
    /// The statement that reads all of its table or query, if it has one.
    pub fn statement(&self) -> Option<String> {
        let url = self.databases().next()?;
        let table = self.table.as_ref().map(|table| Relation::table(url, table));
        Some(table.or_else(|| Some(Relation::query(url, self.query.as_ref()?, Vec::new())))?.everything())
    }
}

impl Source for Database {
    fn read(&self, request: &Request, sink: &mut dyn Sink) -> Result<()> {
        block_on(self.read_all(request, sink))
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
        let from = path.iter().map(|name| url.dialect().quote(name)).collect::<Vec<_>>().join(".");
        Self {
            name: format!("{url}#{table}"),
            from,
            args: Vec::new(),
            path,
            times: Vec::new(),
            url: url.clone(),
        }
    }

    fn query(url: &DatabaseUrl, query: &str, args: Vec<String>) -> Self {
        // The line break ends a comment that the query may end in.
        let from = format!("({}\n) AS source", query.trim().trim_end_matches(';'));
        Self {
            name: format!("a query on {url}"),
            from,
            args,
            path: Vec::new(),
            times: Vec::new(),
            url: url.clone(),
        }
    }

    fn lookup(url: &DatabaseUrl, query: &str, key: &[(String, String)]) -> Self {
        let mut relation = Self::query(url, query, key.iter().map(|(_, text)| text.clone()).collect());
        if url.dialect() == Dialect::MySql {
            for (index, arg) in relation.args.iter_mut().enumerate() {
                if let Some(time) = arg.parse::<Timestamp>().ok().filter(|_| arg.ends_with('Z')) {
                    *arg = time.strftime("%F %T%.f").to_string();
                    relation.times.push(index);
                }
            }
        }
        relation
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
        self.url.dialect().quote(name)
    }

    /// Words an error of the store's as this relation's.
    fn failure(&self, error: evenkeel_store::Error) -> Failure {
        match error {
            evenkeel_store::Error::Database(error) => error.into(),
            error => invalid!("cannot read {}: {error}", self.name).into(),
        }
    }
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
    invalid!("the value cannot be decoded ({:?}); convert it in a query", error.to_string())
}
