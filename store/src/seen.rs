//! What a person saw, so that their decision applies to exactly that.
//!
//! A page or a listing gives the [`Seen`] of what it shows. The decision brings it back, and is refused unless what it
//! is about to change has the same one. The comparison is made on the very rows that are then changed.

use std::{fmt, iter::Sum, ops::AddAssign, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, quoted};

/// The fingerprint of a set of items, whatever their order. That of two sets together is the sum of theirs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Seen {
    count: u64,
    hash: u64,
}

impl Seen {
    /// The fingerprint of one item, from a text that changes whenever a decision about it would mean something else.
    /// Leave secrets out of the text, since a short one can be guessed from its hash.
    pub fn of(item: &str) -> Self {
        Self { count: 1, hash: xxhash_rust::xxh3::xxh3_64(item.as_bytes()) }
    }

    /// How many items there are.
    pub fn count(self) -> u64 {
        self.count
    }

    /// Compares this, the present state of `subject`, with what the caller saw, if they said.
    ///
    /// # Errors
    ///
    /// [`Error::Conflict`] if the two differ.
    pub fn check(self, seen: Option<Self>, subject: &str) -> Result<()> {
        let Some(seen) = seen.filter(|seen| *seen != self) else { return Ok(()) };
        let counts = if seen.count == self.count {
            String::new()
        } else {
            format!(" (there were {}, and now there are {})", seen.count, self.count)
        };
        Err(Error::Conflict(format!(
            "{subject} has changed since you looked{counts}, so nothing was done; look again and then decide"
        )))
    }
}

impl AddAssign for Seen {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.hash = self.hash.wrapping_add(other.hash);
    }
}

impl Sum for Seen {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        parts.for_each(|part| total += part);
        total
    }
}

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:016x}", self.count, self.hash)
    }
}

impl FromStr for Seen {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (count, hash) = text.split_once('-')?;
            Some(Self { count: count.parse().ok()?, hash: u64::from_str_radix(hash, 16).ok()? })
        };
        parse().ok_or_else(|| {
            Error::Invalid(format!("{} is not what a listing gives as `seen`; copy that whole", quoted(text)))
        })
    }
}

impl From<Seen> for String {
    fn from(seen: Seen) -> Self {
        seen.to_string()
    }
}

impl TryFrom<String> for Seen {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
