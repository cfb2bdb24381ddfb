//! CSV and its relatives.

use super::{
    Reading, Text,
    grid::{Grid, Kept},
    header::{self, SAMPLE},
    split::Splitter,
};
use crate::{
    Preset, Sink,
    error::{Result, invalid, quoted},
    limits,
};

const DELIMITERS: [u8; 4] = *b",;\t|";

pub(super) fn read(reading: Reading<'_>, mut text: Text<'_>, sink: &mut dyn Sink) -> Result<()> {
    text.fill()?;
    while !text.ended()
        && text.pending().len() < 1 << 20
        && super::text::line_ends(text.pending()) < SAMPLE as u64
    {
        text.fill()?;
    }
    if text.pending().bytes().take(4).any(|byte| byte == 0) {
        let error = invalid!("it begins with NUL bytes, as UTF-16 without a byte order mark does");
        return Err(error.set("encoding", "to \"utf-16le\" or \"utf-16be\"").on_line(reading.name, 1));
    }
    let delimiter = match reading.settings.delimiter.as_deref() {
        None => evident_delimiter(reading, &text)?,
        Some("tab" | "\\t") => b'\t',
        Some(one) if one.len() == 1 && !one.contains(['"', '\r', '\n', '\0']) => one.as_bytes()[0],
        Some(other) => {
            return Err(invalid!(
                "`delimiter` must be one ASCII character or \"tab\", not {}",
                quoted(other)
            ));
        }
    };

    let mut grid = Grid::new(reading, sink).delimited_by(delimiter);
    loop {
        let mut splitter = Splitter::new(text.pending(), delimiter, text.line(), text.ended());
        while let Some(line) =
            splitter.advance().map_err(|error| error.on_line(reading.name, splitter.line))?
        {
            grid.row(line, &splitter)?;
        }
        if text.ended() {
            grid.finish()?;
            // These bills end in totals, which have been checked.
            let is_checked = matches!(reading.settings.preset, Some(Preset::Wechat | Preset::Alipay));
            let last_line = text.pending().rsplit(['\n', '\r']).next().unwrap_or_default();
            if !is_checked && !last_line.trim().is_empty() {
                sink.doubt(format!(
                    "the last line of {} has no line end, so the file may be cut off",
                    reading.name
                ));
            }
            return Ok(());
        }
        text.consume(splitter.position, splitter.line);
        text.fill()?;
    }
}

/// The delimiter under which the first rows look most like a table with the key's columns.
fn evident_delimiter(reading: Reading<'_>, text: &Text<'_>) -> Result<u8> {
    let names = header::telltales(reading);
    let mut ranked = DELIMITERS.map(|delimiter| {
        let mut splitter = Splitter::new(text.pending(), delimiter, 1, text.ended());
        let rows =
            std::iter::from_fn(|| Some(Kept::of(splitter.advance().ok()??, &splitter, limits::COLUMNS + 1)));
        let sample: Vec<_> = rows.filter(|row| row.extent() > 0).take(SAMPLE).collect();
        (
            header::find(&sample, &names, reading.settings.header_line)
                .map(|at| header::fit(&sample[at..], &names)),
            delimiter,
        )
    });
    ranked.sort_by_key(|(fit, _)| std::cmp::Reverse(*fit));
    match ranked {
        [(Some(best), first), (Some(next), second), ..] if best == next && best.width > 1 => {
            let [first, second] = [first, second].map(char::from);
            Err(invalid!("{}: its cells could be separated by {first:?} or by {second:?}", reading.name)
                .set("delimiter", "to one"))
        }
        [(_, best), ..] => Ok(best),
    }
}
