//! `where`: the condition that a row must meet. It is evaluated here, so it means the same for every source.

mod parse;

use std::{cmp::Ordering, collections::BTreeSet, sync::Arc};

use super::plan;
use crate::{
    Column, Origin, Part, Row, Settings, Type, Value, Variables,
    error::{Error, Result, quoted},
    notation::{Reader, time},
    source::Style,
};

/// A parsed condition.
#[derive(Debug)]
pub(crate) struct Filter {
    tree: Tree,
    tests: Vec<Test>,
}

#[derive(Clone, Debug)]
enum Tree {
    /// The test at this position.
    Test(usize),
    Not(Box<Tree>),
    All(Vec<Tree>),
    Any(Vec<Tree>),
}

#[derive(Clone, Debug)]
struct Test {
    column: String,
    check: Check,
    literals: Vec<Value<'static>>,
}

#[derive(Clone, Debug)]
enum Check {
    /// The cell stands in one of these orders to one of the literals.
    Order(&'static [Ordering]),
    Like(glob::Pattern),
    Null,
}

impl Filter {
    pub(crate) fn new(text: &str, settings: &Settings, variables: &Variables) -> Result<Self> {
        let mut filter = parse::parse(text, variables).map_err(|error| error.at("`where`"))?;
        for test in &mut filter.tests {
            if let Some(Origin::Column(column)) = plan::entry(&settings.columns, &test.column) {
                test.column.clone_from(column);
            }
        }
        Ok(filter)
    }

    pub(crate) fn columns(&self) -> impl Iterator<Item = String> {
        self.tests.iter().map(|test| test.column.clone())
    }

    pub(crate) fn bind(&self, part: &Part, settings: &Arc<Settings>) -> Result<Sieve> {
        let tests = self.tests.iter().map(|test| BoundTest::new(test, part, settings));
        Ok(Sieve {
            tree: self.tree.clone(),
            tests: tests.collect::<Result<_>>().map_err(|error| error.at("`where`"))?,
        })
    }
}

/// A condition as in `where`, for values that are at hand.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Condition {
    text: String,
    filter: Arc<Filter>,
}

impl Condition {
    /// The names that it tests.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.filter.tests.iter().map(|test| test.column.as_str())
    }

    /// Whether it holds, given each name's text. It fails if a text is not of its literal's type.
    pub fn holds(&self, text: impl Fn(&str) -> Option<String>) -> Result<bool> {
        let names: BTreeSet<_> = self.names().collect();
        let part = Part::new("the condition", names.iter().map(|name| Column::new(*name, None)));
        let row: Vec<Value<'_>> = names.iter().map(|name| text(name).into()).collect();
        self.filter.bind(&part, &Arc::new(Settings::standard()))?.keeps(&row, 0)
    }
}

impl TryFrom<String> for Condition {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let filter = Filter::new(&text, &Settings::default(), &Variables::default())?;
        Ok(Self { text, filter: Arc::new(filter) })
    }
}

impl From<Condition> for String {
    fn from(condition: Condition) -> Self {
        condition.text
    }
}

/// A filter bound to the columns of one part.
pub(crate) struct Sieve {
    tree: Tree,
    tests: Vec<BoundTest>,
}

impl Sieve {
    pub(crate) fn columns(&self) -> impl Iterator<Item = usize> {
        self.tests.iter().filter_map(|test| test.column)
    }

    pub(crate) fn keeps(&mut self, row: &dyn Row, line: u64) -> Result<bool> {
        self.tree.holds(&mut |at| {
            let test = &mut self.tests[at];
            test.holds(row, line).map_err(|error| error.in_column(&test.test.column))
        })
    }

    pub(crate) fn readers(&self) -> impl Iterator<Item = (&str, &Reader)> {
        self.tests.iter().map(|test| (test.test.column.as_str(), &test.reader))
    }
}

impl Tree {
    fn holds(&self, test: &mut dyn FnMut(usize) -> Result<bool>) -> Result<bool> {
        let (branches, decisive) = match self {
            Self::Test(at) => return test(*at),
            Self::Not(tree) => return tree.holds(test).map(|holds| !holds),
            Self::All(branches) => (branches, false),
            Self::Any(branches) => (branches, true),
        };
        for branch in branches {
            if branch.holds(test)? == decisive {
                return Ok(decisive);
            }
        }
        Ok(!decisive)
    }
}

struct BoundTest {
    test: Test,
    column: Option<usize>,
    reader: Reader,
}

impl BoundTest {
    fn new(test: &Test, part: &Part, settings: &Arc<Settings>) -> Result<Self> {
        let column = part.find(&test.column)?;
        if column.is_none() && part.style != Style::Objects {
            return Err(part.lacks(&test.column));
        }
        let declared = column.and_then(|column| part.columns[column].ty);
        let ty = match test.literals.first() {
            Some(Value::Number(_)) => Type::Decimal,
            Some(Value::Boolean(_)) => Type::Boolean,
            Some(Value::Text(text)) if time::iso(text).is_some() && text.len() == 10 => Type::Date,
            Some(Value::Text(text)) if time::iso(text).is_some() => Type::Timestamp,
            Some(_) => declared.unwrap_or(Type::Text),
            None => Type::Text,
        };
        // Literals are in the standard notation, whatever the source's is, but in the source's zone.
        let standard = Arc::new(Settings { timezone: settings.timezone.clone(), ..Settings::default() });
        let tidy_text = matches!(part.style, Style::Cells { .. });
        let mut reader = Reader::new(ty, &standard).text(tidy_text, false);
        let literals = test.literals.iter().map(|literal| reader.read(literal.clone(), 0));
        let literals = literals.collect::<Result<_>>().map_err(|error| error.at(quoted(&test.column)))?;
        let reader = Reader::new(ty, settings).text(tidy_text, false).declared(declared);
        Ok(Self { test: Test { literals, ..test.clone() }, column, reader })
    }

    fn holds(&mut self, row: &dyn Row, line: u64) -> Result<bool> {
        let cell = self.column.map_or(Ok(Value::Null), |column| row.value(column))?;
        let cell = self.reader.read(cell, line)?;
        Ok(match &self.test.check {
            Check::Null => cell.is_null(),
            Check::Like(pattern) => cell.into_text().is_some_and(|text| pattern.matches(&text)),
            Check::Order(accepted) => self
                .test
                .literals
                .iter()
                .any(|literal| order(&cell, literal).is_some_and(|order| accepted.contains(&order))),
        })
    }
}

fn order(cell: &Value<'_>, literal: &Value<'_>) -> Option<Ordering> {
    match (cell, literal) {
        (Value::Null, Value::Null) => Some(Ordering::Equal),
        (Value::Text(a), Value::Text(b)) => Some(a.cmp(b)),
        (Value::Number(a), Value::Number(b)) => Some(a.cmp(b)),
        (Value::Boolean(a), Value::Boolean(b)) => Some(a.cmp(b)),
        (Value::Date(a), Value::Date(b)) => Some(a.cmp(b)),
        (Value::Instant(a), Value::Instant(b)) => Some(a.cmp(b)),
        _ => None,
    }
}
