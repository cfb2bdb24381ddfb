//! The participant's side: one row for each branch, which commits with the participant's own writes.
//!
//! Every call first locks that row, making it if it is not there. So the calls of a branch run one at a time, and each
//! sees what the others committed. That is also why a check-back waits for an open transaction, and why the mark that
//! it leaves defeats a late one.

use std::{
    marker::PhantomData,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_store::{
    Backend, Cause, Database, Error, Executor, InTransaction, Link, Result, TransactionOptions,
    UserTransaction, Value, named, sql, sqlx::Pool,
};
use parking_lot::Mutex;

use crate::{Branch, Failure, Mode, Op, Outcome};

/// How long the work may leave its transaction idle.
const PATIENCE: Duration = Duration::from_secs(30);
/// Less than the coordinator waits for us.
const LOCK_WAIT: Duration = Duration::from_secs(5);
const IN_DOUBT: &str =
    "an earlier call's work may have taken effect, and could not be rolled back; settle it by hand";

named! {
    enum State {
        New = "new",
        Done = "done",
        Reserved = "reserved",
        Undone = "undone",
        /// Its work failed, and could not be rolled back.
        InDoubt = "in_doubt",
    }
}

/// What to do with a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Admission {
    /// Do the work, commit, and answer that it is done. If the work fails, roll back.
    Run,
    /// Do no work, commit, and give this answer.
    Answer(Outcome),
}

/// All that a branch can go through.
fn transition(op: Op, state: State) -> (State, Admission) {
    use State::{Done, InDoubt, New, Reserved, Undone};
    let refuse = |why: &str| Admission::Answer(Err(Failure::refused(why)));
    let (run, done) = (Admission::Run, Admission::Answer(Ok(())));
    match (op, state) {
        (_, InDoubt) => (state, Admission::Answer(Err(IN_DOUBT.into()))),
        (Op::Action, New) | (Op::Confirm | Op::Commit, Reserved) => (Done, run),
        (Op::Try, New) => (Reserved, run),
        (Op::Compensate, Done) | (Op::Compensate | Op::Cancel | Op::Rollback, Reserved) => (Undone, run),
        (Op::Compensate | Op::Cancel | Op::Rollback, New | Undone) => (Undone, done),
        (Op::Cancel | Op::Rollback, Done) => (state, refuse("the branch was confirmed")),
        (Op::Confirm | Op::Commit, New) => (state, refuse("nothing was reserved")),
        (Op::Check, New | Undone) => (Undone, refuse("its transaction did not commit")),
        (Op::Status, New) => (state, Admission::Answer(Err("the call has not taken effect".into()))),
        (_, Undone) => (state, refuse("the branch was cancelled")),
        (_, Done | Reserved) => (state, done),
    }
}

/// Makes a participant's calls safe: a repeat, an undo of what was never done, a step after its undo, and a confirm
/// after a cancel all change nothing. Its database needs evenkeel's tables. Cheap to clone.
pub struct Guard<DB> {
    database: Database,
    for_work: Database,
    retention: Duration,
    pruned: Arc<Mutex<Option<Instant>>>,
    driver: PhantomData<fn() -> DB>,
}

impl<DB> Clone for Guard<DB> {
    fn clone(&self) -> Self {
        let Self { database, for_work, pruned, .. } = self;
        Self { database: database.clone(), for_work: for_work.clone(), pruned: pruned.clone(), ..*self }
    }
}

impl<DB: Backend> Guard<DB> {
    /// A guard for the work in this database. It opens at most as many connections of its own as the pool may.
    pub fn new(pool: &Pool<DB>) -> Self {
        Self {
            database: pool.into(),
            for_work: Database::from(pool)
                .for_handlers(PATIENCE)
                .with_connections(pool.options().get_max_connections() as usize),
            retention: Duration::from_secs(400 * 86_400),
            pruned: Arc::default(),
            driver: PhantomData,
        }
    }

    /// Uses the tables in this schema.
    pub fn in_schema(self, name: &str) -> Result<Self> {
        Ok(Self {
            database: self.database.in_schema(name)?,
            for_work: self.for_work.in_schema(name)?,
            ..self
        })
    }

    /// How long a branch is remembered, which must be longer than any transaction can run or stay stuck. The default
    /// is 400 days. An open reservation is never forgotten.
    #[must_use]
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Runs `work` in a transaction if the call is to take effect, and commits unless it fails. `work` must not
    /// end that transaction.
    pub async fn run(
        &self,
        branch: &Branch,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Outcome,
    ) -> Outcome {
        let mut session = self.for_work.session().await?;
        let options = TransactionOptions { lock_wait: LOCK_WAIT, ..TransactionOptions::default() };
        self.prune_now_and_then(&self.database);
        let began = Instant::now();
        let (mut tx, admission) = loop {
            let mut tx = match UserTransaction::begin(&mut session, options).await {
                Err(error) if error.cause() == Cause::Contention => return Err(Failure::NotYet),
                begun => begun?,
            };
            match self.admit(&mut tx, branch).await {
                // On MySQL, those who wait for a new row can deadlock when its maker rolls back.
                Err(error) if error.cause() == Cause::Contention => tx.rollback().await?,
                admitted => break (tx, admitted?),
            }
            if began.elapsed() > Duration::from_secs(2) {
                return Err(Failure::NotYet);
            }
        };
        if let Admission::Answer(outcome) = admission {
            tx.commit().await?;
            return outcome;
        }
        let connection = DB::typed(tx.connection()).expect("the guard was made from a pool of this driver");
        let outcome = work(connection).await;
        let ended = if outcome.is_ok() { tx.commit().await } else { tx.rollback().await };
        if let Err(Error::NotRolledBack(doubt)) = &ended {
            self.leave_in_doubt(branch).await?;
            let cause = outcome.err().map(|failure| format!("{failure}; ")).unwrap_or_default();
            return Err(format!("{cause}{doubt}").into());
        }
        ended?;
        outcome
    }

    /// Keeps every later call of the branch from running, so that its transaction waits for a person.
    async fn leave_in_doubt(&self, branch: &Branch) -> Result<()> {
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        lock(&mut tx, branch).await?;
        set_state(&mut tx, branch, State::InDoubt).await?;
        tx.commit().await
    }

    /// Answers a check-back or a question for a step's status.
    pub async fn answer(&self, branch: &Branch) -> Outcome {
        match branch.op {
            Op::Check | Op::Status => self.run(branch, async |_| Ok(())).await,
            op => Err(format!("this endpoint answers questions, and cannot do `{op}`").into()),
        }
    }

    /// Like [`run`](Self::run), as the first thing in a transaction that you begin and commit yourself.
    /// In one that was opened on a key's shard, the branch moves with that key's bucket.
    pub async fn enter(&self, tx: &mut impl InTransaction, branch: &Branch) -> Result<Admission> {
        self.prune_now_and_then(tx.route().map_or(&self.database, |route| &route.database));
        let bucket = tx.route().map(|route| route.bucket);
        let mut link = Link::borrowed(tx.in_transaction()?, self.database.schema());
        let admission = self.admit(&mut link, branch).await?;
        if let Some(bucket) = bucket {
            let update = sql("UPDATE evenkeel_branches SET bucket = $3 WHERE gid = $1 AND branch_id = $2");
            update.bind(&branch.gid).bind(&branch.branch_id).bind(bucket).execute(&mut link).await?;
        }
        Ok(admission)
    }

    /// Ties a held message to its sender's transaction: the check-back will say yes if and only if that commits.
    /// It is an [`Error::Conflict`], after which you must roll back, if the check-back came first or the id was used.
    pub async fn mark_sent(&self, tx: &mut impl InTransaction, id: &str) -> Result<()> {
        match self.enter(tx, &Branch::new(id, Mode::Message, None, Op::Action)).await? {
            Admission::Run => Ok(()),
            Admission::Answer(Ok(())) => Err(Error::Conflict(format!("the message {id:?} was already sent"))),
            Admission::Answer(Err(_)) => {
                Err(Error::Conflict(format!("the message {id:?} was cancelled by its check-back")))
            }
        }
    }

    async fn admit(&self, tx: &mut impl Executor, branch: &Branch) -> Result<Admission> {
        branch.check()?;
        let before = lock(tx, branch).await?;
        let (after, admission) = transition(branch.op, before);
        if after != before {
            set_state(tx, branch, after).await?;
        }
        Ok(admission)
    }

    fn prune_now_and_then(&self, database: &Database) {
        let mut pruned = self.pruned.lock();
        if pruned.is_some_and(|at| at.elapsed() < Duration::from_secs(60)) {
            return;
        }
        *pruned = Some(Instant::now());
        let pruning = prune(database.clone(), self.retention);
        tokio::spawn(async {
            pruning.await.inspect_err(|error| tracing::warn!("old branches stay for now: {error}"))
        });
    }
}

/// Locks the branch's row, which it makes if need be, and gives its state.
async fn lock(tx: &mut impl Executor, branch: &Branch) -> Result<State> {
    let of_branch = |text: &'static str| sql(text).bind(&branch.gid).bind(&branch.branch_id);
    // MySQL's INSERT IGNORE would leave each waiter a shared lock, and two of those deadlock on the next step.
    let if_absent = tx.dialect().pick("{if absent}", "ON DUPLICATE KEY UPDATE gid = gid", "{if absent}");
    let insert = of_branch("INSERT INTO evenkeel_branches (gid, branch_id, state) VALUES ($1, $2, 'new')");
    insert.push(if_absent).execute(tx).await?;
    let select =
        of_branch("SELECT state FROM evenkeel_branches WHERE gid = $1 AND branch_id = $2 {for update}");
    select.row(tx).await?.get(0)
}

async fn set_state(tx: &mut impl Executor, branch: &Branch, state: State) -> Result<()> {
    let update = sql("UPDATE evenkeel_branches SET state = $3 WHERE gid = $1 AND branch_id = $2");
    update.bind(&branch.gid).bind(&branch.branch_id).bind(state).execute(tx).await.map(drop)
}

async fn prune(database: Database, retention: Duration) -> Result<()> {
    let old = "created_at < {now + $1} AND state <> 'reserved'";
    let [find, remove] = [
        format!("SELECT gid FROM evenkeel_branches WHERE {old} LIMIT 500"),
        format!("DELETE FROM evenkeel_branches WHERE {old} AND gid = ANY($2)"),
    ]
    .map(|text| sql(text).bind(Value::ago(retention)));
    database.sweep::<String>(find, remove).await
}
