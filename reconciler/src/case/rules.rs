//! Gives a case the compensation that the rules have for it, and decides whether that may go ahead without people.

use evenkeel_compare::Layout;
use evenkeel_ops::User;
use evenkeel_store::Result;

use super::{Case, wait_ends};
use crate::{
    Action, Compensation, CompensationStatus as C, Discrepancy, DiscrepancyStatus as D, Happened, Job, Json,
    history::History,
    proof::{Proof, Verdict},
    rule::{Facts, Proposal},
    run::Basis,
};

/// All that the rules are followed on, beside the case itself.
#[derive(Clone, Copy)]
pub(crate) struct Grounds<'a> {
    pub job: &'a Job,
    pub layout: &'a Layout,
    pub proof: &'a Proof,
    pub history: &'a History,
    /// What speaks against the run or the look that gave the evidence.
    pub doubt: Option<&'a str>,
    /// Whether to show what a rule would do once the periods around have been compared, for a dry run.
    pub looks_ahead: bool,
}

/// The status of a compensation that has its approvals.
pub(super) fn cleared(action: &Action) -> C {
    if matches!(action, Action::Manual { .. }) { C::Manual } else { C::Approved }
}

fn unread(period: &str) -> String {
    format!("{period} has not been compared, and may have the row")
}

fn warning(doubt: String) -> String {
    format!("check it first, since {doubt}")
}

impl Case {
    /// Makes what the rules give the active compensation. One that needs nobody waits for its proof, and any doubt
    /// turns it into a proposal. This is asked again before it runs, since a doubt can arise at any time.
    pub(crate) fn follow_rules(&mut self, grounds: Grounds<'_>) -> Result<()> {
        let Grounds { job, layout, history, .. } = grounds;
        if !self.wants_a_rule() {
            return Ok(());
        }
        let (mut proposal, mut verdict) = (None, Verdict::Proven);
        if job.compensations.iter().any(|rule| rule.suits(self.discrepancy.kind)) {
            let facts = Facts::new(&self.discrepancy, layout)?;
            proposal = job.propose(&facts)?;
            verdict = grounds.proof.verdict(job, &self.discrepancy, &facts.evidence);
        }
        let is_new = self.active().map(|it| &it.digest) != proposal.as_ref().map(|it| &it.digest);
        if is_new {
            self.void("the rules give another action now");
        }
        let was_rejected =
            |new: &Proposal| self.current().any(|it| it.status == C::Rejected && it.digest == new.digest);
        let Some(proposal) = proposal.filter(|new| !is_new || !was_rejected(new)) else { return Ok(()) };

        let awaited = verdict.awaited().filter(|_| !grounds.looks_ahead);
        let doubt = self.doubt(&proposal, grounds.doubt, layout, &verdict, history);
        if is_new {
            if let (0, None, Some(period)) = (proposal.needed, &doubt, awaited) {
                self.wait_for(period, job);
                return Ok(());
            }
            self.add(&proposal, None, None, history)?;
        }
        // A task that people have been given is not taken back only because its periods are no longer remembered.
        let is_given = self.active().is_some_and(|it| it.status == C::Manual);
        let unread = awaited.filter(|_| !is_given).map(unread);
        let clash = self.active().and_then(|it| history.clash(it));
        let clash = clash.map(|it| format!("compensation {} of the job {} looks the same", it.id, it.job));
        match (doubt.or(clash).or(unread), proposal.needed) {
            (Some(doubt), 0) => self.hold(&doubt),
            (None, 0) => {}
            (doubt, _) => self.warn_approvers(doubt),
        }
        Ok(())
    }

    /// What an approver should know of a compensation that a person proposes.
    pub(crate) fn warning(
        &self,
        proposal: &Proposal,
        basis: &Basis,
        verdict: &Verdict,
        history: &History,
    ) -> Option<String> {
        let doubt = self.doubt(proposal, basis.doubt(), &basis.layout, verdict, history);
        doubt.or(verdict.awaited().map(unread)).map(warning)
    }

    /// The weightiest reason not to make this repair. `given` is what speaks against the run or the look.
    fn doubt(
        &self,
        proposal: &Proposal,
        given: Option<&str>,
        layout: &Layout,
        verdict: &Verdict,
        history: &History,
    ) -> Option<String> {
        let is_unknown = layout.amount.is_some() && self.discrepancy.stake.amount.is_none();
        let doubt = given.or(self.discrepancy.doubt.as_deref()).or(verdict.doubt());
        let doubt = doubt.or(is_unknown.then_some("its amount is not known"));
        doubt.map(String::from).or_else(|| self.doubt_from_history(proposal, history))
    }

    fn wants_a_rule(&self) -> bool {
        self.discrepancy.status == D::Open
            && self.active().is_none_or(|active| active.status != C::Running && active.proposer.is_none())
            && self.current().all(|it| it.status != C::Done)
    }

    fn doubt_from_history(&self, proposal: &Proposal, history: &History) -> Option<String> {
        let own = || self.compensations.iter().filter(|it| !it.status.is_active());
        // Only SQL that was seen to mend its side shows, when the difference is back, that it is needed again.
        let is_sql = |it: &Compensation| matches!(it.action.get(), Ok(Action::Sql { .. }));
        let may_repeat = |it: &&Compensation| it.unconfirmed || (it.status == C::Done && !is_sql(it));
        let earlier = own().find(may_repeat).or(history.compensations.iter().find(|it| it.may_take_effect()));
        if own().chain(&history.compensations).any(|it| it.status == C::Rejected) {
            Some("a person has rejected another for it".into())
        } else if let Some(id) = history.ignored {
            Some(format!("people chose to ignore it as discrepancy {id}"))
        } else {
            let earlier = earlier.filter(|_| !proposal.repeatable)?;
            Some(format!("compensation {} may have done the same", earlier.id))
        }
    }

    fn wait_for(&mut self, period: &str, job: &Job) {
        self.discrepancy.status = D::Waiting;
        self.discrepancy.awaits = Some(period.into());
        self.discrepancy.opens_at = wait_ends(job, self.now, true);
        self.events.retain(|event| event.what != Happened::Opened);
    }

    /// Has a compensation that needs nobody, and has had no effect, wait for one approval.
    pub(crate) fn hold(&mut self, reason: &str) {
        self.update(|it| {
            if it.is_automatic() {
                (it.status, it.needed) = (C::Proposed, 1);
                it.note = Some(format!("not automatic, since {reason}"));
            }
        });
    }

    fn warn_approvers(&mut self, doubt: Option<String>) {
        self.update(|it| {
            if it.status == C::Proposed {
                it.note = doubt.map(warning);
            }
        });
    }

    pub(super) fn add(
        &mut self,
        proposal: &Proposal,
        proposer: Option<&User>,
        note: Option<&str>,
        history: &History,
    ) -> Result<()> {
        let Discrepancy { id, job, key, version, stake, .. } = &self.discrepancy;
        let mut new = Compensation {
            id: 0,
            job: job.clone(),
            discrepancy: *id,
            key: key.clone(),
            version: *version,
            status: if proposal.needed == 0 { cleared(&proposal.action) } else { C::Proposed },
            rule: proposal.rule.clone(),
            action: Json::of(&proposal.action)?,
            stake: stake.clone(),
            needed: proposal.needed.into(),
            approvers: Vec::new(),
            proposer: proposer.map(|user| user.name().into()),
            note: note.map(Into::into),
            attempts: 0,
            error: None,
            unconfirmed: false,
            idempotency_key: String::new(),
            created_at: self.now,
            updated_at: self.now,
            earlier: Vec::new(),
            digest: proposal.digest.clone(),
        };
        new.idempotency_key =
            proposal.identity.key(&new, &history.before(&new, self), proposal.is_anew(&new));
        self.compensations.push(new);
        Ok(())
    }

    /// Settles the active compensation's idempotency key before its first effect. A run proposes without looking into
    /// other discrepancies, so it may have missed an earlier repair of the record, or another job's use of the key.
    pub(crate) fn settle_key(&mut self, proposal: &Proposal, history: &History) {
        let Some(active) = self.active().filter(|it| !it.unconfirmed) else { return };
        let is_another_repair =
            |it: &Compensation| it.action != active.action || proposal.action == Action::Function;
        let identity = match history.clash(active) {
            Some(other) if is_another_repair(other) => proposal.identity.only_for(active),
            _ if history.compensations.iter().any(Compensation::may_take_effect) => proposal.identity.clone(),
            _ => return,
        };
        let key = identity.key(active, &history.before(active, self), proposal.is_anew(active));
        self.update(|it| it.idempotency_key = key);
    }
}
