//! Database URLs, which print without their password.

use std::{fmt, str::FromStr};

use crate::Dialect;

/// A database's address. `Display` and `Debug` leave out the password and the parameters.
#[derive(Clone, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct DatabaseUrl {
    dialect: Dialect,
    secret: String,
    shown: String,
}

/// Text that is not a database URL. It is not repeated, since it may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum InvalidUrl {
    /// It names no database that we know.
    #[error("a database URL starts with postgres://, mysql://, mariadb:// or sqlite:")]
    Scheme,
    /// It cannot be parsed.
    #[error("the database URL is malformed; percent-encode any of / ? # @ in its password")]
    Malformed,
}

impl DatabaseUrl {
    /// The kind of database that it names.
    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// The whole URL, password included: for a driver, never for a message.
    pub fn expose(&self) -> &str {
        &self.secret
    }
}

impl FromStr for DatabaseUrl {
    type Err = InvalidUrl;

    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        let dialect = match text.split_once(':').map(|(scheme, _)| scheme) {
            Some("postgres" | "postgresql") => Dialect::Postgres,
            Some("mysql" | "mariadb") => Dialect::MySql,
            Some("sqlite") => Dialect::Sqlite,
            _ => return Err(InvalidUrl::Scheme),
        };
        let shown = match dialect {
            Dialect::Sqlite => text.split('?').next().unwrap_or(text).to_owned(),
            Dialect::Postgres | Dialect::MySql => without_secrets(text)?,
        };
        Ok(Self { dialect, secret: text.to_owned(), shown })
    }
}

fn without_secrets(text: &str) -> Result<String, InvalidUrl> {
    let mut url = url::Url::parse(text).map_err(|_| InvalidUrl::Malformed)?;
    // A password such as `12/x` parses as a port and a path, and would be shown as those.
    let password_spilled = url.path().contains('@')
        || url.query_pairs().any(|(name, _)| name.contains('@'))
        || url.fragment().is_some_and(|fragment| fragment.contains('@'));
    if password_spilled || url.cannot_be_a_base() {
        return Err(InvalidUrl::Malformed);
    }
    // This fails only for a URL with no host, which has no password there either.
    let _ = url.set_password(None);
    url.set_query(None);
    url.set_fragment(None);
    Ok(url.into())
}

impl TryFrom<String> for DatabaseUrl {
    type Error = InvalidUrl;

    fn try_from(text: String) -> Result<Self, InvalidUrl> {
        text.parse()
    }
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_password_is_shown() {
        for text in [
            "postgres://app:hunter2@db/shop",
            "postgres://app@db/shop?password=hunter2",
            "mysql://app:12/hunter2@db/shop",
            "mysql://app:12?hunter2@db/shop",
            "mysql://app:12#hunter2@db/shop",
            "postgres://app:x/hunter2@db/shop",
            "postgres://app:x@y/hunter2@db/shop",
            "postgres:app:hunter2",
            "oracle://app:hunter2@db",
        ] {
            let shown =
                text.parse::<DatabaseUrl>().map_or_else(|error| error.to_string(), |url| url.to_string());
            assert!(!shown.contains("hunter2"), "{text} is shown as {shown}");
        }
    }
}
