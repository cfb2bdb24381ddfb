//! evenkeel in the three sites: a writer, a relay and a consumer in each, using its own host's HAProxy.

use std::{env, ffi::OsStr, fs, path::Path};

use anyhow::Result;

use super::{
    network::Site,
    node::{Node, Service},
    recipe,
    writer::Entry,
};
use crate::{Db, Topic, chaos::business::Business, evenkeel, until};

pub(super) struct Services {
    pub(super) site: Site,
    writer: Service,
    relay: Service,
    consumer: Service,
}

impl Services {
    /// Returns once messages flow in every site.
    pub(super) async fn start(db: &Db, topic: &Topic, logs: &Path, relay_leader: Site) -> Result<Vec<Self>> {
        Business::create_tables(db).await;
        db.run("ALTER TABLE effects ADD at timestamptz NOT NULL DEFAULT clock_timestamp()").await;
        let config = db.folder.path().join("evenkeel.toml");
        let recipe = fs::read_to_string(recipe("evenkeel.toml"))?;
        fs::write(&config, recipe + &db.consumer_section(&topic.name, &topic.name))?;

        let (mut nodes, mut all) = (Node::SERVING, Vec::<Self>::new());
        nodes.sort_by_key(|node| node.site != relay_leader);
        for node in nodes {
            let start = |name: &str, program: &OsStr, arguments: &[&str]| {
                let mut command = node.command("root", program);
                command.env("EVENKEEL_DATABASE_URL", &db.url).env("EVENKEEL_BROKERS", &topic.brokers);
                command.args(arguments).current_dir(db.folder.path());
                Service::start(&mut command, logs, &format!("{}-{name}", node.name))
            };
            let binary = evenkeel().as_std().get_program().to_owned();
            let relay = start("relay", &binary, &["relay"])?;
            let has_role =
                || ["the relay leads", "standing by"].iter().any(|role| relay.printed().contains(role));
            until("a relay has its role", async || has_role()).await;
            let consumer = start("consumer", &binary, &["consume"])?;
            let writer = start("writer", env::current_exe()?.as_os_str(), &["write", &db.url, &topic.name])?;
            all.push(Self { site: node.site, writer, relay, consumer });
        }
        let holders = "SELECT count(DISTINCT holder) FROM evenkeel_offsets WHERE next_offset > 0";
        until("each site's consumer has its share", async || db.number(holders).await == 3).await;
        Ok(all)
    }

    /// Nothing here starts a process again, so one that runs has never been restarted.
    pub(super) fn all_running(&mut self) -> bool {
        [&mut self.writer, &mut self.relay, &mut self.consumer].into_iter().all(Service::is_running)
    }

    pub(super) fn stop_writing(&mut self) -> Result<()> {
        self.writer.stop()
    }

    pub(super) fn journal(&self) -> Result<Vec<Entry>> {
        Entry::all_in(&self.writer.printed())
    }
}
