//! The flags that choose messages, for the outbox and for dead letters alike.

use anyhow::{Result, anyhow, ensure};
use evenkeel_store::{Seen, moment};
use jiff::Timestamp;
use serde_json::json;

use crate::{
    config::Length,
    output::{Format, count},
};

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
    #[command(flatten)]
    pub(crate) preview: Preview,
}

/// The flag that holds a change to what a listing showed.
#[derive(clap::Args)]
pub(crate) struct AsSeen {
    /// Refuses if anything has changed since `list`, `show` or --dry-run printed this
    #[arg(long, value_name = "FINGERPRINT")]
    pub(crate) seen: Option<Seen>,
}

/// The flags for looking at a change of many items before making it.
#[derive(clap::Args)]
pub(crate) struct Preview {
    /// Prints how many it would change, and their fingerprint for --seen
    #[arg(long, conflicts_with = "seen")]
    pub(crate) dry_run: bool,
    #[command(flatten)]
    pub(crate) as_seen: AsSeen,
}

impl Preview {
    /// Whether the change goes ahead. A dry run is printed here, and a refusal comes before the audit log's entry.
    pub(crate) async fn allows(
        &self,
        format: Format,
        noun: &str,
        found: impl Future<Output = evenkeel_store::Result<Seen>>,
    ) -> Result<bool> {
        if self.dry_run {
            let seen = found.await?;
            let text = format!(
                "it would change {}; for exactly these, use --seen {seen}",
                count(seen.count(), noun)
            );
            format.print(&json!({ "count": seen.count(), "seen": seen }), text)?;
        } else if self.as_seen.seen.is_some() {
            found.await?.check(self.as_seen.seen, &format!("the set of {noun}s"))?;
        }
        Ok(!self.dry_run)
    }
}

impl Target {
    /// A forgotten argument must not mean everything.
    pub(crate) fn ensure_chosen(&self, other_filter: bool) -> Result<()> {
        let chosen = self.all || other_filter || self.id.is_some() || self.matching != Matching::default();
        ensure!(chosen, "say which messages: give an id, a filter such as --topic, or --all");
        Ok(())
    }
}
