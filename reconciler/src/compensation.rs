//! One exact action on one version of a discrepancy's evidence.

use evenkeel_compare::Hand;
use evenkeel_store::named;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use self::CompensationStatus as C;
use crate::{EarlierRepair, Json, Key, Stake};

named! {
    /// Where a compensation stands.
    pub enum CompensationStatus {
        /// It waits for approvals.
        Proposed = "proposed",
        /// It waits for a worker, also between attempts that are known to have had no effect.
        Approved = "approved",
        /// A worker has begun it, and it may have taken effect.
        Running = "running",
        /// It waits for a person to do it.
        Manual = "manual",
        /// It has taken effect.
        Done = "done",
        /// It is parked, until a person retries, completes or rejects it.
        Failed = "failed",
        /// A person turned it down.
        Rejected = "rejected",
        /// The evidence or the action changed first.
        Obsolete = "obsolete",
    }
}

impl CompensationStatus {
    /// Whether it may still take effect. A discrepancy has at most one such.
    pub fn is_active(self) -> bool {
        !matches!(self, Self::Done | Self::Rejected | Self::Obsolete)
    }
}

/// A repair that a rule or a person has proposed. Its action never changes; another takes its place instead.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Compensation {
    /// Its number.
    pub id: i64,
    /// Its discrepancy's job.
    pub job: String,
    /// Its discrepancy's number.
    pub discrepancy: i64,
    /// Its discrepancy's key.
    pub key: Key,
    /// The version of the evidence that it answers.
    pub version: i64,
    /// Where it stands.
    pub status: CompensationStatus,
    /// The rule that gave the action.
    pub rule: String,
    /// What it does.
    pub action: Json<Action>,
    /// The money in doubt.
    #[serde(flatten)]
    pub stake: Stake,
    /// How many people must approve it.
    pub needed: i64,
    /// Who has.
    pub approvers: Vec<String>,
    /// Who proposed it, unless its rule did.
    pub proposer: Option<String>,
    /// Why they did, or why it is not automatic.
    pub note: Option<String>,
    /// How often it has been tried.
    pub attempts: i64,
    /// Why it last failed.
    pub error: Option<String>,
    /// It may have taken effect, and the sides have not shown that yet.
    pub unconfirmed: bool,
    /// Derived from the record and the action, and the same in every attempt: a call's `Idempotency-Key`, a message's id.
    pub idempotency_key: String,
    /// When it was proposed.
    pub created_at: Timestamp,
    /// When it last changed.
    pub updated_at: Timestamp,
    /// While it may still take effect, the record's latest other repairs that have, or may have.
    pub earlier: Vec<EarlierRepair>,
    /// Of all that approvers agree to, including what the action does not show.
    #[serde(skip)]
    pub(crate) digest: String,
}

impl Compensation {
    /// Whether it needs nobody, and has had no effect so far.
    pub(crate) fn is_automatic(&self) -> bool {
        self.needed == 0 && !self.unconfirmed && matches!(self.status, C::Approved | C::Manual)
    }

    /// Whether it has moved money, may have, or is cleared to.
    pub(crate) fn may_take_effect(&self) -> bool {
        let is_cleared = matches!(self.status, C::Approved | C::Running | C::Manual | C::Done);
        (is_cleared || self.unconfirmed) && !matches!(self.action.get(), Ok(Action::WriteOff))
    }

    /// Whether a person may make it, with no worker to look at the sides first.
    pub(crate) fn is_for_a_person(&self) -> bool {
        matches!(self.status, C::Manual | C::Failed) || (self.status == C::Proposed && self.is_manual())
    }

    /// Whether a person may have been told to make it before it became obsolete.
    pub(crate) fn was_withdrawn_task(&self) -> bool {
        let was_cleared = self.approvers.len() as i64 >= self.needed;
        self.status == C::Obsolete && was_cleared && (self.is_manual() || self.error.is_some())
    }

    fn is_manual(&self) -> bool {
        matches!(self.action.get(), Ok(Action::Manual { .. }))
    }
}

/// What a compensation does, with every value filled in. It holds no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Runs a statement on a side's database.
    Sql {
        /// The side.
        on: Hand,
        /// The statement.
        statement: String,
        /// The name and the value of each parameter.
        args: Vec<(String, Option<String>)>,
        /// How many rows it must change, unless any number will do.
        expect_rows: Option<u64>,
    },
    /// Enqueues a message in the outbox.
    Publish {
        /// Its topic.
        topic: String,
        /// Its key.
        key: String,
        /// Its event type.
        event_type: Option<String>,
        /// Its payload.
        payload: serde_json::Value,
    },
    /// Calls an endpoint.
    Http {
        /// The method.
        method: String,
        /// The URL, without a login or the query's constant values.
        url: String,
        /// The body.
        body: Option<serde_json::Value>,
    },
    /// Calls the service's own function.
    Function,
    /// Is left to a person.
    Manual {
        /// What they should do.
        instructions: String,
    },
    /// Accepts the difference as it is.
    WriteOff,
}
