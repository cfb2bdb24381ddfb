//! Hides the values of named fields in whatever leaves the dashboard.
//!
//! A value is hidden where it stands under its name in users' data. It is then also hidden wherever else the same
//! reply spells it out, as in a URL that a rule has built from it, or in an error.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use evenkeel_reconciler::Run;
use serde_json::{Value, json, value::RawValue};

pub(crate) const HIDDEN: &str = "••••";
/// The members under which a reply has users' own names.
const DATA: [&str; 6] = ["values", "key", "headers", "payload", "body", "args"];
/// The members that have text into which a value may have been put.
const PROSE: [&str; 7] = ["url", "instructions", "error", "note", "reason", "message", "notes"];
/// A shorter value would be found all over.
const SHORTEST: usize = 4;

/// A member that a reply has only so that its hidden values are known. It is always removed.
pub(crate) const CONTEXT: &str = "mask_context";

#[derive(Clone, Debug, Default)]
pub(crate) struct Mask(Arc<[String]>);

impl Mask {
    pub(crate) fn new<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> Self {
        Self(
            names
                .into_iter()
                .map(|name| name.as_ref().trim().to_lowercase())
                .filter(|name| !name.is_empty())
                .collect(),
        )
    }

    pub(crate) fn is_on(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn apply(&self, reply: &mut Value) {
        let mut hidden = BTreeSet::new();
        if self.is_on() {
            self.hide(reply, false, &mut hidden);
            // The longest first, so that no value is left in part.
            let mut hidden: Vec<_> =
                hidden.into_iter().filter(|text: &String| text.len() >= SHORTEST).collect();
            hidden.sort_by_key(|text| usize::MAX - text.len());
            scrub(reply, false, &hidden);
        }
    }

    /// A message's masked values, for its [`CONTEXT`]. They are far smaller than its payload may be.
    pub(crate) fn context(&self, headers: Value, payload: Option<&[u8]>) -> Value {
        let mut contents = json!({ "headers": headers, "payload": payload.map(String::from_utf8_lossy) });
        let mut hidden = BTreeSet::new();
        self.hide(&mut contents, false, &mut hidden);
        let pairs =
            self.0.first().into_iter().flat_map(|name| hidden.iter().map(move |value| json!([name, value])));
        json!({ "args": pairs.collect::<Value>() })
    }

    /// A run's key is bare values, and its error may quote a cell, with no record to tell what is masked.
    pub(crate) fn run(&self, mut run: Run) -> Run {
        if let Some(key) = run.key.take_if(|_| self.is_on()) {
            run.error = run.error.map(|error| error.replace(&key, HIDDEN));
            run.key = Some(HIDDEN.into());
        }
        if let Some(error) = run.error.as_mut().filter(|error| self.is_named_in(error)) {
            *error = format!("the error is about a masked field; `evenkeel runs show {}` has it", run.id);
        }
        run
    }

    /// Whether a text mentions a masked name, and so may have its value too.
    pub(crate) fn is_named_in(&self, text: &str) -> bool {
        let lower = text.to_lowercase();
        self.0.iter().any(|name| lower.contains(name))
    }

    fn names(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        self.0.iter().any(|masked| {
            name.strip_suffix(masked).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        })
    }

    fn hide(&self, value: &mut Value, in_data: bool, hidden: &mut BTreeSet<String>) {
        match value {
            Value::Object(members) => {
                for (name, member) in members {
                    match member {
                        _ if in_data && self.names(name) => conceal(member, hidden),
                        Value::String(text) if name == "payload" && !in_data => {
                            *text = self.payload(text, hidden)
                        }
                        _ => self.hide(member, in_data || DATA.contains(&name.as_str()), hidden),
                    }
                }
            }
            Value::Array(items) => match &mut items[..] {
                // An argument of a statement, after its name.
                [Value::String(name), argument] if in_data && self.names(name) => conceal(argument, hidden),
                items => items.iter_mut().for_each(|item| self.hide(item, in_data, hidden)),
            },
            _ => {}
        }
    }

    /// A message's payload is text. If it is not JSON and mentions a masked name, all of it is hidden.
    fn payload(&self, text: &str, hidden: &mut BTreeSet<String>) -> String {
        match serde_json::from_str::<&RawValue>(text) {
            _ if !text.contains('\\') && !self.is_named_in(text) => text.into(),
            Ok(json) => self.raw(json, 0, hidden),
            Err(_) => {
                // The value is taken to be among the words that follow its name.
                let words: Vec<_> = text
                    .split(|it: char| it.is_whitespace() || "=:&;,<>\"'".contains(it))
                    .filter(|word| !word.is_empty())
                    .collect();
                let following = words
                    .iter()
                    .enumerate()
                    .filter(|(_, word)| self.is_named_in(word))
                    .flat_map(|(at, _)| words[at + 1..].iter().take(4));
                hidden.extend(following.map(|word| word.to_string()));
                HIDDEN.into()
            }
        }
    }

    /// Leaves numbers as they are written, which a parsed value would not.
    fn raw(&self, json: &RawValue, depth: usize, hidden: &mut BTreeSet<String>) -> String {
        let text = json.get();
        if depth > 32 {
            json!(HIDDEN).to_string()
        } else if let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text) {
            let member = |(name, value): (&String, &&RawValue)| {
                if !self.names(name) {
                    return format!("{}:{}", json!(name), self.raw(value, depth + 1, hidden));
                }
                // As it is written, for a number's sake, and as it reads.
                hidden.insert(value.get().trim_matches('"').into());
                learn(&serde_json::from_str(value.get()).unwrap_or_default(), hidden);
                format!("{}:{}", json!(name), json!(HIDDEN))
            };
            format!("{{{}}}", members.iter().map(member).collect::<Vec<_>>().join(","))
        } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
            format!(
                "[{}]",
                items.iter().map(|item| self.raw(item, depth + 1, hidden)).collect::<Vec<_>>().join(",")
            )
        } else if let Some(inner) =
            serde_json::from_str::<String>(text).ok().filter(|inner| inner.starts_with(['{', '[']))
        {
            json!(
                serde_json::from_str(&inner)
                    .map_or_else(|_| inner.clone(), |json| self.raw(json, depth + 1, hidden))
            )
            .to_string()
        } else {
            text.into()
        }
    }
}

fn conceal(value: &mut Value, hidden: &mut BTreeSet<String>) {
    if !value.is_null() {
        learn(value, hidden);
        *value = HIDDEN.into();
    }
}

fn learn(value: &Value, hidden: &mut BTreeSet<String>) {
    match value {
        Value::String(text) => _ = hidden.insert(text.clone()),
        Value::Number(number) => _ = hidden.insert(number.to_string()),
        Value::Array(items) => items.iter().for_each(|item| learn(item, hidden)),
        Value::Object(members) => members.values().for_each(|member| learn(member, hidden)),
        Value::Null | Value::Bool(_) => {}
    }
}

fn scrub(value: &mut Value, in_text: bool, hidden: &[String]) {
    match value {
        Value::String(text) if in_text || text.contains("://") => {
            let decoded = percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
            let found: Vec<_> =
                hidden.iter().filter(|secret| text.contains(*secret) || decoded.contains(*secret)).collect();
            if !found.is_empty() {
                let source =
                    if found.iter().all(|secret| text.contains(*secret)) { text.clone() } else { decoded };
                *text = found.iter().fold(source, |text, secret| text.replace(*secret, HIDDEN));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| scrub(item, in_text, hidden)),
        Value::Object(members) => {
            members.remove(CONTEXT);
            for (name, member) in members {
                let name = name.as_str();
                scrub(
                    member,
                    in_text || PROSE.contains(&name) || (DATA.contains(&name) && name != "values"),
                    hidden,
                );
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_masked_value_is_hidden_under_its_name_and_wherever_it_was_put() {
        let mut reply = json!({
            "id": 7,
            "evidence": { "left": [{ "values": { "Card": "4111 1111", "amount": "10.00", "id": null } }] },
            "action": { "url": "https://psp/refund/4111%201111", "args": [["left.card", "4111 1111"], ["key.no", "5"]] },
            "error": "4111 1111 is blocked",
            "payload": r#"{"n":12345678901234567890.10,"who":[{"c\u0061rd":5500}],"inner":"{\"card\":\"3400\"}"}"#,
            "other": { "payload": "card=3782", "key": "3782" },
            "nested": { "payload": r#"{"card":["6011","M\u00fcller"]}"#, "error": "6011, Müller", "try": "http://psp/6011" },
            CONTEXT: {},
        });
        Mask::new(["card", "id"]).apply(&mut reply);
        let text = reply.to_string();
        assert!(
            ["4111", "5500", "3400", "3782", "6011", "Müller", CONTEXT]
                .iter()
                .all(|secret| !text.contains(secret)),
            "{text}"
        );
        assert!(
            ["\"id\":7", "10.00", "12345678901234567890.10", "[\"key.no\",\"5\"]", "is blocked"]
                .iter()
                .all(|kept| text.contains(kept)),
            "{text}"
        );
    }
}
