//! Making approved compensations, a batch at a time.
//!
//! A batch is looked up again, and a first transaction marks those `running` whose evidence and action still stand.
//! They are then attempted side by side, and a second transaction records how each ended. One that took effect stays
//! in the queue, and the look of its next turn confirms it. A worker may die between any two of these steps.

mod attempt;
mod call;
mod last_look;
mod sql;

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use attempt::{Attempted, FRESH, Task};
use evenkeel_ops::AlertKind;
use evenkeel_store::{Cause, Error, Item, Result, RetryPolicy};
use jiff::Timestamp;

use crate::{
    Action, Changes, Compensation, CompensationStatus as C, DiscrepancyStatus as D, Stamp,
    book::{Book, Chore, rows},
    case::Case,
    look::Looked,
    rule::{Facts, Policy},
    worker::{PATIENCE, Worker},
};

/// What a batch's look gave.
struct Checked {
    looked: Looked,
    files: Vec<Stamp>,
    took: Duration,
    ended: Instant,
    /// For SQL that was attempted before, by discrepancy: whether it committed.
    applied: HashMap<i64, bool>,
}

enum Next<'a> {
    Attempt(Box<Task<'a>>),
    Again(Duration),
    Nothing,
}

fn id(item: &Item) -> i64 {
    item.subject.parse().unwrap_or_default()
}

/// The compensation that waits for a worker, or has one.
fn due(case: &Case) -> Option<&Compensation> {
    case.active().filter(|it| matches!(it.status, C::Approved | C::Running))
}

impl Worker {
    /// Fails, after it has put the items back, if a server is out of reach.
    pub(crate) async fn repair(&self, items: &[Item], changes: &mut Changes) -> Result<()> {
        match self.check(items).await {
            // One key that cannot be looked up must not fail the others.
            Err(error) if items.len() > 1 && error.cause() != Cause::Outage => {
                for one in items.chunks(1) {
                    self.proceed(one, self.check(one).await, changes).await?;
                }
                Ok(())
            }
            checked => self.proceed(items, checked, changes).await,
        }
    }

    async fn check(&self, items: &[Item]) -> Result<Checked> {
        let ids: Vec<_> = items.iter().map(id).collect();
        let cases = rows::cases_by_id(&ids, Timestamp::now(), &mut self.database.session().await?).await?;
        let mut applied = HashMap::new();
        for compensation in cases.iter().filter_map(due) {
            if let (true, Action::Sql { on, .. }) = (compensation.unconfirmed, compensation.action.get()?) {
                applied.insert(
                    compensation.discrepancy,
                    self.was_applied(on, &compensation.idempotency_key).await?,
                );
            }
        }
        let acting: Vec<_> = cases.iter().filter_map(Case::active).map(|it| it.discrepancy).collect();
        let files = self.refresh_files(&acting).await?;
        let began = Instant::now();
        let looked = self.look(&ids, true).await?;
        Ok(Checked { looked, files, took: began.elapsed(), ended: Instant::now(), applied })
    }

    async fn proceed(
        &self,
        items: &[Item],
        mut checked: Result<Checked>,
        changes: &mut Changes,
    ) -> Result<()> {
        let mut session = self.database.session().await?;
        let mut book = Book::open(&mut session, &self.name).await?;
        // A long run may have kept the lock from us, while the sides moved on.
        let is_stale = checked.as_ref().is_ok_and(|checked| checked.ended.elapsed() > FRESH);
        let (mut cases, mut tasks) = (Self::claimed_cases(&mut book, items).await?, Vec::new());
        for (at, case) in cases.iter_mut().enumerate() {
            let Some(item) = items.iter().find(|item| id(item) == case.discrepancy.id) else { continue };
            let next = match &mut checked {
                Ok(_) if is_stale => Next::Again(Duration::ZERO),
                Ok(checked) => self.decide(item, checked, &mut book, case).await?,
                Err(error) => self.fail(item, error, 1, &mut book, case),
            };
            match next {
                Next::Attempt(task) => tasks.push((item, at, task)),
                next => Self::settle(item, next, &mut book).await?,
            }
        }
        book.save(&mut cases).await?;
        *changes += book.commit().await?;
        drop(session);
        let checked = match checked {
            Ok(checked) => checked,
            Err(error) => return if error.cause() == Cause::Outage { Err(error) } else { Ok(()) },
        };

        let tasks: Vec<_> = tasks.iter().map(|(item, at, task)| (*item, &cases[*at], &**task)).collect();
        let outcomes = self.attempt_all(&tasks, &checked).await;
        self.record(&tasks.iter().map(|(item, ..)| (*item).clone()).collect::<Vec<_>>(), outcomes, changes)
            .await
    }

    /// The cases of those items that are still ours.
    async fn claimed_cases(book: &mut Book<'_>, items: &[Item]) -> Result<Vec<Case>> {
        let ours = Chore::Repair.queue(book.job).ours(&mut book.tx, items).await?;
        let cases = book.cases(&ours.iter().map(|item| id(item)).collect::<Vec<_>>()).await?;
        for item in ours
            .iter()
            .filter(|item| cases.iter().all(|case| case.discrepancy.id != id(item)))
            .collect::<Vec<_>>()
        {
            item.finish(&mut book.tx).await?;
        }
        Ok(cases)
    }

    async fn settle(item: &Item, next: Next<'_>, book: &mut Book<'_>) -> Result<()> {
        match next {
            Next::Again(delay) => item.put_off(&mut book.tx, delay).await,
            _ => item.finish(&mut book.tx).await,
        }
    }

    async fn decide(
        &self,
        item: &Item,
        checked: &mut Checked,
        book: &mut Book<'_>,
        case: &mut Case,
    ) -> Result<Next<'_>> {
        match checked.applied.get(&case.discrepancy.id).filter(|_| due(case).is_some()) {
            Some(true) => return Ok(self.succeed(case)),
            Some(false) => case.rule_out_effect(),
            None => {}
        }
        let was_due = due(case).map(|it| it.id);
        if !checked.looked.apply(&self.job, book, case).await? {
            return Ok(Next::Again(Duration::ZERO));
        }
        let Some(compensation) = due(case).filter(|it| Some(it.id) == was_due) else {
            return if was_due.is_some() {
                Ok(Next::Nothing)
            } else {
                self.await_confirmation(item, book, case).await
            };
        };

        let (status, layout) = (case.discrepancy.status, &checked.looked.bases[&case.discrepancy.run].layout);
        let facts = Facts::new(&case.discrepancy, layout)?;
        let rule = self.job.rule_named(&compensation.rule);
        let proposal = rule.map(|rule| rule.propose(&self.job, &facts)).transpose()?;
        let task = rule.zip(proposal).filter(|(_, proposal)| proposal.digest == compensation.digest);
        let too_few = compensation.proposer.is_some()
            && i64::from(Policy::of(&self.job).needed(&facts)) > compensation.needed;
        let obstacle = match (task, compensation.action.get()?) {
            // The call was cut short, and the sides show that it arrived.
            _ if status == D::Resolved && compensation.unconfirmed && compensation.error.is_none() => {
                return Ok(self.succeed(case));
            }
            _ if status == D::Resolved || compensation.version != case.discrepancy.version => {
                "the evidence changed"
            }
            _ if too_few => "the rules ask for more approvals now",
            (_, Action::WriteOff) => {
                case.write_off();
                return Ok(Next::Nothing);
            }
            (Some((rule, proposal)), _) => {
                if let Some(history) = checked.looked.histories.get(&case.discrepancy.id) {
                    case.settle_key(&proposal, history);
                }
                let task = Task::new(rule, &self.job, case, layout)?;
                return self.start(item, task, book, case).await;
            }
            (None, _) => "the rules give another action now",
        };
        case.abandon(obstacle);
        checked.looked.follow_rules(&self.job, case)?;
        Ok(Next::Nothing)
    }

    async fn start<'a>(
        &'a self,
        item: &Item,
        task: Task<'a>,
        book: &mut Book<'_>,
        case: &mut Case,
    ) -> Result<Next<'a>> {
        if due(case).is_some_and(|it| it.attempts >= task.rule.retry.max_attempts.into()) {
            let error = Error::Invalid("its attempts were cut short, as by a crash".into());
            return Ok(self.fail(item, &error, 0, book, case));
        }
        case.begin();
        if !matches!(task.action, Action::Publish { .. }) {
            return Ok(Next::Attempt(task.into()));
        }
        match self.publish(&mut book.tx, &task).await {
            Ok(()) => Ok(self.succeed(case)),
            Err(error @ Error::Invalid(_)) => {
                case.rule_out_effect();
                Ok(self.fail(item, &error, 0, book, case))
            }
            Err(error) => Err(error),
        }
    }

    fn succeed(&self, case: &mut Case) -> Next<'_> {
        case.succeed();
        metrics::counter!("evenkeel_compensation_attempts_total", "reconciliation" => self.name.clone(), "outcome" => "done").increment(1);
        Next::Again(Duration::ZERO)
    }

    /// After a compensation that left the sides different: a message or a call may need a moment to show.
    async fn await_confirmation(
        &self,
        item: &Item,
        book: &mut Book<'_>,
        case: &mut Case,
    ) -> Result<Next<'_>> {
        let done = case.current().find(|it| it.status == C::Done && it.unconfirmed);
        let Some(done) = done.filter(|_| case.discrepancy.status == D::Open) else {
            return Ok(Next::Nothing);
        };
        if self.job.rule_named(&done.rule).is_some_and(|rule| rule.settles) {
            case.settle();
            return Ok(Next::Nothing);
        }
        if matches!(done.action.get()?, Action::Sql { .. }) {
            let message = format!(
                "compensation {} has run, but the sides still differ. Check the rule {}.",
                done.id, done.rule
            );
            return book.alert(AlertKind::Unconfirmed, &message).await.map(|()| Next::Nothing);
        }
        Ok(RetryPolicy::default().delay(item.attempts).map_or(Next::Nothing, Next::Again))
    }

    /// `uncounted` is 1 if the failure came before the attempt was counted.
    fn fail(
        &self,
        item: &Item,
        error: &Error,
        uncounted: i64,
        book: &mut Book<'_>,
        case: &mut Case,
    ) -> Next<'_> {
        let Some(compensation) = due(case) else {
            return RetryPolicy::default().delay(item.attempts).map_or(Next::Nothing, Next::Again);
        };
        let retry =
            self.job.rule_named(&compensation.rule).map_or_else(RetryPolicy::default, |rule| rule.retry);
        let (delay, charge) = match error.cause() {
            Cause::Outage | Cause::Contention => (Some(PATIENCE.wait(item.attempts)), uncounted - 1),
            Cause::Transient => {
                (retry.delay((compensation.attempts + uncounted).try_into().unwrap_or(u32::MAX)), uncounted)
            }
            Cause::Permanent => (None, uncounted),
        };
        let error = &self.conceal_failure(error, case);
        tracing::warn!("{}: compensation {} failed: {error}", self.name, compensation.id);
        metrics::counter!("evenkeel_compensation_attempts_total", "reconciliation" => self.name.clone(), "outcome" => "failed").increment(1);
        case.stumble(error, charge);
        book.changes.retrying += u64::from(delay.is_some());
        delay.map_or_else(
            || {
                case.park();
                Next::Nothing
            },
            Next::Again,
        )
    }

    async fn record(
        &self,
        items: &[Item],
        mut outcomes: HashMap<i64, (Attempted, bool)>,
        changes: &mut Changes,
    ) -> Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        let (mut session, mut outage) = (self.database.session().await?, None);
        let mut book = Book::open(&mut session, &self.name).await?;
        let mut cases = Self::claimed_cases(&mut book, items).await?;
        for case in &mut cases {
            let item = items.iter().find(|item| id(item) == case.discrepancy.id);
            let Some((item, (outcome, is_repeat))) = item.zip(outcomes.remove(&case.discrepancy.id)) else {
                continue;
            };
            if !is_repeat && matches!(outcome, Attempted::Overtaken | Attempted::Refused(_)) {
                case.rule_out_effect();
            }
            let next = match outcome {
                Attempted::Done => self.succeed(case),
                Attempted::Overtaken => {
                    case.stumble(&Error::Conflict("the row changed at the last moment".into()), -1);
                    Next::Again(if item.attempts > 1 { PATIENCE.wait(item.attempts) } else { Duration::ZERO })
                }
                Attempted::Refused(error) | Attempted::Unknown(error) => {
                    let next = self.fail(item, &error, 0, &mut book, case);
                    outage = outage.or((error.cause() == Cause::Outage).then_some(error));
                    next
                }
            };
            Self::settle(item, next, &mut book).await?;
        }
        book.save(&mut cases).await?;
        *changes += book.commit().await?;
        if outage.is_some() {
            self.targets.iter().flatten().for_each(evenkeel_store::Database::disconnect);
        }
        outage.map_or(Ok(()), Err)
    }
}
