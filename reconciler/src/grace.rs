//! The end of grace periods.

use std::time::Duration;

use evenkeel_ops::{Alert, AlertKind};
use evenkeel_store::{Cause, Item, Result, RetryPolicy, now, sql};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::{
    Changes, DiscrepancyStatus,
    book::shelves::bay,
    look,
    worker::{PATIENCE, Worker},
};

impl Worker {
    /// Opens the discrepancies whose wait is over, if they still differ.
    pub(crate) async fn end_grace(
        &self,
        item: &Item,
        changes: &mut Changes,
        stop: &CancellationToken,
    ) -> Result<()> {
        let waiting = |columns: &str| {
            sql(format!("SELECT {columns} FROM evenkeel_discrepancies WHERE bay = $1"))
                .bind(bay(&self.name, DiscrepancyStatus::Waiting))
        };
        let pass = async {
            while !stop.is_cancelled() {
                let ripe = waiting("id").push(&format!("AND opens_at <= {{now}} LIMIT {}", look::KEYS * 25));
                let ids = ripe.column(&mut self.database.session().await?).await?;
                let before = *changes;
                for ids in ids.chunks(look::KEYS).take_while(|_| !stop.is_cancelled()) {
                    // Opening one repairs nothing, so the stored rows will do.
                    if let Err(error) = self.refresh_files(ids).await {
                        tracing::warn!("{}: {}", self.name, self.conceal(error));
                    }
                    *changes += match self.review(ids, true).await {
                        // A key that cannot be looked up must not stay out of sight.
                        Err(error) if error.cause() == Cause::Permanent => self.review(ids, false).await?,
                        reviewed => reviewed?,
                    };
                }
                if *changes == before {
                    break;
                }
            }
            Ok(())
        };
        let outcome: Result<()> = pass.await.map_err(|error| self.conceal(error));

        let mut session = self.database.session().await?;
        let first = waiting("min(opens_at)").row(&mut session).await?.get::<Option<Timestamp>>(0)?;
        match (&outcome, first) {
            (Ok(()), None) => item.finish(&mut session).await?,
            (Ok(()), Some(first)) => {
                let delay =
                    first.duration_since(now(&mut session).await?).try_into().unwrap_or(Duration::ZERO);
                item.put_off(&mut session, delay.max(Duration::from_millis(100))).await?;
            }
            (Err(error), _) => {
                let mut tx = session.begin().await?;
                item.put_off(&mut tx, PATIENCE.wait(item.attempts)).await?;
                if item.attempts >= RetryPolicy::default().max_attempts {
                    let message =
                        format!("{}: waiting discrepancies cannot be checked again: {error}", self.name);
                    Alert { kind: AlertKind::RunFailed, job: &self.name, occasion: "grace", message }
                        .raise(&mut tx)
                        .await?;
                }
                tx.commit().await?;
            }
        }
        outcome
    }
}
