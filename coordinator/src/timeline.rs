//! What has happened to a transaction, kept short enough to live in its row.

use std::time::Duration;

use evenkeel_store::named;
use serde::{Deserialize, Serialize};

use crate::{Failure, Op, Outcome};

const MAX_ENTRIES: usize = 250;

named! {
    /// A kind of entry in a timeline.
    pub enum Happening {
        /// A call was done.
        Done = "done",
        /// A call was refused.
        Refused = "refused",
        /// A call was answered with "not yet".
        NotYet = "not_yet",
        /// A call failed, or was not answered.
        Unknown = "unknown",
        /// The timeout passed.
        Expired = "expired",
        /// The caller confirmed.
        Confirmed = "confirmed",
        /// The caller or a person cancelled.
        Cancelled = "cancelled",
        /// It was parked for a person.
        Stuck = "stuck",
        /// A person had it tried again.
        Retried = "retried",
        /// A person did a call's work by hand.
        Completed = "completed",
    }
}

impl Happening {
    pub(crate) fn of(outcome: &Outcome) -> Self {
        match outcome {
            Ok(()) => Self::Done,
            Err(Failure::Refused(_)) => Self::Refused,
            Err(Failure::NotYet) => Self::NotYet,
            Err(Failure::Unknown(_)) => Self::Unknown,
        }
    }
}

/// A call that a transaction needs. The check-back belongs to no step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Call {
    pub step: Option<usize>,
    pub op: Op,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// Milliseconds since the start, at the last of its `times`.
    pub at: u64,
    pub what: Happening,
    pub times: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<Call>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Timeline(pub Vec<Entry>);

impl Timeline {
    /// Whether this call has ever been made without an answer that says what it did.
    pub(crate) fn has_unknown_outcome(&self, call: Option<Call>) -> bool {
        self.0.iter().any(|entry| (entry.what, entry.call) == (Happening::Unknown, call))
    }

    pub(crate) fn note(&mut self, age: Duration, what: Happening, call: Option<Call>, detail: &str) {
        let repeated = self.0.pop_if(|last| (last.what, last.call) == (what, call));
        if self.0.len() >= MAX_ENTRIES {
            // The beginning and the end tell the most.
            self.0.remove(MAX_ENTRIES / 2);
        }
        let times = repeated.map_or(1, |last| last.times.saturating_add(1));
        self.0.push(Entry {
            at: age.as_millis() as u64,
            what,
            times,
            call,
            detail: format!("{detail:.300}"),
        });
    }
}
