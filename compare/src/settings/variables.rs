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
            let (inside, after) = piece.split_once('}').unwrap_or_default();
            let (name, format) =
                inside.split_once(':').map_or((inside, None), |(name, format)| (name, Some(format)));
            let is_name = name.starts_with(char::is_alphabetic)
                && name.chars().all(|character| character.is_alphanumeric() || "._".contains(character));
            if !is_name && !self.0.contains_key(name) {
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

    pub(crate) fn get(&self, name: &str) -> Result<&str> {
        self.0.get(name).map(String::as_str).ok_or_else(|| match self.0.len() {
            0 => invalid!("the variable {} has no value, and none was given", quoted(name)),
            _ => invalid!("the variable {} has no value; there are {}", quoted(name), listed(self.0.keys())),
        })
    }
}
