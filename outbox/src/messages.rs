//! Looking messages up, and deciding about those that wait.

use std::cmp::Reverse;

use evenkeel_store::{
    Database, Executor, Records, Result, Seen,
    held::{self, Decision, Selection, Side},
    sql,
};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Filter, MessageStatus, Status, log,
    status::{LOGGED_COLUMNS, logged, set_aside},
};

/// Pending messages are counted one by one up to here, and estimated beyond.
const EXACT_COUNT: i64 = 10_000;

/// What an outbox has not delivered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Backlog {
    /// Messages that a relay has yet to read. Above 10,000 it is an estimate.
    pub pending: i64,
    /// When the first of them was enqueued.
    pub oldest_pending: Option<Timestamp>,
    /// Messages that wait for their time.
    pub scheduled: i64,
    /// Messages that wait behind a failed one.
    pub held: i64,
    /// Messages that could not be published.
    pub failed: i64,
}

/// The messages of an outbox.
#[derive(Clone, Debug)]
pub struct Messages {
    pub(crate) database: Database,
    pub(crate) seen: Option<Seen>,
}

impl Messages {
    /// Those in this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into(), seen: None }
    }

    /// Refuses to retry, discard or replay unless the messages are exactly those that were `seen`, in a group of
    /// [`failures`](Self::failures) or a [`preview`](Self::preview).
    #[must_use]
    pub fn expecting(self, seen: Option<Seen>) -> Self {
        Self { seen, ..self }
    }

    /// The message with this id, until retention removes it.
    pub async fn get(&self, id: &str) -> Result<Option<MessageStatus>> {
        Ok(self.list(&Filter::id(id), None, 1).await?.pop())
    }

    /// A page of messages, newest first. For the next page, pass the last one's `seq` as `before`.
    pub async fn list(
        &self,
        filter: &Filter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<MessageStatus>> {
        let (mut session, limit) = (self.database.session().await?, limit.min(i32::MAX as usize));
        // A look-up by id needs no bounds, and is spared the transaction.
        if filter.id.is_some() {
            return Self::page(filter, None, before, limit, &mut session).await;
        }
        let lowest = if before.is_none() { filter.lowest_seq(&mut session).await? } else { 0 };
        let mut tx = session.snapshot().await?;
        let lowest = lowest.max(Self::filled_from(filter, before, limit, &mut tx).await?);
        let page = Self::page(filter, Some(lowest).filter(|seq| *seq > 0), before, limit, &mut tx).await?;
        tx.rollback().await.map(|()| page)
    }

    /// The `seq` from which on the set-aside messages alone fill a page, or 0. Without this bound, the search of the log
    /// would pass over every one of them.
    async fn filled_from(
        filter: &Filter,
        before: Option<i64>,
        limit: usize,
        on: &mut impl Executor,
    ) -> Result<i64> {
        if filter.in_log("seq", on.dialect()).is_none() {
            return Ok(0);
        }
        let page = Self::set_aside_page(filter, before, limit, on).await?;
        Ok(page.iter().map(|message| message.seq).min().filter(|_| page.len() >= limit).unwrap_or(0))
    }

    /// At least `limit` of them, unless there are no more.
    async fn set_aside_page(
        filter: &Filter,
        before: Option<i64>,
        limit: usize,
        on: &mut impl Executor,
    ) -> Result<Vec<MessageStatus>> {
        let Some(selection) = filter.set_aside() else { return Ok(Vec::new()) };
        // A message has a row for each subscription that has set it aside.
        let mut rows = limit;
        loop {
            let mut page: Vec<_> =
                selection.list(on, before, rows).await?.into_iter().map(set_aside).collect();
            let is_all = page.len() < rows;
            page.dedup_by_key(|message| message.seq);
            if is_all || page.len() >= limit {
                return Ok(page);
            }
            rows *= 2;
        }
    }

    async fn page(
        filter: &Filter,
        lowest: Option<i64>,
        before: Option<i64>,
        limit: usize,
        on: &mut impl Executor,
    ) -> Result<Vec<MessageStatus>> {
        let mut found = Vec::new();
        // The log comes first: a message that is set aside between the two reads is then found twice, not missed.
        if let Some(select) = filter.in_log(LOGGED_COLUMNS, on.dialect()) {
            let published = filter.status == Some(Status::Published);
            let highest = if published { Some(log::last_passed(on).await?) } else { None };
            let page = select
                .and("seq <= ?", highest)
                .and("seq >= ?", lowest)
                .and("seq < ?", before)
                .push(&format!("ORDER BY seq DESC LIMIT {limit}"));
            found = page.rows(on).await?.iter().map(logged).collect::<Result<_>>()?;
        }
        found.extend(Self::set_aside_page(filter, before, limit, on).await?);
        found.sort_by_key(|message| (Reverse(message.seq), message.place.is_none()));
        found.dedup_by_key(|message| message.seq);
        found.truncate(limit);
        Ok(found)
    }

    /// The message's payload and headers, as a page of one record, or of none if it has been removed since.
    pub async fn contents(&self, message: &MessageStatus) -> Result<Records> {
        let mut session = self.database.session().await?;
        if let Some(place) = message.place {
            return held::read(&mut session, &[place]).await;
        }
        let mut pages =
            log::Pages::new(self.database.dialect(), log::source(&mut session).await?, usize::MAX);
        let mut page = pages.start();
        let row = sql(format!("SELECT {} FROM evenkeel_outbox WHERE seq = $1", page.columns()));
        page.fill(row.bind(message.seq), &mut session).await?;
        Ok(page.finish())
    }

    /// Has the relay try the matching failed messages now, and counts them.
    pub async fn retry(&self, filter: &Filter) -> Result<u64> {
        self.decide(filter, Decision::Retry).await
    }

    /// Gives up the matching failed, held and scheduled messages, and counts them. Those behind them go on.
    pub async fn discard(&self, filter: &Filter) -> Result<u64> {
        self.decide(filter, Decision::Discard).await
    }

    /// Cancels a scheduled message. If this returns true, it will never be published.
    pub async fn cancel(&self, id: &str) -> Result<bool> {
        Ok(self.discard(&Filter { status: Some(Status::Scheduled), ..Filter::id(id) }).await? > 0)
    }

    /// The fingerprint of the messages that a retry or a discard would change.
    pub async fn preview(&self, filter: &Filter, decision: Decision) -> Result<Seen> {
        let Some(selection) = self.selection(filter, decision).await? else { return Ok(Seen::default()) };
        selection.preview(&self.database, decision).await
    }

    async fn decide(&self, filter: &Filter, decision: Decision) -> Result<u64> {
        let Some(selection) = self.selection(filter, decision).await? else { return Ok(0) };
        selection.decide(&self.database, decision, self.seen).await
    }

    async fn selection<'a>(&self, filter: &'a Filter, decision: Decision) -> Result<Option<Selection<'a>>> {
        if decision == Decision::Discard && filter.status.is_none_or(|status| status == Status::Scheduled) {
            self.set_scheduled_aside(filter).await?;
        }
        Ok(filter.set_aside())
    }

    /// The most frequent errors among the failed messages. A group spans the subscriptions, as a decision does.
    pub async fn failures(&self, limit: usize) -> Result<Vec<held::Group>> {
        let failed = Selection { states: Status::Failed.states(), ..Selection::all(Side::Relay) };
        let mut groups = Vec::<held::Group>::new();
        for group in failed.by_error(&mut self.database.session().await?, limit).await? {
            match groups.iter_mut().find(|same| same.error == group.error) {
                Some(same) => {
                    same.owner = format!("{}, {}", same.owner, group.owner);
                    same.merge(&group);
                }
                None => groups.push(group),
            }
        }
        groups.sort_by_key(|group| Reverse(group.count));
        Ok(groups)
    }

    /// The subscriptions that read it, each with the kind of its publisher.
    pub async fn subscriptions(&self) -> Result<Vec<(String, String)>> {
        let all = sql("SELECT name, publisher FROM evenkeel_subscriptions ORDER BY name");
        all.rows(&mut self.database.session().await?)
            .await?
            .iter()
            .map(|row| Ok((row.get(0)?, row.get(1)?)))
            .collect()
    }

    /// Counts what is not delivered.
    pub async fn backlog(&self) -> Result<Backlog> {
        let mut session = self.database.session().await?;
        let mut tx = session.snapshot().await?;
        let first = log::first_unpassed(&mut tx, EXACT_COUNT).await?;
        let counted = sql(format!(
            "SELECT count(*), min(created_at), max(seq), (SELECT max(seq) FROM evenkeel_outbox)
             FROM (SELECT seq, created_at FROM evenkeel_logged WHERE seq >= $1 AND passed = 0
                   ORDER BY seq LIMIT {EXACT_COUNT}) pending"
        ));
        let row = counted.bind(first).row(&mut tx).await?;
        let mut backlog = Backlog { pending: row.get(0)?, oldest_pending: row.get(1)?, ..Backlog::default() };
        if backlog.pending == EXACT_COUNT {
            backlog.pending += row.get::<i64>(3)? - row.get::<i64>(2)?;
        }
        for (_, state, count) in Selection::all(Side::Relay).count(&mut tx).await? {
            match Status::of(state) {
                Status::Scheduled => backlog.scheduled += count,
                Status::Held => backlog.held += count,
                Status::Failed => backlog.failed += count,
                _ => {}
            }
        }
        tx.rollback().await.map(|()| backlog)
    }
}
