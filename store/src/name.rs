//! The names that users choose, and how a message repeats their text.

use crate::{Error, Result};

/// Users' text in a message: quoted, cut short, and with no character that a terminal would obey.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(64) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// What a kind of name may hold: letters, digits and a few marks.
#[derive(Clone, Copy, Debug)]
pub struct NameRule {
    /// The most bytes.
    pub longest: usize,
    /// Whether letters and digits must be ASCII ones.
    pub ascii: bool,
    /// The other characters that it may have.
    pub marks: &'static [char],
}

impl NameRule {
    /// For a name that stays in our own tables.
    pub const PLAIN: Self = Self { longest: 100, ascii: false, marks: &['.', '_', '-'] };
    /// For one that other systems see.
    pub const ASCII: Self = Self { ascii: true, ..Self::PLAIN };

    /// Fails unless it allows this name for a `kind`, such as "job".
    pub fn check(self, kind: &str, name: &str) -> Result<()> {
        let allowed =
            |it: char| (it.is_alphanumeric() && (it.is_ascii() || !self.ascii)) || self.marks.contains(&it);
        if (1..=self.longest).contains(&name.len()) && name.chars().all(allowed) {
            return Ok(());
        }
        let letters = if self.ascii { "a-z, A-Z, 0-9" } else { "letters, digits" };
        let marks: String = self.marks.iter().flat_map(|mark| [' ', *mark]).collect();
        Err(Error::Invalid(format!(
            "{} cannot name a {kind}: use 1 to {} bytes of {letters} and{marks}",
            quoted(name),
            self.longest
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::NameRule;

    #[test]
    fn a_refusal_states_the_rule_and_repeats_only_the_start_of_the_name() {
        assert!(NameRule::PLAIN.check("job", "Zahlung.für-1").is_ok());
        for name in ["für", "", "a b", &"é".repeat(1_000_000)] {
            let refusal = NameRule::ASCII.check("cache", name).unwrap_err().to_string();
            assert!(refusal.ends_with("cannot name a cache: use 1 to 100 bytes of a-z, A-Z, 0-9 and . _ -"));
            assert!(refusal.len() < 250);
        }
    }
}
