//! A primary with its replicas, and how far those are behind.

use std::{str::FromStr, time::Duration};

use evenkeel_compare::scalar;
use evenkeel_store::{Database, DatabaseUrl, Error, Heartbeat, InvalidUrl, Length, Result, Schema};
use futures_util::future::join_all;
use serde::{Deserialize, Deserializer, Serialize};
use tokio::time::timeout;

/// How long a server may take to answer a question about its lag.
const DEADLINE: Duration = Duration::from_secs(2);

/// A database and its replicas. It deserialises from a URL, or from a table of these.
#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Node {
    /// The primary.
    pub url: DatabaseUrl,
    /// The primary's share of [`Read::Weighted`](crate::Read::Weighted). The default is 1.
    #[serde(default = "one")]
    pub weight: u32,
    /// Its replicas.
    #[serde(default)]
    pub replicas: Vec<Replica>,
}

/// A copy of a database. It deserialises from a URL, or from a table of these.
#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Replica {
    /// Where it is.
    pub url: DatabaseUrl,
    /// Its share of the reads that replicas take. The default is 1.
    #[serde(default = "one")]
    pub weight: u32,
    /// Further behind than this, it takes no reads and raises an alert. The default is 10 s.
    #[serde(default = "default_lag", deserialize_with = "length")]
    pub max_lag: Duration,
}

fn one() -> u32 {
    1
}

fn default_lag() -> Duration {
    Duration::from_secs(10)
}

fn length<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    scalar::word(from).map(|Length(length)| length)
}

macro_rules! from_url {
    ($type:ident, $remote:literal { $($field:ident: $default:expr),* }) => {
        impl From<DatabaseUrl> for $type {
            fn from(url: DatabaseUrl) -> Self {
                Self { url, weight: one(), $($field: $default),* }
            }
        }

        impl FromStr for $type {
            type Err = InvalidUrl;

            fn from_str(url: &str) -> Result<Self, InvalidUrl> {
                url.parse::<DatabaseUrl>().map(Self::from)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                #[derive(Deserialize)]
                #[serde(transparent)]
                struct Long(#[serde(with = $remote)] $type);
                scalar::word_or_table(from, |url: DatabaseUrl| Long(url.into())).map(|Long(it)| it)
            }
        }
    };
}

from_url!(Node, "Node" { replicas: Vec::new() });
from_url!(Replica, "Replica" { max_lag: default_lag() });

impl Node {
    /// Adds a replica.
    #[must_use]
    pub fn replica(mut self, replica: impl Into<Replica>) -> Self {
        self.replicas.push(replica.into());
        self
    }

    /// Measures each replica now, which takes up to a second where one is behind. It fails if the primary does.
    pub async fn lags(&self, schema: Option<&Schema>) -> Result<Vec<Lag>> {
        Gauge::new(self, schema)?.lags().await
    }
}

pub(crate) fn open(url: &DatabaseUrl, schema: Option<&Schema>) -> Result<Database> {
    in_schema(Database::open(url)?, schema)
}

pub(crate) fn in_schema(database: Database, schema: Option<&Schema>) -> Result<Database> {
    schema.into_iter().map(Schema::name).try_fold(database, Database::in_schema)
}

/// How far one replica is behind.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Lag {
    /// Its URL, without secrets.
    pub replica: String,
    /// The age of the latest heartbeat that it shows, or zero if that is the newest. Its lag is no more than this.
    pub seconds: Option<f64>,
    /// Why that is not known.
    pub error: Option<String>,
    /// Whether it is within its `max_lag`.
    pub healthy: bool,
}

/// Measures the replicas of one node.
#[derive(Debug)]
pub(crate) struct Gauge {
    pub(crate) node: Node,
    primary: Database,
    replicas: Vec<Database>,
}

impl Gauge {
    pub(crate) fn new(node: &Node, schema: Option<&Schema>) -> Result<Self> {
        let replicas =
            node.replicas.iter().map(|replica| open(&replica.url, schema)).collect::<Result<_>>()?;
        Ok(Self { node: node.clone(), primary: open(&node.url, schema)?, replicas })
    }

    pub(crate) async fn beat(&self) -> Result<Heartbeat> {
        within(DEADLINE, &self.primary, Heartbeat::write(&self.primary)).await
    }

    /// How far a replica is behind this beat, after it has had some time to catch up.
    pub(crate) async fn behind(
        &self,
        replica: usize,
        beat: &Heartbeat,
        patience: Duration,
    ) -> Result<Duration> {
        let replica = &self.replicas[replica];
        within(patience + DEADLINE, replica, beat.await_on(replica, patience)).await
    }

    pub(crate) async fn lags(&self) -> Result<Vec<Lag>> {
        if self.replicas.is_empty() {
            return Ok(Vec::new());
        }
        let beat = &self.beat().await?;
        let lags = self.node.replicas.iter().enumerate().map(|(index, replica)| async move {
            let behind = self.behind(index, beat, Duration::from_secs(1).min(replica.max_lag)).await;
            let lag =
                behind.map(|behind| if behind.is_zero() { behind } else { behind + beat.asked().elapsed() });
            Lag {
                replica: replica.url.to_string(),
                seconds: lag.as_ref().ok().map(|lag| lag.as_millis() as f64 / 1000.0),
                healthy: lag.as_ref().is_ok_and(|lag| *lag <= replica.max_lag),
                error: lag.err().map(|error| error.to_string()),
            }
        });
        Ok(join_all(lags).await)
    }
}

/// A call with a deadline. After a failure, the idle connections are likely dead too.
pub(crate) async fn within<T>(
    deadline: Duration,
    database: &Database,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    let late = |_| Err(Error::Unavailable(format!("{database} did not answer in {deadline:.0?}")));
    timeout(deadline, call).await.unwrap_or_else(late).inspect_err(|_| database.disconnect())
}
