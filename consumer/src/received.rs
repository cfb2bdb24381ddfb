//! A message as a handler sees it.

use std::{
    borrow::Cow,
    ops::{Deref, DerefMut, Range},
    sync::Arc,
};

use evenkeel_outbox::wire;
use evenkeel_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Failure,
    inbox::{TOO_OLD, storable},
};

/// A message that was delivered. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Received(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    id: String,
    source: String,
    topic: String,
    key: Option<Vec<u8>>,
    payload: Option<Vec<u8>>,
    time: Timestamp,
    headers: Headers,
}

/// Names and values packed into two buffers, since every message has half a dozen.
#[derive(Debug)]
pub(crate) struct Headers {
    names: String,
    values: Vec<u8>,
    spans: Vec<(Range<usize>, Option<Range<usize>>)>,
}

impl Headers {
    pub(crate) fn new() -> Self {
        Self {
            names: String::with_capacity(64),
            values: Vec::with_capacity(128),
            spans: Vec::with_capacity(6),
        }
    }

    pub(crate) fn push(&mut self, name: &str, value: Option<&[u8]>) {
        let (names, values) = (self.names.len(), self.values.len());
        self.names.push_str(name);
        self.values.extend_from_slice(value.unwrap_or_default());
        self.spans.push((names..self.names.len(), value.map(|_| values..self.values.len())));
    }

    fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, Option<&[u8]>)> {
        self.spans
            .iter()
            .map(|(name, value)| (&self.names[name.clone()], value.clone().map(|span| &self.values[span])))
    }

    /// The last one counts, as in Kafka's own client.
    pub(crate) fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter().rfind(|(candidate, _)| *candidate == name)?.1
    }
}

/// What a consumer keeps in a held message's `headers` column.
#[derive(Default, Serialize, Deserialize)]
struct Stored<'a> {
    headers: Vec<(Cow<'a, str>, Option<StoredValue<'a>>)>,
    /// It may have been handled. Unless `doubt` says why, it was older than the inbox's memory when it arrived.
    too_old: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    doubt: Option<Cow<'a, str>>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredValue<'a> {
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
}

impl Received {
    /// Takes the topic, key, payload and time from `record`, and the rest as given.
    pub(crate) fn new(record: &Record<'_>, source: &[u8], id: &[u8], headers: Headers) -> Self {
        Self(Arc::new(Parts {
            id: storable(id).into(),
            source: storable(source).into(),
            topic: record.topic.into(),
            key: record.key.map(Vec::from),
            payload: record.payload.map(Vec::from),
            time: record.created_at,
            headers,
        }))
    }

    /// A held message, and why it may have taken effect already, if it may.
    pub(crate) fn from_held(record: &Record<'_>) -> (Self, Option<String>) {
        let stored: Stored<'_> =
            record.headers.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let mut headers = Headers::new();
        for (name, value) in &stored.headers {
            let value = value.as_ref().map(|value| match value {
                StoredValue::Text(text) => text.as_bytes(),
                StoredValue::Bytes(bytes) => bytes,
            });
            headers.push(name, value);
        }
        let doubt = stored.too_old.then(|| stored.doubt.as_deref().unwrap_or(TOO_OLD).to_owned());
        (Self::new(record, record.source.as_bytes(), record.id.as_bytes(), headers), doubt)
    }

    pub(crate) fn stored_headers(&self, doubt: Option<&str>) -> String {
        let value = |bytes| {
            str::from_utf8(bytes)
                .map_or(StoredValue::Bytes(bytes.into()), |text| StoredValue::Text(text.into()))
        };
        let headers = self.headers().map(|(name, bytes)| (name.into(), bytes.map(value))).collect();
        serde_json::json!(Stored { headers, too_old: doubt.is_some(), doubt: doubt.map(Into::into) })
            .to_string()
    }

    pub(crate) fn to_held<'a>(&'a self, stored_headers: &'a str) -> Record<'a> {
        Record {
            id: self.id(),
            source: self.source(),
            topic: self.topic(),
            key: self.key_bytes(),
            payload: self.payload(),
            event_type: self.event_type().filter(|name| storable(name.as_bytes()) == *name),
            headers: Some(stored_headers),
            created_at: self.time(),
            ..Record::default()
        }
    }

    pub(crate) fn size(&self) -> usize {
        let Parts { key, payload, headers, .. } = &*self.0;
        [key, payload].into_iter().flatten().map(Vec::len).sum::<usize>()
            + headers.names.len()
            + headers.values.len()
    }

    /// Its id: `ce_id`, or else Debezium's `id` header, or else its topic, partition and offset.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// What the id is unique within.
    pub fn source(&self) -> &str {
        &self.0.source
    }

    /// Its topic.
    pub fn topic(&self) -> &str {
        &self.0.topic
    }

    /// Its key, if it has one that is text.
    pub fn key(&self) -> Option<&str> {
        str::from_utf8(self.key_bytes()?).ok()
    }

    /// Its key.
    pub fn key_bytes(&self) -> Option<&[u8]> {
        self.0.key.as_deref()
    }

    /// Its payload. `None` is a tombstone.
    pub fn payload(&self) -> Option<&[u8]> {
        self.0.payload.as_deref()
    }

    /// Its `ce_type`.
    pub fn event_type(&self) -> Option<&str> {
        self.header(wire::TYPE)
    }

    /// When it was enqueued: its `ce_time`, or else Kafka's timestamp.
    pub fn time(&self) -> Timestamp {
        self.0.time
    }

    /// A header, if it is there and is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.0.headers.get(name)?).ok()
    }

    /// All its headers, in order.
    pub fn headers(&self) -> impl Iterator<Item = (&str, Option<&[u8]>)> {
        self.0.headers.iter()
    }

    /// Its payload, decoded. A tombstone reads as `null`. One that cannot be decoded is parked at once.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        serde_json::from_slice(self.payload().unwrap_or(b"null"))
            .map_err(|error| Failure::give_up(format_args!("cannot decode the payload as JSON: {error}")))
    }
}

/// What a handler takes as its first argument. Implement it for a format of your own.
pub trait FromReceived: Sized + Send + 'static {
    /// Decodes a message.
    fn from_received(message: &Received) -> Result<Self, Failure>;
}

impl FromReceived for Received {
    fn from_received(message: &Received) -> Result<Self, Failure> {
        Ok(message.clone())
    }
}

/// A JSON payload. It dereferences to the value.
#[derive(Clone, Debug)]
pub struct Json<T> {
    value: T,
    message: Received,
}

impl<T> Json<T> {
    /// The message that carried it, with its id, key and headers.
    pub fn message(&self) -> &Received {
        &self.message
    }

    /// The value.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T: DeserializeOwned + Send + 'static> FromReceived for Json<T> {
    fn from_received(message: &Received) -> Result<Self, Failure> {
        Ok(Self { value: message.json()?, message: message.clone() })
    }
}

impl<T> Deref for Json<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Json<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
