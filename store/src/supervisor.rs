//! Keeping a service running through failures.

use std::time::{Duration, Instant};

use crate::{Cause, Database, Error, Health, Result, RetryPolicy};

/// Waits out the failures of a service that keeps running, and reports them.
#[derive(Debug)]
pub struct Supervisor {
    name: String,
    database: Database,
    health: Health,
    failures: u32,
    last: Option<(String, Instant)>,
}

impl Supervisor {
    const WAITS: RetryPolicy = RetryPolicy {
        max_attempts: u32::MAX,
        first_delay: Duration::from_millis(100),
        max_delay: Duration::from_secs(1),
    };
    /// A failure that goes on is logged again after this long.
    const REPEAT: Duration = Duration::from_secs(30);

    /// Watches over the service of this name.
    pub fn new(name: String, database: &Database, health: &Health) -> Self {
        Self { name, database: database.clone(), health: health.clone(), failures: 0, last: None }
    }

    /// Waits until the database can be reached, and fails if its tables cannot be used.
    pub async fn start(&mut self) -> Result<()> {
        loop {
            match self.database.check().await {
                Err(error) if matches!(error.cause(), Cause::Outage | Cause::Contention) => {
                    self.wait(&error).await
                }
                checked => return checked,
            }
        }
    }

    /// Reports a failure, and waits before the next try.
    pub async fn wait(&mut self, error: &Error) {
        let text = error.to_string();
        self.failures = if self.health.problem().is_none() { 1 } else { self.failures.saturating_add(1) };
        if self.last.as_ref().is_none_or(|(last, at)| *last != text || at.elapsed() > Self::REPEAT) {
            tracing::warn!("{} is waiting and will try again: {text}", self.name);
            self.last = Some((text.clone(), Instant::now()));
        }
        self.health.fail(text);
        self.database.disconnect();
        tokio::time::sleep(Self::WAITS.wait(self.failures)).await;
    }
}
