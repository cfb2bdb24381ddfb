//! One shard of a move, under its lease.

use std::time::Duration;

use evenkeel_store::{
    Bucket, Database, Dialect, Error, Lease, Result, Session, Tenure, Tx, holder_name, sql,
};
use serde::{Serialize, de::DeserializeOwned};

use super::Mover;
use crate::{Shard, node};

pub(super) const LEASE: &str = "shards:move";

pub(super) struct End<'a> {
    pub(super) shard: &'a Shard,
    /// With connections of its own, since on MySQL they keep our settings.
    pub(super) database: Database,
    lease: Lease,
    patience: Duration,
}

impl<'a> End<'a> {
    /// `None` while another mover has the lease.
    pub(super) async fn take(mover: &'a Mover, name: &str) -> Result<Option<Self>> {
        let shard = mover.shards.get(name)?;
        let take = async {
            shard.check().await?;
            let lease = Lease::acquire(&shard.database, LEASE, &holder_name(), mover.lease).await?;
            let database = node::open(&shard.node.url, shard.database.schema())?;
            Ok(lease.map(|lease| Self { shard, database, lease, patience: mover.patience }))
        };
        take.await.map_err(|error| shard.blame(error))
    }

    pub(super) fn name(&self) -> &'a str {
        &self.shard.name
    }

    pub(super) async fn keep(&self) -> Error {
        self.shard.blame(self.lease.keep().await)
    }

    /// If this fails, the lease runs out by itself.
    pub(super) async fn release(&self) {
        let _ = tokio::time::timeout(Duration::from_secs(1), self.lease.release()).await;
    }

    pub(super) async fn session(&self) -> Result<Session> {
        self.database.session().await
    }

    /// A transaction that waits only so long for a lock, and fails where a policy would hide rows from it.
    pub(super) async fn begin<'s>(&self, session: &'s mut Session) -> Result<Tx<'s>> {
        let mut tx = session.begin().await?;
        let limit = self.database.dialect().lock_limit(self.patience);
        let settings = match self.database.dialect() {
            Dialect::Postgres => {
                format!("{limit}; SET LOCAL row_security = off; SET LOCAL extra_float_digits = 3")
            }
            Dialect::MySql => limit,
            Dialect::Sqlite => return Ok(tx),
        };
        sql(settings).script(&mut tx).await.map(|()| tx)
    }

    /// Commits, unless another mover has taken over.
    pub(super) async fn commit(&self, mut tx: Tx<'_>) -> Result<()> {
        self.lease.check(&mut tx).await?;
        tx.commit().await
    }

    /// The buckets at this step of a move to or from `peer`, grouped by what was stored for that step.
    pub(super) async fn at_step<T: DeserializeOwned>(
        &self,
        tenure: Tenure,
        peer: &str,
    ) -> Result<Vec<(Vec<Bucket>, T)>> {
        let rows = sql(
            "SELECT bucket, details FROM evenkeel_buckets WHERE state = $1 AND peer = $2 ORDER BY details, bucket",
        );
        let rows = rows.bind(tenure).bind(peer).rows(&mut self.session().await?).await?;
        let groups = rows.chunk_by(|a, b| a.get::<&[u8]>(1).ok() == b.get::<&[u8]>(1).ok());
        groups
            .map(|rows| Ok((rows.iter().map(|row| row.get(0)).collect::<Result<_>>()?, rows[0].json(1)?)))
            .collect()
    }
}

/// Takes buckets from one step to the next, with what that one needs stored. It fails unless all were at the first.
pub(super) async fn advance(
    tx: &mut Tx<'_>,
    buckets: &[Bucket],
    [from, to]: [Tenure; 2],
    peer: &str,
    details: &(impl Serialize + Sync),
) -> Result<()> {
    let update = sql(
        "UPDATE evenkeel_buckets SET state = $3, peer = $4, details = $5 WHERE bucket = ANY($1) AND state = $2",
    );
    let details = Some(serde_json::to_string(details)?).filter(|json| json != "null");
    let update = update.bind(Bucket::list(buckets)).bind(from).bind(to).bind(peer).bind(details);
    if update.execute(tx).await? == buckets.len() as u64 {
        return Ok(());
    }
    Err(Error::Conflict(format!(
        "not all of the buckets {} are {from} on their shard, as if another move came between: run the command again",
        crate::ranges(buckets)
    )))
}
