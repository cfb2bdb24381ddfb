//! Keeps the values of named fields out of what people read.
//!
//! A [`Mask`] knows names, and finds the values that a record has under them. [`Secrets`] knows those values, and
//! hides them in any text that was made from the record. For text whose record is not at hand there are
//! [`without_quotations`] and [`without_long_numbers`], which hide all that could be such a value.

mod secrets;
mod unattributed;

use std::{collections::BTreeMap, sync::Arc};

pub use secrets::Secrets;
use serde_json::{json, value::RawValue};
pub use unattributed::{without_long_numbers, without_quotations};

use crate::{Cause, Error};

/// What stands in place of a value.
pub const HIDDEN: &str = "••••";
/// JSON that is nested deeper is not searched, and counts as masked.
const DEEPEST: usize = 32;

/// The names whose values are hidden, in any letter case. Cheap to clone.
#[derive(Clone, Debug, Default)]
pub struct Mask(Arc<[String]>);

/// Is given each string and number of some data, and whether it stands under a masked name. It may replace it.
type Visitor<'a> = dyn FnMut(&str, bool) -> Option<String> + 'a;

impl Mask {
    /// This mask, with more names.
    #[must_use]
    pub fn and<S: AsRef<str>>(&self, names: impl IntoIterator<Item = S>) -> Self {
        let more = names.into_iter().map(|name| name.as_ref().trim().to_lowercase());
        Self(self.0.iter().cloned().chain(more.filter(|name| !name.is_empty())).collect())
    }

    /// Whether it has any names.
    pub fn is_on(&self) -> bool {
        !self.0.is_empty()
    }

    /// Whether a name is masked. So is a dotted path that ends in a masked name, such as `left.card`.
    pub fn covers(&self, name: &str) -> bool {
        let name = name.trim().to_lowercase();
        self.0.iter().any(|masked| {
            name.strip_suffix(masked).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        })
    }

    /// The masked values in some data.
    pub fn values_in(&self, data: &str) -> Vec<String> {
        self.values(data, false)
    }

    /// All values in some data, for when it is not known which are masked.
    pub fn all_values_in(data: &str) -> Vec<String> {
        Self::default().values(data, true)
    }

    /// Some data without its masked values, and without these secrets in its other values.
    pub fn hide(&self, data: &str, secrets: &Secrets) -> String {
        let mut changed = false;
        let shown = self.visit(data, false, &mut |value, masked| {
            let shown = if masked { HIDDEN.into() } else { secrets.hide(value) };
            changed |= shown != value;
            (shown != value).then_some(shown)
        });
        // Of two members with one name, only the last was visited.
        if changed || self.is_mentioned_in(data) { shown } else { data.into() }
    }

    fn values(&self, data: &str, all: bool) -> Vec<String> {
        let mut values = Vec::new();
        self.visit(data, all, &mut |value, masked| {
            values.extend(masked.then(|| value.to_owned()));
            None
        });
        values
    }

    fn is_mentioned_in(&self, text: &str) -> bool {
        let text = text.to_lowercase();
        self.0.iter().any(|name| text.contains(name))
    }

    /// Only JSON says which value has which name. Other data that mentions a masked name is masked as a whole.
    fn visit(&self, data: &str, masked: bool, visitor: &mut Visitor<'_>) -> String {
        if let Ok(json) = serde_json::from_str(data) {
            return self.visit_json(json, masked, 0, visitor);
        }
        if !masked && !self.is_mentioned_in(data) {
            return visitor(data, false).unwrap_or_else(|| data.into());
        }
        for word in data.split(|it: char| it.is_whitespace() || "=:&;,<>\"'".contains(it)) {
            visitor(word, true);
        }
        HIDDEN.into()
    }

    /// Leaves numbers as they are written, which a parsed value would not.
    fn visit_json(&self, json: &RawValue, masked: bool, depth: usize, visitor: &mut Visitor<'_>) -> String {
        let text = json.get();
        let shown = if text == "null" {
            return text.into();
        } else if depth > DEEPEST {
            visitor(text, true);
            json!(HIDDEN).to_string()
        } else if let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text) {
            let members = members.into_iter().map(|(name, value)| {
                let value = self.visit_json(value, masked || self.covers(&name), depth + 1, visitor);
                format!("{}:{value}", json!(visitor(&name, false).unwrap_or(name)))
            });
            format!("{{{}}}", members.collect::<Vec<_>>().join(","))
        } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
            // Names and values may also be a list of pairs, as the arguments of a statement are.
            let items =
                items.iter().map(|item| match serde_json::from_str::<(String, &RawValue)>(item.get()) {
                    Ok((name, value)) if self.covers(&name) => {
                        format!("[{},{}]", json!(name), self.visit_json(value, true, depth + 1, visitor))
                    }
                    _ => self.visit_json(item, masked, depth + 1, visitor),
                });
            format!("[{}]", items.collect::<Vec<_>>().join(","))
        } else {
            let value = serde_json::from_str::<String>(text).unwrap_or_else(|_| text.into());
            let shown = match serde_json::from_str(&value) {
                Ok(inner) if value.trim_start().starts_with(['{', '[']) => {
                    Some(self.visit_json(inner, masked, depth + 1, visitor))
                }
                _ => visitor(&value, masked),
            };
            shown.map_or_else(|| text.into(), |shown| json!(shown).to_string())
        };
        if masked { json!(HIDDEN).to_string() } else { shown }
    }
}

impl Error {
    /// The same failure in other words. Whether it is tried again does not change.
    #[must_use]
    pub fn reworded(&self, reword: impl FnOnce(&str) -> String) -> Self {
        let variant = match self {
            Self::Invalid(_) => Self::Invalid,
            Self::Missing(_) => Self::Missing,
            Self::Denied(_) => Self::Denied,
            Self::Conflict(_) => Self::Conflict,
            Self::Later(_) => Self::Later,
            Self::Setup(_) => Self::Setup,
            Self::Unavailable(_) => Self::Unavailable,
            Self::Fenced(_) => Self::Fenced,
            Self::NotRolledBack(_) => Self::NotRolledBack,
            Self::Database(_) => match self.cause() {
                Cause::Outage | Cause::Contention => Self::Unavailable,
                Cause::Transient => Self::Later,
                Cause::Permanent => Self::Invalid,
            },
        };
        variant(reword(&self.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hidden(data: &str) -> String {
        let mask = Mask::default().and(["Card"]);
        mask.hide(data, &mask.values_in(data).into_iter().collect())
    }

    #[test]
    fn a_value_is_hidden_under_its_name_and_in_the_rest_of_its_record() {
        for (data, shown) in [
            (
                r#"{"c\u0061rd":5500,"n":12345678901234567890.10}"#,
                r#"{"card":"••••","n":12345678901234567890.10}"#,
            ),
            (
                r#"{"card":{"no":"6011"},"memo":"by 6011","pan":6011}"#,
                r#"{"card":"••••","memo":"by ••••","pan":"••••"}"#,
            ),
            (r#"{"inner":"{\"card\":\"3400\"}"}"#, r#"{"inner":"{\"card\":\"••••\"}"}"#),
            (r#"[["left.card","4111"],["key.no","5"]]"#, r#"[["left.card","••••"],["key.no","5"]]"#),
            (r#"{"a":{"card":1},"a":2}"#, r#"{"a":2}"#),
            (r#"{"fields":["card","amount"]}"#, r#"{"fields":["card","amount"]}"#),
            (r#"{"card":null}"#, r#"{"card":null}"#),
            (r#"{ "b": 1, "a": 2 }"#, r#"{ "b": 1, "a": 2 }"#),
            ("card=3782", HIDDEN),
            ("plain words", "plain words"),
        ] {
            assert_eq!(hidden(data), shown);
        }
    }
}
