//! The values of one run, which reach queries as parameters and paths and URLs as `{name}`.

use std::collections::BTreeMap;

use jiff::{civil::Date, fmt::strtime};

use crate::error::{Result, invalid, listed, quoted};

/// Named values, such as `date`, `period.start` and `period.end`.
#[derive(Clone, Debug, Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    /// Adds a value. One that is an ISO date can be formatted, as in `{date:%Y%m%d}`.
    pub fn with(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.0.insert(name.into(), value.to_string());
        self
    }

    /// Replaces each `{name}` or `{name:format}`, passing the value through `escape`. Braces around anything
    /// but a name are left as they are.
    pub fn fill(&self, template: &str, escape: impl Fn(&str) -> String) -> Result<String> {
        let mut pieces = template.split('{');
        let mut out = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (name, format, after) = placeholder(piece);
            if !is_name(name) && !self.0.contains_key(name) {
                out.extend(["{", piece]);
                continue;
            }
            let value = match format {
                None => self.get(name)?.to_owned(),
                Some(format) => {
                    (self.get(name)?.parse::<Date>().and_then(|date| strtime::format(format, date))).map_err(
                        |error| invalid!("{{{name}}} cannot be formatted as {}: {error}", quoted(format)),
                    )?
                }
            };
            out.extend([escape(&value).as_str(), after]);
        }
        Ok(out)
    }

    /// The names that a template asks for.
    pub fn names(template: &str) -> impl Iterator<Item = &str> {
        template.split('{').skip(1).map(|piece| placeholder(piece).0).filter(|name| is_name(name))
    }

    pub(crate) fn get(&self, name: &str) -> Result<&str> {
        self.0.get(name).map(String::as_str).ok_or_else(|| match self.0.len() {
            0 => invalid!("the variable {} has no value, and none was given", quoted(name)),
            _ => invalid!("the variable {} has no value; there are {}", quoted(name), listed(self.0.keys())),
        })
    }
}

/// The name, the format and the rest of the text that follows an opening brace.
fn placeholder(piece: &str) -> (&str, Option<&str>, &str) {
    let (inside, after) = piece.split_once('}').unwrap_or_default();
    inside.split_once(':').map_or((inside, None, after), |(name, format)| (name, Some(format), after))
}

/// What follows a dot may be a column's name, with spaces and hyphens.
fn is_name(text: &str) -> bool {
    let (first, rest) = text.split_once('.').unwrap_or((text, ""));
    let only = |text: &str, marks: &str| text.chars().all(|it| it.is_alphanumeric() || marks.contains(it));
    first.starts_with(char::is_alphabetic) && only(first, "_") && only(rest, "._ -")
}
