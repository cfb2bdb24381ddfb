//! What a new look at both sides does to a case.

use evenkeel_compare::{Hand, Kind};
use evenkeel_store::Result;

use super::{Case, Finding, Look, wait_ends};
use crate::{
    Action, Compensation, CompensationStatus as C, DiscrepancyStatus as D, Evidence, Happened, Json,
};

impl Case {
    /// Takes in a finding, unless a later look has been taken in.
    pub(crate) fn observe(&mut self, finding: Finding, look: Look<'_>) -> Result<()> {
        if look.at < self.discrepancy.checked_at {
            return Ok(());
        }
        let same_text = self.discrepancy.evidence == finding.evidence;
        let is_known = finding.kind == Some(self.discrepancy.kind) && !self.has_wrong_stake(&finding);
        if !(is_known && same_text) {
            let (before, after) = (self.discrepancy.evidence.get()?, finding.evidence.get()?);
            match finding.kind {
                None => self.agree(&before, &after, look)?,
                Some(_) if is_known && before.same_as(&after) => {}
                Some(kind) => match self.settling(kind, &before, &after, look)?.map(|it| it.status) {
                    Some(C::Done) => self.stay_settled(&finding),
                    // Its worker is about to say whether that was the compensation's doing.
                    Some(C::Running) if look.run.is_some() && !has_new_file_rows(&before, &after, look) => {
                        return Ok(());
                    }
                    _ => self.change(kind, &finding, &before, &after, look)?,
                },
            }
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

    /// Whether nothing has been decided about it yet, and its stored stake is not the one that its rows give.
    fn has_wrong_stake(&self, finding: &Finding) -> bool {
        matches!(self.discrepancy.status, D::Waiting | D::Open)
            && !self.was_repaired()
            && self.discrepancy.stake != finding.stake
    }

    /// The compensation that has acted on the present evidence, and that the sides have not yet confirmed.
    fn made(&mut self) -> Option<&mut Compensation> {
        let version = self.discrepancy.version;
        self.compensations
            .iter_mut()
            .find(|it| it.version == version && it.status == C::Done && it.unconfirmed)
    }

    /// The compensation that `settles` this difference, if the change leaves the money as that found it. A service
    /// that makes a refund marks its record, and may clear its amount.
    fn settling(
        &self,
        kind: Kind,
        before: &Evidence,
        after: &Evidence,
        look: Look<'_>,
    ) -> Result<Option<&Compensation>> {
        let Some(last) = self.current().last().filter(|it| settles(it, look)) else { return Ok(None) };
        let (layout, key) = (look.layout, self.discrepancy.key.get()?);
        let is_same_difference = kind == self.discrepancy.kind
            && (kind != Kind::Mismatch || !before.fields.is_empty())
            && before.elsewhere == after.elsewhere
            && Hand::BOTH.into_iter().all(|hand| before.rows(hand).len() == after.rows(hand).len())
            && layout.currency.iter().all(|field| before.values(field) == after.values(field));
        // Where the amount is not known, any number may be it.
        let numbers = layout.fields.iter().filter(|slot| slot.types[0].is_number()).map(|slot| &slot.name);
        let amounts: Vec<_> = layout.amount.as_ref().map_or_else(|| numbers.collect(), |amount| vec![amount]);
        let keeps_its_gap = |field: &&String| {
            let gap = after.gap(field, &key);
            gap == before.gap(field, &key)
                || (gap.is_some_and(|gap| gap.is_zero()) && !has_new_file_rows(before, after, look))
        };
        Ok(Some(last).filter(|_| is_same_difference && amounts.iter().all(keeps_its_gap)))
    }

    fn stay_settled(&mut self, finding: &Finding) {
        self.log_replacing(
            Happened::Resolved,
            None,
            "settled by the compensation; the record has changed since",
        );
        self.discrepancy.status = D::Resolved;
        self.discrepancy.stake = finding.stake.clone();
    }

    fn agree(&mut self, before: &Evidence, after: &Evidence, look: Look<'_>) -> Result<()> {
        let periods =
            after.left.first().zip(after.right.first()).map(|(left, right)| (&left.period, &right.period));
        let across_periods = matches!(periods, Some((Some(left), Some(right))) if left != right);
        let was_closed = self.discrepancy.status == D::Resolved;
        if let Some(made) = self.made().filter(|_| !after.has_rows_of(before)) {
            // SQL is confirmed only by a change on its own side. Another bill may make the sides agree too.
            let by_other_side = matches!(made.action.get()?, Action::Sql { on, .. } if !after.has_same_on(on.other(), before));
            // A refund does not change the bill that it answers.
            let by_new_bill = settles(made, look) && has_new_file_rows(before, after, look);
            made.unconfirmed = was_closed || across_periods || by_other_side || by_new_bill;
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
        self.resolve(how);
        Ok(())
    }

    /// Closes it because its period has been compared under another key, which has its own discrepancies.
    pub(crate) fn retire(&mut self) -> Result<()> {
        self.resolve("the job has another key now");
        // Should the old key come back, the same rows are news again.
        self.discrepancy.evidence = Json::of(&Evidence::default())?;
        Ok(())
    }

    fn resolve(&mut self, how: &str) {
        (self.discrepancy.status, self.discrepancy.awaits) = (D::Resolved, None);
        self.log_replacing(Happened::Resolved, None, how);
        self.void(how);
    }

    fn change(
        &mut self,
        kind: Kind,
        finding: &Finding,
        before: &Evidence,
        after: &Evidence,
        look: Look<'_>,
    ) -> Result<()> {
        // SQL that has mended what its rule is for is confirmed, although something else still differs.
        if let Some(made) = self.made()
            && let Action::Sql { on, .. } = made.action.get()?
            && after.has_same_on(on.other(), before)
            && look.job.rule_named(&made.rule).is_some_and(|rule| rule.has_mended(kind, after, look.layout))
        {
            made.unconfirmed = false;
        }
        let reopened = matches!(self.discrepancy.status, D::Resolved | D::Ignored);
        let note = if after.elsewhere { "the other side has it in another period" } else { kind.name() };
        self.log_replacing(if reopened { Happened::Reopened } else { Happened::Changed }, None, note);
        self.void("the evidence changed");

        let discrepancy = &mut self.discrepancy;
        (discrepancy.kind, discrepancy.stake) = (kind, finding.stake.clone());
        let awaited = std::mem::replace(&mut discrepancy.awaits, finding.awaits.clone());
        discrepancy.version += 1;
        if reopened || awaited != discrepancy.awaits {
            discrepancy.status = D::Waiting;
            discrepancy.opens_at = wait_ends(look.job, look.at, finding.awaits.is_some());
        }
        Ok(())
    }
}

fn settles(compensation: &Compensation, look: Look<'_>) -> bool {
    look.job.rule_named(&compensation.rule).is_some_and(|rule| rule.settles)
}

/// Whether the change is in a file, which no compensation can have caused.
fn has_new_file_rows(before: &Evidence, after: &Evidence, look: Look<'_>) -> bool {
    Hand::BOTH.into_iter().any(|hand| look.job.feed(hand).is_file() && !after.has_same_on(hand, before))
}
