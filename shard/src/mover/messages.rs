//! The last step of a move: handing over what the old shard's relays have set aside. `evenkeel_outbox::handover` says
//! how that keeps each key's order.

use std::time::{Duration, Instant};

use evenkeel_outbox::handover::{self, Barrier};
use evenkeel_store::{
    Bucket, Cause, Lease, Result,
    Tenure::{Arriving, Gone, Handing},
    held::{Side, Transfer},
};
use serde::{Deserialize, Serialize};

use super::{end::advance, passage::Passage};

/// What the old shard's relays must pass next. It is stored, so that a relay that is far behind gets there in the end.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Stage {
    /// All that the buckets' writers enqueued. The scheduled messages are then out of the log, and can be detached.
    Log(Barrier),
    /// The scheduled ones that fell due until then, and were appended. No more can come to be held after those.
    Appended(Barrier),
}

impl Passage<'_> {
    /// Hands over what can be, and waits up to `patience` for the rest if a relay is running.
    pub(super) async fn hand_over(&self, patience: Duration) -> Result<()> {
        let started = Instant::now();
        loop {
            let (groups, mut progressed) =
                (self.from.at_step::<Stage>(Handing, self.to.name()).await?, false);
            for (buckets, stage) in &groups {
                match self.step(buckets, stage).await {
                    Err(error) if error.cause() == Cause::Contention => {}
                    stepped => progressed |= stepped?,
                }
            }
            if progressed {
                continue;
            }
            let leases = Lease::holders(&self.from.database).await?;
            let relayed = leases.iter().any(|(name, _)| name.starts_with("relay:"));
            if groups.is_empty() || !relayed || started.elapsed() > patience {
                return Ok(());
            }
            let pause = (started.elapsed() / 5).clamp(Duration::from_millis(10), Duration::from_millis(250));
            tokio::time::sleep(pause).await;
        }
    }

    /// Whether it got further.
    async fn step(&self, buckets: &[Bucket], stage: &Stage) -> Result<bool> {
        let (Stage::Log(barrier) | Stage::Appended(barrier)) = stage;
        let (mut session, transfer) = (self.from.session().await?, Transfer { side: Side::Relay, buckets });
        if !barrier.is_passed(&mut session).await? {
            return Ok(false);
        }
        let mut tx = self.from.begin(&mut session).await?;
        if let Stage::Log(_) = stage {
            transfer.detach_scheduled(&mut tx).await?;
            let next = Stage::Appended(Barrier::take(&mut tx).await?);
            advance(&mut tx, buckets, [Handing; 2], self.to.name(), &next).await?;
            return self.from.commit(tx).await.map(|()| true);
        }
        let detached = transfer.detach_held(&mut tx).await?;
        self.from.commit(tx).await?;
        drop(session);
        if !detached || !self.deliver(buckets).await? {
            return Ok(false);
        }
        let mut session = self.from.session().await?;
        let mut tx = self.from.begin(&mut session).await?;
        transfer.forget(&mut tx).await?;
        advance(&mut tx, buckets, [Handing, Gone], self.to.name(), &()).await?;
        self.from.commit(tx).await.map(|()| true)
    }

    /// Opens the gates and copies the messages in one transaction, so an open gate says that they have come.
    async fn deliver(&self, buckets: &[Bucket]) -> Result<bool> {
        // Buckets that have yet to be opened have no gate either.
        let arriving = self.to.at_step::<serde::de::IgnoredAny>(Arriving, self.from.name()).await?;
        if arriving.iter().flat_map(|(buckets, _)| buckets).any(|bucket| buckets.contains(bucket)) {
            return Ok(false);
        }
        let mut session = self.to.session().await?;
        let mut tx = self.to.begin(&mut session).await?;
        let opened = handover::open_gates(&mut tx, buckets, self.from.name()).await?;
        if !opened.is_empty() {
            let transfer = Transfer { side: Side::Relay, buckets: &opened };
            transfer.copy(&mut self.from.session().await?, &mut tx).await?;
            transfer.attach(&mut tx).await?;
        }
        self.to.commit(tx).await.map(|()| true)
    }
}
