//! What shards cost: routing, merged reads, and moving buckets under load. All are databases of one PostgreSQL.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_servers::Postgres;
use evenkeel_shard::{Bucket, Merge, Mover, Router, Shards, Table as Declared};
use futures_util::future::try_join_all;
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool};
use tokio_util::sync::CancellationToken;

use crate::report::{Figures, Table};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const DEPOSIT: &str = "UPDATE accounts SET cents = cents + 1 WHERE id = $1";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to measure
    #[arg(value_enum, default_values = ["routing", "merge", "move"])]
    scenarios: Vec<Scenario>,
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

struct Site {
    shards: Shards,
    router: Router<sqlx::Postgres>,
    /// One database with all the rows.
    whole: PgPool,
}

pub(crate) fn run(options: Options) -> Result<()> {
    let server = Postgres::start()?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let site = Site::new(&server, options.rows).await?;
        for scenario in &options.scenarios {
            let mut table = Table::default();
            for _ in 0..options.rounds {
                match scenario {
                    Scenario::Routing => site.routing(&options, &mut table).await?,
                    Scenario::Merge => site.merge(&options, &mut table).await?,
                    Scenario::Move => site.moves(&options, &mut table).await?,
                }
            }
            println!("{} rows, {} clients\n\n{table}", options.rows, options.clients);
        }
        Ok(())
    })
}

/// Has clients repeat a call until `stop`, and returns how long each call took, in order of length.
async fn load(
    clients: usize,
    stop: &CancellationToken,
    call: impl AsyncFn() -> Result<()>,
) -> Result<Vec<Duration>> {
    let client = async |_| {
        let mut times = Vec::new();
        while !stop.is_cancelled() {
            let started = Instant::now();
            call().await?;
            times.push(started.elapsed());
        }
        anyhow::Ok(times)
    };
    let mut times = try_join_all((0..clients).map(client)).await?.concat();
    ensure!(!times.is_empty(), "no call ended");
    times.sort_unstable();
    Ok(times)
}

async fn timed(clients: usize, seconds: f64, call: impl AsyncFn() -> Result<()>) -> Result<Figures> {
    let (stop, started) = (CancellationToken::new(), Instant::now());
    let end = async {
        tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
        stop.cancel();
    };
    let times = tokio::join!(load(clients, &stop, call), end).0?;
    let rate = times.len() as f64 / started.elapsed().as_secs_f64();
    Ok(vec![("calls/s", rate), ("median, ms", millis(times[times.len() / 2]))])
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

impl Site {
    async fn new(server: &Postgres, rows: i64) -> Result<Self> {
        let mut admin = PgConnection::connect(&server.url()).await?;
        let url = |name: &str| -> Result<String> { Ok(url::Url::parse(&server.url())?.join(name)?.into()) };
        for name in NAMES.iter().chain(&["whole"]) {
            sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&mut admin).await?;
        }
        let listed = |names: &[&'static str]| -> Result<Shards> {
            let nodes =
                names.iter().map(|name| Ok((*name, url(name)?.parse()?))).collect::<Result<Vec<_>>>()?;
            Ok(Shards::new(nodes)?.tables([Declared::new("accounts", "id")]))
        };
        for names in [&NAMES[..3], &NAMES, &["whole"]] {
            listed(names)?.migrate(None).await?;
        }
        let shards = listed(&NAMES)?;
        let site =
            Self { router: Router::new(&shards)?, whole: PgPool::connect(&url("whole")?).await?, shards };
        let fill = format!(
            "CREATE TABLE accounts (id bigint PRIMARY KEY, cents bigint NOT NULL, note text);
             INSERT INTO accounts SELECT id, 0, repeat(md5(id::text), 3) FROM generate_series(1, {rows}) id
             WHERE evenkeel_bucket(id::text) IN (SELECT bucket FROM evenkeel_buckets);
             CREATE INDEX ON accounts (evenkeel_bucket(id::text)); ANALYZE accounts"
        );
        for pool in site.router.pools().map(|(_, pools)| pools.primary()).chain([&site.whole]) {
            sqlx::raw_sql(AssertSqlSafe(fill.clone())).execute(pool).await?;
        }
        Ok(site)
    }

    async fn deposit(&self, rows: i64) -> Result<()> {
        let id = fastrand::i64(1..=rows);
        let mut tx = self.router.begin(id).await?;
        ensure!(
            sqlx::query(DEPOSIT).bind(id).execute(&mut *tx).await?.rows_affected() == 1,
            "a row is missing"
        );
        Ok(tx.commit().await?)
    }

    async fn routing(
        &self,
        Options { rows, clients, seconds, .. }: &Options,
        table: &mut Table,
    ) -> Result<()> {
        let plain = async || {
            let mut tx = self.whole.begin().await?;
            sqlx::query(DEPOSIT).bind(fastrand::i64(1..=*rows)).execute(&mut *tx).await?;
            Ok(tx.commit().await?)
        };
        table.record("a plain pool", &timed(*clients, *seconds, plain).await?);
        table.record("the router", &timed(*clients, *seconds, async || self.deposit(*rows).await).await?);
        Ok(())
    }

    async fn merge(&self, options: &Options, table: &mut Table) -> Result<()> {
        type Account = (i64, i64, String);
        let check = |page: Vec<Account>| {
            ensure!(page.iter().map(|account| account.0).eq(1001..=1100), "the page is wrong");
            Ok(())
        };
        let page = "SELECT * FROM accounts ORDER BY id LIMIT 100 OFFSET 1000";
        let plain = async || check(sqlx::query_as(page).fetch_all(&self.whole).await?);
        let page = || Merge::new("SELECT * FROM accounts ORDER BY id").offset(1000).limit(100);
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
