//! A transaction, as callers and people see it.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_store::Seen;
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Happening, Mode, Op, Phase, Status,
    plan::{Calls, Publication},
    record::Record,
    timeline::Entry,
};

/// A transaction at one moment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Transaction {
    /// Its id.
    pub id: String,
    /// Its kind.
    pub mode: Mode,
    /// Where it stands.
    pub status: Status,
    /// How far it has come.
    pub phase: Phase,
    /// The name of the coordinator that drives it.
    pub coordinator: String,
    /// Why it aborts, if it does.
    pub reason: Option<String>,
    /// Why its present call has not succeeded.
    pub error: Option<String>,
    /// When it started.
    pub created_at: Timestamp,
    /// The fingerprint of where it stands, for [`Transactions::expecting`](crate::Transactions::expecting).
    pub seen: Seen,
    /// The steps, counted from 1, that may have started and have no compensation. An abort leaves them in effect.
    pub irreversible: Vec<usize>,
    /// Its steps, then the topics that it publishes to.
    pub steps: Vec<StepView>,
    /// What has happened, oldest first.
    pub timeline: Vec<Moment>,
}

/// A step of a [`Transaction`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepView {
    /// Whom it calls for what. URLs are shown without their query, which may hold a secret.
    #[serde(flatten)]
    pub targets: BTreeMap<Op, String>,
    /// The topic that it publishes to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    /// The name under which to prepare this branch of an [`Xa`](crate::Xa), in the answer to its start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xid: Option<String>,
    /// The JSON that it sends, as it was written.
    pub payload: String,
}

/// An entry of a [`Transaction`]'s timeline.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Moment {
    /// When it last happened.
    pub at: Timestamp,
    /// What.
    pub what: Happening,
    /// How often in a row.
    pub times: u32,
    /// To which step, counted from 1.
    pub step: Option<usize>,
    /// In which call.
    pub op: Option<Op>,
    /// The answer's text, or who did it and why.
    pub note: String,
}

impl From<Record> for Transaction {
    fn from(record: Record) -> Self {
        let seen = record.seen();
        let Record { plan, coordinator, progress, created_at, .. } = record;
        let shown = |target: &String| target.split('?').next().unwrap_or_default().to_owned();
        let step = |Calls { targets, payload }: &Calls| StepView {
            targets: targets.iter().map(|(op, target)| (*op, shown(target))).collect(),
            topic: None,
            xid: None,
            payload: payload.0.get().into(),
        };
        let publication = |Publication { topic, payload, .. }: &Publication| StepView {
            targets: BTreeMap::new(),
            topic: Some(topic.clone()),
            xid: None,
            payload: payload.0.get().into(),
        };
        let moment = |Entry { at, what, times, call, detail }| Moment {
            at: created_at.checked_add(Duration::from_millis(at)).unwrap_or(created_at),
            what,
            times,
            step: call.and_then(|call| Some(call.step? + 1)),
            op: call.map(|call| call.op),
            note: detail,
        };
        Self {
            id: plan.id.clone(),
            mode: plan.mode,
            status: progress.status(),
            phase: progress.phase,
            coordinator: coordinator.to_string(),
            error: progress.error().map(Into::into),
            irreversible: progress.irreversible(&plan).map(|step| step + 1).collect(),
            reason: progress.reason,
            created_at,
            seen,
            steps: plan.steps.iter().map(step).chain(plan.publish.iter().map(publication)).collect(),
            timeline: progress.timeline.0.into_iter().map(moment).collect(),
        }
    }
}
