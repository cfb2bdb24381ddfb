//! Who owns a partition, and how far it is finished. The consumer's own database decides both.
//!
//! Taking a partition raises its epoch, and every transaction checks the epoch under a lock before it commits, so
//! a former owner that wakes from a pause commits nothing. The offset is stored beside the effects, so a database
//! that is restored to an earlier point reads again what it lost.

use std::{
    collections::{BTreeSet, HashMap},
    sync::atomic::{AtomicI64, Ordering},
    time::{Duration, Instant},
};

use evenkeel_store::{Error, Insert, Result, Tx, Value, sql};
use parking_lot::Mutex;

use crate::{consumer::Setup, lanes::LOCAL, registration};

/// After this many crashes with no progress in between, a message may be what kills the process.
const SUSPICIOUS_STARTS: i64 = 2;
/// For this long after the first message of such a partition, each is stored before it runs.
const CAREFUL_FOR: Duration = Duration::from_secs(3);
/// Running this long without a crash clears the count, also with nothing to read.
const PROVEN_AFTER: Duration = Duration::from_secs(10);
const NO_OFFSET: i64 = -1;

/// The partitions that this instance owns.
pub(crate) struct Partitions {
    consumer: String,
    all: Vec<Partition>,
    since: Instant,
}

struct Partition {
    name: String,
    epoch: i64,
    saved: AtomicI64,
    progress: Mutex<Progress>,
}

struct Progress {
    unfinished: BTreeSet<i64>,
    next: i64,
    /// The highest of Kafka's timestamps so far.
    latest_stamp: i64,
    /// Set while messages come out of their offsets' order, so that the stored offset must stay.
    pinned: bool,
    unclean_starts: i64,
    /// Set while messages are stored before they run, with the arrival of the first.
    careful: Option<Option<Instant>>,
}

impl Partitions {
    /// Fences out the former owners. Also returns the partitions whose owner never let go.
    pub(crate) async fn take_over(
        tx: &mut Tx<'_>,
        setup: &Setup,
        names: &[String],
    ) -> Result<(Self, Vec<String>)> {
        registration::admit(tx, setup, names).await?;
        let consumer = &setup.name;
        Insert::into("evenkeel_offsets")
            .constant("consumer", consumer)
            .column("part", names)
            .if_absent()
            .execute(tx)
            .await?;
        let select =
            sql("SELECT part, epoch, next_offset, unclean_starts, holder, latest_stamp FROM evenkeel_offsets
                          WHERE consumer = $1 AND part = ANY($2) ORDER BY part {for update}");
        let (mut found, mut crashed) = (HashMap::new(), Vec::new());
        for row in select.bind(consumer).bind(Value::list(names)).rows(tx).await? {
            let name: String = row.get(0)?;
            let unclean = row.get::<Option<String>>(4)?.is_some_and(|holder| holder != setup.holder);
            crashed.extend(unclean.then(|| name.clone()));
            let next = row.get::<Option<i64>>(2)?.unwrap_or(NO_OFFSET);
            let unclean_starts = row.get::<i64>(3)? + i64::from(unclean);
            let careful = (unclean_starts >= SUSPICIOUS_STARTS).then_some(None);
            let progress = Mutex::new(Progress {
                unfinished: BTreeSet::new(),
                next,
                latest_stamp: row.get(5)?,
                pinned: false,
                unclean_starts,
                careful,
            });
            found.insert(
                name.clone(),
                Partition { name, epoch: row.get::<i64>(1)? + 1, saved: next.into(), progress },
            );
        }
        // A renaming may have ended while the rows were waited for.
        registration::admit(tx, setup, names).await?;
        sql("UPDATE evenkeel_offsets
             SET epoch = epoch + 1, unclean_starts = unclean_starts + CASE WHEN holder <> $3 THEN 1 ELSE 0 END, holder = $3,
                 final_offset = NULL
             WHERE consumer = $1 AND part = ANY($2)")
        .bind(consumer)
        .bind(Value::list(names))
        .bind(&setup.holder)
        .execute(tx)
        .await?;
        let all =
            names.iter().map(|name| found.remove(name).ok_or_else(|| fenced(name))).collect::<Result<_>>()?;
        Ok((Self { consumer: consumer.clone(), all, since: Instant::now() }, crashed))
    }

    pub(crate) fn name(&self, part: usize) -> &str {
        &self.all[part].name
    }

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.all.iter().position(|partition| partition.name == name)
    }

    /// The stored offset of the first message that is not finished.
    pub(crate) fn saved(&self, part: usize) -> Option<i64> {
        Some(self.all[part].saved.load(Ordering::Acquire)).filter(|offset| *offset != NO_OFFSET)
    }

    /// Keeps the stored offset where it is for the rest of this run.
    #[cfg(feature = "kafka")]
    pub(crate) fn pin(&self, part: usize) {
        self.all[part].progress.lock().pinned = true;
    }

    /// Whether every message before `end` has arrived and is finished.
    #[cfg(feature = "kafka")]
    pub(crate) fn has_finished(&self, part: usize, end: i64) -> bool {
        let progress = self.all[part].progress.lock();
        progress.next >= end && progress.unfinished.is_empty()
    }

    /// Passes offsets that hold no message, such as a transaction's markers, once all before them have arrived.
    #[cfg(feature = "kafka")]
    pub(crate) fn skip(&self, part: usize, offsets: std::ops::Range<i64>) {
        let mut progress = self.all[part].progress.lock();
        if offsets.contains(&progress.next) {
            progress.next = offsets.end;
        }
    }

    /// Notes a message's arrival. Returns whether to store it before it runs, so that a crash can be traced to it.
    pub(crate) fn arrive(&self, part: usize, offset: i64, stamp: i64) -> bool {
        let mut progress = self.all[part].progress.lock();
        progress.unfinished.insert(offset);
        (progress.next, progress.latest_stamp) = (offset + 1, progress.latest_stamp.max(stamp));
        progress
            .careful
            .as_mut()
            .is_some_and(|first| first.get_or_insert_with(Instant::now).elapsed() < CAREFUL_FOR)
    }

    pub(crate) fn finish(&self, part: usize, offset: i64) {
        self.all[part].progress.lock().unfinished.remove(&offset);
    }

    pub(crate) fn is_finished_from(&self, part: usize, first: i64) -> bool {
        self.all[part].progress.lock().unfinished.last().is_none_or(|last| *last < first)
    }

    pub(crate) fn unfinished_from(&self, part: usize, first: i64) -> Vec<i64> {
        self.all[part].progress.lock().unfinished.range(first..).copied().collect()
    }

    /// Fails unless these partitions are still ours and the database has lost nothing.
    /// They then stay ours until the transaction ends.
    pub(crate) async fn check(
        &self,
        tx: &mut Tx<'_>,
        parts: &BTreeSet<usize>,
        saved_before: &[i64],
    ) -> Result<()> {
        let rows = sql("SELECT part, epoch, next_offset FROM evenkeel_offsets
                        WHERE consumer = $1 AND part = ANY($2) ORDER BY part {for key share}")
        .bind(&self.consumer)
        .bind(Value::list(parts.iter().map(|part| self.name(*part))))
        .rows(tx)
        .await?;
        let mut stored = HashMap::new();
        for row in &rows {
            stored.insert(
                row.get::<&[u8]>(0)?,
                (row.get::<i64>(1)?, row.get::<Option<i64>>(2)?.unwrap_or(NO_OFFSET)),
            );
        }
        for (part, saved) in parts.iter().zip(saved_before) {
            let Partition { name, epoch, .. } = &self.all[*part];
            if !stored.get(name.as_bytes()).is_some_and(|stored| stored.0 == *epoch && stored.1 >= *saved) {
                return Err(fenced(name));
            }
        }
        Ok(())
    }

    /// The offsets for [`check`](Self::check), to be read before its transaction takes a snapshot.
    pub(crate) fn saved_now(&self, parts: &BTreeSet<usize>) -> Vec<i64> {
        parts.iter().map(|part| self.saved(*part).unwrap_or(NO_OFFSET)).collect()
    }

    /// [`check`](Self::check) for every partition, in a READ COMMITTED transaction.
    pub(crate) async fn check_all(&self, tx: &mut Tx<'_>) -> Result<()> {
        let parts = (0..self.all.len()).collect();
        self.check(tx, &parts, &self.saved_now(&parts)).await
    }

    /// Stores the offsets that have moved. With `release`, it also records that the partitions were let go cleanly.
    pub(crate) async fn save(&self, setup: &Setup, release: bool) -> Result<()> {
        if !release {
            registration::beat(setup).await?;
        }
        let proven = release || self.since.elapsed() > PROVEN_AFTER;
        let mut changed = Vec::new();
        for partition in &self.all {
            let (progress, saved) = (partition.progress.lock(), partition.saved.load(Ordering::Acquire));
            let reached = progress.unfinished.first().copied().unwrap_or(progress.next);
            let offset = if progress.pinned { saved } else { reached };
            if release || offset != saved || (proven && progress.unclean_starts > 0) {
                // The first offset of all is where reading began, and no progress.
                let progressed = offset != saved && saved != NO_OFFSET;
                changed.push((
                    partition,
                    saved,
                    offset,
                    if proven || progressed { 0 } else { progress.unclean_starts },
                ));
            }
        }
        if changed.is_empty() {
            return Ok(());
        }
        // The order in which `check` locks them.
        changed.sort_by_key(|(partition, ..)| &partition.name);
        let mut session = setup.database.session().await?;
        let mut tx = session.begin().await?;
        for (partition, saved, offset, unclean_starts) in &changed {
            let update = sql("UPDATE evenkeel_offsets SET next_offset = nullif($5, -1), unclean_starts = $6, holder = $7,
                                  latest_stamp = $8
                              WHERE consumer = $1 AND part = $2 AND epoch = $3 AND coalesce(next_offset, -1) >= $4")
            .bind(&self.consumer)
            .bind(&partition.name)
            .bind(partition.epoch)
            .bind(*saved)
            .bind(*offset)
            .bind(*unclean_starts)
            .bind((!release).then_some(&setup.holder)).bind(partition.progress.lock().latest_stamp);
            if update.execute(&mut tx).await? != 1 {
                return Err(fenced(&partition.name));
            }
        }
        tx.commit().await?;
        for (partition, _, offset, unclean_starts) in changed {
            partition.saved.store(offset, Ordering::Release);
            partition.progress.lock().unclean_starts = unclean_starts;
        }
        Ok(())
    }
}

/// The topic and the number in a partition's name, unless it is a local one.
pub(crate) fn on_kafka(part: &str) -> Option<(&str, i32)> {
    let (topic, number) = part.rsplit_once('/').filter(|_| !part.starts_with(LOCAL))?;
    Some((topic, number.parse().ok()?))
}

fn fenced(partition: &str) -> Error {
    Error::Fenced(format!("another instance has taken {partition} over, or the database went back in time"))
}
