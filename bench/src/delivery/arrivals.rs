//! Reads the topics back, and checks that every message arrived as it was written.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rdkafka::Message;
use rdkafka::consumer::BaseConsumer;
use rdkafka::message::BorrowedMessage;

use super::testbed::STALL;
use super::workload::Workload;

/// Returns, for each message by its number, what `note` made of its first copy.
pub(super) fn read<T>(
    reader: &BaseConsumer,
    workload: &Workload,
    patience: Duration,
    note: impl Fn(&BorrowedMessage) -> T,
) -> Result<Vec<T>> {
    let mut arrivals = Vec::from_iter((0..workload.messages).map(|_| None));
    let mut missing = workload.messages;
    while missing > 0 {
        let record = (reader.poll(STALL + patience))
            .with_context(|| format!("{missing} of {} messages never arrived", workload.messages))??;
        let noted = note(&record);
        let payload = record.payload().unwrap_or_default();
        let number = workload.number_of(payload).context("a record arrived that was never written")?;
        let written = workload.message(number);
        ensure!(
            (record.topic(), record.key(), payload)
                == (written.topic, Some(written.key.as_bytes()), written.payload.as_bytes()),
            "message {number} arrived with another topic, key or payload"
        );
        arrivals[number].get_or_insert_with(|| {
            missing -= 1;
            noted
        });
    }
    Ok(arrivals.into_iter().flatten().collect())
}
