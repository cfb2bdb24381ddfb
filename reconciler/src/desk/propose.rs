//! A person's own proposal, in place of what the rules give.

use evenkeel_ops::{Role, User, remark};
use evenkeel_store::{Error, Result, quoted};
use jiff::Timestamp;

use super::{Decision, Desk};
use crate::{
    Compensation, DiscrepancyStatus, Reconciler,
    book::rows,
    case::Case,
    history::History,
    proof::{Proof, Verdict},
    rule::{Facts, Policy, Proposal},
    run::Basis,
};

impl Desk {
    /// Puts another compensation in place of a discrepancy's present one: that of the named rule, or with none, a
    /// task for a person whose instructions are the reason. It needs at least the approvals of the rules' own choice,
    /// and at least one, from others than `by`.
    pub async fn propose(
        &self,
        by: &User,
        id: i64,
        version: Option<i64>,
        rule: Option<&str>,
        reason: &str,
    ) -> Result<Compensation> {
        by.require_person(Role::Operator)?;
        let reason = remark("reason", reason)?;
        self.store_policy_for(id).await?;
        let (proof, history) = self.grounds_of(id).await?;
        let propose = |case: &mut Case, policy: &Policy, basis: &Basis| {
            case.expect_undecided(version)?;
            if case.discrepancy.status == DiscrepancyStatus::Waiting {
                return Err(Error::Conflict(format!(
                    "discrepancy {id} is still waiting, and may close by itself"
                )));
            }
            let facts = Facts::new(&case.discrepancy, &basis.layout)?;
            let proposal = match rule {
                None => Proposal::manual("by hand", reason.into(), 0, &facts)?,
                Some(name) => {
                    let unknown =
                        || Error::Missing(format!("the job {} is not configured here", case.discrepancy.job));
                    let job = &self.workers.get(&case.discrepancy.job).ok_or_else(unknown)?.job;
                    let rule = job.rule_named(name).filter(|rule| rule.suits(case.discrepancy.kind));
                    let unfit = || {
                        Error::Invalid(format!(
                            "the job has no rule {} for {}",
                            quoted(name),
                            case.discrepancy.kind
                        ))
                    };
                    rule.ok_or_else(unfit)?.propose(job, &facts)?
                }
            };
            let needed = proposal.needed.max(policy.needed(&facts));
            let verdict = self
                .workers
                .get(&case.discrepancy.job)
                .map(|it| proof.verdict(&it.job, &case.discrepancy, &facts.evidence));
            let warning = case.warning(&proposal, basis, &verdict.unwrap_or(Verdict::Proven), &history);
            let note = warning.map_or_else(|| reason.into(), |warning| format!("{reason} ({warning})"));
            case.propose(Proposal { needed, ..proposal }, by, &note)
        };
        let decision = Decision {
            by,
            action: "compensation.propose",
            reason: Some(reason),
            discrepancy: id,
            compensation: None,
        };
        let proposed = self.decide(decision, propose).await?.compensations.pop();
        proposed.ok_or_else(|| Error::Missing(format!("there is no discrepancy {id}")))
    }

    /// What other periods and other discrepancies say about a discrepancy's record.
    async fn grounds_of(&self, id: i64) -> Result<(Proof, History)> {
        let mut session = self.database.session().await?;
        let cases = rows::cases_by_id(&[id], Timestamp::now(), &mut session).await?;
        let Some(Case { discrepancy, .. }) = cases.first() else { return Ok(Default::default()) };
        let proof = Proof::read(&discrepancy.job, &[discrepancy.hash], &mut session).await?;
        Ok((proof, History::of(&cases, &mut session).await?.remove(&id).unwrap_or_default()))
    }
}

impl Reconciler {
    /// Proposes another compensation, as [`Desk::propose`] does.
    pub async fn propose(
        &self,
        by: &User,
        id: i64,
        version: Option<i64>,
        rule: Option<&str>,
        reason: &str,
    ) -> Result<Compensation> {
        self.desk().propose(by, id, version, rule, reason).await
    }
}
