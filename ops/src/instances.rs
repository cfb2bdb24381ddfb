//! The processes that are running, as they report themselves.

use std::time::Duration;

use evenkeel_store::{Database, Health, Insert, Result, Value, holder_name, now, sql};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::clipped;

const BEAT: Duration = Duration::from_secs(5);
/// One that has been silent for this long is forgotten.
const SILENCE: Duration = Duration::from_secs(30);

/// A running process.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Instance {
    /// Its host and process.
    pub name: String,
    /// Its version of evenkeel.
    pub version: String,
    /// What it runs.
    pub services: Vec<Service>,
    /// When it started.
    pub started_at: Timestamp,
    /// When it last reported.
    pub seen_at: Timestamp,
}

/// A part of an [`Instance`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Service {
    /// Its name.
    pub name: String,
    /// What is wrong with it, if anything.
    pub problem: Option<String>,
}

impl Instance {
    /// Those that have reported lately.
    pub async fn all(database: &Database) -> Result<Vec<Self>> {
        let recent = sql(
            "SELECT name, version, services, started_at, seen_at FROM evenkeel_instances WHERE seen_at > {now + $1} ORDER BY name",
        );
        let rows = recent.bind(Value::ago(SILENCE)).rows(&mut database.session().await?).await?;
        rows.iter()
            .map(|row| {
                Ok(Self {
                    name: row.get(0)?,
                    version: row.get(1)?,
                    services: row.json(2)?,
                    started_at: row.get(3)?,
                    seen_at: row.get(4)?,
                })
            })
            .collect()
    }

    /// Reports this process and the health of its services, until `shutdown` completes.
    pub async fn report(
        database: Database,
        services: Vec<(String, Health)>,
        shutdown: impl Future<Output = ()>,
    ) {
        let (name, started_at) = (holder_name(), Timestamp::now());
        let forget = async || {
            let gone = sql("DELETE FROM evenkeel_instances WHERE name = $1 OR seen_at < {now + $2}");
            gone.bind(&name).bind(Value::ago(SILENCE)).execute(&mut database.session().await?).await
        };
        let beat = async || {
            let services = services
                .iter()
                .map(|(name, health)| Service { name: name.clone(), problem: health.problem().map(clipped) });
            let (services, mut session) =
                (serde_json::to_string(&services.collect::<Vec<_>>())?, database.session().await?);
            Insert::into("evenkeel_instances")
                .column("name", [&name])
                .constant("version", env!("CARGO_PKG_VERSION"))
                .constant("services", services)
                .constant("started_at", started_at)
                .constant("seen_at", now(&mut session).await?)
                .or_replace("name")
                .execute(&mut session)
                .await
        };
        // The services themselves report an outage.
        let keep_beating = async {
            tokio::time::sleep(BEAT / 5).await;
            _ = forget().await;
            loop {
                _ = beat().await;
                tokio::time::sleep(BEAT).await;
            }
        };
        tokio::select! { () = shutdown => {}, () = keep_beating => {} }
        _ = tokio::time::timeout(Duration::from_secs(1), forget()).await;
    }
}
