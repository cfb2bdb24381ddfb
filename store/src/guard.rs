//! The one table that compensations need in a database that has no others of evenkeel's.

use evenkeel_migrations::GUARD;

use crate::{Cause, Database, Result, sql};

impl Database {
    /// Whether compensations can run their SQL here.
    pub async fn has_guard(&self) -> Result<bool> {
        match sql("SELECT 1 FROM evenkeel_applied WHERE 1 = 0").script(&mut self.session().await?).await {
            Err(error) if error.cause() == Cause::Outage => Err(error),
            probed => Ok(probed.is_ok()),
        }
    }

    /// Creates the one table that compensations need for their SQL, unless it is there. Says whether it did.
    pub async fn create_guard(&self) -> Result<bool> {
        if self.has_guard().await? {
            return Ok(false);
        }
        let table = self.dialect().pick(GUARD.postgres, GUARD.mysql, GUARD.sqlite);
        sql(table).script(&mut self.session().await?).await.map(|()| true)
    }
}
