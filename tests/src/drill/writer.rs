//! A site's business service, and the journal in which it notes what it told its customers.
//!
//! It prints the journal, so that this outlives the site, as a payment provider's records would.

use std::time::Duration;

use anyhow::{Context, Result};
use evenkeel_idgen::{Counter, Segments, Snowflakes, Space};
use evenkeel_store::Database;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::{signal::unix::SignalKind, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::chaos::business::{Business, GROUPS};

/// The most messages in a transaction.
const MOST: u64 = 5;

#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    /// An id was given out: its kind, and itself.
    Issued(String, String),
    Acknowledged {
        at: Timestamp,
        messages: Vec<(String, i64)>,
    },
    Failed {
        at: Timestamp,
        error: String,
    },
}

impl Entry {
    fn note(self) {
        println!("{}", serde_json::to_string(&self).expect("it has no map"));
    }

    /// A kill may have cut the last line short.
    pub(super) fn all_in(journal: &str) -> Result<Vec<Self>> {
        let whole = journal.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str(line).with_context(|| format!("a writer printed {line}")))
            .collect()
    }
}

/// Numbers come from the clock, which all sites share and a failover does not set back.
fn first_number(group: u64) -> i64 {
    (Timestamp::now().as_microsecond() * GROUPS as i64 + group as i64) * MOST as i64
}

pub(super) fn written_at(number: i64) -> Timestamp {
    Timestamp::from_microsecond(number / (GROUPS * MOST) as i64).unwrap_or_default()
}

/// Writes from two tasks, through a plain sqlx pool, until SIGTERM.
pub async fn write(url: &str, topic: String) -> Result<()> {
    let mut terminate = tokio::signal::unix::signal(SignalKind::terminate())?;
    let database = Database::from(sqlx::PgPool::connect(url).await?);
    let counter = Counter::new(&database, "receipts");
    let writer = Writer {
        snowflakes: Space::new(&database).snowflakes().await?,
        segments: counter.clone().min_segment(10).segments().await?,
        counter,
        business: Business { database, topic, keys: 1000 },
    };
    let stop = CancellationToken::new();
    let keep_writing = async || {
        let mut random = fastrand::Rng::new();
        while !stop.is_cancelled() {
            if let Err(error) = writer.serve_a_customer(&mut random).await {
                Entry::Failed { at: Timestamp::now(), error: error.to_string() }.note();
            }
            sleep(Duration::from_millis(100)).await;
        }
    };
    let stopping = async {
        terminate.recv().await;
        stop.cancel();
    };
    tokio::join!(keep_writing(), keep_writing(), stopping);
    Ok(())
}

struct Writer {
    business: Business,
    snowflakes: Snowflakes,
    segments: Segments,
    counter: Counter,
}

impl Writer {
    async fn serve_a_customer(&self, random: &mut fastrand::Rng) -> Result<()> {
        let issued = |kind: &str, id: evenkeel_idgen::Id| Entry::Issued(kind.into(), id.to_string()).note();
        // Straight from the counter, as a new generator's first ids are, so that any lost tail has reservations.
        if random.u8(..4) == 0 {
            self.counter.reserve(1).await?.for_each(|id| issued("receipt", id));
        }
        issued("receipt", self.segments.next().await?);
        issued("payment", self.snowflakes.next().await?);
        if let Some(messages) = self.business.transaction(random.u64(1..=MOST), first_number, random).await? {
            Entry::Acknowledged { at: Timestamp::now(), messages }.note();
        }
        Ok(())
    }
}
