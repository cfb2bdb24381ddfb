//! Finding a page of discrepancies or compensations among millions, through indexes alone.

use evenkeel_compare::Kind;
use evenkeel_store::{Dialect, Executor, Result, Sql, Tx, Value, sql};
use jiff::Timestamp;
use serde::Deserialize;

use super::Desk;
use crate::{
    Compensation, CompensationStatus, Discrepancy, DiscrepancyStatus,
    book::{rows, shelves::bay},
    discrepancy::{job_seed, key_hash},
};

/// The shelves that are looked up at a time. A page seldom needs more.
const SHELVES: usize = 1000;

/// Which discrepancies. Every field that is set must match.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct DiscrepancyFilter {
    /// Their job.
    pub job: Option<String>,
    /// Their status.
    pub status: Option<DiscrepancyStatus>,
    /// Their kind.
    pub kind: Option<Kind>,
    /// Their key's values, joined by commas.
    pub key: Option<String>,
    /// Their period.
    pub period: Option<String>,
    /// Their currency.
    pub currency: Option<String>,
    /// Who looks after them.
    pub assignee: Option<String>,
    /// Opened at this time or later.
    pub since: Option<Timestamp>,
    /// Opened before this time.
    pub until: Option<Timestamp>,
}

/// Which compensations. Every field that is set must match.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct CompensationFilter {
    /// Their job.
    pub job: Option<String>,
    /// Their status.
    pub status: Option<CompensationStatus>,
    /// Only those that this person has neither proposed nor approved.
    pub awaiting: Option<String>,
}

impl DiscrepancyFilter {
    /// Adds the conditions that shelves and rows have in common.
    fn narrow<'a>(&'a self, select: Sql<'a>) -> Sql<'a> {
        select
            .and("job = ?", self.job.as_ref())
            .and("status = ?", self.status)
            .and("kind = ?", self.kind.map(Kind::name))
            .and("period = ?", self.period.as_ref())
            .and("currency = ?", self.currency.as_ref().map(|currency| currency.to_uppercase()))
            .and("opens_at >= ?", self.since)
            .and("opens_at < ?", self.until)
    }
}

impl Desk {
    /// A page of discrepancies, newest first. For the next, pass the last one's `id` as `before`.
    pub async fn discrepancies(
        &self,
        filter: &DiscrepancyFilter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<Discrepancy>> {
        let mut session = self.database.session().await?;
        let assignee = filter.assignee.as_ref().map(|name| name.trim().to_lowercase());
        let select = filter.narrow(rows::select_discrepancies());
        let mut found = if let Some(key) = &filter.key {
            let jobs = self.jobs().await?;
            let hashes = jobs.iter().map(|job| key_hash(job_seed(job), key)).chain([0]);
            // With no order and no other indexed condition, no planner is tempted by another index.
            let select = select.and("key_hash = ANY(?)", Some(Value::list(hashes)));
            let mut found = rows::discrepancies(select, &mut session).await?;
            found.retain(|it| {
                before.is_none_or(|before| it.id < before) && (assignee.is_none() || assignee == it.assignee)
            });
            found
        } else if filter.assignee.is_some() || *filter == DiscrepancyFilter::default() {
            let select = select.and("assignee = ?", assignee).and("id < ?", before);
            rows::discrepancies(select.push(&format!("ORDER BY id DESC LIMIT {limit}")), &mut session).await?
        } else {
            let mut page = Page { table: "evenkeel_discrepancies", before, limit, ids: Vec::new() };
            let mut tx = session.snapshot().await?;
            page.fill_from_shelves(filter, &mut tx).await?;
            let found = rows::discrepancies(page.rows(rows::select_discrepancies()), &mut tx).await?;
            tx.rollback().await.map(|()| found)?
        };
        found.sort_by_key(|it| -it.id);
        found.truncate(limit);
        Ok(found)
    }

    /// A page of compensations, newest first. For the next, pass the last one's `id` as `before`.
    pub async fn compensations(
        &self,
        filter: &CompensationFilter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<Compensation>> {
        self.current(|| self.stored_compensations(filter, before, limit)).await
    }

    async fn stored_compensations(
        &self,
        filter: &CompensationFilter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<Compensation>> {
        let (jobs, mut session) = (self.jobs().await?, self.database.session().await?);
        let mut page = Page { table: "evenkeel_compensations", before, limit, ids: Vec::new() };
        let mut tx = session.snapshot().await?;
        let statuses =
            || CompensationStatus::ALL.iter().filter(|it| filter.status.is_none_or(|only| only == **it));
        for job in jobs.iter().filter(|it| filter.job.as_ref().is_none_or(|only| only == *it)) {
            for status in statuses() {
                let run = [("job", job.into()), ("status", status.name().into())];
                let (select, order) = page.select(run, tx.dialect());
                let quoted = filter.awaiting.as_ref().map(|name| format!("\"{name}\""));
                let select = select
                    .and("(proposer IS NULL OR proposer <> ?)", filter.awaiting.as_ref())
                    .and("REPLACE(approvers, ?, '') = approvers", quoted);
                page.add(select.push(&order).column(&mut tx).await?);
            }
        }
        let found =
            rows::compensations(page.rows(rows::select_compensations()).push("ORDER BY id DESC"), &mut tx)
                .await?;
        tx.rollback().await.map(|()| found)
    }
}

/// The newest ids so far, gathered from the ends of runs in a table's index `by_status`. Fill it from one snapshot,
/// or a row could move from a run that is still to be read to one that was.
struct Page {
    table: &'static str,
    before: Option<i64>,
    limit: usize,
    ids: Vec<i64>,
}

impl Page {
    /// Selects from the run with these values in the index's first columns, and gives the clause that ends it.
    fn select<'a, const N: usize>(&self, run: [(&str, Value<'a>); N], dialect: Dialect) -> (Sql<'a>, String) {
        let (Self { table, limit, .. }, last) = (self, run[N - 1].0);
        let hint = dialect.pick(
            String::new(),
            "FORCE INDEX (by_status)".into(),
            format!("INDEXED BY {table}_by_status"),
        );
        let mut select =
            sql(format!("SELECT id FROM {table} {hint} WHERE id < $1")).bind(self.before.unwrap_or(i64::MAX));
        // PostgreSQL takes no hints, but with a range in place of `=`, only that index gives the order.
        let is_range = |column| dialect == Dialect::Postgres && column == last;
        for (column, value) in run {
            let test = if is_range(column) { "BETWEEN ? AND ?" } else { "= ?" };
            select = select.and(&format!("{column} {test}"), Some(value));
        }
        let first = if is_range(last) { format!("{last} DESC,") } else { String::new() };
        (select, format!("ORDER BY {first} id DESC LIMIT {limit}"))
    }

    fn rows<'a>(&self, select: Sql<'a>) -> Sql<'a> {
        select.and("id = ANY(?)", Some(Value::list(self.ids.iter().copied().chain([0]))))
    }

    fn add(&mut self, ids: Vec<i64>) {
        self.ids.extend(ids);
        self.ids.sort_unstable_by_key(|id| -id);
        self.ids.dedup();
        self.ids.truncate(self.limit);
    }

    async fn fill_from_shelves(&mut self, filter: &DiscrepancyFilter, tx: &mut Tx<'_>) -> Result<()> {
        let dialect = tx.dialect();
        let all = sql("SELECT newest, shelf, job, status FROM evenkeel_shelves WHERE TRUE");
        let (matching, mut passed) = (filter.narrow(all).and("oldest < ?", self.before), (i64::MAX, 0));
        loop {
            let next = format!(
                "AND (newest, shelf) < ({}, {}) ORDER BY newest DESC, shelf DESC LIMIT {SHELVES}",
                passed.0, passed.1
            );
            let shelves = matching.clone().push(&next).rows(tx).await?;
            for shelf in &shelves {
                passed = (shelf.get(0)?, shelf.get(1)?);
                if self.ids.len() == self.limit && self.ids.last().is_none_or(|oldest| passed.0 < *oldest) {
                    return Ok(());
                }
                let run = [
                    ("bay", bay(&shelf.get::<String>(2)?, shelf.get(3)?).into()),
                    ("shelf", passed.1.into()),
                ];
                let (select, order) = self.select(run, dialect);
                self.add(select.push(&order).column(tx).await?);
            }
            if shelves.len() < SHELVES {
                return Ok(());
            }
        }
    }
}
