//! The level in memory: the values, and the loads that are under way.
//!
//! A key's place in the table of loads is its generation. A load takes that place before it reads, and stores only
//! if it still has it. An invalidation takes it away, under the same lock. So an overtaken load stores nothing, and
//! a reader who comes after the invalidation finds no load to join. moka's own `get_with` promises neither.

use std::{
    borrow::Borrow,
    collections::HashMap,
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::{Key, LoadError, clock, freshness::Freshness};

pub(crate) type Weigher<V> = Box<dyn Fn(&V) -> u32 + Send + Sync>;

#[derive(Clone)]
struct Entry<V> {
    value: Option<V>,
    /// On [`clock::now`]. moka's own expiry per entry would make every hit dearer.
    expires: u64,
    /// How often the cache had been emptied. moka goes by time, and keeps what came in the same tick.
    era: u64,
}

/// A load of one key.
pub(crate) struct Flight<V> {
    /// What it returns is no older than this.
    as_of: Instant,
    /// Whether the caches were fresh when it began.
    #[cfg(feature = "redis")]
    pub(crate) began_fresh: bool,
    pub(crate) outcome: SetOnce<Result<Option<V>, LoadError>>,
}

pub(crate) enum Found<V> {
    Stored(Option<V>),
    Joined(Arc<Flight<V>>),
    /// The caller must see that it lands.
    Started(Arc<Flight<V>>),
}

pub(crate) struct Memory<K, V> {
    entries: moka::sync::Cache<K, Entry<V>>,
    era: AtomicU64,
    flights: Mutex<HashMap<K, Arc<Flight<V>>>>,
    pub(crate) freshness: Arc<Freshness>,
}

impl<K: Key, V: Clone + Send + Sync + 'static> Memory<K, V> {
    pub(crate) fn new(
        capacity: u64,
        weigher: Option<Weigher<V>>,
        longest: Duration,
        freshness: Arc<Freshness>,
    ) -> Self {
        let mut entries = moka::sync::Cache::builder().max_capacity(capacity).time_to_live(longest);
        if let Some(weigh) = weigher {
            // What weighed nothing could pile up without end.
            let least = size_of::<(K, Entry<V>)>() as u32;
            entries =
                entries.weigher(move |_, entry: &Entry<V>| entry.value.as_ref().map_or(least, &weigh).max(1));
        }
        Self { entries: entries.build(), era: AtomicU64::new(0), flights: Mutex::default(), freshness }
    }

    #[inline]
    pub(crate) fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Option<V>>
    where
        K: Borrow<Q>,
    {
        let now = clock::now();
        if !self.freshness.is_fresh(now) {
            return None;
        }
        let entry = self.entries.get(key)?;
        (now < entry.expires && entry.era == self.era.load(Ordering::Acquire)).then_some(entry.value)
    }

    /// After a miss.
    pub(crate) fn find(&self, key: &K) -> Found<V> {
        // Before the lock, so that no invalidation that this counts as applied has yet to reach the table.
        let (applied, fresh) = (self.freshness.applied(), self.freshness.is_fresh(clock::now()));
        let mut flights = self.flights.lock();
        // With no feed to end it, a load is shared only while it is recent.
        if let Some(flight) =
            flights.get(key).filter(|flight| fresh || self.freshness.is_recent(flight.as_of))
        {
            return Found::Joined(flight.clone());
        }
        if let Some(value) = self.get(key) {
            return Found::Stored(value);
        }
        let flight = Arc::new(Flight {
            // While fresh it may be answered by Redis, which is only as new as the feed.
            as_of: if fresh { applied } else { Instant::now() },
            #[cfg(feature = "redis")]
            began_fresh: fresh,
            outcome: SetOnce::new(),
        });
        flights.insert(key.clone(), flight.clone());
        Found::Started(flight)
    }

    /// Ends a load. Its value is stored until `expires`, unless it was overtaken.
    pub(crate) fn land(
        &self,
        key: &K,
        flight: &Arc<Flight<V>>,
        outcome: Result<Option<V>, LoadError>,
        expires: u64,
    ) {
        let stored = outcome.as_ref().ok().filter(|_| expires > clock::now()).cloned();
        let mut flights = self.flights.lock();
        if flights.get(key).is_some_and(|current| Arc::ptr_eq(current, flight)) {
            flights.remove(key);
            if let Some(value) = stored {
                self.entries
                    .insert(key.clone(), Entry { value, expires, era: self.era.load(Ordering::Acquire) });
            }
        }
        drop(flights);
        let _ = flight.outcome.set(outcome);
    }

    pub(crate) fn invalidate(&self, key: &K) {
        let mut flights = self.flights.lock();
        flights.remove(key);
        self.entries.invalidate(key);
    }

    pub(crate) fn clear(&self) {
        let mut flights = self.flights.lock();
        flights.clear();
        self.era.fetch_add(1, Ordering::Release);
        self.entries.invalidate_all();
    }

    pub(crate) fn size(&self) -> u64 {
        self.entries.run_pending_tasks();
        self.entries.weighted_size()
    }
}
