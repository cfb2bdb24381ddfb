//! The reconciler as a service: schedules, grace periods, compensations, alerts and retention.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use evenkeel_ops::{Alert, RaisedAlert};
use evenkeel_store::{Error, Queue, Result, Supervisor, now};
use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tokio_cron_scheduler::{Job, JobScheduler};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Changes, Reconciler, book::Chore};

const TICK: Duration = Duration::from_secs(1);
const PRUNE_EVERY: Duration = Duration::from_secs(3600);
/// What is cut short after this is taken over like the work of a crashed instance.
const TIME_TO_STOP: Duration = Duration::from_secs(5);

/// The tasks that are under way, at most one of each name, so that a slow job holds up no other.
#[derive(Default)]
struct Lanes {
    running: HashMap<String, AbortOnDropHandle<()>>,
    stop: CancellationToken,
    /// By job, the last firing that is known to be queued.
    firings: Arc<Mutex<HashMap<String, Timestamp>>>,
    pruned: Option<Instant>,
}

impl Lanes {
    fn start(&mut self, name: &str, work: BoxFuture<'static, Result<()>>) {
        if self.running.get(name).is_none_or(|task| task.is_finished()) {
            let shown = name.to_owned();
            let work = work.map(move |ended| {
                ended.unwrap_or_else(|error| tracing::warn!("{shown} will try again: {error}"))
            });
            self.running.insert(name.into(), AbortOnDropHandle::new(tokio::spawn(work)));
        }
    }
}

impl Reconciler {
    /// Runs the jobs on their schedules and does all due work, until `shutdown` ends. Any number of instances may.
    /// It waits out an outage, and fails only if the tables cannot be used.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let mut supervisor = Supervisor::new("the reconciler".into(), &self.database, &self.health);
        let (ticks, mut lanes) = (Arc::new(Notify::new()), Lanes::default());
        let mut scheduler = ticking(ticks.clone())
            .await
            .map_err(|error| Error::Setup(format!("cannot start the scheduler: {error}")))?;
        let serve = async {
            supervisor.start().await?;
            loop {
                match self.tick(&mut lanes).await {
                    Ok(()) => self.health.beat(),
                    Err(error) => supervisor.wait(&error).await,
                }
                ticks.notified().await;
            }
        };
        let outcome = tokio::select! { failed = serve => failed, () = pin!(shutdown) => Ok(()) };
        _ = scheduler.shutdown().await;
        lanes.stop.cancel();
        _ = tokio::time::timeout(TIME_TO_STOP, futures_util::future::join_all(lanes.running.into_values()))
            .await;
        outcome
    }

    async fn tick(&self, lanes: &mut Lanes) -> Result<()> {
        let mut session = self.database.session().await?;
        let queues = self.workers.keys().flat_map(|job| Chore::ALL.map(|chore| chore.queue(job)));
        let queues: Vec<_> = queues.chain(self.webhook.as_ref().map(|_| Alert::queue())).collect();
        let (now, due) = (now(&mut session).await?, Queue::with_work(&queues, &mut session).await?);
        drop(session);

        for worker in self.workers.values() {
            let firing =
                worker.job.schedule.as_ref().and_then(|schedule| schedule.latest(now, &worker.job.timezone));
            let known = lanes.firings.lock().get(&worker.name).copied();
            if let Some(firing) = firing.filter(|firing| Some(*firing) != known) {
                let (worker, firings) = (worker.clone(), lanes.firings.clone());
                lanes.start(
                    &format!("the schedule of {}", worker.name),
                    Box::pin(async move {
                        worker.advance(firing, false).await?;
                        firings.lock().insert(worker.name.clone(), firing);
                        Ok(())
                    }),
                );
            }
            for chore in Chore::ALL.into_iter().filter(|chore| due.contains(&chore.queue(&worker.name))) {
                let (worker, stop) = (worker.clone(), lanes.stop.clone());
                lanes.start(
                    chore.queue(&worker.name).name(),
                    Box::pin(async move { worker.drain(chore, &mut Changes::default(), &stop).await }),
                );
            }
        }
        if due.contains(&Alert::queue()) {
            let this = self.clone();
            lanes.start("sending alerts", Box::pin(async move { this.send_alerts().await }));
        }
        if lanes.pruned.is_none_or(|last| last.elapsed() > PRUNE_EVERY) {
            let this = self.clone();
            lanes.start("retention", Box::pin(async move { this.prune().await }));
            lanes.pruned = Some(Instant::now());
        }
        Ok(())
    }

    pub(crate) async fn prune(&self) -> Result<()> {
        for worker in self.workers.values() {
            worker.prune().await?;
        }
        RaisedAlert::prune(&self.database).await
    }
}

/// The scheduler gives only ticks: it would slip an hour at a clock change, and forget what it missed.
async fn ticking(ticks: Arc<Notify>) -> Result<JobScheduler, tokio_cron_scheduler::JobSchedulerError> {
    let scheduler = JobScheduler::new().await?;
    scheduler.add(Job::new_repeated(TICK, move |_, _| ticks.notify_one())?).await?;
    scheduler.start().await?;
    Ok(scheduler)
}
