//! Describing a consumer.

use std::{collections::BTreeSet, fmt, marker::PhantomData, sync::Arc, time::Duration};

use evenkeel_outbox::check_topic;
use evenkeel_store::{Backend, Database, Dialect, Error, Health, Result, RetryPolicy, holder_name};

use crate::{
    Failure, FromReceived, Handler, Received, Tally,
    handler::{self, Route},
    lanes::Strikes,
    registration::{self, Registration},
    sql_handler,
};

type BusinessKey = dyn Fn(&Received) -> Result<String, Failure> + Send + Sync;

/// The isolation level of handlers' transactions. SQLite's is always serializable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Isolation {
    /// The default, on MySQL too.
    #[default]
    ReadCommitted,
    /// One snapshot for the transaction.
    RepeatableRead,
    /// As if the transactions ran in turn. Conflicts are retried, and use up no attempts.
    Serializable,
}

/// Stands for the database of a consumer whose handler is SQL text.
#[derive(Debug)]
pub enum AnyDatabase {}

/// Handlers, and the database that they write to. Its name is also its Kafka group.
#[must_use]
pub struct Consumer<DB = AnyDatabase> {
    pub(crate) setup: Setup,
    driver: PhantomData<fn() -> DB>,
}

/// A consumer, without its driver's type.
pub(crate) struct Setup {
    pub(crate) name: String,
    pub(crate) database: Database,
    /// Set if it handles only this shard's buckets.
    pub(crate) shard: Option<String>,
    pub(crate) routes: Vec<Route>,
    pub(crate) business_key: Option<Box<BusinessKey>>,
    pub(crate) retry: RetryPolicy,
    pub(crate) timeout: Duration,
    pub(crate) lanes: usize,
    pub(crate) batch_size: usize,
    pub(crate) isolation: Isolation,
    pub(crate) retention: Duration,
    pub(crate) health: Health,
    pub(crate) tally: Tally,
    /// Tells this instance's own earlier run, ended by an outage, from another's, ended by a crash.
    pub(crate) holder: String,
    pub(crate) strikes: Strikes,
    pub(crate) registration: Registration,
}

impl<DB: Backend> Consumer<DB> {
    /// A consumer with no handlers yet. It opens connections like the pool's, beside the pool's own.
    pub fn new(pool: sqlx::Pool<DB>, name: &str) -> Self {
        Self::over(pool.into(), name)
    }

    /// Handles the messages of a topic.
    pub fn on<T, F>(self, topic: &str, handler: F) -> Self
    where
        T: FromReceived,
        F: AsyncFnOnce(T, &mut DB::Connection) -> Result<(), Failure>
            + for<'c> Handler<'c, T, DB::Connection>,
    {
        self.route(Route::typed::<DB, T>(topic, None, false, handler::one, handler))
    }

    /// Handles one event type of a topic. Other types go to the topic's handler, or are skipped if it has none.
    pub fn on_type<T, F>(self, topic: &str, event_type: &str, handler: F) -> Self
    where
        T: FromReceived,
        F: AsyncFnOnce(T, &mut DB::Connection) -> Result<(), Failure>
            + for<'c> Handler<'c, T, DB::Connection>,
    {
        self.route(Route::typed::<DB, T>(topic, Some(event_type), false, handler::one, handler))
    }

    /// Handles a topic's messages many at a time, for set-based SQL. A batch may hold several of one key,
    /// in their order. One that fails is halved until the culprit is alone.
    pub fn on_batch<T, F>(self, topic: &str, handler: F) -> Self
    where
        T: FromReceived,
        F: AsyncFnOnce(Vec<T>, &mut DB::Connection) -> Result<(), Failure>
            + for<'c> Handler<'c, Vec<T>, DB::Connection>,
    {
        self.route(Route::typed::<DB, Vec<T>>(topic, None, true, handler::many, handler))
    }
}

impl Consumer<AnyDatabase> {
    /// A consumer that runs one statement per message. Each of `args` is bound as text, and is `id`, `topic`,
    /// `key`, `type`, `payload`, `payload.some.field` or `headers.name`; with `?` after it, one that is missing is NULL.
    pub fn sql(
        database: Database,
        name: &str,
        topics: &[String],
        statement: &str,
        args: &[String],
    ) -> Result<Self> {
        let routes = sql_handler::routes(topics, statement, args)
            .map_err(|problem| Error::Invalid(format!("the consumer `{name}` {problem}")))?;
        Ok(routes.into_iter().fold(Self::over(database, name), Self::route))
    }
}

impl<DB> Consumer<DB> {
    fn over(database: Database, name: &str) -> Self {
        // On SQLite a handler holds the one write lock, which other writers wait 5 s for.
        let timeout = Duration::from_secs(database.dialect().pick(20, 20, 2));
        let setup = Setup {
            name: name.into(),
            database,
            shard: None,
            routes: Vec::new(),
            business_key: None,
            retry: RetryPolicy::default(),
            timeout,
            lanes: 8,
            batch_size: 1000,
            isolation: Isolation::default(),
            retention: Duration::from_secs(21 * 86_400),
            health: Health::default(),
            tally: Tally::default(),
            holder: holder_name(),
            strikes: Strikes::default(),
            registration: Registration::default(),
        };
        Self { setup, driver: PhantomData }
    }

    fn route(mut self, route: Route) -> Self {
        self.setup.routes.push(route);
        self
    }

    /// Uses evenkeel's tables in this schema.
    pub fn in_schema(mut self, name: &str) -> Result<Self> {
        self.setup.database = self.setup.database.in_schema(name)?;
        Ok(self)
    }

    /// Handles only the messages whose keys live on this shard, which must be its database. Run one of the same name
    /// on every shard: together they handle each message once and in order, also while buckets move. It needs Kafka.
    pub fn on_shard(mut self, shard: &str) -> Self {
        self.setup.shard = Some(shard.into());
        self
    }

    /// Says that it is not the consumer `other` under a new name. Otherwise its first start is refused if `other` has
    /// read one of its topics into the same database and no longer runs.
    pub fn beside(mut self, other: &str) -> Self {
        self.setup.registration.beside.push(other.into());
        self
    }

    /// Handles only the first of the messages that give the same key, such as a payment's number, whatever their ids.
    pub fn dedup_by(
        mut self,
        key: impl Fn(&Received) -> Result<String, Failure> + Send + Sync + 'static,
    ) -> Self {
        self.setup.business_key = Some(Box::new(key));
        self
    }

    /// Like [`dedup_by`](Self::dedup_by), with the key named as the arguments of [`Consumer::sql`] are.
    pub fn dedup_by_args(self, args: &[String]) -> Result<Self> {
        let key = sql_handler::business_key(args)
            .map_err(|problem| Error::Invalid(format!("the consumer `{}` {problem}", self.setup.name)))?;
        Ok(self.dedup_by(key))
    }

    /// How a failed message is tried again. The default is 10 attempts over about a minute and a half.
    pub fn retry(mut self, retry: RetryPolicy) -> Self {
        self.setup.retry = retry;
        self
    }

    /// How long a handler may take. The default is 20 s, and on SQLite 2 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.setup.timeout = timeout.clamp(Duration::from_millis(1), Duration::from_secs(86_400));
        self
    }

    /// How many transactions run at once, each on a connection of its own. The default is 8; SQLite has one.
    pub fn lanes(mut self, lanes: usize) -> Self {
        self.setup.lanes = lanes.max(1);
        self
    }

    /// The most messages in one transaction. The default is 1,000; slow or contended handlers get fewer.
    pub fn batch_size(mut self, messages: usize) -> Self {
        self.setup.batch_size = messages.clamp(1, 10_000);
        self
    }

    /// The isolation level of its transactions.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.setup.isolation = isolation;
        self
    }

    /// How long it remembers a message. The default of 21 days outlasts the outbox's retention and Kafka's together.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.setup.retention = retention;
        self
    }

    /// Forgets its driver's type, so that consumers of different databases fit in one list.
    pub fn erase(self) -> Consumer {
        Consumer { setup: self.setup, driver: PhantomData }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.setup.name
    }

    /// Where it keeps its inbox.
    pub fn database(&self) -> &Database {
        &self.setup.database
    }

    /// Its Kafka group: its name, and on a shard `NAME@SHARD`. If a consumer of another database is in that group,
    /// it adds a suffix, which the log gives.
    pub fn group(&self) -> String {
        self.setup.group()
    }

    /// Its health, for a readiness check.
    pub fn health(&self) -> Health {
        self.setup.health.clone()
    }

    /// Its running counts.
    pub fn tally(&self) -> Tally {
        self.setup.tally.clone()
    }
}

impl Setup {
    pub(crate) fn group(&self) -> String {
        self.shard.as_ref().map_or_else(|| self.name.clone(), |shard| format!("{}@{shard}", self.name))
    }

    pub(crate) fn topics(&self) -> BTreeSet<&str> {
        self.routes.iter().map(|route| route.topic.as_str()).collect()
    }

    pub(crate) fn finish(mut self) -> Result<Arc<Self>> {
        let invalid = |problem: &str| Err(Error::Invalid(format!("the consumer {:?} {problem}", self.name)));
        check_name(&self.name)?;
        if self.routes.is_empty() {
            return invalid("has no topics");
        }
        let mut seen = BTreeSet::new();
        for route in &self.routes {
            check_topic(&route.topic)?;
            if !seen.insert((&route.topic, &route.event_type)) {
                return invalid(&format!("has two handlers for the same messages of {:?}", route.topic));
            }
        }
        if self.database.dialect() == Dialect::Sqlite {
            self.lanes = 1;
        }
        let setup = Arc::new(self);
        registration::note_in_process(&setup);
        Ok(setup)
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    if (1..=200).contains(&name.len()) && name.trim() == name && !name.contains('\0') {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the consumer {name:?} needs a name of 1 to 200 bytes, with no space at its ends"
    )))
}

impl<DB> fmt::Debug for Consumer<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("name", &self.setup.name).finish_non_exhaustive()
    }
}
