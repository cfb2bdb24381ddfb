//! Reading partitions from given offsets.

use std::{collections::HashMap, panic::AssertUnwindSafe, sync::Arc};

use evenkeel_outbox::{Kafka, Record, kafka::Context, wire};
use evenkeel_store::{Error, Result};
use futures_util::{FutureExt, StreamExt};
use jiff::Timestamp;
use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{Consumer as _, StreamConsumer},
    error::RDKafkaErrorCode as Code,
    message::{BorrowedMessage, Headers as _},
};
use tokio::sync::mpsc;

use super::member::Partitions;
use crate::{
    Received,
    lanes::{Arrival, Feed, Lanes},
    received::Headers,
};

/// Each feed costs a look-up in the database.
const FEED_MESSAGES: usize = 4000;
const FEED_BYTES: usize = 1 << 20;

pub(super) struct Fetcher {
    client: Option<StreamConsumer<Context<()>>>,
    indexes: HashMap<String, HashMap<i32, usize>>,
}

pub(super) enum Stopped {
    OutOfRange,
    Failed(Error),
}

impl From<Stopped> for Error {
    fn from(stopped: Stopped) -> Self {
        match stopped {
            Stopped::OutOfRange => Error::Unavailable("Kafka no longer has an offset that it needs".into()),
            Stopped::Failed(error) => error,
        }
    }
}

impl Fetcher {
    /// A partition with no offset is read from its start.
    pub(super) fn start(
        kafka: &Kafka,
        group: &str,
        partitions: &Partitions,
        starts: &[Option<i64>],
    ) -> Result<Self> {
        let defaults = [
            ("fetch.queue.backoff.ms", "10"),
            ("queued.max.messages.kbytes", "16384"),
            ("queued.min.messages", "20000"),
        ];
        let fixed = [
            ("group.id", group),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("enable.partition.eof", "false"),
            ("auto.offset.reset", "error"),
        ];
        let mut fetcher = Self { client: None, indexes: HashMap::new() };
        let client: &StreamConsumer<_> = fetcher.client.insert(kafka.client(&defaults, &fixed, ())?);
        let mut assignment = TopicPartitionList::new();
        for (index, ((topic, partition), start)) in partitions.iter().zip(starts).enumerate() {
            let added = assignment.add_partition_offset(
                topic,
                *partition,
                start.map_or(Offset::Beginning, Offset::Offset),
            );
            added.map_err(|error| client.context().outage(error))?;
            fetcher.indexes.entry(topic.clone()).or_default().insert(*partition, index);
        }
        client.assign(&assignment).map_err(|error| client.context().outage(error))?;
        Ok(fetcher)
    }

    pub(super) async fn feed(self, lanes: Arc<Lanes>, feed: mpsc::Sender<Feed>) -> Stopped {
        let mut stream = self.client.as_ref().expect("it is taken only on drop").stream();
        loop {
            let (mut messages, mut bytes) = (Vec::new(), 0);
            let mut next = stream.next().await;
            while let Some(fetched) = next.take() {
                match fetched {
                    Ok(record) => {
                        let part =
                            self.indexes.get(record.topic()).and_then(|topic| topic.get(&record.partition()));
                        let (offset, stamp) = (record.offset(), record.timestamp().to_millis().unwrap_or(0));
                        messages.extend(part.map(|&part| Arrival {
                            part,
                            offset,
                            stamp,
                            message: receive(&record),
                        }));
                        bytes += record.payload_len();
                    }
                    Err(error) => match error.rdkafka_error_code() {
                        Some(Code::AutoOffsetReset | Code::OffsetOutOfRange | Code::LogTruncation) => {
                            return Stopped::OutOfRange;
                        }
                        // The client reconnects by itself, and the member's probe notices if it cannot.
                        Some(
                            Code::BrokerTransportFailure
                            | Code::AllBrokersDown
                            | Code::OperationTimedOut
                            | Code::Resolve,
                        ) => {}
                        _ => {
                            return Stopped::Failed(Error::Unavailable(format!(
                                "cannot read from Kafka: {error}"
                            )));
                        }
                    },
                }
                if messages.len() < FEED_MESSAGES && bytes < FEED_BYTES {
                    next = stream.next().now_or_never().flatten();
                }
            }
            if let Err(error) = lanes.look_up(&messages).await {
                return Stopped::Failed(error);
            }
            if feed.send(Feed { messages, settled: None }).await.is_err() {
                // The lanes have ended, and report why.
                return std::future::pending().await;
            }
        }
    }
}

impl Drop for Fetcher {
    /// Closing a client blocks, with no deadline.
    fn drop(&mut self) {
        let client = self.client.take();
        let _ = std::thread::Builder::new().name("kafka-close".into()).spawn(move || drop(client));
    }
}

fn receive(record: &BorrowedMessage<'_>) -> Received {
    let mut headers = Headers::new();
    if let Some(all) = record.headers() {
        for index in 0..all.count() {
            // The client panics on a name that is not UTF-8, which Kafka's protocol forbids and its brokers let by.
            if let Ok(Some(header)) = std::panic::catch_unwind(AssertUnwindSafe(|| all.try_get(index))) {
                headers.push(header.key, header.value);
            }
        }
    }
    let header = |name| headers.get(name).filter(|value| !value.is_empty());
    let stamp = record.timestamp().to_millis();
    let time = header(wire::TIME).and_then(|time| str::from_utf8(time).ok()?.parse().ok());
    let time = time.or_else(|| Timestamp::from_millisecond(stamp?).ok()).unwrap_or_else(Timestamp::now);
    let topic = record.topic();
    // Without a `ce_source`, an id is trusted only within its topic.
    let (source, id) = match (header(wire::SOURCE), header(wire::ID), header("id")) {
        // An event from Debezium's table has its UUID in both, and must count as the same whoever has sent it.
        (_, Some(id), Some(theirs)) if super::debezium::is_same_uuid(id, theirs) => {
            (format!("topic:{topic}").into(), theirs.to_vec())
        }
        (Some(source), Some(id), _) => (source.to_vec(), id.to_vec()),
        (_, Some(id), _) | (_, None, Some(id)) => (format!("topic:{topic}").into(), id.to_vec()),
        // A topic that is created anew repeats its offsets, but not with the same timestamps.
        (_, None, None) => (
            format!("kafka:{}", stamp.unwrap_or_default()).into(),
            format!("{topic}:{}:{}", record.partition(), record.offset()).into(),
        ),
    };
    let parts =
        Record { topic, key: record.key(), payload: record.payload(), created_at: time, ..Record::default() };
    Received::new(&parts, &source, &id, headers)
}
