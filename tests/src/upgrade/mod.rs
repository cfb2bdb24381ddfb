//! What the program that stores a release's fixtures and the test that upgrades them have in common.
//!
//! Approvals are bound to the place that a compensation goes to, so no place may depend on the machine. The shop's
//! database is a SQLite file with a relative name, and the bank has a fixed URL, which a proxy of ours answers.

mod bank;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

pub use bank::{Bank, Call};
use evenkeel_buffer::{Buffer, Builder};
use evenkeel_consumer::{Request, RequestKeys};
use evenkeel_coordinator::{Branch, Guard};
use evenkeel_store::{Backend, Database, Dialect, Link, sql};
use serde_json::Value;
use tokio::process::Command;

use crate::{Db, Process, ledger::Ledger, process::without_settings, repository};

/// The retention of everything, so that the fixtures do not expire.
const CENTURY: Duration = Duration::from_secs(36_500 * 86_400);

/// The commands that list what is stored, and the columns that no release may change.
const LISTINGS: [(&str, &[&str]); 8] = [
    ("messages list", &["id", "topic", "key", "status"]),
    ("dead-letters list --all", &["id", "consumer", "key", "status", "attempts"]),
    ("users list", &["name", "role", "tokens"]),
    ("audit list", &["id", "actor", "action", "subject"]),
    ("runs list", &["id", "job", "period", "status"]),
    ("discrepancies list", &["id", "key", "kind", "status", "amount", "currency", "awaits", "assignee"]),
    ("compensations list", &["id", "key", "rule", "status", "needed", "approvers", "idempotency_key"]),
    ("transactions list", &["id", "mode", "status", "phase"]),
];

pub const PASSWORD: &str = "correct horse battery staple";

/// An installation: a database, a folder with the configuration, the bills and the shop, and a binary.
pub struct Site {
    pub db: Db,
    pub bank: Bank,
    /// Each user's API token.
    pub tokens: BTreeMap<String, String>,
    /// What every command has in its environment.
    pub variables: BTreeMap<&'static str, String>,
    binary: PathBuf,
}

pub fn fixtures(version: &str) -> PathBuf {
    repository().join("tests/fixtures").join(version)
}

/// The folder of a version's fixtures that has this kind of database.
pub fn folder_name(dialect: Dialect) -> &'static str {
    dialect.pick("postgres", "mysql", "sqlite")
}

/// Runs statements on connections of their own, since a dump changes the settings of the one that loads it.
pub async fn run_script(url: &str, script: &str) {
    let database = Database::create(&url.parse().unwrap()).unwrap();
    sql(script).verbatim().patient().script(&mut database.session().await.unwrap()).await.unwrap();
}

impl Site {
    pub fn new(db: Db, bank: Bank, binary: &Path, version: &str) -> Self {
        let config = fixtures(version).join("evenkeel.toml");
        fs::copy(config, db.folder.path().join("evenkeel.toml")).unwrap();
        let variables = [
            ("EVENKEEL_DATABASE_URL", db.url.as_str()),
            ("HTTP_PROXY", &bank.proxy),
            ("NO_PROXY", ""),
            ("GRACE", "0s"),
            ("NUMBER", "payload.n"),
            ("SECOND_TOPIC", "shipments"),
            ("RECORD", db.dialect().pick("$1, $2::bigint", "?, ?", "?, ?")),
        ];
        let variables = variables.into_iter().map(|(name, value)| (name, value.to_owned())).collect();
        Self { db, bank, tokens: BTreeMap::new(), variables, binary: binary.into() }
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.db.folder.path().join(file)
    }

    pub fn sqlite_url(&self, file: &str) -> String {
        format!("sqlite:{}", self.path(file).display())
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = without_settings(&self.binary);
        command.args(line.split(' ')).current_dir(self.db.folder.path()).envs(&self.variables);
        command
    }

    pub fn spawn(&self, line: &str) -> Process {
        Process::start(self.command(line), &self.db)
    }

    /// What a command that must succeed prints.
    pub async fn run(&self, line: &str) -> String {
        output(&mut self.command(line)).await
    }

    pub async fn run_as(&self, user: &str, line: &str) -> String {
        output(self.command(line).env("EVENKEEL_TOKEN", &self.tokens[user])).await
    }

    pub async fn json(&self, line: &str) -> Vec<Value> {
        let lines = self.run(&format!("{line} --format json")).await;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub async fn migrate(&self) {
        let grant = self.db.role().map(|role| format!(" --grant {role}")).unwrap_or_default();
        let mut migrate = self.command(&format!("migrate{grant}"));
        output(migrate.env("EVENKEEL_DATABASE_URL", &self.db.admin_url)).await;
    }

    /// All that is stored, as the commands list it.
    pub async fn listings(&self) -> String {
        let mut text = String::new();
        for (line, columns) in LISTINGS {
            text += &format!("# {line}\n");
            for row in self.json(line).await {
                let cells: Vec<_> = columns.iter().map(|column| row[column].to_string()).collect();
                text += &(cells.join(" ") + "\n");
            }
        }
        text
    }

    /// Posts to the API of a `serve`, as the operator.
    pub async fn post(&self, serve: &Process, path: &str, body: Value) {
        let url = format!("{}/api/v1/{path}", serve.url().await);
        let request = evenkeel_http::new_client().unwrap().post(url).bearer_auth(&self.tokens["operator"]);
        let reply = evenkeel_http::with_json(request, &body).send().await.unwrap();
        assert!(reply.status().is_success(), "{path}: {}", reply.text().await.unwrap());
    }

    pub fn buffer<DB: Backend>(&self, ledger: Ledger<DB>) -> Builder<Ledger<DB>> {
        Buffer::builder(self.pool(), "requests", ledger).retention(CENTURY).timeout(Duration::from_secs(60))
    }

    /// Calls a guarded participant, whose work is recorded in `effects` under the call's name.
    pub async fn call_participant<DB: Backend>(&self, gid: &str, op: &str) -> evenkeel_coordinator::Outcome {
        let branch = Branch::from_query(&format!("gid={gid}&trans_type=tcc&branch_id=01&op={op}")).unwrap();
        let record = sql("INSERT INTO effects (k, n) VALUES ($1, 0)").bind(format!("{gid} {op}"));
        let work = async |tx: &mut DB::Connection| {
            record.execute(&mut Link::borrowed(DB::erase(tx), None)).await?;
            Ok(())
        };
        Guard::new(&self.pool::<DB>()).retention(CENTURY).run(&branch, work).await
    }

    /// Makes a request under a fixed key, and gives its result: this one, unless the request was made before.
    pub async fn request<DB: Backend>(&self, result: i64) -> i64 {
        let pool = self.pool::<DB>();
        let keys = RequestKeys::new(&pool).retention(CENTURY);
        let mut tx = pool.begin().await.unwrap();
        let result = match keys.start(&mut tx, "customer", "key", "pay").await.unwrap() {
            Request::First(started) => started.finish(&mut tx, result).await.unwrap(),
            Request::Repeat(first) => first,
            Request::Different => panic!("the same request was taken for another"),
        };
        tx.commit().await.unwrap();
        result
    }

    fn pool<DB: Backend>(&self) -> sqlx::Pool<DB> {
        sqlx::Pool::connect_lazy(&self.db.url).unwrap()
    }
}

pub async fn output(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    let arguments: Vec<_> = command.as_std().get_args().collect();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
