//! The state machines of a discrepancy and its compensations. Every change of status is made here.
//!
//! ```text
//! discrepancy    waiting ──▶ open ──▶ ignored          new evidence leads from the last two back to waiting
//!                   └─────────┴────────┴──▶ resolved
//!
//! compensation   proposed ──▶ approved ──▶ running ──▶ done
//!                    └──────▶ manual ──────────────────▶ ▲       failed goes back to approved, or on to done;
//!                                          running ──▶ failed    all but running can be rejected
//! ```
//!
//! A compensation belongs to one version of the evidence, and becomes obsolete with it. Only its worker ends a
//! running one, since only the worker can find out whether it took effect.

use std::time::Duration;

use evenkeel_compare::Kind;
use evenkeel_ops::{User, clipped};
use evenkeel_store::{Error, Result};
use jiff::Timestamp;

use crate::{
    Action, Compensation, CompensationStatus as C, Discrepancy, DiscrepancyStatus as D, Event, Evidence,
    Happened, Job, Json, Key, Stake, rule::Proposal,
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
    /// The run and its period, unless the key was only looked up.
    pub run: Option<(i64, Option<&'a str>)>,
}

impl Look<'_> {
    fn wait_ends(&self, finding: &Finding) -> Timestamp {
        let for_a_period =
            if finding.awaits.is_some() { self.job.period.longest() + LATE_BILL } else { Duration::ZERO };
        self.at.checked_add(self.job.grace.max(for_a_period)).unwrap_or(Timestamp::MAX)
    }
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
        let opens_at = look.wait_ends(&finding);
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

    /// Takes in a finding, unless a later look has been taken in.
    pub(crate) fn observe(&mut self, finding: Finding, look: Look<'_>) -> Result<()> {
        if look.at < self.discrepancy.checked_at {
            return Ok(());
        }
        let stored = &self.discrepancy;
        let same_text = stored.evidence == finding.evidence;
        match finding.kind {
            None => self.agree(&finding.evidence)?,
            Some(kind)
                if kind == stored.kind
                    && (same_text || stored.evidence.get()?.same_as(&finding.evidence.get()?)) => {}
            Some(kind) => self.change(kind, &finding, look)?,
        }
        let discrepancy = &mut self.discrepancy;
        if !same_text {
            (discrepancy.evidence, discrepancy.checked_at) = (finding.evidence, look.at);
            if let Some((run, period)) = look.run {
                (discrepancy.run, discrepancy.period) = (run, period.map(Into::into));
            }
        }
        if discrepancy.status == D::Waiting && discrepancy.opens_at <= look.at {
            let overdue = discrepancy.awaits.take().map(|period| format!("{period} had not been compared"));
            (discrepancy.status, discrepancy.doubt) = (D::Open, discrepancy.doubt.take().or(overdue.clone()));
            self.log(Happened::Opened, None, overdue.as_deref());
        }
        Ok(())
    }

    fn agree(&mut self, evidence: &Json<Evidence>) -> Result<()> {
        let (before, after) = (self.discrepancy.evidence.get()?, evidence.get()?);
        let periods =
            after.left.first().zip(after.right.first()).map(|(left, right)| (&left.period, &right.period));
        let across_periods = matches!(periods, Some((Some(left), Some(right))) if left != right);
        let (version, was_closed) = (self.discrepancy.version, self.discrepancy.status == D::Resolved);
        let made = self
            .compensations
            .iter_mut()
            .find(|it| it.version == version && it.status == C::Done && it.unconfirmed);
        if let Some(made) = made.filter(|_| !after.has_rows_of(&before)) {
            // SQL is confirmed only by a change on its own side. Another bill may make the sides agree too.
            let by_other_side = matches!(made.action.get()?, Action::Sql { on, .. } if !after.has_same_on(on.other(), &before));
            made.unconfirmed = was_closed || across_periods || by_other_side;
            self.needless = made.unconfirmed && periods.is_some();
        }
        let how = match periods {
            _ if self.needless => "the sides agree without the compensation, which may have to be undone",
            _ if was_closed => return Ok(()),
            _ if self.was_repaired() => "the sides agree after the compensation",
            None => "neither side has it any more",
            Some(_) if across_periods => "the sides booked it in different periods",
            Some(_) => "the sides agree",
        };
        (self.discrepancy.status, self.discrepancy.awaits) = (D::Resolved, None);
        self.log_replacing(Happened::Resolved, how);
        self.void(how);
        Ok(())
    }

    fn change(&mut self, kind: Kind, finding: &Finding, look: Look<'_>) -> Result<()> {
        let (after, reopened) =
            (finding.evidence.get()?, matches!(self.discrepancy.status, D::Resolved | D::Ignored));
        let note = if after.elsewhere { "the other side has it in another period" } else { kind.name() };
        self.log_replacing(if reopened { Happened::Reopened } else { Happened::Changed }, note);
        self.void("the evidence changed");

        let discrepancy = &mut self.discrepancy;
        (discrepancy.kind, discrepancy.stake) = (kind, finding.stake.clone());
        let awaited = std::mem::replace(&mut discrepancy.awaits, finding.awaits.clone());
        discrepancy.version += 1;
        if reopened || awaited != discrepancy.awaits {
            (discrepancy.status, discrepancy.opens_at) = (D::Waiting, look.wait_ends(finding));
        }
        Ok(())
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

    /// Whether the rules have anything to say now.
    pub(crate) fn wants_a_rule(&self) -> bool {
        self.discrepancy.status == D::Open
            && self.active().is_none_or(|active| active.status != C::Running && active.proposer.is_none())
            && self.current().all(|it| it.status != C::Done)
    }

    /// Makes what the rules give the active compensation. With a reason to `hold` it, it is not automatic.
    pub(crate) fn follow_rule(&mut self, proposal: Option<Proposal>, hold: Option<&str>) -> Result<()> {
        if self.active().map(|it| &it.digest) == proposal.as_ref().map(|it| &it.digest) {
            return Ok(());
        }
        self.void("the rules give another action now");
        let was_rejected =
            |new: &Proposal| self.current().any(|it| it.status == C::Rejected && it.digest == new.digest);
        let Some(proposal) = proposal.filter(|new| !was_rejected(new)) else { return Ok(()) };
        // Only SQL that was seen to mend its side shows, when the difference is back, that it is needed again.
        let is_sql = |it: &Compensation| matches!(it.action.get(), Ok(Action::Sql { .. }));
        let may_repeat = |it: &Compensation| it.unconfirmed || (it.status == C::Done && !is_sql(it));
        let earlier = || self.compensations.iter();
        let hold = (hold.or(self.discrepancy.doubt.as_deref()))
            .or(earlier()
                .any(|it| it.status == C::Rejected)
                .then_some("a person has rejected another for it"))
            .or((!proposal.repeatable && earlier().any(may_repeat))
                .then_some("an earlier compensation may have done the same"))
            .map(str::to_owned);
        self.add(proposal, None, None)?;
        hold.iter().for_each(|reason| self.hold(reason));
        Ok(())
    }

    /// Has an automatic compensation that has not begun wait for one approval.
    pub(crate) fn hold(&mut self, reason: &str) {
        self.update(|it| {
            if it.status == C::Approved && it.needed == 0 && it.attempts == 0 {
                (it.status, it.needed, it.note) =
                    (C::Proposed, 1, Some(format!("not automatic, since {reason}")));
            }
        });
    }

    fn add(&mut self, proposal: Proposal, proposer: Option<&User>, note: Option<&str>) -> Result<()> {
        let Discrepancy { id, job, key, version, stake, .. } = &self.discrepancy;
        self.compensations.push(Compensation {
            id: 0,
            job: job.clone(),
            discrepancy: *id,
            key: key.clone(),
            version: *version,
            status: if proposal.needed == 0 { cleared(&proposal.action) } else { C::Proposed },
            rule: proposal.rule,
            action: Json::of(&proposal.action)?,
            stake: stake.clone(),
            needed: proposal.needed.into(),
            approvers: Vec::new(),
            proposer: proposer.map(|user| user.name().into()),
            note: note.map(Into::into),
            attempts: 0,
            error: None,
            unconfirmed: false,
            idempotency_key: evenkeel_idgen::ulid().to_string(),
            created_at: self.now,
            updated_at: self.now,
            digest: proposal.digest,
        });
        Ok(())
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

    fn log_replacing(&mut self, what: Happened, note: &str) {
        let (note, evidence) = (Some(note.into()), Some(self.discrepancy.evidence.clone()));
        self.events.push(Event { at: self.now, what, actor: None, note, evidence });
    }
}

/// The status of a compensation that has its approvals.
fn cleared(action: &Action) -> C {
    if matches!(action, Action::Manual { .. }) { C::Manual } else { C::Approved }
}

/// What people do. Their roles are checked by the desk.
impl Case {
    fn expect(&self, id: i64, statuses: &[C], done: &str) -> Result<&Compensation> {
        let found = self.compensations.iter().find(|it| it.id == id);
        let found = found.ok_or_else(|| Error::Missing(format!("there is no compensation {id}")))?;
        if statuses.contains(&found.status) {
            return Ok(found);
        }
        let successor =
            self.active().filter(|it| it.id != id).map(|it| format!("; {} has taken its place", it.id));
        Err(Error::Conflict(format!(
            "compensation {id} is {}, so it cannot be {done}{}",
            found.status,
            successor.unwrap_or_default()
        )))
    }

    pub(crate) fn approve(&mut self, id: i64, by: &User, reason: Option<&str>) -> Result<()> {
        let (compensation, name) = (self.expect(id, &[C::Proposed], "approved")?, by.name());
        if compensation.proposer.as_deref() == Some(name) {
            return Err(Error::Denied(format!(
                "{name} proposed compensation {id}, so someone else must approve it"
            )));
        }
        if compensation.approvers.iter().any(|approver| approver == name) {
            return Err(Error::Conflict(format!(
                "{name} has approved compensation {id} already; it needs someone else"
            )));
        }
        let enough = compensation.approvers.len() as i64 + 1 >= compensation.needed;
        let status = if enough { cleared(&compensation.action.get()?) } else { C::Proposed };
        self.update(|it| it.approvers.push(name.into()));
        self.end(status, Happened::Approved, Some(by), reason);
        Ok(())
    }

    pub(crate) fn reject(&mut self, id: i64, by: &User, reason: &str) -> Result<()> {
        self.expect(id, &[C::Proposed, C::Approved, C::Manual, C::Failed], "rejected")?;
        self.end(C::Rejected, Happened::Rejected, Some(by), Some(reason));
        Ok(())
    }

    pub(crate) fn complete(&mut self, id: i64, by: &User, note: Option<&str>) -> Result<()> {
        self.expect(id, &[C::Manual, C::Failed], "completed")?;
        self.update(|it| it.unconfirmed = true);
        self.end(C::Done, Happened::Done, Some(by), note);
        Ok(())
    }

    pub(crate) fn retry(&mut self, id: i64, by: &User) -> Result<()> {
        self.expect(id, &[C::Failed], "retried")?;
        self.update(|it| it.attempts = 0);
        self.end(C::Approved, Happened::Retried, Some(by), None);
        Ok(())
    }

    /// Fails unless a person can decide about it, on the version that they saw.
    pub(crate) fn expect_undecided(&self, seen: Option<i64>) -> Result<()> {
        let Discrepancy { id, status, version, .. } = self.discrepancy;
        let obstacle = match self.active() {
            _ if !matches!(status, D::Waiting | D::Open) => format!("is {status} already"),
            _ if seen.is_some_and(|seen| seen != version) => "has new evidence; look at it again".into(),
            Some(active) if active.status == C::Running => {
                format!("is being repaired by compensation {}", active.id)
            }
            _ => return Ok(()),
        };
        Err(Error::Conflict(format!("discrepancy {id} {obstacle}")))
    }

    /// Puts a person's proposal in place of the active compensation.
    pub(crate) fn propose(&mut self, proposal: Proposal, by: &User, reason: &str) -> Result<()> {
        self.void(&format!("{} proposed another", by.name()));
        self.add(Proposal { needed: proposal.needed.max(1), ..proposal }, Some(by), Some(reason))
    }

    pub(crate) fn ignore(&mut self, by: Option<&User>, reason: Option<&str>) {
        (self.discrepancy.status, self.discrepancy.awaits) = (D::Ignored, None);
        self.discrepancy.doubt = Some("people once chose to ignore it".into());
        self.log(Happened::Ignored, by, reason);
        self.void("the discrepancy is ignored");
    }
}

/// What a worker does to the active compensation.
impl Case {
    /// From here on it may have taken effect.
    pub(crate) fn begin(&mut self) {
        self.update(|it| {
            (it.status, it.attempts, it.unconfirmed, it.error) = (C::Running, it.attempts + 1, true, None)
        });
    }

    pub(crate) fn succeed(&mut self) {
        self.update(|it| (it.unconfirmed, it.error) = (true, None));
        self.end(C::Done, Happened::Done, None, None);
    }

    /// The worker has seen that no attempt so far has taken effect.
    pub(crate) fn rule_out_effect(&mut self) {
        self.update(|it| it.unconfirmed = false);
    }

    /// Records a failure. An attempt that met an outage is given back.
    pub(crate) fn stumble(&mut self, error: &Error, attempts: i64) {
        self.update(|it| (it.attempts, it.error) = (it.attempts + attempts, Some(clipped(error))));
    }

    pub(crate) fn park(&mut self) {
        let error = self.active().and_then(|it| it.error.clone());
        self.end(C::Failed, Happened::Parked, None, error.as_deref());
    }

    pub(crate) fn abandon(&mut self, why: &str) {
        self.end(C::Obsolete, Happened::Voided, None, Some(why));
    }

    pub(crate) fn write_off(&mut self) {
        let reason = self.active().and_then(|it| it.note.clone());
        self.end(C::Done, Happened::Done, None, None);
        self.ignore(None, reason.as_deref());
    }

    /// Closes the discrepancy although its sides will never agree, as after the refund of a double charge.
    pub(crate) fn settle(&mut self) {
        self.discrepancy.status = D::Resolved;
        self.log(Happened::Resolved, None, Some("settled by the compensation"));
    }
}
