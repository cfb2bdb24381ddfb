//! Reading through a cache, and invalidating it.

use std::{
    borrow::Borrow,
    collections::{HashMap, HashSet},
    fmt,
    hash::Hash,
    sync::Arc,
};

use evenkeel_store::{InTransaction, Result};
use futures_util::future::BoxFuture;
use metrics::Counter;

use crate::{
    Caches, Key, LoadError,
    feed::Target,
    invalidation, invalidation_of_all, key,
    load::{Load, Loader, Policy},
    memory::{Found, Memory},
};

/// How many calls of the loader one [`Cache::get_many`] has under way at once.
const PARALLEL_LOADS: usize = 8;

/// Values by key, loaded on demand. Cheap to clone. A hit clones the value, so put a large one in an `Arc`.
pub struct Cache<K, V>(pub(crate) Arc<Inner<K, V>>);

pub(crate) struct Inner<K, V> {
    pub(crate) name: Arc<str>,
    pub(crate) memory: Memory<K, V>,
    #[cfg(feature = "redis")]
    pub(crate) shared: Option<crate::shared::Shared<V>>,
    pub(crate) loader: Loader<K, V>,
    /// The most keys in one call of the loader.
    pub(crate) batch: usize,
    pub(crate) policy: Policy<V>,
    pub(crate) meters: Meters,
    pub(crate) caches: Caches,
}

pub(crate) struct Meters {
    hits: Counter,
    #[cfg(feature = "redis")]
    pub(crate) shared_hits: Counter,
    pub(crate) loads: Counter,
    pub(crate) failures: Counter,
}

impl Meters {
    pub(crate) fn new(cache: &str) -> Self {
        let reads = |from| metrics::counter!("evenkeel_cache_reads_total", "cache" => cache.to_owned(), "from" => from);
        Self {
            hits: reads("memory"),
            #[cfg(feature = "redis")]
            shared_hits: reads("redis"),
            loads: reads("loader"),
            failures: metrics::counter!("evenkeel_cache_load_failures_total", "cache" => cache.to_owned()),
        }
    }
}

impl<K: Key, V: Clone + Send + Sync + 'static> Cache<K, V> {
    /// The key's value, or `None` if it has none. However many ask at once, it is loaded once.
    #[inline]
    pub async fn get<Q>(&self, key: &Q) -> Result<Option<V>, LoadError>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if let Some(value) = self.0.memory.get(key) {
            self.0.meters.hits.increment(1);
            return Ok(value);
        }
        // Boxed, so that a hit does not pay for the size of this future.
        Ok(Box::pin(self.load(&[key.to_owned()])).await?.pop().flatten())
    }

    /// The values of those keys that have one. If any load fails, so does the whole call.
    pub async fn get_many(&self, keys: impl IntoIterator<Item = K>) -> Result<HashMap<K, V>, LoadError> {
        let (mut values, mut missing) = (HashMap::new(), Vec::new());
        for key in keys {
            match self.0.memory.get(&key) {
                Some(value) => {
                    self.0.meters.hits.increment(1);
                    values.extend(value.map(|value| (key, value)));
                }
                None => missing.push(key),
            }
        }
        // A batch that had a key twice would find its value only once.
        let mut seen = HashSet::new();
        missing.retain(|key| seen.insert(key.clone()));
        for keys in missing.chunks(self.0.batch * PARALLEL_LOADS) {
            let loaded = self.load(keys).await?.into_iter().zip(keys);
            values.extend(loaded.filter_map(|(value, key)| Some((key.clone(), value?))));
        }
        Ok(values)
    }

    async fn load(&self, keys: &[K]) -> Result<Vec<Option<V>>, LoadError> {
        let mut found = Vec::with_capacity(keys.len());
        for keys in keys.chunks(self.0.batch) {
            let mut load = Load { cache: self.0.clone(), flights: Vec::new() };
            for key in keys {
                found.push(self.0.memory.find(key));
                if let Some(Found::Started(flight)) = found.last() {
                    load.flights.push((key.clone(), flight.clone()));
                }
            }
            if !load.flights.is_empty() {
                tokio::spawn(load.run());
            }
        }
        let mut values = Vec::with_capacity(keys.len());
        for found in found {
            values.push(match found {
                Found::Stored(value) => value,
                Found::Joined(flight) | Found::Started(flight) => flight.outcome.wait().await.clone()?,
            });
        }
        Ok(values)
    }

    /// Has every instance drop the key, if and when the transaction commits. Do so also when you insert its row,
    /// since absence is remembered too.
    pub async fn invalidate<Q>(&self, tx: &mut impl InTransaction, key: &Q) -> Result<()>
    where
        Q: ToOwned<Owned = K> + ?Sized,
    {
        self.invalidate_many(tx, [key.to_owned()]).await
    }

    /// Like [`invalidate`](Self::invalidate), for many keys in one round trip.
    pub async fn invalidate_many(
        &self,
        tx: &mut impl InTransaction,
        keys: impl IntoIterator<Item = K>,
    ) -> Result<()> {
        let messages: Result<Vec<_>> = keys.into_iter().map(|key| invalidation(&self.0.name, &key)).collect();
        self.0.caches.outbox.enqueue_all(tx, messages?).await.map(drop)
    }

    /// Like [`invalidate`](Self::invalidate), for every key.
    pub async fn invalidate_all(&self, tx: &mut impl InTransaction) -> Result<()> {
        self.0.caches.outbox.enqueue(tx, invalidation_of_all(&self.0.name)).await.map(drop)
    }

    /// How much of its capacity is in use.
    pub fn size(&self) -> u64 {
        self.0.memory.size()
    }

    /// Whether misses are looked up in Redis now.
    #[cfg(feature = "redis")]
    pub fn is_shared(&self) -> bool {
        self.0.shared.as_ref().is_some_and(crate::shared::Shared::is_trusted)
    }
}

impl<K: Key, V: Clone + Send + Sync + 'static> Target for Inner<K, V> {
    fn invalidate<'a>(&'a self, payloads: &'a [Option<&'a [u8]>]) -> BoxFuture<'a, ()> {
        let readings = |payload: &Option<&[u8]>| {
            let keys = key::readings::<K>((*payload)?);
            if keys.is_empty() {
                tracing::warn!(
                    "the cache `{}` drops all, since an invalidation names no key of its type",
                    self.name
                );
            }
            Some(keys).filter(|keys| !keys.is_empty())
        };
        let keys = payloads.iter().map(readings).collect::<Option<Vec<_>>>().map(|keys| keys.concat());
        Box::pin(async move {
            // Redis first, or a reader would bring the old value back from there.
            #[cfg(feature = "redis")]
            if let Some(shared) = &self.shared {
                shared.invalidate(keys.as_deref()).await;
            }
            match keys {
                Some(keys) => keys.iter().for_each(|key| self.memory.invalidate(key)),
                None => self.memory.clear(),
            }
        })
    }

    fn forget(&self) {
        #[cfg(feature = "redis")]
        if let Some(shared) = &self.shared {
            shared.leave();
        }
        self.memory.clear();
    }
}

impl<K, V> Clone for Cache<K, V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, V> fmt::Debug for Cache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.0.name).finish()
    }
}
