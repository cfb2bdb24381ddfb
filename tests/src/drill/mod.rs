//! The failover drill: the recipe of `deploy/failover/`, built afresh for each fault and run under load.

mod cluster;
mod faults;
mod network;
mod node;
mod probe;
pub mod sandbox;
mod services;
mod verdict;
mod writer;

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use cluster::Cluster;
use evenkeel_servers::Kafka;
use faults::Damage;
pub use faults::{FAULTS, Fault};
use jiff::Timestamp;
use network::{Net, Site};
use node::Node;
use probe::Probe;
use services::Services;
use tokio::time::sleep;
use verdict::Evidence;
pub use verdict::Verdict;
pub use writer::write;

use crate::{Db, Topic, chaos::checker::ledger, evenkeel, until};

/// How long a fault is left to itself: past Patroni's `ttl`, so that any election has been held.
const WATCH: Duration = Duration::from_secs(30);
/// How long traffic goes on after an outage, and the most that is waited for the last messages.
const AFTERWARDS: Duration = Duration::from_secs(10);
/// Between namespaces there is no lag to speak of, so the remote node is cut off this long before it is left alone.
const TAIL: Duration = Duration::from_secs(2);

fn recipe(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("deploy/failover").join(file)
}

/// Plays a fault inside a [`sandbox`], reports on it, and then repairs it.
/// `skip_ids_by` replaces the default of `evenkeel id skip`.
pub async fn play(
    fault: &Fault,
    logs: &Path,
    skip_ids_by: Option<u64>,
    report: impl FnOnce(Verdict),
) -> Result<()> {
    sandbox::ensure_inside()?;
    network::build()?;
    let properties = fs::read_to_string(recipe("kafka.properties"))?;
    let kafka = std::thread::spawn(move || Kafka::start_at(network::OUTSIDE, &properties));
    let mut cluster = Cluster::start(logs, fault.leaders.0).await?;
    let kafka = kafka.join().map_err(|_| anyhow!("Kafka did not start"))??;
    let (db, topic) = (Db::on(&cluster.url).await, Topic::missing(&kafka.brokers(), 6).create(&[]).await);
    cluster.admit(&db.name)?;
    let mut services = Services::start(&db, &topic, logs, fault.leaders.1).await?;
    let probe = Probe::start(&db).await?;
    // At no fixed point of Patroni's loop or HAProxy's checks.
    sleep(Duration::from_millis(fastrand::u64(4000..6000))).await;

    let struck = Timestamp::now();
    fs::write(logs.join("struck"), format!("{struck}\n"))?;
    inflict(fault).await?;
    sleep(WATCH).await;
    let helped = fault.by_hand.then(Timestamp::now);
    if fault.by_hand {
        cluster.regroup_in(fault.primary)?;
    }
    if fault.may_lose_commits() {
        let mut skip = evenkeel().into_std();
        skip.args(["id", "skip", "--database-url", &db.url_through(5432)]);
        cluster.promote_remote(skip.args(skip_ids_by.map(|by| format!("--by={by}"))))?;
    }
    until("the database has taken writes for a while", async || {
        let (timeline, now) = (probe.timeline(), Timestamp::now());
        let writes = timeline.latest().is_some_and(|(at, _)| at > now - Duration::from_secs(1));
        writes && timeline.outages().all(|(_, end)| end < now - AFTERWARDS)
    })
    .await;

    let ended = Timestamp::now();
    for site in services.iter_mut().filter(|site| fault.spares(site.site)) {
        ensure!(site.all_running(), "a process of {:?} ended by itself", site.site);
        site.stop_writing()?;
    }
    settle(&db, &topic).await;
    let timeline = probe.timeline();
    let (_, primary) = timeline.latest().context("the probe never committed")?;
    let evidence = Evidence {
        fault,
        db: &db,
        topic: &topic,
        services: &services,
        timeline,
        primary,
        struck,
        helped,
        ended,
    };
    report(Verdict::on(&evidence).await?);

    let before = ledger(&db).await;
    network::mend()?;
    cluster.recover_from(fault, primary).await?;
    cluster::until_healthy().await?;
    db.admin.disconnect();
    ensure!(ledger(&db).await == before, "the way back to health changed the ledger");
    Ok(())
}

async fn inflict(fault: &Fault) -> Result<()> {
    match fault.damage {
        Damage::Cut(net, links) => network::cut(net, links),
        Damage::Lost(sites) => {
            if fault.may_lose_commits() {
                network::cut(Net::Replication, &[(Site::Remote, Site::One)])?;
                sleep(TAIL).await;
            }
            // The links go first, so that no peer hears a connection close.
            network::isolate(sites)?;
            Node::ALL.into_iter().filter(|node| sites.contains(&node.site)).try_for_each(Node::power_off)
        }
    }
}

/// Waits until all is delivered, repeats included. What has not arrived in time is lost.
async fn settle(db: &Db, topic: &Topic) {
    db.admin.disconnect();
    db.app.disconnect();
    let started = Instant::now();
    let published = async || db.messages().backlog().await.is_ok_and(|backlog| backlog.pending == 0);
    while started.elapsed() < AFTERWARDS && !(published().await && topic.lag(&topic.name) == 0) {
        sleep(Duration::from_millis(200)).await;
    }
}
