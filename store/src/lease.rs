//! Leases: at most one instance does a job at a time.
//!
//! A lease is a row with a holder, an epoch and an expiry on database time. Taking it raises the epoch.
//! Two rules make it safe when a holder is paused and wakes after its successor has started:
//!
//! - Every transaction made under the lease calls [`Lease::check`], which locks the row at the holder's epoch.
//!   A successor must wait for that transaction, and none can commit after the successor has begun.
//! - The holder counts the term from before it asked, on its own clock, and stops at nine tenths of it.
//!
//! Session locks would be simpler, but do not survive a transaction pooler.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{Cause, Database, Error, Result, Tx, sql};

/// A name for one instance of a service, unlike that of any other.
pub fn holder_name() -> String {
    let host = whoami::hostname().unwrap_or_else(|_| "process".into());
    // `RandomState` is seeded by the system, so containers that start alike still differ.
    let unique = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
    format!("{host:.100}/{}/{unique:016x}", std::process::id())
}

/// A lease that this instance holds.
#[derive(Debug)]
pub struct Lease {
    database: Database,
    name: String,
    epoch: i64,
    term: Duration,
    renewed: Mutex<Instant>,
}

impl Lease {
    /// Takes the lease if it is free, has expired, or is this holder's already.
    pub async fn acquire(
        database: &Database,
        name: &str,
        holder: &str,
        term: Duration,
    ) -> Result<Option<Self>> {
        let asked = Instant::now();
        let mut session = database.session().await?;
        // Those who wait only read, so they take no lock from the holder.
        let taken =
            sql("SELECT 1 FROM evenkeel_leases WHERE name = $1 AND holder <> $2 AND expires_at > {now}");
        if taken.bind(name).bind(holder).optional(&mut session).await?.is_some() {
            return Ok(None);
        }
        let mut tx = session.begin().await?;
        sql("INSERT {ignore} INTO evenkeel_leases (name, holder, epoch, expires_at)
             VALUES ($1, $2, 0, {now}) {if absent}")
        .bind(name)
        .bind(holder)
        .execute(&mut tx)
        .await?;
        let won = sql("UPDATE evenkeel_leases SET epoch = epoch + 1, holder = $2, expires_at = {now + $3}
                       WHERE name = $1 AND (holder = $2 OR expires_at <= {now})")
        .bind(name)
        .bind(holder)
        .bind(term)
        .execute(&mut tx)
        .await?;
        let epoch =
            sql("SELECT epoch FROM evenkeel_leases WHERE name = $1").bind(name).row(&mut tx).await?.get(0)?;
        tx.commit().await?;
        let renewed = Mutex::new(asked);
        Ok((won == 1).then(|| Self { database: database.clone(), name: name.into(), epoch, term, renewed }))
    }

    /// The leases that are held now, each with its holder.
    pub async fn holders(database: &Database) -> Result<Vec<(String, String)>> {
        let held = sql("SELECT name, holder FROM evenkeel_leases WHERE expires_at > {now} ORDER BY name");
        let rows = held.rows(&mut database.session().await?).await?;
        rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
    }

    /// Keeps renewing the lease. It ends only when the lease can no longer be trusted, with the reason.
    pub async fn keep(&self) -> Error {
        loop {
            sleep(self.term / 5).await;
            let asked = Instant::now();
            match timeout_at(self.trusted_until(), self.expire_in(self.term, 0)).await {
                Ok(Ok(())) => *self.renewed.lock() = asked,
                Ok(Err(error)) if error.cause() == Cause::Contention => {}
                Ok(Err(error)) => return error,
                Err(_) => return self.lost(),
            }
        }
    }

    /// Fails if the term is nearly over. Call it before an action that the database cannot fence.
    pub fn trust(&self) -> Result<()> {
        if Instant::now() < self.trusted_until() { Ok(()) } else { Err(self.lost()) }
    }

    /// Fails if the lease has changed hands, and otherwise keeps it from doing so until the transaction ends.
    pub async fn check(&self, tx: &mut Tx<'_>) -> Result<()> {
        let row = sql("SELECT 1 FROM evenkeel_leases WHERE name = $1 AND epoch = $2 {for share}");
        row.bind(&self.name).bind(self.epoch).optional(tx).await?.map(drop).ok_or_else(|| self.lost())
    }

    /// Lets another instance take over at once.
    pub async fn release(&self) -> Result<()> {
        // In a new epoch, or a renewal that was cancelled on its way could still arrive and take the lease back.
        self.expire_in(Duration::ZERO, 1).await
    }

    async fn expire_in(&self, term: Duration, epochs: i64) -> Result<()> {
        let renewal = sql(
            "UPDATE evenkeel_leases SET expires_at = {now + $3}, epoch = epoch + $4 WHERE name = $1 AND epoch = $2",
        );
        let mut session = self.database.urgent_session().await?;
        let held =
            renewal.bind(&self.name).bind(self.epoch).bind(term).bind(epochs).execute(&mut session).await?
                == 1;
        if held { Ok(()) } else { Err(self.lost()) }
    }

    fn trusted_until(&self) -> Instant {
        *self.renewed.lock() + self.term.mul_f64(0.9)
    }

    fn lost(&self) -> Error {
        Error::Fenced(format!("the lease `{}` ran out or was taken over", self.name))
    }
}
