//! Messages as they are stored, and pages of them.

use std::{borrow::Cow, ops::Range};

use jiff::Timestamp;

use crate::{Result, Row};

/// A stored message, borrowed from its page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// Its number in the outbox; `None` once it has left it.
    pub seq: Option<i64>,
    /// Its id, unique within its source.
    pub id: &'a str,
    /// The outbox or the producer that it came from.
    pub source: &'a str,
    /// Where it goes.
    pub topic: &'a str,
    /// Messages of one topic and key keep their order. `None` has no order.
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone.
    pub payload: Option<&'a [u8]>,
    /// What kind of event it is.
    pub event_type: Option<&'a str>,
    /// The payload's media type.
    pub content_type: Option<&'a str>,
    /// Its headers, as JSON text.
    pub headers: Option<&'a str>,
    /// When it was enqueued.
    pub created_at: Timestamp,
    /// When it falls due, if it is scheduled.
    pub deliver_at: Option<Timestamp>,
    /// Its size, if its payload and headers were too large to read. A publisher is given no such record.
    pub unread: Option<usize>,
}

impl Record<'_> {
    /// The bytes of its parts that can be large.
    pub fn size(&self) -> usize {
        let parts = [self.key, self.payload, self.headers.map(str::as_bytes)];
        self.unread.unwrap_or_else(|| parts.iter().flatten().map(|part| part.len()).sum())
    }
}

/// Records packed into shared buffers, since a page of thousands is made many times a second.
#[derive(Debug, Default)]
pub struct Records {
    text: String,
    bytes: Vec<u8>,
    spans: Vec<Spans>,
}

#[derive(Debug)]
struct Spans {
    seq: Option<i64>,
    text: [Option<Range<usize>>; 6],
    bytes: [Option<Range<usize>>; 2],
    created_at: Timestamp,
    deliver_at: Option<Timestamp>,
    unread: Option<usize>,
}

impl Records {
    /// How much its buffers hold, for sizing the next page.
    pub fn shape(&self) -> [usize; 3] {
        [self.text.len(), self.bytes.len(), self.spans.len()]
    }

    /// An empty page with a little more room than the given [`shape`](Self::shape).
    pub fn with_room(shape: [usize; 3]) -> Self {
        let [text, bytes, records] = shape.map(|size| size + size / 16);
        Self {
            text: String::with_capacity(text),
            bytes: Vec::with_capacity(bytes),
            spans: Vec::with_capacity(records),
        }
    }

    /// Adds a row of seq, id, topic, key, payload, event type, content type, headers, creation and due time, and the
    /// size if it was left unread.
    pub fn push_row(&mut self, row: &Row, source: &str) -> Result<()> {
        let mut text = [None, None, None, None, None, Some(self.add_text(source))];
        for (span, column) in text.iter_mut().zip([1, 2, 5, 6, 7]) {
            *span = row.get::<Option<Cow<'_, str>>>(column)?.map(|text| self.add_text(&text));
        }
        let bytes =
            [row.get(3)?, row.get(4)?].map(|bytes: Option<&[u8]>| bytes.map(|bytes| self.add_bytes(bytes)));
        let (created_at, deliver_at) = (row.get(8)?, row.get::<Option<Timestamp>>(9)?);
        // A time that had already come is no schedule: the message keeps its place in its key.
        let deliver_at = deliver_at.filter(|due| *due > created_at);
        let unread = row.get::<Option<i64>>(10)?.map(|size| size as usize);
        self.spans.push(Spans { seq: row.get(0)?, text, bytes, created_at, deliver_at, unread });
        Ok(())
    }

    fn add_text(&mut self, text: &str) -> Range<usize> {
        self.text.push_str(text);
        self.text.len() - text.len()..self.text.len()
    }

    fn add_bytes(&mut self, bytes: &[u8]) -> Range<usize> {
        self.bytes.extend_from_slice(bytes);
        self.bytes.len() - bytes.len()..self.bytes.len()
    }

    /// The records, in the order in which they were added.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Record<'_>> + ExactSizeIterator + Clone + Send {
        self.spans.iter().map(|spans| {
            let text = |index: usize| spans.text[index].clone().map(|span| &self.text[span]);
            let bytes = |index: usize| spans.bytes[index].clone().map(|span| &self.bytes[span]);
            Record {
                seq: spans.seq,
                id: text(0).unwrap_or_default(),
                topic: text(1).unwrap_or_default(),
                event_type: text(2),
                content_type: text(3),
                headers: text(4),
                source: text(5).unwrap_or_default(),
                key: bytes(0),
                payload: bytes(1),
                created_at: spans.created_at,
                deliver_at: spans.deliver_at,
                unread: spans.unread,
            }
        })
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// The bytes that they take.
    pub fn size(&self) -> usize {
        self.text.len() + self.bytes.len()
    }
}
