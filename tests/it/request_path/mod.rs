//! Ids, caches and the buffer.

use std::{fs, path::PathBuf};

use evenkeel_tests::{Db, Process, unique};
use tokio::process::Command;

/// Runs each test on every database, given as a `Db` and a pool of its driver.
macro_rules! on_every_driver {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            on_every_driver!(@ $test:
                postgres Postgres PgPool, mysql MySql MySqlPool, mariadb MariaDb MySqlPool, sqlite Sqlite SqlitePool
            );
        }
    )*};
    (@ $test:ident: $($name:ident $server:ident $pool:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            let db = evenkeel_tests::Db::new(evenkeel_tests::Server::$server).await;
            let pool = sqlx::$pool::connect_lazy(&db.url).unwrap();
            super::$test(db, pool).await;
        }
    )*};
}

mod buffer;
mod buffer_faults;
mod cache;
mod cache_redis;
mod ids;
mod prices;

fn service(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_request-path"));
    command.args(arguments);
    command
}

/// A file that processes print to.
struct Output(PathBuf);

impl Output {
    fn new(db: &Db) -> Self {
        Self(db.folder.path().join(unique("output")))
    }

    fn start(&self, mut command: Command, db: &Db) -> Process {
        command.stdout(fs::File::options().create(true).append(true).open(&self.0).unwrap());
        Process::start(command, db)
    }

    /// The lines that are whole.
    fn lines(&self) -> Vec<String> {
        let text = fs::read_to_string(&self.0).unwrap_or_default();
        text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(Into::into).collect()
    }

    /// Waits for this many more lines that begin so.
    async fn until_more(&self, count: usize, start: &str) {
        let found = || self.lines().iter().filter(|line| line.starts_with(start)).count();
        let goal = found() + count;
        evenkeel_tests::until(&format!("{count} more lines begin with {start:?}"), async || found() >= goal)
            .await;
    }
}
