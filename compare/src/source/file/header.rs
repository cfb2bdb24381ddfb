//! Finds the header among a file's first rows, below any titles.

use super::{Reading, grid::Kept};
use crate::source::{folded, statement};

/// How many rows are looked at.
pub(super) const SAMPLE: usize = 100;

/// The names, folded, that the header is known to have.
pub(super) fn telltales(reading: Reading<'_>) -> Vec<String> {
    match reading.settings.preset.and_then(statement::telltale) {
        Some(name) => vec![folded(name)],
        None => reading.request.key_columns.iter().map(|name| folded(name)).collect(),
    }
}

/// The position of the header among rows that are not empty.
///
/// It is the first row that has the names, is as wide as the table, and holds no number or date. Where no row is
/// all that, the first that comes closest is taken, so that the fault in the rest is reported on its own line.
pub(super) fn find(sample: &[Kept], names: &[String], header_line: Option<u64>) -> Option<usize> {
    if let Some(line) = header_line {
        return sample.iter().position(|row| row.line == line);
    }
    let mut extents: Vec<_> = sample.iter().map(Kept::extent).collect();
    extents.sort_unstable();
    let usual = extents.chunk_by(|a, b| a == b).max_by_key(|run| run.len())?[0];
    // A header comes before the first row of data. Without this, a fault in it could make a data row the header.
    let first_data = sample.iter().position(|row| row.extent() >= usual.max(3) && row.texts().any(is_figure));
    let rank = |at: usize| {
        let row = &sample[at];
        let plausible = first_data.is_none_or(|data| at < data) && !row.texts().any(is_figure);
        let labels =
            if plausible && row.extent() >= usual { 1 + usize::from(!is_grouping(sample, at)) } else { 0 };
        (has_all(row, names), labels)
    };
    (0..sample.len()).rev().max_by_key(|at| rank(*at))
}

/// Whether the row is group names: it has gaps, which the labels below it fill, and below those are figures.
fn is_grouping(sample: &[Kept], at: usize) -> bool {
    let has_gaps = |row: &Kept| row.texts().take(row.extent()).any(str::is_empty);
    let has_figures = |row: &Kept| row.texts().any(is_figure);
    matches!(&sample[at..], [row, labels, data, ..]
        if has_gaps(row) && !has_gaps(labels) && !has_figures(labels) && has_figures(data))
}

fn has_all(row: &Kept, names: &[String]) -> bool {
    names.iter().all(|name| row.texts().any(|text| folded(text) == *name))
}

fn is_figure(text: &str) -> bool {
    text.contains(|character: char| character.is_ascii_digit())
        && text.chars().all(|character| character.is_ascii_digit() || " +-.,:/TZ".contains(character))
}

/// How much some rows look like a table. More is better, in the order of the fields.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fit {
    has_names: bool,
    /// The rows as wide as the header, the header included, unless that is one cell.
    alike: usize,
    pub width: usize,
}

/// `rows` begins with the header.
pub(super) fn fit(rows: &[Kept], names: &[String]) -> Fit {
    let width = rows[0].extent();
    let alike =
        rows.iter().filter(|row| width > 1 && row.extent() <= width && row.texts().count() >= width).count();
    Fit { has_names: has_all(&rows[0], names), alike, width }
}
