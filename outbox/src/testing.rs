//! For the tests of a service. See also [`Relay::drain`](crate::Relay::drain), which delivers at once.
//!
//! ```no_run
//! # async fn example(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
//! let sent = evenkeel_outbox::testing::enqueued(&pool, "orders").await?;
//! assert_eq!(sent[0].key.as_deref(), Some("7"));
//! assert_eq!(sent[0].json::<serde_json::Value>()?["total"], "12.50");
//! # Ok(())
//! # }
//! ```

use std::collections::BTreeMap;

use evenkeel_store::{Database, Error, Result};
use serde::de::DeserializeOwned;

use crate::{Filter, MessageId, Messages, Status, wire};

/// A committed message, whole.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Enqueued {
    /// Its id.
    pub id: MessageId,
    /// Its key.
    pub key: Option<String>,
    /// Its event type.
    pub event_type: Option<String>,
    /// The headers that it is published with.
    pub headers: BTreeMap<String, String>,
    /// Its payload.
    pub payload: Option<Vec<u8>>,
    /// Where it stands.
    pub status: Status,
}

impl Enqueued {
    /// Its payload, decoded.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(self.payload.as_deref().unwrap_or(b"null"))
            .map_err(|error| Error::Invalid(format!("cannot decode the payload of {}: {error}", self.id)))
    }
}

/// Every committed message of a topic, oldest first.
pub async fn enqueued(database: impl Into<Database>, topic: &str) -> Result<Vec<Enqueued>> {
    let messages = Messages::new(database);
    let filter = Filter { topic: Some(topic.into()), ..Filter::default() };
    let mut all = Vec::new();
    for message in messages.list(&filter, None, usize::MAX).await?.into_iter().rev() {
        let contents = messages.contents(&message).await?;
        let Some(record) = contents.iter().next() else { continue };
        let mut headers = BTreeMap::new();
        wire::Headers::default()
            .each(&record, |name, value| headers.extend(value.map(|value| (name.into(), value.into()))))
            .map_err(|fault| {
                Error::Invalid(format!("{} cannot be published: {}", message.id, fault.error))
            })?;
        let (id, key, event_type, status) = (message.id, message.key, message.event_type, message.status);
        all.push(Enqueued { id, key, event_type, headers, payload: record.payload.map(Vec::from), status });
    }
    Ok(all)
}
