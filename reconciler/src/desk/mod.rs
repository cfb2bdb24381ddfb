//! What people do with discrepancies and compensations. The command line, the API and the pages all come here,
//! so the rules about who may do what stand once.

mod lists;
mod propose;
mod recheck;
mod search;

use std::{collections::BTreeMap, sync::Arc};

use evenkeel_ops::{Act, Role, User, remark};
use evenkeel_store::{Database, Error, Result, Seen, sql};
pub use lists::Dossier;
use recheck::Depth;
pub use search::{CompensationFilter, DiscrepancyFilter};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    Compensation, CompensationStatus, Discrepancy, DiscrepancyStatus, Happened,
    book::Book,
    case::Case,
    rule::{Facts, Policy, Proposal},
    run::Basis,
    worker::Worker,
};

/// Reads runs, discrepancies and compensations, and records people's decisions with an entry in the audit log.
/// It makes no compensation: a [`Reconciler`](crate::Reconciler) does.
#[derive(Clone, Debug)]
pub struct Desk {
    database: Database,
    /// The jobs whose sides it can read.
    workers: BTreeMap<String, Arc<Worker>>,
    /// Whether it brings compensations up to date before it gives them.
    is_current: bool,
    seen: Option<Seen>,
}

/// What came of ignoring a discrepancy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Ignored {
    /// It is `ignored`, unless there is a write-off.
    #[serde(flatten)]
    pub discrepancy: Discrepancy,
    /// Unless the amount is small, the compensation that others must approve first.
    pub write_off: Option<Compensation>,
}

/// A decision about to be made.
struct Decision<'a> {
    by: &'a User,
    action: &'static str,
    reason: Option<&'a str>,
    discrepancy: i64,
    compensation: Option<i64>,
}

impl Desk {
    /// The desk of this database. Prefer [`Reconciler::desk`](crate::Reconciler::desk), which knows the jobs: this one cannot read their sides
    /// before a person acts on a manual compensation, and only notices a file that was replaced.
    pub fn new(database: impl Into<Database>) -> Self {
        Self::with_jobs(database, BTreeMap::new())
    }

    pub(crate) fn with_jobs(database: impl Into<Database>, workers: BTreeMap<String, Arc<Worker>>) -> Self {
        Self { database: database.into(), workers, is_current: true, seen: None }
    }

    /// Has it refuse to decide about a discrepancy unless that still has this [`seen`](Dossier::seen).
    #[must_use]
    pub fn expecting(self, seen: Option<Seen>) -> Self {
        Self { seen, ..self }
    }

    /// A desk that gives compensations just as they are stored: it reads no side, and finds no earlier repairs. It is
    /// for programs, and not for showing people what to do.
    #[must_use]
    pub fn as_stored(&self) -> Self {
        Self { is_current: false, ..self.clone() }
    }

    /// Adds an approval. A compensation never changes, so its id says exactly what is approved.
    pub async fn approve(&self, by: &User, id: i64, reason: Option<&str>) -> Result<Compensation> {
        by.require_person(Role::Approver)?;
        let reason = reason.map(|reason| remark("reason", reason)).transpose()?;
        self.recheck_one(&self.as_stored().compensation(id).await?, Depth::BothSides).await?;
        self.on_compensation(by, "compensation.approve", id, reason, |case| case.approve(id, by, reason))
            .await
    }

    /// Turns a compensation down. Its rule does not propose it again for the same evidence.
    pub async fn reject(&self, by: &User, id: i64, reason: &str) -> Result<Compensation> {
        by.require_person(Role::Approver)?;
        let reason = remark("reason", reason)?;
        self.on_compensation(by, "compensation.reject", id, Some(reason), |case| case.reject(id, by, reason))
            .await
    }

    /// Records that a person has done a manual or a failed compensation. The sides are then read again.
    /// It is refused if a corrected file has made the compensation needless.
    pub async fn complete(&self, by: &User, id: i64, note: Option<&str>) -> Result<Compensation> {
        by.require_person(Role::Operator)?;
        let note = note.map(|note| remark("note", note)).transpose()?;
        self.recheck_one(&self.as_stored().compensation(id).await?, Depth::Files).await?;
        let completed = self
            .on_compensation(by, "compensation.complete", id, note, |case| case.complete(id, by, note))
            .await?;
        if completed.status == CompensationStatus::Obsolete {
            return Err(Error::Conflict(format!(
                "compensation {id} is obsolete, since its record or its rule has changed, so do not make it. If it has \
                 been made, it may have to be undone: discrepancy {} now says so",
                completed.discrepancy
            )));
        }
        Ok(completed)
    }

    /// Has a failed compensation tried again, under its approvals and its idempotency key.
    pub async fn retry(&self, by: &User, id: i64) -> Result<Compensation> {
        by.require(Role::Operator)?;
        self.on_compensation(by, "compensation.retry", id, None, |case| case.retry(id, by)).await
    }

    /// Accepts a discrepancy as it is, until its evidence changes. Unless the amount is small, this only proposes a
    /// write-off. With `version`, it is refused if the evidence is no longer the one that the person saw.
    pub async fn ignore(&self, by: &User, id: i64, version: Option<i64>, reason: &str) -> Result<Ignored> {
        by.require_person(Role::Operator)?;
        let reason = remark("reason", reason)?;
        let decision = Decision {
            by,
            action: "discrepancy.ignore",
            reason: Some(reason),
            discrepancy: id,
            compensation: None,
        };
        self.store_policy_for(id).await?;
        let mut case = self
            .decide(decision, |case, policy, basis| {
                case.expect_undecided(version)?;
                let facts = Facts::new(&case.discrepancy, &basis.layout)?;
                if !policy.is_small(&facts) || case.active().is_some_and(|repair| repair.needed > 1) {
                    return case.propose(Proposal::write_off(policy.needed(&facts), &facts)?, by, reason);
                }
                case.ignore(Some(by), Some(reason));
                Ok(())
            })
            .await?;
        let write_off =
            case.compensations.pop().filter(|_| case.discrepancy.status != DiscrepancyStatus::Ignored);
        Ok(Ignored { discrepancy: case.discrepancy, write_off })
    }

    /// Takes back ignoring a discrepancy, or its write-off. Its rule then proposes a repair again.
    pub async fn reopen(&self, by: &User, id: i64, reason: &str) -> Result<Discrepancy> {
        by.require_person(Role::Operator)?;
        let reason = remark("reason", reason)?;
        let decision = Decision {
            by,
            action: "discrepancy.reopen",
            reason: Some(reason),
            discrepancy: id,
            compensation: None,
        };
        Ok(self.decide(decision, |case, _, _| case.reopen(by, reason)).await?.discrepancy)
    }

    /// Adds a comment to the timeline.
    pub async fn comment(&self, by: &User, id: i64, text: &str) -> Result<Discrepancy> {
        by.require(Role::Operator)?;
        let text = remark("comment", text)?;
        let decision = Decision {
            by,
            action: "discrepancy.comment",
            reason: Some(text),
            discrepancy: id,
            compensation: None,
        };
        let comment = |case: &mut Case, _: &Policy, _: &Basis| {
            case.log(Happened::Commented, Some(by), Some(text));
            Ok(())
        };
        Ok(self.decide(decision, comment).await?.discrepancy)
    }

    /// Gives a discrepancy to a person, or to nobody.
    pub async fn assign(&self, by: &User, id: i64, to: Option<&str>) -> Result<Discrepancy> {
        by.require(Role::Operator)?;
        let to = to.map(User::spelled).transpose()?;
        let decision =
            Decision { by, action: "discrepancy.assign", reason: None, discrepancy: id, compensation: None };
        let assign = |case: &mut Case, _: &Policy, _: &Basis| {
            case.log(
                Happened::Assigned,
                Some(by),
                Some(&format!("to {}", to.as_deref().unwrap_or("nobody"))),
            );
            case.discrepancy.assignee = to;
            Ok(())
        };
        Ok(self.decide(decision, assign).await?.discrepancy)
    }

    /// The rules may have become stricter since a discrepancy's job last ran.
    async fn store_policy_for(&self, discrepancy: i64) -> Result<()> {
        let found = self.discrepancies_by_id(&[discrepancy]).await?.pop();
        match found.and_then(|it| self.workers.get(&it.job)) {
            Some(worker) => worker.store_policy().await,
            None => Ok(()),
        }
    }

    async fn on_compensation(
        &self,
        by: &User,
        action: &'static str,
        id: i64,
        reason: Option<&str>,
        change: impl FnOnce(&mut Case) -> Result<()>,
    ) -> Result<Compensation> {
        let discrepancy = self.as_stored().compensation(id).await?.discrepancy;
        let case = self
            .decide(Decision { by, action, reason, discrepancy, compensation: Some(id) }, |case, _, _| {
                change(case)
            })
            .await?;
        case.compensations
            .into_iter()
            .find(|it| it.id == id)
            .ok_or_else(|| Error::Missing(format!("there is no compensation {id}")))
    }

    /// Changes a case under its job's lock, audits that in the same transaction, and gives the case as it is stored.
    async fn decide(
        &self,
        decision: Decision<'_>,
        change: impl FnOnce(&mut Case, &Policy, &Basis) -> Result<()>,
    ) -> Result<Case> {
        let Decision { by, action, reason, discrepancy: id, compensation } = decision;
        let missing = || Error::Missing(format!("there is no discrepancy {id}"));
        let mut session = self.database.session().await?;
        let job = sql("SELECT job FROM evenkeel_discrepancies WHERE id = $1")
            .bind(id)
            .column::<String>(&mut session)
            .await?;
        let mut book = Book::open(&mut session, job.first().ok_or_else(missing)?).await?;
        let mut case = book.cases(&[id]).await?.pop().ok_or_else(missing)?;
        let (before, basis) =
            (state(&case, compensation), Basis::of(case.discrepancy.run, &mut book.tx).await?);
        let policy = book.policy.as_ref().ok_or_else(missing)?;
        let as_seen = fingerprint(&case.discrepancy, &case.compensations)
            .check(self.seen, &format!("discrepancy {id}"));
        if let Err(refusal) = as_seen.and_then(|()| change(&mut case, policy, &basis)) {
            return book.tx.rollback().await.and(Err(refusal));
        }
        book.save(std::slice::from_mut(&mut case)).await?;
        let mut case = book.cases(&[id]).await?.pop().ok_or_else(missing)?;
        let subject =
            compensation.map_or_else(|| format!("discrepancy {id}"), |id| format!("compensation {id}"));
        Act::new(by, action, subject)
            .reason(reason)
            .before(before)
            .after(state(&case, compensation))
            .record(&mut book.tx)
            .await?;
        book.commit().await?;
        drop(session);
        self.add_earlier(&mut case.compensations).await?;
        Ok(case)
    }
}

/// Changes with all that a decision about a discrepancy would accept or replace.
fn fingerprint(discrepancy: &Discrepancy, compensations: &[Compensation]) -> Seen {
    let Discrepancy { id, version, status, .. } = discrepancy;
    let latest = compensations.last().map(|it| (it.id, it.status.name()));
    Seen::of(&format!("{id} {version} {status} {latest:?}"))
}

/// What the audit log keeps, which outlasts the discrepancy.
fn state(case: &Case, compensation: Option<i64>) -> Value {
    let concerned =
        compensation.and_then(|id| case.compensations.iter().find(|it| it.id == id)).or(case.active());
    json!({ "discrepancy": case.discrepancy, "compensation": concerned })
}
