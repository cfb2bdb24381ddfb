//! Which periods are due. The database decides: a job's row remembers the last firing that was dealt with, and
//! whoever moves it on queues every period since. So each is queued once, and none is lost to downtime.

use std::time::Duration;

use evenkeel_ops::AlertKind;
use evenkeel_store::{Error, Item, Result, RetryPolicy, Tx, sql};
use jiff::{SignedDuration, Timestamp};

use crate::{
    Period,
    book::{Book, Chore},
    run::{self, Order},
    worker::Worker,
};

/// The most periods that are caught up.
const CATCH_UP: usize = 400;
/// A firing that is dealt with later than this was missed.
const LATE: SignedDuration = SignedDuration::from_mins(15);
/// A bill that is missing, or a server that is down, is tried for about a week.
const RETRIES: RetryPolicy = RetryPolicy {
    max_attempts: 750,
    first_delay: Duration::from_secs(30),
    max_delay: Duration::from_secs(900),
};
/// Input that is wrong may be fetched again whole, but seldom after this many tries.
const TRIES_IF_INVALID: u32 = 6;
/// Before a period's name in the queue, asks for a run even if one has succeeded.
const AGAIN: &str = "again ";

impl Worker {
    /// Queues the periods that have become complete up to this firing. `taken` says that the caller runs the last
    /// one itself, which is then queued only in case that fails.
    pub(crate) async fn advance(&self, firing: Timestamp, taken: bool) -> Result<()> {
        self.register().await?;
        let mut session = self.database.session().await?;
        let last = || sql("SELECT scheduled_at FROM evenkeel_jobs WHERE name = $1").bind(&self.name);
        // Read first, so that nobody waits behind a long run's lock to learn that there is nothing to do.
        if last().row(&mut session).await?.get::<Option<Timestamp>>(0)? >= Some(firing) {
            return Ok(());
        }
        let mut book = Book::open(&mut session, &self.name).await?;
        let last = last().row(&mut book.tx).await?.get::<Option<Timestamp>>(0)?;
        if last >= Some(firing) {
            return book.tx.rollback().await;
        }
        sql("UPDATE evenkeel_jobs SET scheduled_at = $2 WHERE name = $1")
            .bind(&self.name)
            .bind(firing)
            .execute(&mut book.tx)
            .await?;

        let mut names = self.periods_between(last, firing)?;
        let too_many = names.len() > CATCH_UP;
        let (queue, caught_up) = (Chore::Run.queue(&self.name), names.len().saturating_sub(1));
        queue
            .add(
                &mut book.tx,
                &names.drain(..usize::from(taken).min(names.len())).collect::<Vec<_>>(),
                RETRIES.first_delay,
            )
            .await?;
        queue.add(&mut book.tx, &names, Duration::ZERO).await?;

        let missed = match (&self.job.schedule, last) {
            _ if taken => caught_up > 0 && self.job.schedule.is_none(),
            (Some(schedule), Some(last)) => schedule
                .after(last, &self.job.timezone)
                .is_some_and(|next| book.now.duration_since(next) > LATE),
            _ => false,
        };
        if let Some(last) = last.filter(|_| missed || too_many) {
            let rest = if too_many {
                format!("the last {CATCH_UP} periods are caught up; run older ones with --date")
            } else {
                "it is catching up".into()
            };
            book.alert(AlertKind::RunLate, &format!("it has not run since {last:.0}, and {rest}.")).await?;
        }
        book.commit().await.map(drop)
    }

    /// Newest first. A job without periods has one, with no name, at every firing.
    fn periods_between(&self, last: Option<Timestamp>, firing: Timestamp) -> Result<Vec<String>> {
        if !self.job.is_periodic() {
            return Ok(vec![String::new()]);
        }
        let (calendar, mut names) = (self.job.calendar(), Vec::new());
        let mut period = calendar.last_complete(firing)?;
        while last.map_or(names.is_empty(), |last| period.end.timestamp() > last) && names.len() <= CATCH_UP {
            let earlier = calendar.before(&period)?;
            names.push(std::mem::replace(&mut period, earlier).name);
        }
        Ok(names)
    }

    /// Has a period compared again, soon.
    pub(crate) async fn request(&self, period: Option<&Period>, tx: &mut Tx<'_>) -> Result<()> {
        let subject = period.map(|period| format!("{AGAIN}{}", period.name)).unwrap_or_default();
        Chore::Run.queue(&self.name).add(tx, &[subject], Duration::ZERO).await
    }

    /// Keeps a period that someone asked for in mind until its bill comes.
    pub(crate) async fn expect(&self, period: &Period) -> Result<()> {
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        Chore::Run
            .queue(&self.name)
            .add(&mut tx, std::slice::from_ref(&period.name), RETRIES.first_delay)
            .await?;
        tx.commit().await
    }

    pub(crate) async fn run_when_due(&self, item: &Item) -> Result<()> {
        let name = item.subject.trim_start_matches(AGAIN);
        let Ok(period) = self.job.is_periodic().then(|| self.job.calendar().named(name)).transpose() else {
            // It was queued under other settings.
            return item.finish(&mut self.database.session().await?).await;
        };
        if let Some(period) = period.as_ref().filter(|_| name == item.subject) {
            let mut session = self.database.session().await?;
            if run::latest(&self.name, name, &mut session)
                .await?
                .is_some_and(|run| run.started_at >= period.end.timestamp())
            {
                return item.finish(&mut session).await;
            }
        }
        let outcome = self.run(&Order { period, unattended: true, ..Order::default() }).await;
        let retry = match &outcome {
            Ok((run, _)) => {
                tracing::info!(
                    "{} {name}: {} equal, {} different",
                    self.name,
                    run.report.counts.matched,
                    run.report.counts.differences()
                );
                None
            }
            Err(Error::Conflict(_)) => Some(Duration::from_secs(2)),
            Err(error) => {
                tracing::warn!("{} {name}: {error}", self.name);
                RETRIES
                    .delay(item.attempts)
                    .filter(|_| !matches!(error, Error::Invalid(_)) || item.attempts < TRIES_IF_INVALID)
            }
        };
        let mut session = self.database.session().await?;
        match retry {
            Some(delay) => item.put_off(&mut session, delay).await,
            None => item.finish(&mut session).await,
        }
    }
}
