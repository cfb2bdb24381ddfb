//! What shards cost: routing, merged reads, and moving buckets under load. All are databases of one server.

use std::time::Instant;

use anyhow::{Result, ensure};
use evenkeel_shard::{Bucket, Merge, Mover, Router, Shards, Table as Declared};
use evenkeel_store::{Backend, Database, Insert, sql};
use sqlx::{Executor, FromRow, IntoArguments, Pool};
use tokio_util::sync::CancellationToken;

use crate::{
    load::{load, millis, timed},
    report::Table,
    store::{Server, Store, execute},
};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const DEPOSIT: &str = "UPDATE accounts SET cents = cents + 1 WHERE id = $1";
const IN_ORDER: &str = "SELECT id, cents, note FROM accounts ORDER BY id";

type Account = (i64, i64, String);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to measure
    #[arg(value_enum, default_values = ["routing", "merge", "move"])]
    scenarios: Vec<Scenario>,
    /// The database
    #[arg(long, value_enum, default_value = "postgres")]
    store: Store,
    /// The rows in all, of about 130 bytes each
    #[arg(long, default_value_t = 1_000_000)]
    rows: i64,
    /// How many clients write at once
    #[arg(long, default_value_t = 8)]
    clients: usize,
    /// For how long each contender runs, in seconds
    #[arg(long, default_value_t = 5.0)]
    seconds: f64,
    /// How often each contender runs
    #[arg(long, default_value_t = 3)]
    rounds: u32,
    /// The buckets that `move` takes to the fourth shard in each run
    #[arg(long, default_value_t = 48, value_parser = clap::value_parser!(u16).range(1..=341))]
    buckets: u16,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Scenario {
    /// A transaction of one update, through the router and through a plain pool
    Routing,
    /// A page of 100 rows at offset 1,000, from the shards and from one database with all rows
    Merge,
    /// Buckets of three shards go to a fourth, while clients write to all
    Move,
}

struct Site<DB: Backend> {
    shards: Shards,
    router: Router<DB>,
    /// One database with all the rows.
    whole: Pool<DB>,
}

#[tokio::main]
pub(crate) async fn run(options: Options) -> Result<()> {
    let server = options.store.start()?;
    match options.store {
        Store::Postgres => Site::<sqlx::Postgres>::measure(&server, &options).await,
        Store::MySql => Site::<sqlx::MySql>::measure(&server, &options).await,
        Store::Sqlite => Site::<sqlx::Sqlite>::measure(&server, &options).await,
    }
}

/// Gives a database the accounts of the buckets that it owns.
async fn fill(database: Database, rows: i64) -> Result<()> {
    let mut session = database.session().await?;
    sql("CREATE TABLE accounts (id bigint PRIMARY KEY, bucket bigint NOT NULL, cents bigint NOT NULL, note text);
         CREATE INDEX accounts_bucket ON accounts (bucket)")
    .script(&mut session)
    .await?;
    let owned: Vec<i64> =
        sql("SELECT bucket FROM evenkeel_buckets ORDER BY bucket").column(&mut session).await?;
    let accounts = (1..=rows).map(|id| (id, i64::from(Bucket::of(id.to_string()).number())));
    for some in
        Vec::from_iter(accounts.filter(|(_, bucket)| owned.binary_search(bucket).is_ok())).chunks(5000)
    {
        Insert::into("accounts")
            .column("id", some.iter().map(|account| account.0))
            .column("bucket", some.iter().map(|account| account.1))
            .column("note", some.iter().map(|_| format!("{:032x}", fastrand::u128(..)).repeat(3)))
            .constant("cents", 0_i64)
            .execute(&mut session)
            .await?;
    }
    let analyze = database.dialect().pick("ANALYZE accounts", "ANALYZE TABLE accounts", "ANALYZE accounts");
    Ok(sql(analyze).patient().script(&mut session).await?)
}

impl<DB: Backend> Site<DB>
where
    Account: for<'r> FromRow<'r, DB::Row>,
    DB::Arguments: IntoArguments<DB>,
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    async fn measure(server: &Server, options: &Options) -> Result<()> {
        let site = Self::new(server, options.rows).await?;
        for scenario in &options.scenarios {
            let mut table = Table::default();
            for _ in 0..options.rounds {
                match scenario {
                    Scenario::Routing => site.routing(options, &mut table).await?,
                    Scenario::Merge => site.merge(options, &mut table).await?,
                    Scenario::Move => site.moves(options, &mut table).await?,
                }
            }
            println!("{} rows on {:?}, {} clients\n\n{table}", options.rows, options.store, options.clients);
        }
        Ok(())
    }

    async fn new(server: &Server, rows: i64) -> Result<Self> {
        let mut nodes = Vec::new();
        for name in NAMES {
            nodes.push((name, server.fresh(name).await?.parse()?));
        }
        let listed = |nodes: &[_]| {
            anyhow::Ok(
                Shards::new(nodes.to_vec())?.tables([Declared::new("accounts", "id").bucket("bucket")]),
            )
        };
        let whole = server.fresh("whole").await?;
        for nodes in [&nodes[..3], &nodes, &[("whole", whole.parse()?)]] {
            listed(nodes)?.migrate(None).await?;
        }
        let shards = listed(&nodes)?;
        let site = Self { router: Router::new(&shards)?, whole: Pool::connect(&whole).await?, shards };
        for pool in site.router.pools().map(|(_, pools)| pools.primary()).chain([&site.whole]) {
            fill(pool.into(), rows).await?;
        }
        Ok(site)
    }

    async fn deposit(&self, rows: i64) -> Result<()> {
        let id = fastrand::i64(1..=rows);
        let mut tx = self.router.begin(id).await?;
        ensure!(execute::<DB>(sql(DEPOSIT).bind(id), &mut tx).await? == 1, "a row is missing");
        Ok(tx.commit().await?)
    }

    async fn routing(
        &self,
        Options { rows, clients, seconds, .. }: &Options,
        table: &mut Table,
    ) -> Result<()> {
        let plain = async || {
            let mut tx = self.whole.begin().await?;
            execute::<DB>(sql(DEPOSIT).bind(fastrand::i64(1..=*rows)), &mut tx).await?;
            Ok(tx.commit().await?)
        };
        table.record("a plain pool", &timed(*clients, *seconds, plain).await?);
        table.record("the router", &timed(*clients, *seconds, async || self.deposit(*rows).await).await?);
        Ok(())
    }

    async fn merge(&self, options: &Options, table: &mut Table) -> Result<()> {
        let check = |page: Vec<Account>| {
            ensure!(page.iter().map(|account| account.0).eq(1001..=1100), "the page is wrong");
            Ok(())
        };
        let page = || sqlx::query_as(sqlx::AssertSqlSafe(format!("{IN_ORDER} LIMIT 100 OFFSET 1000")));
        let plain = async || check(page().fetch_all(&self.whole).await?);
        let page = || Merge::new(IN_ORDER).offset(1000).limit(100);
        let merged = async || check(self.router.merge(page(), |account: &Account| account.0).await?);
        table.record("a page of one database", &timed(1, options.seconds, plain).await?);
        table.record("a page merged from shards", &timed(1, options.seconds, merged).await?);
        Ok(())
    }

    async fn moves(&self, options: &Options, table: &mut Table) -> Result<()> {
        let buckets: Vec<_> = Bucket::all().take(options.buckets.into()).collect();
        for (contender, batch) in [("one bucket at a time", 1), ("16 at a time", 16)] {
            let (mover, stop) = (Mover::new(&self.shards).batch(batch), CancellationToken::new());
            let moving = async {
                let (_stop, started) = (stop.clone().drop_guard(), Instant::now());
                anyhow::Ok((mover.move_to(&buckets, "d").await?, started.elapsed().as_secs_f64()))
            };
            let writing = load(options.clients, &stop, async || self.deposit(options.rows).await);
            let ((moved, seconds), writes) = tokio::try_join!(moving, writing)?;
            ensure!(moved.buckets == buckets.len(), "not every bucket moved");
            let figures = vec![
                ("buckets/s", moved.buckets as f64 / seconds),
                ("rows/s", moved.rows as f64 / seconds),
                ("longest pause, ms", moved.longest_pause_ms as f64),
                ("writes/s meanwhile", writes.len() as f64 / seconds),
                ("write p99, ms", millis(writes[writes.len() * 99 / 100])),
                ("slowest write, ms", millis(writes[writes.len() - 1])),
            ];
            table.record(contender, &figures);
            mover.batch(64).move_to(&buckets, "a").await?;
        }
        Ok(())
    }
}
