//! One run of a job, from its lease to its record.

pub(crate) mod files;
mod merge;
mod read;
mod record;
mod refresh;
pub(crate) mod spool;
mod store;
mod survey;

use std::time::Duration;

use evenkeel_http as http;
use evenkeel_ops::{Alert, AlertKind, clipped};
use evenkeel_store::{Error, Lease, Result, holder_name, now, sql};
pub(crate) use record::{Basis, is_settled, latest};
pub use record::{Change, Changes, Report, Run, RunStatus, Stamp};

use crate::{Discrepancy, Feed, Period, look, worker::Worker};

const LEASE: Duration = Duration::from_secs(10);
/// How many open discrepancies of other periods are looked up again after a run.
const SWEEP: usize = 1000;

/// What to compare.
#[derive(Debug, Default)]
pub(crate) struct Order {
    /// `None` if the job has none, or if a key is looked up in all of them.
    pub period: Option<Period>,
    pub key: Option<Vec<String>>,
    pub dry_run: bool,
    /// Nobody asked for this attempt, so it replaces the record of one that ended in the same way.
    pub unattended: bool,
}

impl Worker {
    /// Compares and stores. For one key, it also gives that key's discrepancy.
    pub(crate) async fn run(&self, order: &Order) -> Result<(Run, Option<Discrepancy>)> {
        if !order.dry_run {
            self.register().await?;
        }
        if order.dry_run || order.key.is_some() {
            return self.attempt(order, None).await;
        }
        let lease = Lease::acquire(&self.database, &self.lease_name(), &holder_name(), LEASE).await?;
        let lease = lease
            .ok_or_else(|| Error::Conflict(format!("another run of {} is active; try later", self.name)))?;
        // The check in the run's own transaction is what fences it, so a lapse need not stop it.
        let keep = async {
            lease.keep().await;
            std::future::pending().await
        };
        let outcome =
            tokio::select! { outcome = self.attempt(order, Some(&lease)) => outcome, never = keep => never };
        _ = lease.release().await;
        let (mut run, _) = outcome?;
        match self.sweep(&run).await {
            Ok(changes) => run.report.changes += changes,
            Err(error) => tracing::warn!(
                "{}: cannot look at older discrepancies again: {}",
                self.name,
                self.conceal(error)
            ),
        }
        if let Some(url) = &self.job.heartbeat_url
            && let Err(error) =
                http::send(http::client()?.get(url.expose().clone()), Duration::from_secs(10)).await
        {
            tracing::warn!("{}: the heartbeat did not get through: {error}", self.name);
        }
        Ok((run, None))
    }

    fn lease_name(&self) -> String {
        format!("run {}", self.name)
    }

    async fn attempt(&self, order: &Order, lease: Option<&Lease>) -> Result<(Run, Option<Discrepancy>)> {
        let mut session = self.database.session().await?;
        let mut run = Run {
            id: 0,
            job: self.name.clone(),
            period: order.period.as_ref().map(|period| period.name.clone()),
            key: order.key.as_ref().map(|key| clipped(self.shown_key(key))),
            status: RunStatus::Running,
            started_at: now(&mut session).await?,
            duration_ms: None,
            error: None,
            report: Report::default(),
        };
        if lease.is_some() {
            self.end_interrupted(true).await?;
        }
        if !order.dry_run {
            run.start(&mut session).await?;
        }
        drop(session);

        let outcome = async { self.store(order, &mut run, self.read(order).await?, lease).await }.await;
        let outcome = outcome.map_err(|error| self.judge_absence(self.conceal(error), order, &run));
        self.conceal_report(&mut run);
        if let Err(error) = &outcome {
            run.status =
                if matches!(error, Error::Later(_)) { RunStatus::Waiting } else { RunStatus::Failed };
            (run.error, run.report) = (Some(clipped(error)), Report::default());
            if !order.dry_run
                && let Err(also) = self.record_failure(order, &mut run, error).await
            {
                tracing::warn!("{}: cannot record that the run failed: {also}", self.name);
            }
        }
        metrics::counter!("evenkeel_runs_total", "reconciliation" => self.name.clone(), "status" => run.status.name())
            .increment(1);
        Ok((run, outcome?))
    }

    /// A missing file is no fault until it is due.
    fn judge_absence(&self, error: Error, order: &Order, run: &Run) -> Error {
        let (Error::Missing(cause), Some(period)) = (&error, &order.period) else { return error };
        let due = self.job.bill_due.of(period);
        let shown = due.to_zoned_datetime(self.job.timezone.clone()).strftime("%F %R %Z").to_string();
        match run.started_at < due {
            true => Error::Later(format!("the bill for {} is not due until {shown}: {cause}", period.name)),
            false => Error::Missing(format!("the bill for {} was due by {shown}: {cause}", period.name)),
        }
    }

    async fn record_failure(&self, order: &Order, run: &mut Run, error: &Error) -> Result<()> {
        let (mut session, occasion) =
            (self.database.session().await?, run.period.clone().unwrap_or_default());
        let mut tx = session.begin().await?;
        run.finish(None, &mut tx).await?;
        if order.unattended {
            sql("DELETE FROM evenkeel_runs WHERE job = $1 AND period = $2 AND id < $3 AND error = $4 AND record_key IS NULL")
                .bind(&self.name)
                .bind(&occasion)
                .bind(run.id)
                .bind(run.error.as_ref())
                .execute(&mut tx)
                .await?;
        }
        if run.status == RunStatus::Failed && order.key.is_none() {
            let kind = if matches!(error, Error::Missing(_)) && order.period.is_some() {
                AlertKind::RunLate
            } else {
                AlertKind::RunFailed
            };
            let message =
                format!("{}: the run failed: {error}", format!("{} {occasion}", self.name).trim_end());
            Alert { kind, job: &self.name, occasion: &occasion, message }.raise(&mut tx).await?;
        }
        tx.commit().await
    }

    /// Marks the runs whose process has gone.
    pub(crate) async fn end_interrupted(&self, holding_the_lease: bool) -> Result<()> {
        let mut session = self.database.session().await?;
        // They are among the latest, and are read first so that an idle pass writes nothing.
        let abandoned = sql("SELECT id, period FROM (SELECT * FROM evenkeel_runs WHERE job = $1 ORDER BY id DESC LIMIT 100) latest
                             WHERE status = 'running'
                               AND (started_at < {now + $4} AND record_key IS NOT NULL OR record_key IS NULL AND (
                                    $3 = 1 OR NOT EXISTS (SELECT 1 FROM evenkeel_leases WHERE name = $2 AND expires_at > {now})))")
            .bind(&self.name)
            .bind(self.lease_name())
            .bind(holding_the_lease)
            .bind(evenkeel_store::Value::ago(Duration::from_secs(3600)));
        for row in abandoned.rows(&mut session).await? {
            let (mut tx, occasion) = (session.begin().await?, row.get::<String>(1)?);
            let end = sql("UPDATE evenkeel_runs SET status = 'failed', error = 'it was interrupted, and changed nothing'
                           WHERE id = $1 AND status = 'running'");
            if end.bind(row.get::<i64>(0)?).execute(&mut tx).await? > 0 {
                let message = format!(
                    "{}: a run was interrupted, and changed nothing",
                    format!("{} {occasion}", self.name).trim_end()
                );
                Alert { kind: AlertKind::RunFailed, job: &self.name, occasion: &occasion, message }
                    .raise(&mut tx)
                    .await?;
            }
            tx.commit().await?;
        }
        Ok(())
    }

    /// No later run covers an earlier period, so a row that was corrected by hand would stay open for ever.
    async fn sweep(&self, run: &Run) -> Result<Changes> {
        let mut changes = Changes::default();
        // Where keys recur, a side without periods has moved on, and says nothing about an old one.
        let is_history = |feed: &Feed| feed.is_periodic() || !self.job.keys_recur;
        let feeds = [&self.job.left, &self.job.right];
        if run.period.is_none()
            || feeds.iter().all(|feed| feed.is_file())
            || !feeds.into_iter().all(is_history)
        {
            return Ok(changes);
        }
        let open = sql(format!(
            "SELECT id FROM evenkeel_discrepancies WHERE bay = $1 AND period <> $2 ORDER BY id DESC LIMIT {SWEEP}"
        ));
        let mut session = self.database.session().await?;
        let other_period = sql("SELECT 1 FROM evenkeel_runs WHERE job = $1 AND period <> $2 LIMIT 1");
        if other_period.bind(&self.name).bind(run.period.as_ref()).optional(&mut session).await?.is_some() {
            let ids = open
                .bind(crate::book::shelves::bay(&self.name, crate::DiscrepancyStatus::Open))
                .bind(run.period.as_ref())
                .column(&mut session)
                .await?;
            drop(session);
            for ids in ids.chunks(look::KEYS) {
                changes += self.review(ids, true).await?;
            }
        }
        Ok(changes)
    }
}
