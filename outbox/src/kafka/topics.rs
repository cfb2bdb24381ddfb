//! What the publisher knows of each topic, and the partition that a record goes to.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use evenkeel_store::{
    Record, Result,
    held::{Fault, Next},
};
use rdkafka::{error::RDKafkaErrorCode, metadata::MetadataTopic};

use super::producer::Producer;
use crate::check_topic;

const TRUST_PARTITIONS: Duration = Duration::from_secs(30);
const TRUST_ABSENCE: Duration = Duration::from_millis(500);
/// Above this many topics to look up, one request for all is faster.
const ASK_SINGLY: usize = 20;
/// Bad rows can name any number of topics.
const MAX_REMEMBERED: usize = 50_000;

pub(super) struct Topic {
    /// Why nothing can be sent to it, if so.
    pub(super) fault: Option<Fault>,
    /// When the fast producer last had a record acknowledged, for each partition.
    pub(super) acknowledged: Vec<Option<Instant>>,
    /// Records of this size or more have been refused lately, so they go the careful way.
    pub(super) doubtful_size: usize,
    trusted_until: Instant,
}

#[derive(Default)]
pub(super) struct Topics {
    pub(super) all: Vec<Topic>,
    by_name: HashMap<String, usize>,
}

impl Topics {
    /// Each record's index into `all`. What is unknown or stale is looked up: the client alone would wait 30 s
    /// for a missing topic, with its records in the queue that all topics share.
    pub(super) async fn resolve(
        &mut self,
        records: &[Record<'_>],
        producer: &Producer,
    ) -> Result<Vec<usize>> {
        if self.all.len() > MAX_REMEMBERED {
            *self = Self::default();
        }
        let now = Instant::now();
        let (mut indexes, mut stale) = (Vec::with_capacity(records.len()), HashMap::new());
        for run in records.chunk_by(|a, b| a.topic == b.topic) {
            let name = run[0].topic;
            let index = self.by_name.get(name).copied().unwrap_or_else(|| {
                self.by_name.insert(name.into(), self.all.len());
                self.all.push(Topic {
                    fault: None,
                    acknowledged: Vec::new(),
                    doubtful_size: usize::MAX,
                    trusted_until: now,
                });
                self.all.len() - 1
            });
            if self.all[index].trusted_until <= now {
                stale.insert(name, index);
            }
            indexes.extend(std::iter::repeat_n(index, run.len()));
        }
        if stale.len() > ASK_SINGLY {
            for found in producer.metadata(None).await?.topics() {
                stale.remove(found.name());
                if let Some(&index) = self.by_name.get(found.name()) {
                    self.all[index].learn(found, producer)?;
                }
            }
        }
        for (name, index) in stale {
            if let Err(invalid) = check_topic(name) {
                self.all[index].fault = Some(Fault { error: invalid.to_string(), next: Next::Park });
                continue;
            }
            let metadata = producer.metadata(Some(name)).await?;
            let found =
                metadata.topics().first().ok_or_else(|| producer.outage("its answer named no topic"))?;
            self.all[index].learn(found, producer)?;
        }
        Ok(indexes)
    }
}

impl Topic {
    fn learn(&mut self, found: &MetadataTopic, producer: &Producer) -> Result<()> {
        let name = found.name();
        let problem = match found.error().map(RDKafkaErrorCode::from) {
            None if !found.partitions().is_empty() => None,
            None | Some(RDKafkaErrorCode::UnknownTopicOrPartition) => {
                Some(format!("the topic {name:?} does not exist (unknown topic): create it"))
            }
            Some(code @ (RDKafkaErrorCode::TopicAuthorizationFailed | RDKafkaErrorCode::InvalidTopic)) => {
                Some(format!("Kafka refuses the topic {name:?}: {code}"))
            }
            Some(code) => return Err(producer.outage(code)),
        };
        self.trusted_until =
            Instant::now() + if problem.is_some() { TRUST_ABSENCE } else { TRUST_PARTITIONS };
        self.fault = problem.map(|error| Fault { error, next: Next::Retry });
        self.acknowledged.resize(found.partitions().len(), None);
        self.doubtful_size = usize::MAX;
        Ok(())
    }

    /// Has the topic looked up again before its next use.
    pub(super) fn distrust(&mut self) {
        self.trusted_until = Instant::now();
    }

    /// The partition that the Java client would choose. Records with no key go together, to the `spare` one.
    pub(super) fn partition(&self, key: Option<&[u8]>, spare: usize) -> usize {
        key.map_or(spare, |key| (murmur2(key) & 0x7fff_ffff) as usize) % self.acknowledged.len()
    }
}

/// MurmurHash2 with Kafka's seed. The client has it too, but does not tell its choice before it sends.
fn murmur2(key: &[u8]) -> u32 {
    const MIX: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(0x9747_b28c ^ key.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(MIX);
        hash.wrapping_mul(MIX) ^ (word ^ (word >> 24)).wrapping_mul(MIX)
    });
    if !tail.is_empty() {
        hash =
            (hash ^ tail.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte))).wrapping_mul(MIX);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MIX);
    hash ^ (hash >> 15)
}
