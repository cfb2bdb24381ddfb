//! Keys, and how an invalidation names them: a string as it is, and anything else as JSON.

use std::hash::Hash;

use evenkeel_outbox::{INVALIDATIONS, Message};
use evenkeel_store::{Error, Result};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// What a cache's key must be. Integers, strings, ids, and tuples or structs of those all are.
pub trait Key: Hash + Eq + Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Key for K {}

/// The message that invalidates a key, for a writer that does not have the cache. Enqueue it in the outbox.
pub fn invalidation<K: Key>(cache: &str, key: &K) -> Result<Message> {
    let invalid =
        |problem| Error::Invalid(format!("cannot invalidate a key of the cache `{cache}`: {problem}"));
    let text = match serde_json::to_string(key).map_err(|error| invalid(error.to_string()))? {
        json if json.starts_with('"') => serde_json::from_str(&json).unwrap_or(json),
        json => json,
    };
    if !readings::<K>(text.as_bytes()).contains(key) {
        return Err(invalid(
            "it is read back as another key; its type must serialise all that `Eq` compares".into(),
        ));
    }
    Ok(Message::bytes(INVALIDATIONS, text).key(cache))
}

/// The message that invalidates a whole cache.
pub fn invalidation_of_all(cache: &str) -> Message {
    Message::tombstone(INVALIDATIONS, cache)
}

/// Every key that a payload may stand for. `null` is both `None` and `Some("null")`.
pub(crate) fn readings<K: Key>(payload: &[u8]) -> Vec<K> {
    let text = str::from_utf8(payload).ok().and_then(|text| K::deserialize(Value::from(text)).ok());
    text.into_iter().chain(serde_json::from_slice(payload).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_is_read_as_every_key_that_it_may_mean() {
        assert_eq!(readings::<i64>(b"7"), [7]);
        assert_eq!(readings::<String>(b"7"), ["7"]);
        assert_eq!(readings::<(String, u8)>(br#"["a", 1]"#), [("a".into(), 1)]);
        assert_eq!(readings::<Option<String>>(b"null"), [Some("null".into()), None]);
        assert!(readings::<i64>(b"seven").is_empty());
    }

    #[test]
    fn a_key_that_other_instances_would_misread_is_refused() {
        #[derive(Clone, PartialEq, Eq, Hash, Serialize, serde::Deserialize)]
        struct Lossy(u8, #[serde(skip)] u8);
        assert!(
            invalidation("c", &Lossy(1, 2)).unwrap_err().to_string().contains("read back as another key")
        );
        assert!(
            invalidation("c", &"\"quoted\"\0".to_owned()).is_ok() && invalidation("c", &u128::MAX).is_ok()
        );
    }
}
