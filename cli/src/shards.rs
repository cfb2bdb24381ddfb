//! `evenkeel shards`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_ops::Act;
use evenkeel_shard::{Bucket, Error, Lag, Move, Moved, Moving, ShardStatus, Shards, ranges};
use serde_json::json;

use crate::{
    output::count, reconcile::TRY_LATER, services::stop_on_signal, settings::Settings, terminal::printable,
    users,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Shows each shard's buckets, the moves under way, and the replicas' lag
    Status {
        /// Shows only this key's bucket and shard
        #[arg(long)]
        key: Option<String>,
    },
    /// Moves buckets to a shard while traffic goes on
    Move {
        /// The buckets, such as 7 or 0-63,100
        #[arg(value_delimiter = ',', required_unless_present = "key")]
        buckets: Vec<String>,
        /// The bucket of this key
        #[arg(long)]
        key: Vec<String>,
        /// The shard that gets them
        #[arg(long, value_name = "SHARD")]
        to: String,
        #[command(flatten)]
        manner: Manner,
    },
    /// Gives every shard the same number of buckets, with the fewest moves
    Rebalance {
        /// Empties this shard, so that it can be removed
        #[arg(long, value_name = "SHARD")]
        drain: Vec<String>,
        #[command(flatten)]
        manner: Manner,
    },
}

#[derive(clap::Args)]
pub(crate) struct Manner {
    /// How many buckets move, and so pause, at once
    #[arg(long, value_name = "N", default_value = "1")]
    batch: std::num::NonZeroUsize,
    /// Prints the moves, and makes none
    #[arg(long)]
    dry_run: bool,
}

enum Goal {
    Move(Vec<Bucket>, String),
    Rebalance(Vec<String>),
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<ExitCode> {
    let shards = settings.shards.as_ref().context("no shards are configured: list them under [shards]")?;
    let (goal, manner) = match command {
        Command::Status { key } => return status(shards, key, &settings).await.map(|()| ExitCode::SUCCESS),
        Command::Move { buckets, key, to, manner } => {
            let mut chosen: Vec<_> = key.iter().map(Bucket::of).collect();
            for range in buckets {
                chosen.extend(
                    parse(&range).with_context(|| format!("{range:?} is not a bucket such as 7 or 0-63"))?,
                );
            }
            (Goal::Move(chosen, to), manner)
        }
        Command::Rebalance { drain, manner } => (Goal::Rebalance(drain), manner),
    };
    match pursue(&goal, &manner, shards, &settings).await {
        Err(error) if matches!(error.downcast_ref(), Some(Error::Later(_))) => {
            eprintln!("{error}");
            Ok(TRY_LATER.into())
        }
        ended => ended.map(|()| ExitCode::SUCCESS),
    }
}

fn parse(range: &str) -> Result<impl Iterator<Item = Bucket> + use<>> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (first, last) = (Bucket::try_from(first.parse::<i64>()?)?, Bucket::try_from(last.parse::<i64>()?)?);
    ensure!(first <= last, "it ends before it starts");
    Ok(Bucket::all().filter(move |bucket| (first..=last).contains(bucket)))
}

async fn pursue(goal: &Goal, manner: &Manner, shards: &Shards, settings: &Settings) -> Result<()> {
    let mover = settings.mover(shards).batch(manner.batch.get()).stop_on(stop_on_signal()?);
    let drain = if let Goal::Rebalance(names) = goal {
        names.iter().map(String::as_str).collect()
    } else {
        Vec::new()
    };
    if manner.dry_run {
        let plan = match goal {
            Goal::Move(buckets, to) => mover.plan_move(buckets, to).await?,
            Goal::Rebalance(_) => mover.plan_rebalance(&drain).await?,
        };
        return plan.iter().try_for_each(|Move { from, to, buckets, .. }| {
            let text =
                format!("{} from {from} to {to}: {}", count(buckets.len() as u64, "bucket"), ranges(buckets));
            settings.format.print(
                &json!({ "from": from, "to": to, "buckets": buckets.len(), "ranges": ranges(buckets) }),
                text,
            )
        });
    }
    let moved = match goal {
        Goal::Move(buckets, to) => {
            audit(settings, "shards.move", json!({ "buckets": buckets, "to": to })).await?;
            mover.move_to(buckets, to).await?
        }
        Goal::Rebalance(_) => {
            audit(settings, "shards.rebalance", json!({ "drain": drain })).await?;
            mover.rebalance(&drain).await?
        }
    };
    let Moved { buckets, rows, longest_pause_ms, awaiting_relay, .. } = moved;
    let mut text = format!("{} moved, with {}", count(buckets as u64, "bucket"), count(rows, "row"));
    if buckets > 0 {
        text += &format!("; the longest pause was {longest_pause_ms} ms");
    }
    if awaiting_relay > 0 {
        let waiting = count(awaiting_relay as u64, "bucket");
        text += &format!("\nnew messages of {waiting} wait until `evenkeel relay` has passed the older ones");
    }
    settings.format.print(&moved, text)
}

async fn audit(settings: &Settings, action: &str, request: serde_json::Value) -> Result<()> {
    let database = settings.checked_database().await?;
    let by = users::operator(&database).await?;
    Ok(Act::new(&by, action, "shards").after(request).record(&mut database.session().await?).await?)
}

async fn status(shards: &Shards, key: Option<String>, settings: &Settings) -> Result<()> {
    if let Some(key) = key {
        let bucket = Bucket::of(&key);
        let shard = settings.mover(shards).owner(bucket).await?.to_owned();
        let text = format!("bucket {bucket}, on the shard {shard}");
        return settings.format.print(&json!({ "key": key, "bucket": bucket, "shard": shard }), text);
    }
    let statuses = shards.status().await;
    for status in &statuses {
        settings.format.print(status, describe(status, "").join("\n"))?;
    }
    io::stdout().flush()?;
    ensure_reached(statuses.iter())?;
    ensure_whole(&statuses)
}

/// A shard's lines, with `more` at the end of the first.
pub(crate) fn describe(status: &ShardStatus, more: &str) -> Vec<String> {
    let ShardStatus { shard, error, buckets, ranges, moving, replicas, .. } = status;
    let mut lines = vec![match error {
        Some(error) => format!("shard {shard}: {error}"),
        None if *buckets == 0 => format!("shard {shard}: no buckets{more}"),
        None => format!("shard {shard}: {} ({ranges:.200}){more}", count(*buckets as u64, "bucket")),
    }];
    lines.extend(moving.iter().map(|Moving { ranges, step, peer, .. }| format!("  {ranges}: {step} {peer}")));
    lines.extend(replicas.iter().map(|lag| format!("  {}", describe_lag(lag))));
    lines.iter().map(|line| printable(line).into()).collect()
}

pub(crate) fn describe_lag(Lag { replica, seconds, error, healthy, .. }: &Lag) -> String {
    let state = match (error, seconds) {
        (Some(error), _) => error.clone(),
        (_, Some(seconds)) if *seconds > 0.0 => {
            format!("up to {seconds:.1} s behind{}", if *healthy { "" } else { ", past its limit" })
        }
        _ => "up to date".into(),
    };
    format!("replica {replica}: {state}")
}

pub(crate) fn ensure_reached<'a>(statuses: impl Iterator<Item = &'a ShardStatus>) -> Result<()> {
    let failed: Vec<_> = statuses.filter(|it| it.error.is_some()).map(|it| it.shard.as_str()).collect();
    ensure!(failed.is_empty(), "these shards cannot be used: {}", failed.join(", "));
    Ok(())
}

/// Fails if the shards, at rest, do not have every bucket once.
pub(crate) fn ensure_whole(statuses: &[ShardStatus]) -> Result<()> {
    let total: usize = statuses.iter().map(|it| it.buckets).sum();
    if total != Bucket::COUNT && statuses.iter().all(|it| it.moving.is_empty()) {
        bail!(
            "the listed shards have {total} buckets in all, where there are {}: unless some have just moved, a shard \
             is not listed, or was restored from before a move",
            Bucket::COUNT
        );
    }
    Ok(())
}
