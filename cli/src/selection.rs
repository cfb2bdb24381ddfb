//! The flags that choose messages, for the outbox and for dead letters alike.

use anyhow::{Result, anyhow, ensure};
use evenkeel_store::moment;
use jiff::Timestamp;

use crate::config::Length;

#[derive(Default, PartialEq, clap::Args)]
pub(crate) struct Matching {
    /// Only those of this topic
    #[arg(long)]
    pub(crate) topic: Option<String>,
    /// Only those with this key
    #[arg(long, allow_hyphen_values = true)]
    pub(crate) key: Option<String>,
    /// Only those that last failed with exactly this error
    #[arg(long, value_name = "TEXT")]
    pub(crate) error: Option<String>,
    /// Only those enqueued from then on: 2027-01-31T09:00Z, a date in UTC, or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = instant)]
    pub(crate) since: Option<Timestamp>,
    /// Only those enqueued before then
    #[arg(long, value_name = "TIME", value_parser = instant)]
    pub(crate) until: Option<Timestamp>,
}

pub(crate) fn instant(text: &str) -> Result<Timestamp> {
    let ago = || {
        Timestamp::now()
            .checked_sub(Length::try_from(text.to_owned()).ok().filter(|_| !text.contains(':'))?.0)
            .ok()
    };
    moment(text).or_else(ago).ok_or_else(|| {
        anyhow!("give a time with its offset (2027-01-31T09:00Z), a date, or an age such as 2h")
    })
}

/// What a change applies to.
#[derive(clap::Args)]
pub(crate) struct Target {
    /// The message's id
    pub(crate) id: Option<String>,
    #[command(flatten)]
    pub(crate) matching: Matching,
    /// Every one that it can apply to
    #[arg(long, conflicts_with = "id")]
    all: bool,
}

impl Target {
    /// A forgotten argument must not mean everything.
    pub(crate) fn ensure_chosen(&self, other_filter: bool) -> Result<()> {
        let chosen = self.all || other_filter || self.id.is_some() || self.matching != Matching::default();
        ensure!(chosen, "say which messages: give an id, a filter such as --topic, or --all");
        Ok(())
    }
}
