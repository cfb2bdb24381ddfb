//! Printing results, for people and for programs.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::terminal::{aligned, printable};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    /// For people
    Text,
    /// One JSON object a line
    Json,
    /// For spreadsheets, from `diff` and `preview`
    Csv,
}

impl Format {
    pub(crate) fn without_csv(self) -> Result<Self> {
        ensure!(self != Self::Csv, "only `diff` and `preview` print CSV: use `--format json`");
        Ok(self)
    }

    /// Prints a value as JSON, or the text that says the same.
    pub(crate) fn print(self, value: &impl Serialize, text: impl AsRef<str>) -> Result<()> {
        let line = if self == Self::Json { &serde_json::to_string(value)? } else { text.as_ref() };
        Ok(writeln!(io::stdout(), "{line}")?)
    }

    /// Prints items as JSON, or some of their fields as a table.
    pub(crate) fn print_list(self, items: &[impl Serialize], columns: &[&str]) -> Result<()> {
        let mut out = io::BufWriter::new(io::stdout().lock());
        if self == Self::Json {
            for item in items {
                writeln!(out, "{}", serde_json::to_string(item)?)?;
            }
        } else if !items.is_empty() {
            let mut rows = vec![columns.iter().map(|name| name.to_uppercase()).collect::<Vec<_>>()];
            rows.extend(
                items
                    .iter()
                    .map(|item| json!(item))
                    .map(|item| columns.iter().map(|name| cell(&item[name])).collect()),
            );
            out.write_all(aligned(&rows, |_| false).as_bytes())?;
        }
        Ok(out.flush()?)
    }

    /// Prints one message with its headers and payload. A payload that is not text is given in hexadecimal.
    pub(crate) fn print_message(
        self,
        summary: &impl Serialize,
        headers: Value,
        payload: Option<&[u8]>,
    ) -> Result<()> {
        let mut fields: Map<_, _> = serde_json::from_value(json!(summary))?;
        fields.insert("headers".into(), headers);
        match payload.map(str::from_utf8).transpose() {
            Ok(text) => fields.insert("payload".into(), json!(text)),
            Err(_) => fields.insert("payload_hex".into(), hex::encode(payload.unwrap_or_default()).into()),
        };
        let first = ["id", "consumer", "topic", "key", "status", "error"];
        let mut shown: Vec<_> =
            fields.iter().filter(|(name, value)| !value.is_null() && *name != "history").collect();
        shown.sort_by_key(|(name, _)| first.iter().position(|first| first == name).unwrap_or(first.len()));
        let mut lines: Vec<_> =
            shown.iter().map(|(name, value)| format!("{name:<11} {}", cell(value))).collect();
        for attempt in fields.get("history").and_then(Value::as_array).into_iter().flatten() {
            lines.push(format!("{:<11} {}  {}", "failed", cell(&attempt["at"]), cell(&attempt["error"])));
        }
        self.print(&fields, lines.join("\n"))
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => printable(text).into(),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        Value::Object(members) => members
            .iter()
            .map(|(name, value)| format!("{}={}", printable(name), cell(value)))
            .collect::<Vec<_>>()
            .join(" "),
        other => printable(&other.to_string()).into(),
    }
}

/// A count with its noun.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}
