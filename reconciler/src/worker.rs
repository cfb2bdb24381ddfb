//! One job in one process, and its due work.

use std::{collections::BTreeSet, time::Duration};

use evenkeel_compare::Hand;
use evenkeel_ops::{Alert, AlertKind};
use evenkeel_store::{Cause, Database, Error, Item, Result, RetryPolicy, now, sql};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::{
    Changes, DiscrepancyStatus, Job,
    book::{Chore, rows, shelves::bay},
    job::Reach,
    look,
    rule::Policy,
    run::{self, Basis, Order, files},
};

/// For work that is never given up.
pub(crate) const PATIENCE: RetryPolicy = RetryPolicy {
    max_attempts: u32::MAX,
    first_delay: Duration::from_millis(500),
    max_delay: Duration::from_secs(30),
};

#[derive(Debug)]
pub(crate) struct Worker {
    pub name: String,
    pub job: Job,
    pub database: Database,
    /// Each side's database, for compensations.
    pub targets: [Option<Database>; 2],
}

impl Worker {
    pub(crate) fn new(name: &str, job: Job, database: &Database) -> Result<Self> {
        if !(1..=100).contains(&name.len())
            || !name.chars().all(|it| it.is_alphanumeric() || "._-".contains(it))
        {
            return Err(Error::Invalid(format!(
                "{name:?} is not a usable name for a job: use up to 100 letters, digits and . _ -"
            )));
        }
        let job = job.prepare().map_err(|error| Error::Invalid(format!("the job {name}: {error}")))?;
        let longest = job.compensations.iter().map(|rule| rule.timeout).max().unwrap_or_default();
        let target = |hand| {
            let open = |url| if database.is_at(url) { Ok(database.clone()) } else { Database::open(url) };
            job.feed(hand).database().map(|url| Ok::<_, Error>(open(url)?.for_handlers(longest))).transpose()
        };
        Ok(Self {
            name: name.into(),
            targets: [target(Hand::Left)?, target(Hand::Right)?],
            job,
            database: database.clone(),
        })
    }

    /// Gives the job the row that is its lock, with its present policy.
    pub(crate) async fn register(&self) -> Result<()> {
        let (mut session, policy) =
            (self.database.session().await?, serde_json::to_string(&Policy::of(&self.job))?);
        let stored = sql("SELECT policy FROM evenkeel_jobs WHERE name = $1").bind(&self.name);
        let write = match stored.column::<String>(&mut session).await?.pop() {
            None => "INSERT {ignore} INTO evenkeel_jobs (name, policy) VALUES ($1, $2) {if absent}",
            Some(stored) if stored != policy => "UPDATE evenkeel_jobs SET policy = $2 WHERE name = $1",
            Some(_) => return Ok(()),
        };
        sql(write).bind(&self.name).bind(policy).patient().execute(&mut session).await.map(drop)
    }

    /// Works off one of the job's queues, and adds what that changed to `changes`.
    pub(crate) async fn drain(
        &self,
        chore: Chore,
        changes: &mut Changes,
        stop: &CancellationToken,
    ) -> Result<()> {
        let queue = chore.queue(&self.name);
        while !stop.is_cancelled() {
            let items = queue.claim(&self.database, if chore == Chore::Repair { 50 } else { 1 }).await?;
            let Some(first) = items.first() else { break };
            let work = async {
                match chore {
                    Chore::Run => self.run_when_due(first).await,
                    Chore::Grace => self.end_grace(first, changes, stop).await,
                    Chore::Repair => self.repair(&items, changes).await,
                }
            };
            queue.holding(&self.database, &items, Box::pin(work)).await?;
        }
        Ok(())
    }

    /// Opens the discrepancies whose wait is over, if they still differ.
    async fn end_grace(&self, item: &Item, changes: &mut Changes, stop: &CancellationToken) -> Result<()> {
        let waiting = |columns: &str| {
            sql(format!("SELECT {columns} FROM evenkeel_discrepancies WHERE bay = $1"))
                .bind(bay(&self.name, DiscrepancyStatus::Waiting))
        };
        let pass = async {
            while !stop.is_cancelled() {
                let ripe = waiting("id").push(&format!("AND opens_at <= {{now}} LIMIT {}", look::KEYS * 25));
                let ids = ripe.column(&mut self.database.session().await?).await?;
                let before = *changes;
                for ids in ids.chunks(look::KEYS).take_while(|_| !stop.is_cancelled()) {
                    // Opening one repairs nothing, so the stored rows will do.
                    if let Err(error) = self.refresh_files(ids).await {
                        tracing::warn!("{}: {error}", self.name);
                    }
                    *changes += match self.review(ids, true).await {
                        // A key that cannot be looked up must not stay out of sight.
                        Err(error) if error.cause() == Cause::Permanent => self.review(ids, false).await?,
                        reviewed => reviewed?,
                    };
                }
                if *changes == before {
                    break;
                }
            }
            Ok(())
        };
        let outcome: Result<()> = pass.await;

        let mut session = self.database.session().await?;
        let first = waiting("min(opens_at)").row(&mut session).await?.get::<Option<Timestamp>>(0)?;
        match (&outcome, first) {
            (Ok(()), None) => item.finish(&mut session).await?,
            (Ok(()), Some(first)) => {
                let delay =
                    first.duration_since(now(&mut session).await?).try_into().unwrap_or(Duration::ZERO);
                item.put_off(&mut session, delay.max(Duration::from_millis(100))).await?;
            }
            (Err(error), _) => {
                let mut tx = session.begin().await?;
                item.put_off(&mut tx, PATIENCE.wait(item.attempts)).await?;
                if item.attempts >= RetryPolicy::default().max_attempts {
                    let message =
                        format!("{}: waiting discrepancies cannot be checked again: {error}", self.name);
                    Alert { kind: AlertKind::RunFailed, job: &self.name, occasion: "grace", message }
                        .raise(&mut tx)
                        .await?;
                }
                tx.commit().await?;
            }
        }
        outcome
    }

    /// If a file that these discrepancies rest on has been replaced, compares its period again. Only a whole run
    /// passes the breaker. A file that is gone leaves the stored rows standing.
    pub(crate) async fn refresh_files(&self, ids: &[i64]) -> Result<()> {
        let hands: Vec<_> = Hand::BOTH.into_iter().filter(|hand| self.job.feed(*hand).is_file()).collect();
        if hands.is_empty() {
            return Ok(());
        }
        let mut sources = BTreeSet::new();
        for case in rows::cases_by_id(ids, Timestamp::now(), &mut self.database.session().await?).await? {
            let (evidence, discrepancy) = (case.discrepancy.evidence.get()?, case.discrepancy);
            for hand in &hands {
                let periods = evidence.rows(*hand).iter().filter_map(|row| row.period.clone().map(Some));
                let mut periods = periods.peekable();
                let own = periods.peek().is_none().then(|| discrepancy.period.clone());
                sources.extend(periods.chain(own).map(|period| (period, *hand as usize, discrepancy.run)));
            }
        }
        for (name, hand, run) in sources {
            let (hand, period) = (Hand::BOTH[hand], self.job.period_or_any(name.as_deref())?);
            let present = match files::list(hand, &self.job.feed(hand).side(&period, Reach::Period)?) {
                Err(Error::Missing(_)) => continue,
                present => present?,
            };
            let mut session = self.database.session().await?;
            let mut known =
                run::latest(&self.name, name.as_deref().unwrap_or_default(), &mut session).await?;
            let own = Basis::of(run, &mut session).await?.report.files;
            drop(session);
            let own_covers_it = own.iter().any(|stamp| present.iter().any(|it| it.path == stamp.path));
            let known = match known.take_if(|latest| latest.id >= run || !own_covers_it) {
                Some(latest) => latest.report.files,
                None => own,
            };
            if !files::are_unchanged(present, &known).await? {
                let order = Order { period: name.map(|_| period), unattended: true, ..Order::default() };
                let failed = |error: Error| {
                    let passing = matches!(error, Error::Conflict(_)) || error.cause() == Cause::Outage;
                    (if passing { Error::Unavailable } else { Error::Later })(format!(
                        "the file has changed, and cannot be compared: {error}"
                    ))
                };
                Box::pin(self.run(&order)).await.map_err(failed)?;
            }
        }
        Ok(())
    }
}
