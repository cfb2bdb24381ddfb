//! A commit across databases, from its first statement to its last.

use std::time::Duration;

use evenkeel_store::{Backend, Connection, Error, Result, Session, TransactionOptions, UserTransaction, sql};
use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, timeout_at};

use super::{Readiness, Resource};
use crate::{
    Coordinator, Op, Plan, Xa,
    journal::{Change, Due},
    machine::Event,
    record::Record,
};

/// Work on several databases that commits on all or on none. [`Coordinator::two_phase`] makes one.
///
/// ```no_run
/// # use evenkeel_store::sqlx::{self, Postgres};
/// # async fn example(coordinator: evenkeel_coordinator::Coordinator) -> evenkeel_coordinator::Result<()> {
/// let transfer = coordinator.two_phase(["east", "west"]).run(async |on| {
///     sqlx::query("UPDATE accounts SET cents = cents - 500").execute(on.database::<Postgres>("east")?).await?;
///     sqlx::query("UPDATE accounts SET cents = cents + 500").execute(on.database::<Postgres>("west")?).await?;
///     Ok(())
/// });
/// transfer.await
/// # }
/// ```
#[derive(Debug)]
#[must_use]
pub struct TwoPhase<'a> {
    coordinator: &'a Coordinator,
    plan: Plan,
    /// The first round's queries, by database, if there is such a round.
    questions: Option<Vec<(String, String)>>,
}

/// The open branches of a [`TwoPhase`].
pub struct Branches<'a>(Vec<(&'a str, Connection<'a>)>);

impl Branches<'_> {
    /// The connection to one of the databases, inside its branch. The server refuses a commit on it.
    pub fn database<DB: Backend>(&mut self, name: &str) -> Result<&mut DB::Connection> {
        let branch = self.0.iter_mut().find(|(database, _)| *database == name);
        branch.and_then(|(_, connection)| DB::typed(connection.reborrow())).ok_or_else(|| {
            Error::Invalid(format!(
                "this transaction has no branch on a {} database named {name:?}",
                DB::NAME
            ))
        })
    }
}

/// A database, and the name of its branch.
type Party<'a> = (&'a Resource, String);

impl Coordinator {
    /// Describes a transaction with a branch on each of these [databases](Self::database). Some instance must
    /// [`serve`](Self::serve), to finish it after a crash.
    pub fn two_phase(&self, databases: impl IntoIterator<Item: ToString>) -> TwoPhase<'_> {
        TwoPhase { coordinator: self, plan: Xa::new(databases).into(), questions: None }
    }
}

impl<'a> TwoPhase<'a> {
    /// Its id in the log. With one branch it commits in one phase, and is not logged.
    pub fn id(&self) -> &str {
        &self.plan.id
    }

    /// Rolls it back unless it is decided within this time. The default is 15 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.plan.timeout = Some(timeout);
        self
    }

    /// Adds a first round, in which every database is asked whether it can take part before any takes a lock.
    pub fn three_phase(mut self) -> Self {
        self.questions.get_or_insert_default();
        self
    }

    /// Like [`three_phase`](Self::three_phase), and this database says no unless the query gives a row.
    pub fn only_if(mut self, database: &str, query: impl Into<String>) -> Self {
        self.questions.get_or_insert_default().push((database.into(), query.into()));
        self
    }

    /// Runs `work`, and commits unless it fails. `Ok` means that the commit is decided, and will reach a database that
    /// is away when it is back. An error means a rollback, except an [`Error::Unavailable`] that says that the outcome
    /// is unknown; then [`Coordinator::wait`] tells, but for a single branch, which is not logged. After an
    /// [`Error::NotRolledBack`], a part of the work may have taken effect.
    pub async fn run<T, E: From<Error>>(
        self,
        work: impl AsyncFnOnce(&mut Branches<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (coordinator, limit) = (self.coordinator, self.plan.timeout.unwrap_or(Xa::TIMEOUT));
        let parties = self.parties().await?;
        let _turn = coordinator.open_commits.acquire().await;
        let deadline = Instant::now() + limit;
        let expired = |_| Error::Conflict(format!("the transaction was rolled back: it took over {limit:?}"));
        timeout_at(deadline, self.ask(&parties, limit)).await.map_err(expired)??;
        let mut sessions = connect(&parties).await?;
        let record = match parties.len() {
            1 => None,
            _ => Some(coordinator.create(self.plan).await?),
        };

        // From here on a dropped transaction closes its connection, which rolls back all that is not prepared.
        let mut open = match begin(&parties, &mut sessions, limit).await {
            Ok(open) => open,
            Err(error) => {
                return Err(give_up(coordinator, record, "a database refused to begin", error).await.into());
            }
        };
        let lent =
            parties.iter().zip(&mut open).map(|((resource, _), tx)| (&*resource.name, tx.connection()));
        let mut branches = Branches(lent.collect());
        let value = match timeout_at(deadline, work(&mut branches)).await {
            Ok(Ok(value)) => value,
            Ok(Err(error)) => {
                let ended =
                    join_all(open.into_iter().map(UserTransaction::rollback).collect::<Vec<_>>()).await;
                let error = not_rolled_back(&parties, &ended).map_or(error, E::from);
                return Err(give_up(coordinator, record, "its work failed", error).await);
            }
            Err(elapsed) => {
                drop(open);
                return Err(give_up(coordinator, record, "its timeout passed", expired(elapsed))
                    .await
                    .into());
            }
        };
        match record {
            Some(record) => commit(coordinator, record, &parties, open).await?,
            None => open.remove(0).commit().await.map_err(lost_commit)?,
        }
        Ok(value)
    }

    async fn parties(&self) -> Result<Vec<Party<'a>>> {
        self.plan.checked_text()?;
        let mut parties = Vec::<Party<'a>>::new();
        for (index, step) in self.plan.steps.iter().enumerate() {
            let resource = self.coordinator.participants.database(&step.targets[&Op::Commit])?;
            if parties.iter().any(|(other, _)| other.name == resource.name) {
                return Err(Error::Invalid(format!("the database {} is named twice", resource.name)));
            }
            parties.push((resource, self.coordinator.xid(&self.plan.id, index).await?));
        }
        Ok(parties)
    }

    /// The first round of three.
    async fn ask(&self, parties: &[Party<'_>], limit: Duration) -> Result<()> {
        let Some(questions) = &self.questions else { return Ok(()) };
        if let Some((name, _)) =
            questions.iter().find(|(name, _)| parties.iter().all(|it| it.0.name != *name))
        {
            return Err(Error::Invalid(format!(
                "this transaction has no branch on a database named {name:?}"
            )));
        }
        let votes: Vec<_> = parties.iter().map(|(resource, _)| vote(resource, questions, limit)).collect();
        try_join_all(votes).await.map(drop)
    }
}

async fn vote(resource: &Resource, questions: &[(String, String)], limit: Duration) -> Result<()> {
    let no =
        |why: &str| Err(Error::Conflict(format!("the database {} cannot take part: {why}", resource.name)));
    if let Readiness::Unable { problem, remedy } = resource.readiness().await? {
        return no(&format!("{problem}; {remedy}"));
    }
    for (database, query) in questions {
        if *database == resource.name {
            let mut session = resource.session().await?;
            let options = TransactionOptions { characteristics: Some("READ ONLY"), ..limited_to(limit) };
            let mut tx = UserTransaction::begin(&mut session, options).await?;
            let row = sql(query).verbatim().optional(&mut tx).await?;
            tx.rollback().await?;
            if row.is_none() {
                return no("its condition does not hold");
            }
        }
    }
    Ok(())
}

async fn connect(parties: &[Party<'_>]) -> Result<Vec<Session>> {
    let sessions: Vec<_> = parties.iter().map(|(resource, _)| resource.session()).collect();
    try_join_all(sessions).await
}

async fn begin<'s>(
    parties: &[Party<'_>],
    sessions: &'s mut [Session],
    limit: Duration,
) -> Result<Vec<UserTransaction<'s>>> {
    let begun = parties.iter().zip(sessions).map(|((_, xid), session)| {
        UserTransaction::begin(session, TransactionOptions { xid: Some(xid), ..limited_to(limit) })
    });
    try_join_all(begun.collect::<Vec<_>>()).await
}

/// The server itself ends a branch that waits or idles for too long before it is prepared. No server sees a deadlock
/// that spans two, so the limit on waiting is also what ends those.
fn limited_to<'a>(limit: Duration) -> TransactionOptions<'a> {
    TransactionOptions { lock_wait: limit, idle: Some(limit), ..TransactionOptions::default() }
}

/// The error for the first branch whose work may have taken effect although it failed.
fn not_rolled_back<T>(parties: &[Party<'_>], ended: &[Result<T>]) -> Option<Error> {
    parties.iter().zip(ended).find_map(|((resource, _), ended)| match ended {
        Err(Error::NotRolledBack(doubt)) => {
            Some(Error::NotRolledBack(format!("the transaction failed, and on {} {doubt}", resource.name)))
        }
        _ => None,
    })
}

/// Ends a transaction of which nothing is prepared, and gives back the error. If the log is away, the timeout does it.
async fn give_up<E>(coordinator: &Coordinator, record: Option<Record>, why: &str, error: E) -> E {
    if let Some(mut record) = record
        && record.apply(Event::Cancelled(why)).is_ok()
    {
        conclude(coordinator, record, true).await;
    }
    error
}

async fn commit(
    coordinator: &Coordinator,
    record: Record,
    parties: &[Party<'_>],
    open: Vec<UserTransaction<'_>>,
) -> Result<()> {
    let votes = join_all(open.into_iter().map(UserTransaction::prepare).collect::<Vec<_>>()).await;
    let doubt = not_rolled_back(parties, &votes);
    let no = parties.iter().zip(&votes).find_map(|((resource, _), vote)| {
        Some(format!("{} could not prepare: {}", resource.name, vote.as_ref().err()?))
    });
    let id = record.id().clone();
    // Its due work stays at the timeout, so that no worker gets in our way.
    let keeping = |record| Change { record, creates: None, due: Due::Keep };
    let verdict = no.as_deref().map_or(Event::Confirmed, Event::Cancelled);
    let decided = match coordinator.amend(record, verdict, keeping).await {
        Err(Error::Conflict(_)) => match coordinator.load(&id).await {
            Ok(record) => coordinator.amend(record, Event::Cancelled("its timeout passed"), keeping).await,
            failed => failed,
        },
        decided => decided,
    };
    let record = decided.map_err(|error| {
        Error::Unavailable(format!(
            "the outcome of the transaction {id} is unknown until its log answers: {error}"
        ))
    })?;

    let commits = record.progress.phase.commits() == Some(true);
    let finished = parties.iter().zip(votes).map(|((resource, xid), vote)| {
        let verdict = resource.verdict(xid, commits);
        async move { vote?.finish(&verdict).await }
    });
    let all_finished = join_all(finished.collect::<Vec<_>>()).await.iter().all(Result::is_ok);
    let reason = record.progress.reason.clone().unwrap_or_default();
    conclude(coordinator, record, all_finished).await;
    if commits {
        return Ok(());
    }
    Err(doubt.unwrap_or_else(|| Error::Conflict(format!("the transaction was rolled back: {reason}"))))
}

/// Records that a decided transaction has ended, or hands the rest to the workers. Should that fail, they find it at
/// its timeout.
async fn conclude(coordinator: &Coordinator, mut record: Record, all_finished: bool) {
    while all_finished && let Some(call) = record.progress.call(&record.plan) {
        _ = record.apply(Event::Answered(call.op, Ok(()), coordinator.policy));
    }
    _ = coordinator.save(Change::handing_over(record)).await;
}

fn lost_commit(error: Error) -> Error {
    match error.cause() {
        evenkeel_store::Cause::Outage => {
            Error::Unavailable(format!("the outcome of the commit is unknown: {error}"))
        }
        _ => error,
    }
}
