//! A gateway under steady load, as a process that can be killed. It prints what became of each request.

use std::{
    io::Write,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::Result;
use evenkeel_buffer::{Buffer, Failure, Table};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool, Postgres, postgres::PgPoolOptions};
use tokio::runtime::Handle;

/// `times` shows a write that was applied twice.
pub(super) const TABLE: &str = "CREATE TABLE requests (id text PRIMARY KEY, body text, times int DEFAULT 1)";
const GAP: Duration = Duration::from_micros(500);
const REPLY_AFTER: Duration = Duration::from_millis(50);
/// In case the benchmark dies first.
const LIFE: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub(crate) struct Options {
    url: String,
    /// Without it, requests go straight to the database.
    file: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Call {
    pub(super) id: String,
    pub(super) is_write: bool,
    /// When it was due, in seconds of Unix time. Its delay counts from then, however late it began.
    pub(super) due: f64,
    pub(super) milliseconds: f64,
    pub(super) outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Outcome {
    Done,
    Failed,
    /// A lookup found nothing, though its write was acknowledged.
    Wrong,
}

struct Requests;

impl Table for Requests {
    type Database = Postgres;
    type Value = String;

    async fn put(&self, tx: &mut PgConnection, id: &str, body: String) -> Result<(), Failure> {
        let upsert =
            "INSERT INTO requests VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET times = requests.times + 1";
        sqlx::query(upsert).bind(id).bind(body).execute(tx).await?;
        Ok(())
    }

    async fn delete(&self, tx: &mut PgConnection, id: &str) -> Result<(), Failure> {
        sqlx::query("DELETE FROM requests WHERE id = $1").bind(id).execute(tx).await?;
        Ok(())
    }

    async fn get(&self, pool: &PgPool, id: &str) -> sqlx::Result<Option<String>> {
        sqlx::query_scalar("SELECT body FROM requests WHERE id = $1").bind(id).fetch_optional(pool).await
    }
}

enum Store {
    Direct(PgPool),
    Buffered(Buffer<Requests>),
}

impl Store {
    async fn put(&self, id: &str, body: String) -> Option<()> {
        match self {
            Self::Direct(pool) => Requests.put(&mut *pool.acquire().await.ok()?, id, body).await.ok(),
            Self::Buffered(buffer) => buffer.put(id, &body).await.ok(),
        }
    }

    async fn get(&self, id: &str) -> Option<Option<String>> {
        match self {
            Self::Direct(pool) => Requests.get(pool, id).await.ok(),
            Self::Buffered(buffer) => buffer.get(id).await.ok(),
        }
    }

    async fn serve(self: Arc<Self>, due: Instant) {
        let id = format!("{:032x}", fastrand::u128(..));
        let written = self.put(&id, "x".repeat(256)).await;
        report(&id, true, due, written.map_or(Outcome::Failed, |()| Outcome::Done));
        if written.is_some() {
            tokio::time::sleep(REPLY_AFTER).await;
            let (asked, found) = (Instant::now(), self.get(&id).await);
            report(
                &id,
                false,
                asked,
                found.map_or(Outcome::Failed, |body| body.map_or(Outcome::Wrong, |_| Outcome::Done)),
            );
        }
    }
}

pub(super) fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn report(id: &str, is_write: bool, due: Instant, outcome: Outcome) {
    let seconds = due.elapsed().as_secs_f64();
    let call = Call { id: id.into(), is_write, due: now() - seconds, milliseconds: seconds * 1e3, outcome };
    if std::io::stdout().write_all(format!("{}\n", serde_json::json!(call)).as_bytes()).is_err() {
        std::process::exit(1);
    }
}

pub(super) async fn run(Options { url, file }: Options) -> Result<()> {
    let pool = PgPoolOptions::new().max_connections(16).connect_lazy(&url)?;
    let store = Arc::new(match file {
        Some(file) => Store::Buffered(Buffer::builder(pool, "requests", Requests).open(file).await?),
        None => Store::Direct(pool),
    });
    // On this thread, since tokio's timer would add up to a millisecond to every delay.
    let (runtime, start) = (Handle::current(), Instant::now());
    for due in (0..).map(|number| start + GAP * number).take_while(|due| *due < start + LIFE) {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        runtime.spawn(store.clone().serve(due));
    }
    Ok(())
}
