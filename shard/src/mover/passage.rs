//! The steps that take buckets' rows from one shard to another.

use std::time::{Duration, Instant};

use evenkeel_consumer::sharded::Bookmarks;
use evenkeel_outbox::handover::{self, Barrier};
use evenkeel_store::{
    Bucket, Cause, Dialect, Error, Holding, Insert, Result,
    Tenure::{self, Arriving, Gone, Handing, Leaving, Owned},
    Tx,
    held::{Side, Transfer},
    sql,
};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{
    Moved, Mover, Table,
    end::{End, advance},
    fence,
    messages::Stage,
    rows::{self, Digest},
    table::Layout,
    verify,
};
use crate::ranges;

const TRIES: u32 = 3;
/// The tables that are compared at once, each with its own connections and memory.
const COMPARISONS: usize = 4;

/// Two shards whose leases we hold.
pub(super) struct Passage<'a> {
    pub(super) mover: &'a Mover,
    pub(super) from: End<'a>,
    pub(super) to: End<'a>,
}

/// What the new shard stores while buckets arrive. The tables are stored, since whoever goes on may declare others.
#[derive(Serialize, Deserialize)]
struct Arrival {
    tables: Vec<Table>,
    bookmarks: Bookmarks,
}

fn consumers(buckets: &[Bucket]) -> Transfer<'_> {
    Transfer { side: Side::Consumer, buckets }
}

impl Passage<'_> {
    pub(super) async fn run(&self, wanted: Option<(&[Bucket], &[Table])>, moved: &mut Moved) -> Result<()> {
        let cut_short = self.from.at_step::<Vec<Table>>(Leaving, self.to.name()).await?;
        self.tidy().await?;
        for (buckets, tables) in &cut_short {
            tracing::info!("resuming the move of {}", self.title(buckets));
            self.carry_all(buckets, buckets.len(), tables, moved).await?;
        }
        if let Some((buckets, tables)) = wanted.filter(|(buckets, _)| !buckets.is_empty()) {
            // Whoever had the leases before us may have finished a move of some of them.
            let there = Holding::read(&mut self.to.session().await?, Some(buckets)).await?;
            let is_there =
                |bucket: &Bucket| there.iter().any(|it| it.bucket == *bucket && it.tenure == Owned);
            let buckets: Vec<_> = buckets.iter().copied().filter(|bucket| !is_there(bucket)).collect();
            self.carry_all(&buckets, self.mover.batch, tables, moved).await?;
        }
        self.hand_over(Duration::from_secs(if wanted.is_some() { 30 } else { 1 })).await
    }

    fn title(&self, buckets: &[Bucket]) -> String {
        let noun = if buckets.len() == 1 { "bucket" } else { "buckets" };
        format!("{noun} {} from {} to {}", ranges(buckets), self.from.name(), self.to.name())
    }

    /// Leaves no bucket paused: those whose move is decided go forward, and the others back.
    pub(super) async fn tidy(&self) -> Result<()> {
        // This also waits for the outcome of a deciding commit whose answer was lost.
        give_back(&self.from, self.to.name()).await?;
        for (buckets, arrival) in self.to.at_step::<Arrival>(Arriving, self.from.name()).await? {
            let left = Holding::read(&mut self.from.session().await?, Some(&buckets)).await?;
            let decided = |bucket: &Bucket| {
                left.iter().any(|it| {
                    it.bucket == *bucket && it.tenure == Handing && it.peer.as_deref() == Some(self.to.name())
                })
            };
            let (decided, dropped): (Vec<_>, Vec<_>) = buckets.into_iter().partition(decided);
            if !decided.is_empty() {
                insist(|| self.open(&decided, &arrival.bookmarks)).await?;
            }
            if !dropped.is_empty() {
                insist(|| self.clear(&dropped, &arrival.tables)).await?;
            }
        }
        Ok(())
    }

    async fn carry_all(
        &self,
        buckets: &[Bucket],
        batch: usize,
        tables: &[Table],
        moved: &mut Moved,
    ) -> Result<()> {
        let layouts = Layout::for_move(&self.from, &self.to, tables).await?;
        // MySQL hides a table's triggers from a role that may not create any, so there only `migrate` can tell.
        if self.from.database.dialect() != Dialect::MySql {
            fence::install(self.from.shard, tables).await;
        }
        // A row from before the router may be any bucket's, so both shards keep it.
        for unrouted in Layout::unrouted(&self.from.database).await? {
            rows::copy(&self.from, &self.to, &unrouted, &Vec::from_iter(Bucket::all().take(1))).await?;
        }
        for buckets in buckets.chunks(batch) {
            self.ensure_ready(buckets, &layouts).await?;
            let (mut paused, mut tries) = (Instant::now(), 1);
            let (rows, bookmarks) = loop {
                match self.carry(buckets, tables, &layouts).await {
                    Err(error) if error.cause() == Cause::Contention && tries == TRIES => {
                        return Err(Error::Later(format!(
                            "cannot move {}: a transaction keeps it locked for over {:?} ({error}); \
                             end that, or raise the patience",
                            self.title(buckets),
                            self.mover.patience
                        )));
                    }
                    Err(error) if error.cause() == Cause::Contention => self.tidy().await?,
                    carried => break carried?,
                }
                sleep(self.mover.patience).await;
                (paused, tries) = (Instant::now(), tries + 1);
            };
            insist(|| self.open(buckets, &bookmarks)).await?;
            let pause = paused.elapsed();
            tracing::info!("moved {}: {rows} rows, in a pause of {pause:.0?}", self.title(buckets));
            metrics::counter!("evenkeel_buckets_moved_total").increment(buckets.len() as u64);
            (moved.buckets, moved.rows) = (moved.buckets + buckets.len(), moved.rows + rows);
            moved.longest_pause_ms = moved.longest_pause_ms.max(pause.as_millis() as u64);
            // Reads across all shards can start only between two copies.
            tokio::join!(self.hand_over(Duration::from_secs(2)), sleep(pause / 4)).0?;
        }
        Ok(())
    }

    async fn ensure_ready(&self, buckets: &[Bucket], layouts: &[Layout]) -> Result<()> {
        let gates = handover::closed_gates(&mut self.from.session().await?).await?;
        let theirs = Holding::read(&mut self.to.session().await?, Some(buckets)).await?;
        let gated = gates.into_iter().find(|(bucket, _)| buckets.contains(bucket));
        let busy =
            theirs.into_iter().find(|it| it.tenure != Gone).map(|it| (it.bucket, self.to.name().into()));
        if let Some((bucket, shard)) = gated.or(busy) {
            return Err(Error::Later(format!(
                "the last move of bucket {bucket} has not ended: it needs the shard {shard} and its relay running"
            )));
        }
        for layout in layouts.iter().filter(|layout| layout.is_declared()) {
            // They would be taken for a part of the copy, and removed with it.
            if rows::any(&mut self.to.session().await?, layout, buckets).await? {
                return Err(Error::Conflict(format!(
                    "cannot move {}: {} already has rows of it there, which were written without the router; \
                     remove them",
                    self.title(buckets),
                    layout.name
                )));
            }
        }
        Ok(())
    }

    /// From the pause to the decision. Returns how many rows of the declared tables went.
    async fn carry(
        &self,
        buckets: &[Bucket],
        tables: &[Table],
        layouts: &[Layout],
    ) -> Result<(u64, Bookmarks)> {
        self.pause(buckets, tables).await?;
        self.arrive(buckets, tables).await?;
        let mut copies = Vec::new();
        for layout in layouts {
            let copied = rows::copy(&self.from, &self.to, layout, buckets).await;
            copies.push(copied.map_err(|error| self.explain(buckets, layout, error))?);
        }
        let bookmarks = self.complete_arrival(buckets, tables).await?;
        let declared = || layouts.iter().zip(&copies).filter(|(layout, _)| layout.is_declared());
        let mut comparisons = Vec::new();
        for (layout, copy) in declared().filter(|(_, copy)| copy.rows > 0) {
            let same = verify::same(self.from.shard, self.to.shard, layout, buckets, copy.rows);
            comparisons.push(same.map_err(move |error| self.explain(buckets, layout, error)));
        }
        stream::iter(comparisons).buffer_unordered(COMPARISONS).try_collect::<()>().await?;

        let mut session = self.from.session().await?;
        let mut tx = self.from.begin(&mut session).await?;
        // Inserts that bypass the router now wait in the table's fence, which then refuses them.
        wait_for_writers(&mut tx, buckets).await?;
        for (layout, copy) in layouts.iter().zip(&copies).rev() {
            let deleted = delete_if_unchanged(&mut tx, layout, buckets, *copy).await;
            deleted.map_err(|error| self.explain(buckets, layout, error))?;
        }
        consumers(buckets).forget(&mut tx).await?;
        let stage = Stage::Log(Barrier::take(&mut tx).await?);
        advance(&mut tx, buckets, [Leaving, Handing], self.to.name(), &stage).await?;
        self.from.commit(tx).await?;
        Ok((declared().map(|(_, copy)| copy.rows).sum(), bookmarks))
    }

    fn explain(&self, buckets: &[Bucket], layout: &Layout, error: Error) -> Error {
        let text = format!("cannot move {}, because of {}: {error}", self.title(buckets), layout.name);
        match error.cause() {
            Cause::Contention => error,
            Cause::Outage => Error::Unavailable(text),
            _ => Error::Conflict(text),
        }
    }

    /// Turns new writers away, and then waits for those that are in. In one step, PostgreSQL would let them overtake us.
    async fn pause(&self, buckets: &[Bucket], tables: &[Table]) -> Result<()> {
        let mut session = self.from.session().await?;
        let mut tx = self.from.begin(&mut session).await?;
        advance(&mut tx, buckets, [Owned, Leaving], self.to.name(), &tables).await?;
        self.from.commit(tx).await?;

        let mut tx = self.from.begin(&mut session).await?;
        wait_for_writers(&mut tx, buckets).await?;
        consumers(buckets).detach_held(&mut tx).await?;
        self.from.commit(tx).await
    }

    async fn arrive(&self, buckets: &[Bucket], tables: &[Table]) -> Result<()> {
        let arrival = self.arrival(tables).await?;
        let mut session = self.to.session().await?;
        let mut tx = self.to.begin(&mut session).await?;
        let rows = Insert::into("evenkeel_buckets")
            .constant("state", Gone)
            .column("bucket", buckets.iter().copied());
        rows.if_absent().execute(&mut tx).await?;
        advance(&mut tx, buckets, [Gone, Arriving], self.from.name(), &arrival).await?;
        arrival.bookmarks.introduce(&mut tx).await?;
        self.to.commit(tx).await
    }

    /// Copies what the consumers hold, and stores how far they had come and what they had forgotten by the copy's end.
    async fn complete_arrival(&self, buckets: &[Bucket], tables: &[Table]) -> Result<Bookmarks> {
        let (arrival, mut session) = (self.arrival(tables).await?, self.to.session().await?);
        let mut tx = self.to.begin(&mut session).await?;
        consumers(buckets).copy(&mut self.from.session().await?, &mut tx).await?;
        advance(&mut tx, buckets, [Arriving; 2], self.from.name(), &arrival).await?;
        arrival.bookmarks.introduce(&mut tx).await?;
        self.to.commit(tx).await.map(|()| arrival.bookmarks)
    }

    async fn arrival(&self, tables: &[Table]) -> Result<Arrival> {
        Ok(Arrival {
            tables: tables.into(),
            bookmarks: Bookmarks::read(&mut self.from.session().await?).await?,
        })
    }

    /// Makes the new shard the owner.
    async fn open(&self, buckets: &[Bucket], bookmarks: &Bookmarks) -> Result<()> {
        let mut session = self.to.session().await?;
        let mut tx = self.to.begin(&mut session).await?;
        bookmarks.rewind(&mut tx).await?;
        consumers(buckets).attach(&mut tx).await?;
        handover::close_gates(&mut tx, buckets, self.from.name()).await?;
        advance(&mut tx, buckets, [Arriving, Owned], self.from.name(), &()).await?;
        self.to.commit(tx).await
    }

    /// Removes a copy that will not be used.
    async fn clear(&self, buckets: &[Bucket], tables: &[Table]) -> Result<()> {
        let (layouts, mut session) =
            (Layout::all(&self.to.database, tables).await?, self.to.session().await?);
        let mut tx = self.to.begin(&mut session).await?;
        // First, so that it waits for a part of the copy whose commit is still on its way.
        let removal = sql("DELETE FROM evenkeel_buckets WHERE bucket = ANY($1) AND state = 'arriving'");
        removal.bind(Bucket::list(buckets)).execute(&mut tx).await?;
        for layout in layouts.iter().rev() {
            rows::delete(&mut tx, layout, buckets).await?;
        }
        consumers(buckets).forget(&mut tx).await?;
        self.to.commit(tx).await
    }
}

/// Waits for the transactions that have locked these buckets, and keeps new ones out until this one ends.
async fn wait_for_writers(tx: &mut Tx<'_>, buckets: &[Bucket]) -> Result<()> {
    let fence = sql("UPDATE evenkeel_buckets SET fence = fence + 1 WHERE bucket = ANY($1)");
    fence.bind(Bucket::list(buckets)).execute(tx).await.map(drop)
}

/// Deletes the old rows. Those of a declared table must still be exactly what was copied.
async fn delete_if_unchanged(
    tx: &mut Tx<'_>,
    layout: &Layout,
    buckets: &[Bucket],
    copy: Digest,
) -> Result<()> {
    if !layout.is_declared() {
        return rows::delete(tx, layout, buckets).await.map(drop);
    }
    if rows::lock(tx, layout, buckets).await? == copy && rows::delete(tx, layout, buckets).await? == copy.rows
    {
        return Ok(());
    }
    Err(Error::Conflict(
        "its rows have changed since they were copied: something writes without the router".into(),
    ))
}

/// Lets the buckets that were leaving for `peer` be written again. It needs only the old shard.
pub(super) async fn give_back(end: &End<'_>, peer: &str) -> Result<()> {
    insist(|| async move {
        let mut session = end.session().await?;
        let mut tx = end.begin(&mut session).await?;
        let leaving =
            sql("SELECT bucket FROM evenkeel_buckets WHERE state = $1 AND peer = $2").bind(Tenure::Leaving);
        let leaving: Vec<Bucket> = leaving.bind(peer).column(&mut tx).await?;
        if !leaving.is_empty() {
            match advance(&mut tx, &leaving, [Leaving, Owned], peer, &()).await {
                // The decision has committed meanwhile. The next look finds it.
                Err(Error::Conflict(_)) => return tx.rollback().await,
                advanced => advanced?,
            }
            // A consumer that started during the pause does not know these keys.
            if consumers(&leaving).attach(&mut tx).await? > 0 {
                Bookmarks::restart(&mut tx).await?;
            }
        }
        end.commit(tx).await
    })
    .await
}

/// Repeats a step that ends a pause, while it only loses to other transactions.
async fn insist<F: Future<Output = Result<()>>>(step: impl Fn() -> F) -> Result<()> {
    let started = Instant::now();
    loop {
        match step().await {
            Err(error)
                if error.cause() == Cause::Contention && started.elapsed() < Duration::from_secs(30) =>
            {
                sleep(Duration::from_millis(fastrand::u64(1..20))).await;
            }
            ended => return ended,
        }
    }
}
