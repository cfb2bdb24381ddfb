//! Giving the messages in memory to the lanes.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_store::{Error, Health, Result, held::Claim};
use tokio::{
    sync::{mpsc, oneshot},
    task::{self, JoinSet},
    time::sleep,
};

use super::{
    Arrival, Feed, Lanes,
    batch::{self, Outcome},
    pace::Pace,
    queue::{Item, Origin, Queue, Risk},
};
use crate::{Received, handler, tally::Count};

/// A batch that has run this long may be hanging, so it no longer counts against the pace.
const SLOW_BATCH: Duration = Duration::from_millis(100);
/// How long a feed's sender is kept waiting for handlers that may be hanging.
const PATIENCE: Duration = Duration::from_secs(1);

/// Owns the queue, and starts a task for each batch.
pub(super) struct Dispatcher {
    lanes: Arc<Lanes>,
    queue: Queue,
    pace: Pace,
    pub(super) tasks: JoinSet<Result<Outcome>>,
    running: HashMap<task::Id, (Instant, Risk)>,
    claims: u64,
    /// The sender that awaits its feed, with that feed's first offset.
    waiting: Option<(oneshot::Sender<Vec<i64>>, i64)>,
}

impl Dispatcher {
    pub(super) fn new(lanes: Arc<Lanes>) -> Self {
        let pace = Pace::new(lanes.setup.batch_size, lanes.setup.lanes);
        let (queue, tasks, running) = (Queue::default(), JoinSet::new(), HashMap::new());
        Self { lanes, queue, pace, tasks, running, claims: 0, waiting: None }
    }

    pub(super) async fn run(
        &mut self,
        mut feed: mpsc::Receiver<Feed>,
        mut claims: mpsc::Receiver<Claim>,
    ) -> Result<Infallible> {
        let setup = self.lanes.setup.clone();
        loop {
            self.start_batches();
            self.answer();
            if self.running.is_empty() {
                setup.health.beat_within(setup.timeout + Health::STALL);
            }
            tokio::select! {
                Some(joined) = self.tasks.join_next_with_id() => self.finish(joined)?,
                Some(feed) = feed.recv(), if self.queue.fresh.has_room() => self.add_fresh(feed),
                Some(claim) = claims.recv(), if self.queue.held.is_low() => self.add_claimed(claim),
                () = sleep(if self.running.is_empty() { Duration::from_secs(1) } else { SLOW_BATCH }) => {}
            }
        }
    }

    pub(super) async fn finish_running(&mut self) -> Result<()> {
        while let Some(joined) = self.tasks.join_next_with_id().await {
            self.finish(joined)?;
        }
        Ok(())
    }

    /// Answers the waiting sender once its feed is finished, or all that is left of it waits for slow handlers.
    fn answer(&mut self) {
        let partitions = &self.lanes.partitions;
        let stuck =
            self.queue.is_stuck() && self.running.values().all(|(started, _)| started.elapsed() > PATIENCE);
        let due = |(_, first): &mut (_, i64)| stuck || partitions.is_finished_from(0, *first);
        let Some((sender, first)) = self.waiting.take_if(due) else { return };
        let _ = sender.send(partitions.unfinished_from(0, first));
        // What is running goes on, and its repeat will be a duplicate. What only waits would pile up.
        if stuck {
            self.queue.withdraw(first).into_iter().for_each(|offset| partitions.finish(0, offset));
        }
    }

    fn add_fresh(&mut self, feed: Feed) {
        let Lanes { setup, partitions, share, .. } = &*self.lanes;
        self.waiting = feed.settled.zip(Some(feed.messages.first().map_or(i64::MAX, |first| first.offset)));
        let mut skipped = 0;
        for arrival in feed.messages {
            let key = self.lanes.key(&arrival);
            let Arrival { part, offset, stamp, message } = arrival;
            let careful = partitions.arrive(part, offset, stamp);
            let route = handler::choose(&setup.routes, &message);
            let mut item = Item::new(message, key, part, route, Origin::Fresh { offset, careful });
            let ours = share.as_ref().is_none_or(|share| share.has(item.bucket));
            if !ours || route.is_none() {
                partitions.finish(part, offset);
                skipped += usize::from(ours);
                continue;
            }
            setup.strikes.apply(&mut item);
            self.queue.push(item);
        }
        setup.tally.add(&setup.name, Count::Skipped, skipped);
    }

    fn add_claimed(&mut self, claim: Claim) {
        let Lanes { setup, partitions, .. } = &*self.lanes;
        self.claims += 1;
        for (claimed, record) in claim.messages.into_iter().zip(claim.records.iter()) {
            let Some(part) = partitions.find(&claimed.part) else { continue };
            let (message, doubt) = Received::from_held(&record);
            let (key, route) = (claimed.key, handler::choose(&setup.routes, &message));
            // One that has failed since was parked for that doubt, and a person has retried it.
            let doubt = doubt.filter(|_| !claimed.failed_before && !claimed.cleared);
            let origin = Origin::Held { claimed, claim: self.claims };
            let mut item = Item { doubt, ..Item::new(message, key, part, route, origin) };
            setup.strikes.apply(&mut item);
            self.queue.push(item);
        }
    }

    fn start_batches(&mut self) {
        let lanes = self.lanes.setup.lanes;
        while self.running.len() < lanes {
            let recent = self.running.values().filter(|(started, _)| started.elapsed() < SLOW_BATCH).count();
            if recent >= self.pace.lanes() {
                break;
            }
            // Messages that failed before may hang again, so they get half of the lanes at most.
            // A suspect runs with none of them, so that a crash is charged to it alone.
            let risks = || self.running.values().map(|(_, risk)| *risk).filter(|risk| *risk != Risk::None);
            let allowed = match risks().max() {
                None => Risk::Suspect,
                Some(Risk::Retry) if risks().count() < lanes / 2 => Risk::Retry,
                Some(_) => Risk::None,
            };
            let Some((items, risk)) = self.queue.take(&self.pace, allowed) else { break };
            let id = self.tasks.spawn(batch::run(self.lanes.clone(), items, self.pace.size())).id();
            self.running.insert(id, (Instant::now(), risk));
        }
    }

    fn finish(&mut self, joined: Result<(task::Id, Result<Outcome>), task::JoinError>) -> Result<()> {
        let (id, outcome) = joined.map_err(|panic| Error::Unavailable(format!("a lane stopped: {panic}")))?;
        let Outcome { done, again, signal, aside } = outcome?;
        let Lanes { setup, partitions, woken, .. } = &*self.lanes;
        self.running.remove(&id);
        self.pace.learn(signal, aside);
        if !done.is_empty() {
            setup.health.beat_within(setup.timeout + Health::STALL);
        }
        for item in &done {
            match item.origin {
                Origin::Fresh { offset, careful } => {
                    partitions.finish(item.part, offset);
                    if careful {
                        woken.notify_one();
                    }
                }
                Origin::Held { .. } => woken.notify_one(),
            }
        }
        self.queue.settle(done, again);
        Ok(())
    }
}
