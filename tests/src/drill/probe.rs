//! When the database takes writes, found without HAProxy, a relay or a consumer: by writing to every node.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use sqlx::{Connection, PgConnection, postgres::PgConnectOptions};
use tokio::{task::JoinSet, time::sleep};

use super::node::Node;
use crate::Db;

/// A pause between two commits that is longer than this is an outage.
const GAP: SignedDuration = SignedDuration::from_secs(1);

pub(super) struct Probe {
    commits: Arc<Mutex<Vec<(Timestamp, Node)>>>,
    _trying: JoinSet<()>,
}

impl Probe {
    pub(super) async fn start(db: &Db) -> Result<Self> {
        db.create_table("probes", "n INT").await;
        let (commits, mut trying) = (Arc::<Mutex<Vec<_>>>::default(), JoinSet::new());
        for node in Node::ALL {
            let options = db.url.parse::<PgConnectOptions>()?.host(&format!("{}-app", node.name)).port(5432);
            let commits = commits.clone();
            trying.spawn(async move {
                loop {
                    let _ = keep_writing(&options, || commits.lock().unwrap().push((Timestamp::now(), node)))
                        .await;
                    sleep(Duration::from_millis(200)).await;
                }
            });
        }
        Ok(Self { commits, _trying: trying })
    }

    pub(super) fn timeline(&self) -> Timeline {
        Timeline(self.commits.lock().unwrap().clone())
    }
}

async fn keep_writing(options: &PgConnectOptions, committed: impl Fn()) -> sqlx::Result<()> {
    let mut connection = PgConnection::connect_with(options).await?;
    loop {
        if sqlx::query_scalar("SELECT NOT pg_is_in_recovery()").fetch_one(&mut connection).await? {
            sqlx::query("INSERT INTO probes VALUES (1)").execute(&mut connection).await?;
            committed();
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// The probe's commits, with the node that took each.
pub(super) struct Timeline(Vec<(Timestamp, Node)>);

impl Timeline {
    pub(super) fn latest(&self) -> Option<(Timestamp, Node)> {
        self.0.last().copied()
    }

    /// The nodes that took writes, in turn. One that comes twice was primary beside another.
    pub(super) fn primaries(&self) -> Vec<Node> {
        self.0.chunk_by(|a, b| a.1 == b.1).map(|run| run[0].1).collect()
    }

    pub(super) fn outages(&self) -> impl Iterator<Item = (Timestamp, Timestamp)> {
        self.0
            .windows(2)
            .map(|pair| (pair[0].0, pair[1].0))
            .filter(|(from, to)| to.duration_since(*from) > GAP)
    }

    /// For how long the database took writes between two moments.
    pub(super) fn uptime(&self, from: Timestamp, to: Timestamp) -> SignedDuration {
        let overlap = |(start, end): (Timestamp, Timestamp)| end.min(to).duration_since(start.max(from));
        to.duration_since(from) - self.outages().map(overlap).filter(SignedDuration::is_positive).sum()
    }
}
