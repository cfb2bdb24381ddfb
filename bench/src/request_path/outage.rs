//! 2,000 requests a second, each written and then looked up, while PostgreSQL crashes and stays down.
//! The gateway with the buffer is also killed halfway through the outage, and started again.

use std::{
    collections::HashSet,
    io::{BufRead, BufReader},
    ops::Range,
    path::Path,
    process::{Child, Command, Stdio},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use evenkeel_servers::{Postgres, Scratch};
use evenkeel_store::{Database, sql};
use futures_util::FutureExt;
use tokio::{sync::watch, time::sleep};

use super::{
    gateway::{self, Call, Outcome, now},
    migrated, percentile,
};
use crate::report::{Figures, Table};

/// How long sqlx lets a call wait for a connection.
const POOL_TIMEOUT: Duration = Duration::from_secs(30);
const WARM_UP: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The seconds before the outage that are measured
    #[arg(long, default_value_t = 10)]
    normal: u64,
    /// The seconds for which the database is down
    #[arg(long, default_value_t = 60)]
    outage: u64,
    /// Leaves out the run without the buffer
    #[arg(long)]
    no_peers: bool,
}

pub(super) async fn run(options: Options) -> Result<()> {
    let (mut table, folder) = (Table::default(), Scratch::new("buffer")?);
    let file = folder.path().join("buffer.db");
    let contenders = [("With the buffer", Some(&*file)), ("Without it", None)];
    for (contender, file) in contenders.into_iter().take(if options.no_peers { 1 } else { 2 }) {
        let figures = measure(&options, file).await?;
        eprintln!("{contender}: {figures:.2?}");
        table.record(contender, &figures);
    }
    println!("{table}");
    Ok(())
}

struct Gateway {
    process: Child,
    calls: JoinHandle<Vec<Call>>,
    /// The id of the last write that it acknowledged, and when that was due.
    latest: watch::Receiver<(String, f64)>,
}

impl Gateway {
    fn start(url: &str, file: Option<&Path>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut process =
            command.args(["request-path", "gateway", url]).args(file).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(process.stdout.take().context("it has no output")?).lines();
        let (acknowledged, latest) = watch::channel(Default::default());
        let note = move |call: &Call| {
            if call.is_write && call.outcome == Outcome::Done {
                acknowledged.send_replace((call.id.clone(), call.due));
            }
        };
        let calls = thread::spawn(|| {
            lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()).inspect(note).collect()
        });
        Ok(Self { process, calls, latest })
    }

    /// Waits until writes are acknowledged and in the database promptly again, and returns since when.
    async fn until_caught_up(&self, database: &Database) -> Result<f64> {
        let (began, mut session) = (now(), database.session().await?);
        loop {
            let (id, due) = self.latest.borrow().clone();
            sleep(Duration::from_millis(250)).await;
            let stored = sql("SELECT 1 FROM requests WHERE id = $1").bind(id).optional(&mut session).await?;
            if stored.is_some() && now() - due < 0.5 {
                return Ok(due);
            }
            ensure!(now() - began < 600.0, "it did not catch up");
        }
    }

    fn kill(mut self) -> Result<Vec<Call>> {
        self.process.kill().and_then(|()| self.process.wait())?;
        self.calls.join().ok().context("its output could not be read")
    }
}

async fn measure(options: &Options, file: Option<&Path>) -> Result<Figures> {
    let mut postgres = Postgres::start()?;
    let url = format!("{}?sslmode=disable", postgres.url());
    let database = migrated(&url).await?;
    sql(gateway::TABLE).script(&mut database.session().await?).await?;
    database.disconnect();

    let (mut gateway, mut calls) = (Gateway::start(&url, file)?, Vec::new());
    sleep(WARM_UP).await;
    let began = now();
    sleep(Duration::from_secs(options.normal)).await;
    let stopped = now();
    postgres.stop();
    let half = Duration::from_secs(options.outage) / 2;
    sleep(half).await;
    if file.is_some() {
        calls = gateway.kill()?;
        gateway = Gateway::start(&url, file)?;
    }
    sleep(half).await;
    let resumed = now();
    postgres.resume()?;
    let caught_up = match file {
        Some(_) => gateway.until_caught_up(&database).await?,
        // Its recovery is not measured. This only lets the calls of the outage end.
        None => sleep(POOL_TIMEOUT).map(|()| resumed).await,
    };
    // What is acknowledged by now must be in the database soon after.
    sleep(Duration::from_secs(2)).await;
    calls.extend(gateway.kill()?);

    let mut session = database.session().await?;
    let stored: HashSet<String> =
        sql("SELECT id FROM requests").column(&mut session).await?.into_iter().collect();
    let twice: i64 = sql("SELECT count(*) FROM requests WHERE times > 1").row(&mut session).await?.get(0)?;
    let count = |which: &dyn Fn(&Call) -> bool| {
        calls.iter().filter(|call| call.due < caught_up && which(call)).count() as f64
    };
    let delay = |is_write, due: Range<f64>, percent| {
        let chosen = calls.iter().filter(|call| call.is_write == is_write && due.contains(&call.due));
        percentile(&mut Vec::from_iter(chosen.map(|call| call.milliseconds)), percent)
    };
    let mut figures = vec![
        ("write p50, normal, ms", delay(true, began..stopped - 0.1, 50)),
        ("write p99, normal, ms", delay(true, began..stopped - 0.1, 99)),
        ("write p50, outage, ms", delay(true, stopped..resumed, 50)),
        ("write p99, outage, ms", delay(true, stopped..resumed, 99)),
        ("lookup p99, normal, ms", delay(false, began..stopped - 0.1, 99)),
        ("lookup p99, outage, ms", delay(false, stopped..resumed, 99)),
        ("writes acknowledged", count(&|call| call.is_write && call.outcome == Outcome::Done)),
        ("writes failed", count(&|call| call.is_write && call.outcome == Outcome::Failed)),
        ("lookups failed", count(&|call| !call.is_write && call.outcome == Outcome::Failed)),
        ("lookups wrong", count(&|call| call.outcome == Outcome::Wrong)),
        (
            "writes lost",
            count(&|call| call.is_write && call.outcome == Outcome::Done && !stored.contains(&call.id)),
        ),
        ("writes applied twice", twice as f64),
    ];
    if file.is_some() {
        figures.push(("s to catch up", caught_up - resumed));
        figures.push(("write p99 meanwhile, ms", delay(true, resumed..caught_up, 99)));
    }
    Ok(figures)
}
