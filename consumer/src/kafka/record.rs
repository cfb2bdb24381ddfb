//! A Kafka record as a message.

use std::panic::AssertUnwindSafe;

use evenkeel_outbox::{Record, wire};
use jiff::Timestamp;
use rdkafka::{
    Message,
    message::{BorrowedMessage, Headers as _},
};

use crate::{Received, received::Headers};

pub(super) fn receive(record: &BorrowedMessage<'_>) -> Received {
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
