//! What people do with transactions, whichever coordinator drives them: look, retry, and step in.

use std::time::Duration;

use evenkeel_ops::{Act, Role, User, remark};
use evenkeel_store::{Database, Error, Result, Seen, Value, sql};
use serde::Serialize;
use serde_json::json;

use crate::{
    Status, Transaction,
    journal::{self, Change},
    machine::Event,
    record::{COLUMNS, Record},
};

/// The transactions in a database.
#[derive(Clone, Debug)]
pub struct Transactions {
    database: Database,
    seen: Option<Seen>,
}

/// How many have not ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Those under way.
    pub running: i64,
    /// Those that wait for a person.
    pub stuck: i64,
}

impl Transactions {
    /// The most that one call gives.
    pub const PAGE: usize = 500;

    /// Those in this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into(), seen: None }
    }

    /// Refuses to retry, complete or abort unless the transaction still stands where it was
    /// [`seen`](Transaction::seen), and to retry all unless exactly those are [`stuck`](Self::stuck) that were seen.
    #[must_use]
    pub fn expecting(self, seen: Option<Seen>) -> Self {
        Self { seen, ..self }
    }

    /// The one with this id.
    pub async fn get(&self, id: &str) -> Result<Transaction> {
        Record::load(&mut self.database.session().await?, &[id.into()]).await?.remove(0).map(Into::into)
    }

    /// Those with these ids, in order. An id that names none is left out.
    pub async fn get_many(&self, ids: &[String]) -> Result<Vec<Transaction>> {
        check_page(ids.len())?;
        let records = Record::load(&mut self.database.session().await?, ids).await?.into_iter();
        records.filter(|it| !matches!(it, Err(Error::Missing(_)))).map(|it| it.map(Into::into)).collect()
    }

    /// A page, newest first. For the next, pass the last one's id as `before`.
    pub async fn list(
        &self,
        status: Option<Status>,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Transaction>> {
        check_page(limit)?;
        if let Some(id) = before {
            self.get(id).await?;
        }
        let order = format!("ORDER BY created_at DESC, id DESC LIMIT {limit}");
        let cursor = "(SELECT created_at FROM evenkeel_transactions WHERE id = $1)";
        let older =
            before.map(|_| format!("AND created_at <= {cursor} AND (created_at < {cursor} OR id < $1)"));
        // A page of each status from the index, and then the newest of those.
        let page = |status: &Status| {
            let older = older.as_deref().unwrap_or_default();
            format!(
                "SELECT id, created_at FROM (SELECT id, created_at FROM evenkeel_transactions
                                             WHERE status = '{status}' {older} {order}) page"
            )
        };
        let statuses = status.as_ref().map_or(Status::ALL, std::slice::from_ref);
        let pages = statuses.iter().map(page).collect::<Vec<_>>().join(" UNION ALL ");
        let select = sql(format!(
            "SELECT {COLUMNS} FROM evenkeel_transactions
             WHERE id IN (SELECT id FROM (SELECT id FROM ({pages}) pages {order}) newest) {order}"
        ));
        let rows = before.into_iter().fold(select, |select, id| select.bind(id));
        let rows = rows.rows(&mut self.database.session().await?).await?;
        rows.iter().map(|row| Record::read(row).map(Into::into)).collect()
    }

    /// How many are running, and how many stuck.
    pub async fn counts(&self) -> Result<Counts> {
        let counts = sql("SELECT (SELECT count(*) FROM evenkeel_transactions WHERE status = 'running'),
                                 (SELECT count(*) FROM evenkeel_transactions WHERE status = 'stuck')");
        let row = counts.row(&mut self.database.session().await?).await?;
        Ok(Counts { running: row.get(0)?, stuck: row.get(1)? })
    }

    /// Gives a stuck transaction's call its attempts anew.
    pub async fn retry(&self, by: &User, id: &str) -> Result<Transaction> {
        by.require(Role::Operator)?;
        self.step_in(by, "transaction.retry", id, None, Event::Retried(by.name())).await
    }

    /// The fingerprint of all that are stuck.
    pub async fn stuck(&self) -> Result<Seen> {
        Ok(fingerprint(&self.stuck_rows().await?))
    }

    /// The id and the stamp of each that is stuck.
    async fn stuck_rows(&self) -> Result<Vec<(String, i64)>> {
        let stuck = sql("SELECT id, stamp FROM evenkeel_transactions WHERE status = 'stuck'");
        let rows = stuck.rows(&mut self.database.session().await?).await?;
        rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
    }

    /// Retries all that are stuck now, as after a participant's outage, and counts them.
    pub async fn retry_all(&self, by: &User) -> Result<u64> {
        let stuck = self.stuck_rows().await?;
        fingerprint(&stuck).check(self.seen, "the set of stuck transactions")?;
        let retry = async {
            let mut count = 0;
            for page in stuck.chunks(200) {
                let ids: Vec<_> = page.iter().map(|(id, _)| id.clone()).collect();
                let mut changes = Vec::new();
                for (record, (_, stamp)) in Record::load_on(&self.database, &ids).await?.into_iter().zip(page)
                {
                    let mut record = record?;
                    // One that has been written since is no longer the one that was seen.
                    if record.stamp == *stamp {
                        record.apply(Event::Retried(by.name()))?;
                        changes.push(Change::handing_over(record));
                    }
                }
                count += journal::commit(&self.database, changes).await?.iter().flatten().count() as u64;
            }
            Ok(count)
        };
        Act::new(by, "transaction.retry", "transactions").around(&self.database, retry).await
    }

    /// Records that the stuck call's work was done by hand, so that the transaction goes on without it.
    /// For a check-back it means that the sender did commit.
    pub async fn complete(&self, by: &User, id: &str, reason: &str) -> Result<Transaction> {
        by.require_person(Role::Operator)?;
        let reason = remark("reason", reason)?;
        let why = format!("{}: {reason}", by.name());
        self.step_in(by, "transaction.complete", id, Some(reason), Event::Completed(&why)).await
    }

    /// Aborts a transaction that is not decided yet. Its [`irreversible`](Transaction::irreversible) steps stay in effect,
    /// and its reason names them.
    pub async fn abort(&self, by: &User, id: &str, reason: &str) -> Result<Transaction> {
        by.require_person(Role::Operator)?;
        let reason = remark("reason", reason)?;
        let why = format!("{} aborted it: {reason}", by.name());
        self.step_in(by, "transaction.abort", id, Some(reason), Event::Aborted(&why)).await
    }

    async fn step_in(
        &self,
        by: &User,
        action: &str,
        id: &str,
        reason: Option<&str>,
        event: Event<'_>,
    ) -> Result<Transaction> {
        let state =
            |record: &Record| json!({ "status": record.progress.status(), "phase": record.progress.phase });
        let mut session = self.database.session().await?;
        loop {
            let mut record = Record::load(&mut session, &[id.into()]).await?.remove(0)?;
            record.seen().check(self.seen, "the transaction")?;
            let act = Act::new(by, action, format!("transaction {id}")).reason(reason).before(state(&record));
            if !record.apply(event.clone())? {
                return Ok(record.into());
            }
            let mut tx = session.begin().await?;
            let changes = [Change::handing_over(record.clone())];
            if journal::write(&self.database, &mut tx, &changes).await?[0].stamp.is_some() {
                act.after(state(&record)).record(&mut tx).await?;
                return tx.commit().await.map(|()| record.into());
            }
            tx.rollback().await?;
        }
    }

    /// Removes a coordinator's transactions that ended longer ago than `retention`.
    pub(crate) async fn prune(&self, coordinator: &str, retention: Duration) -> Result<()> {
        let find = sql("SELECT id FROM evenkeel_transactions
                        WHERE status IN ('committed', 'aborted') AND created_at < {now + $1}
                          AND updated_at < {now + $1} AND coordinator = $2
                        LIMIT 1000");
        let remove = sql("DELETE FROM evenkeel_transactions WHERE updated_at < {now + $1} AND id = ANY($2)");
        let term = Value::ago(retention);
        self.database.sweep::<String>(find.bind(term.clone()).bind(coordinator), remove.bind(term)).await
    }
}

fn fingerprint(rows: &[(String, i64)]) -> Seen {
    rows.iter().map(|(id, stamp)| Seen::of(&format!("{id} {stamp}"))).sum()
}

fn check_page(size: usize) -> Result<()> {
    match size {
        ..=Transactions::PAGE => Ok(()),
        _ => Err(Error::Invalid(format!("ask for at most {} transactions at once", Transactions::PAGE))),
    }
}
