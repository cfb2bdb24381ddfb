//! The writes that failed in the main database, and those behind them. They wait there as the consumer's held
//! messages, and are still pending for a reader.

use std::sync::atomic::{AtomicBool, Ordering};

use evenkeel_store::{
    Database, Result, RetryPolicy,
    held::{HeldKeys, Side},
    sql,
};

use crate::journal::Pending;

pub(crate) struct SetAside {
    database: Database,
    consumer: String,
    topic: String,
    partition: String,
    keys: HeldKeys,
    /// False spares readers the query.
    maybe: AtomicBool,
}

impl SetAside {
    pub(crate) fn new(database: Database, consumer: &str, topic: &str, partition: String) -> Self {
        let keys = HeldKeys::new(Side::Consumer, consumer, vec![partition.clone()], RetryPolicy::default());
        let (consumer, topic) = (consumer.into(), topic.into());
        Self { database, consumer, topic, partition, keys, maybe: AtomicBool::new(true) }
    }

    /// Finds out whether there are any. It must run before the journal forgets a write that may be among them.
    pub(crate) async fn review(&self) -> Result<()> {
        let any = sql(
            "SELECT 1 FROM evenkeel_held_keys WHERE side = 'consumer' AND owner = $1 AND part = $2 LIMIT 1",
        );
        let any = any
            .bind(&self.consumer)
            .bind(&self.partition)
            .optional(&mut self.database.session().await?)
            .await?;
        self.maybe.store(any.is_some(), Ordering::SeqCst);
        Ok(())
    }

    pub(crate) async fn latest(&self, key: &str) -> Result<Option<Pending>> {
        if !self.maybe.load(Ordering::SeqCst) {
            return Ok(None);
        }
        let latest = sql("SELECT payload FROM evenkeel_held
                          WHERE key_hash = $1 AND state IN ('held', 'retrying', 'parked') AND message_key = $2
                          ORDER BY place DESC LIMIT 1");
        let hash = self.keys.key(&self.partition, &self.topic, Some(key.as_bytes()), "");
        let row =
            latest.bind(hash).bind(key.as_bytes()).optional(&mut self.database.session().await?).await?;
        row.map(|row| Pending::of(&row)).transpose()
    }
}
