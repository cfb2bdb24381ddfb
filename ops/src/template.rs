//! JSON with placeholders, for the bodies of calls and messages.

use evenkeel_store::Result;
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;

/// A template with each of its strings replaced. What is filled in stays a value, whatever characters it has.
pub fn fill(template: &Json, replace: &mut impl FnMut(&str) -> Result<Json>) -> Result<Json> {
    Ok(match template {
        Json::String(text) => replace(text)?,
        Json::Array(items) => items.iter().map(|item| fill(item, replace)).collect::<Result<_>>()?,
        Json::Object(members) => members
            .iter()
            .map(|(name, value)| Ok((name.clone(), fill(value, replace)?)))
            .collect::<Result<_>>()?,
        other => other.clone(),
    })
}

/// Reads a template that is given as a table, or as JSON in a string.
pub fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Json>, D::Error> {
    match Json::deserialize(from)? {
        Json::String(text) => serde_json::from_str(&text).map_err(|error| {
            serde::de::Error::custom(format!("it is not JSON ({error}); a placeholder goes inside a string"))
        }),
        table => Ok(Some(table)),
    }
}
