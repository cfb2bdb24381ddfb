//! Polling the log: fast while messages flow, and ever more slowly in a quiet spell.
//! `NOTIFY` would halve writers' commit rate.

use std::time::{Duration, Instant};

use evenkeel_store::{Database, Records, Result};
use tokio::sync::{Notify, mpsc};

use crate::log::{Position, Reader};

const FASTEST: Duration = Duration::from_micros(250);
/// It bounds the delay of the first message after a long quiet.
const SLOWEST: Duration = Duration::from_millis(50);

static COMMITTED: Notify = Notify::const_new();

/// Tells the relays of this process that there is something to read.
pub(crate) fn wake() {
    COMMITTED.notify_waiters();
}

pub(super) struct Page {
    records: Records,
    position: Position,
    /// Whether another follows at once.
    more: bool,
}

/// Adds the pages that follow at once, up to `wanted` in all, and returns them with the position after the last.
pub(super) async fn gather(
    mut page: Page,
    pages: &mut mpsc::Receiver<Page>,
    wanted: usize,
) -> (Vec<Records>, Position) {
    let mut gathered = Vec::new();
    while page.more && gathered.len() + 1 < wanted {
        let Some(next) = pages.recv().await else { break };
        gathered.push(std::mem::replace(&mut page, next).records);
    }
    gathered.push(page.records);
    (gathered, page.position)
}

pub(super) async fn read(database: Database, mut reader: Reader, pages: mpsc::Sender<Page>) -> Result<()> {
    let (mut last_found, mut next_due) = (Instant::now(), Instant::now());
    // Reading only once there is room keeps two pages in memory, and makes the next one as fresh as it can be.
    while let Ok(room) = pages.reserve().await {
        let committed = COMMITTED.notified();
        let (records, more) = reader.read(&mut database.session().await?).await?;
        let found = !records.is_empty();
        // An empty page now and then shows that the pipeline is alive.
        if found || Instant::now() >= next_due {
            room.send(Page { records, position: reader.position().clone(), more });
            next_due = Instant::now() + if more { Duration::ZERO } else { Duration::from_secs(1) };
        }
        if found {
            last_found = Instant::now();
        }
        if !more {
            tokio::select! {
                () = pause((last_found.elapsed() / 20).clamp(FASTEST, SLOWEST)) => {}
                () = committed => {}
            }
        }
    }
    // The receiver goes only with the leader, which reports the outcome.
    std::future::pending().await
}

/// Tokio's timer counts whole milliseconds, and makes one or two of any shorter pause.
async fn pause(length: Duration) {
    if length < Duration::from_millis(1) {
        let _ = tokio::task::spawn_blocking(move || std::thread::sleep(length)).await;
    } else {
        tokio::time::sleep(length).await;
    }
}
