//! Eight writers, with rollbacks and slow commits.
//!
//! Each transaction writes its messages' numbers to `ledger`, so the database itself says what committed. It takes
//! them under a lock on their keys' group, so within a key they rise in the order that is promised.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use evenkeel_outbox::{Message, Outbox};
use evenkeel_store::{Database, Dialect, Insert, Result, sql};
use serde_json::json;
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use super::Plan;
use crate::{Db, Topic};

const GROUPS: u64 = 100;

pub(super) struct Writers {
    database: Database,
    topic: String,
    keys: u64,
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
        db.create_table("ledger", "n BIGINT PRIMARY KEY, k VARCHAR(100) NOT NULL").await;
        db.create_table("key_groups", "id BIGINT PRIMARY KEY, turn BIGINT NOT NULL DEFAULT 0").await;
        let groups = Insert::into("key_groups").column("id", 0..GROUPS as i64);
        groups.execute(&mut db.app.session().await.unwrap()).await.unwrap();
        let (next_number, allowed, reserved, committed, rolled_back, stop) = Default::default();
        let (database, topic, keys, seed) = (db.app.clone(), topic.name.clone(), plan.keys, plan.seed);
        Arc::new(Self {
            database,
            topic,
            keys,
            seed,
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
            match self.transaction(size, &mut random).await {
                Ok(true) => {
                    self.committed.fetch_add(size, SeqCst);
                    continue;
                }
                Ok(false) => _ = self.rolled_back.fetch_add(size, SeqCst),
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
            self.reserved.fetch_sub(size, SeqCst);
        }
    }

    async fn transaction(&self, size: u64, random: &mut fastrand::Rng) -> Result<bool> {
        let group = random.u64(..GROUPS);
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        sql("UPDATE key_groups SET turn = turn + 1 WHERE id = $1")
            .bind(group as i64)
            .execute(&mut tx)
            .await?;
        let first = self.next_number.fetch_add(size as i64, SeqCst);
        let numbers = first..first + size as i64;
        let keys: Vec<_> = numbers
            .clone()
            .map(|_| format!("key-{}", group + GROUPS * random.u64(..self.keys / GROUPS)))
            .collect();
        let message = |(n, key)| {
            Message::json(&self.topic, &json!({ "n": n, "flaky": n % 500 == 0 })).unwrap().key(key)
        };
        Outbox::new().enqueue_all(&mut tx.connection(), numbers.clone().zip(&keys).map(message)).await?;
        Insert::into("ledger").column("n", numbers).column("k", &keys).execute(&mut tx).await?;
        // On SQLite a slow writer would only stop everyone.
        if random.u32(..100) == 0 && self.database.dialect() != Dialect::Sqlite {
            sleep(Duration::from_millis(random.u64(20..400))).await;
        }
        if random.u32(..20) == 0 {
            tx.rollback().await.map(|()| false)
        } else {
            tx.commit().await.map(|()| true)
        }
    }
}
