//! Why a call fails.

/// Why a buffer refused or failed a call.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The write was refused, since it would pass the size limit. There is room again once the backlog drains.
    #[error(
        "the buffer is full: {pending} writes wait for the main database, and fill its limit of {limit} bytes"
    )]
    Full {
        /// The writes that wait.
        pending: u64,
        /// The limit, in bytes.
        limit: u64,
    },
    /// The key has no pending write, and the main database is sick. Whether it has a value is unknown.
    #[error("the main database is unavailable: {0}")]
    Unavailable(String),
    /// [`Table::get`](crate::Table::get) failed, though the database is there.
    #[error("the lookup in the main database failed: {0}")]
    Lookup(std::sync::Arc<sqlx::Error>),
    /// The local file failed, as on a full disk. A write that gets this may or may not be applied.
    #[error("the buffer's file cannot be used: {0}")]
    File(String),
    /// The caller's input or the set-up is wrong. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// The buffer has been closed.
    #[error("the buffer is closed")]
    Closed,
}

impl Error {
    pub(crate) fn of_file(error: impl ToString) -> Self {
        Self::File(error.to_string())
    }
}
