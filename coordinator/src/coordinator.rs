//! The handle that callers use: its settings, starting a transaction, and giving a verdict.

use std::{
    fmt,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_http::Headers;
use evenkeel_ops::{User, Webhook};
use evenkeel_outbox::Outbox;
use evenkeel_store::{
    Batcher, Database, Dialect, Health, InTransaction, Link, NameRule, Result, RetryPolicy, sql,
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, OnceCell, Semaphore};

use crate::{
    Branch, Mode, Outcome, Phase, Plan, Status, Transaction, Transactions,
    audit::Author,
    journal::{self, Batched, Change, Due},
    machine::{Event, Next},
    participant::Participants,
    record::{Record, queue},
    service::Intake,
    shares::Shares,
    xa,
};

/// Starts transactions and, while it [serves](Self::serve), drives them to their end. Cheap to clone.
#[derive(Clone)]
#[must_use]
pub struct Coordinator {
    pub(crate) participants: Arc<Participants>,
    pub(crate) policy: RetryPolicy,
    pub(crate) call_timeout: Duration,
    pub(crate) concurrency: usize,
    pub(crate) open_commits: Arc<Semaphore>,
    pub(crate) retention: Duration,
    pub(crate) webhook: Option<Arc<Webhook>>,
    user: Option<User>,
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub name: Arc<str>,
    pub database: Database,
    pub health: Health,
    pub intake: Mutex<Option<Intake>>,
    pub shares: Shares,
    /// Work has fallen due in this process.
    pub work: Notify,
    /// When [`Coordinator::start_in`] last added work, whose commit nothing announces.
    pub last_started_in: Mutex<Option<Instant>>,
    /// What tells this log's prepared transactions from all others.
    pub source: OnceCell<String>,
    reads: Arc<Batcher<String, Record>>,
    writes: Arc<Batcher<Change, Batched>>,
    /// For those who write outside a batch. They may wait for locks, and must not keep the batches from a connection.
    lone_writes: Database,
    /// By a hash of the id, so that nothing has to be cleaned up after a waiter.
    changed: Vec<Notify>,
}

impl Coordinator {
    /// One that keeps its log in this database. Instances of one name share their work, so give them the same
    /// participants; those of another name leave it alone.
    pub fn new(database: impl Into<Database>, name: &str) -> Result<Self> {
        NameRule::PLAIN.check("coordinator", name)?;
        let database = database.into();
        let (reading, writing) = (database.clone(), database.clone());
        let reads = Batcher::new(move |ids: Vec<String>| {
            let database = reading.clone();
            Box::pin(async move { Record::load_on(&database, &ids).await })
        });
        let writes = Batcher::new(move |changes| {
            let database = writing.clone();
            Box::pin(async move {
                Ok(journal::commit_batch(&database, changes).await?.into_iter().map(Ok).collect())
            })
        });
        let shared = Shared {
            lone_writes: database.with_connections(16),
            name: name.into(),
            database,
            health: Health::default(),
            intake: Mutex::default(),
            shares: Shares::default(),
            work: Notify::new(),
            last_started_in: Mutex::default(),
            source: OnceCell::new(),
            reads,
            writes,
            changed: (0..1024).map(|_| Notify::new()).collect(),
        };
        Ok(Self {
            participants: Arc::default(),
            policy: RetryPolicy {
                max_attempts: 20,
                max_delay: Duration::from_secs(30),
                ..RetryPolicy::default()
            },
            call_timeout: Duration::from_secs(10),
            concurrency: 256,
            open_commits: Semaphore::new(16).into(),
            retention: Duration::from_secs(30 * 86_400),
            webhook: None,
            user: None,
            shared: Arc::new(shared),
        })
    }

    /// Lets it call this URL and those below it. It calls no others.
    pub fn allow(mut self, url: &str) -> Result<Self> {
        Arc::make_mut(&mut self.participants).http.allow(url)?;
        Ok(self)
    }

    /// Sends these headers with every HTTP call, so that participants can tell who calls.
    pub fn headers(mut self, headers: Headers) -> Self {
        Arc::make_mut(&mut self.participants).http.headers = headers;
        self
    }

    /// Adds a participant in this process, which gets the step's payload. It is cloned for each call, and dropped
    /// at the call's timeout.
    pub fn function<T: DeserializeOwned, Call: Future<Output = Outcome> + Send + 'static>(
        mut self,
        name: &str,
        function: impl FnOnce(Branch, T) -> Call + Clone + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.participants).add_function(name, function);
        self
    }

    /// Adds a PostgreSQL or MySQL database for two-phase commit.
    pub fn database(mut self, name: &str, database: impl Into<Database>) -> Result<Self> {
        NameRule::PLAIN.check("database", name)?;
        let resource = xa::Resource::new(name, database.into())?;
        Arc::make_mut(&mut self.participants).databases.insert(name.into(), resource);
        Ok(self)
    }

    /// When a failed call is repeated. By default 20 attempts take about six minutes, and then it is stuck.
    pub fn retry(self, policy: RetryPolicy) -> Self {
        Self { policy, ..self }
    }

    /// After this long a call's outcome is unknown. The default is 10 s.
    pub fn call_timeout(self, call_timeout: Duration) -> Self {
        Self { call_timeout, ..self }
    }

    /// How many transactions this instance drives at once, from 1 to 10,000. The default is 256.
    /// No participant can take up all of them.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency: concurrency.clamp(1, 10_000), ..self }
    }

    /// How many [two-phase commits](Self::two_phase) this handle runs at once, from 1 to 10,000, each with a
    /// connection of its own to each database. Others wait their turn. The default is 16.
    pub fn two_phase_concurrency(self, commits: usize) -> Self {
        Self { open_commits: Semaphore::new(commits.clamp(1, 10_000)).into(), ..self }
    }

    /// How long a transaction that has ended is remembered. The default is 30 days.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Sends the database's alerts here. Without it they wait for `evenkeel serve`.
    pub fn alerts(self, webhook: Webhook) -> Self {
        Self { webhook: Some(Arc::new(webhook)), ..self }
    }

    /// A handle whose [`start`](Self::start), [`confirm`](Self::confirm) and [`cancel`](Self::cancel) are entered in
    /// the audit log under this user's name, in the transaction that stores them. A repeat adds no entry.
    pub fn on_behalf_of(&self, user: &User) -> Self {
        Self { user: Some(user.clone()), ..self.clone() }
    }

    /// For a readiness check.
    pub fn health(&self) -> Health {
        self.shared.health.clone()
    }

    /// The transactions in its database, for lists and for people.
    pub fn transactions(&self) -> Transactions {
        Transactions::new(&self.shared.database)
    }

    /// Stores a transaction, which from then on runs to its end. A repeat gives the transaction as it stands; the same
    /// id with different content is an [`Error::Conflict`](evenkeel_store::Error::Conflict).
    pub async fn start(&self, plan: impl Into<Plan>) -> Result<Transaction> {
        let mut transaction = Transaction::from(self.create(plan.into()).await?);
        // A branch that was prepared anew under a decided transaction's name would be committed a second time.
        if transaction.mode == Mode::Xa && transaction.phase == Phase::Held {
            for (index, step) in transaction.steps.iter_mut().enumerate() {
                step.xid = Some(self.xid(&transaction.id, index).await?);
            }
        }
        Ok(transaction)
    }

    pub(crate) async fn create(&self, plan: Plan) -> Result<Record> {
        let mut change = self.first_change(plan)?;
        change.record.author = Author::of(self.user.as_ref(), "transaction.start");
        if matches!(change.record.next(), Next::Call(_))
            && let Some(slot) = self.free_slot()
        {
            change.due = Due::Claim(slot);
        }
        let plan = change.record.plan.clone();
        if let Some(record) = self.save(change).await? {
            return Ok(record);
        }
        let first = self.load(&plan.id).await?;
        first.plan.expect_same(&plan).map(|()| first)
    }

    /// Like [`start`](Self::start), in the caller's transaction on the coordinator's database: it runs if and only if
    /// that commits.
    pub async fn start_in(&self, tx: &mut impl InTransaction, plan: impl Into<Plan>) -> Result<()> {
        let change = self.first_change(plan.into())?;
        let (record, mut link) =
            (&change.record, Link::borrowed(tx.in_transaction()?, self.shared.database.schema()));
        let first = || sql("SELECT plan FROM evenkeel_transactions WHERE id = $1").bind(record.id());
        // There a repeated insert would lock the row until the caller commits, and so hold up the shared writes.
        if self.shared.database.dialect() == Dialect::MySql
            && let Some(row) = first().optional(&mut link).await?
        {
            return row.json::<Plan>(0)?.expect_same(&record.plan);
        }
        if journal::insert(&mut link, &[(&change, record.stamp)]).await?.contains(&record.stamp) {
            queue(&record.coordinator).add_new(&mut link, &[record.id().clone()], Duration::ZERO).await?;
            *self.shared.last_started_in.lock() = Some(Instant::now());
            self.shared.work.notify_one();
            return Ok(());
        }
        // A locking read sees a row that is newer than the caller's snapshot.
        first().push("{for key share}").row(&mut link).await?.json::<Plan>(0)?.expect_same(&record.plan)
    }

    /// Checks all that could keep a plan from running, before anything is stored.
    fn first_change(&self, plan: Plan) -> Result<Change> {
        let creates = Some(plan.checked_text()?);
        self.participants.check(&plan)?;
        for publication in &plan.publish {
            Outbox::new().statement(Dialect::Sqlite, publication.message())?;
        }
        Ok(Change { creates, ..Change::handing_over(Record::new(plan, self.shared.name.clone())) })
    }

    /// Decides that a held transaction commits. The first verdict stands: a repeat changes nothing, and the opposite
    /// is an [`Error::Conflict`](evenkeel_store::Error::Conflict).
    pub async fn confirm(&self, id: &str) -> Result<Transaction> {
        let mut record = self.load(id).await?;
        record.author = Author::of(self.user.as_ref(), "transaction.confirm");
        if record.plan.mode == Mode::Xa && record.progress.phase == Phase::Held {
            // Another confirmation may have committed the branches meanwhile.
            if let Err(error) = self.expect_prepared(&record).await
                && self.load(id).await?.progress.phase == Phase::Held
            {
                return Err(error);
            }
        }
        self.amend(record, Event::Confirmed, Change::handing_over).await.map(Into::into)
    }

    /// Decides that a transaction aborts, unless it is already decided that it commits, or a step that cannot be
    /// undone may have started.
    pub async fn cancel(&self, id: &str) -> Result<Transaction> {
        let mut record = self.load(id).await?;
        record.author = Author::of(self.user.as_ref(), "transaction.cancel");
        let cancelled = Event::Cancelled("the caller cancelled it");
        self.amend(record, cancelled, Change::handing_over).await.map(Into::into)
    }

    /// A transaction as it stands.
    pub async fn status(&self, id: &str) -> Result<Transaction> {
        self.load(id).await.map(Into::into)
    }

    /// Waits until a transaction has ended, is stuck, or is a TCC that holds its reservations for a verdict.
    pub async fn wait(&self, id: &str) -> Result<Transaction> {
        let mut pause = Duration::from_millis(20);
        loop {
            let mut changed = pin!(self.changes_of(id).notified());
            changed.as_mut().enable();
            let record = self.load(id).await?;
            if is_awaited(&record) {
                return Ok(record.into());
            }
            // Another instance may be driving it.
            _ = tokio::time::timeout(pause, changed).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    fn changes_of(&self, id: &str) -> &Notify {
        let changed = &self.shared.changed;
        &changed[xxhash_rust::xxh3::xxh3_64(id.as_bytes()) as usize % changed.len()]
    }

    pub(crate) fn load(&self, id: &str) -> impl Future<Output = Result<Record>> + use<> {
        self.shared.reads.ask(id.into())
    }

    /// `None` if the row has changed since it was read, or exists where it should be new.
    pub(crate) async fn save(&self, change: Change) -> Result<Option<Record>> {
        let is_due = matches!(change.due, Due::Within(Duration::ZERO));
        let saved = match self.shared.writes.ask(change).await? {
            Batched::Done(saved) => saved,
            Batched::Returned(change) => {
                journal::commit(&self.shared.lone_writes, vec![change]).await?.pop().flatten()
            }
        };
        if is_due {
            self.shared.work.notify_one();
        }
        if let Some(record) = saved.as_ref().filter(|record| is_awaited(record)) {
            self.changes_of(record.id()).notify_waiters();
            let (mode, status) = (record.plan.mode.name(), record.progress.status());
            if status != Status::Running {
                metrics::counter!("evenkeel_transactions_total", "mode" => mode, "status" => status.name())
                    .increment(1);
            }
        }
        Ok(saved)
    }

    /// Stores an event that comes from outside, on top of whatever was stored meanwhile.
    pub(crate) async fn amend(
        &self,
        mut record: Record,
        event: Event<'_>,
        change: fn(Record) -> Change,
    ) -> Result<Record> {
        let plan = record.plan.clone();
        let author = record.author.take();
        while record.apply(event.clone())? {
            record.author.clone_from(&author);
            match self.save(change(record)).await? {
                Some(saved) => return Ok(saved),
                None => record = self.load(&plan.id).await?,
            }
        }
        Ok(record)
    }
}

fn is_awaited(Record { progress, plan, .. }: &Record) -> bool {
    progress.status() != Status::Running || (progress.phase, plan.mode) == (Phase::Held, Mode::Tcc)
}

impl fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the coordinator {} on {}", self.shared.name, self.shared.database)
    }
}
