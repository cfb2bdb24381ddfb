//! The headers that a message travels with: CloudEvents' binary mode, then the user's own.

use std::{borrow::Cow, collections::BTreeMap};

use evenkeel_store::{
    Record,
    held::{Fault, Next},
};
use jiff::{Timestamp, fmt::temporal::DateTimePrinter};
use serde_json::value::RawValue;

/// The header with a message's id.
pub const ID: &str = "ce_id";
/// The header that names the outbox it came from.
pub const SOURCE: &str = "ce_source";
/// The header with its event type.
pub const TYPE: &str = "ce_type";
/// The header with the time at which it was enqueued.
pub const TIME: &str = "ce_time";
const VERSION: &str = "ce_specversion";
const CONTENT_TYPE: &str = "content-type";

pub(crate) fn is_reserved(name: &str) -> bool {
    [ID, SOURCE, TYPE, TIME, VERSION].contains(&name)
}

/// Produces the headers of one record after another.
#[derive(Debug, Default)]
pub struct Headers {
    /// Neighbours mostly share their millisecond, so its text is kept.
    time: (i64, String),
}

impl Headers {
    /// Passes on each header of a record. It fails, before the first, on a row that plain SQL filled wrongly.
    pub fn each(
        &mut self,
        record: &Record<'_>,
        mut header: impl FnMut(&str, Option<&str>),
    ) -> Result<(), Fault> {
        let unsendable = |error| Fault { error, next: Next::Park };
        if record.id.is_empty() {
            return Err(unsendable("its id is empty, so consumers could not tell it from others".into()));
        }
        let own = record.headers.map(own_headers).transpose();
        let own = own.map_err(|error| unsendable(format!("its headers are not a JSON object: {error}")))?;
        let own = own.unwrap_or_default();
        header(VERSION, Some("1.0"));
        header(ID, Some(record.id));
        header(SOURCE, Some(record.source));
        header(TYPE, Some(record.event_type.unwrap_or(record.topic)));
        header(TIME, Some(self.time(record.created_at)));
        if record.payload.is_some() && own.iter().all(|(name, _)| name != CONTENT_TYPE) {
            header(CONTENT_TYPE, Some(record.content_type.unwrap_or("application/octet-stream")));
        }
        for (name, value) in own.iter().filter(|(name, _)| !is_reserved(name)) {
            header(name, value.as_deref());
        }
        Ok(())
    }

    fn time(&mut self, time: Timestamp) -> &str {
        const PRINTER: DateTimePrinter = DateTimePrinter::new().precision(Some(3));
        if self.time.0 != time.as_millisecond() || self.time.1.is_empty() {
            self.time = (time.as_millisecond(), PRINTER.timestamp_to_string(&time));
        }
        &self.time.1
    }
}

fn own_headers(json: &str) -> serde_json::Result<Vec<(String, Option<Cow<'_, str>>)>> {
    let fields: Option<BTreeMap<String, &RawValue>> = serde_json::from_str(json)?;
    fields.unwrap_or_default().into_iter().map(|(name, value)| Ok((name, json_text(value)?))).collect()
}

/// A JSON value as text: a string without its quotes, null as `None`, and the rest as written, so numbers stay exact.
pub fn json_text(value: &RawValue) -> serde_json::Result<Option<Cow<'_, str>>> {
    Ok(match value.get() {
        "null" => None,
        quoted if quoted.starts_with('"') => Some(serde_json::from_str::<String>(quoted)?.into()),
        other => Some(other.into()),
    })
}
