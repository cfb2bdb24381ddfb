//! What `evenkeel.toml` holds, overridden by the environment and by flags, and the parts that it describes.

use std::{
    collections::BTreeMap,
    num::{NonZeroU32, NonZeroUsize},
    path::Path,
};

use anyhow::{Result, bail};
use evenkeel_consumer::{Consumer, Isolation};
use evenkeel_coordinator::Coordinator;
use evenkeel_dashboard::Dashboard;
use evenkeel_http::Address;
use evenkeel_ops::Webhook;
use evenkeel_outbox::{Kafka, Relay};
use evenkeel_reconciler::{Job, Reconciler};
use evenkeel_shard::{Mover, Node, Replica, Shards};
use evenkeel_store::{Database, DatabaseUrl, RetryPolicy, Schema};
use serde::Deserialize;
use toml::Table;

use crate::{
    Global,
    config::{self, Length},
    kafka_settings::KafkaSection,
    output::Format,
    shard_settings::{ShardingSection, expand_sources},
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    database: DatabaseSection,
    kafka: KafkaSection,
    relay: RelaySection,
    consumers: BTreeMap<String, ConsumerSection>,
    jobs: BTreeMap<String, Job>,
    alerts: Option<Webhook>,
    coordinator: evenkeel_coordinator::Settings,
    dashboard: DashboardSection,
    shards: BTreeMap<String, Node>,
    sharding: ShardingSection,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct DashboardSection {
    listen: Option<String>,
    url: Option<Address>,
    mask: Vec<String>,
    session: Option<Length>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct DatabaseSection {
    url: Option<DatabaseUrl>,
    schema: Option<Schema>,
    #[serde(default)]
    replicas: Vec<Replica>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RelaySection {
    lease: Option<Length>,
    retention: Option<Length>,
    max_attempts: Option<NonZeroU32>,
    max_size: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ConsumerSection {
    topics: Vec<String>,
    sql: String,
    #[serde(default)]
    args: Vec<String>,
    sharded: Option<bool>,
    dedup_by: Option<Vec<String>>,
    max_attempts: Option<NonZeroU32>,
    timeout: Option<Length>,
    lanes: Option<NonZeroUsize>,
    batch_size: Option<NonZeroUsize>,
    isolation: Option<Isolation>,
    retention: Option<Length>,
}

pub(crate) struct Settings {
    pub(crate) url: DatabaseUrl,
    pub(crate) schema: Option<Schema>,
    pub(crate) format: Format,
    pub(crate) shards: Option<Shards>,
    /// False if `url` is a default.
    pub(crate) names_database: bool,
    chosen_shard: Option<String>,
    file: File,
}

/// Applies a setting if it was given.
fn with<B, T>(builder: B, setting: Option<T>, apply: impl FnOnce(B, T) -> B) -> B {
    match setting {
        Some(value) => apply(builder, value),
        None => builder,
    }
}

impl Settings {
    pub(crate) fn load(global: &Global) -> Result<Self> {
        let format = global.format.without_csv()?;
        let path = global.config.as_deref().or(Some(Path::new("evenkeel.toml")).filter(|path| path.exists()));
        let given = |flag: &Option<String>| flag.clone().filter(|value| !value.is_empty());
        let flags = [&global.database_url, &global.schema].map(given);
        let expand = |file: &mut Table| expand_sources(file, flags[0].as_deref(), flags[1].as_deref());
        let mut file: File =
            path.map(|path| config::read_adjusted(path, expand)).transpose()?.unwrap_or_default();
        let named =
            given(&global.database_url).map(|url| url.parse()).transpose()?.or(file.database.url.take());
        let names_database = named.is_some();
        let url = match named.or_else(|| file.shards.values().next().map(|first| first.url.clone())) {
            Some(url) => url,
            None => "sqlite:evenkeel.db".parse()?,
        };
        let schema =
            given(&global.schema).map(|name| name.parse()).transpose()?.or(file.database.schema.take());
        file.kafka.brokers = given(&global.brokers).or(file.kafka.brokers);
        let mut shards = None;
        if !file.shards.is_empty() {
            let listed =
                with(Shards::new(file.shards.clone())?, file.sharding.tables.clone(), Shards::tables);
            shards = Some(schema.iter().map(Schema::name).try_fold(listed, Shards::in_schema)?);
        }
        let chosen_shard = global.shard.clone();
        Ok(Self { url, schema, format, shards, names_database, chosen_shard, file })
    }

    /// Whether the database is also listed as a shard.
    pub(crate) fn is_shard(&self) -> bool {
        self.file.shards.values().any(|node| node.url == self.url)
    }

    /// The database with the replicas under `[database]`, if there are any.
    pub(crate) fn own_node(&self) -> Option<Node> {
        let replicas = &self.file.database.replicas;
        (!replicas.is_empty()).then(|| replicas.iter().cloned().fold(self.url.clone().into(), Node::replica))
    }

    /// The shard that `--shard` names, or else `own`.
    pub(crate) async fn chosen_shard(&self, own: &Database) -> Result<Database> {
        match (&self.shards, &self.chosen_shard) {
            (Some(shards), Some(name)) => {
                let shard = shards.get(name)?;
                return Ok(shard.check().await.map(|()| shard.database().clone())?);
            }
            (None, Some(_)) => bail!("--shard needs shards: list them under [shards]"),
            (Some(_), None) => tracing::info!("this looks only into {own}; for a shard, pass --shard NAME"),
            (None, None) => {}
        }
        Ok(own.clone())
    }

    pub(crate) fn mover(&self, shards: &Shards) -> Mover {
        let ShardingSection { lease, patience, .. } = self.file.sharding;
        let configured =
            self.file.consumers.iter().filter(|(_, it)| it.sharded == Some(false)).map(|(name, _)| name);
        let mover = with(
            Mover::new(shards).unsharded(configured.chain(&self.file.sharding.unsharded)),
            lease.map(|term| term.0),
            Mover::lease,
        );
        with(mover, patience.map(|patience| patience.0), Mover::patience)
    }

    pub(crate) fn database(&self) -> Result<Database> {
        self.with_schema(Database::open(&self.url)?)
    }

    /// The database, once it is known to be reachable and to have usable tables.
    pub(crate) async fn checked_database(&self) -> Result<Database> {
        let database = self.database()?;
        database.check().await?;
        Ok(database)
    }

    pub(crate) fn with_schema(&self, database: Database) -> Result<Database> {
        Ok(self.schema.iter().try_fold(database, |database, schema| database.in_schema(schema.name()))?)
    }

    /// `None` means local delivery.
    pub(crate) fn kafka(&self) -> Result<Option<Kafka>> {
        self.file.kafka.kafka()
    }

    pub(crate) fn relay(&self, database: &Database) -> Relay {
        let RelaySection { lease, retention, max_attempts, max_size } = self.file.relay;
        let relay = with(Relay::new(database), lease, |relay, term| relay.lease(term.0));
        let relay = with(relay, retention, |relay, retention| relay.retention(retention.0));
        let relay = with(relay, max_size, Relay::max_size);
        with(relay, max_attempts, |relay, attempts| relay.retry(policy(attempts)))
    }

    pub(crate) fn reconciler(&self, database: &Database) -> Result<Reconciler> {
        let reconciler = with(Reconciler::new(database), self.file.alerts.clone(), Reconciler::alerts)
            .mask(&self.file.dashboard.mask);
        Ok(self
            .file
            .jobs
            .iter()
            .try_fold(reconciler, |reconciler, (name, job)| reconciler.job(name, job.clone()))?)
    }

    pub(crate) fn coordinator(&self, database: &Database) -> Result<Coordinator> {
        Ok(self.file.coordinator.coordinator(database)?)
    }

    pub(crate) fn has_webhook(&self) -> bool {
        self.file.alerts.is_some()
    }

    pub(crate) fn dashboard(&self, reconciler: Reconciler) -> Result<Dashboard> {
        let DashboardSection { url, session, .. } = &self.file.dashboard;
        let dashboard = with(Dashboard::new(reconciler), self.shards.as_ref(), Dashboard::shards)
            .https(url.as_ref().is_some_and(|url| url.expose().scheme() == "https"));
        Ok(with(
            with(dashboard, session.map(|session| session.0), Dashboard::session),
            self.kafka()?,
            Dashboard::kafka,
        ))
    }

    /// Where `serve` listens unless a flag says otherwise.
    pub(crate) fn listen(&self) -> String {
        self.file.dashboard.listen.clone().unwrap_or_else(|| "127.0.0.1:8080".into())
    }

    /// The dashboard's address as browsers know it, if that is not where it listens.
    pub(crate) fn public_url(&self) -> Option<String> {
        self.file.dashboard.url.as_ref().map(|url| url.expose().origin().ascii_serialization())
    }

    /// Each consumer with each of its topics.
    pub(crate) fn consumed_topics(&self) -> impl Iterator<Item = (&String, &String)> {
        self.file
            .consumers
            .iter()
            .flat_map(|(name, section)| section.topics.iter().map(move |topic| (name, topic)))
    }

    /// The `sql` and `args` of one of the [`consumers`](Self::consumers).
    pub(crate) fn consumer_sql(&self, name: &str) -> (&str, &[String]) {
        let section = &self.file.consumers[name];
        (&section.sql, &section.args)
    }

    /// One that is `sharded` is there once for each shard.
    pub(crate) fn consumers(&self, database: &Database) -> Result<Vec<Consumer>> {
        let consumer = |database: &Database, name: &str, section: &ConsumerSection| -> Result<Consumer> {
            let mut consumer =
                Consumer::sql(database.clone(), name, &section.topics, &section.sql, &section.args)?;
            consumer =
                with(consumer, section.max_attempts, |consumer, attempts| consumer.retry(policy(attempts)));
            consumer = with(consumer, section.timeout.map(|timeout| timeout.0), Consumer::timeout);
            consumer = with(consumer, section.lanes.map(NonZeroUsize::get), Consumer::lanes);
            consumer = with(consumer, section.batch_size.map(NonZeroUsize::get), Consumer::batch_size);
            consumer = with(consumer, section.isolation, Consumer::isolation);
            consumer = with(consumer, section.retention.map(|retention| retention.0), Consumer::retention);
            consumer = self.file.consumers.keys().fold(consumer, |consumer, other| consumer.beside(other));
            Ok(section.dedup_by.iter().try_fold(consumer, |consumer, key| consumer.dedup_by_args(key))?)
        };
        let (mut consumers, has_tables) =
            (Vec::new(), self.file.sharding.tables.iter().flatten().next().is_some());
        for (name, section) in &self.file.consumers {
            match (section.sharded, &self.shards) {
                (Some(true), None) => bail!("the consumer `{name}` is `sharded`, and no [shards] are listed"),
                (Some(true), Some(shards)) => {
                    for shard in shards.iter() {
                        consumers.push(consumer(shard.database(), name, section)?.on_shard(shard.name()));
                    }
                }
                // On one shard it would write rows whose keys live on the others.
                (None, Some(_)) if has_tables && self.is_shard() => bail!(
                    "say where the consumer `{name}` runs: `sharded = true` for each message's shard, \
                     or `sharded = false` for [database] if it touches no declared table"
                ),
                _ => consumers.push(consumer(database, name, section)?),
            }
        }
        Ok(consumers)
    }
}

fn policy(max_attempts: NonZeroU32) -> RetryPolicy {
    RetryPolicy { max_attempts: max_attempts.get(), ..RetryPolicy::default() }
}
