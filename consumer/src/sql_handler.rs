//! A handler that is one SQL statement, with arguments picked from the message.

use std::{borrow::Cow, collections::HashMap, str::FromStr, sync::Arc};

use evenkeel_outbox::wire::json_text;
use evenkeel_store::{Link, Value, rehearse, run_statement_as_given};
use serde_json::value::RawValue;
use tokio::sync::OnceCell;

use crate::{Failure, Received, handler::Route};

struct Argument {
    name: String,
    part: Part,
    optional: bool,
}

enum Part {
    Id,
    Topic,
    Key,
    Type,
    Payload,
    Field(Vec<String>),
    Header(String),
}

impl FromStr for Argument {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.strip_suffix('?').unwrap_or(text);
        let part = match name.split_once('.').unwrap_or((name, "")) {
            _ if name.ends_with('.') => None,
            ("id", "") => Some(Part::Id),
            ("topic", "") => Some(Part::Topic),
            ("key", "") => Some(Part::Key),
            ("type", "") => Some(Part::Type),
            ("payload", "") => Some(Part::Payload),
            ("payload", path) => Some(Part::Field(path.split('.').map(Into::into).collect())),
            ("headers", header) if !header.is_empty() => Some(Part::Header(header.into())),
            _ => None,
        };
        let part = part.ok_or_else(|| {
            format!("has the unknown argument {text:?}: use id, topic, key, type, payload, payload.FIELD or headers.NAME")
        })?;
        Ok(Self { name: name.into(), part, optional: name != text })
    }
}

impl Argument {
    /// What is missing parks the message, since a NULL in its place could book a wrong amount in silence.
    fn value<'m>(&self, message: &'m Received) -> Result<Option<Cow<'m, str>>, Failure> {
        let name = &self.name;
        let text = |bytes: Option<&'m [u8]>| match bytes.map(str::from_utf8).transpose() {
            Ok(text) => Ok(text.map(Cow::Borrowed)),
            Err(error) => Err(Failure::give_up(format_args!("its {name} is not UTF-8 text: {error}"))),
        };
        let missing = || match self.optional {
            true => Ok(None),
            false => {
                Err(Failure::give_up(format_args!("it has no {name}; write \"{name}?\" if that may be NULL")))
            }
        };
        match &self.part {
            Part::Id => Ok(Some(message.id().into())),
            Part::Topic => Ok(Some(message.topic().into())),
            Part::Type => Ok(message.event_type().map(Into::into)),
            Part::Key => text(message.key_bytes()),
            Part::Payload => text(message.payload()),
            Part::Header(header) => {
                message.header(header).map_or_else(missing, |value| Ok(Some(value.into())))
            }
            Part::Field(path) => {
                match path.iter().try_fold(message.json()?, |value, step| child(value, step)) {
                    Some(value) => json_text(value).map_err(Failure::give_up),
                    None => missing(),
                }
            }
        }
    }
}

fn child<'j>(value: &'j RawValue, step: &str) -> Option<&'j RawValue> {
    match value.get().as_bytes().first()? {
        b'{' => serde_json::from_str::<HashMap<String, &RawValue>>(value.get()).ok()?.remove(step),
        _ => serde_json::from_str::<Vec<&RawValue>>(value.get())
            .ok()?
            .get(step.parse::<usize>().ok()?)
            .copied(),
    }
}

fn parse(args: &[String]) -> Result<Vec<Argument>, String> {
    args.iter().map(|arg| arg.parse()).collect()
}

struct SqlHandler {
    statement: String,
    arguments: Vec<Argument>,
    rehearsed: OnceCell<()>,
}

impl SqlHandler {
    async fn handle(&self, message: &Received, mut link: Link<'_>) -> Result<(), Failure> {
        let values =
            self.arguments.iter().map(|it| it.value(message).map(Value::Text)).collect::<Result<_, _>>()?;
        self.rehearsed.get_or_try_init(|| rehearse(&mut link, &self.statement, self.arguments.len())).await?;
        Ok(run_statement_as_given(&mut link, &self.statement, values).await.map(drop)?)
    }
}

pub(crate) fn routes(topics: &[String], statement: &str, args: &[String]) -> Result<Vec<Route>, String> {
    if statement.trim().is_empty() {
        return Err("has no SQL".into());
    }
    let handler = Arc::new(SqlHandler {
        statement: statement.into(),
        arguments: parse(args)?,
        rehearsed: OnceCell::new(),
    });
    let route = |topic: &String| {
        let handler = handler.clone();
        Route::new(topic, None, false, move |messages, connection| {
            let (handler, link) = (handler.clone(), Link::borrowed(connection, None));
            Box::pin(
                async move { handler.handle(messages[0], link).await.map_err(|failure| (None, failure)) },
            )
        })
    };
    Ok(topics.iter().map(route).collect())
}

pub(crate) fn business_key(
    args: &[String],
) -> Result<impl Fn(&Received) -> Result<String, Failure> + use<>, String> {
    let arguments = parse(args)?;
    if arguments.is_empty() {
        return Err("has a business key of no parts".into());
    }
    Ok(move |message: &Received| {
        let parts =
            arguments.iter().map(|argument| argument.value(message)).collect::<Result<Vec<_>, _>>()?;
        if parts.iter().all(|part| part.as_ref().is_none_or(|part| part.is_empty())) {
            return Err(Failure::give_up("its business key is empty"));
        }
        Ok(serde_json::json!(parts).to_string())
    })
}
