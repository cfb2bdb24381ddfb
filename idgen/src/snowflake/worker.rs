//! Leasing a worker number, together with a ceiling on time.
//!
//! A worker's row says until when its holder may date ids. The holder issues only below that ceiling, which is
//! committed first, and the next holder starts at it. So the holders of one number never share a millisecond,
//! whatever the clocks do and however long one is paused. The lease only keeps them from taking turns needlessly.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use evenkeel_store::{Database, Error, Lease, Result, Tx, holder_name, sql};
use jiff::Timestamp;
use rand::seq::SliceRandom;

use super::{
    LEASE_PREFIX, Layout, Space,
    issuer::{Clock, Grant},
};

/// One generator's standing in its space.
pub(super) struct Worker {
    space: Space,
    layout: Layout,
    holder: String,
    held: Option<(u16, Lease)>,
}

impl Worker {
    pub(super) fn new(space: Space, layout: Layout) -> Self {
        Self { space, layout, holder: holder_name(), held: None }
    }

    /// Raises the ceiling of the number in hand, or else takes another number.
    pub(super) async fn renew(&mut self, own: Option<Clock>) -> Result<(Clock, Grant)> {
        let reading = read_clock(&self.space.database).await?;
        let clock = own.map_or(reading, |own| own.corrected(reading));
        self.layout.check_time(clock.now())?;
        if let Some(number) = self.held.as_ref().map(|(number, _)| *number)
            && let Some(granted) = self.take(number, clock).await?
        {
            return Ok(granted);
        }
        let (free, term) = (self.free(clock.now()).await?, self.term());
        for (number, _) in free.iter().filter(|(_, ahead)| *ahead <= term) {
            if let Some(granted) = self.take(*number, clock).await? {
                return Ok(granted);
            }
        }
        let (name, workers) = (&self.space.name, 1_u32 << self.layout.worker_bits);
        Err(Error::Unavailable(match free.first() {
            Some((_, ahead)) if *ahead > term => format!(
                "the free worker numbers of the space `{name}` have issued ids up to {}: \
                 the database's clock has gone back, so correct it or wait until then",
                time(clock.now() + ahead)
            ),
            _ => format!(
                "all {workers} worker numbers of the space `{name}` are leased: a dead process's is free after {:?}",
                self.space.lease
            ),
        }))
    }

    /// Gives back the time from `unused` on, and the number.
    pub(super) async fn release(&self, unused: i64) -> Result<()> {
        let Some((number, lease)) = &self.held else { return Ok(()) };
        sql("UPDATE evenkeel_id_workers SET reserved_until = CASE WHEN reserved_from > $4 THEN reserved_from ELSE $4 END
             WHERE space = $1 AND worker = $2 AND holder = $3")
        .bind(&self.space.name)
        .bind(i64::from(*number))
        .bind(&self.holder)
        .bind(time(unused))
        .execute(&mut self.space.database.session().await?)
        .await?;
        lease.release().await
    }

    /// The numbers that are not leased, with how far their ceilings are ahead, the least first.
    async fn free(&self, now: i64) -> Result<Vec<(u16, i64)>> {
        let Space { database, name, .. } = &self.space;
        let holders = Lease::holders(database).await?.into_iter();
        let leased: HashSet<_> =
            holders.filter(|(_, holder)| *holder != self.holder).map(|(lease, _)| lease).collect();
        let rows = sql("SELECT worker, reserved_until FROM evenkeel_id_workers WHERE space = $1").bind(name);
        let mut ahead = HashMap::new();
        for row in rows.rows(&mut database.session().await?).await? {
            ahead.insert(row.get::<i64>(0)?, (row.get::<Timestamp>(1)?.as_millisecond() - now).max(0));
        }
        let mut free: Vec<_> = (0..1 << self.layout.worker_bits)
            .map(|number: i64| (number as u16, ahead.get(&number).copied().unwrap_or(0)))
            .filter(|(number, _)| !leased.contains(&self.lease_name(*number)))
            .collect();
        // So that processes that start together do not all ask for the same.
        free.shuffle(&mut rand::rng());
        free.sort_by_key(|(_, ahead)| *ahead);
        Ok(free)
    }

    async fn take(&mut self, number: u16, clock: Clock) -> Result<Option<(Clock, Grant)>> {
        let Space { database, lease: term, .. } = &self.space;
        let Some(lease) = Lease::acquire(database, &self.lease_name(number), &self.holder, *term).await?
        else {
            return Ok(None);
        };
        let mut session = database.session().await?;
        let mut tx = session.begin().await?;
        lease.check(&mut tx).await?;
        let reserved = self.reserve(&mut tx, number, clock.now()).await?;
        tx.commit().await?;
        let Some(time) = reserved else { return lease.release().await.map(|()| None) };
        self.held = Some((number, lease));
        Ok(Some((clock.at_least(time.start), Grant { worker: number, time })))
    }

    /// `None` if the last holder's ceiling is so far ahead that ids above it would have a wrong time.
    async fn reserve(&self, tx: &mut Tx<'_>, number: u16, now: i64) -> Result<Option<Range<i64>>> {
        let (space, number) = (&self.space.name, i64::from(number));
        let row = sql("SELECT holder, reserved_from, reserved_until FROM evenkeel_id_workers
                       WHERE space = $1 AND worker = $2 {for update}");
        let row = row.bind(space).bind(number).optional(tx).await?;
        let (from, write) = match &row {
            Some(row) => (
                row.get::<Timestamp>(if row.get::<String>(0)? == self.holder { 1 } else { 2 })?
                    .as_millisecond(),
                "UPDATE evenkeel_id_workers SET holder = $3, reserved_from = $4, reserved_until = $5
                 WHERE space = $1 AND worker = $2",
            ),
            None => (
                now,
                "INSERT INTO evenkeel_id_workers (space, worker, holder, reserved_from, reserved_until)
                           VALUES ($1, $2, $3, $4, $5)",
            ),
        };
        if from > now + self.term() {
            return Ok(None);
        }
        // Never lower than before, since ids are being issued under the old ceiling meanwhile.
        let before = row.map(|row| row.get::<Timestamp>(2)).transpose()?.map_or(0, Timestamp::as_millisecond);
        let until = (now.max(from) + self.term()).min(self.layout.end()).max(before);
        sql(write)
            .bind(space)
            .bind(number)
            .bind(&self.holder)
            .bind(time(from))
            .bind(time(until))
            .execute(tx)
            .await?;
        Ok(Some(from..until))
    }

    fn term(&self) -> i64 {
        self.space.lease.as_millis() as i64
    }

    fn lease_name(&self, number: u16) -> String {
        format!("{LEASE_PREFIX}{}:{number}", self.space.name)
    }
}

pub(super) async fn read_clock(database: &Database) -> Result<Clock> {
    let row = sql("SELECT {now}").row(&mut database.session().await?).await?;
    Ok(Clock::showing(row.get::<Timestamp>(0)?.as_microsecond()))
}

fn time(millisecond: i64) -> Timestamp {
    Timestamp::from_millisecond(millisecond).unwrap_or(Timestamp::MAX)
}
