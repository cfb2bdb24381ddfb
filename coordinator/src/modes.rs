//! The modes as users write them, in Rust or as the JSON API's bodies.
//!
//! A target is a URL that the coordinator allows, or the name of one of its functions.

use std::time::Duration;

use evenkeel_store::{Length, Result};
use serde::{Deserialize, Serialize};

use crate::{
    Mode, Op, Plan,
    plan::{Calls, Payload, Publication},
};

/// Steps that run in order. If one is refused, or the timeout passes, all that may have started are compensated
/// in reverse. Once a step without a compensation may have started, the saga goes forward or waits for a person.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Saga {
    id: Option<String>,
    steps: Vec<Step>,
    timeout: Option<Length>,
}

/// A step of a [`Saga`].
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Step {
    action: String,
    compensate: Option<String>,
    status: Option<String>,
    #[serde(default)]
    payload: Payload,
}

impl Saga {
    /// One with no steps yet. The id makes starting it safe to repeat.
    pub fn new(id: impl ToString) -> Self {
        Self { id: Some(id.to_string()), steps: Vec::new(), timeout: None }
    }

    /// Adds a step.
    pub fn step(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Aborts it if its actions are not all done this long after its start. By default there is no limit. It ends
    /// with the turn of the first step that has no compensation.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(Length(timeout)), ..self }
    }
}

impl Step {
    /// Calls `action` with the payload, as JSON.
    pub fn new(action: impl Into<String>, payload: &(impl Serialize + ?Sized)) -> Result<Self> {
        Ok(Self { action: action.into(), compensate: None, status: None, payload: Payload::of(payload)? })
    }

    /// What undoes it. It gets the same payload, also if the action was refused or never arrived.
    pub fn compensate(self, target: impl Into<String>) -> Self {
        Self { compensate: Some(target.into()), ..self }
    }

    /// What is asked before the action is repeated. The action is called again only if that does not know either.
    pub fn status(self, target: impl Into<String>) -> Self {
        Self { status: Some(target.into()), ..self }
    }
}

impl From<Saga> for Plan {
    fn from(Saga { id, steps, timeout }: Saga) -> Self {
        let calls = |Step { action, compensate, status, payload }| {
            // DTM's clients write an empty URL for a step with nothing to undo.
            let compensate = Option::filter(compensate, |target| !target.is_empty());
            Calls::new(
                [(Op::Action, Some(action)), (Op::Compensate, compensate), (Op::Status, status)],
                payload,
            )
        };
        Self::new(id, Mode::Saga, steps.into_iter().map(calls).collect(), timeout.map(|it| it.0))
    }
}

/// Reservations that are tried in order, and then all confirmed or all cancelled.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Tcc {
    id: Option<String>,
    steps: Vec<Reservation>,
    #[serde(default)]
    hold: bool,
    timeout: Option<Length>,
}

/// A step of a [`Tcc`].
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Reservation {
    r#try: String,
    confirm: String,
    cancel: String,
    status: Option<String>,
    #[serde(default)]
    payload: Payload,
}

impl Tcc {
    /// One with no steps yet. The id makes starting it safe to repeat.
    pub fn new(id: impl ToString) -> Self {
        Self { id: Some(id.to_string()), steps: Vec::new(), hold: false, timeout: None }
    }

    /// Adds a step.
    pub fn step(mut self, step: Reservation) -> Self {
        self.steps.push(step);
        self
    }

    /// After the tries, waits for [`confirm`](crate::Coordinator::confirm) or
    /// [`cancel`](crate::Coordinator::cancel). By default it confirms at once.
    pub fn hold(self) -> Self {
        Self { hold: true, ..self }
    }

    /// Cancels it if it is undecided this long after its start. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(Length(timeout)), ..self }
    }
}

impl Reservation {
    /// One whose three calls go to one target, which tells them apart by [`Branch::op`](crate::Branch::op).
    pub fn new(target: &str, payload: &(impl Serialize + ?Sized)) -> Result<Self> {
        let [r#try, confirm, cancel] = [target; 3].map(String::from);
        Ok(Self { r#try, confirm, cancel, status: None, payload: Payload::of(payload)? })
    }

    /// Sends the confirm elsewhere.
    pub fn confirm(self, target: impl Into<String>) -> Self {
        Self { confirm: target.into(), ..self }
    }

    /// Sends the cancel elsewhere.
    pub fn cancel(self, target: impl Into<String>) -> Self {
        Self { cancel: target.into(), ..self }
    }

    /// What is asked before the try is repeated, as for a saga's [`Step::status`].
    pub fn status(self, target: impl Into<String>) -> Self {
        Self { status: Some(target.into()), ..self }
    }
}

impl From<Tcc> for Plan {
    fn from(Tcc { id, steps, hold, timeout }: Tcc) -> Self {
        let calls = |Reservation { r#try, confirm, cancel, status, payload }| {
            let targets = [Some(r#try), Some(confirm), Some(cancel), status];
            Calls::new([Op::Try, Op::Confirm, Op::Cancel, Op::Status].into_iter().zip(targets), payload)
        };
        let timeout = timeout.map_or(Duration::from_secs(60), |it| it.0);
        Self {
            holds: hold,
            ..Self::new(id, Mode::Tcc, steps.into_iter().map(calls).collect(), Some(timeout))
        }
    }
}

/// A message that waits for its sender's verdict. If none comes, the sender is asked.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct HeldMessage {
    id: Option<String>,
    check: String,
    #[serde(default)]
    steps: Vec<Delivery>,
    #[serde(default)]
    publish: Vec<Publication>,
    check_after: Option<Length>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Delivery {
    action: String,
    #[serde(default)]
    payload: Payload,
}

impl HeldMessage {
    /// One with no destination yet. `check` answers the check-back, best with [`Guard::answer`](crate::Guard::answer).
    pub fn new(id: impl ToString, check: impl Into<String>) -> Self {
        let (id, check) = (Some(id.to_string()), check.into());
        Self { id, check, steps: Vec::new(), publish: Vec::new(), check_after: None }
    }

    /// Once it is confirmed, calls `action` until that is done.
    pub fn call(mut self, action: impl Into<String>, payload: &(impl Serialize + ?Sized)) -> Result<Self> {
        self.steps.push(Delivery { action: action.into(), payload: Payload::of(payload)? });
        Ok(self)
    }

    /// Once it is confirmed, publishes through the coordinator's outbox.
    pub fn publish(
        mut self,
        topic: &str,
        key: Option<&str>,
        payload: &(impl Serialize + ?Sized),
    ) -> Result<Self> {
        let (topic, key) = (topic.into(), key.map(Into::into));
        self.publish.push(Publication { topic, key, payload: Payload::of(payload)? });
        Ok(self)
    }

    /// How long the sender may be quiet. The default is 10 s.
    pub fn check_after(self, delay: Duration) -> Self {
        Self { check_after: Some(Length(delay)), ..self }
    }
}

impl From<HeldMessage> for Plan {
    fn from(HeldMessage { id, check, steps, publish, check_after }: HeldMessage) -> Self {
        let calls = |Delivery { action, payload }| Calls::new([(Op::Action, Some(action))], payload);
        let timeout = check_after.map_or(Duration::from_secs(10), |it| it.0);
        let plan = Self::new(id, Mode::Message, steps.into_iter().map(calls).collect(), Some(timeout));
        Self { holds: true, check: Some(check), publish, ..plan }
    }
}

/// A two-phase commit whose caller prepares the branches on connections of its own, under the names in
/// [`StepView::xid`](crate::StepView::xid), and then confirms. In Rust, [`TwoPhase`](crate::TwoPhase) does all that.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Xa {
    id: Option<String>,
    databases: Vec<String>,
    timeout: Option<Length>,
}

impl Xa {
    /// Prepared branches hold locks, so those of a dead caller must go soon.
    pub(crate) const TIMEOUT: Duration = Duration::from_secs(15);

    /// One with a new id, and a branch on each of these databases of the coordinator.
    pub fn new(databases: impl IntoIterator<Item: ToString>) -> Self {
        Self { id: None, databases: databases.into_iter().map(|it| it.to_string()).collect(), timeout: None }
    }

    /// Rolls it back if it is undecided this long after its start. The default is 15 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(Length(timeout)), ..self }
    }
}

impl From<Xa> for Plan {
    fn from(Xa { id, databases, timeout }: Xa) -> Self {
        let calls = |name: String| {
            Calls::new([Op::Commit, Op::Rollback].map(|op| (op, Some(name.clone()))), Payload::default())
        };
        let timeout = timeout.map_or(Xa::TIMEOUT, |it| it.0);
        let plan = Self::new(id, Mode::Xa, databases.into_iter().map(calls).collect(), Some(timeout));
        Self { holds: true, ..plan }
    }
}
