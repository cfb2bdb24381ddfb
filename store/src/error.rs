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
    /// The database refused a statement.
    #[error(transparent)]
    Database(#[from] sqlx::Error),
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

    /// Explains the two failures of our own SQL that a set-up causes.
    pub(crate) fn of_our_statement(error: sqlx::Error) -> Self {
        let Some(refusal) = error.as_database_error() else { return error.into() };
        let (code, message) = (refusal.code().unwrap_or_default(), refusal.message());
        if matches!(&*code, "42P01" | "42S02") || message.starts_with("no such table") {
            Self::not_migrated()
        } else if code == "42501" || (code == "42000" && message.contains("denied")) {
            Self::Setup(format!("{message}: run `evenkeel migrate --grant ROLE` as the tables' owner"))
        } else {
            error.into()
        }
    }
}
