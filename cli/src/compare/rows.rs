//! Rows of users' text for a spreadsheet or a terminal, in which it must stay text.

use std::{borrow::Cow, io};

use anyhow::{Context, Result};
use evenkeel_compare::{Difference, Differences, Hand, Value, write_csv};
use unicode_width::UnicodeWidthStr;

/// A reader that stops early, as `head` does, is no failure.
pub(super) fn delivered(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}

pub(super) fn difference_header(differences: &Differences) -> String {
    let mut names: Vec<_> = ["kind"].into_iter().map(str::to_owned).collect();
    names.extend(differences.key().map(|name| format!("key.{name}")).chain(["fields".to_owned()]));
    for hand in Hand::BOTH {
        names.extend(differences.fields().map(|name| format!("{hand}.{name}")));
        names.extend(["file", "line", "count"].map(|name| format!("{hand}_{name}")));
    }
    let mut header = String::new();
    write_csv(names, &mut header);
    header
}

/// One line for a difference between rows of `width` fields. A duplicate has its first row and its count.
pub(super) fn difference(difference: Difference<'_>, width: usize, out: &mut String) {
    let mut cells: Vec<Value<'_>> = vec![difference.kind().name().into()];
    cells.extend(difference.key().map(|(_, value)| value));
    cells.push(difference.fields().collect::<Vec<_>>().join(" ").into());
    for hand in Hand::BOTH {
        let (row, start) = (difference.row(hand), cells.len());
        cells.extend(row.iter().flat_map(|row| row.values()).map(|(_, value)| value));
        cells.resize(start + width, Value::Null);
        let (file, line) = row.and_then(|row| row.place()).unzip();
        cells.extend([
            file.into(),
            line.map(u64::cast_signed).into(),
            difference.count(hand).cast_signed().into(),
        ]);
    }
    write_csv(cells.into_iter().map(|cell| cell.into_text().unwrap_or_default()), out);
}

/// Spells out the characters that a terminal would obey or hide.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    let hidden = |c: char| {
        c.is_control()
            || matches!(c, '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
    };
    if !text.contains(hidden) {
        return text.into();
    }
    text.chars().map(|c| if hidden(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Lines up the cells in columns. One long cell does not widen its whole column.
pub(crate) fn aligned(rows: &[Vec<String>], to_the_right: impl Fn(usize) -> bool) -> String {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = widths[column].max(printable(cell).width().min(80));
    }
    let mut out = String::new();
    for row in rows {
        for (column, cell) in row.iter().enumerate() {
            let cell = printable(cell);
            let padding = " ".repeat(widths[column].saturating_sub(cell.width()));
            out.extend(if to_the_right(column) {
                [&padding, &*cell, "  "]
            } else {
                [&*cell, &padding, "  "]
            });
        }
        out.truncate(out.trim_end_matches(' ').len());
        out.push('\n');
    }
    out
}
