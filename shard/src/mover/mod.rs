//! Moving buckets between shards while traffic goes on.
//!
//! ```text
//! old shard   owned ─▶ leaving ───────────────────────▶ handing ──────────────────▶ gone
//! new shard                     arriving: copy, compare          owned, gated ─▶ owned
//!                      └────────── the bucket's writes wait ─────────┘
//! ```
//!
//! - A bucket is *leaving* once every transaction that had it has ended, and no other can get it.
//! - One transaction decides the move: that which deletes the old rows and turns it to *handing*. Until then the copy
//!   is nobody's, and any failure gives the bucket back. From then on the move can only go forward.
//! - Each step is stored on its shard, under that shard's lease. So whoever takes the two leases next can tell from the
//!   two rows what is left to do, and a mover that wakes from a pause can do no more.
//!
//! `passage.rs` has those steps, and `messages.rs` the last, for which no write waits.

mod catalog;
mod end;
pub(crate) mod fence;
mod messages;
mod passage;
mod plan;
mod rows;
mod table;
mod verify;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use end::End;
use evenkeel_consumer::sharded::SHARDED;
use evenkeel_store::{Bucket, Cause, Error, Holding, Lease, Result, Tenure, sql};
use futures_util::{TryFutureExt, future::try_join_all};
use passage::Passage;
use serde::Serialize;
pub use table::Table;
pub(crate) use table::{has_rows, own_table};
use tokio_util::sync::CancellationToken;

use crate::{Shard, Shards};

/// Buckets that are to go from one shard to another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Move {
    /// The shard that has them.
    pub from: String,
    /// The shard that gets them.
    pub to: String,
    /// In order.
    pub buckets: Vec<Bucket>,
}

/// What a mover has done.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Moved {
    /// The buckets that have a new owner.
    pub buckets: usize,
    /// Their rows in the declared tables.
    pub rows: u64,
    /// The longest that a bucket's writes had to wait, in milliseconds.
    pub longest_pause_ms: u64,
    /// The buckets whose new messages still wait for their old shard's relay. A [`Keeper`](crate::Keeper) ends that.
    pub awaiting_relay: usize,
}

/// Moves buckets, with their rows in the declared tables, their inbox rows, request keys and guarded branches, and
/// the messages that are held or scheduled. It can be killed at any moment: the next one, or a
/// [`Keeper`](crate::Keeper), finishes its move.
#[derive(Clone, Debug)]
#[must_use]
pub struct Mover {
    pub(crate) shards: Shards,
    batch: usize,
    lease: Duration,
    patience: Duration,
    stop: CancellationToken,
    unsharded: Vec<String>,
}

impl Mover {
    /// One for these shards and their declared tables.
    pub fn new(shards: &Shards) -> Self {
        let (lease, patience) = (Duration::from_secs(10), Duration::from_secs(2));
        Self {
            shards: shards.clone(),
            batch: 1,
            lease,
            patience,
            stop: CancellationToken::new(),
            unsharded: Vec::new(),
        }
    }

    /// How many buckets move, and so pause, at once. The default is 1; more is faster where buckets are small.
    pub fn batch(self, buckets: usize) -> Self {
        Self { batch: buckets.max(1), ..self }
    }

    /// How long after a mover dies another may take over. The default is 10 s, and the least 1 s.
    pub fn lease(self, term: Duration) -> Self {
        Self { lease: term.clamp(Duration::from_secs(1), Duration::from_secs(86_400)), ..self }
    }

    /// How long it waits for a transaction that is open on a bucket, and keeps new ones waiting meanwhile. It then gives
    /// the bucket back for as long, and after three tries fails with [`Error::Later`]. The default is 2 s.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience: patience.clamp(Duration::from_millis(1), Duration::from_secs(25)), ..self }
    }

    /// Names the Kafka consumers that stay on one database for good. A move refuses while any other has run on its old
    /// shard alone, since what that one remembers would stay behind.
    pub fn unsharded(self, consumers: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { unsharded: consumers.into_iter().map(Into::into).collect(), ..self }
    }

    /// Once this is cancelled it gives back what it is copying, and fails with [`Error::Later`].
    pub fn stop_on(self, stop: CancellationToken) -> Self {
        Self { stop, ..self }
    }

    /// Moves these buckets to a shard, from wherever they are. It first finishes any move that was cut short.
    pub async fn move_to(&self, buckets: &[Bucket], to: &str) -> Result<Moved> {
        let mut moved = self.resume().await?;
        self.make(self.plan_move(buckets, to).await?, &mut moved).await.map(|()| moved)
    }

    /// Gives all shards the same number of buckets, but none to those in `drain`, with the fewest moves.
    /// It first finishes any move that was cut short.
    pub async fn rebalance(&self, drain: &[&str]) -> Result<Moved> {
        // A plan that was made while a keeper finishes a move would be uneven.
        let asked = Instant::now();
        for shard in self.shards.iter() {
            let leases = || Lease::holders(&shard.database).map_err(|error| shard.blame(error));
            while leases().await?.iter().any(|(name, _)| name == end::LEASE) {
                self.wait_for_turn(asked, &shard.name).await?;
            }
        }
        let mut moved = self.resume().await?;
        self.make(self.plan_rebalance(drain).await?, &mut moved).await.map(|()| moved)
    }

    /// What [`move_to`](Self::move_to) would do. Shards that have none of these buckets may be down.
    pub async fn plan_move(&self, buckets: &[Bucket], to: &str) -> Result<Vec<Move>> {
        let (to, owners) = (self.shards.position(to)?, self.owners(buckets).await?);
        Ok(self.grouped(owners.into_iter().map(|(bucket, from)| (bucket, from, to))))
    }

    /// What [`rebalance`](Self::rebalance) would do.
    pub async fn plan_rebalance(&self, drain: &[&str]) -> Result<Vec<Move>> {
        let mut takers = vec![true; self.shards.all.len()];
        for name in drain {
            takers[self.shards.position(name)?] = false;
        }
        if !takers.contains(&true) {
            return Err(Error::Invalid("at least one shard must keep the buckets".into()));
        }
        try_join_all(
            self.shards.iter().map(|it| async move { it.check().await.map_err(|error| it.blame(error)) }),
        )
        .await?;
        let owners = self.owners(&Vec::from_iter(Bucket::all())).await?;
        Ok(self.grouped(plan::balance(&owners, &takers)))
    }

    /// The name of the shard that has a bucket now.
    pub async fn owner(&self, bucket: Bucket) -> Result<&str> {
        Ok(&self.shards.all[self.owners(&[bucket]).await?[&bucket]].name)
    }

    /// Fails unless every shard has the declared tables, in a shape that can be moved.
    pub async fn check_tables(&self) -> Result<()> {
        for shard in self.shards.iter() {
            let layouts =
                table::Layout::all(&shard.database, self.shards.tables.as_deref().unwrap_or_default()).await;
            layouts.map_err(|error| shard.blame(error))?;
        }
        Ok(())
    }

    fn grouped(&self, moves: impl IntoIterator<Item = (Bucket, usize, usize)>) -> Vec<Move> {
        let mut pairs = BTreeMap::<_, BTreeSet<_>>::new();
        for (bucket, from, to) in moves.into_iter().filter(|(_, from, to)| from != to) {
            pairs.entry((from, to)).or_default().insert(bucket);
        }
        let name = |index: usize| self.shards.all[index].name.clone();
        let one =
            |((from, to), buckets)| Move { from: name(from), to: name(to), buckets: Vec::from_iter(buckets) };
        pairs.into_iter().map(one).collect()
    }

    /// The shard that has each of these buckets.
    async fn owners(&self, buckets: &[Bucket]) -> Result<BTreeMap<Bucket, usize>> {
        let (mut owners, mut failure) = (BTreeMap::new(), None);
        for (index, shard) in self.shards.iter().enumerate().filter(|_| !buckets.is_empty()) {
            let holdings = async {
                shard.check().await?;
                Holding::read(&mut shard.database.session().await?, Some(buckets)).await
            };
            let holdings =
                holdings.await.map_err(|error| failure = Some(shard.blame(error))).unwrap_or_default();
            for Holding { bucket, .. } in holdings.into_iter().filter(|it| it.tenure.has_rows()) {
                if let Some(other) = owners.insert(bucket, index) {
                    return Err(Error::Setup(format!(
                        "the shards {} and {} both have bucket {bucket}: unless it has just moved, one was restored \
                         from before its move, or they belong to different sets of shards",
                        self.shards.all[other].name, shard.name
                    )));
                }
            }
        }
        match buckets.iter().find(|bucket| !owners.contains_key(bucket)) {
            None => Ok(owners),
            Some(bucket) => Err(failure.unwrap_or_else(|| {
                Error::Setup(format!(
                    "no listed shard has bucket {bucket}: list every shard, and run `evenkeel migrate`"
                ))
            })),
        }
    }

    async fn make(&self, moves: Vec<Move>, moved: &mut Moved) -> Result<()> {
        for Move { from, to, buckets } in &moves {
            let tables = self.shards.tables.as_deref().ok_or_else(|| {
                Error::Invalid(
                    "no tables are declared, so a move would leave their rows behind: list them in `tables` under \
                     [sharding], or set `tables = []` if there are none"
                        .into(),
                )
            })?;
            self.check_consumers(self.shards.get(from)?).await?;
            self.between(from, to, Some((buckets, tables)), moved).await?;
        }
        moved.awaiting_relay = 0;
        for shard in self.shards.iter() {
            let gates =
                async { evenkeel_outbox::handover::closed_gates(&mut shard.database.session().await?).await };
            moved.awaiting_relay += gates.await.map_or(0, |gates| gates.len());
        }
        Ok(())
    }

    async fn check_consumers(&self, shard: &Shard) -> Result<()> {
        let alone = sql(format!(
            "SELECT DISTINCT consumer FROM evenkeel_offsets WHERE part NOT LIKE 'local:%' AND NOT {SHARDED}"
        ));
        let alone: Vec<String> = alone.column(&mut shard.database.session().await?).await?;
        let Some(name) = alone.iter().find(|name| !self.unsharded.contains(name)) else { return Ok(()) };
        Err(Error::Setup(format!(
            "the consumer `{name}` has run on the shard {} alone, and on another would apply its messages again: \
             start it once as sharded, or list it in `unsharded` under [sharding] if it never will be",
            shard.name
        )))
    }

    /// Finishes the moves that were cut short, on the shards that can be reached.
    async fn resume(&self) -> Result<Moved> {
        let (mut pairs, mut moved) = (BTreeSet::new(), Moved::default());
        for shard in self.shards.iter() {
            match self.unfinished(shard).await {
                Err(error) if error.cause() == Cause::Outage => {}
                found => pairs.extend(found.map_err(|error| shard.blame(error))?),
            }
        }
        for (from, to) in &pairs {
            self.between(from, to, Some((&[], &[])), &mut moved).await?;
        }
        Ok(moved)
    }

    /// The old and the new shard of each move that this shard is in the middle of.
    pub(crate) async fn unfinished(&self, shard: &Shard) -> Result<BTreeSet<(String, String)>> {
        let moving =
            sql("SELECT DISTINCT state, peer FROM evenkeel_buckets WHERE state NOT IN ('owned', 'gone')");
        let pair = |row: &evenkeel_store::Row| {
            let (own, peer) = (shard.name.clone(), row.get(1)?);
            Ok(if row.get::<Tenure>(0)? == Tenure::Arriving { (peer, own) } else { (own, peer) })
        };
        moving.rows(&mut shard.database.session().await?).await?.iter().map(pair).collect()
    }

    /// Finishes what is unfinished between two shards, unless a mover is at work on one.
    pub(crate) async fn take_up(&self, from: &str, to: &str) -> Result<()> {
        self.between(from, to, None, &mut Moved::default()).await
    }

    /// Takes both leases, finishes what is unfinished between the two shards, and then moves the `wanted` buckets.
    async fn between(
        &self,
        from: &str,
        to: &str,
        wanted: Option<(&[Bucket], &[Table])>,
        moved: &mut Moved,
    ) -> Result<()> {
        let asked = Instant::now();
        let passage = loop {
            match self.try_ends(from, to).await? {
                Some((from, to)) => break Passage { mover: self, from, to },
                None if wanted.is_none() => return Ok(()),
                None => self.wait_for_turn(asked, &format!("{from} or {to}")).await?,
            }
        };
        let outcome = tokio::select! {
            outcome = Box::pin(passage.run(wanted, moved)) => outcome,
            lost = passage.from.keep() => Err(lost),
            lost = passage.to.keep() => Err(lost),
            () = self.stop.cancelled() => Err(Error::Later("the move was stopped; run the command again to go on".into())),
        };
        if outcome.is_err()
            && let Err(error) = passage.tidy().await
        {
            tracing::warn!("the move could not be tidied up, which the next one or a relay will do: {error}");
        }
        tokio::join!(passage.from.release(), passage.to.release());
        outcome
    }

    async fn wait_for_turn(&self, asked: Instant, shard: &str) -> Result<()> {
        // A dead mover's lease has run out by then, and a keeper has had the time to finish its move.
        if asked.elapsed() > self.lease + Duration::from_secs(20) || self.stop.is_cancelled() {
            return Err(Error::Later(format!("another move is under way on the shard {shard}")));
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(50..250))).await;
        Ok(())
    }

    async fn try_ends(&self, from: &str, to: &str) -> Result<Option<(End<'_>, End<'_>)>> {
        let Some(old) = End::take(self, from).await? else { return Ok(None) };
        let new = End::take(self, to).await;
        if let Ok(Some(new)) = new {
            return Ok(Some((old, new)));
        }
        // A shard that is down must not keep another's buckets from being written.
        let given_back = if new.is_err() { passage::give_back(&old, to).await } else { Ok(()) };
        old.release().await;
        new.and(given_back).map(|()| None)
    }
}
