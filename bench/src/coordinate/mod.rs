//! Two-step sagas over HTTP: evenkeel and dtmrs in turn, with the same database, participants and clients.

mod contender;
mod participants;

use std::{
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use contender::{Contender, Running};
use evenkeel_coordinator::{Coordinator, Saga, Step};
use evenkeel_servers::Scratch;
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use participants::Participants;

use crate::{
    report::{Figures, Table},
    store::{Server, Store},
};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to measure
    #[arg(value_enum, default_values = ["sagas", "resume"])]
    scenarios: Vec<Scenario>,
    /// The database
    #[arg(long, value_enum, default_value = "postgres")]
    store: Store,
    /// How many clients submit at once; each number is a comparison
    #[arg(long, default_values = ["1", "16", "64", "256"], value_delimiter = ',')]
    clients: Vec<usize>,
    /// For how long they submit, in seconds
    #[arg(long, default_value_t = 5.0)]
    seconds: f64,
    /// How often each contender runs
    #[arg(long, default_value_t = 3)]
    rounds: u32,
    /// The unfinished sagas that `resume` finds
    #[arg(long, default_value_t = 100_000)]
    backlog: usize,
    /// The dtmrs program [default: the newest release is built with cargo]
    #[arg(long, value_name = "FILE")]
    dtmrs: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Scenario {
    /// From the first request until every saga is stored as committed
    Sagas,
    /// From the start of `evenkeel serve` until its backlog is stored as committed
    Resume,
}

const PAYLOAD: &str = r#"{"account":12345,"amount":"99.95","currency":"EUR"}"#;

pub(crate) fn run(options: Options) -> Result<()> {
    let (server, scratch) = (options.store.start()?, Scratch::new("dtmrs")?);
    tokio::runtime::Runtime::new()?.block_on(async {
        if options.scenarios.contains(&Scenario::Sagas) {
            let peer = options.dtmrs.clone().map_or_else(|| contender::install_dtmrs(&scratch), Ok)?;
            for &clients in &options.clients {
                let mut table = Table::default();
                for _ in 0..options.rounds {
                    for contender in Contender::all(&peer) {
                        table.record(
                            contender.name(),
                            &sagas(&server, &contender, clients, options.seconds).await?,
                        );
                    }
                }
                println!("{clients} clients\n\n{table}");
            }
        }
        if options.scenarios.contains(&Scenario::Resume) {
            let (mut table, clients) = (Table::default(), options.clients.iter().copied().max().unwrap_or(1));
            for _ in 0..options.rounds {
                table.record(
                    "as they come",
                    &sagas(&server, &Contender::Evenkeel, clients, options.seconds).await?,
                );
                table.record("from a backlog", &resume(&server, options.backlog).await?);
            }
            println!("{} unfinished sagas, against {clients} clients\n\n{table}", options.backlog);
        }
        Ok(())
    })
}

async fn sagas(server: &Server, contender: &Contender, clients: usize, seconds: f64) -> Result<Figures> {
    let participants = Participants::start().await?;
    let mut running = contender.start(&contender::fresh_database(server).await?, &participants.url).await?;
    let submitted = AtomicUsize::new(0);
    let load = async |seconds| {
        let (start, before) = (Instant::now(), submitted.load(Ordering::Relaxed));
        let client = async || {
            while start.elapsed().as_secs_f64() < seconds {
                running.submit(submitted.fetch_add(1, Ordering::Relaxed), &participants.url).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..clients).map(|_| client())).await?;
        let all = submitted.load(Ordering::Relaxed);
        until_committed(&running, &participants, all).await?;
        anyhow::Ok((all - before) as f64 / start.elapsed().as_secs_f64())
    };
    // This opens the connections and prepares the statements.
    load(seconds / 5.0).await?;
    let rate = load(seconds).await?;
    Ok(vec![("sagas/s", rate), ("peak MB", running.peak_memory()?)])
}

/// No step of the backlog has been done, which is the most work that a crash can leave.
async fn resume(server: &Server, backlog: usize) -> Result<Figures> {
    let (participants, url) = (Participants::start().await?, contender::fresh_database(server).await?);
    let database = evenkeel_store::Database::create(&url.parse()?)?;
    database.migrate(None).await?;
    let idle = Coordinator::new(database, "serve")?.allow(&participants.url)?;
    let payload = serde_json::value::RawValue::from_string(PAYLOAD.into())?;
    let step = |name| {
        let url = format!("{}{name}", participants.url);
        anyhow::Ok(Step::new(&url, &payload)?.compensate(format!("{url}/undo")))
    };
    let (debit, credit) = (step("debit")?, step("credit")?);
    let start =
        |number| idle.start(Saga::new(format!("saga-{number}")).step(debit.clone()).step(credit.clone()));
    stream::iter(0..backlog).map(start).buffer_unordered(1000).try_for_each(async |_| Ok(())).await?;

    let start = Instant::now();
    let mut running = Contender::Evenkeel.start(&url, &participants.url).await?;
    until_committed(&running, &participants, backlog).await?;
    Ok(vec![("sagas/s", backlog as f64 / start.elapsed().as_secs_f64()), ("peak MB", running.peak_memory()?)])
}

/// The database is asked only at the end, so that asking takes nothing from the work.
async fn until_committed(running: &Running, participants: &Participants, sagas: usize) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(600);
    while participants.calls() < 2 * sagas || running.committed().await? < sagas {
        ensure!(Instant::now() < deadline, "the sagas did not all commit");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    ensure!(participants.calls() == 2 * sagas, "{sagas} sagas made {} calls", participants.calls());
    Ok(())
}
