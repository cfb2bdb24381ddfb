//! An operation's parameters. One description checks a path, a query, a form or JSON, and gives the OpenAPI.

use evenkeel_store::{Error, Result, moment, quoted};
use serde_json::{Map, Value, json};

/// The most values of one parameter, and the most items on one page.
pub(crate) const MOST: usize = 500;

#[derive(Clone, Debug)]
pub(crate) struct Param {
    pub name: &'static str,
    pub about: &'static str,
    pub required: bool,
    kind: Kind,
    many: bool,
}

#[derive(Clone, Debug)]
enum Kind {
    Text,
    Integer,
    Boolean,
    Time,
    OneOf(Vec<String>),
    Object(&'static str),
}

fn param(name: &'static str, about: &'static str, kind: Kind) -> Param {
    Param { name, about, required: false, kind, many: false }
}

pub(crate) fn text(name: &'static str, about: &'static str) -> Param {
    param(name, about, Kind::Text)
}

pub(crate) fn integer(name: &'static str, about: &'static str) -> Param {
    param(name, about, Kind::Integer)
}

pub(crate) fn boolean(name: &'static str, about: &'static str) -> Param {
    param(name, about, Kind::Boolean)
}

/// A moment, or a date for its start in UTC.
pub(crate) fn time(name: &'static str, about: &'static str) -> Param {
    param(name, about, Kind::Time)
}

/// One of `api/schemas.rs`, which the operation itself checks.
pub(crate) fn object(name: &'static str, about: &'static str, schema: &'static str) -> Param {
    param(name, about, Kind::Object(schema))
}

pub(crate) fn one_of(
    name: &'static str,
    about: &'static str,
    choices: impl IntoIterator<Item: ToString>,
) -> Param {
    param(name, about, Kind::OneOf(choices.into_iter().map(|choice| choice.to_string()).collect()))
}

/// For a change whose subject may have changed since it was shown. A page's form must send it.
pub(crate) fn seen() -> Param {
    text(
        "seen",
        "The `seen` of the listing that this was decided on. Refuses if the subject has changed since",
    )
}

pub(crate) fn paging() -> [Param; 2] {
    [
        integer("before", "The `next` of the previous page"),
        integer("limit", "Items on a page, up to 500. The default is 50"),
    ]
}

impl Param {
    pub(crate) fn required(self) -> Self {
        Self { required: true, ..self }
    }

    /// A list in JSON, and repeated in a query or a form.
    pub(crate) fn many(self) -> Self {
        Self { many: true, ..self }
    }

    pub(crate) fn schema(&self) -> Value {
        let one = match &self.kind {
            Kind::Text => json!({ "type": "string" }),
            Kind::Integer => json!({ "type": "integer", "format": "int64", "minimum": 0 }),
            Kind::Boolean => json!({ "type": "boolean" }),
            Kind::Time => json!({ "type": "string", "format": "date-time" }),
            Kind::OneOf(choices) => json!({ "type": "string", "enum": choices }),
            Kind::Object(name) => json!({ "$ref": format!("#/components/schemas/{name}") }),
        };
        if self.many { json!({ "type": "array", "items": one, "maxItems": MOST }) } else { one }
    }

    fn read(&self, value: &Value) -> Result<Value> {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        let (read, expected) = match &self.kind {
            Kind::Text => (
                (value.is_string() && !text.contains('\0')).then(|| value.clone()),
                if value.is_string() { "text without NUL" } else { "a string" }.into(),
            ),
            Kind::Integer => (
                text.parse::<i64>().ok().filter(|number| *number >= 0).map(Into::into),
                "a whole number".into(),
            ),
            Kind::Boolean => (text.parse::<bool>().ok().map(Into::into), "true or false".into()),
            Kind::Time => {
                (moment(&text).map(|time| json!(time)), "a date, or a time like 2027-01-31T09:00Z".into())
            }
            Kind::Object(_) => (value.is_object().then(|| json!({})), "a list of objects".into()),
            Kind::OneOf(choices) => {
                (choices.contains(&text).then(|| value.clone()), format!("one of {}", choices.join(", ")))
            }
        };
        read.ok_or_else(|| Error::Invalid(format!("`{}` must be {expected}", self.name)))
    }
}

/// Checks what was given. A null is as if it was not. An empty filter must not come to mean everything.
pub(crate) fn check(params: &[Param], given: Vec<(String, Value)>) -> Result<Map<String, Value>> {
    let mut input = Map::new();
    for (name, value) in given {
        let param = params.iter().find(|param| param.name == name).ok_or_else(|| {
            let names: Vec<_> = params.iter().map(|param| param.name).collect();
            Error::Invalid(format!(
                "{} is not a parameter here; there are: {}",
                quoted(&name),
                names.join(", ")
            ))
        })?;
        if value.is_null() {
            continue;
        }
        if value == "" {
            return Err(Error::Invalid(format!("`{name}` is empty; give a value, or leave it out")));
        }
        if !param.many {
            if input.insert(name, param.read(&value)?).is_some() {
                return Err(Error::Invalid(format!("`{}` is given twice", param.name)));
            }
        } else if let Value::Array(all) = input.entry(name).or_insert_with(|| json!([])) {
            for value in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
                all.push(param.read(value)?);
            }
            if all.len() > MOST {
                return Err(Error::Invalid(format!("`{}` takes at most {MOST} values", param.name)));
            }
        }
    }
    match params.iter().find(|param| param.required && !input.contains_key(param.name)) {
        Some(missing) => Err(Error::Invalid(format!("`{}` is needed", missing.name))),
        None => Ok(input),
    }
}

/// The fields of a query or a form.
pub(crate) fn fields(bytes: &[u8]) -> impl Iterator<Item = (String, Value)> {
    url::form_urlencoded::parse(bytes).map(|(name, value)| (name.into(), value.into()))
}

/// A query or a form, without the fields that were left blank.
pub(crate) fn urlencoded(bytes: &[u8]) -> Vec<(String, Value)> {
    fields(bytes).filter(|(_, value)| value != "").collect()
}
