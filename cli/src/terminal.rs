//! Users' text on a terminal, where it must stay text.

use std::borrow::Cow;

use unicode_width::UnicodeWidthStr;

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
