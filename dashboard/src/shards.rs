//! The databases that have outboxes and consumers: the dashboard's own, and each shard.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_consumer::{DeadLetters, State};
use evenkeel_outbox::{Backlog, Messages};
use evenkeel_shard::{ShardStatus, Shards};
use evenkeel_store::{Cause, Error, Lease, Pause, Result, quoted};
use futures_util::future::join_all;
use serde::Serialize;

use crate::{
    Dashboard, Held, Leader,
    operation::Call,
    param::{Param, text},
};

/// A shard that hangs must not hide the others.
const DEADLINE: Duration = Duration::from_secs(3);

/// What the dashboard's own database is called among the shards. No shard can have this name.
const OWN: &str = "[database]";

/// Where one shard stands. Its backlog is also part of the totals.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ShardMeasures {
    /// Its buckets, and why it could not be asked.
    #[serde(flatten)]
    pub status: ShardStatus,
    /// What its outbox has not delivered.
    pub outbox: Option<Backlog>,
    /// The instance that leads its relay.
    pub leader: Option<String>,
}

/// What relays and consumers have in hand, in one database or in all.
#[derive(Default)]
pub(crate) struct Delivery {
    pub outbox: Backlog,
    pub leaders: Vec<Leader>,
    pub paused: Vec<Pause>,
    pub held: Vec<Held>,
}

impl Delivery {
    fn add(&mut self, other: Self) {
        let (ours, theirs) = (&mut self.outbox, other.outbox);
        ours.pending += theirs.pending;
        ours.scheduled += theirs.scheduled;
        ours.held += theirs.held;
        ours.failed += theirs.failed;
        ours.oldest_pending = ours.oldest_pending.into_iter().chain(theirs.oldest_pending).min();
        self.leaders.extend(other.leaders);
        self.paused.extend(other.paused);
        for held in other.held {
            let same = |it: &&mut Held| (&it.consumer, it.status) == (&held.consumer, held.status);
            match self.held.iter_mut().find(same) {
                Some(known) => known.count += held.count,
                None => self.held.push(held),
            }
        }
    }
}

/// The parameter that narrows an operation to one place.
pub(crate) fn shard() -> Param {
    text(
        "shard",
        "Only this shard's. Without it a list is of the dashboard's own database, and a change covers all",
    )
}

impl Call {
    /// The same call in another place.
    pub(crate) fn at(&self, place: Dashboard) -> Self {
        Self { dashboard: place, ..self.clone() }
    }
}

impl Dashboard {
    /// Covers the messages, relays and consumers of these shards too. Its own database may be one of them.
    pub fn shards(self, shards: &Shards) -> Self {
        Self { shards: Some(shards.clone()), ..self }
    }

    /// One dashboard for each database with an outbox, which shows that one's messages alone. Its own comes first.
    pub(crate) async fn places(&self) -> Result<Vec<Self>> {
        let Some(shards) = &self.shards else { return Ok(vec![self.clone()]) };
        let own = shards.find(&self.outbox).await?.map(|shard| shard.name());
        let narrowed = Self { shards: None, shard: own.map(Into::into), ..self.clone() };
        let others = shards.iter().filter(|shard| Some(shard.name()) != own).map(|shard| Self {
            outbox: shard.database().clone(),
            consumers: shard.database().clone(),
            shard: Some(shard.name().into()),
            ..narrowed.clone()
        });
        Ok([narrowed.clone()].into_iter().chain(others).collect())
    }

    /// What the parameter `shard` is for this place.
    pub(crate) fn place_name(&self) -> &str {
        self.shard.as_deref().unwrap_or(OWN)
    }

    /// The names of the shards, after that of its own database unless that is listed among them.
    pub(crate) fn place_names(&self) -> Vec<&str> {
        let Some(shards) = &self.shards else { return Vec::new() };
        let listed = shards.iter().any(|shard| self.outbox.is_at(&shard.node().url));
        (!listed).then_some(OWN).into_iter().chain(shards.iter().map(|shard| shard.name())).collect()
    }

    /// The one among [`places`](Self::places) for this shard.
    pub(crate) async fn on_shard(&self, name: &str) -> Result<Self> {
        let found = self.places().await?.into_iter().find(|place| name == OWN || place.place_name() == name);
        found.ok_or_else(|| Error::Missing(format!("there is no shard {}", quoted(name))))
    }

    /// Asks every place at once. An error of the dashboard's own database is the result's; a shard's is only its own.
    pub(crate) async fn ask_all<T, F>(&self, ask: impl Fn(Self) -> F) -> Result<Vec<(Self, Result<T>)>>
    where
        F: Future<Output = Result<T>>,
    {
        let mut places = self.places().await?.into_iter();
        let own = places.next().expect("its own is always there");
        let others = join_all(places.map(|place| {
            let answer = tokio::time::timeout(DEADLINE, ask(place.clone()));
            async move {
                let late =
                    |_| Err(Error::Unavailable(format!("{} did not answer in {DEADLINE:?}", place.outbox)));
                let answer = answer.await.unwrap_or_else(late);
                if answer.as_ref().is_err_and(|error| error.cause() == Cause::Outage) {
                    place.outbox.disconnect();
                }
                (place, answer)
            }
        }));
        let (answer, others) = tokio::join!(ask(own.clone()), others);
        Ok([(own, Ok(answer?))].into_iter().chain(others).collect())
    }

    /// What the places that can be reached answer.
    pub(crate) async fn gather<T, F>(&self, ask: impl Fn(Self) -> F) -> Result<Vec<(Self, T)>>
    where
        F: Future<Output = Result<T>>,
    {
        Ok(self
            .ask_all(ask)
            .await?
            .into_iter()
            .filter_map(|(place, answer)| Some((place, answer.ok()?)))
            .collect())
    }

    /// The name of a lease or a service, with `@` and the shard's if this is a shard's place.
    pub(crate) fn here(&self, name: &str) -> String {
        self.shard.as_ref().map_or_else(|| name.into(), |shard| format!("{name}@{shard}"))
    }

    async fn own_delivery(self) -> Result<Delivery> {
        let outbox = Messages::new(&self.outbox).backlog().await?;
        let mut paused = Pause::all(&mut self.outbox.session().await?).await?;
        paused.retain(|pause| !pause.service.starts_with("consumer:"));
        let consumers = Pause::all(&mut self.consumers.session().await?).await?;
        paused.extend(consumers.into_iter().filter(|pause| pause.service.starts_with("consumer:")));
        paused.iter_mut().for_each(|pause| pause.service = self.here(&pause.service));
        let leases = Lease::holders(&self.outbox).await?.into_iter();
        let held = DeadLetters::new(&self.consumers).counts().await?.into_iter();
        Ok(Delivery {
            outbox,
            leaders: leases.map(|(lease, holder)| Leader { lease: self.here(&lease), holder }).collect(),
            paused,
            held: held
                .map(|(consumer, status, count): (_, State, _)| Held { consumer, status, count })
                .collect(),
        })
    }

    /// Each shard, with the lag of its replicas.
    pub(crate) async fn shard_measures(&self) -> Result<Vec<ShardMeasures>> {
        let Some(shards) = &self.shards else { return Ok(Vec::new()) };
        let (delivery, statuses) = tokio::join!(self.delivery(), shards.status());
        let mut measures = delivery?.1;
        measures.iter_mut().zip(statuses).for_each(|(shard, status)| shard.status.replicas = status.replicas);
        Ok(measures)
    }

    /// The totals of all that can be reached, and each shard's part.
    pub(crate) async fn delivery(&self) -> Result<(Delivery, Vec<ShardMeasures>)> {
        let statuses = join_all(
            self.shards.iter().flat_map(Shards::iter).map(|shard| shard.status()).collect::<Vec<_>>(),
        );
        let (answers, statuses) = tokio::join!(self.ask_all(Self::own_delivery), statuses);
        let measures = |status: ShardStatus| {
            (status.shard.clone(), ShardMeasures { status, outbox: None, leader: None })
        };
        let (mut total, mut shards) =
            (Delivery::default(), BTreeMap::from_iter(statuses.into_iter().map(measures)));
        for (place, answer) in answers? {
            match (&answer, place.shard.and_then(|name| shards.get_mut(&name))) {
                (Ok(delivery), Some(shard)) => {
                    let relay = delivery.leaders.iter().find(|leader| leader.lease.starts_with("relay:"));
                    (shard.outbox, shard.leader) =
                        (Some(delivery.outbox.clone()), relay.map(|it| it.holder.clone()));
                }
                (Err(error), Some(shard)) => _ = shard.status.error.get_or_insert_with(|| error.to_string()),
                (_, None) => {}
            }
            total.add(answer.unwrap_or_default());
        }
        Ok((total, shards.into_values().collect()))
    }
}
