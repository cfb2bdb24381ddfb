//! A lane's turn: setting aside what must wait, running the rest, and finding whom a failure belongs to.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_store::{Cause, Dialect, Error, Result, Tenure, Tx, held::Hold};

use super::{
    Lanes,
    attempt::{self, Attempt},
    pace::Signal,
    queue::{Item, Origin},
};
use crate::{Failure, failure::Blame, inbox, tally::Count};

/// A message that loses this many conflicts in a row is charged an attempt, so that it cannot spin for ever.
const MAX_CONFLICTS: u32 = 50;

pub(super) struct Outcome {
    /// Committed or held.
    pub(super) done: Vec<Item>,
    pub(super) again: Vec<Item>,
    pub(super) signal: Signal,
    /// How many of those that are done only had to wait.
    pub(super) aside: usize,
}

/// Runs the items that need not wait, unless they are more than `size`.
pub(super) async fn run(lanes: Arc<Lanes>, items: Vec<Item>, size: usize) -> Result<Outcome> {
    let started = Instant::now();
    let mut outcome = Outcome { done: Vec::new(), again: items, signal: Signal::Nothing, aside: 0 };
    let waiting = sort_out_moving(&lanes, &mut outcome).await?;
    match turn(&lanes, &mut outcome, size).await {
        // A bucket is moving, and the next turn finds out which.
        Err(Error::Later(_)) => {}
        Err(error) if error.cause() == Cause::Contention => {
            outcome.signal = Signal::Contended;
            tokio::time::sleep(Duration::from_millis(fastrand::u64(1..20))).await;
        }
        turned => turned?,
    }
    outcome.again.extend(waiting);
    // SQLite's waiting writers poll for its lock, and would never find it free.
    if lanes.setup.database.dialect() == Dialect::Sqlite && started.elapsed() > Duration::from_millis(4) {
        tokio::time::sleep(started.elapsed() / 4).await;
    }
    Ok(outcome)
}

/// Skips the items whose buckets have gone to another shard, and takes out those whose buckets are leaving.
async fn sort_out_moving(
    lanes: &Lanes,
    Outcome { done, again: items, .. }: &mut Outcome,
) -> Result<Vec<Item>> {
    let Some(share) = &lanes.share else { return Ok(Vec::new()) };
    let moving = share.moving(&lanes.setup.database, items.iter().map(|item| item.bucket).collect()).await?;
    let (waiting, gone): (Vec<_>, Vec<_>) = (items.extract_if(.., |item| moving.contains_key(&item.bucket)))
        .partition(|item| moving[&item.bucket] == Tenure::Leaving);
    done.extend(gone);
    if items.is_empty() && !waiting.is_empty() {
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    Ok(waiting)
}

async fn turn(lanes: &Lanes, outcome: &mut Outcome, size: usize) -> Result<()> {
    let Outcome { done, again: items, signal, aside } = outcome;
    let waiting = take_waiting(lanes, items).await?;
    *aside = waiting.iter().filter(|item| item.fault.is_none()).count();
    done.extend(waiting);
    // Running some of too many would keep the others from the lanes that are free.
    if items.is_empty() || items.len() > size {
        return Ok(());
    }
    match attempt::run(lanes, items).await? {
        Attempt::Committed { messages, signal: measured } => {
            done.extend(items.drain(..messages));
            *signal = measured;
        }
        Attempt::Failed { among, failure } => *signal = narrow(items, among, failure).await,
        Attempt::InDoubt { among, doubt } => {
            for run in items[among].chunk_by_mut(|a, b| a.key == b.key) {
                run[0].fault = Some(Failure::give_up(&doubt).fault);
                run.iter_mut().for_each(|item| item.doubt = Some(doubt.clone()));
            }
            *signal = Signal::Failed;
            // At once, since they would run again after a crash.
            done.extend(take_waiting(lanes, items).await?);
        }
    }
    Ok(())
}

/// Takes out the items that [`set_aside`] settles.
async fn take_waiting(lanes: &Lanes, items: &mut Vec<Item>) -> Result<Vec<Item>> {
    let mut waits = set_aside(lanes, items).await?.into_iter();
    Ok(items.extract_if(.., |_| waits.next().unwrap_or(false)).collect())
}

/// Charges a failure to its message if that is proven, and otherwise has the suspects run in smaller batches.
async fn narrow(items: &mut [Item], among: Range<usize>, failure: Failure) -> Signal {
    let alone = items.len() == 1;
    let suspects = &mut items[among];
    match (failure.blame, suspects) {
        (Blame::Contention, [item]) if alone => {
            item.conflicts += 1;
            item.fault = (item.conflicts >= MAX_CONFLICTS).then_some(failure.fault);
            tokio::time::sleep(Duration::from_millis(fastrand::u64(0..=u64::from(item.conflicts) * 2))).await;
            return Signal::Contended;
        }
        (Blame::Contention, _) => return Signal::Contended,
        (blame, [item]) if alone || blame == Blame::Message => item.fault = Some(failure.fault),
        (_, suspects) => {
            let half = suspects.len().div_ceil(2);
            suspects.iter_mut().for_each(|item| item.limit = half);
        }
    }
    Signal::Failed
}

/// Records proven failures, and holds the messages that must wait. Returns which items that settled.
async fn set_aside(lanes: &Lanes, items: &[Item]) -> Result<Vec<bool>> {
    let careful = |item: &Item| matches!(item.origin, Origin::Fresh { careful: true, .. });
    let fresh_keys = || items.iter().filter(|item| item.claimed().is_none()).map(|item| item.key);
    if !items.iter().any(|item| item.fault.is_some() || careful(item))
        && !fresh_keys().any(|key| lanes.held.may_hold(key))
    {
        return Ok(Vec::new());
    }
    let parts: BTreeSet<_> = items.iter().map(|item| item.part).collect();
    let saved = lanes.partitions.saved_now(&parts);
    let mut session = lanes.setup.database.session().await?;
    let mut tx = session.begin().await?;
    lanes.lock_buckets(&mut tx, items).await?;
    let held_keys = lanes.held.among(&mut tx, fresh_keys().collect()).await?;
    let (mut settled, mut to_hold, mut charged) = (Vec::new(), Vec::new(), Vec::new());
    for run in items.chunk_by(|a, b| a.key == b.key) {
        let first = &run[0];
        let behind = first.claimed().is_none() && held_keys.contains(&first.key);
        let waits = behind || first.fault.is_some() || run.iter().any(careful);
        settled.extend(run.iter().map(|_| waits));
        charged.extend(first.fault.as_ref().filter(|_| !behind).map(|fault| (first, fault)));
        match (first.claimed(), &first.fault) {
            (Some(claimed), Some(fault)) => {
                lanes.held.fail(&mut tx, &[(claimed.place, fault)].into()).await?
            }
            (None, _) if waits => to_hold.extend(run.iter().map(|item| (item, behind))),
            _ => {}
        }
    }
    record_doubts(lanes, &mut tx, items).await?;
    let duplicates = hold(lanes, &mut tx, &to_hold).await?;
    if settled.contains(&true) {
        lanes.partitions.check(&mut tx, &parts, &saved).await?;
    }
    tx.commit().await?;

    let (name, tally) = (&lanes.setup.name, &lanes.setup.tally);
    tally.add(name, Count::Duplicate, duplicates);
    tally.add(name, Count::Failed, charged.len());
    for (item, fault) in charged {
        let (id, topic) = (item.message.id(), item.message.topic());
        tracing::warn!(
            consumer = name,
            id,
            topic,
            "a message failed: {:?}",
            item.message.conceal(&fault.error)
        );
    }
    Ok(settled)
}

/// Stores the doubts about messages that are held already.
async fn record_doubts(lanes: &Lanes, tx: &mut Tx<'_>, items: &[Item]) -> Result<()> {
    for item in items {
        if let (Some(claimed), Some(doubt)) = (item.claimed(), &item.doubt) {
            lanes.held.doubt(tx, claimed.place, doubt, &item.message.stored_headers(Some(doubt))).await?;
        }
    }
    Ok(())
}

/// A held message gets its inbox row now, so that no duplicate is held beside it or outlives a discard.
/// Each item comes with whether its key was held already. Returns how many were duplicates.
async fn hold(lanes: &Lanes, tx: &mut Tx<'_>, items: &[(&Item, bool)]) -> Result<usize> {
    let identities: Vec<_> =
        items.iter().map(|(item, _)| (item.message.source(), item.message.id())).collect();
    let buckets = items.iter().map(|(item, _)| item.bucket).collect();
    let accepted = inbox::accept(tx, &lanes.setup.name, &identities, buckets).await?;
    let new: Vec<_> = items.iter().zip(accepted).filter_map(|(item, new)| new.then_some(item)).collect();
    let horizon =
        inbox::horizon(tx, &lanes.setup, new.iter().map(|(item, _)| item.message.time()).min()).await?;
    let headers: Vec<_> =
        new.iter().map(|(item, _)| item.message.stored_headers(item.doubt_by(horizon))).collect();
    let holds: Vec<_> = (new.iter().zip(&headers))
        .map(|((item, behind), headers)| Hold {
            key: item.key,
            part: lanes.partitions.name(item.part),
            record: item.message.to_held(headers),
            fault: item.fault.as_ref().filter(|_| !behind),
            doubt: item.doubt_by(horizon),
        })
        .collect();
    lanes.held.hold(tx, &holds).await?;
    Ok(items.len() - new.len())
}
