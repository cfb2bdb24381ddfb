//! Shares an instance's concurrency out among participants, so that those who hang leave room for the others.
//!
//! A call is let in while its participant has fewer calls open than a multiple of the room that is still free. So one
//! participant can use most of the room, and any number of them cannot use all of it.

use std::{
    collections::HashMap,
    pin::pin,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout_at};

/// Alone, a URL gets three quarters of the room, and all the URLs of a host together get seven eighths.
const URL_MULTIPLE: usize = 3;
const HOST_MULTIPLE: usize = 7;
/// How long a call waits for room. Its transaction keeps its own place in the instance meanwhile.
const PATIENCE: Duration = Duration::from_millis(250);
/// Those that were turned away come back this far apart, so that a long line puts no more load on the database than a
/// short one.
const SPACING: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct Shares {
    usage: Mutex<Usage>,
    freed: Notify,
}

#[derive(Default)]
struct Usage {
    total: usize,
    by_url: HashMap<String, usize>,
    by_host: HashMap<String, usize>,
    /// When the last of the calls that were turned away from a URL or a host comes back.
    lines: HashMap<String, Instant>,
}

/// Room for one call.
pub(crate) struct Share<'a> {
    shares: &'a Shares,
    url: &'a str,
}

impl Shares {
    /// Room for a call to a URL, a function or a database, or else how long to stay away.
    pub(crate) async fn take<'a>(&'a self, target: &'a str, room: usize) -> Result<Share<'a>, Duration> {
        let url = target.split('?').next().unwrap_or(target);
        let deadline = Instant::now() + PATIENCE;
        loop {
            let mut freed = pin!(self.freed.notified());
            {
                let mut usage = self.usage.lock();
                let Err(full) = usage.admit(url, room) else { return Ok(Share { shares: self, url }) };
                let now = Instant::now();
                usage.lines.retain(|_, end| *end > now);
                if now >= deadline || usage.lines.contains_key(full) {
                    let end = usage.lines.entry(full.into()).or_insert(now + PATIENCE);
                    *end += SPACING;
                    return Err(*end - now);
                }
                freed.as_mut().enable();
            }
            _ = timeout_at(deadline.into(), freed).await;
        }
    }
}

impl Usage {
    /// Counts a call in, or names the URL or the host that has used up its share.
    fn admit<'a>(&mut self, url: &'a str, room: usize) -> Result<(), &'a str> {
        let free = room.saturating_sub(self.total);
        if self.by_url.get(url).is_some_and(|calls| *calls >= free * URL_MULTIPLE) {
            return Err(url);
        }
        if self.by_host.get(host(url)).is_some_and(|calls| *calls >= free * HOST_MULTIPLE) {
            return Err(host(url));
        }
        self.total += 1;
        *self.by_url.entry(url.into()).or_default() += 1;
        *self.by_host.entry(host(url).into()).or_default() += 1;
        Ok(())
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let Usage { total, by_url, by_host, .. } = &mut *self.shares.usage.lock();
        *total -= 1;
        for (counts, name) in [(by_url, self.url), (by_host, host(self.url))] {
            match counts.get_mut(name) {
                Some(calls) if *calls > 1 => *calls -= 1,
                _ => _ = counts.remove(name),
            }
        }
        self.shares.freed.notify_one();
    }
}

/// A URL without its path. The name of a function or a database stands for itself.
fn host(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(path, _)| &url[..path])
}
