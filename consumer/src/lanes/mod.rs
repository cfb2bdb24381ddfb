//! Handling messages in parallel, and each key's in order.
//!
//! A free lane takes whatever waits, of keys that no other lane has, into one transaction. What does not commit
//! goes back to the queue. Every outage ends the whole run: the next one takes the partitions again and starts from
//! what the database has, so no code here has to work out whether an interrupted commit went through.

mod attempt;
mod batch;
mod bracket;
mod pace;
mod queue;
mod strikes;

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use batch::Outcome;
use evenkeel_store::{
    Cause, Database, Error, Health, Result,
    held::{self, Claim, HeldKeys, Side},
};
use pace::Pace;
use queue::{Item, Origin, Queue, Risk};
pub(crate) use strikes::Strikes;
use tokio::{
    sync::{Notify, mpsc, oneshot},
    task::{self, JoinSet},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{Received, consumer::Setup, handler, inbox, offsets::Partitions, tally::Count};

/// How long running handlers get to finish when the consumer stops.
const FINISH_WITHIN: Duration = Duration::from_secs(4);
const DUE_POLL: Duration = Duration::from_millis(250);
const SAVE_GAP: Duration = Duration::from_millis(200);
/// A batch that has run this long may be hanging, so it no longer counts against the pace.
const SLOW_BATCH: Duration = Duration::from_millis(100);

/// A message, with its partition's index, and its offset and Kafka's timestamp there.
pub(crate) struct Arrival {
    pub(crate) part: usize,
    pub(crate) offset: i64,
    pub(crate) stamp: i64,
    pub(crate) message: Received,
}

/// Messages for the lanes.
pub(crate) struct Feed {
    pub(crate) messages: Vec<Arrival>,
    /// Told once all that has been fed is committed or held.
    pub(crate) settled: Option<oneshot::Sender<()>>,
}

/// One run of a consumer over a set of partitions.
pub(crate) struct Lanes {
    setup: Arc<Setup>,
    pub(crate) partitions: Partitions,
    held: HeldKeys,
    for_handlers: Database,
    /// Signals that a held key may have fallen due.
    woken: Notify,
}

impl Lanes {
    pub(crate) async fn take_over(setup: &Arc<Setup>, parts: Vec<String>) -> Result<Arc<Self>> {
        let mut session = setup.database.session().await?;
        let mut tx = session.begin().await?;
        let (partitions, crashed) = Partitions::take_over(&mut tx, setup, &parts).await?;
        let held = HeldKeys::new(Side::Consumer, &setup.name, parts, setup.retry);
        held.take_over(&mut tx, &crashed.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        tx.commit().await?;
        held.load(&mut session).await?;
        let for_handlers = setup.database.for_handlers(setup.timeout + Duration::from_secs(2));
        Ok(Arc::new(Self { setup: setup.clone(), partitions, held, for_handlers, woken: Notify::new() }))
    }

    /// Handles what is fed until told to stop, and then lets the partitions go.
    pub(crate) async fn run(
        self: Arc<Self>,
        feed: mpsc::Receiver<Feed>,
        stop: CancellationToken,
    ) -> Result<()> {
        let (claim_sender, claims) = mpsc::channel(1);
        let mut dispatcher = Dispatcher::new(self.clone());
        let (ended, stopped) = (CancellationToken::new(), stop.cancelled());
        let work = async {
            tokio::select! {
                failed = dispatcher.run(feed, claims) => match failed? {},
                failed = self.keep_claiming(claim_sender) => match failed? {},
                never = self.keep_cleaning() => match never {},
                () = stopped => {}
            }
            timeout(FINISH_WITHIN, dispatcher.finish_running()).await.unwrap_or(Ok(()))?;
            dispatcher.tasks.shutdown().await;
            ended.cancel();
            Ok(())
        };
        tokio::try_join!(work, self.keep_saving(&ended))?;
        if !self.held.is_unused() {
            // So that people can decide about these messages while no consumer runs.
            let mut session = self.setup.database.session().await?;
            let mut tx = session.begin().await?;
            self.held.take_over(&mut tx, &[]).await?;
            self.partitions.check_all(&mut tx).await?;
            tx.commit().await?;
        }
        self.partitions.save(&self.setup, true).await
    }

    async fn keep_saving(&self, ended: &CancellationToken) -> Result<()> {
        let mut checked = Instant::now();
        while ended.run_until_cancelled(sleep(SAVE_GAP)).await.is_some() {
            bear_contention(self.partitions.save(&self.setup, false).await)?;
            // An idle consumer must also notice that it was fenced or its database restored.
            if checked.elapsed() > Duration::from_secs(2) {
                checked = Instant::now();
                bear_contention(self.check_fence().await)?;
            }
        }
        Ok(())
    }

    async fn check_fence(&self) -> Result<()> {
        let mut session = self.setup.database.session().await?;
        let mut tx = session.begin().await?;
        self.partitions.check_all(&mut tx).await?;
        tx.commit().await
    }

    async fn keep_claiming(&self, claims: mpsc::Sender<Claim>) -> Result<Infallible> {
        loop {
            let room = claims.reserve().await;
            match (bear_contention(self.claim().await)?.flatten(), room) {
                (Some(claim), Ok(room)) => room.send(claim),
                _ => drop(timeout(DUE_POLL, self.woken.notified()).await),
            }
        }
    }

    async fn claim(&self) -> Result<Option<Claim>> {
        if self.held.is_unused() {
            return Ok(None);
        }
        let mut session = self.setup.database.session().await?;
        if !self.held.any_due(&mut session).await? {
            return Ok(None);
        }
        let mut tx = session.begin().await?;
        let messages = self.held.claim(&mut tx).await?;
        self.partitions.check_all(&mut tx).await?;
        tx.commit().await?;
        if messages.is_empty() {
            return Ok(None);
        }
        // The keys are claimed now, and only a new run would free them, so no failure here may be borne.
        Claim::read(&mut session, messages)
            .await
            .map(Some)
            .map_err(|error| Error::Unavailable(error.to_string()))
    }

    /// A failure here must not stop the handlers, so it is only reported.
    async fn keep_cleaning(&self) -> Infallible {
        let Setup { database, name, retention, .. } = &*self.setup;
        loop {
            sleep((*retention / 6).clamp(Duration::from_millis(100), Duration::from_secs(60))).await;
            let cleaned = async {
                inbox::sweep(&self.setup).await?;
                held::sweep(database, Side::Consumer, name, *retention).await
            };
            if let Err(error) = cleaned.await {
                tracing::warn!(
                    "the consumer `{name}` could not remove old rows, and will try again: {error}"
                );
            }
        }
    }
}

/// For work that the next turn repeats anyway.
fn bear_contention<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.cause() == Cause::Contention => Ok(None),
        other => other.map(Some),
    }
}

/// Owns the queue, and starts a task for each batch.
struct Dispatcher {
    lanes: Arc<Lanes>,
    queue: Queue,
    pace: Pace,
    tasks: JoinSet<Result<Outcome>>,
    running: HashMap<task::Id, (Instant, Risk)>,
    claims: u64,
    waiting: Vec<oneshot::Sender<()>>,
}

impl Dispatcher {
    fn new(lanes: Arc<Lanes>) -> Self {
        let pace = Pace::new(lanes.setup.batch_size, lanes.setup.lanes);
        let (queue, tasks, running) = (Queue::default(), JoinSet::new(), HashMap::new());
        Self { lanes, queue, pace, tasks, running, claims: 0, waiting: Vec::new() }
    }

    async fn run(
        &mut self,
        mut feed: mpsc::Receiver<Feed>,
        mut claims: mpsc::Receiver<Claim>,
    ) -> Result<Infallible> {
        let setup = self.lanes.setup.clone();
        loop {
            self.start_batches();
            if self.queue.fresh.messages == 0 {
                for settled in self.waiting.drain(..) {
                    let _ = settled.send(());
                }
            }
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

    async fn finish_running(&mut self) -> Result<()> {
        while let Some(joined) = self.tasks.join_next_with_id().await {
            self.finish(joined)?;
        }
        Ok(())
    }

    fn add_fresh(&mut self, feed: Feed) {
        let Lanes { setup, partitions, held, .. } = &*self.lanes;
        let mut skipped = 0;
        for Arrival { part, offset, stamp, message } in feed.messages {
            let careful = partitions.arrive(part, offset, stamp);
            let route = handler::choose(&setup.routes, &message);
            if route.is_none() {
                partitions.finish(part, offset);
                skipped += 1;
                continue;
            }
            let key = held.key(partitions.name(part), message.topic(), message.key_bytes(), message.id());
            let mut item = Item::new(message, key, part, route, Origin::Fresh { offset, careful });
            setup.strikes.apply(&mut item);
            self.queue.push(item);
        }
        setup.tally.add(&setup.name, Count::Skipped, skipped);
        self.waiting.extend(feed.settled);
    }

    fn add_claimed(&mut self, claim: Claim) {
        let Lanes { setup, partitions, .. } = &*self.lanes;
        self.claims += 1;
        for (claimed, record) in claim.messages.into_iter().zip(claim.records.iter()) {
            let Some(part) = partitions.find(&claimed.part) else { continue };
            let (message, too_old) = Received::from_held(&record);
            let (key, route) = (claimed.key, handler::choose(&setup.routes, &message));
            let mut item =
                Item::new(message, key, part, route, Origin::Held { claimed, claim: self.claims, too_old });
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
            let Some((items, risk)) = self.queue.take(self.pace.size(), allowed) else { break };
            let id = self.tasks.spawn(batch::run(self.lanes.clone(), items)).id();
            self.running.insert(id, (Instant::now(), risk));
        }
    }

    fn finish(&mut self, joined: Result<(task::Id, Result<Outcome>), task::JoinError>) -> Result<()> {
        let (id, outcome) = joined.map_err(|panic| Error::Unavailable(format!("a lane stopped: {panic}")))?;
        let Outcome { done, again, signal } = outcome?;
        let Lanes { setup, partitions, woken, .. } = &*self.lanes;
        self.running.remove(&id);
        self.pace.learn(signal);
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
