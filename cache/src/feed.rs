//! The task that follows the log and applies its invalidations.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use evenkeel_outbox::{INVALIDATIONS, Tail};
use evenkeel_store::{Database, Error, Health, Records, Result, Supervisor};
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::freshness::Freshness;

/// A tail that is further behind may have been overtaken by retention, or be on a dead link.
const GIVE_UP: Duration = Duration::from_secs(10);

/// A cache, without its types.
pub(crate) trait Target: Send + Sync {
    /// Drops the keys that these payloads name. `None` stands for all.
    fn invalidate<'a>(&'a self, payloads: &'a [Option<&'a [u8]>]) -> BoxFuture<'a, ()>;

    /// Drops everything, since invalidations may have been missed.
    fn forget(&self);
}

pub(crate) struct Feed {
    pub(crate) database: Database,
    pub(crate) poll: Duration,
    pub(crate) freshness: Arc<Freshness>,
    pub(crate) health: Health,
    pub(crate) targets: Mutex<HashMap<Arc<str>, Weak<dyn Target>>>,
}

impl Feed {
    pub(crate) fn register(&self, name: &Arc<str>, target: Weak<dyn Target>) -> Result<()> {
        let mut targets = self.targets.lock();
        targets.retain(|_, target| target.strong_count() > 0);
        if targets.contains_key(name) {
            return Err(Error::Invalid(format!("there is already a cache named `{name}`: clone that one")));
        }
        targets.insert(name.clone(), target);
        Ok(())
    }

    pub(crate) async fn run(self: Arc<Self>, mut tail: Tail) {
        let mut supervisor = Supervisor::new("the caches' feed".into(), &self.database, &self.health);
        loop {
            let mut error = self.follow(&mut tail).await;
            tail = loop {
                supervisor.wait(&error).await;
                match timeout(GIVE_UP, Tail::open(&self.database)).await.unwrap_or_else(|_| Err(behind())) {
                    Ok(tail) => break tail,
                    Err(another) => error = another,
                }
            };
            // After the opening, so that whatever is loaded from now on has every later invalidation coming.
            let targets: Vec<_> = self.targets.lock().values().filter_map(Weak::upgrade).collect();
            targets.iter().for_each(|target| target.forget());
            metrics::counter!("evenkeel_cache_resets_total").increment(1);
        }
    }

    async fn follow(&self, tail: &mut Tail) -> Error {
        loop {
            let since = tail.complete_until();
            match timeout(GIVE_UP, tail.read()).await {
                Ok(Ok(page)) if since.elapsed() < GIVE_UP => self.apply(&page).await,
                Ok(Err(error)) => return error,
                _ => return behind(),
            }
            self.freshness.advance(tail.complete_until());
            self.health.beat();
            if !tail.is_behind() && !self.freshness.is_awaited() {
                let _ = timeout(self.poll, self.freshness.hurry.notified()).await;
            }
        }
    }

    async fn apply(&self, page: &Records) {
        let mut by_cache = HashMap::<_, Vec<_>>::new();
        for record in page.iter().filter(|record| record.topic == INVALIDATIONS) {
            let name = record.key.and_then(|name| str::from_utf8(name).ok());
            by_cache.entry(name.unwrap_or_default()).or_default().push(record.payload);
        }
        let known = |(name, payloads): (&str, _)| Some((self.targets.lock().get(name)?.upgrade()?, payloads));
        let work: Vec<_> = by_cache.into_iter().filter_map(known).collect();
        let applying: Vec<_> = work.iter().map(|(target, payloads)| target.invalidate(payloads)).collect();
        join_all(applying).await;
    }
}

fn behind() -> Error {
    Error::Unavailable(format!("it fell more than {} s behind the outbox", GIVE_UP.as_secs()))
}
