//! Reading partitions from their stored offsets.
//!
//! The client follows a topic's name, and goes on at the same offsets if the topic is created anew. So no record is fed
//! to the lanes until the cluster has said, after that record came, that the topic still has its id.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_outbox::{Kafka, kafka::Context, replay_mark};
use evenkeel_store::{Error, Result, sql};
use evenkeel_topic_id::Topic;
use futures_util::{FutureExt, StreamExt};
use jiff::Timestamp;
use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer as _, StreamConsumer},
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    cluster::{Cluster, REQUEST_DEADLINE},
    record::receive,
    survey::Start,
};
use crate::{
    Loss, LossState, Received,
    consumer::Setup,
    lanes::{Arrival, Feed, Lanes},
};

/// Each feed costs a look-up in the database, and one in the cluster.
const FEED_MESSAGES: usize = 4000;
const FEED_BYTES: usize = 1 << 20;
/// How often the topics' ids are checked while no records come.
const IDLE_GAP: Duration = Duration::from_millis(200);
/// A fetcher that was silent for longer before it saw a topic go may have missed that topic's last records.
const ATTENTIVE_WITHIN: Duration = Duration::from_millis(1500);
/// Enough for a consumer that skips most types of event, or most buckets, to find one that it has handled.
const PEEK_MESSAGES: usize = 200;

pub(super) struct Fetcher {
    client: Option<StreamConsumer<Context<()>>>,
    setup: Arc<Setup>,
    lanes: Arc<Lanes>,
    /// In the order of the lanes' partitions.
    cursors: Vec<Cursor>,
    indexes: HashMap<String, HashMap<i32, usize>>,
}

struct Cursor {
    start: Start,
    /// The offset after the last one that was fetched.
    fetched: i64,
    /// The offset after the last message that was fed to the lanes.
    fed: Option<i64>,
}

#[derive(Default)]
struct Batch {
    messages: Vec<Arrival>,
    /// Kafka no longer has an offset that was asked for.
    out_of_range: bool,
    /// A broker was out of reach, so that silence proves nothing.
    interrupted: bool,
}

impl Cursor {
    fn is_stopped(&self) -> bool {
        self.start.loss.as_ref().is_some_and(Loss::is_stopped)
    }

    /// The loss that is being mended, while only its replay is read.
    fn mending(&self) -> Option<&Loss> {
        self.start.loss.as_ref().filter(|loss| !loss.is_stopped())
    }

    /// A replay from before the loss may have lost its own beginning.
    fn takes(&self, message: &Received) -> bool {
        let began = || message.header(replay_mark::HEADER)?.parse::<Timestamp>().ok();
        self.mending().is_none_or(|loss| began() >= Some(loss.noticed_at))
    }
}

fn fixed(group: &str) -> [(&str, &str); 5] {
    [
        ("group.id", group),
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("enable.partition.eof", "false"),
        ("auto.offset.reset", "error"),
    ]
}

impl Fetcher {
    pub(super) fn start(
        kafka: &Kafka,
        setup: &Arc<Setup>,
        group: &str,
        starts: &[Start],
        lanes: &Arc<Lanes>,
    ) -> Result<Self> {
        let defaults = [
            ("fetch.queue.backoff.ms", "10"),
            ("queued.max.messages.kbytes", "16384"),
            ("queued.min.messages", "20000"),
        ];
        let mut fetcher = Self {
            client: None,
            setup: setup.clone(),
            lanes: lanes.clone(),
            cursors: Vec::new(),
            indexes: HashMap::new(),
        };
        let client: &StreamConsumer<_> = fetcher.client.insert(kafka.client(&defaults, &fixed(group), ())?);
        let mut assignment = TopicPartitionList::new();
        for (part, start) in starts.iter().enumerate() {
            let fetched = lanes.partitions.saved(part).unwrap_or(start.range.start);
            let cursor = Cursor { start: start.clone(), fetched, fed: None };
            if cursor.mending().is_some() {
                lanes.partitions.pin(part);
            }
            if !cursor.is_stopped() {
                let added =
                    assignment.add_partition_offset(&start.topic, start.partition, Offset::Offset(fetched));
                added.map_err(|error| client.context().outage(error))?;
            }
            fetcher.indexes.entry(start.topic.clone()).or_default().insert(start.partition, part);
            fetcher.cursors.push(cursor);
        }
        client.assign(&assignment).map_err(|error| client.context().outage(error))?;
        Ok(fetcher)
    }

    fn client(&self) -> &StreamConsumer<Context<()>> {
        self.client.as_ref().expect("it is taken only on drop")
    }

    /// Returns when the partitions need another survey, and all that was fed is finished. It also returns when the
    /// assignment has `ended`, after a last check, since the deletion of a topic may be what ended it.
    pub(super) async fn feed(
        mut self,
        cluster: Cluster,
        feed: mpsc::Sender<Feed>,
        ended: CancellationToken,
    ) -> Result<()> {
        let mut confirmed = None;
        loop {
            let mut batch =
                ended.run_until_cancelled(self.fetch(IDLE_GAP)).await.transpose()?.unwrap_or_default();
            let is_last = ended.is_cancelled();
            let asked = Instant::now();
            let topics = cluster.describe(self.indexes.keys().cloned().collect());
            let (topics, ()) = tokio::try_join!(topics, self.lanes.look_up(&batch.messages))?;
            let gone = self.gone(&topics);
            if !gone.is_empty() {
                let attentive = confirmed.is_some_and(|at: Instant| at.elapsed() < ATTENTIVE_WITHIN);
                if attentive && !batch.interrupted {
                    self.record_ends(gone, batch).await?;
                }
                self.until_finished().await;
                return Ok(());
            }
            if is_last {
                return Ok(());
            }
            confirmed = (!batch.interrupted).then_some(asked);
            batch.messages.retain(|arrival| {
                let cursor = &mut self.cursors[arrival.part];
                cursor.fetched = arrival.offset + 1;
                let takes = cursor.takes(&arrival.message);
                cursor.fed = takes.then_some(cursor.fetched).or(cursor.fed);
                takes
            });
            self.pass_markers();
            if !batch.messages.is_empty() {
                let sent = ended
                    .run_until_cancelled(feed.send(Feed { messages: batch.messages, settled: None }))
                    .await;
                // If the lanes have ended, they report why.
                if !matches!(sent, Some(Ok(()))) {
                    return Ok(());
                }
            }
            if batch.out_of_range {
                self.until_finished().await;
                // So that it does not spin if the survey finds nothing wrong.
                sleep(IDLE_GAP).await;
                return Ok(());
            }
            if self.has_read_replays() {
                return self.end_mending().await;
            }
        }
    }

    /// The topics that are not among `present` with the id that they had.
    fn gone(&self, present: &HashMap<String, Topic>) -> BTreeSet<String> {
        let is_gone =
            |start: &&Start| present.get(&start.topic).is_none_or(|topic| topic.id != start.topic_id);
        self.cursors
            .iter()
            .map(|cursor| &cursor.start)
            .filter(is_gone)
            .map(|start| start.topic.clone())
            .collect()
    }

    /// Waits this long for a record, and takes it with those that are at hand.
    async fn fetch(&self, wait: Duration) -> Result<Batch> {
        let mut stream = self.client().stream();
        let mut batch = Batch::default();
        let mut bytes = 0;
        let mut next = timeout(wait, stream.next()).await.unwrap_or(None);
        while let Some(fetched) = next.take() {
            match fetched {
                Ok(record) => {
                    let part =
                        self.indexes.get(record.topic()).and_then(|topic| topic.get(&record.partition()));
                    batch.messages.extend(part.map(|&part| Arrival {
                        part,
                        offset: record.offset(),
                        stamp: record.timestamp().to_millis().unwrap_or(0),
                        message: receive(&record),
                    }));
                    bytes += record.payload_len();
                }
                Err(error) => match error.rdkafka_error_code() {
                    Some(Code::AutoOffsetReset | Code::OffsetOutOfRange | Code::LogTruncation) => {
                        batch.out_of_range = true;
                    }
                    // The check of the ids that follows sees this too.
                    Some(Code::UnknownTopicOrPartition | Code::UnknownPartition | Code::UnknownTopic) => {}
                    // The client reconnects by itself, and the member's probe notices if it cannot.
                    Some(
                        Code::BrokerTransportFailure
                        | Code::AllBrokersDown
                        | Code::OperationTimedOut
                        | Code::Resolve,
                    ) => batch.interrupted = true,
                    _ => return Err(Error::Unavailable(format!("cannot read from Kafka: {error}"))),
                },
            }
            if batch.messages.len() < FEED_MESSAGES && bytes < FEED_BYTES {
                next = stream.next().now_or_never().flatten();
            }
        }
        Ok(batch)
    }

    /// A transaction's markers take offsets too. If those stayed unread, their deletion would pass for a loss.
    fn pass_markers(&mut self) {
        for element in self.client().position().unwrap_or_default().elements() {
            let part = self.indexes.get(element.topic()).and_then(|topic| topic.get(&element.partition()));
            let (Some(&part), Offset::Offset(position)) = (part, element.offset()) else { continue };
            let cursor = &mut self.cursors[part];
            cursor.fetched = cursor.fetched.max(position);
            self.lanes.partitions.skip(part, cursor.fed.unwrap_or(0)..position);
        }
    }

    /// Stores where the partitions of deleted topics ended. That is known of those that were being waited on with
    /// nothing left to fetch, since a broker answers such a wait as soon as a record comes.
    async fn record_ends(&self, mut gone: BTreeSet<String>, batch: Batch) -> Result<()> {
        let rest = self.fetch(Duration::ZERO).await?;
        if !rest.messages.is_empty() {
            return Ok(());
        }
        for arrival in &batch.messages {
            gone.remove(&self.cursors[arrival.part].start.topic);
        }
        let mut session = self.setup.database.session().await?;
        let mut tx = session.begin().await?;
        self.lanes.partitions.check_all(&mut tx).await?;
        for (part, Cursor { start, fetched, .. }) in self.cursors.iter().enumerate() {
            if gone.contains(&start.topic) && start.loss.is_none() && *fetched >= start.range.end {
                let update =
                    sql("UPDATE evenkeel_offsets SET final_offset = $3 WHERE consumer = $1 AND part = $2");
                let update = update.bind(&self.setup.name).bind(self.lanes.partitions.name(part));
                update.bind(*fetched).execute(&mut tx).await?;
            }
        }
        tx.commit().await
    }

    fn has_read_replays(&self) -> bool {
        let mut mending = self.cursors.iter().filter(|cursor| cursor.mending().is_some()).peekable();
        mending.peek().is_some() && mending.all(|cursor| cursor.fetched >= cursor.start.range.end)
    }

    /// Once the replays are handled, the partitions are read again from their stored offsets, this time whole.
    async fn end_mending(&self) -> Result<()> {
        self.until_finished().await;
        let mut session = self.setup.database.session().await?;
        let mut tx = session.begin().await?;
        self.lanes.partitions.check_all(&mut tx).await?;
        for cursor in &self.cursors {
            let Some(loss) = cursor.mending() else { continue };
            // No key belongs to a partition that has never had a record.
            let is_mended = cursor.fed.is_some() || cursor.start.range.end == 0;
            loss.advance(&mut tx, (!is_mended).then_some(LossState::ReplayMissing)).await?;
        }
        tx.commit().await
    }

    /// Kafka may no longer have what was fed, so the lanes must not be stopped before they are through with it.
    async fn until_finished(&self) {
        for (part, cursor) in self.cursors.iter().enumerate() {
            while cursor.fed.is_some_and(|end| !self.lanes.partitions.has_finished(part, end)) {
                sleep(Duration::from_millis(20)).await;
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

/// The first messages of a partition that has these offsets, each with Kafka's timestamp.
pub(super) async fn peek(
    kafka: &Kafka,
    cluster: &Cluster,
    group: &str,
    topic: &str,
    partition: i32,
    offsets: Range<i64>,
) -> Result<Vec<(i64, Received)>> {
    let client: BaseConsumer<Context<()>> =
        kafka.client(&[("fetch.wait.max.ms", "10")], &fixed(group), ())?;
    let mut assignment = TopicPartitionList::new();
    let added = assignment.add_partition_offset(topic, partition, Offset::Offset(offsets.start));
    let read = cluster.ask(move |_| {
        added?;
        client.assign(&assignment)?;
        let mut messages = Vec::new();
        // The last offsets may be markers, which never come.
        while let Some(record) = client.poll(REQUEST_DEADLINE) {
            let record = record?;
            messages.push((record.timestamp().to_millis().unwrap_or(0), receive(&record)));
            if messages.len() == PEEK_MESSAGES || record.offset() + 1 >= offsets.end {
                break;
            }
        }
        Ok::<_, KafkaError>(messages)
    });
    read.await
}
