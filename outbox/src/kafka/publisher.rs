//! Publishing to Kafka so that no message gets past an earlier one of its key that the broker refuses.
//!
//! An idempotent producer alone does not give that: a refused record fails its batch, and later batches go on.
//! So there are two ways:
//!
//! - **Fast:** a gapless producer, which a refusal ends for good. A broker accepts any sequence number from a
//!   producer that a partition does not know, so each partition's first record goes alone and is awaited.
//! - **Careful:** one record a batch and one unacknowledged record a key, so each refusal names its culprit.
//!   It takes what the fast way left, and records like those that were refused.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use evenkeel_store::{
    Error, Health, Record, Result,
    held::{Fault, Next},
};
use rdkafka::{
    error::RDKafkaErrorCode as Code,
    message::{Header, OwnedHeaders},
};

use super::{
    Kafka,
    producer::{Producer, Reports},
    topics::Topics,
};
use crate::{Publisher, Rejection, Subscription, wire};

/// Near the client's and the broker's default limits. Only the broker can judge a larger record.
const LARGE_RECORD: usize = 900_000;
const BATCH_BYTES: usize = 512 << 10;
const PARTITIONS_A_PAGE: usize = 128;
/// It bounds memory, and stays within the client's queue of 100,000 records.
const MAX_PAGES: usize = 4;
/// A partition forgets a producer whose records it has deleted, so after this long it counts as new.
const QUIET: Duration = Duration::from_secs(10);

/// Publishes to Kafka. [`Kafka::publisher`] makes one.
pub struct KafkaPublisher {
    kafka: Kafka,
    health: Health,
    topics: Topics,
    fast: Option<Producer>,
    careful: Option<Producer>,
    batch_bytes: usize,
    batches: usize,
    /// How many partitions the last batch went to.
    spread: usize,
}

/// One call of `publish`.
struct Batch<'b, 'r> {
    records: &'b [Record<'r>],
    /// Each record's topic, and its partition there.
    routes: Vec<(usize, usize)>,
    headers: wire::Headers,
    rejections: Vec<Rejection>,
    /// The first rejected record of each key.
    stopped: HashMap<(usize, &'r [u8]), usize>,
}

impl<'r> Batch<'_, 'r> {
    fn key(&self, index: usize) -> Option<(usize, &'r [u8])> {
        Some((self.routes[index].0, self.records[index].key?))
    }

    fn reject(&mut self, index: usize, fault: Fault) {
        if let Some(key) = self.key(index) {
            self.stopped.entry(key).and_modify(|first| *first = index.min(*first)).or_insert(index);
        }
        self.rejections.push(Rejection { index, fault });
    }

    /// Queues a record, unless it is unsendable or behind a rejected one. Returns whether it did.
    fn send(&mut self, index: usize, producer: &Producer) -> Result<bool, Code> {
        let behind = |key| self.stopped.get(&key).is_some_and(|first| *first < index);
        if !self.stopped.is_empty() && self.key(index).is_some_and(behind) {
            return Ok(false);
        }
        let record = &self.records[index];
        let mut headers = Some(OwnedHeaders::new_with_capacity(6));
        let add = |key: &str, value: Option<&str>| {
            headers = headers.take().map(|all| all.insert(Header { key, value }))
        };
        if let Err(fault) = self.headers.each(record, add) {
            self.reject(index, fault);
            return Ok(false);
        }
        producer.send(index, record, self.routes[index].1 as i32, headers.unwrap_or_default()).map(|()| true)
    }
}

impl KafkaPublisher {
    pub(super) fn new(kafka: Kafka) -> Self {
        let (health, topics) = (Health::default(), Topics::default());
        Self {
            kafka,
            health,
            topics,
            fast: None,
            careful: None,
            batch_bytes: BATCH_BYTES,
            batches: 0,
            spread: 0,
        }
    }

    fn take_fast(&mut self) -> Result<Producer> {
        if let Some(producer) = self.fast.take() {
            return Ok(producer);
        }
        self.topics.all.iter_mut().for_each(|topic| topic.acknowledged.fill(None));
        let batch_bytes = self.batch_bytes.to_string();
        let defaults = [("compression.type", "lz4"), ("linger.ms", "0"), ("batch.size", &batch_bytes)];
        Producer::start(
            &self.kafka,
            &defaults,
            &[("enable.idempotence", "true"), ("enable.gapless.guarantee", "true")],
        )
    }

    fn take_careful(&mut self) -> Result<Producer> {
        let fixed = [("batch.num.messages", "1"), ("linger.ms", "0")];
        // Below the broker's default limit on a request, past which it would only close the connection.
        let defaults = [("message.max.bytes", "100000000")];
        self.careful.take().map_or_else(|| Producer::start(&self.kafka, &defaults, &fixed), Ok)
    }

    /// Splits a batch into the records for the fast way and those for the careful one.
    fn route(&self, batch: &mut Batch<'_, '_>) -> (Vec<usize>, Vec<usize>) {
        let (mut fast, mut careful, mut careful_keys) = (Vec::new(), Vec::new(), HashSet::new());
        for (index, record) in batch.records.iter().enumerate() {
            let topic = &self.topics.all[batch.routes[index].0];
            if let Some(fault) = &topic.fault {
                batch.reject(index, fault.clone());
                continue;
            }
            batch.routes[index].1 = topic.partition(record.key, self.batches + index / 500);
            let follows =
                !careful_keys.is_empty() && batch.key(index).is_some_and(|key| careful_keys.contains(&key));
            if follows || record.size() >= topic.doubtful_size.min(LARGE_RECORD) {
                careful_keys.extend(batch.key(index));
                careful.push(index);
            } else {
                fast.push(index);
            }
        }
        // With no linger, only records that are queued together share a request.
        fast.sort_by_key(|index| batch.routes[*index]);
        (fast, careful)
    }

    /// Returns the records that are not known to be stored, and the refusal that ended the producer.
    async fn send_fast(
        &mut self,
        producer: Producer,
        batch: &mut Batch<'_, '_>,
        mut waiting: Vec<usize>,
    ) -> Result<(Vec<usize>, Option<Code>)> {
        while !waiting.is_empty() {
            let now = Instant::now();
            let (mut sent, mut later, mut introduced) =
                (Vec::with_capacity(waiting.len()), Vec::new(), HashSet::new());
            let mut refusal = None;
            for index in waiting {
                let (topic, partition) = batch.routes[index];
                let known = self.topics.all[topic].acknowledged[partition].is_some_and(|at| now < at + QUIET);
                if refusal.is_some() || !(known || introduced.insert((topic, partition))) {
                    later.push(index);
                    continue;
                }
                match batch.send(index, &producer) {
                    Ok(queued) => sent.extend(queued.then_some(index)),
                    Err(code) => {
                        refusal = Some(code);
                        later.push(index);
                    }
                }
            }
            let reports = match refusal {
                Some(_) => Reports::default(),
                None => producer.reports(sent.len(), true, &self.health).await?,
            };
            reports
                .refused
                .iter()
                .try_for_each(|(index, code)| check_clock(&batch.records[*index], *code))?;
            if let Some(code) = reports.refused.first().map(|(_, code)| *code).or(refusal) {
                let stored: HashSet<_> = reports.stored.into_iter().collect();
                later.extend(sent.into_iter().filter(|index| !stored.contains(index)));
                return Ok((later, Some(code)));
            }
            for (topic, partition) in sent.into_iter().map(|index| batch.routes[index]) {
                self.topics.all[topic].acknowledged[partition] = Some(now);
            }
            waiting = later;
        }
        self.fast = Some(producer);
        Ok((Vec::new(), None))
    }

    async fn send_carefully(&mut self, batch: &mut Batch<'_, '_>, mut waiting: Vec<usize>) -> Result<()> {
        let producer = self.take_careful()?;
        waiting.sort_unstable();
        while !waiting.is_empty() {
            let (mut sent, mut later, mut busy_keys, mut refused) =
                (0, Vec::new(), HashSet::new(), Vec::new());
            for index in waiting {
                if batch.key(index).is_some_and(|key| busy_keys.contains(&key)) {
                    later.push(index);
                    continue;
                }
                match batch.send(index, &producer) {
                    Ok(false) => continue,
                    Ok(true) => sent += 1,
                    Err(code) => refused.push((index, code)),
                }
                busy_keys.extend(batch.key(index));
            }
            refused.extend(producer.reports(sent, false, &self.health).await?.refused);
            for (index, code) in refused {
                let record = &batch.records[index];
                check_clock(record, code)?;
                let fault = blame(record, code).ok_or_else(|| producer.outage(code))?;
                let topic = &mut self.topics.all[batch.routes[index].0];
                topic.doubtful_size =
                    topic.doubtful_size.min(if is_size(code) { record.size() / 2 } else { 0 });
                if matches!(code, Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition)
                {
                    topic.distrust();
                }
                batch.reject(index, fault);
            }
            self.health.beat();
            waiting = later;
        }
        self.careful = Some(producer);
        Ok(())
    }
}

fn is_size(code: Code) -> bool {
    matches!(code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge)
}

/// A record's timestamp is the time of sending, so its refusal says nothing about the message.
fn check_clock(record: &Record<'_>, code: Code) -> Result<()> {
    if code != Code::InvalidTimestamp {
        return Ok(());
    }
    Err(Error::Unavailable(format!(
        "Kafka refuses the time on this machine's clock for the topic {:?}: correct this clock or the \
         broker's, or raise the topic's message.timestamp.after.max.ms or message.timestamp.before.max.ms",
        record.topic
    )))
}

/// The fault of a record that was refused alone, or `None` if any other would have been refused too.
fn blame(record: &Record<'_>, code: Code) -> Option<Fault> {
    let topic = record.topic;
    let (error, next) = match code {
        _ if is_size(code) => {
            let size = record.size();
            (
                format!(
                    "the message is too large for {topic:?}, at {size} bytes: raise its max.message.bytes, or discard it"
                ),
                Next::Park,
            )
        }
        Code::InvalidRecord | Code::InvalidMessage => {
            let hint = if record.key.is_none() { "; a compacted topic needs a key" } else { "" };
            (format!("Kafka refuses the message: {code}{hint}"), Next::Park)
        }
        Code::UnknownTopic
        | Code::UnknownPartition
        | Code::UnknownTopicOrPartition
        | Code::InvalidTopic
        | Code::TopicAuthorizationFailed
        | Code::PolicyViolation
        | Code::UnsupportedCompressionType
        | Code::UnsupportedForMessageFormat => {
            (format!("Kafka refuses the topic {topic:?}: {code}"), Next::Retry)
        }
        _ => return None,
    };
    Some(Fault { error, next })
}

impl Publisher for KafkaPublisher {
    fn kind(&self) -> &'static str {
        "kafka"
    }

    async fn open(&mut self, subscription: &Subscription) -> Result<()> {
        self.close().await;
        self.health = subscription.health.clone();
        let producer = self.take_fast()?;
        producer.metadata(None).await?;
        self.fast = Some(producer);
        Ok(())
    }

    // A producer is taken out while it is in use, so a failed or cancelled call drops it with its queue.
    async fn publish(&mut self, records: &[Record<'_>]) -> Result<Vec<Rejection>, Error> {
        self.batches += 1;
        let producer = self.take_fast()?;
        let routes =
            self.topics.resolve(records, &producer).await?.into_iter().map(|topic| (topic, 0)).collect();
        let headers = wire::Headers::default();
        let mut batch = Batch { records, routes, headers, rejections: Vec::new(), stopped: HashMap::new() };
        let (fast, mut careful) = self.route(&mut batch);
        self.spread = fast.chunk_by(|a, b| batch.routes[*a] == batch.routes[*b]).count();
        let (left, refusal) = self.send_fast(producer, &mut batch, fast).await?;
        careful.extend(left);
        let rejected_before = batch.rejections.len();
        if !careful.is_empty() {
            self.send_carefully(&mut batch, careful).await?;
        }
        // Each record fits alone, so the topic's limit is below the size of our batches.
        if refusal.is_some_and(is_size) && batch.rejections.len() == rejected_before {
            self.batch_bytes = (self.batch_bytes / 4).max(1);
        }
        Ok(batch.rejections)
    }

    /// librdkafka makes a request for each partition, so a page that is spread thin is slow.
    fn pages_wanted(&self) -> usize {
        self.spread.div_ceil(PARTITIONS_A_PAGE).clamp(1, MAX_PAGES)
    }

    async fn close(&mut self) {
        (self.fast, self.careful, self.topics) = (None, None, Topics::default());
    }
}
