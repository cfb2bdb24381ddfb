//! Taking the messages that were set aside to their bucket's new shard.
//!
//! On the way they are *detached*: their `side` is one that no relay, consumer or person looks at, and all else about
//! them stays. They arrive with places below all others, so they run before what the new shard holds of their keys.

use super::{Side, by_key, copies_under, read};
use crate::{Bucket, Insert, Record, Result, Row, Session, Sql, Tx, Value, sql};

const PAGE_ROWS: usize = 1000;
const PAGE_BYTES: i64 = 4 << 20;

/// The messages of some buckets that the relays, or the consumers that span shards, have set aside.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// Whose.
    pub side: Side,
    /// The buckets.
    pub buckets: &'a [Bucket],
}

impl Transfer<'_> {
    fn detached(&self) -> &'static str {
        match self.side {
            Side::Relay => "relay, moving",
            Side::Consumer => "consumer, moving",
        }
    }

    /// `$1` is the buckets, `$2` the side, and `$3` the side of those that are detached.
    fn statement(&self, text: String) -> Sql<'static> {
        sql(text).bind(Bucket::list(self.buckets)).bind(self.side.name()).bind(self.detached())
    }

    /// Detaches those that wait for their time.
    pub async fn detach_scheduled(&self, tx: &mut Tx<'_>) -> Result<u64> {
        let update =
            "UPDATE evenkeel_held SET side = $3 WHERE bucket = ANY($1) AND side = $2 AND state = 'scheduled'";
        self.statement(update.into()).patient().execute(tx).await
    }

    /// Detaches the held keys, and says whether it got them all. A key that a relay is sending must be asked for again.
    /// A consumer's claim is no obstacle: its attempt cannot commit in a bucket that is leaving.
    pub async fn detach_held(&self, tx: &mut Tx<'_>) -> Result<bool> {
        let (owners, free) = match self.side {
            Side::Relay => ("TRUE", "claimed = 0"),
            Side::Consumer => ("owner IN (SELECT name FROM evenkeel_consumers WHERE sharded = 1)", "TRUE"),
        };
        let waiting = format!(
            "bucket = ANY($1) AND side = $2 AND state IN ('held', 'retrying', 'parked') AND {owners}"
        );
        let keys = format!("side = $2 AND key_hash IN (SELECT key_hash FROM evenkeel_held WHERE {waiting})");
        let take = format!("UPDATE evenkeel_held_keys SET side = $3 WHERE {keys} AND {free}");
        self.statement(take).patient().execute(tx).await?;
        let left = format!("SELECT 1 FROM evenkeel_held_keys WHERE {keys} AND side <> $3 LIMIT 1");
        if self.statement(left).optional(tx).await?.is_some() {
            return Ok(false);
        }
        self.statement(format!("UPDATE evenkeel_held SET side = $3 WHERE {waiting}"))
            .patient()
            .execute(tx)
            .await?;
        Ok(true)
    }

    /// Copies the detached messages to another shard, where they are detached too.
    pub async fn copy(&self, from: &mut Session, to: &mut Tx<'_>) -> Result<()> {
        let lowest: Option<i64> = sql("SELECT min(place) FROM evenkeel_held").row(to).await?.get(0)?;
        let (mut before, mut next_place) = (i64::MAX, lowest.unwrap_or(0).min(0) - 1);
        loop {
            let page = sql(format!(
                "SELECT h.place, size, h.owner, h.key_hash, part, state, h.due_at, attempts, error, history
                 FROM evenkeel_held h LEFT JOIN evenkeel_held_keys k ON k.key_hash = h.key_hash
                 WHERE bucket = ANY($1) AND h.side = $2 AND h.place < $3 ORDER BY h.place DESC LIMIT {PAGE_ROWS}"
            ));
            let page = page.bind(Bucket::list(self.buckets)).bind(self.detached()).bind(before);
            let (mut rows, mut bytes) = (Vec::new(), 0);
            for row in page.patient().rows(from).await? {
                if bytes <= PAGE_BYTES {
                    bytes += row.get::<i64>(1)?;
                    rows.push(row);
                }
            }
            let Some(last) = rows.last() else { return Ok(()) };
            before = last.get(0)?;
            for run in rows.chunk_by(|a, b| a.get::<&[u8]>(2).ok() == b.get::<&[u8]>(2).ok()) {
                self.copy_run(run, next_place, from, to).await?;
                next_place -= run.len() as i64;
            }
        }
    }

    /// The rows are one owner's, newest first.
    async fn copy_run(&self, rows: &[Row], highest: i64, from: &mut Session, to: &mut Tx<'_>) -> Result<()> {
        fn column<T: for<'r> crate::Column<'r>>(rows: &[Row], index: usize) -> Result<Vec<T>> {
            rows.iter().map(|row| row.get(index)).collect()
        }
        let (owner, contents) = (rows[0].get::<String>(2)?, read(from, &column(rows, 0)?).await?);
        let places = (0..rows.len() as i64).map(|index| highest - index);
        // A relay's messages are listed by their number in the log, and the old one would name another message here.
        let renumbered =
            |(record, place)| Record { seq: (self.side == Side::Relay).then_some(place), ..record };
        let records: Vec<_> = contents.iter().zip(places.clone()).map(renumbered).collect();
        let hashes = column::<Option<i64>>(rows, 3)?;
        copies_under(self.detached(), self.side, &owner, &records)
            .column("place", places)
            .column("key_hash", hashes.clone())
            .column("state", column::<String>(rows, 5)?)
            .column("due_at", column::<Option<jiff::Timestamp>>(rows, 6)?)
            .column("attempts", column::<i64>(rows, 7)?)
            .column("error", column::<Option<String>>(rows, 8)?)
            .column("history", column::<Option<String>>(rows, 9)?)
            .execute(to)
            .await?;
        let keys = hashes.into_iter().zip(column::<Option<String>>(rows, 4)?);
        let (hashes, parts): (Vec<_>, Vec<_>) = keys.filter_map(|(hash, part)| hash.zip(part)).unzip();
        let keys =
            Insert::into("evenkeel_held_keys").constant("side", self.detached()).constant("owner", &owner);
        keys.column("key_hash", hashes).column("part", parts).if_absent().execute(to).await.map(drop)
    }

    /// Gives the detached messages to this shard's relays or consumers, and counts them. It also starts the keys that a
    /// relay has held for their arrival.
    pub async fn attach(&self, tx: &mut Tx<'_>) -> Result<u64> {
        let sides = if self.side == Side::Relay { "$2, $3" } else { "$3" };
        let of_key =
            format!("FROM evenkeel_held h {} WHERE h.key_hash = evenkeel_held_keys.key_hash", by_key(tx));
        let wake = format!(
            "UPDATE evenkeel_held_keys
             SET side = $2, due_at = CASE WHEN (SELECT 1 {of_key} AND h.state = 'parked' LIMIT 1) IS NULL
                 THEN coalesce((SELECT min(h.due_at) {of_key} AND h.state = 'retrying'), {{now}}) END
             WHERE key_hash IN (SELECT key_hash FROM evenkeel_held WHERE bucket = ANY($1) AND side IN ({sides}))"
        );
        self.statement(wake).patient().execute(tx).await?;
        let update = "UPDATE evenkeel_held SET side = $2 WHERE bucket = ANY($1) AND side = $3";
        self.statement(update.into()).patient().execute(tx).await
    }

    /// Gives up the detached messages, which another shard has.
    pub async fn forget(&self, tx: &mut Tx<'_>) -> Result<()> {
        let ours = "bucket = ANY($1) AND side = $3 AND side <> $2";
        let keys = format!("key_hash IN (SELECT key_hash FROM evenkeel_held WHERE {ours})");
        let statements = match self.side {
            // Only the relay may remove a key, since it may be adding to it. The rows stay as long as the log has the
            // originals, which would otherwise pass for published.
            Side::Relay => [
                format!("UPDATE evenkeel_held_keys SET side = $2, due_at = {{now}} WHERE {keys}"),
                format!(
                    "UPDATE evenkeel_held SET side = $2, state = 'appended', payload = NULL, due_at = {{now}} WHERE {ours}"
                ),
            ],
            Side::Consumer => [
                format!("DELETE FROM evenkeel_held_keys WHERE {keys}"),
                format!("DELETE FROM evenkeel_held WHERE {ours}"),
            ],
        };
        for statement in statements {
            self.statement(statement).patient().execute(tx).await?;
        }
        Ok(())
    }
}

impl super::HeldKeys {
    /// Keeps these held keys from running until [`Transfer::attach`] starts them.
    pub async fn suspend(&self, tx: &mut Tx<'_>, keys: Vec<super::KeyHash>) -> Result<()> {
        if !keys.is_empty() {
            let update = sql("UPDATE evenkeel_held_keys SET due_at = NULL WHERE key_hash = ANY($1)");
            update.bind(Value::list(keys)).execute(tx).await?;
        }
        Ok(())
    }
}
