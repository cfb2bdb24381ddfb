//! The files, the tables and the peers, each made when it is first needed.

use std::{
    env,
    fs::{self, File},
    io::{BufWriter, Write},
    path::PathBuf,
    process::Command,
};

use anyhow::Result;
use evenkeel_servers::{Flavor, MySql, Postgres, Run, Scratch, shared};
use sqlx::{AssertSqlSafe, Connection, Database, Executor, MySqlConnection, PgConnection, SqliteConnection};

use super::data::{Data, Layout};

const PEERS: [&str; 2] = ["duckdb-cli==2.0.1", "reladiff[postgresql]==0.6.0"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    File(Layout),
    Postgres,
    MySql,
    Sqlite,
}

pub(crate) struct Stage {
    pub folder: PathBuf,
    postgres: Option<Postgres>,
    mysql: Option<MySql>,
    _scratch: Scratch,
}

impl Stage {
    pub(crate) fn new(folder: Option<PathBuf>) -> Result<Self> {
        let scratch = Scratch::new("compare")?;
        let folder = std::path::absolute(folder.unwrap_or_else(|| scratch.path().to_owned()))?;
        fs::create_dir_all(&folder)?;
        Ok(Self { folder, postgres: None, mysql: None, _scratch: scratch })
    }

    /// A program of the peers' packages, by its path among them.
    pub(super) fn peer(&self, program: &str) -> Result<Command> {
        let packages = self.folder.join("peers");
        if !packages.join(program).exists() {
            let environment = self.folder.join("python");
            Command::new("python3").args(["-m", "venv"]).arg(&environment).run()?;
            Command::new(environment.join("bin/pip"))
                .args(["install", "--target"])
                .arg(&packages)
                .args(PEERS)
                .run()?;
            Command::new("chmod").arg("+x").arg(packages.join("duckdb_cli/duckdb")).run()?;
        }
        let mut command = Command::new(packages.join(program));
        command.env("PYTHONPATH", packages);
        Ok(command)
    }

    /// The name of a file in the folder, or the URL of a database whose table `payments` holds the rows.
    pub(crate) async fn put(&mut self, data: Data, place: Place) -> Result<String> {
        match place {
            Place::File(layout) => self.file(data, layout),
            Place::Postgres => {
                if env::var(shared::POSTGRES).is_err() && self.postgres.is_none() {
                    self.postgres = Some(Postgres::start()?);
                }
                let server = self.postgres.as_ref().map_or_else(shared::postgres, Postgres::url);
                let url = database::<PgConnection>(&server, data).await?;
                load(
                    PgConnection::connect(&url).await?,
                    data,
                    "timestamp",
                    "VACUUM (FREEZE, ANALYZE) payments",
                )
                .await?;
                Ok(url)
            }
            Place::MySql => {
                if env::var(shared::MYSQL).is_err() && self.mysql.is_none() {
                    self.mysql = Some(MySql::start(Flavor::MySql)?);
                }
                let server = self.mysql.as_ref().map_or_else(shared::mysql, MySql::url);
                let url = database::<MySqlConnection>(&server, data).await?;
                load(MySqlConnection::connect(&url).await?, data, "datetime", "ANALYZE TABLE payments")
                    .await?;
                Ok(url)
            }
            Place::Sqlite => {
                let url = format!("sqlite:{}.db", self.folder.join(data.name()).display());
                load(
                    SqliteConnection::connect(&format!("{url}?mode=rwc")).await?,
                    data,
                    "datetime",
                    "ANALYZE",
                )
                .await?;
                Ok(url)
            }
        }
    }

    fn file(&self, data: Data, layout: Layout) -> Result<String> {
        let (path, unfinished) = (self.folder.join(data.file_name(layout)), self.folder.join("unfinished"));
        if !path.exists() {
            let mut out = BufWriter::new(File::create(&unfinished)?);
            data.write(layout, &mut out)?;
            out.flush()?;
            // Otherwise it would be written back to disk during a measurement.
            out.get_ref().sync_all()?;
            if layout == Layout::Gzip {
                Command::new("gzip").arg("-f").arg(&unfinished).run()?;
                fs::rename(unfinished.with_extension("gz"), &unfinished)?;
            }
            fs::rename(&unfinished, &path)?;
        }
        Ok(data.file_name(layout))
    }
}

/// A database for these rows alone. One from an earlier run on the same server is used again.
async fn database<C: Connection>(server: &str, data: Data) -> Result<String>
where
    for<'c> &'c mut C: Executor<'c>,
{
    let (mut url, name) = (url::Url::parse(server)?, format!("bench_{}", data.name()));
    url.set_path(&name);
    if C::connect(url.as_str()).await.is_err() {
        C::connect(server).await?.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await?;
    }
    Ok(url.into())
}

/// Fills the table in the order of its primary key, unless that was done before.
async fn load<C: Connection<Database: Database>>(
    mut connection: C,
    data: Data,
    time: &str,
    tidy: &'static str,
) -> Result<()>
where
    for<'c> &'c mut C: Executor<'c>,
{
    if connection.execute("SELECT * FROM loaded").await.is_ok() {
        return Ok(());
    }
    let create = format!(
        "DROP TABLE IF EXISTS payments;
         CREATE TABLE payments (id bigint PRIMARY KEY, customer varchar(40), amount decimal(12, 2),
                                currency varchar(3), status varchar(20), created_at {time})"
    );
    connection.execute(AssertSqlSafe(create)).await?;
    let mut rows = data.sorted().map(|cells| format!("('{}')", cells.join("','"))).peekable();
    while rows.peek().is_some() {
        let values = Vec::from_iter(rows.by_ref().take(10_000)).join(",");
        connection.execute(AssertSqlSafe(format!("INSERT INTO payments VALUES {values}"))).await?;
    }
    connection.execute(tidy).await?;
    connection.execute("CREATE TABLE loaded (done int)").await?;
    Ok(())
}
