//! Builds sides from text, and runs comparisons to their end.

use std::io::{Cursor, Write};

use evenkeel_compare::{Comparison, Error, Result, Seen, Settings, Side, Summary, Variables};
use serde_json::{Map, Value};
use tempfile::TempDir;

pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    /// Writes a file, and makes it a side with these further settings.
    pub(crate) fn file(&self, name: &str, content: impl AsRef<[u8]>, settings: &str) -> Side {
        std::fs::write(self.path(name), content).unwrap();
        side(&format!("file = '{}'\n{settings}", self.path(name)))
    }
}

pub(crate) fn side(settings: &str) -> Side {
    Side::new(toml::from_str::<Settings>(settings).unwrap(), &Variables::default()).unwrap()
}

pub(crate) fn comparison(left: &Side, right: &Side, matching: &str) -> Comparison {
    Comparison::new(left.clone(), right.clone(), toml::from_str(matching).unwrap())
}

#[derive(Debug)]
pub(crate) struct Outcome {
    /// As JSON, in the order of their keys.
    pub differences: Vec<Value>,
    pub summary: Summary,
}

impl Outcome {
    /// Each difference as "kind key field...".
    pub(crate) fn brief(&self) -> Vec<String> {
        let brief = |difference: &Value| {
            let key = difference["key"].as_object().unwrap().values();
            let words =
                [&difference["kind"]].into_iter().chain(key).chain(difference["fields"].as_array().unwrap());
            words.map(|word| word.as_str().unwrap_or("NULL")).collect::<Vec<_>>().join(" ")
        };
        self.differences.iter().map(brief).collect()
    }

    #[track_caller]
    pub(crate) fn assert_equal(&self, rows: u64) {
        assert_eq!(self.differences, [] as [Value; 0]);
        assert_eq!(self.summary.counts.matched, rows);
    }
}

/// Also checks what must hold of every comparison: the counts fit, and the causes explain each total's gap.
pub(crate) async fn finish(comparison: Comparison) -> Result<Outcome> {
    let (mut run, mut differences) = (comparison.run().await?, Vec::<Value>::new());
    while let Some(batch) = run.next().await? {
        for difference in batch.iter() {
            let mut json = String::new();
            difference.write_json(&mut json);
            differences.push(serde_json::from_str(&json).unwrap());
        }
    }
    differences.sort_by_cached_key(|difference| difference["key"].to_string());
    let summary = run.summary().await?;
    assert_eq!(summary.counts.differences(), differences.len() as u64);
    for total in &summary.totals {
        let causes = [&total.only_right, &total.mismatch, &total.duplicate, &total.tolerated];
        assert_eq!(causes.into_iter().fold(total.only_left.clone(), |sum, cause| &sum + cause), total.gap());
    }
    Ok(Outcome { differences, summary })
}

pub(crate) async fn compare(left: &Side, right: &Side, matching: &str) -> Outcome {
    finish(comparison(left, right, matching)).await.unwrap_or_else(|error| panic!("{error}"))
}

pub(crate) async fn refusal(left: &Side, right: &Side, matching: &str) -> Error {
    finish(comparison(left, right, matching)).await.expect_err("the comparison should be refused")
}

pub(crate) fn preview(side: &Side) -> Result<Vec<Value>> {
    let (mut names, mut rows) = (Vec::new(), Vec::new());
    side.preview(|seen| {
        match seen {
            Seen::Columns(columns) => names = columns.to_vec(),
            Seen::Row(cells) => {
                let cells = cells.iter().map(|cell| Value::from(cell.clone()));
                rows.push(names.iter().cloned().zip(cells).collect::<Map<_, _>>().into());
            }
            Seen::Note(_) => {}
        }
        Ok(())
    })?;
    Ok(rows)
}

#[track_caller]
pub(crate) fn assert_names(error: &Error, parts: &[&str]) {
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}

pub(crate) fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn zip(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in entries {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// A workbook. Cells are between bars: `=5` is a number, `@46085` a date, `#N/A` an error, and the rest text.
pub(crate) fn workbook(sheets: &[(&str, &str)]) -> Vec<u8> {
    const RELATION: &str = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let (mut listed, mut related, mut files) = (String::new(), String::new(), Vec::new());
    for (number, (name, rows)) in sheets.iter().enumerate() {
        listed += &format!("<sheet name='{name}' sheetId='{number}' r:id='s{number}'/>");
        related += &format!(
            "<Relationship Id='s{number}' Type='{RELATION}/worksheet' Target='worksheets/{number}.xml'/>"
        );
        let mut data = String::new();
        for (row, line) in rows.lines().zip(1..) {
            data += &format!("<row r='{line}'>");
            for (cell, column) in row.split('|').zip('A'..).filter(|(cell, _)| !cell.is_empty()) {
                let (attribute, content) = match cell.split_at(1) {
                    ("=", number) => ("", format!("<v>{number}</v>")),
                    ("@", days) => ("s='1'", format!("<v>{days}</v>")),
                    ("#", _) => ("t='e'", format!("<v>{cell}</v>")),
                    _ => ("t='inlineStr'", format!("<is><t>{cell}</t></is>")),
                };
                data += &format!("<c r='{column}{line}' {attribute}>{content}</c>");
            }
            data += "</row>";
        }
        files.push((
            format!("xl/worksheets/{number}.xml"),
            format!("<worksheet><sheetData>{data}</sheetData></worksheet>"),
        ));
    }
    let root = format!("<Relationship Id='w' Type='{RELATION}/officeDocument' Target='xl/workbook.xml'/>");
    let styles = "<styleSheet><cellXfs><xf numFmtId='0'/><xf numFmtId='22'/></cellXfs></styleSheet>";
    files.extend([
        ("_rels/.rels".into(), format!("<Relationships>{root}</Relationships>")),
        (
            "xl/workbook.xml".into(),
            format!("<workbook xmlns:r='{RELATION}'><sheets>{listed}</sheets></workbook>"),
        ),
        ("xl/_rels/workbook.xml.rels".into(), format!("<Relationships>{related}</Relationships>")),
        ("xl/styles.xml".into(), styles.into()),
    ]);
    zip(&files.iter().map(|(name, xml)| (name.as_str(), xml.as_bytes())).collect::<Vec<_>>())
}
