//! The recipe, built and operated as `docs/failover.md` says.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_servers::Run;
use serde_json::Value;

use super::{
    Fault,
    network::Site,
    node::{Node, Service},
    recipe,
};
use crate::{unique, until, until_some};

const PATRONI_CONFIG: &str = "/etc/patroni/config.yml";
const DATA: &str = "/var/lib/postgresql/evenkeel";
const REJOINS_WITHIN: Duration = Duration::from_secs(40);
const ZOOKEEPER: [&str; 8] = [
    "-Xmx64m",
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "--class-path=/usr/share/java/zookeeper.jar:/usr/share/java/slf4j-simple.jar",
    "org.apache.zookeeper.server.quorum.QuorumPeerMain",
    "/etc/zookeeper/conf/zoo.cfg",
];

pub(super) struct Cluster {
    logs: PathBuf,
    /// The superuser's, through the HAProxy on whichever host it is used.
    pub(super) url: String,
    services: HashMap<(&'static str, &'static str), Service>,
}

impl Cluster {
    /// Returns once it is healthy, with the primary in site 1.
    pub(super) async fn start(logs: &Path, zookeeper_leader: Site) -> Result<Self> {
        let passwords = ["SUPERUSER_PASSWORD", "REPLICATION_PASSWORD", "PATRONI_API_PASSWORD"]
            .map(|name| (name, unique("pass")));
        let url = format!("postgres://postgres:{}@127.0.0.1:5000/postgres", passwords[0].1);
        let mut cluster = Self { logs: logs.into(), url, services: HashMap::new() };
        for node in Node::ALL {
            node.command("root", recipe("install.sh")).arg(node.name).envs(passwords.clone()).run()?;
        }

        // Of the first three to meet, the one with the highest number leads.
        let (first, rest) = match zookeeper_leader {
            Site::One => Node::ALL.split_at(3),
            _ => (&Node::ALL[2..], &Node::ALL[..2]),
        };
        first.iter().try_for_each(|node| cluster.start_zookeeper(*node))?;
        let leader = &cluster.services[&(first[0].name, "zookeeper")];
        until("ZooKeeper has its leader", async || leader.printed().contains("leading - broadcast")).await;
        rest.iter().try_for_each(|node| cluster.start_zookeeper(*node))?;

        for node in Node::ALL {
            cluster.start_the_rest(node)?;
            let patroni = &cluster.services[&(Node::FIRST_PRIMARY.name, "patroni")];
            until("there is a primary", async || patroni.printed().contains("initialized a new cluster"))
                .await;
        }
        let mut haproxy = Command::new("/usr/sbin/haproxy");
        Service::start(haproxy.arg("-f").arg(recipe("haproxy.cfg")), logs, "outside-haproxy")?;
        until_healthy().await?;
        Ok(cluster)
    }

    /// Starts a service unless it is running.
    fn run(&mut self, node: Node, program: &'static str, command: &mut Command) -> Result<()> {
        if !self.services.get_mut(&(node.name, program)).is_some_and(Service::is_running) {
            let service = Service::start(command, &self.logs, &format!("{}-{program}", node.name))?;
            self.services.insert((node.name, program), service);
        }
        Ok(())
    }

    fn stop(&mut self, node: Node, program: &'static str) -> Result<()> {
        self.services.get_mut(&(node.name, program)).context("it was never started")?.stop()
    }

    fn start_zookeeper(&mut self, node: Node) -> Result<()> {
        self.run(node, "zookeeper", node.command("zookeeper", "java").args(ZOOKEEPER))
    }

    fn start_the_rest(&mut self, node: Node) -> Result<()> {
        self.run(node, "patroni", node.command("postgres", "patroni").arg(PATRONI_CONFIG))?;
        self.run(node, "haproxy", node.command("root", "haproxy").args(["-f", "/etc/haproxy/haproxy.cfg"]))
    }

    fn regroup(&mut self, node: Node, members: &[Node]) -> Result<()> {
        node.command("root", recipe("regroup.sh")).args(members.iter().map(|member| member.name)).run()?;
        self.stop(node, "zookeeper")?;
        self.start_zookeeper(node)
    }

    pub(super) fn admit(&self, role: &str) -> Result<()> {
        let mut psql = Command::new("/usr/bin/psql");
        psql.args(["-X", "--set=ON_ERROR_STOP=1", &format!("--set=role={role}"), &self.url, "--file"]);
        psql.arg(recipe("role.sql")).run().map(drop)
    }

    /// The first two steps of a promotion by hand. For a nearby site, Patroni does the rest.
    pub(super) fn regroup_in(&mut self, site: Site) -> Result<()> {
        let (kept, fenced): (Vec<_>, Vec<_>) = Node::ALL.into_iter().partition(|node| node.site == site);
        for node in fenced {
            self.stop(node, "patroni")?;
            self.stop(node, "zookeeper")?;
        }
        kept.iter().try_for_each(|node| self.regroup(*node, &kept))
    }

    /// The third step, for the remote site.
    pub(super) fn promote_remote(&self, skip_ids: &Command) -> Result<()> {
        let mut promote = Node::REMOTE.command("root", recipe("promote-remote.sh"));
        let printed = promote.arg(skip_ids.get_program()).args(skip_ids.get_args()).run()?;
        Ok(std::fs::write(self.logs.join("promote-remote.log"), printed)?)
    }

    /// The way back to five nodes, once the network is mended.
    pub(super) async fn recover_from(&mut self, fault: &Fault, primary: Node) -> Result<()> {
        if fault.by_hand {
            let (kept, fenced): (Vec<_>, Vec<_>) =
                Node::ALL.into_iter().partition(|node| node.site == primary.site);
            for node in &fenced {
                node.command("root", "rm").args(["-r", "/var/lib/zookeeper/version-2"]).run()?;
                if fault.may_lose_commits() {
                    node.command("root", "mv").args([DATA, &format!("{DATA}.old")]).run()?;
                }
            }
            // Too few to be a majority among themselves, which would know nothing.
            fenced[..2].iter().try_for_each(|node| self.start_zookeeper(*node))?;
            kept.iter().try_for_each(|node| self.regroup(*node, &Node::ALL))?;
            until("ZooKeeper answers", async || patronictl(primary, &["list"]).is_ok()).await;
        }
        for node in Node::ALL {
            self.start_zookeeper(node)?;
            self.start_the_rest(node)?;
        }
        let (started, mut copied) = (Instant::now(), false);
        until("all follow", async || {
            let astray = astray_from(primary);
            if started.elapsed() > REJOINS_WITHIN && !std::mem::replace(&mut copied, true) {
                for node in &astray {
                    eprintln!("    {} did not rejoin by itself, and is copied anew", node.name);
                    patronictl(primary, &["reinit", "--force", "evenkeel", node.name]).unwrap();
                }
            }
            astray.is_empty()
        })
        .await;
        if primary == Node::REMOTE {
            primary.command("root", "rm").arg(format!("{PATRONI_CONFIG}/3-promoted.yml")).run()?;
            patronictl(primary, &["reload", "--force", "evenkeel", "remote"])?;
            patronictl(primary, &["edit-config", "--force", "--set", "synchronous_mode=true"])?;
            until("two are synchronous", async || synchronous(primary).is_ok_and(|nodes| nodes.len() == 2))
                .await;
            patronictl(primary, &["switchover", "--force"])?;
        }
        Ok(())
    }
}

/// Waits until four standbys follow, and fails unless commits then reach both nearby sites and spare the remote one.
pub(super) async fn until_healthy() -> Result<()> {
    let healthy = async || {
        let primary = Node::ALL.into_iter().find(|node| astray_from(*node).is_empty())?;
        Some((primary, synchronous(primary).ok().filter(|standbys| standbys.len() == 2)?))
    };
    let (primary, standbys) = until_some("the cluster is healthy", healthy).await;
    let sites: BTreeSet<_> = standbys.iter().chain([&primary]).map(|node| node.site).collect();
    ensure!(sites == [Site::One, Site::Two].into(), "the commits of {primary:?} wait for {standbys:?}");
    Ok(())
}

/// The other nodes that do not stream from this one.
fn astray_from(primary: Node) -> Vec<Node> {
    let streaming = "SELECT application_name FROM pg_stat_replication WHERE state = 'streaming'";
    let streaming = query(primary, streaming).unwrap_or_default();
    Node::ALL.into_iter().filter(|node| *node != primary && !streaming.contains(node.name)).collect()
}

fn query(node: Node, sql: &str) -> Result<String> {
    Ok(node.command("postgres", "psql").args(["-XAtc", sql]).run()?.trim().into())
}

fn patronictl(node: Node, arguments: &[&str]) -> Result<String> {
    node.command("root", "patronictl").args(["-c", PATRONI_CONFIG]).args(arguments).run()
}

/// The standbys that Patroni would elect.
fn synchronous(primary: Node) -> Result<Vec<Node>> {
    let members: Vec<Value> = serde_json::from_str(&patronictl(primary, &["list", "--format=json"])?)?;
    let is_listed = |node: &Node| {
        members.iter().any(|member| member["Member"] == node.name && member["Role"] == "Sync Standby")
    };
    Ok(Node::ALL.into_iter().filter(is_listed).collect())
}

/// The standbys that this primary's commits wait for.
pub(super) fn awaited_by(primary: Node) -> Result<String> {
    let names = "SELECT coalesce(string_agg(application_name, ', ' ORDER BY application_name), 'none')
                 FROM pg_stat_replication WHERE sync_state = 'sync'";
    query(primary, names)
}

/// What had committed on a lost primary, read from its disk.
pub(super) fn salvage_ledger(node: Node, database: &str) -> Result<HashSet<(String, i64)>> {
    let single = r#"
        set -e
        cd /var/lib/postgresql
        echo "COPY ledger (k, n) TO '$PWD/ledger'" |
            "$(cut -d' ' -f1 evenkeel/postmaster.opts)" --single -D evenkeel "$0" >&2
        cat ledger
    "#;
    let rows = node.command("postgres", "sh").args(["-c", single, database]).run()?;
    let entry = |row: &str| row.split_once('\t').and_then(|(key, n)| Some((key.into(), n.parse().ok()?)));
    rows.lines().map(|row| entry(row).with_context(|| format!("not a row of the ledger: {row}"))).collect()
}
