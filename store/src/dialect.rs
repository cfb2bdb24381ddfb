//! The spellings in which the databases differ.

use std::{str::FromStr, sync::Arc, time::Duration};

use crate::{Error, NameRule};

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

    /// The statement that limits each wait for a lock: on PostgreSQL in this transaction, and on MySQL in whole
    /// seconds for the connection. It is empty for SQLite, where a transaction that has begun has its only lock.
    pub fn lock_limit(self, wait: Duration) -> String {
        let millis = wait.as_millis().clamp(1, 1 << 30);
        match self {
            Self::Postgres => format!("SET LOCAL lock_timeout = {millis}"),
            Self::MySql => format!("SET innodb_lock_wait_timeout = {}", millis.div_ceil(1000)),
            Self::Sqlite => String::new(),
        }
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
        NameRule { longest: 63, ascii: false, marks: &['_', '-'] }.check("schema", name)?;
        Ok(Self(name.into()))
    }
}

impl TryFrom<String> for Schema {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        name.parse()
    }
}
