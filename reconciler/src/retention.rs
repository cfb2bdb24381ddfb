//! Removes what has been settled for longer than a job's `retention`.

use std::time::Duration;

use evenkeel_store::{Error, Result, Value, sql};

use crate::{
    CompensationStatus as C, DiscrepancyStatus as D,
    book::{Book, shelves::bays},
    proof::keys,
    worker::Worker,
};

impl Worker {
    pub(crate) async fn prune(&self) -> Result<()> {
        self.end_interrupted(false).await?;
        self.prune_keys().await?;
        let (mut session, term) = (self.database.session().await?, || Value::ago(self.job.retention));
        // A discrepancy keeps its run, so without an old run nothing is old.
        let oldest = sql(
            "SELECT 1 FROM (SELECT started_at FROM evenkeel_runs WHERE job = $1 ORDER BY id LIMIT 1) oldest
                          WHERE started_at < {now + $2}",
        );
        if oldest.bind(&self.name).bind(term()).optional(&mut session).await?.is_none() {
            return Ok(());
        }
        // A job without periods would find an accepted difference again, and repair it again.
        let (settled, unless): (&[D], _) = match self.job.is_periodic() {
            true => (&[D::Resolved, D::Ignored], "c.status = 'running'"),
            false => (&[D::Resolved], "(c.status = 'running' OR c.unconfirmed = 1)"),
        };
        loop {
            let mut book = Book::open(&mut session, &self.name).await?;
            let old = sql(format!(
                "SELECT id FROM evenkeel_discrepancies d
                 WHERE bay = ANY($1) AND checked_at < {{now + $2}}
                   AND NOT EXISTS (SELECT 1 FROM evenkeel_events e WHERE e.discrepancy = d.id AND e.at >= {{now + $2}})
                   AND NOT EXISTS (SELECT 1 FROM evenkeel_compensations c WHERE c.discrepancy = d.id AND {unless})
                 LIMIT 2000"
            ));
            let ids: Vec<i64> =
                old.bind(bays(&self.name, settled)).bind(term()).patient().column(&mut book.tx).await?;
            if ids.is_empty() {
                sql("DELETE FROM evenkeel_runs WHERE job = $1 AND started_at < {now + $2}
                       AND id NOT IN (SELECT DISTINCT run FROM evenkeel_discrepancies WHERE bay = ANY($3))")
                .bind(&self.name)
                .bind(term())
                .bind(bays(&self.name, D::ALL))
                .patient()
                .execute(&mut book.tx)
                .await?;
                book.commit().await?;
                break;
            }
            let removed = book.remove(&ids).await?;
            let forget = sql("UPDATE evenkeel_jobs SET forgotten_until = {now + $2} WHERE name = $1");
            forget.bind(&self.name).bind(term()).execute(&mut book.tx).await?;
            book.commit().await?;
            // A record's repairs are numbered from the start again, so those guards would stop the next ones.
            let keys = removed
                .iter()
                .filter(|it| it.status == C::Done && !it.unconfirmed)
                .map(|it| &it.idempotency_key);
            for keys in keys.collect::<Vec<_>>().chunks(2000) {
                self.remove_guards("idempotency_key = ANY($1)", Value::list(keys.iter().copied())).await?;
            }
        }
        // Other jobs share the table, so the term is fixed.
        self.remove_guards("applied_at < {now + $1}", Value::ago(Duration::from_secs(400 * 86_400))).await
    }

    async fn prune_keys(&self) -> Result<()> {
        let mut session = self.database.session().await?;
        while !keys::expired(&self.name, &self.job, &mut session).await?.is_empty() {
            let mut book = Book::open(&mut session, &self.name).await?;
            if let Some(period) = keys::expired(&self.name, &self.job, &mut book.tx).await?.pop() {
                keys::forget(&self.name, &period, &mut book.tx).await?;
            }
            book.commit().await?;
        }
        Ok(())
    }

    async fn remove_guards(&self, condition: &str, value: Value<'_>) -> Result<()> {
        for target in self.sql_targets() {
            let mut session = target.session().await?;
            let mut tx = session.begin().await?;
            let old = sql(format!("DELETE FROM evenkeel_applied WHERE {condition}"));
            match old.bind(value.clone()).execute(&mut tx).await {
                // No compensation has run there yet.
                Err(Error::Setup(_)) => {}
                removed => removed.and(tx.commit().await)?,
            }
        }
        Ok(())
    }
}
