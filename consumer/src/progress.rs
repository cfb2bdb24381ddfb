//! How far the consumers of a database have come, overall and with one message.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_store::{Database, Result, held::State, sql};
use jiff::Timestamp;
use serde::Serialize;

use crate::{DeadLetter, DeadLetterFilter, DeadLetters, offsets::on_kafka};

/// A consumer that has run on this database.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Position {
    /// Its name.
    pub consumer: String,
    /// Whether a relay hands it its messages, with no broker in between.
    pub local: bool,
    /// The Kafka topics that it has read.
    pub topics: BTreeSet<String>,
    /// Each partition, and the offset that it would go on from.
    #[serde(skip)]
    pub(crate) partitions: Vec<(String, i32, Option<i64>)>,
}

/// What one consumer has made of a message.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Reception {
    /// The consumer.
    pub consumer: String,
    /// When it handled the message or set it aside. `None` if it reads the topic and has no record of this id.
    pub received_at: Option<Timestamp>,
    /// Set if it has not handled it.
    pub set_aside: Option<DeadLetter>,
}

/// Reads the consumers' own tables.
#[derive(Clone, Debug)]
pub struct Progress {
    pub(crate) database: Database,
}

impl Progress {
    /// Of the consumers of this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into() }
    }

    /// The consumers, by name.
    pub async fn positions(&self) -> Result<Vec<Position>> {
        let (all, mut positions) =
            (sql("SELECT consumer, part, next_offset FROM evenkeel_offsets"), BTreeMap::new());
        for row in all.rows(&mut self.database.session().await?).await? {
            let (consumer, part): (String, String) = (row.get(0)?, row.get(1)?);
            let position =
                positions.entry(consumer.clone()).or_insert(Position { consumer, ..Position::default() });
            match on_kafka(&part) {
                Some((topic, partition)) => {
                    position.topics.insert(topic.into());
                    position.partitions.push((
                        topic.into(),
                        partition,
                        row.get::<Option<i64>>(2)?.filter(|next| *next >= 0),
                    ));
                }
                None => position.local = true,
            }
        }
        Ok(positions.into_values().collect())
    }

    /// Follows a message to each consumer that has it, or reads its topic from Kafka.
    pub async fn follow(&self, id: &str, topic: Option<&str>) -> Result<Vec<Reception>> {
        let readers = self
            .positions()
            .await?
            .into_iter()
            .filter(|it| topic.is_some_and(|topic| it.topics.contains(topic)));
        let mut found: BTreeMap<_, _> = readers.map(|it| (it.consumer, (None, None))).collect();
        let inbox = sql("SELECT consumer, received_at FROM evenkeel_inbox WHERE id = $1").bind(id);
        for row in inbox.rows(&mut self.database.session().await?).await? {
            found.entry(row.get(0)?).or_default().0 = row.get(1)?;
        }
        let anywhere = DeadLetterFilter { states: State::ALL.into(), ..DeadLetterFilter::id(id) };
        for letter in DeadLetters::new(&self.database).list(&anywhere, None, 100).await? {
            let consumer = letter.consumer.clone();
            found.entry(consumer).or_default().1 = Some(letter);
        }
        Ok(found
            .into_iter()
            .map(|(consumer, (received_at, set_aside))| Reception { consumer, received_at, set_aside })
            .collect())
    }
}
