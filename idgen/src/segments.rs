//! Ids from a counter in the database, reserved a block at a time.
//!
//! A generator keeps between one and two segments in stock, and a segment is sized to last a minute at the latest
//! rate. So the next is there before it is needed, and an outage shorter than that goes unnoticed.

use std::{
    collections::VecDeque,
    fmt,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_store::{Database, Error, Health, Result, Supervisor, sql};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Id,
    supply::{Supply, check_name},
};

const LASTS: Duration = Duration::from_secs(60);
/// A short burst says little about the next minute, and what a process leaves unused is a gap.
const MAX_GROWTH: u64 = 32;
const MAX_SEGMENT: u64 = 1_000_000_000;

/// A named counter in the database.
#[derive(Clone, Debug)]
#[must_use]
pub struct Counter {
    database: Database,
    name: String,
    start: i64,
    min_segment: u64,
}

impl Counter {
    /// The counter of this name. Its first use creates it.
    pub fn new(database: impl Into<Database>, name: &str) -> Self {
        Self { database: database.into(), name: name.into(), start: 1, min_segment: 1000 }
    }

    /// The lowest id to give out; the default is 1. It moves a counter that is behind it, and never moves one back.
    pub fn start(self, start: i64) -> Self {
        Self { start, ..self }
    }

    /// The size of the first segment, and the least of any. The default is 1,000. A larger one spares callers the
    /// wait when a burst follows a quiet spell, and leaves a larger gap at each restart.
    pub fn min_segment(self, ids: u64) -> Self {
        Self { min_segment: ids.clamp(1, MAX_SEGMENT), ..self }
    }

    /// Reserves exactly this many consecutive ids.
    pub async fn reserve(&self, count: u64) -> Result<impl Iterator<Item = Id> + use<>> {
        Ok(self.advance(count, 0).await?.map(Id))
    }

    /// Reserves the first segments, and starts a task that keeps reserving until the last clone is dropped.
    pub async fn segments(self) -> Result<Segments> {
        let mut stock = Stock::new(self.min_segment);
        stock.add(self.advance(2 * self.min_segment, 0).await?, self.min_segment);
        let supply = Supply::new(format!("the counter `{}`", self.name));
        let shared = Arc::new(Shared { stock: Mutex::new(stock), supply });
        let task = AbortOnDropHandle::new(tokio::spawn(self.keep_stocked(shared.clone())));
        Ok(Segments { shared, _task: Arc::new(task) })
    }

    async fn keep_stocked(self, shared: Arc<Shared>) {
        let mut supervisor =
            Supervisor::new(shared.supply.name.clone(), &self.database, &shared.supply.health);
        loop {
            shared.supply.wanted().await;
            let order = shared.stock.lock().order(self.min_segment);
            // Only a refill that succeeds ends an outage, even if demand has fallen meanwhile.
            let probe = || shared.supply.health.problem().map(|_| shared.stock.lock().least_order());
            let Some(Order { count, segment, reached }) = order.or_else(probe) else { continue };
            let refill = async {
                let ids = self.advance(count, reached).await?;
                shared.stock.lock().add(ids, segment);
                Ok(())
            };
            shared.supply.refill(&mut supervisor, refill).await;
        }
    }

    /// `reached` is where this process has seen the counter. If a commit's outcome is unknown, its ids are a gap.
    async fn advance(&self, count: u64, reached: i64) -> Result<Range<i64>> {
        let Self { database, name, start, .. } = self;
        check_name("counter", name)?;
        if *start < 0 {
            return Err(Error::Invalid(format!(
                "the counter `{name}` cannot start at {start}: ids are not negative"
            )));
        }
        let mut session = database.session().await?;
        let select = sql("SELECT next_id FROM evenkeel_id_counters WHERE name = $1").bind(name);
        // Apart from the update: on MySQL, those who find the row there would share a lock and then deadlock.
        if reached == 0 && select.clone().optional(&mut session).await?.is_none() {
            let create =
                sql("INSERT {ignore} INTO evenkeel_id_counters (name, next_id) VALUES ($1, 0) {if absent}");
            create.bind(name).execute(&mut session).await?;
        }
        let mut tx = session.begin().await?;
        let stored = select.push("{for update}").column::<i64>(&mut tx).await?.pop();
        let Some(first) = stored.filter(|next| *next >= reached).map(|next| next.max(*start)) else {
            return Err(Error::Setup(format!(
                "the counter `{name}` has gone back from {reached}, as after a restore or a failover: run `evenkeel id skip`"
            )));
        };
        let end = first.checked_add_unsigned(count).ok_or_else(|| {
            Error::Setup(format!(
                "the counter `{name}` is at {first}, and {count} more ids do not fit in 63 bits"
            ))
        })?;
        let update = sql("UPDATE evenkeel_id_counters SET next_id = $2 WHERE name = $1");
        update.bind(name).bind(end).execute(&mut tx).await?;
        tx.commit().await?;
        Ok(first..end)
    }
}

/// Gives out a [`Counter`]'s ids from memory, in rising order. Clones share the stock.
#[derive(Clone)]
pub struct Segments {
    shared: Arc<Shared>,
    _task: Arc<AbortOnDropHandle<()>>,
}

struct Shared {
    stock: Mutex<Stock>,
    supply: Supply,
}

impl Segments {
    /// The next id. With none in stock it waits up to 3 s for the database, and then fails.
    #[inline]
    pub async fn next(&self) -> Result<Id> {
        // A caller in a tight loop would otherwise keep the refill from running.
        tokio::task::coop::consume_budget().await;
        match self.try_next() {
            Some(id) => Ok(id),
            None => Box::pin(self.shared.supply.wait(|| self.try_next())).await,
        }
    }

    /// The next id if there is one in stock, for code that cannot wait.
    #[inline]
    pub fn try_next(&self) -> Option<Id> {
        let (id, running_low) = self.shared.stock.lock().take()?;
        if running_low {
            self.shared.supply.want();
        }
        Some(Id(id))
    }

    /// Has a problem while refills fail, which is before callers notice.
    pub fn health(&self) -> Health {
        self.shared.supply.health.clone()
    }
}

impl fmt::Debug for Segments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Segments").field(&self.shared.supply.name).finish()
    }
}

struct Stock {
    ranges: VecDeque<Range<i64>>,
    left: u64,
    segment: u64,
    reached: i64,
    /// The time of the last refill, and what was left after it.
    refilled: (Instant, u64),
}

struct Order {
    count: u64,
    segment: u64,
    reached: i64,
}

impl Stock {
    fn new(segment: u64) -> Self {
        Self { ranges: VecDeque::new(), left: 0, segment, reached: 0, refilled: (Instant::now(), 0) }
    }

    /// Also says whether this leaves exactly one segment.
    #[inline]
    fn take(&mut self) -> Option<(i64, bool)> {
        loop {
            if let Some(id) = self.ranges.front_mut()?.next() {
                self.left -= 1;
                return Some((id, self.left == self.segment));
            }
            self.ranges.pop_front();
        }
    }

    /// What brings the stock up to two segments of the size that the latest rate calls for.
    fn order(&mut self, min_segment: u64) -> Option<Order> {
        if self.left > self.segment {
            return None;
        }
        let (since, had) = self.refilled;
        let lasting = (had - self.left) as f64 * LASTS.div_duration_f64(since.elapsed());
        let segment = (lasting as u64).min(self.segment * MAX_GROWTH).clamp(min_segment, MAX_SEGMENT);
        if self.left > segment {
            // Demand has fallen, and what is left is enough for now.
            (self.segment, self.refilled) = (segment, (Instant::now(), self.left));
            return None;
        }
        Some(Order { count: 2 * segment - self.left, segment, reached: self.reached })
    }

    fn least_order(&self) -> Order {
        Order { count: self.segment, segment: self.segment, reached: self.reached }
    }

    fn add(&mut self, ids: Range<i64>, segment: u64) {
        self.left += ids.end.abs_diff(ids.start);
        // Callers may have taken so many meanwhile that a whole segment would never be seen to remain.
        (self.segment, self.reached) = (segment.min(self.left - 1), ids.end);
        self.refilled = (Instant::now(), self.left);
        self.ranges.push_back(ids);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stock_gives_each_id_once_and_always_asks_for_more_before_or_as_it_runs_out() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let min = random.u64(1..6);
            let (mut stock, mut counter, mut last) = (Stock::new(min), 2 * min.cast_signed(), -1);
            stock.add(0..counter, min);
            let (mut asked, mut ordered) = (false, None::<Order>);
            for _ in 0..2000 {
                match (random.u8(..8), ordered.take()) {
                    (0, Some(order)) => {
                        let first = counter + random.i64(0..3);
                        counter = first + order.count.cast_signed();
                        stock.add(first..counter, order.segment);
                    }
                    (1, None) if std::mem::take(&mut asked) => {
                        stock.refilled.0 -= Duration::from_secs(random.u64(30..120));
                        ordered = stock.order(min);
                    }
                    (_, under_way) => {
                        match stock.take() {
                            Some((id, low)) => {
                                assert!(last < id && id < counter, "seed {seed}");
                                (last, asked) = (id, asked || low);
                            }
                            None => assert!(asked || under_way.is_some(), "seed {seed}"),
                        }
                        ordered = under_way;
                    }
                }
            }
        }
    }
}
