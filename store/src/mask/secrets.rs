//! Finds known values in text, however they are spelled there.

use std::{
    collections::BTreeSet,
    ops::{Bound, Range},
};

use super::HIDDEN;

/// A value with fewer letters and digits is hidden only where it is a word of its own.
const DISTINCTIVE: usize = 8;
/// No error is cut shorter than this many characters without an ellipsis.
const SHORTEST_CUT: usize = 300;
/// The beginning of a value, before a cut, is hidden from this length on.
const TELLING: usize = 4;

/// The masked values of a record. They are compared by their letters and digits alone, so that neither case,
/// spacing, punctuation nor the escapes of URLs and JSON disguise one.
#[derive(Clone, Default)]
pub struct Secrets {
    values: BTreeSet<Vec<char>>,
    lengths: BTreeSet<usize>,
}

impl Secrets {
    /// The text without any of the values.
    pub fn hide(&self, text: &str) -> String {
        if self.values.is_empty() {
            return text.into();
        }
        let mut found: Vec<_> =
            Letters::readings(text).flat_map(|letters| self.find(text, &letters)).collect();
        found.sort_by_key(|place| place.start);
        let (mut shown, mut done) = (String::new(), 0);
        for place in found {
            if place.start >= done {
                shown.extend([&text[done..place.start], HIDDEN]);
            }
            done = done.max(place.end);
        }
        shown + &text[done..]
    }

    fn find(&self, text: &str, Letters { letters, places }: &Letters) -> Vec<Range<usize>> {
        let place = |run: Range<usize>| places[run.start].start..places[run.end - 1].end;
        let begins_word = |at: usize| {
            let Some(before) = at.checked_sub(1).filter(|_| at < letters.len()) else { return true };
            // A part of an amount, a date or a time is not a value of its own.
            let between_digits = letters[before].is_numeric() && letters[at].is_numeric();
            match &text[places[before].end.min(places[at].start)..places[at].start] {
                "" => false,
                "." | "-" | ":" => !between_digits,
                _ => true,
            }
        };
        let mut found = Vec::new();
        for &length in &self.lengths {
            for (at, run) in letters.windows(length).enumerate() {
                if self.values.contains(run)
                    && (length >= DISTINCTIVE || (begins_word(at) && begins_word(at + length)))
                {
                    found.push(place(at..at + length));
                }
            }
        }

        let cuts = text.match_indices('…').map(|(at, _)| at);
        for cut in cuts.chain((text.len() >= SHORTEST_CUT).then_some(text.len())) {
            let end = places.partition_point(|place| place.end <= cut);
            let longest = self.lengths.last().copied().unwrap_or_default();
            let mut starts = end.saturating_sub(longest)..(end + 1).saturating_sub(TELLING);
            found.extend(starts.find(|at| self.has_beginning(&letters[*at..end])).map(|at| place(at..end)));
        }
        found
    }

    fn has_beginning(&self, run: &[char]) -> bool {
        let mut from_there = self.values.range::<[char], _>((Bound::Included(run), Bound::Unbounded));
        from_there.next().is_some_and(|value| value.starts_with(run))
    }
}

impl<S: AsRef<str>> Extend<S> for Secrets {
    fn extend<I: IntoIterator<Item = S>>(&mut self, values: I) {
        for value in values {
            for Letters { letters, .. } in
                Letters::readings(value.as_ref()).filter(|it| !it.letters.is_empty())
            {
                self.lengths.insert(letters.len());
                self.values.insert(letters);
            }
        }
    }
}

impl<S: AsRef<str>> FromIterator<S> for Secrets {
    fn from_iter<I: IntoIterator<Item = S>>(values: I) -> Self {
        let mut secrets = Self::default();
        secrets.extend(values);
        secrets
    }
}

/// A text's letters and digits in lower case, and the bytes that spell each.
#[derive(Default)]
struct Letters {
    letters: Vec<char>,
    places: Vec<Range<usize>>,
}

impl Letters {
    /// What looks like an escape may be none, so such a text is read both ways.
    fn readings(text: &str) -> impl Iterator<Item = Self> {
        let unescaped = text.contains(['%', '\\']).then(|| Self::read(text, true));
        [Self::read(text, false)].into_iter().chain(unescaped)
    }

    fn read(text: &str, unescape: bool) -> Self {
        let (mut read, mut rest) = (Self::default(), text.chars());
        loop {
            let start = text.len() - rest.as_str().len();
            let escape = unescape.then(|| percent_escape(rest.as_str()).or(backslash_escape(rest.as_str())));
            let character = match escape.flatten() {
                Some((character, after)) => {
                    rest = after.chars();
                    Some(character)
                }
                None => rest.next(),
            };
            let Some(character) = character else { return read };
            for letter in character.to_lowercase().filter(|it| it.is_alphanumeric()) {
                read.letters.push(letter);
                read.places.push(start..text.len() - rest.as_str().len());
            }
        }
    }
}

/// The character that a URL spells at the start of this text, and what follows it.
fn percent_escape(mut text: &str) -> Option<(char, &str)> {
    let mut bytes = Vec::new();
    while bytes.len() < 4 {
        // Each further round of escaping turns the `%` into `%25`.
        let (digits, rest) = text.strip_prefix('%')?.trim_start_matches("25").split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        text = rest;
        if let Ok(character) = str::from_utf8(&bytes) {
            return Some((character.chars().next()?, text));
        }
    }
    None
}

/// The same for the escapes of JSON and of Rust.
fn backslash_escape(text: &str) -> Option<(char, &str)> {
    let text = text.strip_prefix('\\')?;
    if let Some(rest) = text.strip_prefix(['n', 'r', 't']) {
        return Some((' ', rest));
    }
    let text = text.strip_prefix('u')?;
    let (digits, rest) =
        text.strip_prefix('{').map_or(text.split_at_checked(4), |text| text.split_once('}'))?;
    Some((char::from_u32(u32::from_str_radix(digits, 16).ok()?).unwrap_or(' '), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_hidden_in_any_spelling_and_a_short_one_only_as_a_word() {
        let secrets = Secrets::from_iter(["4111 2222 3333 4444", "Zoë Müller", "123", ""]);
        for (text, shown) in [
            ("no4111222233334444, or 4111-2222-3333-4444.", "no••••, or ••••."),
            ("/4111%202222+3333%25204444/ZO%C3%8B%20M%C3%9CLLER", "/••••/••••"),
            (r#""Zo\u00eb\tM\u{fc}ller" 100%4111222233334444"#, r#""••••" 100%••••"#),
            (r#""to 4111 2222 33"… is wrong"#, r#""to ••••"… is wrong"#),
            ("code 123, not 1234 or 123.45 or 4111", "code ••••, not 1234 or 123.45 or 4111"),
        ] {
            assert_eq!(secrets.hide(text), shown);
        }
        assert!(secrets.hide(&format!("{:>300}", "4111 2222 3")).ends_with(" ••••"));
    }
}
