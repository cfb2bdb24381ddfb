//! The jobs of one process, and what can be asked of them.

use std::{collections::BTreeMap, sync::Arc};

use evenkeel_compare::Hand;
use evenkeel_ops::{Act, Role, User, Webhook};
use evenkeel_store::{Database, Error, Health, Result, mask::Mask, now, quoted};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::{
    Changes, Desk, Discrepancy, DiscrepancyFilter, DiscrepancyStatus, Job, Period, Run, book::Chore,
    run::Order, worker::Worker,
};

/// Runs jobs and their compensations. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Reconciler {
    pub(crate) database: Database,
    pub(crate) workers: BTreeMap<String, Arc<Worker>>,
    pub(crate) webhook: Option<Webhook>,
    pub(crate) health: Health,
    pub(crate) mask: Mask,
}

/// What a run covers.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// The period's name. By default, the last complete one.
    pub date: Option<String>,
    /// A value for each field of the key, to check one record only.
    pub key: Option<Vec<String>>,
    /// Reports what would change, and changes nothing.
    pub dry_run: bool,
}

impl Scope {
    /// The whole of the period with this name, such as `2027-01-31`.
    pub fn date(date: &str) -> Self {
        Self { date: Some(date.into()), ..Self::default() }
    }
}

/// What [`Reconciler::reconcile`] did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The run.
    #[serde(flatten)]
    pub run: Run,
    /// What the due work after it changed.
    pub afterwards: Changes,
    /// The job's open discrepancies at the end, or of one record 0 or 1.
    pub open: i64,
    /// Likewise, those that wait.
    pub waiting: i64,
    /// Why some of the job's due work could not be done, although the run succeeded.
    pub unfinished: Option<String>,
}

impl Reconciler {
    /// One with no jobs, whose tables are in this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self {
            database: database.into(),
            workers: BTreeMap::new(),
            webhook: None,
            health: Health::default(),
            mask: Mask::default(),
        }
    }

    /// Adds a job, or says what is wrong with it. Its name identifies its discrepancies for good.
    pub fn job(mut self, name: &str, job: Job) -> Result<Self> {
        if self
            .workers
            .insert(name.into(), Worker::new(name, job, &self.database, &self.mask)?.into())
            .is_some()
        {
            return Err(Error::Invalid(format!("two jobs are named {name}")));
        }
        Ok(self)
    }

    /// Sends alerts here. Without it they are only stored.
    #[must_use]
    pub fn alerts(self, webhook: Webhook) -> Self {
        Self { webhook: Some(webhook), ..self }
    }

    /// Keeps the values of the fields with these names out of errors, alerts, previews and the log. Evidence stays
    /// whole, and so does what a compensation sends.
    #[must_use]
    pub fn mask<S: AsRef<str>>(mut self, names: impl IntoIterator<Item = S>) -> Self {
        self.mask = self.mask.and(names);
        for worker in self.workers.values_mut() {
            Arc::make_mut(worker).mask = self.mask.clone();
        }
        self
    }

    /// The jobs, by name.
    pub fn jobs(&self) -> impl Iterator<Item = (&str, &Job)> {
        self.workers.iter().map(|(name, worker)| (name.as_str(), &worker.job))
    }

    /// The database that has its tables.
    pub fn database(&self) -> &Database {
        &self.database
    }

    /// Where people read and decide. It reads the sides of these jobs again for a repair that a person is to make.
    pub fn desk(&self) -> Desk {
        Desk::with_jobs(&self.database, self.workers.clone())
    }

    /// How [`serve`](Self::serve) is doing.
    pub fn health(&self) -> Health {
        self.health.clone()
    }

    /// The databases on which compensations run SQL. Each needs [`Database::create_guard`] or a migration.
    pub fn sql_targets(&self) -> Vec<&Database> {
        self.workers.values().flat_map(|worker| worker.sql_targets()).collect()
    }

    pub(crate) fn worker(&self, job: &str) -> Result<&Worker> {
        self.workers.get(job).map(Arc::as_ref).ok_or_else(|| {
            let names = self.workers.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let hint =
                if names.is_empty() { "none is configured".into() } else { format!("there are {names}") };
            Error::Missing(format!("no job is named {}; {hint}", quoted(job)))
        })
    }

    async fn period(&self, job: &Job, date: Option<&str>) -> Result<Option<Period>> {
        let period = match date {
            Some(date) => job.calendar().named(date)?,
            None => job.calendar().last_complete(now(&mut self.database.session().await?).await?)?,
        };
        Ok(job.is_periodic().then_some(period))
    }

    async fn order(
        &self,
        Worker { name, job, .. }: &Worker,
        Scope { mut date, key, dry_run }: Scope,
    ) -> Result<Order> {
        // A record of today is in no complete period, so it is sought in all of them if both sides allow.
        let anywhere = key.is_some()
            && date.is_none()
            && !job.keys_recur
            && Hand::BOTH.iter().all(|hand| job.feed(*hand).reaches_everywhere());
        if let Some(key) = key.as_ref().filter(|_| date.is_none() && !anywhere && !job.keys_recur) {
            let known = DiscrepancyFilter {
                job: Some(name.clone()),
                key: Some(key.join(",")),
                ..DiscrepancyFilter::default()
            };
            date = self.desk().discrepancies(&known, None, 1).await?.pop().and_then(|it| it.period);
        }
        let period = if anywhere { None } else { self.period(job, date.as_deref()).await? };
        Ok(Order { period, key, dry_run, unattended: false })
    }

    /// Compares a job's sides and stores what differs. Compensations are proposed, and left for
    /// [`work`](Self::work) or [`serve`](Self::serve).
    ///
    /// It fails with [`Error::Conflict`] while another run of the job is active, and with [`Error::Later`] if a file
    /// is missing that is not due yet.
    pub async fn run(&self, job: &str, scope: Scope) -> Result<Run> {
        let worker = self.worker(job)?;
        Ok(Box::pin(worker.run(&self.order(worker, scope).await?)).await?.0)
    }

    /// Checks one record now, whether or not a run is active, and gives its discrepancy unless the sides agree.
    /// It is an [`Error::Missing`] if neither has it, as a daily bill has no record of today.
    pub async fn check<S: ToString>(
        &self,
        job: &str,
        key: impl IntoIterator<Item = S>,
    ) -> Result<Option<Discrepancy>> {
        let scope =
            Scope { key: Some(key.into_iter().map(|value| value.to_string()).collect()), ..Scope::default() };
        let worker = self.worker(job)?;
        let (run, discrepancy) = Box::pin(worker.run(&self.order(worker, scope).await?)).await?;
        if discrepancy.is_none() && run.report.left_rows + run.report.right_rows == 0 {
            return Err(Error::Missing(run.report.notes.last().cloned().unwrap_or_default()));
        }
        Ok(discrepancy.filter(|it| it.status != DiscrepancyStatus::Resolved))
    }

    /// All that a cron line needs: the periods that were missed, this one, then whatever is due, even if the run fails.
    pub async fn reconcile(&self, job: &str, scope: Scope) -> Result<Outcome> {
        let (worker, dateless) = (self.worker(job)?, scope.date.is_none());
        let order = self.order(worker, scope).await?;
        let whole_period = order.period.as_ref().filter(|_| order.key.is_none() && !order.dry_run);
        if whole_period.is_some() && dateless {
            let now = now(&mut self.database.session().await?).await?;
            worker.advance(now, true).await?;
        }
        let (ran, mut afterwards, mut unfinished) =
            (Box::pin(worker.run(&order)).await, Changes::default(), None);
        if !order.dry_run {
            if let (Err(Error::Later(_)), Some(period)) = (&ran, whole_period) {
                worker.expect(period).await?;
            }
            if order.key.is_none() && !matches!(ran, Err(Error::Conflict(_))) {
                unfinished = worker.drain(Chore::Run, &mut afterwards, &CancellationToken::new()).await.err();
            }
            if let Err(error) = self.prune().await {
                tracing::warn!("old rows were not removed: {error}");
            }
            for (name, error) in self.work_off(&mut afterwards).await {
                if name == job { unfinished = Some(error) } else { tracing::warn!("{name}: {error}") }
            }
        }
        let (run, checked) = ran?;
        let desk = self.desk();
        let unsettled = match (&order.key, checked) {
            (None, _) => desk.tallies(Some(job)).await?.into_iter().map(|it| (it.status, it.count)).collect(),
            (_, Some(checked)) => {
                vec![(desk.discrepancy(checked.id).await?.discrepancy.status.to_string(), 1)]
            }
            (_, None) => Vec::new(),
        };
        let count =
            |status: &str| unsettled.iter().filter(|(it, _)| it == status).map(|(_, count)| count).sum();
        Ok(Outcome {
            run,
            afterwards,
            open: count("open"),
            waiting: count("waiting"),
            unfinished: unfinished.map(|error| error.to_string()),
        })
    }

    /// Does what is due now for every job, runs aside: grace periods, approved compensations and alerts. If a server
    /// is out of reach it does the rest, and then fails.
    pub async fn work(&self) -> Result<Changes> {
        let mut changes = Changes::default();
        self.work_off(&mut changes).await.pop().map_or(Ok(changes), |(_, error)| Err(error))
    }

    /// Gives each job whose work failed, with the reason.
    async fn work_off(&self, changes: &mut Changes) -> Vec<(&str, Error)> {
        let (mut failures, never) = (Vec::new(), CancellationToken::new());
        for (name, worker) in &self.workers {
            for chore in [Chore::Grace, Chore::Repair] {
                failures.extend(
                    worker.drain(chore, changes, &never).await.err().map(|error| (name.as_str(), error)),
                );
            }
        }
        if let Err(error) = self.send_alerts().await {
            tracing::warn!("{error}; it stays stored, and will be sent later");
        }
        failures
    }

    pub(crate) async fn send_alerts(&self) -> Result<()> {
        let Some(webhook) = &self.webhook else { return Ok(()) };
        webhook.deliver_as(&self.database, |alert| self.conceal_alert(alert)).await.map(drop)
    }

    /// Has an instance that [serves](Self::serve) the job compare a period soon, even if that has been done before.
    pub async fn request_run(&self, by: &User, job: &str, date: Option<&str>) -> Result<Option<Period>> {
        by.require(Role::Operator)?;
        let worker = self.worker(job)?;
        let period = self.period(&worker.job, date).await?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        worker.request(period.as_ref(), &mut tx).await?;
        let asked = serde_json::json!({ "period": period.as_ref().map(|period| &period.name) });
        Act::new(by, "job.run", format!("job {job}")).after(asked).record(&mut tx).await?;
        tx.commit().await.map(|()| period)
    }
}
