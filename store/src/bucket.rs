//! A key's bucket, and what one shard says about it.
//!
//! No database has the whole map. Each shard has a row for every bucket that it has or had, and that row alone decides
//! whether a transaction there may write: so a stale map costs a retry, and a shard that is down stops no other.

use std::{
    fmt,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Column, Database, Error, Executor, Result, Row, Value, named, sql};

/// One of the 1,024 groups of keys, each of which lives on one shard.
///
/// It is the first two bytes of the SHA-256 of the key's text, as a big-endian number, modulo 1,024. That never changes.
///
/// ```
/// assert_eq!(evenkeel_store::Bucket::of("abc").number(), 0xba78 % 1024);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct Bucket(u16);

impl Bucket {
    /// How many there are.
    pub const COUNT: usize = 1024;

    /// The bucket of a key. A number's key is its decimal text.
    pub fn of(key: impl AsRef<[u8]>) -> Self {
        let digest = Sha256::digest(key.as_ref());
        Self(u16::from_be_bytes([digest[0], digest[1]]) % Self::COUNT as u16)
    }

    /// Every bucket, in order.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator + Clone {
        (0..Self::COUNT as u16).map(Self)
    }

    /// Its number, from 0 to 1,023.
    pub fn number(self) -> i32 {
        self.0.into()
    }

    /// Its place in a list of [`COUNT`](Self::COUNT).
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// These buckets, for `= ANY($1)`.
    pub fn list(buckets: &[Self]) -> Value<'static> {
        Value::list(buckets.iter().copied())
    }

    /// Whether this shard owns all of these distinct buckets. If so, none leaves before the transaction ends.
    pub async fn lock(tx: &mut impl Executor, buckets: &[Self]) -> Result<bool> {
        let owned = sql("SELECT bucket FROM evenkeel_buckets
                         WHERE bucket = ANY($1) AND state = 'owned' ORDER BY bucket {for key share}");
        Ok(owned.bind(Self::list(buckets)).rows(tx).await?.len() == buckets.len())
    }
}

impl TryFrom<i64> for Bucket {
    type Error = Error;

    fn try_from(number: i64) -> Result<Self> {
        let known = u16::try_from(number).ok().filter(|number| usize::from(*number) < Self::COUNT);
        known
            .map(Self)
            .ok_or_else(|| Error::Invalid(format!("{number} is no bucket: they go from 0 to 1023")))
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Bucket> for Value<'_> {
    fn from(bucket: Bucket) -> Self {
        i64::from(bucket.0).into()
    }
}

impl Column<'_> for Bucket {
    fn read(row: &Row, index: usize) -> Result<Option<Self>> {
        i64::read(row, index)?.map(Self::try_from).transpose()
    }
}

/// Where a transaction that was opened for a key runs.
#[derive(Clone, Debug)]
pub struct Route {
    /// The key's bucket.
    pub bucket: Bucket,
    /// Its shard.
    pub database: Database,
}

named! {
    /// How a shard holds a bucket.
    pub enum Tenure {
        /// It reads and writes it.
        Owned = "owned",
        /// It still has all of its rows, and takes no writes while they are copied to the peer.
        Leaving = "leaving",
        /// It has some of its rows from the peer, and nobody may use them yet.
        Arriving = "arriving",
        /// The peer has its rows. Some of its messages may still be here.
        Handing = "handing",
        /// The peer has taken all of it.
        Gone = "gone",
    }
}

impl Tenure {
    /// Whether the bucket is read from this shard.
    pub fn has_rows(self) -> bool {
        matches!(self, Self::Owned | Self::Leaving)
    }
}

/// One shard's row for a bucket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    /// The bucket.
    pub bucket: Bucket,
    /// How the shard holds it.
    pub tenure: Tenure,
    /// The other shard of its latest move.
    pub peer: Option<String>,
}

/// How long a reader has waited for [`Holding::are_whole`].
#[derive(Debug, Default)]
pub struct Settling {
    since: Option<Instant>,
    misfits: u32,
}

impl Holding {
    /// The rows of this shard, in order: all of them, or those for some buckets.
    pub async fn read(on: &mut impl Executor, only: Option<&[Bucket]>) -> Result<Vec<Self>> {
        let rows = sql("SELECT bucket, state, peer FROM evenkeel_buckets WHERE TRUE")
            .and("bucket = ANY(?)", only.map(Bucket::list))
            .push("ORDER BY bucket");
        let holding = |row: &Row| Ok(Self { bucket: row.get(0)?, tenure: row.get(1)?, peer: row.get(2)? });
        rows.rows(on).await?.iter().map(holding).collect()
    }

    /// Whether snapshots of shards, with these rows in them, together show every row of a table once. If not, it waits
    /// a moment before the caller takes new ones, and fails once the `wait` has gone on too long.
    pub async fn are_whole(holdings: &[Self], wait: &mut Settling) -> Result<bool> {
        let Err(error) = Self::ensure_whole(holdings) else { return Ok(true) };
        // A copy takes its time. Anything else is two snapshots on either side of a step, or else it lasts.
        wait.misfits = if matches!(error, Error::Later(_)) { 0 } else { wait.misfits + 1 };
        if wait.misfits > 50
            || wait.since.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(30)
        {
            return Err(error);
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(5..30))).await;
        Ok(false)
    }

    fn ensure_whole(holdings: &[Self]) -> Result<()> {
        let (mut copies, mut taker) = ([0_usize; Bucket::COUNT], [None; Bucket::COUNT]);
        for Self { bucket, tenure, peer } in holdings {
            match tenure {
                Tenure::Owned | Tenure::Leaving => copies[bucket.index()] += 1,
                Tenure::Handing | Tenure::Gone => taker[bucket.index()] = peer.as_deref(),
                Tenure::Arriving => {
                    return Err(Error::Later(format!(
                        "bucket {bucket} is in the middle of a move; `evenkeel shards status` shows it"
                    )));
                }
            }
        }
        Bucket::all().try_for_each(|bucket| match (copies[bucket.index()], taker[bucket.index()]) {
            (0, Some(taker)) => Err(Error::Conflict(format!(
                "bucket {bucket} went to the shard {taker}, and none of those that were read has it: list every shard"
            ))),
            (0 | 1, _) => Ok(()),
            _ => Err(Error::Conflict(format!("bucket {bucket} was found on two shards: list each shard once"))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_of_a_key_never_changes() {
        // The digests begin e3b0, 7347 and 8f43.
        assert_eq!(["", "42", "hi"].map(|key| Bucket::of(key).number()), [944, 839, 835]);
    }

    /// Each snapshot may be from any moment of a move, so every pair of moments is tried.
    #[test]
    fn snapshots_pass_only_if_they_show_a_moving_bucket_once() {
        use Tenure::*;
        let source = [(Owned, 1.0), (Leaving, 1.0), (Handing, 0.0), (Gone, 0.0)];
        let target = [(None, 0.0), (Some(Gone), 0.0), (Some(Arriving), 0.5), (Some(Owned), 1.0)];
        let holding = |tenure| Holding { bucket: Bucket(7), tenure, peer: Some("b".into()) };
        for (from, rows_left) in source {
            for (to, rows_come) in target {
                let seen: Vec<_> = [Some(from), to].into_iter().flatten().map(holding).collect();
                assert_eq!(Holding::ensure_whole(&seen).is_ok(), rows_left + rows_come == 1.0, "{seen:?}");
            }
        }
    }
}
