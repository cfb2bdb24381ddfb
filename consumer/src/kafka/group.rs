//! Keeping a Kafka group to the consumers of one database.
//!
//! Two environments on one cluster often have consumers of one name, and in one group each would get half of the
//! partitions. No stored id can tell them apart, since one database may be a copy of the other. So each instance that
//! joins writes a new token to its database, and all sign the offsets that they copy to Kafka with the token that they
//! last read there. Fresh signatures with another token come from another database. The consumer then moves to a group
//! of its own, which loses nothing, since its offsets are in its database.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use evenkeel_store::{Error, Result, Session, now, sql};
use rdkafka::{TopicPartitionList, consumer::Consumer as _};

use super::{cluster::REQUEST_DEADLINE, member::Member};
use crate::{consumer::Setup, registration};

const LOOK_GAP: Duration = Duration::from_secs(1);
const SIGNED: &str = "evenkeel";
/// After this many signatures of a stranger's on one partition, the side that joined later moves. Our own instances
/// give no more than two with a token that has just been replaced.
const NEWCOMER_MOVES_AFTER: usize = 4;
/// The newcomer may have got all the partitions, and then sees no stranger.
const ANYONE_MOVES_AFTER: usize = 15;

/// Returns the name of the group to join.
pub(super) async fn enter(setup: &Setup) -> Result<String> {
    let mut session = setup.database.session().await?;
    registration::admit(&mut session, setup, &[]).await?;
    // Later tokens are larger.
    let token = now(&mut session).await?.as_millisecond() * 1000 + fastrand::i64(0..1000);
    let update = sql("UPDATE evenkeel_registrations SET group_token = $2 WHERE consumer = $1");
    update.bind(&setup.name).bind(token).execute(&mut session).await?;
    let stored = stored(setup, &mut session).await?;
    stored.map(|(name, _)| name).ok_or_else(|| Error::Later("its registration has just changed".into()))
}

/// The group's name and the token, unless the consumer was renamed or its database went back to before its time.
async fn stored(setup: &Setup, session: &mut Session) -> Result<Option<(String, i64)>> {
    let select = sql("SELECT group_suffix, group_token FROM evenkeel_registrations
                      WHERE consumer = $1 AND renamed_to IS NULL");
    let Some(row) = select.bind(&setup.name).optional(session).await? else { return Ok(None) };
    let suffix = row.get::<Option<String>>(0)?.unwrap_or_default();
    Ok(Some((setup.group() + &suffix, row.get(1)?)))
}

/// Returns when the member is no longer in the group that it should be in.
pub(super) async fn until_left(setup: &Setup, member: &Member) {
    let mut watch = Watch { setup, member, token: 0, strangers: HashMap::new() };
    // An outage is for the work itself to report.
    while watch.belongs().await.unwrap_or(true) {
        tokio::time::sleep(LOOK_GAP).await;
    }
}

struct Watch<'a> {
    setup: &'a Setup,
    member: &'a Member,
    token: i64,
    /// The signatures seen since our token last changed, by their token, topic and partition.
    strangers: HashMap<(i64, String, i32), HashSet<String>>,
}

impl Watch<'_> {
    async fn belongs(&mut self) -> Result<bool> {
        let Self { setup, member, .. } = *self;
        let stored = stored(setup, &mut setup.database.session().await?).await?;
        let Some((_, token)) = stored.filter(|(name, _)| *name == member.group) else { return Ok(false) };
        if token != self.token {
            self.token = token;
            self.strangers.clear();
        }
        // It changes only here, so an instance that cannot read the token gives no fresh signatures with an old one.
        *member.signature.lock() = format!("{SIGNED} {token} {}", fastrand::u32(..));
        registration::beat(setup).await?;
        if !self.sees_stranger().await? {
            return Ok(true);
        }
        let suffix = format!(".{:08x}", fastrand::u32(..));
        let update = sql("UPDATE evenkeel_registrations SET group_suffix = $3, group_token = group_token + 1
                          WHERE consumer = $1 AND group_token = $2");
        let update = update.bind(&setup.name).bind(token).bind(&suffix);
        let moved = update.execute(&mut setup.database.session().await?).await? == 1;
        if moved {
            tracing::warn!(
                "a consumer of another database is in the Kafka group `{}`; this one moves to `{}{suffix}`, so that \
                 each gets all messages",
                member.group,
                setup.group()
            );
        }
        Ok(!moved)
    }

    async fn sees_stranger(&mut self) -> Result<bool> {
        for (topic, partition, signature) in self.signatures().await? {
            let token =
                signature.strip_prefix(SIGNED).and_then(|rest| rest.split_whitespace().next()?.parse().ok());
            let Some(token) = token.filter(|token| *token != self.token) else { continue };
            let seen = self.strangers.entry((token, topic, partition)).or_default();
            seen.insert(signature);
            if seen.len() >= if token < self.token { NEWCOMER_MOVES_AFTER } else { ANYONE_MOVES_AFTER } {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The latest signature on each partition of the consumer's topics.
    async fn signatures(&self) -> Result<Vec<(String, i32, String)>> {
        let cluster = self.member.cluster();
        let topics = cluster.describe(self.setup.topics().into_iter().map(String::from).collect()).await?;
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        let committed = cluster.ask(move |client| {
            let mut all = TopicPartitionList::new();
            topics.iter().for_each(|(name, topic)| all.add_partition_range(name, 0, topic.partitions - 1));
            let committed = client.committed_offsets(all, REQUEST_DEADLINE)?;
            Ok(committed
                .elements()
                .iter()
                .map(|it| (it.topic().into(), it.partition(), it.metadata().into()))
                .collect())
        });
        committed.await
    }
}
