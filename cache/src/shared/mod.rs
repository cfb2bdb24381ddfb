//! The level in Redis.
//!
//! A miss leaves a random claim in the key's place, and the load that follows fills the key only if that claim still
//! stands. Every instance deletes an invalidated key from Redis, claim and all, before it drops it from its memory.
//! So whatever an instance finds in Redis was read after every invalidation that the instance has applied.
//! [`membership`] covers the invalidations that it has not seen.

mod membership;

use std::{
    fmt,
    sync::{Arc, LazyLock},
    time::Duration,
};

use evenkeel_store::{Error, Result};
use membership::{Link, Member};
use redis::Script;
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Caches, Key};

/// An entry is `=` and a value, `-` for none, or `?` and a claim. Those who miss together share one claim.
static LOOK_UP: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local found = {}
         for i, key in ipairs(KEYS) do
             redis.call('SET', key, ARGV[1], 'NX', 'PX', ARGV[2])
             found[i] = {redis.call('GET', key), redis.call('PTTL', key)}
         end
         return found",
    )
});

static FILL: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "for i, key in ipairs(KEYS) do
             if redis.call('GET', key) == ARGV[3 * i - 2] then
                 redis.call('SET', key, ARGV[3 * i - 1], 'PX', ARGV[3 * i])
             end
         end",
    )
});

/// A Redis server for caches to share. While it is out of reach, their misses go to the database.
#[derive(Clone)]
#[must_use]
pub struct Redis {
    client: redis::Client,
    prefix: String,
    timeout: Duration,
}

impl Redis {
    /// The server at `redis://[USER:PASSWORD@]HOST[:PORT][/DB]`. Each cache connects in the background.
    pub fn new(url: &str) -> Result<Self> {
        // The URL is not repeated, since it may hold a password.
        let invalid =
            |error: redis::RedisError| Error::Invalid(format!("the Redis URL cannot be used: {error}"));
        let client = redis::Client::open(url).map_err(invalid)?;
        Ok(Self { client, prefix: "evenkeel".into(), timeout: Duration::from_millis(250) })
    }

    /// What its keys begin with. The default is `evenkeel`. Give a copy of a database another, if they share a Redis.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// After this long with no answer, it counts as down. The default is 250 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.clamp(Duration::from_millis(1), Duration::from_secs(5)), ..self }
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Redis at {}", self.client.get_connection_info().addr())
    }
}

/// Keeps the bounds of serde off the caches that are not shared.
pub(crate) struct Codec<V> {
    write: fn(&V) -> Option<Vec<u8>>,
    read: fn(&[u8]) -> Option<V>,
}

impl<V: Serialize + DeserializeOwned> Codec<V> {
    pub(crate) fn json() -> Self {
        Self { write: |value| serde_json::to_vec(value).ok(), read: |json| serde_json::from_slice(json).ok() }
    }
}

/// For each key that Redis did not answer: its name there, and what must still be in its place for it to be filled.
pub(crate) struct Claims {
    link: Link,
    claims: Vec<Option<(String, Vec<u8>)>>,
}

/// A value or its absence, and the milliseconds that it has left.
type Hit<V> = (Option<V>, u64);

pub(crate) struct Shared<V> {
    member: Arc<Member>,
    codec: Codec<V>,
    running: DropGuard,
}

impl<V> Shared<V> {
    pub(crate) fn new(redis: Redis, codec: Codec<V>, caches: &Caches, name: &str) -> Self {
        let base = format!("{}:{}:{name}", redis.prefix, caches.source.trim_start_matches("evenkeel:"));
        let member = Arc::new(Member::new(redis, base, caches.feed.freshness.clone()));
        Self { member, codec, running: CancellationToken::new().drop_guard() }
    }

    /// Call it once the feed knows the cache.
    pub(crate) fn join(&self) {
        tokio::spawn(self.running.token().clone().run_until_cancelled_owned(self.member.clone().run()));
    }

    pub(crate) fn leave(&self) {
        self.member.leave();
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.member.link().is_some_and(|link| link.trusted)
    }

    /// `None` if Redis is not to be used now. A claim lasts as long as its load may.
    pub(crate) async fn look_up<K: Key>(
        &self,
        keys: &[&K],
        timeout: Duration,
    ) -> Option<(Vec<Option<Hit<V>>>, Claims)> {
        let mut link = self.member.link().filter(|link| link.trusted)?;
        let names: Vec<_> = keys.iter().map(|key| link.name(key)).collect::<Option<_>>()?;
        let mut call = LOOK_UP.key(&names);
        call.arg(format!("?{}", evenkeel_idgen::ulid())).arg(timeout.as_millis() as u64);
        let entries: Vec<(Vec<u8>, i64)> =
            self.member.checked(call.invoke_async(&mut link.connection).await)?;
        let (mut hits, mut claims) = (Vec::new(), Vec::new());
        for (name, (entry, life)) in names.into_iter().zip(entries) {
            let value = match entry.split_first() {
                Some((b'=', json)) => (self.codec.read)(json).map(Some),
                Some((b'-', _)) => Some(None),
                _ => None,
            };
            // A value of another release's type is no claim: the same bytes could come back after an invalidation.
            claims.extend(value.is_none().then(|| entry.starts_with(b"?").then_some((name, entry))));
            hits.push(value.map(|value| (value, life.max(0).unsigned_abs())));
        }
        Some((hits, Claims { link, claims }))
    }

    pub(crate) fn fill(
        &self,
        claims: Claims,
        values: &[Option<V>],
        lives: &[u64],
    ) -> impl Future<Output = ()> + use<V> {
        let Claims { mut link, claims } = claims;
        let (mut call, member) = (FILL.prepare_invoke(), self.member.clone());
        for ((claim, value), life) in claims.into_iter().zip(values).zip(lives) {
            let entry = match value {
                Some(value) => (self.codec.write)(value).map(|json| [b"=", &json[..]].concat()),
                None => Some(b"-".into()),
            };
            if let (Some((name, claim)), Some(entry), 1..) = (claim, entry, life) {
                call.key(name).arg(claim).arg(entry).arg(life);
            }
        }
        async move {
            member.checked::<()>(call.invoke_async(&mut link.connection).await);
        }
    }

    /// `None` stands for all keys. When this returns, this instance can no longer find them in Redis.
    pub(crate) async fn invalidate<K: Key>(&self, keys: Option<&[K]>) {
        let Some(keys) = keys else { return self.member.start_afresh() };
        let Some(mut link) = self.member.link() else { return };
        let names: Vec<_> = keys.iter().filter_map(|key| link.name(key)).collect();
        if !names.is_empty() {
            self.member.checked(redis::cmd("UNLINK").arg(names).exec_async(&mut link.connection).await);
        }
    }
}
