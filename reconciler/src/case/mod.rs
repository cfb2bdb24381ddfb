//! The state machines of a discrepancy and its compensations. Every change of status is made here.
//!
//! ```text
//! discrepancy    waiting ──▶ open ──▶ ignored          new evidence leads from the last two back to waiting,
//!                   └─────────┴────────┴──▶ resolved    and a person from ignored back to open
//!
//! compensation   proposed ──▶ approved ──▶ running ──▶ done
//!                    └──────▶ manual ──────────────────▶ ▲       failed goes back to approved, or on to done;
//!                                          running ──▶ failed    all but running can be rejected
//! ```
//!
//! A compensation belongs to one version of the evidence, and becomes obsolete with it. Only its worker ends a
//! running one, since only the worker can find out whether it took effect.

mod attempts;
mod decisions;
mod observe;
mod rules;

use std::time::Duration;

use evenkeel_compare::{Kind, Layout};
use evenkeel_ops::User;
use jiff::Timestamp;
pub(crate) use rules::Grounds;

use crate::{
    Compensation, CompensationStatus as C, Discrepancy, DiscrepancyStatus as D, Event, Evidence, Happened,
    Job, Json, Key, Stake,
};

/// How long after its end a period that is awaited may take, as over a weekend.
const LATE_BILL: Duration = Duration::from_secs(3 * 86_400);

/// What a look at both sides gave.
#[derive(Clone, Debug)]
pub(crate) struct Finding {
    /// `None` if they agree.
    pub kind: Option<Kind>,
    pub evidence: Json<Evidence>,
    pub stake: Stake,
    /// The period, not yet compared, that may have the missing row.
    pub awaits: Option<String>,
}

/// The circumstances of a look.
#[derive(Clone, Copy)]
pub(crate) struct Look<'a> {
    /// When it began.
    pub at: Timestamp,
    pub job: &'a Job,
    pub layout: &'a Layout,
    /// The run and its period, unless the key was only looked up.
    pub run: Option<(i64, Option<&'a str>)>,
}

/// When a discrepancy opens that begins to wait now: for its grace period, or also for a period to be compared.
fn wait_ends(job: &Job, now: Timestamp, awaits_period: bool) -> Timestamp {
    let for_a_period = if awaits_period { job.period.longest() + LATE_BILL } else { Duration::ZERO };
    now.checked_add(job.grace.max(for_a_period)).unwrap_or(Timestamp::MAX)
}

/// A discrepancy with its compensations, oldest first.
#[derive(Debug)]
pub(crate) struct Case {
    pub discrepancy: Discrepancy,
    pub compensations: Vec<Compensation>,
    /// Both as they were loaded, so that only changes are written. `None` if the case is new.
    pub stored: Option<Box<(Discrepancy, Vec<Compensation>)>>,
    pub events: Vec<Event>,
    pub now: Timestamp,
    /// The sides have just turned out to agree without the compensation that was made.
    pub needless: bool,
}

impl Case {
    /// A new one, unless the sides agree.
    pub(crate) fn found(
        job: &str,
        key: Key,
        hash: i64,
        finding: Finding,
        look: Look<'_>,
        now: Timestamp,
    ) -> Option<Self> {
        let opens_at = wait_ends(look.job, look.at, finding.awaits.is_some());
        let (Finding { kind, evidence, stake, awaits }, (run, period)) = (finding, look.run?);
        let discrepancy = Discrepancy {
            id: 0,
            job: job.into(),
            kind: kind?,
            key,
            status: if opens_at == look.at { D::Open } else { D::Waiting },
            period: period.map(Into::into),
            stake,
            evidence,
            version: 1,
            run,
            assignee: None,
            created_at: now,
            opens_at,
            awaits,
            doubt: None,
            checked_at: look.at,
            hash,
        };
        Some(Self {
            discrepancy,
            compensations: Vec::new(),
            stored: None,
            events: Vec::new(),
            now,
            needless: false,
        })
    }

    /// The period that it has waited for has been compared.
    pub(crate) fn stop_awaiting(&mut self, grace: Duration) {
        let opens_at = self.now.checked_add(grace).unwrap_or(Timestamp::MAX);
        (self.discrepancy.awaits, self.discrepancy.opens_at) = (None, opens_at);
    }

    /// Whether a compensation has, or may have, acted on the present evidence.
    pub(crate) fn was_repaired(&self) -> bool {
        self.current().any(|it| it.status == C::Done || it.unconfirmed)
    }

    /// The compensations for the present evidence.
    pub(crate) fn current(&self) -> impl Iterator<Item = &Compensation> {
        self.compensations.iter().filter(|it| it.version == self.discrepancy.version)
    }

    /// The one that may still take effect, which is always the latest.
    pub(crate) fn active(&self) -> Option<&Compensation> {
        self.compensations.last().filter(|it| it.status.is_active())
    }

    fn update(&mut self, change: impl FnOnce(&mut Compensation)) {
        self.compensations.last_mut().filter(|it| it.status.is_active()).into_iter().next().map(change);
    }

    fn void(&mut self, why: &str) {
        if self.active().is_some_and(|active| active.status != C::Running) {
            self.abandon(why);
        }
    }

    fn end(&mut self, status: C, what: Happened, by: Option<&User>, note: Option<&str>) {
        let Some(Compensation { rule, .. }) = self.active() else { return };
        let note = note.map_or_else(|| rule.clone(), |note| format!("{rule}: {note}"));
        self.update(|it| it.status = status);
        self.log(what, by, Some(&note));
    }

    pub(crate) fn log(&mut self, what: Happened, by: Option<&User>, note: Option<&str>) {
        let (actor, note) = (by.map(|user| user.name().into()), note.map(Into::into));
        self.events.push(Event { at: self.now, what, actor, note, evidence: None });
    }

    /// Logs an event that ends the present evidence, which it keeps.
    fn log_replacing(&mut self, what: Happened, by: Option<&User>, note: &str) {
        let (actor, evidence) = (by.map(|user| user.name().into()), Some(self.discrepancy.evidence.clone()));
        self.events.push(Event { at: self.now, what, actor, note: Some(note.into()), evidence });
    }
}
