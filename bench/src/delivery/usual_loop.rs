//! The consumer that a team writes by hand: a transaction for each message, with an inbox row.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, Result};
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::{Headers, OwnedMessage};
use rdkafka::{ClientConfig, Message};
use sqlx::{Connection, Executor, PgConnection};
use tokio::sync::mpsc::{Receiver, channel};
use tokio::task::JoinSet;

use super::effects::Work;

/// Spreads the keys over one worker for each connection, and runs until it is dropped.
/// Offsets are committed in the background, which spares it a cost that a safe loop has.
pub(super) async fn run(url: &str, brokers: &str, topic: &str, connections: u32, work: Work) -> Result<()> {
    let inbox = "CREATE TABLE inbox (consumer text, id text, PRIMARY KEY (consumer, id))";
    PgConnection::connect(url).await?.execute(inbox).await?;
    let consumer: StreamConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", topic)
        .set("auto.offset.reset", "earliest")
        .set("fetch.queue.backoff.ms", "10")
        .create()?;
    consumer.subscribe(&[topic])?;

    let (mut workers, mut queues) = (JoinSet::new(), Vec::new());
    for _ in 0..connections {
        let (queue, records) = channel(1000);
        workers.spawn(handle_each(records, PgConnection::connect(url).await?, work));
        queues.push(queue);
    }
    let hasher = RandomState::new();
    loop {
        let record = consumer.recv().await?.detach();
        let queue = &queues[hasher.hash_one(record.key()) as usize % queues.len()];
        if queue.send(record).await.is_err() {
            return workers.join_next().await.context("no worker is left")??;
        }
    }
}

async fn handle_each(
    mut records: Receiver<OwnedMessage>,
    mut connection: PgConnection,
    work: Work,
) -> Result<()> {
    while let Some(record) = records.recv().await {
        let id = record.headers().and_then(|headers| headers.iter().find(|it| it.key == "ce_id")?.value);
        let id = str::from_utf8(id.context("a record has no id")?)?;
        let mut tx = connection.begin().await?;
        let claim = sqlx::query("INSERT INTO inbox VALUES ('billing', $1) ON CONFLICT DO NOTHING").bind(id);
        if claim.execute(&mut *tx).await?.rows_affected() == 1 {
            work.apply(&serde_json::from_slice(record.payload().unwrap_or_default())?, &mut tx).await?;
        }
        tx.commit().await?;
    }
    Ok(())
}
