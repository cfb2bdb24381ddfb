//! Makes a table of JSON objects, whose members are its columns. A member that an object lacks is NULL.

use foldhash::HashMap;
use serde_json::value::RawValue;

use super::{Column, Part, Request, Row, Sink, Style, folded};
use crate::{
    Type, Value,
    error::{Result, invalid, listed, quoted},
    limits,
    value::json::{self, Object},
};

/// How many objects are looked at before the columns are announced.
const SAMPLE: usize = 1_000;

pub(super) struct Objects<'a> {
    name: &'a str,
    request: &'a Request,
    sink: &'a mut dyn Sink,
    columns: Vec<Column>,
    positions: HashMap<String, usize>,
    /// The columns that the settings name as dotted paths into nested objects.
    paths: Vec<usize>,
    /// Whether any object has had each column.
    present: Vec<bool>,
    /// How many of the columns the sink knows of, once the sample has been passed on.
    announced: Option<usize>,
    sample: Vec<(u64, String)>,
    sample_bytes: usize,
}

impl<'a> Objects<'a> {
    pub(super) fn new(name: &'a str, request: &'a Request, sink: &'a mut dyn Sink) -> Self {
        let (columns, positions, paths, present, sample) = Default::default();
        Self {
            name,
            request,
            sink,
            columns,
            positions,
            paths,
            present,
            announced: None,
            sample,
            sample_bytes: 0,
        }
    }

    pub(super) fn add(&mut self, line: u64, text: &str) -> Result<()> {
        let members = self.members(text).map_err(|error| error.on_line(self.name, line))?;
        if self.announced.is_none() {
            self.sample.push((line, text.to_owned()));
            self.sample_bytes += text.len();
            let enough = self.sample.len() == SAMPLE || self.sample_bytes > limits::RECORD_BYTES;
            return if enough { self.pass_sample_on() } else { Ok(()) };
        }
        if self.announced != Some(self.columns.len()) {
            self.announce()?;
        }
        self.sink.row(line, &members)
    }

    pub(super) fn note(&mut self, note: String) {
        self.sink.note(note);
    }

    pub(super) fn finish(mut self) -> Result<()> {
        if self.announced.is_none() && self.sample.is_empty() {
            self.sink.note(format!("{}: there are no records", self.name));
            return self.announce();
        }
        if self.announced.is_none() {
            self.pass_sample_on()?;
        }
        let present = || {
            self.columns.iter().zip(&self.present).filter(|(_, present)| **present).map(|(column, _)| column)
        };
        for name in
            self.request.columns.iter().filter(|name| !present().any(|column| column.folded == folded(name)))
        {
            let absent = format!("no record of {} has {}", self.name, quoted(name));
            if self.request.key_columns.contains(name) {
                let members = listed(present().map(|column| &column.name));
                return Err(invalid!("{absent}, only {members}").set("columns", "to say which holds the key"));
            }
            self.sink.note(absent);
        }
        Ok(())
    }

    fn members<'t>(&mut self, text: &'t str) -> Result<Members<'t>> {
        let object: Object = json::parse(text)?;
        let mut cells = vec![None; self.columns.len()];
        for (guess, (name, value)) in object.0.iter().enumerate() {
            // Most objects have the same members in the same order.
            let at = if self.columns.get(guess).is_some_and(|column| column.name == *name) {
                guess
            } else {
                self.column(name)?
            };
            cells.resize(self.columns.len(), None);
            if cells[at].replace(*value).is_some() {
                return Err(invalid!("the object has two members called {}", quoted(name)));
            }
            if value.get().starts_with(['{', '[']) && !self.present[at] {
                self.columns[at].ty = Some(Type::Json);
            }
            self.present[at] |= self.announced.is_some() || value.get() != "null";
        }
        for at in &self.paths {
            cells[*at] = object.find(&self.columns[*at].name);
            self.present[*at] |= cells[*at].is_some();
        }
        Ok(Members(cells))
    }

    fn column(&mut self, name: &str) -> Result<usize> {
        if let Some(at) = self.positions.get(name) {
            return Ok(*at);
        }
        if self.columns.len() == limits::MEMBERS {
            return Err(invalid!(
                "the objects have more than the limit of {} distinct members",
                limits::MEMBERS
            ));
        }
        self.positions.insert(name.to_owned(), self.columns.len());
        self.columns.push(Column::new(name, None));
        self.present.push(false);
        Ok(self.columns.len() - 1)
    }

    fn pass_sample_on(&mut self) -> Result<()> {
        for name in self.request.columns.iter().filter(|name| name.contains('.')) {
            if !self.columns.iter().any(|column| column.folded == folded(name)) {
                let at = self.column(name)?;
                self.paths.push(at);
            }
        }
        self.announce()?;
        std::mem::take(&mut self.sample).iter().try_for_each(|(line, text)| self.add(*line, text))
    }

    fn announce(&mut self) -> Result<()> {
        self.announced = Some(self.columns.len());
        self.sink.begin(Part::new(self.name, self.columns.clone()).styled(Style::Objects)).map(drop)
    }
}

struct Members<'a>(Vec<Option<&'a RawValue>>);

impl Row for Members<'_> {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        self.0.get(column).copied().flatten().map_or(Ok(Value::Null), value)
    }
}

/// A JSON value as a cell. A number keeps all its digits, and an object or an array stays JSON.
pub(super) fn value(json: &RawValue) -> Result<Value<'_>> {
    Ok(match json.get() {
        "null" => Value::Null,
        "true" => Value::Boolean(true),
        "false" => Value::Boolean(false),
        text if text.starts_with('"') => Value::Text(json::string(text)?),
        text if text.starts_with(['{', '[']) => text.into(),
        number => Value::Number(number.parse()?),
    })
}
