//! A coordinator, as a configuration file describes it.

use std::{
    collections::BTreeMap,
    num::{NonZeroU32, NonZeroUsize},
};

use evenkeel_http::Headers;
use evenkeel_store::{Database, DatabaseUrl, Error, Length, Result};
use serde::Deserialize;

use crate::Coordinator;

/// What stands under `[coordinator]`. Each key is the [`Coordinator`] setting of that name.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    name: Option<String>,
    allow: Vec<String>,
    headers: Headers,
    databases: BTreeMap<String, DatabaseUrl>,
    max_attempts: Option<NonZeroU32>,
    call_timeout: Option<Length>,
    concurrency: Option<NonZeroUsize>,
    retention: Option<Length>,
}

impl Settings {
    /// The coordinator, with its log in this database. Unless the settings name it, it is `serve`.
    pub fn coordinator(&self, database: &Database) -> Result<Coordinator> {
        let mut it = Coordinator::new(database, self.name.as_deref().unwrap_or("serve"))?;
        for url in &self.allow {
            it = it
                .allow(url)
                .map_err(|error| Error::Invalid(format!("`allow` under [coordinator]: {error}")))?;
        }
        for (name, url) in &self.databases {
            it = it.database(name, Database::open(url)?)?;
        }
        it.policy.max_attempts = self.max_attempts.map_or(it.policy.max_attempts, NonZeroU32::get);
        it.call_timeout = self.call_timeout.map_or(it.call_timeout, |length| length.0);
        it.retention = self.retention.map_or(it.retention, |length| length.0);
        if it.call_timeout.is_zero() {
            return Err(Error::Invalid("`call_timeout` under [coordinator] must be above zero".into()));
        }
        let concurrency = self.concurrency.map_or(it.concurrency, NonZeroUsize::get);
        Ok(it.concurrency(concurrency).headers(self.headers.clone()))
    }
}
