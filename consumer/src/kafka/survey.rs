//! Checking stored offsets against what Kafka has, before they are read from.
//!
//! An offset means something only in the topic that it was taken from, so it is stored with that topic's id. Every
//! partition gets both as soon as its topic is first seen, so that a loss is noticed even if it was empty then.
//!
//! A topic with another id is read from its start, and the inbox drops what was handled. That is done unasked only if
//! nothing can be missing: the old topic's readers saw it go when they had read it all, or the new one is a copy that
//! begins with what was already read. Otherwise all its partitions stop, as one does whose records were deleted unread.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use evenkeel_outbox::Kafka;
use evenkeel_store::{Error, Executor, Insert, Result, Value, sql};
use evenkeel_topic_id::Topic;
use rdkafka::Offset;
use tokio::time::sleep;

use super::{cluster::Cluster, fetch, member};
use crate::{
    Loss,
    consumer::Setup,
    losses,
    offsets::{Partitions, on_kafka},
    registration,
};

/// How long the other instances get to record that they saw a topic go, and to finish its messages.
const OTHERS_FINISH_WITHIN: Duration = Duration::from_secs(3);

/// A partition that is ready to be taken over.
#[derive(Clone)]
pub(super) struct Start {
    pub(super) topic: String,
    pub(super) partition: i32,
    pub(super) topic_id: String,
    /// The offsets that Kafka had.
    pub(super) range: Range<i64>,
    pub(super) loss: Option<Loss>,
}

/// A partition's row. One that has no row yet counts as the default.
#[derive(Clone, Default)]
struct Stored {
    epoch: i64,
    is_taken: bool,
    topic_id: Option<String>,
    next: Option<i64>,
    final_offset: Option<i64>,
    latest_stamp: i64,
}

struct Change {
    partition: i32,
    /// `None` keeps the stored one.
    next: Option<i64>,
    gap: Option<Gap>,
}

#[derive(Clone, Copy)]
enum Gap {
    From(i64),
    Unknown,
}

/// One topic, as the database and Kafka have it.
struct Survey<'a> {
    setup: &'a Setup,
    name: &'a str,
    stored: BTreeMap<i32, Stored>,
    losses: Vec<Loss>,
    topic: Topic,
    ranges: BTreeMap<i32, Range<i64>>,
}

/// Brings the stored offsets of these partitions into line with Kafka, and returns them in the same order.
pub(super) async fn survey(
    setup: &Setup,
    kafka: &Kafka,
    cluster: &Cluster,
    partitions: &member::Partitions,
) -> Result<Vec<Start>> {
    let mut surveys = BTreeMap::new();
    for name in partitions.iter().map(|(topic, _)| topic).collect::<BTreeSet<_>>() {
        let own: Vec<_> =
            partitions.iter().filter(|(topic, _)| topic == name).map(|(_, number)| *number).collect();
        surveys.insert(name, settle(setup, kafka, cluster, name, &own).await?);
    }
    let losses = losses::read(&mut setup.database.session().await?, Some(&setup.name)).await?;
    let start = |(topic, partition): &(String, i32)| {
        let survey = &surveys[topic];
        Ok(Start {
            topic: topic.clone(),
            partition: *partition,
            topic_id: survey.topic.id.clone(),
            range: survey.ranges.get(partition).ok_or_else(|| changing(topic))?.clone(),
            loss: loss_of(&losses, topic, *partition).cloned(),
        })
    };
    partitions.iter().map(start).collect()
}

async fn settle<'a>(
    setup: &'a Setup,
    kafka: &Kafka,
    cluster: &Cluster,
    name: &'a str,
    own: &[i32],
) -> Result<Survey<'a>> {
    let mut has_waited = false;
    loop {
        let survey = Survey::take(setup, cluster, name, own).await?;
        let is_replaced = survey.is_replaced(cluster, own).await?;
        let changes = if !is_replaced {
            survey.changes(own)
        } else if survey.losses.is_empty()
            && (survey.was_read_to_its_end() || survey.is_copy(kafka, cluster).await?)
        {
            survey.restart(None)
        } else if !has_waited && survey.stored.values().any(|row| row.is_taken || row.final_offset.is_some())
        {
            has_waited = true;
            sleep(OTHERS_FINISH_WITHIN).await;
            continue;
        } else {
            survey.restart(Some(Gap::Unknown))
        };
        if survey.apply(&changes, is_replaced).await? {
            return Ok(survey);
        }
    }
}

impl<'a> Survey<'a> {
    async fn take(setup: &'a Setup, cluster: &Cluster, name: &'a str, own: &[i32]) -> Result<Self> {
        let mut session = setup.database.session().await?;
        let stored = read(&mut session, setup, name, None).await?;
        let mut losses = losses::read(&mut session, Some(&setup.name)).await?;
        losses.retain(|loss| loss.topic == name);
        drop(session);
        let describe =
            async || cluster.describe(vec![name.into()]).await?.remove(name).ok_or_else(|| changing(name));
        let topic = describe().await?;
        // Another instance's partition may have no leader, which must not stop ours unless it has to be asked about.
        let is_new = stored.values().any(|row| row.topic_id.as_ref() != Some(&topic.id)) || !topic.is_unique;
        let asked = (0..topic.partitions).filter(|it| is_new || own.contains(it) || !stored.contains_key(it));
        let at = |offset| asked.clone().map(|partition| (partition, offset)).collect();
        let firsts = cluster.offsets(name, at(Offset::Beginning)).await?;
        let ends = cluster.offsets(name, at(Offset::End)).await?;
        let ranges: Option<_> = asked.map(|it| Some((it, *firsts.get(&it)?..*ends.get(&it)?))).collect();
        match ranges {
            Some(ranges) if describe().await? == topic => {
                Ok(Self { setup, name, stored, losses, topic, ranges })
            }
            _ => Err(changing(name)),
        }
    }

    async fn is_replaced(&self, cluster: &Cluster, own: &[i32]) -> Result<bool> {
        if self.stored.values().any(|row| row.topic_id.as_ref().is_some_and(|id| *id != self.topic.id)) {
            return Ok(true);
        }
        let mut times = Vec::new();
        for (partition, row) in self.stored.iter().filter(|(partition, _)| own.contains(partition)) {
            let Some(range) = self.ranges.get(partition) else { continue };
            if self.has_id(row) {
                continue;
            }
            if row.next > Some(range.end) {
                return Ok(true);
            }
            // The only other sign is a record before our offset that is later than all that was read.
            if row.latest_stamp > 0 {
                times.push((*partition, Offset::Offset(row.latest_stamp.saturating_add(1))));
            }
        }
        let later = cluster.offsets(self.name, times).await?;
        Ok(later.iter().any(|(partition, offset)| Some(*offset) < self.stored[partition].next))
    }

    /// An offset has none if an earlier release stored it, or the broker is too old.
    fn has_id(&self, row: &Stored) -> bool {
        row.topic_id.is_some() && self.topic.is_unique
    }

    fn was_read_to_its_end(&self) -> bool {
        self.stored.values().all(|row| row.final_offset.is_some() && row.next >= row.final_offset)
    }

    /// Whether each partition that was read from begins, in the new topic, with records that were already read.
    async fn is_copy(&self, kafka: &Kafka, cluster: &Cluster) -> Result<bool> {
        let mut is_copy = false;
        for (partition, range) in self.ranges.iter().filter(|(_, range)| !range.is_empty()) {
            let Some(row) = self.stored.get(partition).filter(|row| row.latest_stamp > 0) else { continue };
            // A message that a relay has merely sent again has a later time.
            let first =
                fetch::peek(kafka, cluster, &self.setup.group(), self.name, *partition, range.clone())
                    .await?;
            let old: Vec<_> =
                first.iter().filter(|(stamp, _)| *stamp <= row.latest_stamp).map(|it| &it.1).collect();
            if old.is_empty() {
                return Ok(false);
            }
            let known = sql("SELECT source, id FROM evenkeel_inbox WHERE id = ANY($1) AND consumer = $2");
            let known =
                known.bind(Value::list(old.iter().map(|message| message.id()))).bind(&self.setup.name);
            let mut overlaps = false;
            for row in known.rows(&mut self.setup.database.session().await?).await? {
                let identity: (String, String) = (row.get(0)?, row.get(1)?);
                overlaps |=
                    old.iter().any(|message| message.source() == identity.0 && message.id() == identity.1);
            }
            if !overlaps {
                return Ok(false);
            }
            is_copy = true;
        }
        Ok(is_copy)
    }

    /// Every partition begins anew. The new topic may have more of them than the old one, or fewer.
    fn restart(&self, gap: Option<Gap>) -> Vec<Change> {
        let all: BTreeSet<_> = self.stored.keys().chain(self.ranges.keys()).copied().collect();
        let change = |partition| {
            let first = self.ranges.get(&partition).map_or(0, |range| range.start);
            // What a fresh topic has already deleted was never read. A copy may well begin later.
            let deleted = (first > 0 && self.was_read_to_its_end()).then_some(Gap::From(0));
            let gap = gap.or(deleted).filter(|_| partition < self.topic.partitions);
            Change { partition, next: Some(first), gap }
        };
        all.into_iter().map(change).collect()
    }

    /// What our own partitions need, and those that nobody has seen yet.
    fn changes(&self, own: &[i32]) -> Vec<Change> {
        let was_seen = self.stored.values().any(|row| row.topic_id.is_some());
        let mut changes = Vec::new();
        for (&partition, range) in &self.ranges {
            let needed = match self.stored.get(&partition) {
                Some(_) if !own.contains(&partition) => continue,
                // The partition was cut short, as after an unclean election.
                Some(row) if row.next > Some(range.end) => {
                    changes.push(Change { partition, next: Some(range.start), gap: Some(Gap::Unknown) });
                    continue;
                }
                Some(row) if row.next >= Some(range.start) => {
                    changes.extend(row.topic_id.is_none().then_some(Change {
                        partition,
                        next: None,
                        gap: None,
                    }));
                    continue;
                }
                Some(row) => row.next,
                // It was added later, so all of it is needed.
                None => was_seen.then_some(0),
            };
            let is_stopped = loss_of(&self.losses, self.name, partition).is_some_and(Loss::is_stopped);
            let gap = needed.filter(|needed| *needed < range.start && !is_stopped).map(Gap::From);
            changes.push(Change { partition, next: Some(range.start), gap });
        }
        changes
    }

    /// Returns false, having changed nothing, if another instance has taken or changed one of the partitions meanwhile.
    async fn apply(&self, changes: &[Change], is_replaced: bool) -> Result<bool> {
        if changes.is_empty() {
            return Ok(true);
        }
        let consumer = &self.setup.name;
        let parts: Vec<_> =
            changes.iter().map(|change| format!("{}/{}", self.name, change.partition)).collect();
        let mut session = self.setup.database.session().await?;
        let mut tx = session.begin().await?;
        let rows = Insert::into("evenkeel_offsets").constant("consumer", consumer).column("part", &parts);
        rows.if_absent().execute(&mut tx).await?;
        let locked = read(&mut tx, self.setup, self.name, Some(&parts)).await?;
        // A consumer that was renamed meanwhile must not get new rows.
        registration::admit(&mut tx, self.setup, &parts).await?;
        if locked
            .iter()
            .any(|(partition, row)| row.epoch != self.stored.get(partition).map_or(0, |row| row.epoch))
        {
            return tx.rollback().await.map(|()| false);
        }
        for (change, part) in changes.iter().zip(&parts) {
            let update = sql("UPDATE evenkeel_offsets
                              SET epoch = epoch + 1, topic_id = $3, next_offset = coalesce($4, next_offset),
                                  final_offset = $5, latest_stamp = latest_stamp * $6
                              WHERE consumer = $1 AND part = $2");
            // A partition that the topic no longer has can have no unread records.
            let is_gone = change.partition >= self.topic.partitions;
            let update = update.bind(consumer).bind(part).bind(&self.topic.id).bind(change.next);
            update.bind(is_gone.then_some(0_i64)).bind(!is_replaced).execute(&mut tx).await?;
            match change.gap {
                Some(Gap::From(first)) => losses::record(&mut tx, consumer, part, Some(first)).await?,
                Some(Gap::Unknown) => losses::record(&mut tx, consumer, part, None).await?,
                None => {}
            }
        }
        for gone in self.losses.iter().filter(|loss| loss.partition >= self.topic.partitions) {
            gone.advance(&mut tx, None).await?;
        }
        tx.commit().await?;
        if is_replaced {
            tracing::warn!(
                "{} is not the topic that `{consumer}` has read, and will be read from its start",
                self.name
            );
        }
        let lost = changes.iter().filter(|change| change.gap.is_some()).count() as u64;
        if lost > 0 {
            metrics::counter!("evenkeel_consumer_losses_total", "consumer" => consumer.clone())
                .increment(lost);
        }
        Ok(true)
    }
}

/// The rows of a topic's partitions, or only those that are to be locked.
async fn read(
    on: &mut impl Executor,
    setup: &Setup,
    topic: &str,
    to_lock: Option<&[String]>,
) -> Result<BTreeMap<i32, Stored>> {
    let select = sql("SELECT part, epoch, holder, topic_id, next_offset, final_offset, latest_stamp
                      FROM evenkeel_offsets WHERE consumer = $1");
    let select = select.bind(&setup.name).and("part = ANY(?)", to_lock.map(Value::list));
    let select = if to_lock.is_some() { select.push("ORDER BY part {for update}") } else { select };
    let mut stored = BTreeMap::new();
    for row in select.rows(on).await? {
        let part: String = row.get(0)?;
        let Some((_, partition)) = on_kafka(&part).filter(|(name, _)| *name == topic) else { continue };
        let row = Stored {
            epoch: row.get(1)?,
            is_taken: row.get::<Option<String>>(2)?.is_some(),
            topic_id: row.get(3)?,
            next: row.get(4)?,
            final_offset: row.get(5)?,
            latest_stamp: row.get(6)?,
        };
        stored.insert(partition, row);
    }
    Ok(stored)
}

fn loss_of<'l>(losses: &'l [Loss], topic: &str, partition: i32) -> Option<&'l Loss> {
    losses.iter().find(|loss| loss.topic == topic && loss.partition == partition)
}

fn changing(topic: &str) -> Error {
    Error::Unavailable(format!("the topic {topic:?} has been deleted or changed"))
}

/// Fails if the partitions were changed between their survey and their takeover. After that, the fence sees to it.
pub(super) async fn confirm(setup: &Setup, starts: &[Start], partitions: &Partitions) -> Result<()> {
    let mut session = setup.database.session().await?;
    let unsurveyed = (0..starts.len()).any(|part| partitions.saved(part).is_none());
    let mut is_stale = unsurveyed || losses_changed(&mut session, setup, starts).await?;
    for of_topic in starts.chunk_by(|a, b| a.topic == b.topic) {
        let stored = read(&mut session, setup, &of_topic[0].topic, None).await?;
        let id = |start: &Start| stored.get(&start.partition)?.topic_id.as_ref();
        is_stale |= of_topic.iter().any(|start| id(start) != Some(&start.topic_id));
    }
    if is_stale { Err(Error::Fenced("the stored offsets have just been changed".into())) } else { Ok(()) }
}

async fn losses_changed(on: &mut impl Executor, setup: &Setup, starts: &[Start]) -> Result<bool> {
    let losses = losses::read(on, Some(&setup.name)).await?;
    Ok(starts.iter().any(|start| loss_of(&losses, &start.topic, start.partition) != start.loss.as_ref()))
}

/// Reports the stopped partitions, and returns when a person has decided about one, or Kafka has deleted more of it.
pub(super) async fn until_stops_change(setup: &Setup, cluster: &Cluster, starts: &[Start]) -> Result<()> {
    let stopped = starts.iter().filter(|start| start.loss.as_ref().is_some_and(Loss::is_stopped));
    let stopped: Vec<_> = stopped.cloned().collect();
    if stopped.is_empty() {
        return std::future::pending().await;
    }
    for loss in stopped.iter().flat_map(|start| &start.loss) {
        tracing::error!("the consumer `{}` needs a person: {loss}; {}", setup.name, loss.remedy());
    }
    let _shown = StoppedGauge::raise(setup, stopped.len() as f64);
    loop {
        sleep(Duration::from_secs(1)).await;
        if losses_changed(&mut setup.database.session().await?, setup, &stopped).await? {
            return Ok(());
        }
        for of_topic in stopped.chunk_by(|a, b| a.topic == b.topic) {
            let at = of_topic.iter().map(|start| (start.partition, Offset::Beginning)).collect();
            let firsts = cluster.offsets(&of_topic[0].topic, at).await?;
            if of_topic.iter().any(|start| firsts.get(&start.partition) != Some(&start.range.start)) {
                return Ok(());
            }
        }
    }
}

/// Counts partitions as stopped until it is dropped.
struct StoppedGauge(metrics::Gauge, f64);

impl StoppedGauge {
    fn raise(setup: &Setup, partitions: f64) -> Self {
        let gauge = metrics::gauge!("evenkeel_consumer_stopped_partitions", "consumer" => setup.name.clone());
        gauge.increment(partitions);
        Self(gauge, partitions)
    }
}

impl Drop for StoppedGauge {
    fn drop(&mut self) {
        self.0.decrement(self.1);
    }
}
