//! Pausing a relay or a consumer in every process that runs it.

use std::{pin::pin, time::Duration};

use futures_util::future::{Either, select};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{Cause, Database, Executor, Health, Result, Supervisor, sql};

const POLL: Duration = Duration::from_secs(1);

/// A service that a person has paused. It stays so through restarts, until someone resumes it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pause {
    /// `relay:` and a subscription, or `consumer:` and a name.
    pub service: String,
    /// Who paused it.
    pub by: String,
    /// When.
    pub since: Timestamp,
}

impl Pause {
    /// All that are in force.
    pub async fn all(on: &mut impl Executor) -> Result<Vec<Self>> {
        let rows =
            sql("SELECT service, actor, paused_at FROM evenkeel_pauses ORDER BY service").rows(on).await?;
        rows.iter()
            .map(|row| Ok(Self { service: row.get(0)?, by: row.get(1)?, since: row.get(2)? }))
            .collect()
    }

    /// Pauses a service in someone's name, or with `None` resumes it. Says whether that changed anything.
    pub async fn set(on: &mut impl Executor, service: &str, by: Option<&str>) -> Result<bool> {
        let change = match by {
            Some(by) => sql("INSERT {ignore} INTO evenkeel_pauses VALUES ($1, $2, {now}) {if absent}")
                .bind(service)
                .bind(by),
            None => sql("DELETE FROM evenkeel_pauses WHERE service = $1").bind(service),
        };
        Ok(change.execute(on).await? > 0)
    }

    /// Waits until the service is known not to be paused, and gives a token for one stint of its work. Run that with
    /// [`watch`](Self::watch). It gives `None` once `stop` is cancelled.
    #[doc(hidden)]
    pub async fn wait(
        database: &Database,
        service: &str,
        health: &Health,
        stop: &CancellationToken,
    ) -> Option<CancellationToken> {
        let wait = async {
            let mut supervisor = Supervisor::new(service.into(), database, health);
            loop {
                match is_paused(database, service).await {
                    Ok(false) => return,
                    Ok(true) => {
                        health.beat();
                        sleep(POLL).await;
                    }
                    // The service makes the same check before any work, and ends with its error.
                    Err(error) if error.cause() != Cause::Outage && is_unusable(database).await => return,
                    Err(error) => supervisor.wait(&error).await,
                }
            }
        };
        stop.run_until_cancelled(wait).await.filter(|()| !stop.is_cancelled()).map(|()| stop.child_token())
    }

    /// Runs a stint, and cancels its token when the service is paused.
    #[doc(hidden)]
    pub async fn watch<T>(
        database: &Database,
        service: &str,
        stint: &CancellationToken,
        work: impl Future<Output = T>,
    ) -> T {
        let watch = async {
            sleep(POLL).await;
            // An outage is for the service to report.
            while !matches!(is_paused(database, service).await, Ok(true)) {
                sleep(POLL).await;
            }
            tracing::info!("{service} is paused");
            stint.cancel();
            std::future::pending().await
        };
        let (Either::Left((outcome, _)) | Either::Right((outcome, _))) =
            select(pin!(work), pin!(watch)).await;
        outcome
    }
}

async fn is_paused(database: &Database, service: &str) -> Result<bool> {
    let pause = sql("SELECT 1 FROM evenkeel_pauses WHERE service = $1").bind(service);
    Ok(pause.optional(&mut database.session().await?).await?.is_some())
}

async fn is_unusable(database: &Database) -> bool {
    database.check().await.is_err_and(|error| !matches!(error.cause(), Cause::Outage | Cause::Contention))
}
