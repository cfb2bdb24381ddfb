//! The header on the messages of a topic that is replayed whole.
//!
//! Such a replay has each key's messages in order and with no gap. A consumer that has lost some handles it first, ahead
//! of the later messages that lie before it on Kafka or among it. The replay must settle on its messages in one
//! snapshot: if it took those that the relay publishes meanwhile, it could take one without the one before it.

use std::collections::BTreeMap;

use evenkeel_store::{Record, Records, Result, Session, now};
use jiff::Timestamp;
use serde_json::value::{RawValue, to_raw_value};

use crate::Filter;

/// Its value is the time at which the replay began.
pub const HEADER: &str = "evenkeel-replay";

/// What one replay adds to its messages.
#[derive(Debug)]
pub struct ReplayMark(Option<Timestamp>);

impl ReplayMark {
    /// The mark of a replay that begins now. It adds nothing if the filter takes only a part of a topic.
    pub async fn of(filter: &Filter, session: &mut Session) -> Result<Self> {
        let whole = Filter { status: filter.status, topic: filter.topic.clone(), ..Filter::default() };
        Ok(Self(if *filter == whole { Some(now(session).await?) } else { None }))
    }

    /// Whether it replays whole topics.
    pub fn is_whole(&self) -> bool {
        self.0.is_some()
    }

    /// The page's records with the mark. Their new headers are kept in `storage`.
    pub fn apply<'a>(&self, page: &'a Records, storage: &'a mut Vec<Option<String>>) -> Vec<Record<'a>> {
        *storage = page.iter().map(|record| self.added_to(record.headers)).collect();
        let marked = |(record, headers): (Record<'a>, &'a Option<String>)| Record {
            headers: headers.as_deref().or(record.headers),
            ..record
        };
        page.iter().zip(&*storage).map(marked).collect()
    }

    fn added_to(&self, headers: Option<&str>) -> Option<String> {
        let began = to_raw_value(&self.0?).ok()?;
        let own: Option<BTreeMap<String, &RawValue>> =
            serde_json::from_str(headers.unwrap_or("null")).ok()?;
        let mut all = own.unwrap_or_default();
        all.insert(HEADER.into(), &began);
        serde_json::to_string(&all).ok()
    }
}
