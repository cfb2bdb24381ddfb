//! Which shard has what, and what is under way.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_outbox::handover::closed_gates;
use evenkeel_store::{Bucket, Holding, Result, Tenure};
use futures_util::future::join_all;
use serde::Serialize;

use crate::{Lag, Shard, Shards, node::within};

/// A shard that hangs must not hide the others.
const DEADLINE: Duration = Duration::from_secs(3);

/// Where one shard stands.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ShardStatus {
    /// Its name.
    pub shard: String,
    /// Its URL, without secrets.
    pub url: String,
    /// Why it could not be asked.
    pub error: Option<String>,
    /// How many buckets it has.
    pub buckets: usize,
    /// Which, as in `0-255,300`.
    pub ranges: String,
    /// The moves that it is in the middle of.
    pub moving: Vec<Moving>,
    /// Its replicas, if they were measured.
    pub replicas: Vec<Lag>,
}

/// Buckets at one step of a move.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Moving {
    /// Which, as in `0-255,300`.
    pub ranges: String,
    /// The step, such as `leaving for`. The other shard's name completes it.
    pub step: &'static str,
    /// The other shard.
    pub peer: String,
}

/// Buckets, which must be in order, as text such as `0-255,300`.
pub fn ranges(buckets: &[Bucket]) -> String {
    let range = |run: &[Bucket]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    buckets.chunk_by(|a, b| a.index() + 1 == b.index()).map(range).collect::<Vec<_>>().join(",")
}

impl Shard {
    /// Where it stands, without its replicas. If it cannot be asked within 3 s, that is its `error`.
    pub async fn status(&self) -> ShardStatus {
        let blank = ShardStatus {
            shard: self.name.clone(),
            url: self.node.url.to_string(),
            ..ShardStatus::default()
        };
        match within(DEADLINE, &self.database, self.survey()).await {
            Ok((owned, moving)) => {
                ShardStatus { buckets: owned.len(), ranges: ranges(&owned), moving, ..blank }
            }
            Err(error) => ShardStatus { error: Some(error.to_string()), ..blank },
        }
    }

    async fn survey(&self) -> Result<(Vec<Bucket>, Vec<Moving>)> {
        self.check().await?;
        let mut session = self.database.session().await?;
        let (mut owned, mut moving) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for Holding { bucket, tenure, peer } in Holding::read(&mut session, None).await? {
            owned.extend(tenure.has_rows().then_some(bucket));
            let step = match tenure {
                Tenure::Leaving => "leaving for",
                Tenure::Arriving => "arriving from",
                Tenure::Handing => "handing messages to",
                Tenure::Owned | Tenure::Gone => continue,
            };
            moving.entry((step, peer.unwrap_or_default())).or_default().push(bucket);
        }
        for (bucket, peer) in closed_gates(&mut session).await? {
            moving.entry(("holding messages for the relay of", peer)).or_default().push(bucket);
        }
        let moving =
            moving.into_iter().map(|((step, peer), buckets)| Moving { ranges: ranges(&buckets), step, peer });
        Ok((owned, moving.collect()))
    }

    /// Like [`status`](Self::status), and measures its replicas, which writes a heartbeat.
    pub async fn status_with_replicas(&self) -> ShardStatus {
        let (mut status, lags) = tokio::join!(self.status(), self.node.lags(self.database.schema()));
        match lags {
            Ok(lags) => status.replicas = lags,
            Err(error) => status.error = status.error.or(Some(error.to_string())),
        }
        status
    }
}

impl Shards {
    /// Where each shard and each replica stands.
    pub async fn status(&self) -> Vec<ShardStatus> {
        join_all(self.iter().map(Shard::status_with_replicas)).await
    }
}
