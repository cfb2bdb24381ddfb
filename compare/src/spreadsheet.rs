//! CSV in which users' text stays text.

/// Appends a line of CSV. A cell that a spreadsheet would run as a formula gets an apostrophe in front.
pub fn write_csv(cells: impl IntoIterator<Item: AsRef<str>>, out: &mut String) {
    for (at, cell) in cells.into_iter().enumerate() {
        let cell = cell.as_ref();
        let is_number = || {
            cell.strip_prefix('-')
                .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'))
        };
        let is_formula = cell.starts_with(['\t', '\r'])
            || cell.trim_start().starts_with(['=', '+', '-', '@']) && !is_number();
        let (comma, guard) = (if at == 0 { "" } else { "," }, if is_formula { "'" } else { "" });
        if cell.contains([',', ';', '\t', '"', '\n', '\r']) {
            out.extend([comma, "\"", guard, &cell.replace('"', "\"\""), "\""]);
        } else {
            out.extend([comma, guard, cell]);
        }
    }
    out.push('\n');
}
