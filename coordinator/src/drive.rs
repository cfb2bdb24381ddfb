//! Takes one claimed transaction as far as it can go now.

use std::time::Duration;

use evenkeel_store::{Error, Item, Result};
use tokio_util::sync::CancellationToken;

use crate::{
    Branch, Coordinator, Failure, Happening, Mode, Op, Outcome, Phase,
    journal::{Change, Due},
    machine::{Event, Next},
    record::Record,
    timeline::Call,
};

impl Coordinator {
    /// After an error the claim runs out, and the transaction is taken up again from what is stored.
    pub(crate) async fn drive(
        &self,
        item: Item,
        known: Option<Record>,
        stop: CancellationToken,
    ) -> Result<()> {
        let mut record = match known {
            Some(record) => record,
            None => match self.load(&item.subject).await {
                Err(Error::Missing(_)) => {
                    return item.finish(&mut self.shared.database.session().await?).await;
                }
                loaded => loaded?,
            },
        };
        if item.was_abandoned {
            record.apply(Event::Interrupted)?;
        }
        let mut may_be_repeat = item.attempts > 1 || !record.progress.timeline.0.is_empty();
        let plan = record.plan.clone();
        loop {
            let mut no_room_for = None;
            match record.next() {
                Next::Call(call) if !stop.is_cancelled() => {
                    match self.shared.shares.take(plan.request(call).0, self.concurrency).await {
                        Ok(_share) => {
                            let (op, outcome) = self.ask_or_call(&record, call, may_be_repeat).await;
                            record.apply(Event::Answered(op, outcome, self.policy))?;
                        }
                        Err(wait) => no_room_for = Some(wait),
                    }
                }
                Next::Expire => _ = record.apply(Event::Expired)?,
                _ => {}
            }
            may_be_repeat = record.progress.error().is_some();
            let due = match record.next() {
                Next::Rest => Due::Remove,
                Next::Wait(wait) => Due::Release(item.clone(), wait),
                _ if stop.is_cancelled() => Due::Release(item.clone(), Duration::ZERO),
                Next::Call(_) if let Some(wait) = no_room_for => {
                    let left = record.progress.time_left(&plan, record.age());
                    Due::Release(item.clone(), left.map_or(wait, |left| left.min(wait)))
                }
                Next::Call(_) | Next::Expire => Due::Keep,
            };
            let goes_on = matches!(due, Due::Keep);
            match self.save(Change { record, creates: None, due }).await? {
                Some(saved) if goes_on => record = saved,
                Some(_) => return Ok(()),
                // Someone else has written meanwhile, so what our call came to is not stored.
                None => {
                    record = self.load(&item.subject).await?;
                    record.apply(Event::Interrupted)?;
                    may_be_repeat = true;
                }
            }
        }
    }

    async fn ask_or_call(&self, record: &Record, call: Call, may_be_repeat: bool) -> (Op, Outcome) {
        let has_status =
            call.step.is_some_and(|step| record.plan.steps[step].targets.contains_key(&Op::Status));
        if may_be_repeat && has_status && record.progress.phase == Phase::Trying {
            let outcome = self.call(record, Call { op: Op::Status, ..call }).await;
            if !matches!(outcome, Err(Failure::Unknown(_))) {
                return (Op::Status, outcome);
            }
        }
        (call.op, self.call(record, call).await)
    }

    async fn call(&self, record: &Record, call @ Call { step, op }: Call) -> Outcome {
        let plan = &record.plan;
        let (target, payload) = plan.request(call);
        let call = async {
            match step.filter(|_| plan.mode == Mode::Xa) {
                Some(step) => {
                    let xid = self.xid(&plan.id, step).await?;
                    Ok(self.participants.database(target)?.finish(&xid, op == Op::Commit).await?)
                }
                None => {
                    self.participants.call(target, Branch::new(&plan.id, plan.mode, step, op), payload).await
                }
            }
        };
        let left = record.progress.time_left(plan, record.age());
        let limit = left.map_or(self.call_timeout, |left| left.min(self.call_timeout));
        let outcome = tokio::time::timeout(limit, call).await;
        let outcome = outcome.unwrap_or_else(|_| Err(format!("no answer in {limit:.1?}").into()));
        let label = Happening::of(&outcome).name();
        metrics::counter!("evenkeel_transaction_calls_total", "op" => op.name(), "outcome" => label)
            .increment(1);
        outcome
    }
}
