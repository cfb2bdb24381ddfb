//! One librdkafka producer: sending a wave of records, and waiting for their acknowledgements.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use evenkeel_store::{Error, Health, Record, Result};
use parking_lot::Mutex;
use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode},
    message::{DeliveryResult, OwnedHeaders},
    metadata::Metadata,
    producer::{BaseProducer, BaseRecord, Producer as _, ProducerContext, PurgeConfig},
};
use tokio::sync::Notify;

use super::{Context, Kafka, Role};

/// Records never expire in the client, where later ones would overtake them. This is our own limit instead.
const STALL: Duration = Duration::from_secs(30);
const METADATA_DEADLINE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Deliveries {
    reports: Mutex<Reports>,
    settled: Notify,
}

/// The broker's answers so far, by index in the batch.
#[derive(Default)]
pub(super) struct Reports {
    pub(super) stored: Vec<usize>,
    pub(super) refused: Vec<(usize, RDKafkaErrorCode)>,
    awaited: usize,
}

impl Reports {
    fn count(&self) -> usize {
        self.stored.len() + self.refused.len()
    }
}

impl Role for Deliveries {}

impl ProducerContext for Context<Deliveries> {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, index: usize) {
        let mut reports = self.role.reports.lock();
        match result {
            Ok(_) => reports.stored.push(index),
            Err((error, _)) => reports.refused.push((index, code(error))),
        }
        if result.is_err() || reports.count() == reports.awaited {
            self.role.settled.notify_one();
        }
    }
}

pub(super) fn code(error: &KafkaError) -> RDKafkaErrorCode {
    error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown)
}

pub(super) struct Producer {
    client: Arc<BaseProducer<Context<Deliveries>>>,
    dropped: Arc<AtomicBool>,
}

impl Producer {
    pub(super) fn start(kafka: &Kafka, defaults: &[(&str, &str)], fixed: &[(&str, &str)]) -> Result<Self> {
        let common =
            [("acks", "all"), ("message.timeout.ms", "0"), ("topic.metadata.propagation.max.ms", "3000")];
        // A default broker would create a misspelt topic as soon as a producer asks about it.
        let defaults = [&[("allow.auto.create.topics", "false")], defaults].concat();
        let client: BaseProducer<_> =
            kafka.client(&defaults, &[&common, fixed].concat(), Deliveries::default())?;
        let producer = Self { client: Arc::new(client), dropped: Arc::default() };
        let (client, dropped) = (producer.client.clone(), producer.dropped.clone());
        // The last reference is this thread's, so the client's blocking shutdown delays no task.
        // Each poll spins through its last millisecond, so short ones would keep an idle relay busy.
        let poll = move || {
            while !dropped.load(Ordering::Relaxed) {
                client.poll(Duration::from_secs(1));
            }
        };
        let thread = std::thread::Builder::new().name("kafka-producer".into()).spawn(poll);
        thread.map_err(|error| Error::Unavailable(format!("cannot start a thread for Kafka: {error}")))?;
        Ok(producer)
    }

    /// What the cluster says of one topic, or of all.
    pub(super) async fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        let (client, topic) = (self.client.clone(), topic.map(String::from));
        let fetch = move || client.client().fetch_metadata(topic.as_deref(), METADATA_DEADLINE);
        match tokio::task::spawn_blocking(fetch).await {
            Ok(fetched) => fetched.map_err(|error| self.outage(error)),
            Err(error) => Err(self.outage(error)),
        }
    }

    pub(super) fn outage(&self, symptom: impl std::fmt::Display) -> Error {
        self.client.context().outage(symptom)
    }

    /// Queues a record. Its report will carry `index`.
    pub(super) fn send(
        &self,
        index: usize,
        record: &Record<'_>,
        partition: i32,
        headers: OwnedHeaders,
    ) -> Result<(), RDKafkaErrorCode> {
        let record = BaseRecord {
            topic: record.topic,
            partition: Some(partition),
            payload: record.payload,
            key: record.key,
            timestamp: None,
            headers: Some(headers),
            delivery_opaque: index,
        };
        self.client.send(record).map_err(|(error, _)| code(&error))
    }

    /// Waits for `count` reports, or only until the first refusal if that `ends_it`.
    pub(super) async fn reports(&self, count: usize, ends_it: bool, health: &Health) -> Result<Reports> {
        let deliveries = &self.client.context().role;
        let (mut seen, mut progressed) = (0, Instant::now());
        loop {
            {
                let mut reports = deliveries.reports.lock();
                reports.awaited = count;
                if reports.count() == count || (ends_it && !reports.refused.is_empty()) {
                    return Ok(std::mem::take(&mut reports));
                }
                if reports.count() > seen {
                    (seen, progressed) = (reports.count(), Instant::now());
                    health.beat();
                }
            }
            if progressed.elapsed() > STALL {
                return Err(self.outage(format!("nothing was acknowledged for {} s", STALL.as_secs())));
            }
            let _ = tokio::time::timeout(Duration::from_secs(1), deliveries.settled.notified()).await;
        }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.client.purge(PurgeConfig::default().queue().inflight().non_blocking());
        self.dropped.store(true, Ordering::Relaxed);
    }
}
