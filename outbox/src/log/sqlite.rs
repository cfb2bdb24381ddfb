//! Reading the log on SQLite, where one writer at a time makes `seq` the order of commits.

use evenkeel_store::{Result, Session, Sql, Tx, sql};

use super::Page;

pub(super) const FIRST_UNPASSED: &str = "SELECT min(last_seq) + 1 FROM evenkeel_subscriptions";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    seq: i64,
}

impl Position {
    pub(super) async fn end(session: &mut Session) -> Result<Self> {
        Ok(Self { seq: sql("SELECT coalesce(max(seq), 0) FROM evenkeel_outbox").row(session).await?.get(0)? })
    }

    pub(super) async fn load(tx: &mut Tx<'_>, subscription: &str) -> Result<Self> {
        let row = sql("SELECT last_seq FROM evenkeel_subscriptions WHERE name = $1")
            .bind(subscription)
            .row(tx)
            .await?;
        Ok(Self { seq: row.get(0)? })
    }

    pub(super) fn update(&self) -> Sql<'_> {
        sql("UPDATE evenkeel_subscriptions SET last_seq = $1 WHERE TRUE").bind(self.seq)
    }

    pub(super) async fn read(&mut self, session: &mut Session, page: &mut Page<'_>) -> Result<()> {
        let columns = page.columns();
        let rows = sql(format!("SELECT {columns} FROM evenkeel_outbox WHERE seq > $1 ORDER BY seq LIMIT $2"));
        self.seq = page.fill(rows.bind(self.seq).bind(page.room()), session).await?.unwrap_or(self.seq);
        Ok(())
    }
}
