//! When an instance may believe what is in Redis.
//!
//! An instance that has just started, or has lost Redis or the log for a while, has not deleted what was invalidated
//! meanwhile, and maybe nobody has. So a cache's keys carry an *epoch*, and an instance trusts an epoch only if
//!
//! - it made the epoch up itself, so that it was empty; or
//! - one who trusts it has *vouched*: has applied every invalidation up to a moment since which this one has, too.
//!
//! Moments are numbered by a counter in Redis that each beat raises, so no clocks are compared. An instance for which
//! nobody vouches makes up a new epoch, and the keys of the old one expire unread. A broken connection is never
//! mended in silence, since the server behind the next may have gone back in time.

use std::{
    collections::VecDeque,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use evenkeel_store::RetryPolicy;
use parking_lot::Mutex;
use redis::{AsyncConnectionConfig, RedisResult, Script, aio::MultiplexedConnection};
use serde::Serialize;
use tokio::time::sleep;

use super::Redis;
use crate::freshness::Freshness;

const BEAT_GAP: Duration = Duration::from_millis(100);
/// How many beats an instance waits for another to vouch.
const PATIENCE: u32 = 15;
const RECONNECT: RetryPolicy =
    RetryPolicy { max_attempts: u32::MAX, first_delay: BEAT_GAP, max_delay: Duration::from_secs(2) };

/// Takes the caller's epoch, whether to publish it, and the beat that the caller vouches for.
/// Gives the epoch in force, this beat's number, and the highest that is vouched for.
static BEAT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if ARGV[2] == '1' then redis.call('HSET', KEYS[1], 'epoch', ARGV[1], 'vouched', 0) end
         local epoch, vouched = unpack(redis.call('HMGET', KEYS[1], 'epoch', 'vouched'))
         if not epoch then return {'', 0, 0} end
         if epoch == ARGV[1] and tonumber(ARGV[3]) > tonumber(vouched) then
             redis.call('HSET', KEYS[1], 'vouched', ARGV[3])
         end
         redis.call('EXPIRE', KEYS[1], 3600)
         return {epoch, redis.call('HINCRBY', KEYS[1], 'beats', 1), vouched}",
    )
});

/// The epoch in which an instance deletes what is invalidated.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) connection: MultiplexedConnection,
    base: Arc<str>,
    epoch: Arc<str>,
    pub(super) trusted: bool,
    /// It was made up here, and the others have not been told.
    unpublished: bool,
}

impl Link {
    pub(super) fn name(&self, key: &impl Serialize) -> Option<String> {
        Some(format!("{}:{}:{}", self.base, self.epoch, serde_json::to_string(key).ok()?))
    }

    fn start_afresh(&mut self) {
        (self.epoch, self.trusted, self.unpublished) =
            (evenkeel_idgen::ulid().to_string().into(), true, true);
    }
}

pub(super) struct Member {
    redis: Redis,
    base: Arc<str>,
    freshness: Arc<Freshness>,
    /// `None` from any failure until the next connection.
    link: Mutex<Option<Link>>,
}

/// What an instance remembers of its beats within one epoch.
#[derive(Default)]
struct Beats {
    /// The first that it sent when it was already deleting in this epoch.
    first: Option<u64>,
    unvouched: u32,
    /// Those that the feed has not passed yet, with when each was answered.
    recent: VecDeque<(u64, Instant)>,
}

impl Member {
    pub(super) fn new(redis: Redis, base: String, freshness: Arc<Freshness>) -> Self {
        Self { redis, base: base.into(), freshness, link: Mutex::new(None) }
    }

    pub(super) fn link(&self) -> Option<Link> {
        self.link.lock().clone()
    }

    pub(super) fn leave(&self) {
        *self.link.lock() = None;
    }

    pub(super) fn start_afresh(&self) {
        self.link.lock().iter_mut().for_each(Link::start_afresh);
    }

    /// Leaves if the call failed.
    pub(super) fn checked<T>(&self, result: RedisResult<T>) -> Option<T> {
        if let Err(error) = &result
            && self.link.lock().take().is_some()
        {
            tracing::warn!("{} is doing without {:?} for now: {error}", self.base, self.redis);
        }
        result.ok()
    }

    pub(super) async fn run(self: Arc<Self>) {
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(self.redis.timeout));
        let mut failures = 0;
        loop {
            match self.redis.client.get_multiplexed_async_connection_with_config(&config).await {
                Ok(connection) => {
                    let base = self.base.clone();
                    *self.link.lock() =
                        Some(Link { connection, base, epoch: "".into(), trusted: false, unpublished: false });
                    let mut beats = Beats::default();
                    while self.beat(&mut beats).await.is_some() {
                        failures = 0;
                        // A new epoch is told at once, before another instance makes one up too.
                        if !self.link().is_some_and(|link| link.unpublished) {
                            sleep(BEAT_GAP).await;
                        }
                    }
                }
                Err(error) if failures % 30 == 0 => {
                    tracing::warn!("cannot connect to {:?}: {error}", self.redis)
                }
                Err(_) => {}
            }
            failures += 1;
            sleep(RECONNECT.delay(failures).unwrap_or(RECONNECT.max_delay)).await;
        }
    }

    /// `None` once this instance has left.
    async fn beat(&self, beats: &mut Beats) -> Option<()> {
        // Before the link is looked at: a deletion that failed has then ended the link.
        let applied = self.freshness.applied();
        let mut sent = self.link()?;
        let passed = beats.recent.partition_point(|(_, answered)| *answered <= applied);
        let vouch =
            beats.recent.drain(..passed).next_back().filter(|_| sent.trusted).map_or(0, |(beat, _)| beat);
        let mut call = BEAT.key(&*self.base);
        call.arg(&*sent.epoch).arg(u8::from(sent.unpublished)).arg(if sent.unpublished { 0 } else { vouch });
        let (epoch, beat, vouched): (String, u64, u64) =
            self.checked(call.invoke_async(&mut sent.connection).await)?;

        let mut link = self.link.lock();
        let link = link.as_mut()?;
        if sent.unpublished || link.epoch != sent.epoch || *epoch != *sent.epoch {
            *beats = Beats::default();
        }
        if link.epoch != sent.epoch {
            // The whole cache was invalidated meanwhile.
        } else if epoch.is_empty() {
            link.start_afresh();
        } else if *epoch != *sent.epoch {
            (link.epoch, link.trusted, link.unpublished) = (epoch.into(), false, false);
        } else {
            link.unpublished = false;
            link.trusted |= vouched >= *beats.first.get_or_insert(beat);
            if link.trusted {
                // With the feed away nothing passes, and only the latest matter.
                beats.recent.drain(..beats.recent.len().saturating_sub(100));
                beats.recent.push_back((beat, Instant::now()));
            } else if beats.unvouched < PATIENCE {
                beats.unvouched += 1;
            } else {
                link.start_afresh();
            }
        }
        Some(())
    }
}
