//! Splits delimited text into rows and cells.
//!
//! It is strict where a lenient reader would lose rows: a quote that is never closed, or text after a closing
//! quote, is an error. It is lenient about what has one meaning: any line end, spaces around a quoted cell,
//! and a quote inside an unquoted one.

use wide::u8x32;

use super::{grid::Cells, text::line_ends};
use crate::{Result, Row, Value, error::invalid};

/// Walks through a piece of text. A last row that may go on in the next piece is left unread.
pub(super) struct Splitter<'a> {
    text: &'a str,
    delimiter: u8,
    /// Whether the file ends with this piece.
    ended: bool,
    /// Where the next row starts, and on which line.
    pub position: usize,
    pub line: u64,
    cells: Vec<&'a str>,
    /// The cells that had doubled quotes, by their column, with those made single.
    unescaped: Vec<(usize, String)>,
}

impl<'a> Splitter<'a> {
    pub(super) fn new(text: &'a str, delimiter: u8, line: u64, ended: bool) -> Self {
        Self { text, delimiter, ended, position: 0, line, cells: Vec::new(), unescaped: Vec::new() }
    }

    /// Moves to the next row and returns its line. After an error, `line` is the row's.
    #[inline(always)]
    pub(super) fn advance(&mut self) -> Result<Option<u64>> {
        self.cells.clear();
        self.unescaped.clear();
        let (bytes, mut start, mut lines) = (self.text.as_bytes(), self.position, 1);
        if start == bytes.len() {
            return Ok(None);
        }
        let mut from = start;
        let end = loop {
            let at = self.bare_cells(&mut start, from);
            if bytes.get(at) != Some(&b'"') {
                self.cells.push(&self.text[start..at]);
                break at;
            }
            from = at + 1;
            if bytes[start..at].iter().all(|byte| *byte == b' ') {
                match self.quoted_cells(from, &mut lines)? {
                    Some(after) if bytes.get(after) == Some(&self.delimiter) => {
                        (start, from) = (after + 1, after + 1)
                    }
                    Some(after) => break after,
                    None => return Ok(None),
                }
            }
        };
        self.position = match bytes[end..] {
            [b'\r', b'\n', ..] => end + 2,
            [] | [b'\r'] if !self.ended => return Ok(None),
            _ => bytes.len().min(end + 1),
        };
        self.line += lines;
        Ok(Some(self.line - lines))
    }

    /// Takes the cells that end before the next quote or line end, and returns where that is, or the text's length.
    #[inline(always)]
    fn bare_cells(&mut self, start: &mut usize, mut from: usize) -> usize {
        loop {
            let (delimiters, stops) = self.marks(from);
            let mut ends = delimiters & stops.wrapping_sub(1) & !stops;
            while ends != 0 {
                let end = from + ends.trailing_zeros() as usize;
                self.cells.push(&self.text[*start..end]);
                (*start, ends) = (end + 1, ends & (ends - 1));
            }
            if stops != 0 {
                return from + stops.trailing_zeros() as usize;
            }
            from += 32;
        }
    }

    /// Takes the quoted cell whose content begins at `start`, and any that follow it directly. Returns where the
    /// delimiter or line end after the last is, unless a quote may be closed in the next piece.
    fn quoted_cells(&mut self, mut start: usize, lines: &mut u64) -> Result<Option<usize>> {
        let bytes = self.text.as_bytes();
        loop {
            let (mut end, mut plain) = (start, true);
            loop {
                let stops = self.marks(end).1;
                end += stops.trailing_zeros() as usize;
                match bytes[end..] {
                    _ if stops == 0 => {}
                    [b'"', b'"', ..] => (end, plain) = (end + 2, false),
                    [b'"', ..] => break,
                    [_, ..] => (end, plain) = (end + 1, false),
                    [] if self.ended => {
                        return Err(invalid!("a quote is never closed; the file may be cut off"));
                    }
                    [] => return Ok(None),
                }
            }
            let content = &self.text[start..end];
            if !plain {
                *lines += line_ends(content);
                self.unescaped.push((self.cells.len(), content.replace("\"\"", "\"")));
            }
            self.cells.push(content);

            let padding = |byte: &&u8| matches!(byte, b' ' | b'\t') && **byte != self.delimiter;
            let after = end + 1 + bytes[end + 1..].iter().take_while(padding).count();
            match bytes[after..] {
                [delimiter, b'"', ..] if delimiter == self.delimiter => start = after + 2,
                [byte, ..] if ![self.delimiter, b'\n', b'\r'].contains(&byte) => {
                    let cell = self.cells.len();
                    return Err(invalid!(
                        "cell {cell} goes on after its closing quote; a quote within quotes must be doubled"
                    ));
                }
                _ => return Ok(Some(after)),
            }
        }
    }

    /// Of the 32 bytes at `from`, a bit for each delimiter, and a bit for each quote or line end. The end of the
    /// text counts as a line end.
    #[inline(always)]
    fn marks(&self, from: usize) -> (u32, u32) {
        #[cold]
        fn padded(rest: &[u8]) -> [u8; 32] {
            std::array::from_fn(|at| rest.get(at).copied().unwrap_or(b'\n'))
        }
        let rest = &self.text.as_bytes()[from..];
        let bytes = u8x32::from(rest.first_chunk().copied().unwrap_or_else(|| padded(rest)));
        let is = |byte| bytes.simd_eq(u8x32::splat(byte));
        (is(self.delimiter).to_bitmask(), (is(b'"') | is(b'\n') | is(b'\r')).to_bitmask())
    }
}

impl Row for Splitter<'_> {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        Ok(match self.unescaped.binary_search_by_key(&column, |(at, _)| *at) {
            Ok(found) => self.unescaped[found].1.as_str().into(),
            Err(_) => self.cells.get(column).copied().into(),
        })
    }

    #[inline]
    fn texts(&self) -> &[&str] {
        if self.unescaped.is_empty() { &self.cells } else { &[] }
    }
}

impl Cells for Splitter<'_> {
    fn width(&self) -> usize {
        self.cells.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads the text as if it came in two pieces.
    fn rows(text: &str, cut: usize) -> Result<Vec<Vec<String>>> {
        let (mut rows, mut start) = (Vec::new(), 0);
        for (end, ended) in [(text.floor_char_boundary(cut), false), (text.len(), true)] {
            let mut splitter = Splitter::new(&text[start..end], b',', 1, ended);
            while splitter.advance()?.is_some() {
                rows.push(
                    (0..splitter.width())
                        .map(|at| splitter.value(at).unwrap().into_text().unwrap().into_owned())
                        .collect(),
                );
            }
            start += splitter.position;
        }
        Ok(rows)
    }

    #[test]
    fn what_the_csv_crate_writes_is_read_back_wherever_it_is_cut() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..3_000 {
            let mut cell = || {
                (0..random.usize(..30))
                    .flat_map(|_| random.choice(['a', 'b', 'é', ' ', ',', '"', '\n', '\r']))
                    .collect()
            };
            let table: Vec<Vec<String>> = (0..4).map(|_| (0..3).map(|_| cell()).collect()).collect();
            let ending = [csv::Terminator::CRLF, csv::Terminator::Any(b'\n'), csv::Terminator::Any(b'\r')];
            let mut writer =
                csv::WriterBuilder::new().terminator(ending[random.usize(..3)]).from_writer(Vec::new());
            table.iter().for_each(|row| writer.write_record(row).unwrap());
            let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();
            assert_eq!(rows(&text, random.usize(..=text.len())).unwrap(), table, "{text:?}");
        }
    }

    #[test]
    fn a_stray_quote_cannot_swallow_rows() {
        assert!(rows("1,\"a\n2,b\n", 0).is_err());
        assert!(rows("1,\"a\n2,\"b\"\n", 0).is_err());
        assert_eq!(rows("1,5\" disk\n2, \"a,b\" ", 0).unwrap(), [["1", "5\" disk"], ["2", "a,b"]]);
    }
}
