//! A transaction's row, in memory.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_store::{Database, Dialect, Error, Executor, Queue, Result, Row, Seen, Value, quoted, sql};
use jiff::Timestamp;

use crate::{
    Phase, Plan,
    audit::Author,
    machine::{Event, Next, Progress},
};

pub(crate) const COLUMNS: &str = "id, coordinator, plan, progress, stamp, created_at, {now}";

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub plan: Arc<Plan>,
    pub coordinator: Arc<str>,
    pub progress: Progress,
    /// The row as it was last read or written.
    pub stamp: i64,
    pub stored_phase: Phase,
    pub created_at: Timestamp,
    /// The user who asks for its next write, if one does.
    pub author: Option<Author>,
    /// Its age by the database's clock, and when that was. So instances agree on a timeout, whatever their clocks.
    aged: (Duration, Instant),
}

impl Record {
    pub(crate) fn new(plan: Plan, coordinator: Arc<str>) -> Self {
        let progress = Progress::new(&plan);
        Self {
            plan: Arc::new(plan),
            coordinator,
            stored_phase: progress.phase,
            progress,
            stamp: fastrand::i64(..),
            created_at: Timestamp::now(),
            author: None,
            aged: (Duration::ZERO, Instant::now()),
        }
    }

    /// From a row of [`COLUMNS`].
    pub(crate) fn read(row: &Row) -> Result<Self> {
        let (progress, created_at): (Progress, Timestamp) = (row.json(3)?, row.get(5)?);
        let age = row.get::<Timestamp>(6)?.duration_since(created_at).try_into().unwrap_or_default();
        Ok(Self {
            plan: Arc::new(Plan { id: row.get(0)?, ..row.json(2)? }),
            coordinator: row.get::<String>(1)?.into(),
            stored_phase: progress.phase,
            progress,
            stamp: row.get(4)?,
            created_at,
            author: None,
            aged: (age, Instant::now()),
        })
    }

    /// One result for each id, so that a damaged row fails no other.
    pub(crate) async fn load(on: &mut impl Executor, ids: &[String]) -> Result<Vec<Result<Self>>> {
        let usable: Vec<_> = ids.iter().filter(|id| crate::plan::check_id(id).is_ok()).collect();
        let mut rows = HashMap::new();
        if !usable.is_empty() {
            let select = sql(format!("SELECT {COLUMNS} FROM evenkeel_transactions WHERE id = ANY($1)"));
            for row in select.bind(Value::list(usable)).rows(on).await? {
                rows.insert(row.get::<String>(0)?, row);
            }
        }
        let missing = |id| Error::Missing(format!("there is no transaction {}", quoted(id)));
        Ok(ids.iter().map(|id| Self::read(rows.get(id).ok_or_else(|| missing(id))?)).collect())
    }

    /// For the frequent reads. Outside a transaction of ours, PostgreSQL may keep a plan that it made for an empty table.
    pub(crate) async fn load_on(database: &Database, ids: &[String]) -> Result<Vec<Result<Self>>> {
        let mut session = database.session().await?;
        if database.dialect() != Dialect::Postgres {
            return Self::load(&mut session, ids).await;
        }
        let mut tx = session.begin().await?;
        let records = Self::load(&mut tx, ids).await?;
        tx.commit().await.map(|()| records)
    }

    pub(crate) fn id(&self) -> &String {
        &self.plan.id
    }

    /// A failed attempt leaves this as it is, or nobody could abort a transaction whose call is being repeated.
    pub(crate) fn seen(&self) -> Seen {
        let Progress { phase, step, .. } = &self.progress;
        Seen::of(&format!("{} {} {phase} {step}", self.id(), self.progress.status()))
    }

    pub(crate) fn age(&self) -> Duration {
        self.aged.0 + self.aged.1.elapsed()
    }

    pub(crate) fn next(&self) -> Next {
        self.progress.next(&self.plan, self.age())
    }

    pub(crate) fn apply(&mut self, event: Event<'_>) -> Result<bool> {
        let age = self.age();
        self.progress.apply(&self.plan, age, event)
    }
}

/// The due work of the coordinator of this name.
pub(crate) fn queue(coordinator: &str) -> Queue {
    Queue::named(format!("transactions {coordinator}"))
}
