//! Differences as rows for a spreadsheet, in which users' text must stay text.

use std::io;

use anyhow::{Context, Result};
use evenkeel_compare::{Difference, Differences, Hand, Value, write_csv};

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
