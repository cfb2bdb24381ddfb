//! Removing old rows, in steps that no writer waits long for.

use std::time::Instant;

use crate::{Column, Database, Result, Sql, Value};

impl Database {
    /// Takes turns between `find`, which selects some keys, and `remove`, which gets them as its last parameter,
    /// until none is found.
    pub async fn sweep<K>(&self, find: Sql<'_>, remove: Sql<'_>) -> Result<()>
    where
        K: for<'r> Column<'r> + for<'v> Into<Value<'v>>,
    {
        loop {
            let mut session = self.session().await?;
            let keys: Vec<K> = find.clone().column(&mut session).await?;
            if keys.is_empty() {
                return Ok(());
            }
            let started = Instant::now();
            remove.clone().bind(Value::list(keys)).execute(&mut session).await?;
            drop(session);
            // Others get half of the time. SQLite's waiting writers poll for its lock, and would never find it free.
            tokio::time::sleep(started.elapsed()).await;
        }
    }
}
