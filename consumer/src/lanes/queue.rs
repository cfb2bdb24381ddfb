//! The messages in memory, by key. A key that a lane has taken is given to no other until that lane is done.

use std::collections::{HashMap, VecDeque, hash_map::Entry};

use evenkeel_store::{
    Bucket,
    held::{Claimed, Fault, KeyHash},
};
use jiff::Timestamp;

use super::pace::Pace;
use crate::{Received, inbox};

/// A message in memory.
pub(super) struct Item {
    pub(super) message: Received,
    pub(super) key: KeyHash,
    /// That of its key, or else of its id.
    pub(super) bucket: Bucket,
    pub(super) part: usize,
    pub(super) route: Option<usize>,
    pub(super) origin: Origin,
    /// The largest batch that it may be in, which narrows while a culprit is sought.
    pub(super) limit: usize,
    /// Its failure, once proven. The next lane that takes it records that, and does not run it.
    pub(super) fault: Option<Fault>,
    /// Why it may have taken effect already. It is parked when its turn comes, and runs only if a person retries it.
    pub(super) doubt: Option<String>,
    /// How often it has lost to another transaction while it ran alone.
    pub(super) conflicts: u32,
}

pub(super) enum Origin {
    Fresh { offset: i64, careful: bool },
    Held { claimed: Claimed, claim: u64 },
}

/// What running a message may do to the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Risk {
    None,
    /// It has failed before.
    Retry,
    /// It may have killed a process.
    Suspect,
}

impl Item {
    pub(super) fn new(
        message: Received,
        key: KeyHash,
        part: usize,
        route: Option<usize>,
        origin: Origin,
    ) -> Self {
        let bucket = Bucket::of(message.key_bytes().unwrap_or(message.id().as_bytes()));
        Self {
            message,
            key,
            bucket,
            part,
            route,
            origin,
            limit: usize::MAX,
            fault: None,
            doubt: None,
            conflicts: 0,
        }
    }

    pub(super) fn claimed(&self) -> Option<&Claimed> {
        if let Origin::Held { claimed, .. } = &self.origin { Some(claimed) } else { None }
    }

    /// Why it may have taken effect already, given the inbox's horizon.
    pub(super) fn doubt_by(&self, horizon: Option<Timestamp>) -> Option<&str> {
        let too_old = self.claimed().is_none() && Some(self.message.time()) <= horizon;
        self.doubt.as_deref().or(too_old.then_some(inbox::TOO_OLD))
    }

    fn claim(&self) -> Option<u64> {
        if let Origin::Held { claim, .. } = self.origin { Some(claim) } else { None }
    }

    fn risk(&self) -> Risk {
        match self.claimed().filter(|_| self.fault.is_none()) {
            Some(claimed) if claimed.suspect => Risk::Suspect,
            Some(claimed) if claimed.failed_before => Risk::Retry,
            _ => Risk::None,
        }
    }
}

/// How much is in the queue or in a lane.
#[derive(Default)]
pub(super) struct Load {
    messages: usize,
    bytes: usize,
}

impl Load {
    fn remove(&mut self, item: &Item) {
        self.messages -= 1;
        self.bytes -= item.message.size();
    }

    pub(super) fn has_room(&self) -> bool {
        self.messages < 20_000 && self.bytes < 32 << 20
    }

    pub(super) fn is_low(&self) -> bool {
        self.messages < 2000 && self.bytes < 4 << 20
    }
}

#[derive(Default)]
pub(super) struct Queue {
    /// A key that is here and in neither list is in a lane.
    keys: HashMap<KeyHash, VecDeque<Item>>,
    ready: VecDeque<KeyHash>,
    risky: VecDeque<KeyHash>,
    risky_went_last: bool,
    /// How many retries in a row have succeeded.
    streak: usize,
    pub(super) fresh: Load,
    pub(super) held: Load,
}

impl Queue {
    const BATCH_BYTES: usize = 4 << 20;
    /// A batch of retries has one place for this many that have succeeded in a row.
    const STREAK_A_PLACE: usize = 4;

    fn load(&mut self, item: &Item) -> &mut Load {
        if item.claimed().is_some() { &mut self.held } else { &mut self.fresh }
    }

    fn unload(&mut self, item: &Item) {
        self.load(item).remove(item);
    }

    pub(super) fn push(&mut self, item: Item) {
        let load = self.load(&item);
        load.messages += 1;
        load.bytes += item.message.size();
        match self.keys.entry(item.key) {
            Entry::Occupied(items) => items.into_mut().push_back(item),
            Entry::Vacant(free) => {
                if item.risk() == Risk::None { &mut self.ready } else { &mut self.risky }.push_back(item.key);
                free.insert([item].into());
            }
        }
    }

    /// A batch within the pace's reach, with each key's messages together, or risky ones if that much is `allowed`.
    pub(super) fn take(&mut self, pace: &Pace, allowed: Risk) -> Option<(Vec<Item>, Risk)> {
        let risk = self.risky.front().and_then(|key| self.keys.get(key)?.front()).map(Item::risk);
        self.risky_went_last =
            risk.is_some_and(|risk| risk <= allowed) && (self.ready.is_empty() || !self.risky_went_last);
        if self.risky_went_last {
            return Some((self.take_risky(pace.size())?, risk?));
        }
        let (mut batch, mut size, mut bytes) = (Vec::<Item>::new(), pace.reach(), 0);
        while let Some(items) = self.ready.front().and_then(|key| self.keys.get_mut(key)) {
            let start = batch.len();
            // A run of one key has one origin, and a proven failure only at its front, so it meets one fate.
            while let Some(item) = items.pop_front_if(|item| {
                let continues = |first: &Item| {
                    item.fault.is_none() && item.risk() == Risk::None && item.claim() == first.claim()
                };
                batch.len() < size.min(item.limit)
                    && bytes < Self::BATCH_BYTES
                    && batch.get(start).is_none_or(continues)
            }) {
                (size, bytes) = (size.min(item.limit), bytes + item.message.size());
                batch.push(item);
            }
            if batch.len() == start {
                break;
            }
            self.ready.pop_front();
        }
        (!batch.is_empty()).then_some((batch, Risk::None))
    }

    /// Risky messages run alone. Once many retries in a row have succeeded their cause is mended, and they share.
    fn take_risky(&mut self, size: usize) -> Option<Vec<Item>> {
        let first = self.keys.get_mut(&self.risky.pop_front()?)?.pop_front()?;
        let shares = |item: &Item| item.risk() == Risk::Retry && item.limit == usize::MAX;
        let size = if shares(&first) { size.min(self.streak / Self::STREAK_A_PLACE) } else { 1 };
        let (mut bytes, mut batch) = (first.message.size(), vec![first]);
        while batch.len() < size
            && bytes < Self::BATCH_BYTES
            && let Some(items) = self.risky.front().and_then(|key| self.keys.get_mut(key))
            && let Some(item) = items.pop_front_if(|item| shares(item))
        {
            self.risky.pop_front();
            bytes += item.message.size();
            batch.push(item);
        }
        Some(batch)
    }

    /// Whether every key that could run at once is in a lane.
    pub(super) fn is_stuck(&self) -> bool {
        self.ready.is_empty()
    }

    /// Removes the fresh messages from this offset on that wait in a stuck queue, and returns their offsets.
    pub(super) fn withdraw(&mut self, first: i64) -> Vec<i64> {
        let mut offsets = Vec::new();
        for items in self.keys.values_mut() {
            items.retain(|item| match item.origin {
                Origin::Fresh { offset, .. } if offset >= first => {
                    self.fresh.remove(item);
                    offsets.push(offset);
                    false
                }
                _ => true,
            });
        }
        offsets
    }

    /// Takes a batch back: the messages that are `done`, and those to be tried `again`, ahead of their keys' others.
    pub(super) fn settle(&mut self, done: Vec<Item>, again: Vec<Item>) {
        self.streak += done.iter().filter(|item| item.risk() == Risk::Retry).count();
        if again.iter().any(|item| item.claimed().is_some_and(|claimed| claimed.failed_before)) {
            self.streak = 0;
        }
        let mut keys: Vec<_> = done.iter().chain(&again).map(|item| item.key).collect();
        keys.dedup();
        // Only the key at which a batch was cut can be in both.
        if !done.is_empty() && !again.is_empty() {
            let mut seen = std::collections::HashSet::new();
            keys.retain(|key| seen.insert(*key));
        }
        for item in again.into_iter().rev() {
            self.keys.entry(item.key).or_default().push_front(item);
        }
        for item in &done {
            self.unload(item);
            // The failure of a held message ends its claim, so its followers must be claimed anew.
            let ended = item.claim().filter(|_| item.fault.is_some());
            while let Some(follower) =
                ended.and_then(|_| self.keys.get_mut(&item.key)?.pop_front_if(|next| next.claim() == ended))
            {
                self.unload(&follower);
            }
        }
        for key in keys {
            match self.keys.get(&key).and_then(VecDeque::front).map(Item::risk) {
                None => drop(self.keys.remove(&key)),
                Some(Risk::None) => self.ready.push_back(key),
                Some(_) => self.risky.push_back(key),
            }
        }
    }
}
