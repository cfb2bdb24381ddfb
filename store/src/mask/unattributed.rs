//! Hiding in text that has no record to tell which values are masked.

use super::HIDDEN;

/// The digits of the shortest card number. A date with its hour has fewer.
const LONG: usize = 12;
/// What begins the remedy that ends a comparison's error. The quotations in that are settings.
const REMEDY: &str = "; set `";

/// An error without what it quotes, in any kind of quotation marks but backticks, unless that is `harmless`.
///
/// A comparison's errors quote all that they repeat of their input, and so do the databases'.
pub fn without_quotations(error: &str, harmless: impl Fn(&str) -> bool) -> String {
    let (mut shown, mut rest) = (String::new(), error);
    while let Some(at) = rest.find(['"', '\'']).filter(|at| !rest[..*at].contains(REMEDY)) {
        let mark = &rest[at..=at];
        shown += &rest[..=at];
        let is_apostrophe = mark == "'" && rest[..at].ends_with(char::is_alphanumeric);
        rest = &rest[at + 1..];
        if is_apostrophe {
            continue;
        }
        // Databases do not escape a mark within a quotation, and one that was cut short is never closed.
        let closes = |at: &usize| {
            let backslashes = rest[..*at].bytes().rev().take_while(|byte| *byte == b'\\').count();
            backslashes % 2 == 0 && !rest[at + 1..].starts_with(char::is_alphanumeric)
        };
        let end = rest.match_indices(mark).map(|(at, _)| at).find(closes);
        let quoted = &rest[..end.unwrap_or(rest.len())];
        shown += if harmless(quoted) || !quoted.contains(char::is_alphanumeric) { quoted } else { HIDDEN };
        shown.extend(end.map(|_| mark));
        rest = end.map_or("", |end| &rest[end + 1..]);
    }
    shown + rest
}

/// A text without the numbers that are as long as a card's or an account's, unless they are `harmless`. Single
/// spaces and dashes may group their digits.
pub fn without_long_numbers(text: &str, harmless: impl Fn(&str) -> bool) -> String {
    let (mut shown, mut rest) = (String::new(), text);
    while let Some(start) = rest.find(|it: char| it.is_ascii_digit()) {
        shown += &rest[..start];
        rest = &rest[start..];
        let belongs =
            |at: &usize| matches!(rest.as_bytes()[*at..], [b'0'..=b'9', ..] | [b' ' | b'-', b'0'..=b'9', ..]);
        let (number, after) = rest.split_at((0..).take_while(belongs).count());
        let is_long = number.bytes().filter(u8::is_ascii_digit).count() >= LONG;
        shown += if is_long && !harmless(number) { HIDDEN } else { number };
        rest = after;
    }
    shown + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_only_its_harmless_quotations() {
        for (error, shown) in [
            (
                r#"column "PAN": "a\" b" is wrong; set `x` to "dmy""#,
                r#"column "PAN": "••••" is wrong; set `x` to "dmy""#,
            ),
            (r#"the key's 'O'Brien' has the mark ".""#, r#"the key's '••••' has the mark ".""#),
            (r#"bad: "x; set `y` and the rest"#, r#"bad: "••••"#),
        ] {
            assert_eq!(without_quotations(error, |name| name == "PAN"), shown);
            assert_eq!(without_quotations(shown, |name| name == "PAN"), shown);
        }
    }

    #[test]
    fn long_numbers_go_and_times_and_amounts_stay() {
        let text = "4111 2222-3333 4444 and DE89370400440532013000, 1000000.00 at 2026-03-01 09:00:00";
        assert_eq!(
            without_long_numbers(text, |_| false),
            "•••• and DE••••, 1000000.00 at 2026-03-01 09:00:00"
        );
    }
}
