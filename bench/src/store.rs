//! A database server of any kind, on its default settings.

use std::any::Any;

use anyhow::Result;
use evenkeel_servers::{Flavor, MySql, Postgres, Scratch};
use evenkeel_store::{Backend, Database, Link, Sql, sql};
use url::Url;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub(crate) enum Store {
    Postgres,
    MySql,
    Sqlite,
}

pub(crate) struct Server {
    pub store: Store,
    /// Of a database to administer it from, or the folder of SQLite's files.
    place: String,
    _running: Box<dyn Any>,
}

impl Store {
    pub(crate) fn start(self) -> Result<Server> {
        let (place, running): (_, Box<dyn Any>) = match self {
            Self::Postgres => Postgres::start_with(&[("max_prepared_transactions", "100")])
                .map(|it| (it.url(), Box::new(it) as _))?,
            Self::MySql => MySql::start(Flavor::MySql).map(|it| (it.url(), Box::new(it) as _))?,
            Self::Sqlite => {
                Scratch::new("sqlite").map(|it| (it.path().display().to_string(), Box::new(it) as _))?
            }
        };
        Ok(Server { store: self, place, _running: running })
    }
}

impl Server {
    /// The URL of an empty database, which replaces any of that name. No checkpoint is owed for the work before.
    pub(crate) async fn fresh(&self, name: &str) -> Result<String> {
        let (force, settle) = match self.store {
            Store::Postgres => ("WITH (FORCE)", "CHECKPOINT"),
            Store::MySql => ("", "DO 0"),
            Store::Sqlite => {
                return Ok(format!("sqlite:{}/{name}-{}.db?mode=rwc", self.place, fastrand::u64(..)));
            }
        };
        let mut session = Database::open(&self.place.parse()?)?.session().await?;
        for statement in
            [&format!("DROP DATABASE IF EXISTS {name} {force}"), &format!("CREATE DATABASE {name}"), settle]
        {
            sql(statement).patient().script(&mut session).await?;
        }
        Ok(Url::parse(&self.place)?.join(name)?.into())
    }
}

/// Runs a portable statement on a service's own connection, and counts its rows.
pub(crate) async fn execute<DB: Backend>(
    statement: Sql<'_>,
    on: &mut DB::Connection,
) -> evenkeel_store::Result<u64> {
    statement.execute(&mut Link::borrowed(DB::erase(on), None)).await
}
