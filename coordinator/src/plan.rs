//! What a transaction is to do, in the one form that all modes share. It never changes once it is stored.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_outbox::Message;
use evenkeel_store::{Error, Result, quoted};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Mode, Op, timeline::Call};

/// A branch's number has two digits.
const MAX_STEPS: usize = 99;
const MAX_BYTES: usize = 1_000_000;
/// Well within the time for which a guard remembers a branch.
const MAX_TIMEOUT: Duration = Duration::from_secs(90 * 86_400);

/// A transaction that is ready to start, made from a [`Saga`](crate::Saga), a [`Tcc`](crate::Tcc), a
/// [`HeldMessage`](crate::HeldMessage) or an [`Xa`](crate::Xa).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    #[serde(skip)]
    pub(crate) id: String,
    pub(crate) mode: Mode,
    pub(crate) steps: Vec<Calls>,
    /// Whether the caller gives the verdict. Otherwise it commits once every first call is done.
    pub(crate) holds: bool,
    /// When a transaction that is still undecided is aborted, or its sender is asked.
    pub(crate) timeout: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) check: Option<String>,
    /// These enter the outbox in the write that decides to commit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) publish: Vec<Publication>,
}

/// Whom a step calls for what: a URL, or the name of a function or a database.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Calls {
    pub targets: BTreeMap<Op, String>,
    pub payload: Payload,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Publication {
    pub topic: String,
    pub key: Option<String>,
    pub payload: Payload,
}

/// JSON as it was written, so that no amount passes through a float.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Payload(pub Box<RawValue>);

impl Default for Payload {
    fn default() -> Self {
        Self(RawValue::from_string("{}".into()).expect("it is JSON"))
    }
}

impl Payload {
    pub(crate) fn of(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        let json = serde_json::value::to_raw_value(value);
        json.map(Self)
            .map_err(|error| Error::Invalid(format!("the payload cannot be written as JSON: {error}")))
    }
}

impl Calls {
    pub(crate) fn new(targets: impl IntoIterator<Item = (Op, Option<String>)>, payload: Payload) -> Self {
        Self { targets: targets.into_iter().filter_map(|(op, to)| Some((op, to?))).collect(), payload }
    }
}

impl Publication {
    pub(crate) fn message(&self) -> Message {
        let message = Message::bytes(&self.topic, self.payload.0.get()).content_type("application/json");
        self.key.iter().fold(message, Message::key)
    }
}

impl Plan {
    pub(crate) fn new(id: Option<String>, mode: Mode, steps: Vec<Calls>, timeout: Option<Duration>) -> Self {
        let id = id.unwrap_or_else(|| evenkeel_idgen::ulid().to_string());
        Self { id, mode, steps, holds: false, timeout, check: None, publish: Vec::new() }
    }

    /// Everyone whom it may call.
    pub(crate) fn targets(&self) -> impl Iterator<Item = &String> {
        self.steps.iter().flat_map(|step| step.targets.values()).chain(&self.check)
    }

    /// Whether this is a saga's step that has no compensation.
    pub(crate) fn is_irreversible(&self, step: usize) -> bool {
        self.mode == Mode::Saga
            && self.steps.get(step).is_some_and(|it| !it.targets.contains_key(&Op::Compensate))
    }

    /// Whom a call goes to, and its payload.
    pub(crate) fn request(&self, Call { step, op }: Call) -> (&str, &str) {
        match step.map(|step| &self.steps[step]) {
            Some(step) => (&step.targets[&op], step.payload.0.get()),
            None => (self.check.as_deref().unwrap_or_default(), "null"),
        }
    }

    /// The text that is stored, if the plan is within the limits.
    pub(crate) fn checked_text(&self) -> Result<String> {
        check_id(&self.id)?;
        let (text, steps) = (serde_json::to_string(self)?, self.steps.len() + self.publish.len());
        let problem = if !(1..=MAX_STEPS).contains(&steps) {
            format!("it has {steps} steps, and must have 1 to {MAX_STEPS}")
        } else if text.len() > MAX_BYTES {
            format!("it has {} bytes, and the limit is {MAX_BYTES}; pass a reference to the data", text.len())
        } else if self.timeout.is_some_and(|timeout| timeout.is_zero() || timeout > MAX_TIMEOUT) {
            "its timeout must be above zero and at most 90 days".into()
        } else {
            return Ok(text);
        };
        Err(Error::Invalid(format!("cannot start {:?}: {problem}", self.id)))
    }

    /// Fails unless a repeated request asks for what this one did.
    pub(crate) fn expect_same(&self, repeat: &Self) -> Result<()> {
        if same_json(&serde_json::to_string(self)?, &serde_json::to_string(repeat)?, 32) {
            return Ok(());
        }
        Err(Error::Conflict(format!(
            "the id {:?} belongs to a transaction with different content",
            repeat.id
        )))
    }
}

pub(crate) fn check_id(id: &str) -> Result<()> {
    // No URL could name a transaction called `..`.
    let visible = id.trim() == id && !id.contains(char::is_control) && !matches!(id, "." | "..");
    if visible && (1..=128).contains(&id.len()) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{} is not a usable id: give 1 to 128 bytes, with no control character and no space at either end",
        quoted(id)
    )))
}

/// Spacing, escapes and the order of members do not count. Numbers are compared as text, and so exactly.
fn same_json(left: &str, right: &str, depth: u8) -> bool {
    fn both<'a, T: Deserialize<'a>>(left: &'a str, right: &'a str) -> Option<(T, T)> {
        serde_json::from_str(left).ok().zip(serde_json::from_str(right).ok())
    }
    let same = |left: &RawValue, right: &RawValue| same_json(left.get(), right.get(), depth - 1);
    if left == right || depth == 0 {
        left == right
    } else if let Some((left, right)) = both::<BTreeMap<String, &RawValue>>(left, right) {
        left.keys().eq(right.keys()) && left.values().zip(right.values()).all(|(a, b)| same(a, b))
    } else if let Some((left, right)) = both::<Vec<&RawValue>>(left, right) {
        left.len() == right.len() && left.iter().zip(right).all(|(a, b)| same(a, b))
    } else {
        both::<String>(left, right).is_some_and(|(left, right)| left == right)
    }
}

#[cfg(test)]
mod tests {
    use super::same_json;

    #[test]
    fn content_is_the_same_in_any_spelling_but_not_with_an_amount_that_a_float_would_round() {
        assert!(same_json(r#"{"a": [1, "\u00e9"], "b": null}"#, r#"{"b":null,"a":[1,"é"]}"#, 32));
        assert!(!same_json("[0.10000000000000000001]", "[0.10000000000000000002]", 32));
        assert!(!same_json(r#"{"a":1}"#, r#"{"a":1,"b":1}"#, 32));
        assert!(!same_json("[1]", "[1,1]", 32));
    }
}
