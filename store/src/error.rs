//! What can go wrong.

/// The result of a call into evenkeel.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names its cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The caller's input is wrong. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// What the caller named is not there, or not yet.
    #[error("{0}")]
    Missing(String),
    /// The caller is not allowed to.
    #[error("{0}")]
    Denied(String),
    /// What the caller named is not in a state that allows it.
    #[error("{0}")]
    Conflict(String),
    /// Nothing is wrong, but it is too early.
    #[error("{0}")]
    Later(String),
    /// The tables or the settings need a person's attention.
    #[error("{0}")]
    Setup(String),
    /// A server is out of reach, refuses us, or does not answer in time.
    #[error("{0}")]
    Unavailable(String),
    /// Another instance has taken this work over.
    #[error("{0}")]
    Fenced(String),
    /// Users' code failed, and may have written something that no rollback undid. It must not run again unasked.
    #[error("{0}")]
    NotRolledBack(String),
    /// The database refused a statement.
    #[error("{}", explain(.0))]
    Database(sqlx::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

/// An error with its causes, each said once.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = String::new();
    for error in std::iter::successors(Some(error), |error| (*error).source()) {
        let (mut part, refusal) =
            (error.to_string(), error.downcast_ref().and_then(sqlx::Error::as_database_error));
        // For PostgreSQL sqlx appends "at line N", which is a line of the server's source and not of the statement.
        if let Some(message) = refusal.map(|refusal| refusal.message())
            && let Some(at) = part.rfind(message)
        {
            part.truncate(at + message.len());
        }
        if refusal.is_some_and(crate::refuses_commit) {
            part += "; code that runs in evenkeel's transaction must not commit it or roll it back, as DDL does on MySQL";
        }
        // Many errors already print their source.
        if !text.contains(&part) {
            text = if text.is_empty() { part } else { format!("{text}: {part}") };
        }
        if refusal.is_some() {
            break;
        }
    }
    text
}

/// JSON that evenkeel stored itself, so only an edit by hand gets here.
impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Setup(format!("a row of evenkeel's tables is damaged: {error}"))
    }
}

impl Error {
    pub(crate) fn not_migrated() -> Self {
        Self::Setup(
            "evenkeel's tables are missing: run `evenkeel migrate`, or name the database and schema that have them"
                .into(),
        )
    }

    /// Whether it says that evenkeel's tables are missing.
    pub fn is_not_migrated(&self) -> bool {
        self.to_string() == Self::not_migrated().to_string()
    }

    /// Whether the database refused for want of a right.
    pub(crate) fn is_forbidden(&self) -> bool {
        matches!(self, Self::Database(sqlx::Error::Database(refusal)) if forbids(&**refusal))
    }

    /// Explains the two failures of our own SQL that a set-up causes.
    pub(crate) fn of_our_statement(error: sqlx::Error) -> Self {
        let Some(refusal) = error.as_database_error() else { return error.into() };
        let (code, message) = (refusal.code().unwrap_or_default(), refusal.message());
        if matches!(&*code, "42P01" | "42S02") || message.starts_with("no such table") {
            Self::not_migrated()
        } else if forbids(refusal) {
            Self::Setup(format!("{message}: run `evenkeel migrate --grant ROLE` as the tables' owner"))
        } else {
            error.into()
        }
    }
}

fn forbids(refusal: &dyn sqlx::error::DatabaseError) -> bool {
    refusal
        .code()
        .is_some_and(|code| code == "42501" || (code == "42000" && refusal.message().contains("denied")))
}
