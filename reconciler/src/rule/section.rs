//! A rule as `[[jobs.NAME.compensations]]` spells it.

use std::num::NonZeroU32;

use evenkeel_compare::{Condition, Hand, Secret, scalar};
use evenkeel_http::Headers;
use evenkeel_store::{Error, Length, Result};
use serde::{Deserialize, Deserializer};

use super::{Approvals, Call, Publication, Remedy, Rule, Trigger};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    name: String,
    #[serde(deserialize_with = "scalar::words")]
    when: Vec<String>,
    #[serde(default, deserialize_with = "scalar::words")]
    fields: Vec<String>,
    #[serde(rename = "where")]
    condition: Option<Condition>,
    approvals: Option<Approvals>,
    #[serde(default)]
    settles: bool,
    #[serde(default)]
    repeatable: bool,
    max_attempts: Option<NonZeroU32>,
    timeout: Option<Length>,

    on: Option<Hand>,
    sql: Option<String>,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default, deserialize_with = "scalar::some")]
    expect_rows: Option<String>,
    #[serde(default, deserialize_with = "publication")]
    publish: Option<Publication>,
    #[serde(default, deserialize_with = "call")]
    http: Option<Call>,
    #[serde(default, deserialize_with = "scalar::some")]
    manual: Option<String>,
}

fn publication<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Publication>, D::Error> {
    scalar::word_or_table(from, |topic| Publication { topic, ..Publication::default() }).map(Some)
}

fn call<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Call>, D::Error> {
    scalar::word_or_table(from, |url| Call {
        url: Secret(url),
        method: None,
        headers: Headers::default(),
        body: None,
    })
    .map(Some)
}

impl TryFrom<Section> for Rule {
    type Error = Error;

    fn try_from(section: Section) -> Result<Self> {
        let refuse = |cause: &str| Error::Invalid(format!("the rule {:?}: {cause}", section.name));
        if section.sql.is_none() && (!section.args.is_empty() || section.expect_rows.is_some()) {
            return Err(refuse("`args` and `expect_rows` apply only to `sql`"));
        }
        let expect_rows = match section.expect_rows.as_deref().unwrap_or("1") {
            "any" => None,
            count => Some(count.parse().map_err(|_| refuse("`expect_rows` is a number, or \"any\""))?),
        };
        let remedy =
            match (section.sql, section.publish, section.http, section.manual.filter(|text| text != "false"))
            {
                (Some(statement), None, None, None) => {
                    Remedy::Sql { on: section.on, statement, args: section.args, expect_rows }
                }
                (None, Some(publication), None, None) => Remedy::Publish(publication),
                (None, None, Some(call), None) => Remedy::Http(call),
                (None, None, None, Some(text)) if text == "true" => {
                    Remedy::Manual("Settle it by hand.".into())
                }
                (None, None, None, Some(instructions)) => Remedy::Manual(instructions),
                _ => return Err(refuse("it needs exactly one of `sql`, `publish`, `http` and `manual`")),
            };
        let when =
            section.when.iter().map(|kind| kind.parse().map_err(|error| refuse(&format!("`when`: {error}"))));
        let trigger = Trigger {
            when: when.collect::<Result<_>>()?,
            fields: section.fields,
            condition: section.condition,
        };
        let mut rule = Self::triggered(&section.name, trigger, remedy);
        rule.approvals = section.approvals.unwrap_or(rule.approvals);
        rule.retry.max_attempts = section.max_attempts.map_or(rule.retry.max_attempts, NonZeroU32::get);
        Ok(Self {
            settles: section.settles,
            repeatable: section.repeatable,
            timeout: section.timeout.map_or(rule.timeout, |it| it.0),
            ..rule
        })
    }
}
