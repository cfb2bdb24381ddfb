//! The faults that take data away, and the operator who mends them as the product advises.

use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::{task::block_in_place, time::sleep};

use super::{Fault, faults::Stage, writers::Writers};
use crate::{Db, Topic, until};

/// What a consumer's database holds, apart from its effects. The outbox shares it in this run, and is not restored.
const CONSUMER_ROWS: [(&str, &str); 7] = [
    ("evenkeel_offsets", "TRUE"),
    ("evenkeel_losses", "TRUE"),
    ("evenkeel_registrations", "TRUE"),
    ("evenkeel_consumers", "TRUE"),
    ("evenkeel_inbox", "TRUE"),
    ("evenkeel_held", "side = 'consumer'"),
    ("evenkeel_held_keys", "side = 'consumer'"),
];
/// A long run replays up to a million messages.
const MEND_WITHIN: Duration = Duration::from_secs(900);

pub(super) struct Losses<'a> {
    pub(super) db: &'a Db,
    pub(super) topic: &'a Topic,
    pub(super) writers: &'a Writers,
    /// The records that were taken off Kafka, for the checker.
    pub(super) deleted: Vec<(String, i64)>,
}

impl Losses<'_> {
    /// The writers have committed `from` messages, and may go on up to `to`.
    pub(super) async fn inflict(&mut self, fault: Fault, stage: &mut Stage<'_>, from: u64, to: u64) {
        let thirds = |count| from + (to - from) * count / 3;
        stage.assert_running();
        self.db.admin.disconnect();
        // A consumer that has never read starts at the earliest record, and loses nothing.
        until("the consumer has read", async || self.last_effect().await > 0).await;
        stage.stop_consumers().await;
        if matches!(fault, Fault::RestoreConsumer | Fault::RestorePastRetention) {
            let backup = self.back_up().await;
            stage.start_consumers();
            self.publish_up_to(thirds(1)).await;
            until("there are effects to lose", async || self.last_effect().await > backup).await;
            stage.stop_consumers().await;
            self.restore(backup).await;
        } else {
            self.publish_up_to(thirds(1)).await;
        }
        if fault == Fault::RestoreConsumer {
            return stage.start_consumers();
        }
        block_in_place(|| self.topic.read(|record| self.deleted.push(record.numbered())));
        match fault {
            Fault::RecreateTopic => self.topic.recreate().await,
            _ => self.topic.expire().await,
        }
        // These must wait for the lost ones of their keys, and so must those that are written during the replay.
        self.publish_up_to(thirds(2)).await;
        stage.start_consumers();
        let partitions = self.topic.partitions as usize;
        until("the loss is reported", async || self.reported().await.len() == partitions).await;
        self.writers.allow(to);
        self.mend().await;
    }

    async fn publish_up_to(&self, messages: u64) {
        self.writers.write_up_to(messages).await;
        let published = async || self.db.messages().backlog().await.is_ok_and(|backlog| backlog.pending == 0);
        until("all is published", published).await;
    }

    async fn last_effect(&self) -> i64 {
        self.db.number("SELECT max(place) FROM effects").await
    }

    /// Returns the place of the last effect.
    async fn back_up(&self) -> i64 {
        for (table, rows) in CONSUMER_ROWS {
            self.db.run(&format!("CREATE TABLE backup_{table} AS SELECT * FROM {table} WHERE {rows}")).await;
        }
        self.last_effect().await
    }

    async fn restore(&self, last_effect: i64) {
        for (table, rows) in CONSUMER_ROWS {
            self.db.run(&format!("DELETE FROM {table} WHERE {rows}")).await;
            self.db.run(&format!("INSERT INTO {table} SELECT * FROM backup_{table}")).await;
            self.db.run(&format!("DROP TABLE backup_{table}")).await;
        }
        self.db.run(&format!("DELETE FROM effects WHERE place > {last_effect}")).await;
    }

    async fn reported(&self) -> Vec<Value> {
        self.db.json("status").await[0]["losses"].as_array().unwrap().clone()
    }

    async fn mend(&self) {
        let name = &self.topic.name;
        self.db.json(&format!("messages replay --topic {name}")).await;
        let resume = format!("consumers resume {name} --topic {name} --replayed");
        let started = Instant::now();
        // It is refused until the replay is published.
        while !self.db.command(&resume, "").output().await.unwrap().status.success() {
            assert!(started.elapsed() < MEND_WITHIN, "the consumer cannot be resumed");
            sleep(Duration::from_millis(300)).await;
        }
        while let [loss, ..] = &self.reported().await[..] {
            assert!(loss["state"] == "replayed" && started.elapsed() < MEND_WITHIN, "not mended: {loss}");
            sleep(Duration::from_millis(300)).await;
        }
    }
}
