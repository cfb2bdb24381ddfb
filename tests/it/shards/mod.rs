//! Shards and replicas.

/// Runs each test on every database, given its driver and its `Server`.
macro_rules! on_every_driver {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            on_every_driver!(@ $test:
                postgres Postgres Postgres, mysql MySql MySql, mariadb MySql MariaDb, sqlite Sqlite Sqlite
            );
        }
    )*};
    (@ $test:ident: $($name:ident $driver:ident $server:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            super::$test::<sqlx::$driver>(evenkeel_tests::Server::$server).await;
        }
    )*};
}

mod growth;
mod instances;
mod messages;
mod moves;
mod plain_sql;
mod reads;
mod replicas;

use std::process::Output;

use evenkeel_outbox::{Message, Outbox};
use evenkeel_shard::{Bucket, Mover, Node, Routed, Router, Shards, Table};
use evenkeel_store::{Backend, Dialect, InTransaction, Link, Result, sql};
use evenkeel_tests::{Db, Server};
use futures_util::future::join_all;
use serde_json::json;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// Shards with accounts. Each deposit adds an entry, and a consumer notes in `seen` in which place its message came.
struct Fleet {
    dbs: Vec<Db>,
}

impl Fleet {
    async fn new(server: Server, shards: usize) -> Self {
        let fleet = Self::unjoined(server, shards).await;
        fleet.listed(shards, |db| db.admin_url.parse().unwrap()).migrate(None).await.unwrap();
        fleet
    }

    async fn unjoined(server: Server, shards: usize) -> Self {
        Self::over(join_all((0..shards).map(|_| Db::new(server))).await).await
    }

    async fn over(dbs: Vec<Db>) -> Self {
        for db in &dbs {
            db.create_table("accounts", "id BIGINT PRIMARY KEY, bucket INT, n BIGINT NOT NULL").await;
            let entries = "account BIGINT, n BIGINT, bucket INT, PRIMARY KEY (account, n),
                           FOREIGN KEY (account) REFERENCES accounts (id) ON DELETE CASCADE";
            db.create_table("entries", entries).await;
            db.create_table(
                "seen",
                "account BIGINT, place BIGINT, n BIGINT, bucket INT, PRIMARY KEY (account, place)",
            )
            .await;
        }
        Self { dbs }
    }

    fn dialect(&self) -> Dialect {
        self.dbs[0].dialect()
    }

    /// A server works the bucket of `accounts` and `entries` out itself.
    fn tables(&self) -> Vec<Table> {
        let own =
            |table: Table| if self.dialect() == Dialect::Sqlite { table.bucket("bucket") } else { table };
        let seen = Table::new("seen", "account").bucket("bucket");
        vec![own(Table::new("accounts", "id")), own(Table::new("entries", "account")), seen]
    }

    fn listed(&self, count: usize, node: impl Fn(&Db) -> Node) -> Shards {
        Shards::new(NAMES.into_iter().zip(self.dbs[..count].iter().map(node))).unwrap().tables(self.tables())
    }

    fn shards(&self) -> Shards {
        self.listed(self.dbs.len(), |db| db.url.parse().unwrap())
    }

    fn mover(&self) -> Mover {
        Mover::new(&self.shards())
    }

    fn router<DB: Backend>(&self) -> Router<DB> {
        Router::new(&self.shards()).unwrap()
    }

    /// `evenkeel.toml` for the first `count` shards.
    fn config(&self, count: usize, url: impl Fn(&Db) -> String) -> String {
        let shards: String = NAMES
            .iter()
            .zip(&self.dbs[..count])
            .map(|(name, db)| format!("{name} = '{}'\n", url(db)))
            .collect();
        let column = self.dialect().pick("", "", ", bucket = 'bucket'");
        format!(
            "[database]\nurl = '{}'\n[shards]\n{shards}[sharding]\nlease = '4s'\ntables = [
                 {{ name = 'accounts', key = 'id'{column} }},
                 {{ name = 'entries', key = 'account'{column} }},
                 {{ name = 'seen', key = 'account', bucket = 'bucket' }},
             ]\n",
            url(&self.dbs[0])
        )
    }

    /// The statement of the consumer that fills `seen`, and its arguments.
    fn seeing(&self) -> (&'static str, [String; 4]) {
        let values = "INSERT INTO seen (account, place, n, bucket) SELECT ?, count(*) + 1, ?, ? FROM seen WHERE account = ?";
        let typed = "INSERT INTO seen SELECT $1::bigint, count(*) + 1, $2::bigint, $3::int FROM seen WHERE account = $4::bigint";
        (
            self.dialect().pick(typed, values, values),
            ["key", "payload.n", "payload.bucket", "key"].map(Into::into),
        )
    }

    async fn output(&self, line: &str, config: &str) -> (Option<i32>, String) {
        let Output { status, stdout, stderr } = self.dbs[0].command(line, config).output().await.unwrap();
        (status.code(), String::from_utf8([stdout, stderr].concat()).unwrap())
    }

    /// All that a command prints, which must succeed.
    async fn run(&self, line: &str, config: &str) -> String {
        let (code, printed) = self.output(line, config).await;
        assert_eq!(code, Some(0), "{line}: {printed}");
        printed
    }

    /// For each shard, how many of these rows it has.
    async fn counts(&self, rows: &str) -> Vec<i64> {
        join_all(self.dbs.iter().map(|db| db.count(rows))).await
    }

    /// Accounts that start on this shard, each of a bucket of its own.
    fn accounts_on(&self, shard: usize) -> impl Iterator<Item = i64> + use<> {
        let (shards, mut used) = (self.dbs.len(), std::collections::HashSet::new());
        (1..).filter(move |id| {
            bucket(*id).index() * shards / Bucket::COUNT == shard && used.insert(bucket(*id))
        })
    }
}

fn bucket(account: i64) -> Bucket {
    Bucket::of(account.to_string())
}

fn link<DB: Backend>(tx: &mut Routed<DB>) -> Link<'_> {
    Link::borrowed(tx.connection(), None)
}

/// Adds the account's next entry and its message, and returns its number.
async fn write_deposit<DB: Backend>(tx: &mut Routed<DB>, account: i64, topic: &str) -> Result<i64> {
    let statement = |text| sql(text).bind(account).bind(bucket(account));
    let before =
        sql("SELECT n FROM accounts WHERE id = $1").bind(account).column::<i64>(&mut link(tx)).await?.pop();
    let change = match before {
        Some(_) => "UPDATE accounts SET n = n + 1 WHERE id = $1 AND bucket = $2",
        None => "INSERT INTO accounts VALUES ($1, $2, 1)",
    };
    statement(change).execute(&mut link(tx)).await?;
    let n = before.unwrap_or(0) + 1;
    statement("INSERT INTO entries VALUES ($1, $3, $2)").bind(n).execute(&mut link(tx)).await?;
    let message = Message::json(topic, &json!({ "n": n, "bucket": tx.bucket() }))?.key(account);
    Outbox::new().enqueue(tx, message).await.map(|_| n)
}

async fn deposit<DB: Backend>(router: &Router<DB>, account: i64, topic: &str) -> Result<i64> {
    let mut tx = router.begin(account).await?;
    let n = write_deposit(&mut tx, account, topic).await?;
    tx.commit().await.map(|()| n)
}
