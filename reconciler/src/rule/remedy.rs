//! What a rule does, as a template that a discrepancy's facts turn into an exact [`Action`].

use std::{fmt, sync::Arc};

use evenkeel_compare::{Hand, Secret, Variables};
use evenkeel_http::{Address, Headers, escape};
use evenkeel_ops::template;
use evenkeel_store::{DatabaseUrl, Error, Result};
use futures_util::{FutureExt, future::BoxFuture};
use serde::Deserialize;
use serde_json::Value;

use super::Facts;
use crate::{Action, Discrepancy, Evidence, Job};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// What a rule does. Its templates and arguments can name `key.FIELD`, `left.FIELD`, `right.FIELD`, `job`, `kind`,
/// `date`, `stake`, `difference`, `currency` and `idempotency_key`.
#[derive(Clone)]
#[non_exhaustive]
pub enum Remedy {
    /// A statement on a side's database. It takes effect once.
    Sql {
        /// The side. It may be left out if only one is a database.
        on: Option<Hand>,
        /// In the database's own placeholder style.
        statement: String,
        /// The names of the values to bind, as text.
        args: Vec<String>,
        /// How many rows it must change, or `None` for any number.
        expect_rows: Option<u64>,
    },
    /// A message through the outbox. It is enqueued once.
    Publish(Publication),
    /// An HTTP call. It may be repeated, with the same `Idempotency-Key`.
    Http(Call),
    /// A function. It may be repeated, with the same idempotency key.
    Function(Arc<dyn Fn(Repair) -> BoxFuture<'static, Result<(), Failure>> + Send + Sync>),
    /// Instructions for a person.
    Manual(String),
}

/// A message that a rule enqueues.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Publication {
    /// Its topic.
    pub topic: String,
    /// A template for its key. By default, the discrepancy's key's values.
    pub key: Option<String>,
    /// Its event type.
    pub event_type: Option<String>,
    /// A template for its payload. By default, all that is known of the discrepancy.
    #[serde(default, deserialize_with = "template::read")]
    pub payload: Option<Value>,
}

/// A call that a rule makes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    /// A template for its URL.
    pub url: Secret,
    /// The default is POST.
    pub method: Option<String>,
    /// Its headers, such as `Authorization`.
    #[serde(default)]
    pub headers: Headers,
    /// A template for its body. By default, all that is known of the discrepancy, or nothing for GET and DELETE.
    #[serde(default, deserialize_with = "template::read")]
    pub body: Option<Value>,
}

/// What a [`Remedy::function`] is given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Repair {
    /// The same in every attempt. Pass it on to whatever moves the money.
    pub idempotency_key: String,
    /// What is to be repaired.
    pub discrepancy: Discrepancy,
    /// Its evidence, which has just been found to hold.
    pub evidence: Evidence,
}

impl Remedy {
    /// A statement that must change exactly one row.
    pub fn sql<'a>(on: Hand, statement: &str, args: impl IntoIterator<Item = &'a str>) -> Self {
        let args = args.into_iter().map(Into::into).collect();
        Self::Sql { on: Some(on), statement: statement.into(), args, expect_rows: Some(1) }
    }

    /// A message to this topic, with all that is known of the discrepancy.
    pub fn publish(topic: &str) -> Self {
        Self::Publish(Publication { topic: topic.into(), ..Publication::default() })
    }

    /// A POST to this URL, with all that is known of the discrepancy.
    pub fn http(url: &str) -> Self {
        Self::Http(Call { url: Secret(url.into()), method: None, headers: Headers::default(), body: None })
    }

    /// An async function. An error or a panic is a failed attempt.
    pub fn function<F>(function: impl Fn(Repair) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self::Function(Arc::new(move |repair| function(repair).boxed()))
    }

    /// The names that it asks for.
    pub(super) fn names(&self) -> Vec<String> {
        let (mut templates, json) = match self {
            Self::Sql { args, .. } => return args.clone(),
            Self::Publish(Publication { key, payload, .. }) => (key.iter().cloned().collect(), payload),
            Self::Http(Call { url, body, .. }) => (vec![url.0.clone()], body),
            Self::Function(_) => (Vec::new(), &None),
            Self::Manual(instructions) => (vec![instructions.clone()], &None),
        };
        _ = json.as_ref().map(|json| {
            template::fill(json, &mut |text| Ok(templates.push_mut(text.into()).as_str().into()))
        });
        templates.iter().flat_map(|template| Variables::names(template)).map(Into::into).collect()
    }

    pub(super) fn check(&self, job: &Job) -> Result<()> {
        match self {
            Self::Sql { on, .. } => target(*on, job).map(drop),
            Self::Publish(publication) => evenkeel_outbox::check_topic(&publication.topic),
            Self::Http(call) => call.check(),
            Self::Function(_) | Self::Manual(_) => Ok(()),
        }
    }

    /// The exact action, and where it goes, which may be secret.
    pub(crate) fn render(&self, job: &Job, facts: &Facts<'_>) -> Result<(Action, String)> {
        Ok(match self {
            Self::Sql { on, statement, args, expect_rows } => {
                let (on, database) = target(*on, job)?;
                let args =
                    args.iter().map(|name| Ok((name.clone(), facts.argument(name, database.dialect())?)));
                let (statement, args) = (statement.clone(), args.collect::<Result<_>>()?);
                // Instances may reach one database as different roles.
                let place = database.to_string().rsplit('@').next().unwrap_or_default().to_owned();
                (Action::Sql { on, statement, args, expect_rows: *expect_rows }, place)
            }
            Self::Publish(Publication { topic, key, event_type, payload }) => {
                let key = key
                    .as_ref()
                    .map_or_else(|| Ok(facts.bare_key()), |key| facts.fill(key, str::to_owned))?;
                let (topic, event_type, payload) =
                    (topic.clone(), event_type.clone(), facts.json(payload.as_ref())?);
                (Action::Publish { topic, key, event_type, payload }, String::new())
            }
            Self::Http(call) => call.render(facts)?,
            Self::Function(_) => (Action::Function, String::new()),
            Self::Manual(text) => {
                (Action::Manual { instructions: facts.fill(text, str::to_owned)? }, String::new())
            }
        })
    }
}

pub(crate) fn target(on: Option<Hand>, job: &Job) -> Result<(Hand, &DatabaseUrl)> {
    let hands = Hand::BOTH.into_iter().filter(|hand| on.is_none_or(|on| on == *hand));
    match hands.filter_map(|hand| Some((hand, job.feed(hand).database()?))).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        _ => Err(Error::Invalid(
            "`on` must be \"left\" or \"right\", and name a side with a `database`; to change rows on `shards`, \
             `publish` a message for a sharded consumer"
                .into(),
        )),
    }
}

impl Call {
    fn method(&self) -> String {
        self.method.as_deref().unwrap_or("POST").to_uppercase()
    }

    fn check(&self) -> Result<()> {
        if !["POST", "PUT", "PATCH", "DELETE", "GET"].contains(&self.method().as_str()) {
            return Err(Error::Invalid("`method` must be POST, PUT, PATCH, DELETE or GET".into()));
        }
        if self.url.0.parse::<Address>()?.expose().host_str().is_none_or(|host| host.contains('{')) {
            return Err(Error::Invalid(
                "a record must not choose the host that is called; put it in the path".into(),
            ));
        }
        Ok(())
    }

    fn render(&self, facts: &Facts<'_>) -> Result<(Action, String)> {
        let fill = |template: &str| facts.fill(template, escape);
        let (path, query) = self.url.0.split_once('?').unwrap_or((&self.url.0, ""));
        // A URL reads these as "this folder" and "the one above", however they are escaped.
        if Variables::names(path)
            .any(|name| matches!(facts.get(name).ok().flatten().as_deref(), Some("" | "." | "..")))
        {
            return Err(Error::Invalid(
                "a value that is empty or only dots cannot be put in a URL's path".into(),
            ));
        }
        // A constant in the query may be a token, and so may a long one in the path.
        let shown = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| match pair.split_once('=') {
            Some((name, value)) if value.contains('{') => fill(&format!("{name}={value}")),
            Some((name, _)) => Ok(format!("{name}=…")),
            None => Ok("…".into()),
        });
        let is_token = |(at, part): (usize, &str)| {
            at > 2 && part.len() >= 16 && !part.contains('{') && part.contains(char::is_numeric)
        };
        let path = path
            .split('/')
            .enumerate()
            .map(|part| if is_token(part) { "*" } else { part.1 })
            .collect::<Vec<_>>()
            .join("/");
        let (shown, address) =
            (shown.collect::<Result<Vec<_>>>()?.join("&"), fill(&path)?.parse::<Address>()?);
        let url = format!(
            "{address:?}{}{}{shown}",
            address.expose().path(),
            if shown.is_empty() { "" } else { "?" }
        );
        let method = self.method();
        let has_body = self.body.is_some() || !matches!(method.as_str(), "GET" | "DELETE");
        let body = has_body.then(|| facts.json(self.body.as_ref())).transpose()?;
        Ok((Action::Http { method, url, body }, fill(&self.url.0)?))
    }
}

impl fmt::Debug for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sql { .. } => "Sql",
            Self::Publish(_) => "Publish",
            Self::Http(_) => "Http",
            Self::Function(_) => "Function",
            Self::Manual(_) => "Manual",
        })
    }
}
