//! The servers that every contender runs against. They flush to disk as they would in production.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_servers::{Flavor, Kafka, MySql, Postgres, Scratch};
use evenkeel_store::Dialect;
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use url::Url;

use super::debezium::Debezium;
use super::topics::Topics;
use super::workload::{Shape, Workload};

/// A run fails once it has made no progress for this long.
pub(super) const STALL: Duration = Duration::from_secs(60);

pub(super) struct Testbed {
    pub(super) scale: f64,
    pub(super) kafka: Kafka,
    debezium_heap: String,
    debezium: Option<Debezium>,
    postgres: Postgres,
    admin: PgPool,
    mysql: Option<MySql>,
    sqlite: Option<Scratch>,
}

impl Testbed {
    pub(super) async fn start(scale: f64, debezium_heap: String) -> Result<Self> {
        let settings = [("wal_level", "logical"), ("shared_buffers", "1GB"), ("max_wal_size", "8GB")];
        let postgres = Postgres::start_with(&settings)?;
        let admin = pool(&postgres.url(), 1).await?;
        let kafka = Kafka::start()?;
        Ok(Self { scale, debezium_heap, debezium: None, kafka, postgres, admin, mysql: None, sqlite: None })
    }

    pub(super) async fn describe(&self) -> Result<String> {
        let postgres: String = sqlx::query_scalar("SHOW server_version").fetch_one(&self.admin).await?;
        let cores = thread::available_parallelism()?;
        Ok(format!("PostgreSQL {postgres} and Kafka {}, sharing {cores} cores.", Kafka::VERSION))
    }

    pub(super) fn debezium(&mut self) -> Result<&mut Debezium> {
        let running = self.debezium.take();
        let start = || Debezium::start(&self.kafka.brokers(), &self.debezium_heap);
        Ok(self.debezium.insert(running.map_or_else(start, Ok)?))
    }

    pub(super) fn scaled(&self, count: usize) -> usize {
        (count as f64 * self.scale).ceil() as usize
    }

    /// New topics, and the messages for them.
    pub(super) async fn workload(&self, shape: Shape) -> Result<(Topics, Workload)> {
        let topics = Topics::create(&self.kafka.brokers(), shape.topics, shape.partitions).await?;
        let workload = Workload::new(Shape { messages: self.scaled(shape.messages), ..shape }, &topics.names);
        Ok((topics, workload))
    }

    /// The URL of an empty database, which replaces the last one.
    pub(super) async fn database(&mut self, dialect: Dialect) -> Result<String> {
        sqlx::raw_sql("DROP DATABASE IF EXISTS shop WITH (FORCE)").execute(&self.admin).await?;
        (self.mysql, self.sqlite) = (None, None);
        match dialect {
            Dialect::Postgres => {
                sqlx::raw_sql("CREATE DATABASE shop").execute(&self.admin).await?;
                // Debezium is spared TLS on loopback, and so is evenkeel.
                Ok(Url::parse(&self.postgres.url())?.join("shop?sslmode=disable")?.into())
            }
            Dialect::MySql => {
                let server = MySql::start_with(
                    Flavor::MySql,
                    &[("innodb_buffer_pool_size", "1G"), ("innodb_redo_log_capacity", "2G")],
                )?;
                Ok(format!("{}?ssl-mode=disabled", self.mysql.insert(server).url()))
            }
            Dialect::Sqlite => {
                let folder = self.sqlite.insert(Scratch::new("sqlite")?);
                Ok(format!("sqlite://{}/shop.db", folder.path().display()))
            }
        }
    }

    /// Puts what was written on disk now, so that it does not happen while a contender is timed.
    pub(super) async fn settle(&self) -> Result<()> {
        sqlx::raw_sql("CHECKPOINT").execute(&self.admin).await?;
        Ok(())
    }
}

/// A pool whose connections are all open already.
pub(super) async fn pool(url: &str, connections: u32) -> Result<PgPool> {
    let options = PgPoolOptions::new().min_connections(connections).max_connections(connections);
    Ok(options.test_before_acquire(false).connect(url).await?)
}

/// Waits until `progress` reaches `goal`.
pub(super) async fn until(
    what: &str,
    goal: u64,
    mut progress: impl AsyncFnMut() -> Result<u64>,
) -> Result<()> {
    let (mut reached, mut moved) = (0, Instant::now());
    loop {
        match progress().await? {
            now if now >= goal => return Ok(()),
            now if now > reached => (reached, moved) = (now, Instant::now()),
            _ => ensure!(moved.elapsed() < STALL, "waited {STALL:?} for {what}, at {reached} of {goal}"),
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
