//! `evenkeel consumers`: the decisions that a consumer cannot make by itself.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use evenkeel_consumer::{Loss, Progress, Recovery};
use evenkeel_ops::Act;
use evenkeel_shard::Shards;
use evenkeel_store::{Database, Error};
use serde::Serialize;
use serde_json::json;

use crate::{output::count, selection::Preview, settings::Settings, users};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lets partitions go on that stopped because Kafka no longer has what their consumer needs
    Resume(Resume),
    /// Gives a consumer's inbox, offsets and dead letters to its new name
    Rename {
        /// The name that it had
        old: String,
        /// The name that it has now
        new: String,
    },
    /// Says that a consumer is new, and not another one renamed
    Add {
        /// Its name
        name: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct Resume {
    /// The consumer
    name: String,
    /// Only this topic's partitions
    #[arg(long)]
    topic: Option<String>,
    /// The whole topic was replayed after they stopped, and that is published. The replay is handled first
    #[arg(long, required_unless_present = "accept_loss", conflicts_with = "accept_loss")]
    replayed: bool,
    /// Goes on without the lost messages
    #[arg(long)]
    accept_loss: bool,
    /// Why, for the audit log
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    preview: Preview,
}

/// A database that consumers may run on.
struct Place {
    shard: Option<String>,
    progress: Progress,
}

fn places(settings: &Settings, database: &Database) -> Vec<Place> {
    let own = (!settings.is_shard()).then(|| Place { shard: None, progress: Progress::new(database) });
    let shards = settings.shards.iter().flat_map(Shards::iter);
    let shards =
        shards.map(|it| Place { shard: Some(it.name().into()), progress: Progress::new(it.database()) });
    own.into_iter().chain(shards).collect()
}

/// A loss, with the shard whose consumer has it.
#[derive(Serialize)]
pub(crate) struct PlacedLoss {
    shard: Option<String>,
    #[serde(flatten)]
    pub(crate) loss: Loss,
}

impl PlacedLoss {
    pub(crate) fn subject(&self) -> String {
        let shard = self.shard.as_ref().map(|shard| format!("@{shard}")).unwrap_or_default();
        format!("consumer {}{shard}", self.loss.consumer)
    }
}

/// The losses on the database and on each shard that answers. Its callers report the shards that do not.
pub(crate) async fn losses(settings: &Settings, database: &Database) -> Result<Vec<PlacedLoss>> {
    let places = places(settings, database);
    let answers = futures_util::future::join_all(places.iter().map(|place| place.progress.losses())).await;
    let mut all = Vec::new();
    for (Place { shard, .. }, answer) in places.iter().zip(answers) {
        match (answer, shard) {
            (Ok(losses), _) => {
                all.extend(losses.into_iter().map(|loss| PlacedLoss { shard: shard.clone(), loss }))
            }
            (Err(error), Some(shard)) => {
                tracing::warn!("the consumers of shard {shard} are not checked: {error}")
            }
            (Err(error), None) => return Err(error.into()),
        }
    }
    Ok(all)
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let by = users::operator(&database).await?;
    let places = places(&settings, &database);
    match command {
        Command::Resume(args) => resume(args, &settings, &database).await,
        Command::Rename { old, new } => {
            let act =
                Act::new(&by, "consumers.rename", format!("consumer {old}")).after(json!({ "name": new }));
            if act.around(&database, rename(&places, &old, &new)).await? == 0 {
                bail!("no consumer named {old:?} has run here");
            }
            settings.format.print(&json!({ "renamed": old, "to": new }), format!("{old} is now {new}"))
        }
        Command::Add { name } => {
            let add = async {
                for place in &places {
                    place.progress.add(&name).await?;
                }
                Ok(1)
            };
            Act::new(&by, "consumers.add", format!("consumer {name}")).around(&database, add).await?;
            settings.format.print(&json!({ "added": name }), format!("{name} may start as a new consumer"))
        }
    }
}

/// Counts the databases that had the old name. If one fails, a second call does the rest.
async fn rename(places: &[Place], old: &str, new: &str) -> evenkeel_store::Result<u64> {
    let mut renamed = 0;
    for place in places {
        match place.progress.rename(old, new).await {
            Ok(()) => renamed += 1,
            Err(Error::Missing(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(renamed)
}

async fn resume(args: Resume, settings: &Settings, database: &Database) -> Result<()> {
    let Resume { name, topic, replayed, reason, preview, .. } = args;
    let mut chosen = losses(settings, database).await?;
    chosen.retain(|PlacedLoss { loss, .. }| {
        loss.consumer == name && loss.is_stopped() && topic.as_ref().is_none_or(|topic| loss.topic == *topic)
    });
    ensure!(
        !chosen.is_empty(),
        "no such partition of a consumer named {name:?} is stopped; see `evenkeel status`"
    );
    let seen = async { Ok(chosen.iter().map(|placed| placed.loss.seen()).sum()) };
    if !preview.allows(settings.format, "partition", seen).await? {
        return Ok(());
    }
    let places = places(settings, database);
    if replayed {
        for topic in chosen.iter().map(|placed| &placed.loss.topic).collect::<BTreeSet<_>>() {
            for place in &places {
                place.progress.ensure_replay_published(topic).await?;
            }
        }
    }
    let (action, recovery) = match replayed {
        true => ("consumers.resume_replayed", Recovery::Replayed),
        false => ("consumers.accept_loss", Recovery::AcceptLoss),
    };
    let change = async {
        for place in &places {
            let here = chosen.iter().filter(|placed| placed.shard == place.shard);
            let here: Vec<_> = here.map(|placed| placed.loss.clone()).collect();
            if !here.is_empty() {
                place.progress.resume(&here, recovery).await?;
            }
        }
        Ok(chosen.len() as u64)
    };
    let by = users::operator(database).await?;
    let act = Act::new(&by, action, format!("consumer {name}")).reason(reason.as_deref());
    let resumed = act.before(json!({ "losses": chosen })).around(database, change).await?;
    settings.format.print(&json!({ "resumed": resumed }), format!("{} resumed", count(resumed, "partition")))
}
