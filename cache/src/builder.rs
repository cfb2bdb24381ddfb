//! Describing a cache.

use std::{collections::HashMap, marker::PhantomData, sync::Arc, time::Duration};

use evenkeel_store::{NameRule, Result};

use crate::{
    Cache, Caches, Key,
    cache::{Inner, Meters},
    error::Boxed,
    load::{Loader, Policy},
    memory::{Memory, Weigher},
};

const BATCH: usize = 500;
const LONGEST_TTL: Duration = Duration::from_secs(10 * 365 * 86_400);

/// A cache's settings. Giving it a loader makes the cache.
#[must_use]
pub struct Builder<K, V> {
    caches: Caches,
    name: Arc<str>,
    capacity: u64,
    weigher: Option<Weigher<V>>,
    policy: Policy<V>,
    #[cfg(feature = "redis")]
    shared: Option<(crate::Redis, crate::shared::Codec<V>)>,
    key: PhantomData<fn(K)>,
}

impl<K: Key, V: Clone + Send + Sync + 'static> Builder<K, V> {
    pub(crate) fn new(caches: Caches, name: &str) -> Self {
        let [ttl, absent_ttl, timeout] = [300, 30, 10].map(Duration::from_secs);
        Self {
            caches,
            name: name.into(),
            capacity: 10_000,
            weigher: None,
            policy: Policy { ttl, absent_ttl, timeout, keep_if: None },
            #[cfg(feature = "redis")]
            shared: None,
            key: PhantomData,
        }
    }

    /// The most keys in memory. The default is 10,000.
    pub fn capacity(self, keys: u64) -> Self {
        Self { capacity: keys, weigher: None, ..self }
    }

    /// Bounds the memory by the bytes that `weigh` gives for each value, in place of a number of keys.
    pub fn capacity_in_bytes(self, bytes: u64, weigh: impl Fn(&V) -> u32 + Send + Sync + 'static) -> Self {
        Self { capacity: bytes, weigher: Some(Box::new(weigh)), ..self }
    }

    /// The longest that a value is kept; each gets up to a fifth less. The default is 5 minutes.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.policy.ttl = ttl.min(LONGEST_TTL);
        self
    }

    /// The same for the absence of a value. The default is 30 s, and it is never above the other.
    pub fn absent_ttl(mut self, ttl: Duration) -> Self {
        self.policy.absent_ttl = ttl;
        self
    }

    /// How long the loader may take. The default is 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.policy.timeout = timeout.clamp(Duration::from_millis(1), Duration::from_secs(86_400));
        self
    }

    /// Stores only the values that pass. The others, such as a partial answer, are returned and forgotten.
    pub fn keep_if(mut self, complete: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.policy.keep_if = Some(Box::new(complete));
        self
    }

    /// Looks in Redis before it loads, and leaves what it loaded there, as JSON.
    #[cfg(feature = "redis")]
    pub fn shared(self, redis: &crate::Redis) -> Self
    where
        V: serde::Serialize + serde::de::DeserializeOwned,
    {
        Self { shared: Some((redis.clone(), crate::shared::Codec::json())), ..self }
    }

    /// Makes the cache, with a loader that gives a key's value or `None`.
    /// It must read from the primary, since a replica may still have what was just invalidated.
    pub fn load<F, E>(self, loader: impl Fn(K) -> F + Send + Sync + 'static) -> Result<Cache<K, V>>
    where
        F: Future<Output = Result<Option<V>, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let loader: Loader<K, V> = Box::new(move |mut keys| {
            let loading = loader(keys.swap_remove(0));
            Box::pin(async { Ok::<_, Boxed>(vec![loading.await.map_err(Into::into)?]) })
        });
        self.finish(1, loader)
    }

    /// Like [`load`](Self::load), with a loader of up to 500 keys at a time. A key that it leaves out has no value,
    /// so if it cannot answer for all of them, it must fail.
    pub fn load_many<F, I, E>(
        self,
        loader: impl Fn(Vec<K>) -> F + Send + Sync + 'static,
    ) -> Result<Cache<K, V>>
    where
        F: Future<Output = Result<I, E>> + Send + 'static,
        I: IntoIterator<Item = (K, V)>,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let loader: Loader<K, V> = Box::new(move |keys| {
            let loading = loader(keys.clone());
            Box::pin(async move {
                let mut found: HashMap<_, _> = loading.await.map_err(Into::into)?.into_iter().collect();
                let values = keys.iter().map(|key| found.remove(key)).collect();
                // As under a collation that ignores case. The key that was meant would be remembered as absent.
                if found.is_empty() {
                    Ok(values)
                } else {
                    Err("the loader gave a key that was not asked for".into())
                }
            })
        });
        self.finish(BATCH, loader)
    }

    fn finish(self, batch: usize, loader: Loader<K, V>) -> Result<Cache<K, V>> {
        let Self { caches, name, capacity, weigher, policy, .. } = self;
        NameRule::ASCII.check("cache", &name)?;
        let inner = Arc::new(Inner {
            memory: Memory::new(capacity, weigher, policy.ttl, caches.feed.freshness.clone()),
            #[cfg(feature = "redis")]
            shared: self
                .shared
                .map(|(redis, codec)| crate::shared::Shared::new(redis, codec, &caches, &name)),
            meters: Meters::new(&name),
            name,
            loader,
            batch,
            policy,
            caches,
        });
        inner.caches.feed.register(&inner.name, Arc::<Inner<K, V>>::downgrade(&inner))?;
        #[cfg(feature = "redis")]
        inner.shared.iter().for_each(crate::shared::Shared::join);
        Ok(Cache(inner))
    }
}

impl<K, V> std::fmt::Debug for Builder<K, V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Builder").field(&self.name).finish()
    }
}
