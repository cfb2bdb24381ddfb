//! The chaos run: writers commit under faults, and then a checker that knows nothing of them reads the outcome.
//!
//! The seed decides the faults and their order. How they fall among the messages also depends on timing.

pub(crate) mod business;
pub mod checker;
mod faults;
mod losses;
mod writers;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use checker::Violations;
use evenkeel_outbox::Filter;
use evenkeel_servers::Proxy;
use faults::Stage;
pub use faults::{Fault, Restart};
use losses::Losses;
use writers::Writers;

use crate::{Db, Topic};

pub struct Plan {
    pub seed: u64,
    pub messages: u64,
    pub keys: u64,
    pub faults: u64,
    /// Drawn from in turn, in shuffled rounds, so that each occurs.
    pub kinds: Vec<Fault>,
    /// The run ends when nothing has moved for this long, and what is missing then is lost.
    pub patience: Duration,
}

#[derive(Debug)]
pub struct Outcome {
    pub committed: i64,
    pub rolled_back: u64,
    pub records_on_kafka: usize,
    pub faults: BTreeMap<Fault, u64>,
    pub violations: Violations,
}

/// `servers` are the database and the broker, if the plan restarts them.
pub async fn run(plan: &Plan, db: &Db, topic: &Topic, servers: Option<[&mut dyn Restart; 2]>) -> Outcome {
    let writers = Writers::prepare(plan, db, topic).await;
    let proxy = db.role().map(|_| Proxy::start(db.port()).unwrap());
    let url = proxy.as_ref().map_or(db.url.clone(), |proxy| db.url_through(proxy.port()));
    // A flaky message fails three times in ten, so keys are held and released throughout.
    let insert = db.dialect().pick(
        "$1, CASE WHEN $2 = 'false' OR random() > 0.3 THEN $3::bigint END",
        "?, CASE WHEN ? = 'false' OR rand() > 0.3 THEN ? END",
        "?, CASE WHEN ? = 'false' OR abs(random() % 10) > 2 THEN ? END",
    );
    let config = format!(
        "[database]\nurl = '{url}'\n{}[consumers.{name}]\ntopics = ['{name}']\nmax_attempts = 100\n\
         sql = \"INSERT INTO effects (k, n) VALUES ({insert})\"\nargs = ['key', 'payload.flaky', 'payload.n']\n",
        topic.section(),
        name = topic.name,
    );
    let pair = |command| [(); 2].map(|()| db.spawn(command, &config));
    let mut stage = Stage { relays: pair("relay"), consumers: pair("consume"), proxy, servers };

    let writing = writers.start();
    let mut losses = Losses { db, topic, writers: &writers, deleted: Vec::new() };
    let (mut random, mut round, mut faults) =
        (fastrand::Rng::with_seed(plan.seed), Vec::new(), BTreeMap::new());
    for done in 0..plan.faults {
        if round.is_empty() {
            round.clone_from(&plan.kinds);
            random.shuffle(&mut round);
        }
        // Each fault strikes halfway through its share of the messages, once the last one has been recovered from.
        let share = |halves| plan.messages * (done * 2 + halves) / (plan.faults * 2);
        writers.write_up_to(share(1)).await;
        let latest = "SELECT max(n) FROM (SELECT n FROM effects ORDER BY place DESC LIMIT 20) latest";
        catch_up(db, plan.patience, latest, share(0) as i64).await;
        let fault = round.pop().unwrap();
        if Fault::LOSSES.contains(&fault) {
            losses.inflict(fault, &mut stage, share(1), share(2)).await;
        } else {
            writers.allow(share(2));
            tokio::time::sleep(Duration::from_millis(random.u64(10..200))).await;
            stage.inflict(fault, &mut random).await;
        }
        *faults.entry(fault).or_default() += 1;
    }
    writers.write_up_to(plan.messages).await;
    let rolled_back = writers.stop(writing).await;

    db.admin.disconnect();
    let committed = db.count("ledger").await;
    catch_up(db, plan.patience, "SELECT count(*) FROM effects", committed).await;
    // However the faults fell, some messages come twice.
    db.app.disconnect();
    db.messages().replay(&Filter::key(&topic.name, "key-0")).await.unwrap();
    // Repeats may still be on their way, and a double effect would come from one.
    let (started, quiet) =
        (Instant::now(), async || db.messages().backlog().await.is_ok_and(|backlog| backlog.pending == 0));
    while started.elapsed() < plan.patience && !(quiet().await && topic.lag(&topic.name) == 0) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    stage.assert_running();
    let (violations, records_on_kafka) = checker::check(db, topic, losses.deleted).await;
    Outcome { committed, rolled_back, records_on_kafka, faults, violations }
}

/// Waits until a query's number reaches `goal`, or has stopped rising.
async fn catch_up(db: &Db, patience: Duration, query: &str, goal: i64) {
    let (mut last, mut moved) = (0, Instant::now());
    db.admin.disconnect();
    while last < goal && moved.elapsed() < patience {
        let asked = Instant::now();
        let now = db.number(query).await;
        if now > last {
            (last, moved) = (now, Instant::now());
        }
        if last < goal {
            tokio::time::sleep(Duration::from_millis(50) + asked.elapsed() * 5).await;
        }
    }
}
