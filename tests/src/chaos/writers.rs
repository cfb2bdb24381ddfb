//! Eight writers, who commit as many messages as they are allowed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{Plan, business::Business};
use crate::{Db, Topic};

pub(super) struct Writers {
    business: Business,
    seed: u64,
    next_number: AtomicI64,
    allowed: AtomicU64,
    /// Committed, or about to be.
    reserved: AtomicU64,
    committed: AtomicU64,
    rolled_back: AtomicU64,
    stop: CancellationToken,
}

impl Writers {
    pub(super) async fn prepare(plan: &Plan, db: &Db, topic: &Topic) -> Arc<Self> {
        Business::create_tables(db).await;
        let business = Business { database: db.app.clone(), topic: topic.name.clone(), keys: plan.keys };
        let (next_number, allowed, reserved, committed, rolled_back, stop) = Default::default();
        Arc::new(Self {
            business,
            seed: plan.seed,
            next_number,
            allowed,
            reserved,
            committed,
            rolled_back,
            stop,
        })
    }

    pub(super) fn start(self: &Arc<Self>) -> JoinSet<()> {
        (1..=8).map(|writer| self.clone().write(fastrand::Rng::with_seed(self.seed * 8 + writer))).collect()
    }

    pub(super) fn allow(&self, messages: u64) {
        self.allowed.fetch_max(messages, SeqCst);
    }

    pub(super) async fn write_up_to(&self, messages: u64) {
        self.allow(messages);
        let progress = async || {
            let before = self.committed.load(SeqCst);
            crate::until("the writers commit", async || {
                self.committed.load(SeqCst) > before.min(messages - 1)
            })
            .await;
        };
        while self.committed.load(SeqCst) < messages {
            progress().await;
        }
    }

    /// Returns how many messages were rolled back on purpose.
    pub(super) async fn stop(&self, writing: JoinSet<()>) -> u64 {
        self.stop.cancel();
        writing.join_all().await;
        self.rolled_back.load(SeqCst)
    }

    async fn write(self: Arc<Self>, mut random: fastrand::Rng) {
        while !self.stop.is_cancelled() {
            let (wanted, allowed) = (random.u64(1..=40), self.allowed.load(SeqCst));
            let Ok(before) = self.reserved.fetch_update(SeqCst, SeqCst, |before| {
                (before < allowed).then(|| allowed.min(before + wanted))
            }) else {
                sleep(Duration::from_millis(5)).await;
                continue;
            };
            let size = wanted.min(allowed - before);
            let first = |_| self.next_number.fetch_add(size as i64, SeqCst);
            match self.business.transaction(size, first, &mut random).await {
                Ok(Some(_)) => {
                    self.committed.fetch_add(size, SeqCst);
                    continue;
                }
                Ok(None) => _ = self.rolled_back.fetch_add(size, SeqCst),
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
            self.reserved.fetch_sub(size, SeqCst);
        }
    }
}
