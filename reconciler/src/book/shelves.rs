//! Shelves, which let a page of discrepancies cost the same however rare or common the rows are that it asks for.
//!
//! A shelf has the discrepancies that agree in all that people filter by. One index keeps each shelf in the order of
//! ids, and a small table says which shelves exist. A bay has the shelves of one job and status. Both are numbers,
//! since an index of text, or one for each filter, would slow the storing of a large run.

use std::collections::HashMap;

use evenkeel_compare::Kind;
use evenkeel_store::{Insert, Result, Tx, Value, sql};
use jiff::Timestamp;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Discrepancy, DiscrepancyStatus};

/// The number of a bay. It is stored, so it must never change.
pub(crate) fn bay(job: &str, status: DiscrepancyStatus) -> i64 {
    xxh3_64_with_seed(status.name().as_bytes(), xxh3_64(job.as_bytes())).cast_signed()
}

/// A job's bays of these statuses, for `bay = ANY($1)`.
pub(crate) fn bays(job: &str, statuses: &[DiscrepancyStatus]) -> Value<'static> {
    Value::list(statuses.iter().map(|status| bay(job, *status)))
}

/// The number of a discrepancy's shelf. It is stored too.
pub(super) fn number(it: &Discrepancy) -> i64 {
    let period = it.period.as_deref().unwrap_or_default();
    [&it.job, it.status.name(), it.kind.name(), period, &it.stake.currency]
        .iter()
        .fold(it.opens_at.as_microsecond().cast_unsigned(), |seed, text| {
            xxh3_64_with_seed(text.as_bytes(), seed)
        })
        .cast_signed()
}

struct Shelf {
    status: DiscrepancyStatus,
    kind: Kind,
    period: String,
    currency: String,
    opens_at: Timestamp,
    items: i64,
    /// No id on it is outside these.
    bounds: (i64, i64),
    /// Whether it got rows whose ids are not known.
    has_new: bool,
}

impl Shelf {
    fn include(&mut self, (oldest, newest): (i64, i64)) {
        self.bounds = (self.bounds.0.min(oldest), self.bounds.1.max(newest));
    }
}

/// What one transaction has put on a job's shelves, and taken off.
#[derive(Default)]
pub(super) struct Shelves {
    changed: HashMap<i64, Shelf>,
    /// The highest id before its first new row.
    floor: Option<i64>,
}

impl Shelves {
    pub(super) async fn expect_new_rows(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        if self.floor.is_none() {
            self.floor = Some(highest_id(tx).await?);
        }
        Ok(())
    }

    pub(super) fn shift(&mut self, it: &Discrepancy, sign: i64) {
        let shelf = self.changed.entry(number(it)).or_insert_with(|| Shelf {
            status: it.status,
            kind: it.kind,
            period: it.period.clone().unwrap_or_default(),
            currency: it.stake.currency.clone(),
            opens_at: it.opens_at,
            items: 0,
            bounds: (i64::MAX, 0),
            has_new: false,
        });
        shelf.items += sign;
        match it.id {
            0 => shelf.has_new = true,
            id => shelf.include((id, id)),
        }
    }

    pub(super) async fn write(mut self, job: &str, tx: &mut Tx<'_>) -> Result<()> {
        if let Some(floor) = self.floor {
            let new = (floor, highest_id(tx).await?);
            self.changed.values_mut().filter(|shelf| shelf.has_new).for_each(|shelf| shelf.include(new));
        }
        let mut changed: Vec<_> = self.changed.into_iter().collect();
        changed.sort_unstable_by_key(|(number, _)| *number);
        for some in changed.chunks_mut(10_000) {
            let stored =
                sql("SELECT shelf, items, oldest, newest FROM evenkeel_shelves WHERE shelf = ANY($1)");
            for row in stored.bind(Value::list(some.iter().map(|(number, _)| *number))).rows(tx).await? {
                if let Ok(at) = some.binary_search_by_key(&row.get(0)?, |(number, _)| *number) {
                    some[at].1.items += row.get::<i64>(1)?;
                    some[at].1.include((row.get(2)?, row.get(3)?));
                }
            }
            let (kept, empty): (Vec<_>, Vec<_>) = some.iter().partition(|(_, shelf)| shelf.items > 0);
            upsert(job, &kept).execute(tx).await?;
            if !empty.is_empty() {
                let remove = sql("DELETE FROM evenkeel_shelves WHERE shelf = ANY($1)");
                remove.bind(Value::list(empty.iter().map(|(number, _)| *number))).execute(tx).await?;
            }
        }
        Ok(())
    }
}

fn upsert<'a>(job: &'a str, shelves: &[&'a (i64, Shelf)]) -> Insert<'a> {
    let each = || shelves.iter().map(|(_, shelf)| shelf);
    Insert::into("evenkeel_shelves")
        .column("shelf", shelves.iter().map(|(number, _)| *number))
        .constant("job", job)
        .column("status", each().map(|it| it.status))
        .column("kind", each().map(|it| it.kind.name()))
        .column("period", each().map(|it| &it.period))
        .column("currency", each().map(|it| &it.currency))
        .column("opens_at", each().map(|it| it.opens_at))
        .column("items", each().map(|it| it.items))
        .column("oldest", each().map(|it| it.bounds.0))
        .column("newest", each().map(|it| it.bounds.1))
        .or_replace("shelf")
}

async fn highest_id(tx: &mut Tx<'_>) -> Result<i64> {
    sql("SELECT coalesce(max(id), 0) FROM evenkeel_discrepancies").row(tx).await?.get(0)
}
