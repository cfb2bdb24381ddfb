//! Getting what memory does not have: from Redis if it is there, and else from the loader.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::timeout;

use crate::{Key, LoadError, cache::Inner, clock, error::Boxed, memory::Flight};

/// Gives a value or its absence for each key, in their order.
pub(crate) type Loader<K, V> =
    Box<dyn Fn(Vec<K>) -> BoxFuture<'static, Result<Vec<Option<V>>, Boxed>> + Send + Sync>;
pub(crate) type Test<V> = Box<dyn Fn(&V) -> bool + Send + Sync>;

/// How values are loaded, and for how long they are kept.
pub(crate) struct Policy<V> {
    pub(crate) ttl: Duration,
    pub(crate) absent_ttl: Duration,
    pub(crate) timeout: Duration,
    pub(crate) keep_if: Option<Test<V>>,
}

impl<V> Policy<V> {
    /// In milliseconds. Up to a fifth is taken off at random, so that what was loaded together does not expire together.
    fn life(&self, value: Option<&V>) -> u64 {
        let full = match value {
            None => self.absent_ttl.min(self.ttl),
            Some(value) if self.keep_if.as_ref().is_none_or(|keep| keep(value)) => self.ttl,
            Some(_) => Duration::ZERO,
        };
        full.mul_f64(1.0 - fastrand::f64() / 5.0).as_millis() as u64
    }
}

/// The loads that one task owes. However it ends, none is left waiting.
pub(crate) struct Load<K: Key, V: Clone + Send + Sync + 'static> {
    pub(crate) cache: Arc<Inner<K, V>>,
    pub(crate) flights: Vec<(K, Arc<Flight<V>>)>,
}

impl<K: Key, V: Clone + Send + Sync + 'static> Load<K, V> {
    /// It is a task of its own, so that a caller who gives up fails nobody else.
    pub(crate) async fn run(mut self) {
        let cause = match AssertUnwindSafe(self.fetch()).catch_unwind().await {
            Ok(Ok(())) => return,
            Ok(Err(cause)) => cause,
            Err(_) => "the loader panicked".into(),
        };
        self.cache.meters.failures.increment(1);
        self.fail(cause);
    }

    async fn fetch(&mut self) -> Result<(), Boxed> {
        let (cache, began) = (self.cache.clone(), clock::now());
        #[cfg(feature = "redis")]
        let claims = self.take_from_redis(began).await;
        if self.flights.is_empty() {
            return Ok(());
        }
        cache.meters.loads.increment(self.flights.len() as u64);
        let loading = (cache.loader)(self.flights.iter().map(|(key, _)| key.clone()).collect());
        let values = timeout(cache.policy.timeout, loading).await;
        let values =
            values.map_err(|_| format!("the loader took more than {:?}", cache.policy.timeout))??;
        let lives: Vec<_> = values.iter().map(|value| cache.policy.life(value.as_ref())).collect();
        #[cfg(feature = "redis")]
        let fill =
            cache.shared.as_ref().zip(claims).map(|(shared, claims)| shared.fill(claims, &values, &lives));
        for ((key, flight), (value, life)) in self.flights.iter().zip(values.into_iter().zip(lives)) {
            cache.memory.land(key, flight, Ok(value), began + life);
        }
        self.flights.clear();
        #[cfg(feature = "redis")]
        if let Some(fill) = fill {
            fill.await;
        }
        Ok(())
    }

    /// Lands the loads that Redis can answer, and returns the right to fill the others in.
    #[cfg(feature = "redis")]
    async fn take_from_redis(&mut self, began: u64) -> Option<crate::shared::Claims> {
        let Inner { shared, memory, meters, policy, .. } = &*self.cache;
        let shared = shared.as_ref().filter(|_| self.flights.iter().all(|(_, flight)| flight.began_fresh))?;
        let keys: Vec<_> = self.flights.iter().map(|(key, _)| key).collect();
        let (found, claims) = shared.look_up(&keys, policy.timeout).await?;
        for ((key, flight), found) in self.flights.iter().zip(found) {
            if let Some((value, life)) = found {
                meters.shared_hits.increment(1);
                memory.land(key, flight, Ok(value), began + life);
            }
        }
        self.flights.retain(|(_, flight)| !flight.outcome.initialized());
        Some(claims)
    }

    fn fail(&mut self, cause: Boxed) {
        let (memory, error) = (&self.cache.memory, LoadError::new(&self.cache.name, cause));
        for (key, flight) in self.flights.drain(..) {
            memory.land(&key, &flight, Err(error.clone()), 0);
        }
    }
}

impl<K: Key, V: Clone + Send + Sync + 'static> Drop for Load<K, V> {
    fn drop(&mut self) {
        if !self.flights.is_empty() {
            self.fail("the runtime that ran the loader shut down".into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lives_spread_over_the_last_fifth_of_the_ttl() {
        let (ttl, absent_ttl) = (Duration::from_secs(100), Duration::from_secs(10));
        let policy = Policy { ttl, absent_ttl, timeout: ttl, keep_if: None };
        fastrand::seed(1);
        for (value, full) in [(Some(&1), 100_000), (None, 10_000)] {
            let mut lives: Vec<_> = (0..1000).map(|_| policy.life(value) * 100 / full).collect();
            lives.sort_unstable();
            lives.dedup();
            assert_eq!(lives, Vec::from_iter(80..100));
        }
    }
}
