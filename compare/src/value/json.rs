//! JSON with exact numbers: one canonical spelling of a document, and an object's members in order.

use std::{borrow::Cow, fmt};

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::Decimal;
use crate::{
    error::{Result, invalid},
    limits,
};

/// The document with sorted keys, no spacing, and each number and string in one spelling.
pub(crate) fn canonical(document: &str) -> Result<String> {
    let mut out = String::with_capacity(document.len());
    write_canonical(parse(document)?, 0, &mut out)?;
    Ok(out)
}

fn write_canonical(value: &RawValue, depth: usize, out: &mut String) -> Result<()> {
    let text = value.get();
    match text.as_bytes().first() {
        Some(b'{' | b'[') if depth == limits::NESTING => {
            return Err(invalid!("the JSON is nested past the limit of {} levels", limits::NESTING));
        }
        Some(b'{') => {
            let Object(mut members) = parse(text)?;
            // Of two members with one name the last counts, as in PostgreSQL and MySQL.
            members.reverse();
            members.sort_by(|a, b| a.0.cmp(&b.0));
            members.dedup_by(|a, b| a.0 == b.0);
            out.push('{');
            for (at, (name, member)) in members.iter().enumerate() {
                out.push_str(if at == 0 { "" } else { "," });
                write_string(name, out);
                out.push(':');
                write_canonical(member, depth + 1, out)?;
            }
            out.push('}');
        }
        Some(b'[') => {
            out.push('[');
            for (at, item) in parse::<Vec<&RawValue>>(text)?.into_iter().enumerate() {
                out.push_str(if at == 0 { "" } else { "," });
                write_canonical(item, depth + 1, out)?;
            }
            out.push(']');
        }
        Some(b'"') => write_string(&string(text)?, out),
        Some(b'-' | b'0'..=b'9') => text.parse::<Decimal>()?.normalized().write(out),
        _ => out.push_str(text),
    }
    Ok(())
}

/// The text as a JSON string.
pub(crate) fn spelled(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Appends the text as a JSON string.
#[inline(always)]
pub(crate) fn write_string(text: &str, out: &mut String) {
    if text.bytes().any(|byte| matches!(byte, ..b' ' | b'"' | b'\\')) {
        return out.push_str(&spelled(text));
    }
    out.push('"');
    out.push_str(text);
    out.push('"');
}

pub(crate) fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    // Its first line is not the file's, which the caller names.
    let place = |error: serde_json::Error| error.to_string().replace(" line 1 column ", " column ");
    // Of a number in the wrong place, the parser gives the digits in backticks.
    let quote = |error: serde_json::Error| {
        if error.is_data() { place(error).replace('`', "\"") } else { place(error) }
    };
    serde_json::from_str(text).map_err(|error| invalid!("not valid JSON: {}", quote(error)))
}

/// The content of a JSON string that the parser has passed, borrowed unless it has escapes.
#[inline]
pub(crate) fn string(text: &str) -> Result<Cow<'_, str>> {
    if text.contains('\\') { parse(text) } else { Ok(text[1..text.len() - 1].into()) }
}

/// An object's members in their order, each still unparsed.
pub(crate) struct Object<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Object<'a> {
    /// The member of that name, or the one at the end of that dotted path.
    pub(crate) fn find(&self, path: &str) -> Option<&'a RawValue> {
        let member = |name: &str| self.0.iter().rev().find(|member| member.0 == name).map(|member| member.1);
        member(path).or_else(|| {
            let (first, rest) = path.split_once('.')?;
            parse::<Object>(member(first)?.get()).ok()?.find(rest)
        })
    }
}

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Members;

        impl<'de> Visitor<'de> for Members {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'de>, A::Error> {
                let mut members = Vec::with_capacity(16);
                while let Some((Name(name), value)) = map.next_entry()? {
                    members.push((name, value));
                }
                Ok(Object(members))
            }
        }

        deserializer.deserialize_map(Members)
    }
}
