//! The spellings in which the databases differ.

use std::{str::FromStr, sync::Arc};

use crate::Error;

/// A kind of database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// PostgreSQL 14 and later.
    Postgres,
    /// MySQL 8 and MariaDB 10.6, and later.
    MySql,
    /// SQLite.
    Sqlite,
}

impl Dialect {
    /// Picks this dialect's of three alternatives.
    pub fn pick<T>(self, postgres: T, mysql: T, sqlite: T) -> T {
        match self {
            Self::Postgres => postgres,
            Self::MySql => mysql,
            Self::Sqlite => sqlite,
        }
    }

    /// A name as a quoted identifier.
    pub fn quote(self, name: &str) -> String {
        // SQLite would take a double-quoted name that it does not know for a string.
        let quote = self.pick("\"", "`", "`");
        format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
    }

    /// The SQL for a `{…}` in a portable statement; see [`crate::sql`].
    pub(crate) fn expand(self, word: &str) -> Option<String> {
        if let Some(millis) = word.strip_prefix("now + ") {
            return Some(match self {
                Self::Postgres => format!("(statement_timestamp() + {millis} * interval '1 millisecond')"),
                Self::MySql => format!("(UTC_TIMESTAMP(6) + INTERVAL {millis} * 1000 MICROSECOND)"),
                Self::Sqlite => {
                    format!("strftime('%Y-%m-%d %H:%M:%f', 'now', ({millis} / 1000.0) || ' seconds')")
                }
            });
        }
        // SQLite needs no row locks: our transactions there hold the one write lock.
        let text = match word {
            "now" => {
                self.pick("statement_timestamp()", "UTC_TIMESTAMP(6)", "strftime('%Y-%m-%d %H:%M:%f', 'now')")
            }
            "for update" => self.pick("FOR UPDATE", "FOR UPDATE", ""),
            "skip locked" => self.pick("FOR UPDATE SKIP LOCKED", "FOR UPDATE SKIP LOCKED", ""),
            "for share" => self.pick("FOR SHARE", "LOCK IN SHARE MODE", ""),
            "for key share" => self.pick("FOR KEY SHARE", "LOCK IN SHARE MODE", ""),
            "ignore" => self.pick("", "IGNORE", ""),
            "if absent" => self.pick("ON CONFLICT DO NOTHING", "", "ON CONFLICT DO NOTHING"),
            _ => return None,
        };
        Some(text.to_owned())
    }
}

/// The schema that holds evenkeel's tables; on MySQL, the database.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Schema(Arc<str>);

impl Schema {
    /// Its name, unquoted.
    pub fn name(&self) -> &str {
        &self.0
    }
}

impl FromStr for Schema {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        // The name also stands inside string literals, so quoting alone would not make every name safe.
        let plain = name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        if !plain || !(1..64).contains(&name.len()) {
            return Err(Error::Invalid(format!(
                "{name:?} is not a usable schema name: use 1 to 63 letters, digits, `_` and `-`"
            )));
        }
        Ok(Self(name.into()))
    }
}

impl TryFrom<String> for Schema {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        name.parse()
    }
}
