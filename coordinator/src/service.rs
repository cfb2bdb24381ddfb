//! The coordinator as a service: it claims what is due, keeps its claims, recovers branches, and removes what is old.

use std::{collections::HashMap, convert::Infallible, pin::pin, sync::Arc, time::Duration};

use evenkeel_store::{Item, Queue, Result, Supervisor};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinSet,
    time::{Instant, interval, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Coordinator,
    record::{Record, queue},
};

/// How soon work is noticed that fell due, or that another process added.
const POLL: Duration = Duration::from_millis(50);
/// Just after this process has started a transaction in a caller's, whose commit is then near.
const FASTEST_POLL: Duration = Duration::from_millis(1);
/// What is cut short after this is taken over like the work of a crashed instance.
const TIME_TO_STOP: Duration = Duration::from_secs(5);

type Job = (Item, Option<Record>, OwnedSemaphorePermit);

/// The way in to a running service.
#[derive(Clone)]
pub(crate) struct Intake {
    room: Arc<Semaphore>,
    jobs: mpsc::UnboundedSender<Job>,
}

/// Room for one transaction. It is taken before the claim, so that nothing is claimed only to wait.
pub(crate) struct Slot(OwnedSemaphorePermit, mpsc::UnboundedSender<Job>);

impl Slot {
    pub(crate) fn fill(self, item: Item, record: Option<Record>) {
        // If the service has stopped, the claim runs out.
        _ = self.1.send((item, record, self.0));
    }
}

impl Intake {
    fn free_slot(&self) -> Option<Slot> {
        let permit = self.room.clone().try_acquire_owned().ok().filter(|_| !self.jobs.is_closed())?;
        Some(Slot(permit, self.jobs.clone()))
    }
}

impl Coordinator {
    /// Drives the transactions of its name until `shutdown` ends. Any number of instances may. It waits out an outage,
    /// and fails only if the tables cannot be used.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let shared = &self.shared;
        let mut supervisor = Supervisor::new("the coordinator".into(), &shared.database, &shared.health);
        let mut shutdown = pin!(shutdown);
        tokio::select! { started = supervisor.start() => started?, () = &mut shutdown => return Ok(()) }

        let ((jobs, arrivals), stop) = (mpsc::unbounded_channel(), CancellationToken::new());
        let intake = Intake { room: Arc::new(Semaphore::new(self.concurrency)), jobs };
        *shared.intake.lock() = Some(intake.clone());
        let mut working = pin!(self.work(arrivals, &stop));
        tokio::select! {
            () = shutdown => {}
            () = &mut working => return Ok(()),
            never = self.keep_claiming(intake, supervisor) => match never {},
            never = every(Duration::from_secs(2), "recovering branches", || self.recover()) => match never {},
            never = every(Duration::from_secs(2), "sending alerts", || self.send_alerts()) => match never {},
            never = every(Duration::from_secs(60), "retention", || self.prune()) => match never {},
        }
        shared.intake.lock().take();
        stop.cancel();
        _ = timeout(TIME_TO_STOP, working).await;
        Ok(())
    }

    /// Room in this process, unless older work is waiting for some.
    pub(crate) fn free_slot(&self) -> Option<Slot> {
        self.shared.intake.lock().as_ref()?.free_slot()
    }

    /// Drives each job in a task of its own, until no more can come and all have ended.
    async fn work(&self, mut arrivals: mpsc::UnboundedReceiver<Job>, stop: &CancellationToken) {
        let (mut tasks, mut renewals, mut claims) = (JoinSet::new(), JoinSet::new(), HashMap::new());
        let (mut ticks, mut is_open) = (interval(Queue::RENEW_EVERY), true);
        while is_open || !tasks.is_empty() {
            tokio::select! {
                job = arrivals.recv(), if is_open => match job {
                    Some(job) => {
                        let claim = (job.0.clone(), Instant::now());
                        claims.insert(tasks.spawn(self.clone().run(job, stop.clone())).id(), claim);
                    }
                    None => is_open = false,
                },
                Some(ended) = tasks.join_next_with_id() => {
                    claims.remove(&ended.map_or_else(|panic| panic.id(), |(id, ())| id));
                }
                _ = ticks.tick() => {
                    let aging = claims.values().filter(|(_, since)| since.elapsed() > Queue::RENEW_EVERY);
                    let (items, shared): (Vec<_>, _) = (aging.map(|it| it.0.clone()).collect(), self.shared.clone());
                    while renewals.try_join_next().is_some() {}
                    renewals.spawn(async move { queue(&shared.name).renew(&shared.database, &items).await });
                }
            }
        }
    }

    async fn run(self, (item, record, _room): Job, stop: CancellationToken) {
        let id = item.subject.clone();
        if let Err(error) = self.drive(item, record, stop).await {
            tracing::warn!("the transaction {id:?} will be taken up again: {error}");
        }
    }

    async fn keep_claiming(&self, intake: Intake, mut supervisor: Supervisor) -> Infallible {
        loop {
            match self.claim(&intake).await {
                Ok(has_more) => {
                    self.shared.health.beat();
                    if !has_more {
                        let awaited = *self.shared.last_started_in.lock();
                        let pause =
                            awaited.map_or(POLL, |since| (since.elapsed() / 4).clamp(FASTEST_POLL, POLL));
                        _ = timeout(pause, self.shared.work.notified()).await;
                    }
                }
                Err(error) => supervisor.wait(&error).await,
            }
        }
    }

    /// Says whether more may be due.
    async fn claim(&self, intake: &Intake) -> Result<bool> {
        let (queues, database) = ([queue(&self.shared.name)], &self.shared.database);
        // A plain read, so that an idle instance takes no lock and no room.
        if Queue::with_work(&queues, &mut database.session().await?).await?.is_empty() {
            return Ok(false);
        }
        // A claim costs a commit, so it waits a moment for room for many.
        let many = intake.room.clone().acquire_many_owned(self.concurrency.div_ceil(4) as u32);
        drop(timeout(POLL, many).await);
        let slots: Vec<_> = std::iter::from_fn(|| intake.free_slot()).collect();
        if slots.is_empty() {
            return Ok(true);
        }
        let items = queues[0].claim(database, slots.len()).await?;
        let has_more = items.len() == slots.len();
        slots.into_iter().zip(items).for_each(|(slot, item)| slot.fill(item, None));
        Ok(has_more)
    }

    async fn send_alerts(&self) -> Result<()> {
        let Some(webhook) = &self.webhook else { return Ok(()) };
        webhook.deliver(&self.shared.database).await.map(drop)
    }

    async fn prune(&self) -> Result<()> {
        self.transactions().prune(&self.shared.name, self.retention).await
    }
}

/// Repeats a chore, and logs a failure once and not each time.
async fn every<T, Chore: Future<Output = Result<T>>>(
    pause: Duration,
    name: &str,
    chore: impl Fn() -> Chore,
) -> Infallible {
    let mut last = None;
    loop {
        let failure = chore().await.err().map(|error| error.to_string());
        if let Some(failure) = failure.as_ref().filter(|_| failure != last) {
            tracing::warn!("{name} will try again: {failure}");
        }
        last = failure;
        sleep(pause).await;
    }
}
