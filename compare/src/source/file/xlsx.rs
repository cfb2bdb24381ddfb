//! One sheet of an Excel workbook.

use std::{fs::File, io::BufReader};

use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx, XlsxError};

use super::{
    Reading,
    grid::{Grid, Kept},
};
use crate::{
    Sink, Value,
    error::{Result, invalid, listed, quoted},
    limits,
};

type Workbook<'a> = Xlsx<BufReader<&'a File>>;

pub(super) fn read(reading: Reading<'_>, file: &File, sink: &mut dyn Sink) -> Result<()> {
    let damaged = |error: XlsxError| invalid!("{} is not a workbook that can be read: {error}", reading.name);
    let mut workbook = Xlsx::new(BufReader::new(file)).map_err(damaged)?;
    let sheet = choose_sheet(reading, &mut workbook)?;
    let mut cells = workbook.worksheet_cells_reader(&sheet).map_err(damaged)?;

    let (mut grid, mut row) = (Grid::new(reading, sink), Kept::default());
    while let Some(cell) = cells.next_cell().map_err(damaged)? {
        let (line, column) = (u64::from(cell.get_position().0) + 1, cell.get_position().1 as usize);
        if line < row.line || column >= limits::COLUMNS {
            return Err(invalid!("its cells are out of order; save it again").on_line(reading.name, line));
        }
        if line > row.line {
            grid.row(row.line, &row)?;
            row.cells.clear();
            row.line = line;
        }
        if !matches!(cell.get_value(), DataRef::Empty) {
            row.cells.resize(row.cells.len().max(column + 1), Ok(Value::Null));
            row.cells[column] = value(cell.get_value());
        }
    }
    grid.row(row.line, &row)?;
    grid.finish()
}

/// The sheet that is named, or the only visible one that holds anything.
fn choose_sheet(reading: Reading<'_>, workbook: &mut Workbook<'_>) -> Result<String> {
    let sheets = workbook.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet);
    let mut sheets: Vec<_> =
        sheets.map(|sheet| (sheet.name.clone(), sheet.visible == SheetVisible::Visible)).collect();
    let all = listed(sheets.iter().map(|(name, _)| name));
    if let Some(wanted) = &reading.settings.sheet {
        let found = sheets.into_iter().find(|(name, _)| name.to_lowercase() == wanted.to_lowercase());
        return found
            .map(|(name, _)| name)
            .ok_or_else(|| invalid!("{} has no sheet {}, only {all}", reading.name, quoted(wanted)));
    }
    sheets.retain(|(name, visible)| *visible && !is_blank(workbook, name));
    match &sheets[..] {
        [(only, _)] => Ok(only.clone()),
        [] => Err(invalid!("{} is empty, without even a header; the export may have failed", reading.name)),
        _ => Err(invalid!("{} has the sheets {all}", reading.name).set("sheet", "to the one to read")),
    }
}

fn is_blank(workbook: &mut Workbook<'_>, sheet: &str) -> bool {
    let Ok(mut cells) = workbook.worksheet_cells_reader(sheet) else { return false };
    let mut cells = std::iter::from_fn(|| cells.next_cell().transpose());
    cells.all(|cell| cell.is_ok_and(|cell| matches!(cell.get_value(), DataRef::Empty)))
}

fn value(cell: &DataRef<'_>) -> Result<Value<'static>, String> {
    Ok(match cell {
        DataRef::Empty => Value::Null,
        DataRef::Int(number) => (*number).into(),
        DataRef::Float(number) if number.abs() >= 1e15 => {
            return Err(format!("a spreadsheet keeps only 15 digits of {number}; export the column as text"));
        }
        DataRef::Float(number) => Value::float(number),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            text.clone().into()
        }
        DataRef::SharedString(text) => (*text).to_owned().into(),
        DataRef::Bool(truth) => Value::Boolean(*truth),
        // As text, whose digits show how precise the column is.
        DataRef::DateTime(time) => {
            let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
            let date = format!("{year:04}-{month:02}-{day:02}");
            let fraction = if milli == 0 { String::new() } else { format!(".{milli:03}") };
            match (time.as_f64(), (hour, minute, second, milli)) {
                (days, _) if time.is_duration() => Value::float(days),
                (..1.0, _) => format!("{hour:02}:{minute:02}:{second:02}{fraction}").into(),
                (_, (0, 0, 0, 0)) => date.into(),
                _ => format!("{date} {hour:02}:{minute:02}:{second:02}{fraction}").into(),
            }
        }
        DataRef::Error(error) => return Err(format!("the cell holds the error {error}; mend its formula")),
    })
}
