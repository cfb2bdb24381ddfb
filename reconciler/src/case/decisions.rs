//! What people do to a case. Their roles are checked by the desk.

use evenkeel_ops::User;
use evenkeel_store::{Error, Result};

use super::{Case, rules::cleared};
use crate::{
    Compensation, CompensationStatus as C, Discrepancy, DiscrepancyStatus as D, Happened, history::History,
    rule::Proposal,
};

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
        if let Some(needless) =
            self.compensations.iter_mut().find(|it| it.id == id && it.was_withdrawn_task())
        {
            // They may have paid before they could know. That is recorded, although it completes nothing.
            needless.unconfirmed = true;
            self.needless = true;
            let report = format!("says that compensation {id} was made, although it is obsolete");
            self.log(
                Happened::Commented,
                Some(by),
                Some(&note.map_or(report.clone(), |note| format!("{report}: {note}"))),
            );
            return Ok(());
        }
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
        let needed =
            self.active().map_or(0, |it| it.needed.try_into().unwrap_or(u8::MAX)).max(proposal.needed);
        self.void(&format!("{} proposed another", by.name()));
        self.add(&Proposal { needed: needed.max(1), ..proposal }, Some(by), Some(reason), &History::default())
    }

    pub(crate) fn ignore(&mut self, by: Option<&User>, reason: Option<&str>) {
        (self.discrepancy.status, self.discrepancy.awaits) = (D::Ignored, None);
        self.discrepancy.doubt = Some("people once chose to ignore it".into());
        self.log(Happened::Ignored, by, reason);
        self.void("the discrepancy is ignored");
    }

    /// Takes back ignoring it, or its write-off.
    pub(crate) fn reopen(&mut self, by: &User, reason: &str) -> Result<()> {
        let Discrepancy { id, status, .. } = self.discrepancy;
        if status != D::Ignored {
            return Err(Error::Conflict(format!(
                "discrepancy {id} is {status}, and only an ignored one can be reopened"
            )));
        }
        self.log_replacing(Happened::Reopened, Some(by), reason);
        // A new version, since its compensations so far were made or turned down on the way to ignoring it.
        self.discrepancy.version += 1;
        self.discrepancy.status = D::Open;
        self.discrepancy.opens_at = self.discrepancy.opens_at.min(self.now);
        Ok(())
    }
}
