//! One job in one process, and its due work.

use std::time::Duration;

use evenkeel_compare::Hand;
use evenkeel_store::{Database, Error, NameRule, Result, RetryPolicy, mask::Mask};
use tokio_util::sync::CancellationToken;

use crate::{Changes, Job, book::Chore};

/// For work that is never given up.
pub(crate) const PATIENCE: RetryPolicy = RetryPolicy {
    max_attempts: u32::MAX,
    first_delay: Duration::from_millis(500),
    max_delay: Duration::from_secs(30),
};

#[derive(Clone, Debug)]
pub(crate) struct Worker {
    pub name: String,
    pub job: Job,
    pub database: Database,
    /// Each side's database, for compensations.
    pub targets: [Option<Database>; 2],
    pub mask: Mask,
}

impl Worker {
    pub(crate) fn new(name: &str, job: Job, database: &Database, mask: &Mask) -> Result<Self> {
        NameRule::PLAIN.check("job", name)?;
        let job = job.prepare().map_err(|error| Error::Invalid(format!("the job {name}: {error}")))?;
        let longest = job.compensations.iter().map(|rule| rule.timeout).max().unwrap_or_default();
        let target = |hand| {
            let open = |url| if database.is_at(url) { Ok(database.clone()) } else { Database::open(url) };
            job.feed(hand).database().map(|url| Ok::<_, Error>(open(url)?.for_handlers(longest))).transpose()
        };
        Ok(Self {
            name: name.into(),
            targets: [target(Hand::Left)?, target(Hand::Right)?],
            job,
            database: database.clone(),
            mask: mask.clone(),
        })
    }

    /// Works off one of the job's queues, and adds what that changed to `changes`.
    pub(crate) async fn drain(
        &self,
        chore: Chore,
        changes: &mut Changes,
        stop: &CancellationToken,
    ) -> Result<()> {
        let queue = chore.queue(&self.name);
        while !stop.is_cancelled() {
            let items = queue.claim(&self.database, if chore == Chore::Repair { 50 } else { 1 }).await?;
            let Some(first) = items.first() else { break };
            let work = async {
                match chore {
                    Chore::Run => self.run_when_due(first).await,
                    Chore::Grace => self.end_grace(first, changes, stop).await,
                    Chore::Repair => self.repair(&items, changes).await,
                }
            };
            queue
                .holding(&self.database, &items, Box::pin(work))
                .await
                .map_err(|error| self.conceal(error))?;
        }
        Ok(())
    }
}
