//! What storing, repairing and showing discrepancies costs, through the command line and over HTTP.

pub(crate) mod pages;
mod site;

use std::time::Instant;

use anyhow::{Result, ensure};
use site::Site;

use crate::{
    compare::{Data, Layout, Place, Stage, Version},
    report::{Figures, Table},
    store::{Server, Store},
};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The scenarios to run. By default, all
    #[arg(value_enum)]
    scenarios: Vec<Scenario>,
    /// The databases that keep the discrepancies. By default, all
    #[arg(long, value_enum)]
    store: Vec<Store>,
    /// How often each contender runs
    #[arg(long, default_value_t = 3)]
    rounds: u32,
    /// Rows on each side
    #[arg(long, default_value_t = 1_000_000)]
    rows: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Scenario {
    /// Every row differs between a PostgreSQL table and a CSV file
    Table,
    /// Every row differs between two CSV files
    Files,
    /// Every row differs, and then the run is repeated, a rule is added, and the right file comes
    Aftermath,
    /// 148 rows differ
    Usual,
    /// One row in 500 is repaired by SQL on a PostgreSQL table, and single keys are checked
    Repairs,
}

const CORRECT: &str = "[[jobs.payments.compensations]]\nname = 'correct'\nwhen = 'mismatch'\n\
                       sql = 'UPDATE payments SET amount = $1::numeric WHERE id = $2::bigint'\nargs = ['right.amount', 'key.id']\n";

fn data(rows: u64, version: Version) -> Data {
    Data { rows, version, text_keys: false }
}

/// The job's settings, and the same for `diff`.
async fn job(stage: &mut Stage, left: (Data, Place), right: Data) -> Result<(String, String)> {
    let source = stage.put(left.0, left.1).await?;
    let left = if left.1 == Place::Postgres {
        format!("database = '{source}'\ntable = 'payments'")
    } else {
        format!("file = '{source}'")
    };
    let right = stage.put(right, Place::File(Layout::Csv)).await?;
    let fields = "key = ['id']\nfields = { id = 'integer', customer = 'text', amount = 'decimal', currency = 'text', status = 'text', created_at = 'timestamp' }";
    let sides = |prefix: &str| format!("[{prefix}left]\n{left}\n[{prefix}right]\nfile = '{right}'\n");
    Ok((
        format!("[jobs.payments]\ngrace = '0s'\n{fields}\n{}", sides("jobs.payments.")),
        format!("{fields}\n{}", sides("")),
    ))
}

#[tokio::main]
pub(crate) async fn run(Options { scenarios, store, rounds, rows }: Options) -> Result<()> {
    use clap::ValueEnum;
    let mut stage = Stage::new(None)?;
    println!("Rows a side: {rows}. Rounds: {rounds}.");
    for store in Store::value_variants().iter().filter(|it| store.is_empty() || store.contains(it)) {
        let server = store.start()?;
        for scenario in
            Scenario::value_variants().iter().filter(|it| scenarios.is_empty() || scenarios.contains(it))
        {
            let mut table = Table::default();
            for _ in 0..rounds {
                for (name, figures) in play(*scenario, rows, &mut stage, &server).await? {
                    eprintln!("{scenario:?} on {store:?}, {name}: {figures:.2?}");
                    table.record(name, &figures);
                }
            }
            println!("\n## {scenario:?}, stored on {store:?}\n\n{table}");
        }
    }
    Ok(())
}

async fn play(
    scenario: Scenario,
    rows: u64,
    stage: &mut Stage,
    server: &Server,
) -> Result<Vec<(&'static str, Figures)>> {
    if scenario == Scenario::Repairs {
        return repairs(rows / 500, stage, server).await;
    }
    let site = Site::new(server, &stage.folder).await?;
    let left = (
        data(rows, Version::Left),
        if scenario == Scenario::Files { Place::File(Layout::Csv) } else { Place::Postgres },
    );
    let right = data(rows, if scenario == Scenario::Usual { Version::Right } else { Version::Raised });
    let ((config, settings), planted) =
        (job(stage, left, right).await?, right.differing_keys().count() as u64);
    let reconcile = |config: &str, open: u64| {
        let (figures, outcome) = site.measure("reconcile payments --format=json", config)?;
        ensure!(
            serde_json::from_str::<serde_json::Value>(&outcome)?["open"] == open,
            "not {open} are open: {outcome}"
        );
        Ok(figures)
    };
    let mut measured = vec![("diff", site.diff(&settings)?), ("reconcile", reconcile(&config, planted)?)];
    if matches!(scenario, Scenario::Aftermath | Scenario::Usual) {
        measured.push(("reconcile again", reconcile(&config, planted)?));
    }
    if scenario == Scenario::Aftermath {
        measured.push(("with a rule for each", reconcile(&(config + CORRECT), planted)?));
        measured.push(("all are resolved", reconcile(&(job(stage, left, left.0).await?.0 + CORRECT), 0)?));
    }
    Ok(measured)
}

async fn repairs(rows: u64, stage: &mut Stage, server: &Server) -> Result<Vec<(&'static str, Figures)>> {
    let site = Site::new(server, &stage.folder).await?;
    let left = (data(rows, Version::Left), Place::Postgres);
    let job = async |stage: &mut Stage, right| {
        let config =
            job(stage, left, data(rows, right)).await?.0.replace("grace =", "breaker = false\ngrace =");
        anyhow::Ok(format!("{config}{CORRECT}fields = ['amount']\napprovals = 0\n"))
    };
    let (raise, restore) = (job(stage, Version::Raised).await?, job(stage, Version::Left).await?);
    site.measure("migrate", &raise)?;
    let (figures, outcome) = site.measure("reconcile payments --format=json", &raise)?;
    let done = serde_json::from_str::<serde_json::Value>(&outcome)?["afterwards"]["done"]
        .as_f64()
        .unwrap_or_default();
    ensure!(done > rows as f64 * 0.75, "too few were repaired: {outcome}");
    let began = Instant::now();
    (1..=20).try_for_each(|key| {
        site.measure(&format!("reconcile payments --key={key} --dry-run"), &raise).map(drop)
    })?;
    let check = began.elapsed().as_secs_f64() * 1000.0 / 20.0;
    Site::new(server, &stage.folder).await?.measure("reconcile payments", &restore)?;
    Ok(vec![("reconcile", vec![("repairs a second", done / figures[0].1), ("ms for --key", check)])])
}
