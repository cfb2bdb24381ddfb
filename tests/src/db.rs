//! A fresh database, used through a role that has only what `migrate --grant` gives.

use std::sync::LazyLock;

use evenkeel_outbox::{Message, MessageId, Messages, Outbox};
use evenkeel_servers::{Postgres, shared};
use evenkeel_store::{Database, Dialect, sql};
use serde_json::json;
use tempfile::TempDir;
use url::Url;

use crate::{unique, until};

const PASSWORD: &str = "hunter2";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Server {
    Postgres,
    MySql,
    MariaDb,
    Sqlite,
}

pub struct Db {
    /// The database's name, which is also the role's.
    pub name: String,
    pub url: String,
    pub admin_url: String,
    pub app: Database,
    pub admin: Database,
    pub folder: TempDir,
    /// Set on a server that outlives the test.
    shared_server: Option<String>,
}

fn open(url: &str) -> Database {
    Database::create(&url.parse().unwrap()).unwrap()
}

async fn run(database: &Database, script: &str) {
    let ran = sql(script).verbatim().patient().script(&mut database.session().await.unwrap()).await;
    ran.unwrap_or_else(|error| panic!("{script}: {error}"));
}

impl Db {
    /// A migrated database on a shared server, with a table `effects (place, k, n)`.
    pub async fn new(server: Server) -> Self {
        Self::empty(server).await.migrated().await
    }

    pub async fn empty(server: Server) -> Self {
        let server_url = match server {
            Server::Postgres => shared::postgres(),
            Server::MySql => shared::mysql(),
            Server::MariaDb => shared::mariadb(),
            Server::Sqlite => return Self::empty_on("sqlite:").await,
        };
        let mut db = Self::empty_on(&server_url).await;
        db.shared_server = Some(server_url);
        db
    }

    /// One on a PostgreSQL that can take part in a two-phase commit, which by default it cannot.
    pub async fn with_prepared_transactions() -> Self {
        static SERVER: LazyLock<Postgres> = LazyLock::new(|| {
            Postgres::start_with(&[("fsync", "off"), ("max_prepared_transactions", "100")]).unwrap()
        });
        Self::on(&SERVER.url()).await
    }

    /// One on a server of the test's own.
    pub async fn on(server_url: &str) -> Self {
        Self::empty_on(server_url).await.migrated().await
    }

    pub async fn empty_on(server_url: &str) -> Self {
        let (name, folder) = (unique("evenkeel"), tempfile::tempdir().unwrap());
        let (url, admin_url) = if server_url == "sqlite:" {
            let url = format!("sqlite:{}/test.db", folder.path().display());
            (url.clone(), url)
        } else {
            let server = open(server_url);
            run(&server, &format!("CREATE DATABASE {name}")).await;
            let login = server.dialect().pick("PASSWORD", "IDENTIFIED BY", "");
            run(&server, &format!("CREATE USER {name} {login} '{PASSWORD}'")).await;
            let mut url = Url::parse(server_url).unwrap();
            url.set_path(&name);
            let admin_url = url.to_string();
            url.set_username(&name).and(url.set_password(Some(PASSWORD))).unwrap();
            (url.into(), admin_url)
        };
        Self { app: open(&url), admin: open(&admin_url), name, url, admin_url, folder, shared_server: None }
    }

    async fn migrated(self) -> Self {
        self.admin.migrate(self.role()).await.unwrap();
        self.create_effects().await;
        self
    }

    pub fn role(&self) -> Option<&str> {
        (self.dialect() != Dialect::Sqlite).then_some(&self.name)
    }

    pub fn dialect(&self) -> Dialect {
        self.app.dialect()
    }

    /// No unique key, so that a double effect shows; `place` gives the order.
    pub async fn create_effects(&self) {
        let place =
            self.dialect().pick("BIGINT GENERATED ALWAYS AS IDENTITY", "BIGINT AUTO_INCREMENT", "INTEGER");
        self.create_table(
            "effects",
            &format!("place {place} PRIMARY KEY, k VARCHAR(100), n BIGINT NOT NULL"),
        )
        .await;
    }

    pub async fn create_table(&self, table: &str, columns: &str) {
        self.run(&format!("CREATE TABLE {table} ({columns})")).await;
        if let Some(role) = self.role() {
            self.run(&format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {role}")).await;
        }
    }

    /// Runs SQL as the owner.
    pub async fn run(&self, script: &str) {
        run(&self.admin, script).await;
    }

    /// The integer that a query gives the owner.
    pub async fn number(&self, query: &str) -> i64 {
        let row = sql(query).verbatim().row(&mut self.admin.session().await.unwrap()).await.unwrap();
        row.get::<Option<i64>>(0).unwrap().unwrap_or(0)
    }

    pub async fn count(&self, rows: &str) -> i64 {
        self.number(&format!("SELECT count(*) FROM {rows}")).await
    }

    /// The role's URL, through another port.
    pub fn url_through(&self, port: u16) -> String {
        let mut url = Url::parse(&self.url).unwrap();
        url.set_port(Some(port)).unwrap();
        url.into()
    }

    pub fn port(&self) -> u16 {
        Url::parse(&self.url).unwrap().port().unwrap_or(self.dialect().pick(5432, 3306, 0))
    }

    pub fn messages(&self) -> Messages {
        Messages::new(&self.app)
    }

    /// Commits messages in one transaction.
    pub async fn enqueue(&self, messages: impl IntoIterator<Item = Message>) -> Vec<MessageId> {
        let mut session = self.app.session().await.unwrap();
        let mut tx = session.begin().await.unwrap();
        let outbox = Outbox::of(&self.app);
        let ids = outbox.max_size(usize::MAX).enqueue_all(&mut tx.connection(), messages).await.unwrap();
        tx.commit().await.unwrap();
        ids
    }

    /// Commits `{"n": n}` for each number, over this many keys.
    pub async fn enqueue_numbers(
        &self,
        topic: &str,
        numbers: std::ops::Range<i64>,
        keys: i64,
    ) -> Vec<MessageId> {
        self.enqueue(numbers.map(|n| Message::json(topic, &json!({ "n": n })).unwrap().key(n % keys))).await
    }

    /// The key and number of each effect, in the order in which they were written.
    pub async fn effects(&self) -> Vec<(String, i64)> {
        let rows = sql("SELECT k, n FROM effects ORDER BY place")
            .rows(&mut self.admin.session().await.unwrap())
            .await;
        let effect = |row: &evenkeel_store::Row| {
            (row.get::<Option<_>>(0).unwrap().unwrap_or_default(), row.get(1).unwrap())
        };
        rows.unwrap().iter().map(effect).collect()
    }

    /// Waits for these numbers, and asserts that no others took effect, none twice, and each key's in rising order.
    pub async fn expect_effects(&self, numbers: impl IntoIterator<Item = i64>) {
        let mut expected: Vec<_> = numbers.into_iter().collect();
        until(&format!("there are {} effects", expected.len()), async || {
            self.count("effects").await >= expected.len() as i64
        })
        .await;
        let mut effects = self.effects().await;
        effects.sort_by(|a, b| a.0.cmp(&b.0));
        let disorder = effects
            .windows(2)
            .find(|pair| !pair[0].0.is_empty() && pair[0].0 == pair[1].0 && pair[0].1 >= pair[1].1);
        assert_eq!(disorder, None, "a key's effects are out of order or doubled");
        let mut found: Vec<_> = effects.into_iter().map(|(_, n)| n).collect();
        found.sort_unstable();
        expected.sort_unstable();
        assert_eq!(found, expected);
    }

    /// The section of `evenkeel.toml` for a consumer that records `{"n": n}` in `effects`.
    pub fn consumer_section(&self, name: &str, topic: &str) -> String {
        let values = self.dialect().pick("$1, $2::bigint", "?, ?", "?, ?");
        format!(
            "[consumers.{name}]\ntopics = ['{topic}']\nsql = 'INSERT INTO effects (k, n) VALUES ({values})'\n\
             args = ['key', 'payload.n']\n"
        )
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        let Some(server_url) = self.shared_server.take() else { return };
        let (name, force) = (self.name.clone(), self.dialect().pick("WITH (FORCE)", "", ""));
        let remove = async move {
            let mut session = open(&server_url).session().await?;
            // After a failed test, an open transaction may be in the way.
            sql(if force.is_empty() { "SET lock_wait_timeout = 2" } else { "SELECT 1" })
                .script(&mut session)
                .await?;
            sql(format!("DROP DATABASE {name} {force}")).script(&mut session).await?;
            sql(format!("DROP USER {name}")).script(&mut session).await
        };
        let _ = std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(remove)).join();
    }
}
