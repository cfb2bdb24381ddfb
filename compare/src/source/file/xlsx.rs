//! One sheet of an Excel workbook.

use std::{fs::File, io::BufReader};

use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx, XlsxError};

use super::{
    Reading,
    grid::{Grid, Kept},
    header,
};
use crate::{
    Sink, Value,
    error::{Error, Result, invalid, listed, quoted},
    limits,
    source::folded,
};

type Workbook<'a> = Xlsx<BufReader<&'a File>>;

pub(super) fn read(reading: Reading<'_>, file: &File, sink: &mut dyn Sink) -> Result<()> {
    let damaged = |error| damaged(reading.name, &error);
    let mut workbook = Xlsx::new(BufReader::new(file)).map_err(damaged)?;
    let sheet = choose_sheet(reading, &mut workbook, sink)?;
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

/// The sheet that is named, or the only visible one that could hold the table.
fn choose_sheet(reading: Reading<'_>, workbook: &mut Workbook<'_>, sink: &mut dyn Sink) -> Result<String> {
    let (file, sheets) = (reading.name, workbook.sheets_metadata().to_vec());
    let all = listed(sheets.iter().map(|sheet| &sheet.name));
    if let Some(wanted) = &reading.settings.sheet {
        let found = sheets.into_iter().find(|sheet| folded(&sheet.name) == folded(wanted));
        return found
            .map(|sheet| sheet.name)
            .ok_or_else(|| invalid!("{file} has no sheet {}, only {all}", quoted(wanted)));
    }
    let visible = sheets
        .iter()
        .filter(|sheet| sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible);
    let mut filled = Vec::new();
    for sheet in visible {
        let cells = first_cells(workbook, &sheet.name).map_err(|error| damaged(file, &error))?;
        filled.extend((!cells.is_empty()).then_some((sheet.name.as_str(), cells)));
    }
    let names = header::telltales(reading);
    let is_table = |cells: &[(u32, String)]| match &names[..] {
        [] => cells.iter().any(|(column, _)| *column != cells[0].0),
        names => names.iter().all(|name| cells.iter().any(|(_, text)| text == name)),
    };
    let (tables, others): (Vec<_>, Vec<_>) =
        filled.iter().partition(|(_, cells)| filled.len() == 1 || is_table(cells));
    match (&tables[..], &others[..]) {
        ([], []) => Err(invalid!("{file} is empty, without even a header; the export may have failed")),
        ([(only, _)], _) => {
            if !others.is_empty() {
                sink.note(format!(
                    "{file}: skipped the sheets {}",
                    listed(others.iter().map(|(name, _)| name))
                ));
            }
            Ok((*only).to_owned())
        }
        _ => Err(invalid!("{file} has the sheets {all}").set("sheet", "to the one to read")),
    }
}

/// The columns and the folded texts of the cells among which a sheet's header would be.
fn first_cells(workbook: &mut Workbook<'_>, sheet: &str) -> Result<Vec<(u32, String)>, XlsxError> {
    let (mut cells, mut found, mut first_row) = (workbook.worksheet_cells_reader(sheet)?, Vec::new(), None);
    while let Some(cell) = cells.next_cell()? {
        let (row, column) = cell.get_position();
        let Some(text) = value(cell.get_value()).ok().and_then(Value::into_text) else { continue };
        if row.abs_diff(*first_row.get_or_insert(row)) as usize >= header::SAMPLE
            || found.len() > limits::COLUMNS
        {
            break;
        }
        found.push((column, folded(&text)));
    }
    Ok(found)
}

fn damaged(file: &str, error: &XlsxError) -> Error {
    invalid!("{file} is not a workbook that can be read: {error}")
}

fn value(cell: &DataRef<'_>) -> Result<Value<'static>, String> {
    Ok(match cell {
        DataRef::Empty => Value::Null,
        DataRef::Int(number) => (*number).into(),
        DataRef::Float(number) if number.abs() >= 1e15 => {
            return Err(format!(
                "a spreadsheet keeps only 15 digits of \"{number}\"; export the column as text"
            ));
        }
        // A formula's result is stored with more digits than the 15 that a spreadsheet shows and means.
        DataRef::Float(number) => Value::float(format!("{number:.14e}").parse().unwrap_or(*number)),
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
