//! The keys that each side had in recent periods, in four bytes a key.
//!
//! Two keys are taken for one if 42 bits of their hashes agree. That can turn an automatic repair into a proposal, and
//! never the other way round.

use std::{collections::HashMap, time::Duration};

use evenkeel_compare::Hand;
use evenkeel_store::{Executor, Insert, Result, Row, Value, sql};
use jiff::Timestamp;

use crate::{
    Job, Stamp,
    run::spool::{BUCKET_BITS, Spool},
};

/// The bytes of hashes that are written at a time.
const WRITE_BYTES: usize = 4 << 20;

/// How a period was last read.
#[derive(Debug)]
pub(crate) struct ReadPeriod {
    /// It had ended, and its input looked whole.
    pub whole: bool,
    pub read_at: Timestamp,
    pub files: Vec<Stamp>,
}

/// For how long a period's keys are kept.
pub(crate) fn term(job: &Job) -> Duration {
    Duration::from_secs(40 * 86_400).max(4 * job.period.longest())
}

fn bucket(hash: i64) -> i64 {
    hash >> (64 - BUCKET_BITS)
}

fn listed(hash: i64) -> [u8; 4] {
    (hash as u32).to_le_bytes()
}

/// Stores a period's keys. They replace the earlier ones only if this reading is whole.
pub(crate) async fn remember(
    job: &str,
    period: &str,
    read: &ReadPeriod,
    keys: [Option<Spool>; 2],
    on: &mut impl Executor,
) -> Result<()> {
    if read.whole {
        forget(job, period, on).await?;
    }
    Insert::into("evenkeel_read_periods")
        .column("period", [period])
        .constant("job", job)
        .constant("whole", read.whole)
        .constant("read_at", read.read_at)
        .constant("files", serde_json::to_string(&read.files)?)
        .or_replace("job, period")
        .execute(on)
        .await?;
    for (side, spool) in keys.into_iter().enumerate() {
        let Some(mut spool) = spool else { continue };
        while let Some(sheaf) = spool.take(WRITE_BYTES)? {
            let mut buckets = Vec::<(i64, Vec<u8>)>::new();
            for hash in sheaf.bare_hashes() {
                match buckets.last_mut().filter(|(last, _)| *last == bucket(hash)) {
                    Some((_, hashes)) => hashes.extend(listed(hash)),
                    None => buckets.push((bucket(hash), listed(hash).into())),
                }
            }
            // A reading that is not whole adds only the buckets that differ, however often it is repeated.
            let readings = buckets.iter().map(|(_, hashes)| xxhash_rust::xxh3::xxh3_64(hashes).cast_signed());
            Insert::into("evenkeel_read_keys")
                .column("bucket", buckets.iter().map(|(bucket, _)| *bucket))
                .constant("job", job)
                .constant("period", period)
                .constant("side", side)
                .column("reading", readings)
                .column("hashes", buckets.iter().map(|(_, hashes)| &hashes[..]))
                .if_absent()
                .execute(on)
                .await?;
        }
    }
    Ok(())
}

/// The periods that are remembered, by name.
pub(crate) async fn periods(job: &str, on: &mut impl Executor) -> Result<HashMap<String, ReadPeriod>> {
    let select = sql("SELECT period, whole, read_at, files FROM evenkeel_read_periods WHERE job = $1");
    let read = |row: &Row| {
        Ok((row.get(0)?, ReadPeriod { whole: row.get(1)?, read_at: row.get(2)?, files: row.json(3)? }))
    };
    select.bind(job).rows(on).await?.iter().map(read).collect()
}

/// For each of these hashes that is remembered, the periods and sides that had it.
pub(super) async fn find(
    job: &str,
    hashes: &[i64],
    on: &mut impl Executor,
) -> Result<HashMap<i64, Vec<(String, Hand)>>> {
    let mut wanted = HashMap::<i64, Vec<([u8; 4], i64)>>::new();
    for hash in hashes {
        wanted.entry(bucket(*hash)).or_default().push((listed(*hash), *hash));
    }
    wanted.values_mut().for_each(|hashes| hashes.sort_unstable());
    let select = sql(
        "SELECT bucket, period, side, hashes FROM evenkeel_read_keys WHERE job = $1 AND bucket = ANY($2)",
    );
    let select = select.bind(job).bind(Value::list(wanted.keys().copied())).patient();
    let mut found = HashMap::<i64, Vec<_>>::new();
    let search = |row: Row| {
        let (wanted, hand) = (&wanted[&row.get(0)?], Hand::BOTH[usize::from(row.get::<bool>(2)?)]);
        for stored in row.get::<&[u8]>(3)?.as_chunks().0 {
            let first = wanted.partition_point(|(listed, _)| listed < stored);
            for (_, hash) in wanted[first..].iter().take_while(|(listed, _)| listed == stored) {
                found.entry(*hash).or_default().push((row.get(1)?, hand));
            }
        }
        Ok(())
    };
    select.for_each(on, search).await?;
    Ok(found)
}

pub(crate) async fn forget_all(job: &str, on: &mut impl Executor) -> Result<()> {
    for period in periods(job, on).await?.keys() {
        forget(job, period, on).await?;
    }
    Ok(())
}

/// The periods that were read too long ago to be kept.
pub(crate) async fn expired(name: &str, job: &Job, on: &mut impl Executor) -> Result<Vec<String>> {
    let old = sql("SELECT period FROM evenkeel_read_periods WHERE job = $1 AND read_at < {now + $2}");
    old.bind(name).bind(Value::ago(term(job))).column(on).await
}

pub(crate) async fn forget(job: &str, period: &str, on: &mut impl Executor) -> Result<()> {
    for table in ["evenkeel_read_periods", "evenkeel_read_keys"] {
        let remove = sql(format!("DELETE FROM {table} WHERE job = $1 AND period = $2"));
        remove.bind(job).bind(period).patient().execute(on).await?;
    }
    Ok(())
}
