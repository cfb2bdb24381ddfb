//! Reading a TOML file of settings.

use std::{env, fs, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use toml::{Table, Value};

/// Reads a file, with each `${NAME}` in a value taken from the environment.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_adjusted(path, |_| Ok(()))
}

/// Like [`read`], with a change to the file's values before they are understood.
pub(crate) fn read_adjusted<T: DeserializeOwned>(
    path: &Path,
    adjust: impl FnOnce(&mut Table) -> Result<()>,
) -> Result<T> {
    let parse = || {
        let text = fs::read_to_string(path)?;
        // The parser's own report quotes the line, which may hold a password.
        let table = text.parse::<Table>().map_err(|error| {
            let line =
                text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|byte| *byte == b'\n');
            anyhow!("line {}: {}", line.count() + 1, error.message())
        })?;
        let mut settings = Value::Table(table);
        substitute(&mut settings)?;
        settings.as_table_mut().map(adjust).transpose()?;
        settings.try_into().map_err(|error| anyhow!(explain(&error)))
    };
    parse().with_context(|| format!("cannot use {}", path.display()))
}

fn substitute(value: &mut Value) -> Result<()> {
    match value {
        Value::String(text) => *text = expand(text)?,
        Value::Array(values) => values.iter_mut().try_for_each(substitute)?,
        Value::Table(table) => table.iter_mut().try_for_each(|(_, value)| substitute(value))?,
        _ => {}
    }
    Ok(())
}

fn expand(mut rest: &str) -> Result<String> {
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        text += before;
        if before.ends_with('$') {
            text.push('{');
            rest = after;
            continue;
        }
        let (name, after) =
            after.split_once('}').context("a `${` is not closed; write `$${` for those characters")?;
        text += &env::var(name).map_err(|_| anyhow!("the environment variable {name} is not set"))?;
        rest = after;
    }
    Ok(text + rest)
}

/// A deserialiser's error on one line, with the nearest name in place of one that is unknown.
pub(crate) fn explain(error: &toml::de::Error) -> String {
    let mut text = error.to_string().trim().replace('\n', " ");
    // Text in the wrong place may be a URL or a password.
    if let Some((_, rest)) =
        text.strip_prefix("invalid type: string").and_then(|rest| rest.rsplit_once("\", expected "))
    {
        text = format!("found text, expected {rest}");
    }
    let mut names = error.message().split('`').skip(1).step_by(2);
    let nearest = names.next().filter(|_| text.starts_with("unknown ")).and_then(|unknown| {
        let likeness = |name: &&str| (strsim::jaro_winkler(&unknown.to_lowercase(), name) * 1000.0) as u32;
        names.max_by_key(likeness)
    });
    nearest.map_or_else(|| text.clone(), |nearest| format!("{text}; did you mean `{nearest}`?"))
}

/// A length of time that is not zero.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Length(pub(crate) Duration);

impl TryFrom<String> for Length {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let evenkeel_store::Length(length) = text.parse()?;
        ensure!(!length.is_zero(), "{text:?} must be longer than zero");
        Ok(Self(length))
    }
}
