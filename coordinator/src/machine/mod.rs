//! The one state machine of all modes. It does no I/O and reads no clock: time is the transaction's age.
//!
//! ```text
//! trying ──► held ──► committing ──► committed
//!    └────────┴─────► aborting ────► aborted
//! ```
//!
//! A mode only names the call of each phase, and skips a phase for which it has none. A call is made only for a state
//! that has been stored. From that follow the two promises:
//!
//! - The decision is stored before any participant hears it, and no transition leads back from it.
//! - No step beyond the stored one can have started, even at the hands of a coordinator that was paused and has lost
//!   its claim. So undoing the stored step and those before it undoes everything.
//!
//! A saga's step without a compensation cannot be undone. Once it may have started, only a person can abort the saga.

use std::time::Duration;

use evenkeel_store::{Error, Result, RetryPolicy, named};
use serde::{Deserialize, Serialize};

use crate::{
    Failure, Happening, Mode, Op, Outcome, Plan,
    timeline::{Call, Timeline},
};

/// The longest wait after "not yet".
const ASK_AGAIN: Duration = Duration::from_secs(10);
/// "Not yet" uses up no attempt, but with no timeout to end it a person must hear of it some day.
const LONGEST_NOT_YET: Duration = Duration::from_secs(86_400);

named! {
    /// Where a transaction stands.
    pub enum Status {
        /// It is under way, or waits for its verdict.
        Running = "running",
        /// Everything has taken effect.
        Committed = "committed",
        /// Everything has been undone, except for the steps that its reason names.
        Aborted = "aborted",
        /// A call keeps failing, and waits for a person.
        Stuck = "stuck",
    }
}

named! {
    /// How far a transaction has come.
    pub enum Phase {
        /// Its actions or tries are being called.
        Trying = "trying",
        /// It waits for its verdict.
        Held = "held",
        /// It will commit, whatever happens.
        Committing = "committing",
        /// It will abort, whatever happens.
        Aborting = "aborting",
        /// It has committed.
        Committed = "committed",
        /// It has aborted.
        Aborted = "aborted",
    }
}

impl Phase {
    /// Whether it commits, once that is decided.
    pub(crate) fn commits(self) -> Option<bool> {
        match self {
            Self::Trying | Self::Held => None,
            Self::Committing | Self::Committed => Some(true),
            Self::Aborting | Self::Aborted => Some(false),
        }
    }

    fn op(self, mode: Mode) -> Option<Op> {
        Some(match (self, mode) {
            (Self::Trying, Mode::Saga) | (Self::Committing, Mode::Message) => Op::Action,
            (Self::Aborting, Mode::Saga) => Op::Compensate,
            (Self::Trying, Mode::Tcc) => Op::Try,
            (Self::Committing, Mode::Tcc) => Op::Confirm,
            (Self::Aborting, Mode::Tcc) => Op::Cancel,
            (Self::Committing, Mode::Xa) => Op::Commit,
            (Self::Aborting, Mode::Xa) => Op::Rollback,
            _ => return None,
        })
    }
}

/// What a transaction needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Call(Call),
    /// Its timeout has passed.
    Expire,
    Wait(Duration),
    /// Nothing: it has ended, or is parked.
    Rest,
}

/// What can happen to it.
#[derive(Clone, Debug)]
pub(crate) enum Event<'a> {
    /// The call that it needed was made, or asked about.
    Answered(Op, Outcome, RetryPolicy),
    Expired,
    Confirmed,
    /// The instance that had it stopped without a word, perhaps in the middle of a call.
    Interrupted,
    Cancelled(&'a str),
    /// A person aborts it, even if some of it cannot be undone.
    Aborted(&'a str),
    Retried(&'a str),
    /// A person did the work of the call that is stuck.
    Completed(&'a str),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub phase: Phase,
    /// The step whose turn it is. While aborting, the number of steps that are left to undo.
    pub step: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trouble: Option<Trouble>,
    /// Why it aborts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub timeline: Timeline,
}

/// The present call has been made, without success.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Trouble {
    since: Duration,
    calls: u32,
    failures: u32,
    /// `None` if it is parked.
    retry_at: Option<Duration>,
    error: String,
}

impl Progress {
    pub(crate) fn new(plan: &Plan) -> Self {
        let mut progress = Self {
            phase: Phase::Trying,
            step: 0,
            trouble: None,
            reason: None,
            timeline: Timeline::default(),
        };
        progress.skip_ahead(plan);
        progress
    }

    pub(crate) fn status(&self) -> Status {
        match self.phase {
            Phase::Committed => Status::Committed,
            Phase::Aborted => Status::Aborted,
            _ if self.trouble.as_ref().is_some_and(|it| it.retry_at.is_none()) => Status::Stuck,
            _ => Status::Running,
        }
    }

    /// Why the present call has not succeeded.
    pub(crate) fn error(&self) -> Option<&str> {
        self.trouble.as_ref().map(|trouble| trouble.error.as_str())
    }

    /// The time that is left before it aborts by itself, if it ever does.
    pub(crate) fn time_left(&self, plan: &Plan, age: Duration) -> Option<Duration> {
        let expires = self.phase.commits().is_none()
            && plan.check.is_none()
            && self.irreversible(plan).next().is_none();
        plan.timeout.filter(|_| expires).map(|timeout| timeout.saturating_sub(age))
    }

    /// The steps that may have started, and that an abort would now leave in effect.
    pub(crate) fn irreversible(&self, plan: &Plan) -> impl Iterator<Item = usize> {
        let started = if self.phase == Phase::Trying { self.step + 1 } else { 0 };
        (0..started).filter(|step| plan.is_irreversible(*step))
    }

    /// Whether an abort after this refusal undoes everything. A step that cannot be undone must show that it has no
    /// effect. Its refusal of a repeat does not: it may refuse because the first call has done the work.
    fn may_abort(&self, plan: &Plan, refused: Op) -> bool {
        let has_no_effect = |step| {
            step == self.step
                && (refused == Op::Status || !self.timeline.has_unknown_outcome(self.call(plan)))
        };
        self.phase.commits().is_none() && self.irreversible(plan).all(has_no_effect)
    }

    pub(crate) fn next(&self, plan: &Plan, age: Duration) -> Next {
        let (left, call) = (self.time_left(plan, age), self.call(plan));
        let call_at = match &self.trouble {
            Some(trouble) => trouble.retry_at,
            None if self.phase == Phase::Held => call.and(plan.timeout),
            None => call.map(|_| age),
        };
        match (call, call_at.map(|at| at.saturating_sub(age))) {
            _ if left == Some(Duration::ZERO) => Next::Expire,
            (Some(call), Some(Duration::ZERO)) => Next::Call(call),
            (_, wait) => wait.into_iter().chain(left).min().map_or(Next::Rest, Next::Wait),
        }
    }

    /// The call on which it depends now.
    pub(crate) fn call(&self, plan: &Plan) -> Option<Call> {
        if self.phase == Phase::Held {
            return plan.check.as_ref().map(|_| Call { step: None, op: Op::Check });
        }
        let step = self.step.checked_sub(usize::from(self.phase == Phase::Aborting))?;
        let op = self.phase.op(plan.mode)?;
        plan.steps.get(step)?.targets.contains_key(&op).then_some(Call { step: Some(step), op })
    }

    /// Says whether anything changed. After an error nothing has.
    pub(crate) fn apply(&mut self, plan: &Plan, age: Duration, event: Event<'_>) -> Result<bool> {
        let (decision, call) = (self.phase.commits(), self.call(plan));
        let conflict = |why: &str| Err(Error::Conflict(format!("the transaction {:?} {why}", plan.id)));
        match event {
            Event::Answered(op, outcome, policy) => {
                let detail = outcome.as_ref().err().map(Failure::to_string).unwrap_or_default();
                self.timeline.note(
                    age,
                    Happening::of(&outcome),
                    call.map(|call| Call { op, ..call }),
                    &detail,
                );
                match outcome {
                    Ok(()) => self.advance(),
                    Err(Failure::Refused(_)) if self.may_abort(plan, op) => {
                        let who = call.and_then(|call| call.step).map(|step| format!("step {}", step + 1));
                        self.abort(format!(
                            "{} refused: {detail:.300}",
                            who.as_deref().unwrap_or("the sender")
                        ));
                    }
                    Err(failure) => self.put_off(plan, age, &failure, policy),
                }
            }
            Event::Expired if self.time_left(plan, age) != Some(Duration::ZERO) => return Ok(false),
            Event::Expired => {
                self.timeline.note(age, Happening::Expired, None, "");
                self.abort("its timeout passed".into());
            }
            Event::Confirmed => match decision {
                Some(true) => return Ok(false),
                Some(false) => {
                    return conflict(&format!("is aborted: {}", self.reason.as_deref().unwrap_or("")));
                }
                None if !plan.holds => return conflict("commits by itself, and takes no confirmation"),
                None if self.time_left(plan, age) == Some(Duration::ZERO) => return conflict("has expired"),
                None if self.phase == Phase::Trying => {
                    return conflict("is not held yet: wait for its tries");
                }
                None => {
                    self.timeline.note(age, Happening::Confirmed, None, "");
                    self.advance();
                }
            },
            Event::Interrupted if !self.irreversible(plan).any(|step| step == self.step) => return Ok(false),
            Event::Interrupted => {
                self.timeline.note(age, Happening::Unknown, call, "its coordinator stopped")
            }
            Event::Cancelled(_) | Event::Aborted(_) if decision == Some(false) => return Ok(false),
            Event::Cancelled(_) | Event::Aborted(_) if decision == Some(true) => {
                return conflict("commits, and a decision is never reversed");
            }
            Event::Cancelled(why) => {
                if let Some(steps) = self.name_irreversible(plan) {
                    return conflict(&format!(
                        "may have started {steps}, which cannot be undone, so only a person can abort it"
                    ));
                }
                self.timeline.note(age, Happening::Cancelled, None, why);
                self.abort(format!("{why:.300}"));
            }
            Event::Aborted(why) => {
                self.timeline.note(age, Happening::Cancelled, None, why);
                let warning = (self.name_irreversible(plan))
                    .map(|steps| format!("; {steps} cannot be undone, and may still be in effect"));
                self.abort(format!("{why:.300}{}", warning.unwrap_or_default()));
            }
            Event::Retried(_) | Event::Completed(_) if self.status() != Status::Stuck => {
                return conflict(&format!("is not stuck: it is {}", self.status()));
            }
            // The participant's guard knows nothing of work done by hand, so it would skip the undoing.
            Event::Completed(_)
                if self.phase == Phase::Trying
                    && !plan.is_irreversible(self.step)
                    && (plan.mode == Mode::Tcc || self.step + 1 < plan.steps.len()) =>
            {
                return conflict(
                    "may still abort, and work done by hand would not be undone: retry or abort it",
                );
            }
            Event::Retried(by) => {
                self.timeline.note(age, Happening::Retried, call, by);
                self.trouble = None;
            }
            Event::Completed(why) => {
                self.timeline.note(age, Happening::Completed, call, why);
                self.advance();
            }
        }
        self.skip_ahead(plan);
        Ok(true)
    }

    /// The steps that cannot be undone, in words such as "step 2 and step 3".
    fn name_irreversible(&self, plan: &Plan) -> Option<String> {
        let steps: Vec<_> = self.irreversible(plan).map(|step| format!("step {}", step + 1)).collect();
        (!steps.is_empty()).then(|| steps.join(" and "))
    }

    fn advance(&mut self) {
        self.trouble = None;
        match self.phase {
            Phase::Held => (self.phase, self.step) = (Phase::Committing, 0),
            Phase::Aborting => self.step -= 1,
            _ => self.step += 1,
        }
    }

    fn abort(&mut self, reason: String) {
        // Even a refused step is undone: a copy of its call may still be on the way, and may succeed.
        self.step += usize::from(self.phase == Phase::Trying);
        (self.phase, self.trouble, self.reason) = (Phase::Aborting, None, Some(reason));
    }

    fn put_off(&mut self, plan: &Plan, age: Duration, failure: &Failure, policy: RetryPolicy) {
        let endless = self.time_left(plan, age).is_none();
        let trouble = self.trouble.get_or_insert_with(|| Trouble { since: age, ..Trouble::default() });
        trouble.calls = trouble.calls.saturating_add(1);
        trouble.error = format!("{:.300}", failure.to_string());
        let wait = if *failure == Failure::NotYet {
            let overdue = endless && age.saturating_sub(trouble.since) > LONGEST_NOT_YET;
            (!overdue).then(|| policy.wait(trouble.calls).min(ASK_AGAIN))
        } else {
            trouble.failures = trouble.failures.saturating_add(1);
            policy.delay(trouble.failures)
        };
        trouble.retry_at = wait.map(|wait| age.saturating_add(wait));
        if wait.is_none() {
            self.timeline.note(age, Happening::Stuck, None, "");
        }
    }

    /// Passes the steps and phases in which there is nothing to call.
    fn skip_ahead(&mut self, plan: &Plan) {
        while self.call(plan).is_none() {
            let passed_all = self.step == plan.steps.len();
            match self.phase {
                Phase::Trying if passed_all => self.phase = Phase::Held,
                Phase::Committing if passed_all => self.phase = Phase::Committed,
                Phase::Aborting if self.step == 0 => self.phase = Phase::Aborted,
                Phase::Held if plan.holds => return,
                Phase::Committed | Phase::Aborted => return,
                _ => self.advance(),
            }
        }
    }
}

#[cfg(test)]
mod tests;
