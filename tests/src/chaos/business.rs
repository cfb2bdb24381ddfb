//! A business transaction, which now and then is slow or rolls back.
//!
//! It writes its messages' numbers to `ledger`, so the database itself says what committed. It takes them under a
//! lock on their keys' group, so within a key they rise in the order that is promised.

use std::time::Duration;

use evenkeel_outbox::{Message, Outbox};
use evenkeel_store::{Database, Dialect, Insert, Result, sql};
use serde_json::json;
use tokio::time::sleep;

use crate::Db;

pub(crate) const GROUPS: u64 = 100;

pub(crate) struct Business {
    pub(crate) database: Database,
    pub(crate) topic: String,
    pub(crate) keys: u64,
}

impl Business {
    pub(crate) async fn create_tables(db: &Db) {
        db.create_table("ledger", "n BIGINT PRIMARY KEY, k VARCHAR(100) NOT NULL").await;
        db.create_table("key_groups", "id BIGINT PRIMARY KEY, turn BIGINT NOT NULL DEFAULT 0").await;
        let groups = Insert::into("key_groups").column("id", 0..GROUPS as i64);
        groups.execute(&mut db.app.session().await.unwrap()).await.unwrap();
    }

    /// Returns the keys and numbers that it committed, or `None` if it rolled back on purpose.
    /// `first` is called under the lock, with the group, for the first of `size` consecutive numbers.
    pub(crate) async fn transaction(
        &self,
        size: u64,
        first: impl FnOnce(u64) -> i64,
        random: &mut fastrand::Rng,
    ) -> Result<Option<Vec<(String, i64)>>> {
        let group = random.u64(..GROUPS);
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        sql("UPDATE key_groups SET turn = turn + 1 WHERE id = $1")
            .bind(group as i64)
            .execute(&mut tx)
            .await?;
        let first = first(group);
        let numbers = first..first + size as i64;
        let keys: Vec<_> = numbers
            .clone()
            .map(|_| format!("key-{}", group + GROUPS * random.u64(..self.keys / GROUPS)))
            .collect();
        let message = |(n, key)| {
            Message::json(&self.topic, &json!({ "n": n, "flaky": n % 500 == 0 })).unwrap().key(key)
        };
        Outbox::new().enqueue_all(&mut tx.connection(), numbers.clone().zip(&keys).map(message)).await?;
        Insert::into("ledger").column("n", numbers.clone()).column("k", &keys).execute(&mut tx).await?;
        // On SQLite a slow writer would only stop everyone.
        if random.u32(..100) == 0 && self.database.dialect() != Dialect::Sqlite {
            sleep(Duration::from_millis(random.u64(20..400))).await;
        }
        if random.u32(..20) == 0 {
            tx.rollback().await.map(|()| None)
        } else {
            tx.commit().await.map(|()| Some(keys.into_iter().zip(numbers).collect()))
        }
    }
}
