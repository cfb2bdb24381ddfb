//! Handling messages in parallel, and each key's in order.
//!
//! A free lane takes whatever waits, of keys that no other lane has, into one transaction. What does not commit
//! goes back to the queue. Every outage ends the whole run: the next one takes the partitions again and starts from
//! what the database has, so no code here has to work out whether an interrupted commit went through.

mod attempt;
mod batch;
mod dispatcher;
mod pace;
mod queue;
mod strikes;

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use dispatcher::Dispatcher;
use evenkeel_store::{
    Cause, Database, Error, Result, Tx,
    held::{self, Claim, HeldKeys, KeyHash, Side},
};
pub(crate) use strikes::Strikes;
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{Received, consumer::Setup, inbox, offsets::Partitions, sharded::Share};

/// How long running handlers get to finish when the consumer stops.
const FINISH_WITHIN: Duration = Duration::from_secs(4);
const DUE_POLL: Duration = Duration::from_millis(250);
const SAVE_GAP: Duration = Duration::from_millis(200);
/// What the name of a partition begins with if it is a subscription in this process.
pub(crate) const LOCAL: &str = "local:";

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
    /// Told once these messages are committed or held, or else the offsets of those that a slow handler keeps
    /// waiting. Those must be fed again, each key's in order. Nothing else may be fed until it is told.
    pub(crate) settled: Option<oneshot::Sender<Vec<i64>>>,
}

/// One run of a consumer over a set of partitions.
pub(crate) struct Lanes {
    setup: Arc<Setup>,
    pub(crate) partitions: Partitions,
    held: HeldKeys,
    share: Option<Share>,
    /// Whether local outboxes have their keys in common, as those of shards do.
    common_keys: bool,
    for_handlers: Database,
    /// Signals that a held key may have fallen due.
    woken: Notify,
}

impl Lanes {
    pub(crate) async fn take_over(
        setup: &Arc<Setup>,
        parts: Vec<String>,
        common_keys: bool,
    ) -> Result<Arc<Self>> {
        let mut session = setup.database.session().await?;
        let mut tx = session.begin().await?;
        let share = Share::take_over(&mut tx, setup).await?;
        let (partitions, crashed) = Partitions::take_over(&mut tx, setup, &parts).await?;
        let held = HeldKeys::new(Side::Consumer, &setup.name, parts, setup.retry);
        held.take_over(&mut tx, &crashed.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        tx.commit().await?;
        held.load(&mut session).await?;
        let for_handlers = setup.database.for_handlers(setup.timeout + Duration::from_secs(2));
        Ok(Arc::new(Self {
            setup: setup.clone(),
            partitions,
            held,
            share,
            common_keys,
            for_handlers,
            woken: Notify::new(),
        }))
    }

    /// On Kafka a key is the same in every partition, since adding partitions moves it. Each local outbox has its own.
    fn key(&self, Arrival { part, message, .. }: &Arrival) -> KeyHash {
        let part = self.partitions.name(*part);
        let scope = if (part.starts_with(LOCAL) && !self.common_keys) || message.key_bytes().is_none() {
            part
        } else {
            ""
        };
        self.held.key(scope, message.topic(), message.key_bytes(), message.id())
    }

    /// Finds out, before these messages are fed, whether another instance holds their keys.
    pub(crate) async fn look_up(&self, arrivals: &[Arrival]) -> Result<()> {
        let keyed = arrivals.iter().filter(|arrival| arrival.message.key_bytes().is_some());
        let keys: Vec<_> = keyed.map(|arrival| self.key(arrival)).collect();
        if keys.is_empty() {
            return Ok(());
        }
        self.held.look_up(&mut self.setup.database.session().await?, keys).await
    }

    /// On a shard, keeps these items' buckets there until the transaction ends.
    async fn lock_buckets(&self, tx: &mut Tx<'_>, items: &[queue::Item]) -> Result<()> {
        let Some(share) = &self.share else { return Ok(()) };
        share.lock(tx, items.iter().map(|item| item.bucket).collect()).await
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

    /// Whether a held message is due, or is being tried.
    pub(crate) async fn is_retrying(&self) -> Result<bool> {
        self.held.any_due_or_claimed(&mut self.setup.database.session().await?).await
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
        Claim::read(&mut session, messages, usize::MAX)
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
