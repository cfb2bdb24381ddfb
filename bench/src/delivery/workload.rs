//! The messages of a run. Each is a function of its number, so what arrives can be checked without a copy.

use std::ops::Range;

/// What the messages look like and how they are written.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Shape {
    pub(super) messages: usize,
    pub(super) payload_bytes: usize,
    pub(super) keys: usize,
    pub(super) topics: usize,
    pub(super) partitions: i32,
    pub(super) per_transaction: usize,
}

impl Shape {
    pub(super) const STANDARD: Self = Self {
        messages: 1_000_000,
        payload_bytes: 256,
        keys: 10_000,
        topics: 1,
        partitions: 6,
        per_transaction: 100,
    };
}

#[derive(Clone)]
pub(super) struct Workload {
    pub(super) messages: usize,
    pub(super) shape: Shape,
    topics: Vec<String>,
    /// Order lines in JSON, all of one length. A payload holds a run of them.
    lines: String,
}

pub(super) struct Message<'a> {
    pub(super) topic: &'a str,
    pub(super) key: String,
    pub(super) payload: String,
}

const START: &str = r#"{"number":"#;
const LINE_BYTES: usize = r#",{"sku":"A12345","quantity":1,"price":"12.34"}"#.len();
/// So many that a batch seldom holds one twice, and compresses as real events do.
const LINES: usize = 200_000;

impl Workload {
    pub(super) fn new(shape: Shape, topics: &[String]) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let line = |_| {
            let (shelf, item, quantity) = (random.uppercase(), random.u32(10_000..100_000), random.u8(1..10));
            let (units, cents) = (random.u8(10..100), random.u8(10..100));
            format!(r#",{{"sku":"{shelf}{item}","quantity":{quantity},"price":"{units}.{cents}"}}"#)
        };
        Self {
            messages: shape.messages,
            shape,
            topics: topics.to_vec(),
            lines: (0..LINES).map(line).collect(),
        }
    }

    pub(super) fn message(&self, number: usize) -> Message<'_> {
        let Shape { payload_bytes, keys, .. } = self.shape;
        let mut random = fastrand::Rng::with_seed(number as u64);
        let mut payload = String::with_capacity(payload_bytes);
        payload.extend([START, &number.to_string(), r#","lines":["#]);
        let count = (payload_bytes - payload.len() - 2) / LINE_BYTES;
        let first = random.usize(..LINES - count);
        payload.push_str(self.lines[first * LINE_BYTES..][..count * LINE_BYTES].trim_start_matches(','));
        payload.extend([&" ".repeat(payload_bytes - payload.len() - 2), "]}"]);
        let key = random.usize(..keys);
        Message { topic: &self.topics[key % self.topics.len()], key: format!("customer-{key}"), payload }
    }

    /// The messages' numbers, `size` at a time.
    pub(super) fn chunks(&self, size: usize) -> impl Iterator<Item = Range<usize>> {
        (0..self.messages).step_by(size).map(move |first| first..self.messages.min(first + size))
    }

    pub(super) fn number_of(&self, payload: &[u8]) -> Option<usize> {
        let digits = payload.strip_prefix(START.as_bytes())?.split(|&byte| byte == b',').next()?;
        str::from_utf8(digits).ok()?.parse().ok().filter(|&number| number < self.messages)
    }
}

#[cfg(test)]
mod tests {
    use super::{Shape, Workload};

    #[test]
    fn a_payload_is_json_of_exactly_the_size_asked_for() {
        for payload_bytes in [50, 256, 500_000] {
            let workload = Workload::new(Shape { payload_bytes, ..Shape::STANDARD }, &["orders".into()]);
            let payload = workload.message(999_999).payload;
            assert_eq!(payload.len(), payload_bytes);
            assert_eq!(serde_json::from_str::<serde_json::Value>(&payload).unwrap()["number"], 999_999);
            assert_eq!(workload.number_of(payload.as_bytes()), Some(999_999));
        }
    }
}
