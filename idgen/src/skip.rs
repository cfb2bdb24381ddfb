//! Passing over the ids that a database has forgotten reserving.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_store::{Database, Error, Insert, Result, now, sql};
use jiff::Timestamp;

use crate::{Id, Space, snowflake::DEFAULT_LEASE};

/// What a worker's row names once it is skipped. Its former holder then starts above the ceiling like any other.
const NOBODY: &str = "skipped";

/// Keeps ids from being issued twice after a restore, or a failover to an asynchronous replica.
///
/// Run it once the former primary has stopped, and before any generator reaches the new one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Skip {
    database: Database,
    by: u64,
    lease: Duration,
}

/// Where ids go on after a [`Skip`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Each counter's next id.
    pub counters: BTreeMap<String, Id>,
    /// The spaces of time-based ids.
    pub spaces: Vec<String>,
    /// The earliest time in their next ids.
    pub time: Timestamp,
}

impl Skip {
    /// How far counters move by default: 500 of the largest reservations that a generator makes.
    pub const BY: u64 = 1_000_000_000_000;

    /// For every counter and space of this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into(), by: Self::BY, lease: DEFAULT_LEASE }
    }

    /// How far counters move. It must exceed what any of them gave out in the time that was lost.
    pub fn by(self, ids: u64) -> Self {
        Self { by: ids, ..self }
    }

    /// The longest [`Space::lease`] in use, for which a generator may go on under a forgotten reservation.
    pub fn lease(self, term: Duration) -> Self {
        Self { lease: term, ..self }
    }

    /// Moves them all, or none. Running it again only widens the gap.
    pub async fn run(&self) -> Result<Skipped> {
        let Self { database, by, lease } = self;
        let mut session = database.session().await?;
        let spaces: Vec<String> =
            sql("SELECT name FROM evenkeel_id_spaces ORDER BY name").column(&mut session).await?;
        let time = now(&mut session).await?.checked_add(*lease);
        let time = time.map_err(|_| Error::Invalid(format!("a lease of {lease:?} is too long")))?;

        let mut tx = session.begin().await?;
        let mut counters = BTreeMap::new();
        let stored = sql("SELECT name, next_id FROM evenkeel_id_counters ORDER BY name {for update}");
        for row in stored.rows(&mut tx).await? {
            let (name, next): (String, i64) = (row.get(0)?, row.get(1)?);
            let next = next.checked_add_unsigned(*by).ok_or_else(|| {
                Error::Invalid(format!("the counter `{name}` is at {next}, and has no room to skip {by}"))
            })?;
            let update = sql("UPDATE evenkeel_id_counters SET next_id = $2 WHERE name = $1");
            update.bind(&name).bind(next).execute(&mut tx).await?;
            counters.insert(name, Id(next));
        }
        // A number with no row may have been leased in the time that was lost.
        for space in &spaces {
            let layout = Space::new(database).named(space).current_layout().await?;
            Insert::into("evenkeel_id_workers")
                .constant("space", space)
                .column("worker", 0..1_i64 << layout.worker_bits)
                .constant("holder", NOBODY)
                .constant("reserved_from", time)
                .constant("reserved_until", time)
                .if_absent()
                .execute(&mut tx)
                .await?;
        }
        sql(
            "UPDATE evenkeel_id_workers
             SET holder = $1, reserved_until = CASE WHEN reserved_until > $2 THEN reserved_until ELSE $2 END",
        )
        .bind(NOBODY)
        .bind(time)
        .execute(&mut tx)
        .await?;
        tx.commit().await?;
        Ok(Skipped { counters, spaces, time })
    }
}
