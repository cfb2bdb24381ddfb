//! Numbers as people write them.

use crate::{
    Decimal,
    error::{Error, Result, invalid, quoted},
    settings::DecimalMark,
    value::decimal,
};

/// Reads one column's numbers, and remembers which decimal mark they use.
///
/// `1,234` is refused unless `decimal_mark` is set. `1.234` is the standard spelling of a fraction and is
/// read as one, unless the column also has decimal commas, or its file is of the kind that usually has.
#[derive(Default)]
pub(crate) struct Numbers {
    mark: Option<DecimalMark>,
    strip: Vec<String>,
    saw_point: bool,
    saw_comma: bool,
    /// The first value such as `1.234`, and its line.
    doubtful: Option<(String, u64)>,
    digits: String,
}

impl Numbers {
    pub(crate) fn new(mark: Option<DecimalMark>, strip: &[String]) -> Self {
        Self { mark, strip: strip.to_vec(), ..Self::default() }
    }

    /// Reads the usual spelling as units and places, unless there is anything about it to look into.
    #[inline(always)]
    pub(crate) fn usual(&mut self, text: &str) -> Option<(i64, u8)> {
        let (units, places) = decimal::short(text)?;
        match places {
            0 => {}
            _ if self.mark == Some(DecimalMark::Comma) => return None,
            3 if self.mark.is_none() && (1_000..1_000_000).contains(&units.abs()) => {
                _ = self.doubtful.as_ref()?
            }
            _ => self.saw_point = true,
        }
        Some((units, places))
    }

    pub(crate) fn read(&mut self, text: &str, line: u64) -> Result<Decimal> {
        match self.usual(text) {
            Some((units, places)) => Ok(Decimal::new(units.into(), places)),
            None => self.spelled(text, line),
        }
    }

    /// The line and the fault, if the column as a whole leaves the meaning of a point in doubt.
    pub(crate) fn doubt(&self, commas_likely: bool) -> Option<(u64, Error)> {
        let (text, line) = self.doubtful.as_ref()?;
        (self.saw_comma || commas_likely && !self.saw_point).then(|| (*line, ambiguous(text)))
    }

    #[inline(never)]
    fn spelled(&mut self, text: &str, line: u64) -> Result<Decimal> {
        let malformed = || {
            invalid!("{} is not a number", quoted(text)).set(
                "strip",
                "to a unit to drop, `null` to a word for no value, or `where` to leave the row out",
            )
        };
        let mut ascii = std::borrow::Cow::Borrowed(text);
        for unit in self.strip.iter().filter(|unit| text.contains(*unit)) {
            ascii = ascii.replacen(unit, "", 1).into();
        }
        if !ascii.is_ascii() {
            ascii = ascii.chars().map(to_ascii).collect();
        }
        let (negative, unsigned) = split_sign(ascii.trim());
        let (mantissa, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
        if !mantissa.bytes().all(|byte| byte.is_ascii_digit() || b".,' ".contains(&byte)) {
            return Err(malformed());
        }

        let mark = match self.mark {
            Some(DecimalMark::Point) => b'.',
            Some(DecimalMark::Comma) => b',',
            None => self.evident_mark(mantissa, !exponent.is_empty(), text, line)?,
        };
        let (whole, fraction) = mantissa.split_once(char::from(mark)).unwrap_or((mantissa, ""));
        if !well_grouped(whole) || !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
            let mark = char::from(mark);
            return Err(match self.mark {
                Some(_) => invalid!("{} is not a number with the decimal mark \"{mark}\"", quoted(text))
                    .set("decimal_mark", "to the mark that this source uses"),
                None => malformed(),
            });
        }
        self.digits.clear();
        self.digits.push_str(if negative { "-" } else { "" });
        self.digits.extend(whole.chars().filter(char::is_ascii_digit));
        self.digits.extend([if fraction.is_empty() { "" } else { "." }, fraction, exponent]);
        self.digits.parse().map_err(|error| if self.digits.len() > 100 { error } else { malformed() })
    }

    /// The only decimal mark with which the digits make sense.
    fn evident_mark(&mut self, digits: &str, has_exponent: bool, text: &str, line: u64) -> Result<u8> {
        let Some(at) = digits.bytes().rposition(|byte| byte == b'.' || byte == b',') else { return Ok(b'.') };
        let (before, last) = (&digits.as_bytes()[..at], digits.as_bytes()[at]);
        let could_group = digits.len() - at == 4
            && (1..=3).contains(&at)
            && before[0] != b'0'
            && before.iter().all(u8::is_ascii_digit)
            && !has_exponent;
        let mark = match last {
            b',' if could_group => return Err(ambiguous(text)),
            b'.' if could_group => {
                self.doubtful.get_or_insert_with(|| (text.to_owned(), line));
                return Ok(b'.');
            }
            b',' if before.contains(&b',') => b'.',
            b'.' if before.contains(&b'.') => b',',
            last => last,
        };
        *(if mark == b'.' { &mut self.saw_point } else { &mut self.saw_comma }) = true;
        Ok(mark)
    }
}

fn ambiguous(text: &str) -> Error {
    invalid!("{} is ambiguous, as its mark could begin a fraction or separate thousands", quoted(text))
        .set("decimal_mark", "to \".\" or \",\"")
}

fn to_ascii(character: char) -> char {
    match character {
        '\u{2212}' => '-',
        '\u{2019}' => '\'',
        '\u{a0}' | '\u{2009}' | '\u{202f}' => ' ',
        // The full-width forms.
        '\u{ff01}'..='\u{ff5e}' => char::from((u32::from(character) - 0xfee0) as u8),
        other => other,
    }
}

/// Takes off a sign in front, a minus behind, or an accountant's brackets.
fn split_sign(text: &str) -> (bool, &str) {
    let (negative, digits) = match text.as_bytes() {
        [b'(', .., b')'] => (true, &text[1..text.len() - 1]),
        [b'-', ..] => (true, &text[1..]),
        [b'+', ..] => (false, &text[1..]),
        [.., b'-'] => (true, &text[..text.len() - 1]),
        _ => (false, text),
    };
    (negative, digits.trim_ascii())
}

/// Whether any marks in the digits separate thousands, in the Western or the Indian way.
fn well_grouped(whole: &str) -> bool {
    let Some(mark) = whole.chars().find(|character| !character.is_ascii_digit()) else { return true };
    let last = whole.matches(mark).count();
    !whole.starts_with('0')
        && whole.split(mark).enumerate().all(|(at, group)| {
            let shortest = if at == last { 3 } else { 1 + usize::from(at > 0) };
            (shortest..=3).contains(&group.len()) && group.bytes().all(|byte| byte.is_ascii_digit())
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, mark: Option<DecimalMark>) -> Result<String> {
        Numbers::new(mark, &["€".to_owned()]).read(text, 1).map(|number| number.to_string())
    }

    #[test]
    fn a_spelling_with_one_meaning_needs_no_setting() {
        for (text, number) in [
            ("1,234.50", "1234.50"),
            ("-1.143,41", "-1143.41"),
            ("1\u{a0}234,5", "1234.5"),
            ("1'234.5", "1234.5"),
            ("12,34,567.5", "1234567.5"),
            ("1,234,567", "1234567"),
            ("1.234.567", "1234567"),
            ("0,125", "0.125"),
            ("1234,567", "1234.567"),
            ("(7.25)", "-7.25"),
            ("7,25-", "-7.25"),
            ("\u{2212}7.25", "-7.25"),
            ("+.5", "0.5"),
            ("１２．５", "12.5"),
            ("1.234E+3", "1234"),
            ("-€ 5", "-5"),
        ] {
            assert_eq!(read(text, None).unwrap(), number, "{text}");
        }
    }

    #[test]
    fn the_decimal_mark_settles_an_ambiguous_spelling() {
        assert_eq!(read("1,234", None).unwrap_err().setting(), Some("decimal_mark"));
        assert_eq!(read("1,234", Some(DecimalMark::Point)).unwrap(), "1234");
        assert_eq!(read("1,234", Some(DecimalMark::Comma)).unwrap(), "1.234");
        assert_eq!(read("1.234", Some(DecimalMark::Comma)).unwrap(), "1234");
        assert!(read("12.50", Some(DecimalMark::Comma)).is_err());
    }

    #[test]
    fn what_only_resembles_a_number_is_refused() {
        for text in ["1,2,3", "1.2.3", "12 34", "1,23.4", "-5-", "(-5)", "5 USD", "n/a", "NaN", "-", ",", "é"]
        {
            assert!(read(text, None).is_err(), "{text}");
        }
    }
}
