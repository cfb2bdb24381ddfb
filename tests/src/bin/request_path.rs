//! Small services, for the tests that kill and pause them. Each ends by itself after two minutes.

use std::{
    io::Write,
    sync::atomic::{AtomicI64, Ordering},
    time::{Duration, SystemTime},
};

use anyhow::{Result, bail};
use evenkeel_buffer::Buffer;
use evenkeel_idgen::{Counter, Layout, Space, ulid};
use evenkeel_outbox::Outbox;
use evenkeel_store::Database;
use evenkeel_tests::ledger::Ledger;
use sqlx::PgPool;
use tokio::time::{sleep, timeout};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let service = async {
        match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["ids", url] => print_ids(url).await,
            ["commit-and-die", url, value] => commit_and_die(url, value.parse()?).await,
            ["gateway", url, file, first] => gateway(url, file, first.parse()?).await,
            _ => bail!("give `ids URL`, `commit-and-die URL VALUE` or `gateway URL FILE FIRST`"),
        }
    };
    timeout(Duration::from_secs(120), service).await?
}

/// One write, so that a kill cuts no line off.
fn say(line: String) {
    std::io::stdout().write_all((line + "\n").as_bytes()).expect("the test has made the file");
}

/// Prints the process and ids of each kind, or what kept it from them. Its space has eight worker numbers.
async fn print_ids(url: &str) -> Result<()> {
    let database = Database::open(&url.parse()?)?;
    let space = Space::new(&database)
        .layout(Layout { worker_bits: 3, ..Layout::default() })
        .lease(Duration::from_secs(1));
    let (mut generators, mut before) = (None, SystemTime::now());
    loop {
        let ids = async {
            let (snowflakes, segments) = match &generators {
                Some(running) => running,
                None => {
                    let segments = Counter::new(&database, "n").min_segment(5).segments().await?;
                    generators.insert((space.clone().snowflakes().await?, segments))
                }
            };
            anyhow::Ok(format!("{} {} {}", snowflakes.next().await?, segments.next().await?, ulid()))
        };
        match ids.await {
            Ok(ids) => say(format!("ids {} {ids}", std::process::id())),
            Err(error) => {
                say(format!("error {error}"));
                sleep(Duration::from_millis(100)).await;
            }
        }
        if std::mem::replace(&mut before, SystemTime::now()) > before + Duration::from_millis(500) {
            say("stepped back".into());
        }
        sleep(Duration::from_millis(1)).await;
    }
}

async fn commit_and_die(url: &str, value: i64) -> Result<()> {
    let mut tx = PgPool::connect(url).await?.begin().await?;
    sqlx::query("UPDATE prices SET n = $1 WHERE k = 1").bind(value).execute(&mut *tx).await?;
    Outbox::new().enqueue(&mut tx, evenkeel_cache::invalidation("prices", &1)?).await?;
    tx.commit().await?;
    std::process::exit(9);
}

/// Four callers write rising numbers to a key each, and print those that were acknowledged.
async fn gateway(url: &str, file: &str, first: i64) -> Result<()> {
    let buffer =
        Buffer::builder(PgPool::connect_lazy(url)?, "requests", Ledger::default()).open(file).await?;
    let next = AtomicI64::new(first);
    let caller = async |key: &str| -> Result<()> {
        loop {
            let n = next.fetch_add(1, Ordering::Relaxed);
            buffer.put(key, &n).await?;
            say(n.to_string());
            sleep(Duration::from_millis(5)).await;
        }
    };
    futures_util::future::try_join_all(["a", "b", "c", "d"].map(caller)).await.map(drop)
}
