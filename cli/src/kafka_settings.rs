//! `[kafka]`: the brokers, their properties and the login.

use std::{
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use evenkeel_outbox::{Kafka, kafka::Token};
use serde::Deserialize;
use toml::{Table, Value};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct KafkaSection {
    pub(crate) brokers: Option<String>,
    properties: Table,
    token_command: Vec<String>,
}

impl KafkaSection {
    pub(crate) fn kafka(&self) -> Result<Option<Kafka>> {
        let Self { brokers, properties, token_command } = self;
        let Some(brokers) = brokers else { return Ok(None) };
        ensure!(!brokers.trim().is_empty(), "`brokers` under [kafka] is empty: give HOST:PORT, or remove it");
        ensure!(
            !brokers.contains('@'),
            "brokers are given as HOST:PORT; a login goes in `properties` under [kafka]"
        );
        let mut kafka = set_properties(Kafka::new(brokers), "", properties)?;
        if !token_command.is_empty() {
            let command = token_command.clone();
            kafka = kafka.oauth(move || Ok(fetch_token(&command)?));
        }
        Ok(Some(kafka))
    }
}

/// TOML reads a dotted name without quotes as nested tables.
fn set_properties(kafka: Kafka, prefix: &str, properties: &Table) -> Result<Kafka> {
    properties.iter().try_fold(kafka, |kafka, (name, value)| {
        let name = format!("{prefix}{name}");
        Ok(match value {
            Value::Table(nested) => set_properties(kafka, &format!("{name}."), nested)?,
            Value::String(text) => kafka.property(&name, text)?,
            other => kafka.property(&name, &other.to_string())?,
        })
    })
}

/// Runs a command that prints an OAuth token response.
fn fetch_token(command: &[String]) -> Result<Token> {
    #[derive(Deserialize)]
    struct Response {
        access_token: String,
        expires_in: u64,
    }
    let [program, arguments @ ..] = command else { bail!("`token_command` is empty") };
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run the token command {program}"))?;
    ensure!(output.status.success(), "the token command {program} failed: {}", output.status);
    // The parser's error could quote the token.
    let response: Response = serde_json::from_slice(&output.stdout).map_err(|_| {
        anyhow!("the token command {program} must print JSON with `access_token` and `expires_in`")
    })?;
    let expires_in = Duration::from_secs(response.expires_in);
    Ok(Token { value: response.access_token, principal: "evenkeel".into(), expires_in })
}
