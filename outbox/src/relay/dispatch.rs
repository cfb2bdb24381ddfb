//! Deciding, for each message, whether it is published now or set aside.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use evenkeel_store::{
    Lease, Record, Records, Result, Tx,
    held::{Claim, Fault, HeldKeys, Hold, KeyHash, Next, large},
};
use parking_lot::Mutex;

use super::{Relay, schedule};
use crate::{
    Publisher, Rejection,
    handover::{Gates, SIGNALS},
};

/// The messages of a page that were not published.
#[derive(Default)]
pub(super) struct Aside<'r> {
    held: Vec<(Record<'r>, Option<Fault>)>,
    scheduled: Vec<Record<'r>>,
}

impl Aside<'_> {
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.scheduled.is_empty()
    }
}

/// What became of a message that was not published.
enum Unsent {
    Rejected(Fault),
    Behind,
}

pub(super) struct Dispatch<'a> {
    relay: &'a Relay,
    lease: &'a Lease,
    held: HeldKeys,
    gates: Mutex<Gates>,
    published: metrics::Counter,
    rejected: metrics::Counter,
    /// How long the publisher last asked to wait for an outcome.
    wait: Mutex<Option<Duration>>,
}

impl<'a> Dispatch<'a> {
    pub(super) fn new(relay: &'a Relay, lease: &'a Lease, held: HeldKeys) -> Self {
        let counter = |name| metrics::counter!(name, relay.labels());
        let (published, rejected) =
            (counter("evenkeel_published_total"), counter("evenkeel_publish_failures_total"));
        Self { relay, lease, held, gates: Mutex::default(), published, rejected, wait: Mutex::default() }
    }

    /// Reads the gates, and then the held keys, among which are those that came when a gate opened.
    pub(super) async fn load(&self) -> Result<()> {
        let mut session = self.relay.database.session().await?;
        let gates = Gates::read(&mut session).await?;
        *self.gates.lock() = gates;
        self.held.load(&mut session).await
    }

    /// If a message's outcome has been left open since the last call, when to ask again.
    pub(super) fn take_wait(&self) -> Option<Duration> {
        self.wait.lock().take()
    }

    fn key(&self, record: &Record<'_>) -> KeyHash {
        self.held.key("", record.topic, record.key, record.id)
    }

    /// Publishes the messages of these pages that are due and whose keys are free.
    pub(super) async fn publish<'r>(
        &self,
        pages: &'r [Records],
        publisher: &mut impl Publisher,
    ) -> Result<Aside<'r>> {
        let (records, count) =
            (|| pages.iter().flat_map(Records::iter), pages.iter().map(Records::len).sum());
        if records().any(|record| record.topic == SIGNALS) {
            self.load().await?;
        }
        let (gates, mut held) = (self.gates.lock().clone(), HashSet::new());
        if !self.held.is_unused() && count > 0 {
            let keys = records().map(|record| self.key(&record)).collect();
            held = self.held.among(&mut self.relay.database.session().await?, keys).await?;
        }
        let (mut aside, mut free) = (Aside::default(), Vec::with_capacity(count));
        for record in records() {
            if record.deliver_at.is_some() {
                aside.scheduled.push(record);
            } else if [crate::INVALIDATIONS, SIGNALS].contains(&record.topic) {
                continue;
            } else if gates.stop(&record) || (!held.is_empty() && held.contains(&self.key(&record))) {
                aside.held.push((record, None));
            } else {
                free.push(record);
            }
        }
        for (index, unsent) in self.send(&free, publisher).await? {
            let fault = if let Unsent::Rejected(fault) = unsent { Some(fault) } else { None };
            aside.held.push((free[index], fault));
        }
        Ok(aside)
    }

    pub(super) async fn set_aside(&self, tx: &mut Tx<'_>, aside: &Aside<'_>) -> Result<()> {
        let holds: Vec<_> = (aside.held.iter())
            .map(|(record, fault)| Hold {
                key: self.key(record),
                part: "",
                record: *record,
                fault: fault.as_ref(),
                doubt: None,
            })
            .collect();
        let gates = self.gates.lock().clone();
        let gates = gates.lock(tx).await?;
        self.held.hold(tx, &holds).await?;
        let gated: HashSet<_> =
            holds.iter().filter(|hold| gates.stop(&hold.record)).map(|hold| hold.key).collect();
        self.held.suspend(tx, gated.into_iter().collect()).await?;
        schedule::keep(tx, &aside.scheduled).await?;
        large::complete(tx, schedule::OWNER, &aside.scheduled).await
    }

    /// Tries the held messages that are due, and returns whether there were any.
    pub(super) async fn retry_due(&self, publisher: &mut impl Publisher) -> Result<bool> {
        let database = &self.relay.database;
        if self.held.is_unused() || !self.held.any_due(&mut database.session().await?).await? {
            return Ok(false);
        }
        let mut session = database.session().await?;
        let mut tx = session.begin().await?;
        let messages = self.held.claim(&mut tx).await?;
        self.lease.check(&mut tx).await?;
        tx.commit().await?;
        let Claim { messages, records } = Claim::read(&mut session, messages, self.relay.max_size).await?;
        drop(session);

        let unsent = self.send(&records.iter().collect::<Vec<_>>(), publisher).await?;
        let left: HashSet<_> = unsent.iter().map(|(index, _)| *index).collect();
        let sent: Vec<_> =
            (0..messages.len()).filter(|index| !left.contains(index)).map(|index| &messages[index]).collect();
        let failures = (unsent.iter())
            .filter_map(|(index, unsent)| match unsent {
                Unsent::Rejected(fault) => Some((messages[*index].place, fault)),
                Unsent::Behind => None,
            })
            .collect();
        let mut session = database.session().await?;
        let mut tx = session.begin().await?;
        self.held.succeed(&mut tx, &sent).await?;
        self.held.fail(&mut tx, &failures).await?;
        self.lease.check(&mut tx).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// Returns, in order, the first rejected message of each key and all that follow it.
    async fn send(
        &self,
        records: &[Record<'_>],
        publisher: &mut impl Publisher,
    ) -> Result<Vec<(usize, Unsent)>> {
        let rejections = self.offer_readable(records, publisher).await?;
        let mut unsent = Vec::new();
        let mut failures = rejections.iter().filter(|rejected| !matches!(rejected.fault.next, Next::Wait(_)));
        if let Some(first) = failures.next() {
            let (Record { id, topic, .. }, others) = (records[first.index], failures.count());
            tracing::warn!(id, topic, others, "a message could not be published: {}", first.fault.error);
        }
        if !rejections.is_empty() {
            let mut faults: HashMap<_, _> =
                rejections.into_iter().map(|rejected| (rejected.index, rejected.fault)).collect();
            let mut failed = HashSet::new();
            for (index, record) in records.iter().enumerate() {
                if failed.contains(&self.key(record)) {
                    unsent.push((index, Unsent::Behind));
                } else if let Some(fault) = faults.remove(&index) {
                    failed.insert(self.key(record));
                    match fault.next {
                        Next::Wait(delay) => *self.wait.lock() = Some(delay),
                        _ => self.rejected.increment(1),
                    }
                    unsent.push((index, Unsent::Rejected(fault)));
                }
            }
        }
        self.published.increment((records.len() - unsent.len()) as u64);
        Ok(unsent)
    }

    /// Rejects the records that were left unread, and offers the publisher those that are not behind one.
    async fn offer_readable(
        &self,
        records: &[Record<'_>],
        publisher: &mut impl Publisher,
    ) -> Result<Vec<Rejection>> {
        if records.iter().all(|record| record.unread.is_none()) {
            return self.offer(records, publisher).await;
        }
        let (mut rejections, mut stopped, mut indexes) = (Vec::new(), HashSet::new(), Vec::new());
        for (index, record) in records.iter().enumerate() {
            if let Some(size) = record.unread {
                let error = format!(
                    "the message is too large for the relay, at {size} bytes: raise its max_size from {}, or discard it",
                    self.relay.max_size
                );
                rejections.push(Rejection { index, fault: Fault { error, next: Next::Park } });
                stopped.insert(self.key(record));
            } else if !stopped.contains(&self.key(record)) {
                indexes.push(index);
            }
        }
        let readable: Vec<_> = indexes.iter().map(|index| records[*index]).collect();
        for rejected in self.offer(&readable, publisher).await? {
            rejections.push(Rejection { index: indexes[rejected.index], ..rejected });
        }
        Ok(rejections)
    }

    async fn offer(&self, records: &[Record<'_>], publisher: &mut impl Publisher) -> Result<Vec<Rejection>> {
        if records.is_empty() {
            return Ok(Vec::new());
        }
        self.lease.trust()?;
        let rejections = publisher.publish(records).await?;
        if let Some(stray) = rejections.iter().find(|rejected| rejected.index >= records.len()) {
            let (index, count) = (stray.index, records.len());
            return Err(evenkeel_store::Error::Invalid(format!(
                "the publisher rejected record {index} of only {count}"
            )));
        }
        Ok(rejections)
    }
}
