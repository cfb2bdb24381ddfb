//! Turns flags into the settings that a file could also hold. Flags win over the file.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use evenkeel_compare::{Error, Hand, Settings, Side, Variables};
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use crate::terminal;

/// The flags that `diff` and `preview` share.
#[derive(clap::Args)]
pub(super) struct SourceArgs {
    /// Reads files as this provider's statement
    #[arg(long, value_parser = ["wechat", "alipay", "stripe", "camt053", "mt940"])]
    preset: Option<String>,
    /// A setting for every source, such as encoding=gbk, decimal_mark=, or date_order=dmy
    #[arg(long, value_name = "SETTING=VALUE")]
    set: Vec<String>,
    /// A TOML file of settings, in which ${NAME} is read from the environment
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// A value for {NAME} in paths, URLs and filters, and for a query's args
    #[arg(long, value_name = "NAME=VALUE")]
    var: Vec<String>,
}

impl SourceArgs {
    pub(super) fn file(&self) -> Result<Table> {
        self.settings.as_deref().map_or_else(|| Ok(Table::new()), crate::config::read)
    }

    /// Builds a side from its table in the file, its argument, the shared flags and its own.
    pub(super) fn side(&self, mut table: Table, source: Option<&str>, own: &[String]) -> Result<Side> {
        if let Some(source) = source {
            table.retain(|name, _| !["database", "table", "file", "url"].contains(&name));
            table.extend(locate(source).into_iter().map(|(name, value)| (name.to_owned(), value.into())));
        }
        if let Some(preset) = self.preset.as_deref().filter(|_| table.contains_key("file")) {
            table.insert("preset".into(), preset.into());
        }
        for assignment in self.set.iter().chain(own) {
            assign(&mut table, assignment)?;
        }
        let mut variables = Variables::default();
        for assignment in &self.var {
            let (name, value) = assignment.split_once('=').context("--var takes NAME=VALUE")?;
            variables = variables.with(name, value);
        }
        Ok(Side::new(parse::<Settings>(table)?, &variables)?)
    }
}

/// The settings that a source's argument stands for.
fn locate(source: &str) -> Vec<(&'static str, &str)> {
    let is_database = source.starts_with("sqlite:") || source.contains("://");
    match source.rsplit_once('#') {
        _ if source.starts_with("http://") || source.starts_with("https://") => vec![("url", source)],
        // What follows a # in a password is not a table, and must not be shown as one.
        Some((url, table)) if is_database && !table.contains('@') => {
            vec![("database", url), ("table", table)]
        }
        _ if is_database => vec![("database", source)],
        _ => vec![("file", source)],
    }
}

/// Applies `name=value` or `name.key=value`. The value is text, unless it is a TOML list or table.
fn assign(table: &mut Table, assignment: &str) -> Result<()> {
    // The assignment is not repeated, since it may hold a token.
    let (path, text) = assignment.split_once('=').context("a setting is written as NAME=VALUE")?;
    let structured = text.starts_with(['[', '{']).then(|| text.parse::<Value>().ok()).flatten();
    let path = path.trim();
    // Only `map` and `columns` have three levels, so other keys, and a map's values, can have dots.
    let levels = if path.starts_with("map.") || path.starts_with("columns.") { 3 } else { 2 };
    set(table, &path.splitn(levels, '.').collect::<Vec<_>>(), structured.unwrap_or_else(|| text.into()))
}

fn set(table: &mut Table, path: &[&str], value: Value) -> Result<()> {
    match path {
        [] => {}
        [name] => _ = table.insert((*name).to_owned(), value),
        [name, rest @ ..] => match table.entry(*name).or_insert_with(|| Table::new().into()) {
            Value::Table(inner) => set(inner, rest, value)?,
            _ => bail!("`{name}` is given both as one value and as a table"),
        },
    }
    Ok(())
}

pub(super) fn parse<T: DeserializeOwned>(table: Table) -> Result<T> {
    table.try_into().map_err(|error: toml::de::Error| anyhow!(crate::config::explain(&error)))
}

/// Adds how the setting that an error asks for is given on the command line.
pub(super) fn with_flag(error: Error) -> anyhow::Error {
    let flag = error.hand().map_or("set", Hand::name);
    let hint = match error.setting() {
        Some(table @ ("columns" | "minor_units" | "headers" | "paging")) => {
            format!(" (--{flag} {table}.NAME=VALUE)")
        }
        Some("map") => format!(" (--{flag} map.FIELD.FROM=TO)"),
        Some(setting) => format!(" (--{flag} {setting}=VALUE)"),
        None => String::new(),
    };
    anyhow!("{}{hint}", terminal::printable(&error.to_string()))
}
