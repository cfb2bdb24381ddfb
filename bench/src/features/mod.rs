//! The library's features on each database, with little work and with much.

mod backlogs;
mod calls;

use anyhow::Result;
use clap::ValueEnum;
use evenkeel_store::{Backend, Database, sql};
use sqlx::{Pool, Transaction, pool::PoolOptions};

use crate::{
    report::Table,
    store::{Server, Store, execute},
};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to measure
    #[arg(value_enum, default_values = ["calls", "backlogs"])]
    scenarios: Vec<Scenario>,
    /// The databases. By default, all
    #[arg(long, value_enum)]
    store: Vec<Store>,
    /// How many clients call at once; each number is a comparison
    #[arg(long, default_values = ["1", "16"], value_delimiter = ',')]
    clients: Vec<usize>,
    /// For how long they call each feature, in seconds
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// The messages in a backlog; each number is a comparison
    #[arg(long, default_values = ["100", "10000"], value_delimiter = ',')]
    messages: Vec<usize>,
    /// How often each feature is measured
    #[arg(long, default_value_t = 3)]
    rounds: u32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    /// What a request calls: enqueueing, the guards, transactions across services, ids, the cache and the buffer
    Calls,
    /// What works through many messages: delivery, schedules, failures, and people's decisions
    Backlogs,
}

#[tokio::main]
pub(crate) async fn run(options: Options) -> Result<()> {
    for store in
        Store::value_variants().iter().filter(|it| options.store.is_empty() || options.store.contains(it))
    {
        let server = store.start()?;
        match store {
            Store::Postgres => measure::<sqlx::Postgres>(&server, &options).await?,
            Store::MySql => measure::<sqlx::MySql>(&server, &options).await?,
            Store::Sqlite => measure::<sqlx::Sqlite>(&server, &options).await?,
        }
    }
    Ok(())
}

async fn measure<DB: Backend>(server: &Server, options: &Options) -> Result<()> {
    for scenario in &options.scenarios {
        let (sizes, unit) = match scenario {
            Scenario::Calls => (&options.clients, "clients"),
            Scenario::Backlogs => (&options.messages, "messages"),
        };
        for &size in sizes {
            let mut table = Table::default();
            for _ in 0..options.rounds {
                let shop = Shop::<DB>::open(server).await?;
                match scenario {
                    Scenario::Calls => calls::measure(&shop, size, options.seconds, &mut table).await?,
                    Scenario::Backlogs => backlogs::measure(&shop, size, &mut table).await?,
                }
                shop.pool.close().await;
            }
            println!("\n## {size} {unit} on {:?}\n\n{table}", server.store);
        }
    }
    Ok(())
}

/// A service's database, with evenkeel's tables and one of its own.
struct Shop<DB: Backend> {
    pool: Pool<DB>,
    database: Database,
}

impl<DB: Backend> Shop<DB> {
    async fn open(server: &Server) -> Result<Self> {
        let pool = PoolOptions::new().max_connections(16).connect(&server.fresh("shop").await?).await?;
        let database = Database::from(&pool);
        database.migrate(None).await?;
        let orders = sql("CREATE TABLE orders (id varchar(40) PRIMARY KEY, status varchar(20) NOT NULL)");
        orders.script(&mut database.session().await?).await?;
        Ok(Self { pool, database })
    }

    async fn begin(&self) -> Result<Transaction<'static, DB>> {
        Ok(self.pool.begin_with(self.database.dialect().pick("BEGIN", "BEGIN", "BEGIN IMMEDIATE")).await?)
    }

    async fn orders(&self) -> Result<i64> {
        Ok(sql("SELECT count(*) FROM orders").row(&mut self.database.session().await?).await?.get(0)?)
    }
}

fn new_id() -> String {
    evenkeel_idgen::ulid().to_string()
}

/// The service's own write, which stands beside each feature.
async fn place_order<DB: Backend>(on: &mut DB::Connection, id: &str) -> evenkeel_store::Result<()> {
    execute::<DB>(sql("INSERT INTO orders VALUES ($1, 'placed')").bind(id), on).await.map(drop)
}
