//! Copying SQLite's write-ahead log into the file, without making callers wait for it.
//!
//! SQLite does that inside a commit, and it takes longer the larger the backlog's index is. So another connection
//! copies nearly all, and the writer only what came meanwhile. That last part is what lets the log start over.

use std::time::{Duration, Instant};

use evenkeel_store::{Database, Result, Session, sql};
use tokio_util::task::AbortOnDropHandle;

/// The pages at which SQLite steps in after all, since writes outrun the copying.
pub(super) const BACKSTOP: &str = "16384";
const GAP: Duration = Duration::from_secs(1);
/// Each copies what was written during the one before, and so is shorter.
const PASSES: usize = 3;

pub(super) struct Checkpoints {
    database: Database,
    finished: Instant,
    copying: Option<AbortOnDropHandle<Result<()>>>,
}

impl Checkpoints {
    pub(super) fn new(database: Database) -> Self {
        Self { database, finished: Instant::now(), copying: None }
    }

    /// Call it between commits. A failure loses nothing, since the log keeps what was not copied.
    pub(super) async fn advance(&mut self, writer: &mut Session) {
        if self.copying.take_if(|copying| copying.is_finished()).is_some() {
            if let Err(error) = checkpoint(writer).await {
                tracing::warn!("a buffer could not checkpoint its file, and will try again: {error}");
            }
            self.finished = Instant::now();
        } else if self.copying.is_none() && self.finished.elapsed() > GAP {
            self.copying = Some(AbortOnDropHandle::new(tokio::spawn(copy(self.database.clone()))));
        }
    }
}

async fn copy(database: Database) -> Result<()> {
    let mut session = database.session().await?;
    for _ in 0..PASSES {
        checkpoint(&mut session).await?;
    }
    Ok(())
}

async fn checkpoint(session: &mut Session) -> Result<()> {
    sql("PRAGMA wal_checkpoint(PASSIVE)").script(session).await
}
