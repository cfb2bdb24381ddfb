//! A message before it is enqueued.

use std::{collections::BTreeMap, fmt, ops::Deref, time::Duration};

use evenkeel_store::{Error, NameRule, Record, Result};
use jiff::Timestamp;
use serde::Serialize;

use crate::wire;

const MAX_KEY: usize = 1024;
const MAX_NAME: usize = 255;

/// The id of an enqueued message: a ULID, unless the message brought its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct MessageId(pub(crate) String);

impl Deref for MessageId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A message to enqueue.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Message {
    id: Option<String>,
    topic: String,
    key: Option<String>,
    payload: Option<Vec<u8>>,
    event_type: Option<String>,
    content_type: Option<String>,
    headers: BTreeMap<String, String>,
    deliver_at: Option<Timestamp>,
}

impl Message {
    /// A value, as JSON.
    pub fn json(topic: impl Into<String>, value: &(impl Serialize + ?Sized)) -> Result<Self> {
        let payload = serde_json::to_vec(value)
            .map_err(|error| Error::Invalid(format!("the payload cannot be written as JSON: {error}")))?;
        Ok(Self::bytes(topic, payload).content_type("application/json"))
    }

    /// Bytes, which are published unchanged.
    pub fn bytes(topic: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self { topic: topic.into(), payload: Some(payload.into()), ..Self::default() }
    }

    /// No payload, which removes the key from a compacted topic.
    pub fn tombstone(topic: impl Into<String>, key: impl ToString) -> Self {
        Self { topic: topic.into(), ..Self::default() }.key(key)
    }

    /// Messages of one topic and key arrive in order. Without a key there is no order.
    pub fn key(self, key: impl ToString) -> Self {
        Self { key: Some(key.to_string()), ..self }
    }

    /// What kind of event it is, such as `order.placed`. The default is the topic.
    pub fn event_type(self, event_type: impl Into<String>) -> Self {
        Self { event_type: Some(event_type.into()), ..self }
    }

    /// The payload's media type.
    pub fn content_type(self, content_type: impl Into<String>) -> Self {
        Self { content_type: Some(content_type.into()), ..self }
    }

    /// Adds a header, such as `traceparent`.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// An id in place of a new ULID. Consumers take all messages with one id for the same.
    pub fn id(self, id: impl ToString) -> Self {
        Self { id: Some(id.to_string()), ..self }
    }

    /// Keeps it back until then. It holds up nothing meanwhile, and joins its key's order when it falls due.
    pub fn deliver_at(self, time: Timestamp) -> Self {
        Self { deliver_at: Some(time), ..self }
    }

    /// Like [`deliver_at`](Self::deliver_at), counted from now.
    pub fn deliver_in(self, delay: Duration) -> Self {
        self.deliver_at(Timestamp::now().checked_add(delay).unwrap_or(Timestamp::MAX))
    }

    /// Checks it before any SQL runs, so that a refusal leaves the caller's transaction usable.
    pub(crate) fn prepare(mut self, max_size: usize) -> Result<Prepared> {
        check_topic(&self.topic)?;
        crate::TraceContext::add_to(&mut self.headers);
        let id = self.id.take().unwrap_or_else(|| evenkeel_idgen::ulid().to_string());
        let invalid = |problem| Err(Error::Invalid(format!("cannot enqueue to {:?}: {problem}", self.topic)));
        if id.is_empty() {
            return invalid("the id is empty; leave it out to get a ULID".into());
        }
        let fields = [
            ("the id", Some(&id), MAX_NAME),
            ("the key", self.key.as_ref(), MAX_KEY),
            ("the event type", self.event_type.as_ref(), MAX_NAME),
            ("the content type", self.content_type.as_ref(), MAX_NAME),
        ];
        let headers = self.headers.iter();
        let headers = headers.flat_map(|(name, value)| {
            [("a header's name", Some(name), MAX_NAME), ("a header", Some(value), max_size)]
        });
        for (field, text, limit) in fields.into_iter().chain(headers) {
            match text {
                Some(text) if text.len() > limit => {
                    return invalid(format!("{field} has {} bytes, and the limit is {limit}", text.len()));
                }
                Some(text) if text.contains('\0') => {
                    return invalid(format!("{field} contains a NUL character"));
                }
                _ => {}
            }
        }
        if let Some(name) = self.headers.keys().find(|name| wire::is_reserved(name)) {
            return invalid(format!(
                "the header {name} is set by the relay; use `id` or `event_type`, or another name"
            ));
        }
        let headers = (!self.headers.is_empty()).then(|| serde_json::json!(self.headers).to_string());
        let prepared = Prepared { id: MessageId(id), headers, message: self };
        match prepared.record().size() {
            size if size > max_size => Err(Error::Invalid(format!(
                "cannot enqueue to {:?}: the message is too large, at {size} bytes where the limit is {max_size}; \
                 send a reference to the data, or raise `Outbox::max_size` and the topic's `max.message.bytes`",
                prepared.message.topic
            ))),
            _ => Ok(prepared),
        }
    }
}

/// A message that has been checked and has its id.
pub(crate) struct Prepared {
    pub(crate) id: MessageId,
    headers: Option<String>,
    message: Message,
}

impl Prepared {
    pub(crate) fn record(&self) -> Record<'_> {
        let message = &self.message;
        Record {
            id: &self.id,
            topic: &message.topic,
            key: message.key.as_deref().map(str::as_bytes),
            payload: message.payload.as_deref(),
            event_type: message.event_type.as_deref(),
            content_type: message.content_type.as_deref(),
            headers: self.headers.as_deref(),
            deliver_at: message.deliver_at,
            ..Record::default()
        }
    }
}

/// Fails unless Kafka would accept this topic name.
pub fn check_topic(topic: &str) -> Result<()> {
    if matches!(topic, "." | "..") {
        return Err(Error::Invalid(format!("{topic:?} cannot name a topic")));
    }
    NameRule { longest: 249, ..NameRule::ASCII }.check("topic", topic)
}
