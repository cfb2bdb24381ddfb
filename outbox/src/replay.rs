//! Copying messages out of the log, page by page: to publish them again, or to cancel them.

use evenkeel_store::{Error, Executor, Records, Result, Row, Seen, Session, Value, sql};

use crate::{
    Filter, Messages, Status,
    enqueue::append,
    log::{self, Pages},
    relay::schedule,
    replay_mark::ReplayMark,
};

/// The messages that matched a filter when the walk began, oldest first.
struct Walk {
    filter: Filter,
    pages: Pages,
    after: i64,
    until: i64,
    /// Their numbers in order, if they were settled on beforehand.
    chosen: Option<Vec<i64>>,
}

impl Walk {
    async fn new(filter: &Filter, status: Status, session: &mut Session) -> Result<Self> {
        let until = sql("SELECT max(seq) FROM evenkeel_outbox").row(session).await?.get::<Option<i64>>(0)?;
        let filter = Filter { status: Some(status), ..filter.clone() };
        let after = filter.lowest_seq(session).await? - 1;
        let pages = Pages::new(session.dialect(), log::source(session).await?, usize::MAX);
        Ok(Self { filter, pages, after, until: until.unwrap_or(0), chosen: None })
    }

    async fn published(filter: &Filter, session: &mut Session) -> Result<Self> {
        if filter.status.is_some_and(|status| status != Status::Published) {
            return Err(Error::Invalid(
                "only published messages can be replayed; retry the failed ones".into(),
            ));
        }
        Self::new(filter, Status::Published, session).await
    }

    /// Settles on the messages that match now, and gives their fingerprint.
    async fn choose(&mut self, session: &mut Session) -> Result<Seen> {
        let chosen = self.chosen.insert(Vec::new());
        let mut seen = Seen::default();
        let add = |row: Row| {
            let seq = row.get(0)?;
            chosen.push(seq);
            seen += Seen::of(&format!("{seq} {}", row.get::<String>(1)?));
            Ok(())
        };
        if let Some(select) = self.filter.in_log("seq, id", session.dialect()) {
            select.push("ORDER BY seq").for_each(session, add).await?;
        }
        Ok(seen)
    }

    async fn next(&mut self, session: &mut Session) -> Result<Option<Records>> {
        let mut page = self.pages.start();
        let dialect = session.dialect();
        let Some(select) = self.filter.in_log("seq", dialect) else { return Ok(None) };
        let select = select.and("seq > ?", Some(self.after)).and("seq <= ?", Some(self.until));
        let seqs: Vec<i64> = match &self.chosen {
            Some(all) => all[all.partition_point(|seq| *seq <= self.after)..]
                .iter()
                .take(page.room())
                .copied()
                .collect(),
            None => select.push(&format!("ORDER BY seq LIMIT {}", page.room())).column(session).await?,
        };
        let Some(&last) = seqs.last() else { return Ok(None) };
        let columns = page.columns();
        let rows = sql(format!("SELECT {columns} FROM evenkeel_outbox WHERE seq = ANY($1) ORDER BY seq"));
        self.after = page.fill(rows.bind(Value::list(seqs)), session).await?.unwrap_or(last);
        Ok(Some(page.finish()))
    }
}

impl Messages {
    /// Publishes the matching published messages again, in their order and with their ids, and counts them.
    /// A consumer that has handled one skips it.
    pub async fn replay(&self, filter: &Filter) -> Result<u64> {
        let mut session = self.database.session().await?;
        let mut walk = Walk::published(filter, &mut session).await?;
        let mark = ReplayMark::of(filter, &mut session).await?;
        if self.seen.is_some() || mark.is_whole() {
            walk.choose(&mut session).await?.check(self.seen, "the set of messages")?;
        }
        let mut replayed = 0;
        while let Some(page) = walk.next(&mut session).await? {
            // The time stays, so that a consumer can tell a message that is older than its inbox.
            replayed += append(self.database.dialect(), &mark.apply(&page, &mut Vec::new()))
                .column("created_at", page.iter().map(|record| record.created_at))
                .column("replay_of", page.iter().map(|record| record.seq))
                .execute(&mut session)
                .await?;
        }
        Ok(replayed)
    }

    /// The fingerprint of the messages that a replay would publish again.
    pub async fn preview_replay(&self, filter: &Filter) -> Result<Seen> {
        let mut session = self.database.session().await?;
        Walk::published(filter, &mut session).await?.choose(&mut session).await
    }

    /// Does for the matching scheduled messages what the relay does on reading them, so that they can be discarded.
    pub(crate) async fn set_scheduled_aside(&self, filter: &Filter) -> Result<()> {
        let mut session = self.database.session().await?;
        let mut walk = Walk::new(filter, Status::Scheduled, &mut session).await?;
        while let Some(page) = walk.next(&mut session).await? {
            schedule::keep(&mut session, &page.iter().collect::<Vec<_>>()).await?;
        }
        Ok(())
    }
}
