//! `[sharding]`, and the short ways in which a job's source names shards and replicas.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use evenkeel_shard::{Node, Table as Declared};
use serde::Deserialize;
use toml::{Table, Value};

use crate::config::Length;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShardingSection {
    pub(crate) tables: Option<Vec<Declared>>,
    #[serde(default)]
    pub(crate) unsharded: Vec<String>,
    pub(crate) lease: Option<Length>,
    pub(crate) patience: Option<Length>,
}

/// Turns `shards = true`, shards' names and `replica = true` into URLs, which are all that a source knows.
/// `database` and `schema` are the flags, if they were given.
pub(crate) fn expand_sources(file: &mut Table, database: Option<&str>, schema: Option<&str>) -> Result<()> {
    // What is wrong with these sections is reported when the whole file is read.
    let Ok(shards) = file.get("shards").cloned().map_or(Ok(BTreeMap::<String, Node>::new()), Value::try_into)
    else {
        return Ok(());
    };
    let mut own = file.get("database").and_then(Value::as_table).cloned().unwrap_or_default();
    let schema = schema.map(Value::from).or(own.remove("schema"));
    own.remove("schema");
    own.extend(database.map(|url| ("url".into(), url.into())));
    let own: Option<Node> = own.try_into().ok();
    let known =
        |url: &Value| shards.values().chain(&own).find(|node| Some(node.url.expose()) == url.as_str());

    let jobs = file.get_mut("jobs").and_then(Value::as_table_mut).into_iter().flatten();
    for (job, sides) in jobs.filter_map(|(name, job)| Some((name, job.as_table_mut()?))) {
        for hand in ["left", "right"] {
            let Some(source) = sides.get_mut(hand).and_then(Value::as_table_mut) else { continue };
            let expanded = (|| {
                if let Some(named) = source.get_mut("shards") {
                    *named = urls(named, &shards)?.into();
                }
                let listed = source.get("shards").and_then(Value::as_array).into_iter().flatten();
                let nodes: Vec<_> = listed.chain(source.get("database")).map(known).collect();
                if source.get("replica") == Some(&true.into()) {
                    source.insert("replica".into(), first_replicas(&nodes)?.into());
                }
                if let Some(schema) = schema.clone().filter(|_| nodes.iter().any(Option::is_some)) {
                    source.entry("evenkeel_schema").or_insert(schema);
                }
                source.retain(|name, value| name != "replica" || *value != false.into());
                anyhow::Ok(())
            })();
            expanded.with_context(|| format!("in [jobs.{job}.{hand}]"))?;
        }
    }
    Ok(())
}

fn urls(named: &Value, shards: &BTreeMap<String, Node>) -> Result<Vec<Value>> {
    let url = |node: &Node| Value::from(node.url.expose());
    let one = |item: &Value| match item.as_str() {
        Some(text) if text.contains(':') => Ok(item.clone()),
        name => name.and_then(|name| shards.get(name)).map(url).with_context(|| {
            format!("`shards` has an item that is no URL and no name under [shards]: {}", names(shards))
        }),
    };
    match named {
        Value::Array(items) => items.iter().map(one).collect(),
        Value::Boolean(false) => Ok(Vec::new()),
        Value::Boolean(true) if !shards.is_empty() => Ok(shards.values().map(url).collect()),
        _ => {
            bail!("`shards` is a list of names or URLs, or `true` for all under [shards]: {}", names(shards))
        }
    }
}

fn names(shards: &BTreeMap<String, Node>) -> String {
    match Vec::from_iter(shards.keys().map(String::as_str)).join(", ") {
        none if none.is_empty() => "there are none".into(),
        names => format!("there are {names}"),
    }
}

/// A shard that has no replica is read on its primary.
fn first_replicas(nodes: &[Option<&Node>]) -> Result<Vec<Value>> {
    if nodes.iter().any(Option::is_none) || nodes.iter().flatten().all(|node| node.replicas.is_empty()) {
        bail!(
            "`replica = true` needs `replicas` for that database under [database] or [shards]; or give a URL"
        );
    }
    let first =
        |node: &&Node| node.replicas.first().map_or(&node.url, |replica| &replica.url).expose().into();
    Ok(nodes.iter().flatten().map(first).collect())
}
