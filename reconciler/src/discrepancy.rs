//! A key on which the sides have disagreed, and its timeline.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use evenkeel_compare::{Kind, Layout};
use evenkeel_store::{Result, named};
use jiff::Timestamp;
use serde::{Serialize, Serializer, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::{Evidence, Stake};

named! {
    /// Where a discrepancy stands.
    pub enum DiscrepancyStatus {
        /// It may yet close by itself: its grace period runs, or the next period has not been compared.
        Waiting = "waiting",
        /// It needs a repair or a decision.
        Open = "open",
        /// The sides agree, or a compensation has settled it.
        Resolved = "resolved",
        /// People have accepted it as it is.
        Ignored = "ignored",
    }
}

/// One key of one job, across runs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Discrepancy {
    /// Its number.
    pub id: i64,
    /// Its job.
    pub job: String,
    /// How the sides disagree, or last did.
    pub kind: Kind,
    /// Its key.
    pub key: Key,
    /// Where it stands.
    pub status: DiscrepancyStatus,
    /// The period whose run gave the evidence.
    pub period: Option<String>,
    /// The money in doubt.
    #[serde(flatten)]
    pub stake: Stake,
    /// What the sides had at the last look.
    pub evidence: Json<Evidence>,
    /// Raised whenever the evidence changes.
    pub version: i64,
    /// The run that gave the evidence.
    pub run: i64,
    /// Who looks after it.
    pub assignee: Option<String>,
    /// When it was first found.
    pub created_at: Timestamp,
    /// When its wait ends or ended.
    pub opens_at: Timestamp,
    /// The period that may have the missing row. Once that is compared, the wait is only the grace period.
    pub awaits: Option<String>,
    /// Why none of its compensations is automatic.
    pub doubt: Option<String>,
    /// When the sides were read for the evidence.
    pub checked_at: Timestamp,
    #[serde(skip)]
    pub(crate) hash: i64,
}

/// A value that stays JSON text until it is needed, since a run may handle millions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Json<T> {
    pub(crate) text: String,
    value: PhantomData<fn() -> T>,
}

impl<T: Serialize + DeserializeOwned> Json<T> {
    /// The value.
    pub fn get(&self) -> Result<T> {
        Ok(serde_json::from_str(&self.text)?)
    }

    pub(crate) fn of(value: &T) -> Result<Self> {
        Ok(Self::written(serde_json::to_string(value)?))
    }

    pub(crate) fn written(text: String) -> Self {
        Self { text, value: PhantomData }
    }
}

impl<T> Serialize for Json<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let raw: &RawValue = serde_json::from_str(&self.text).map_err(serde::ser::Error::custom)?;
        raw.serialize(to)
    }
}

/// A key's fields and their values. It prints as `id=7`.
pub type Key = Json<BTreeMap<String, Option<String>>>;

impl Key {
    /// The values, in the order of the key's fields.
    pub(crate) fn values(&self, layout: &Layout) -> Result<Vec<Option<String>>> {
        let mut values = self.get()?;
        Ok(layout.key.iter().map(|slot| values.remove(&slot.name).flatten()).collect())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ok(values) = self.get() else { return f.write_str(&self.text) };
        let fields =
            values.iter().map(|(name, value)| format!("{name}={}", value.as_deref().unwrap_or("NULL")));
        f.write_str(&fields.collect::<Vec<_>>().join(" "))
    }
}

/// What a discrepancy is indexed by. It is stored, so it must never change. Equal hashes may be different keys.
pub(crate) fn key_hash(job_seed: u64, values_joined_by_commas: &str) -> i64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(values_joined_by_commas.as_bytes(), job_seed).cast_signed()
}

pub(crate) fn job_seed(job: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(job.as_bytes())
}

named! {
    /// What can happen to a discrepancy.
    pub enum Happened {
        /// A run found it.
        Found = "found",
        /// Its wait ended.
        Opened = "opened",
        /// Its evidence changed.
        Changed = "changed",
        /// It closed.
        Resolved = "resolved",
        /// The difference came back.
        Reopened = "reopened",
        /// It was accepted as it is.
        Ignored = "ignored",
        /// A person commented.
        Commented = "commented",
        /// It was given to a person, or taken from one.
        Assigned = "assigned",
        /// A compensation was proposed.
        Proposed = "proposed",
        /// A person approved it.
        Approved = "approved",
        /// A person rejected it.
        Rejected = "rejected",
        /// It lost its ground, and its approvals.
        Voided = "voided",
        /// It failed, and waits for a person.
        Parked = "parked",
        /// A person had it tried again.
        Retried = "retried",
        /// It took effect.
        Done = "done",
    }
}

/// An entry of a timeline.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Event {
    /// When.
    pub at: Timestamp,
    /// What.
    pub what: Happened,
    /// Who, unless it was evenkeel.
    pub actor: Option<String>,
    /// The details, the reason or the comment.
    pub note: Option<String>,
    /// The evidence that it replaced.
    pub evidence: Option<Json<Evidence>>,
}
