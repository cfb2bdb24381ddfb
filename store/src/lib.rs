//! The database layer that evenkeel's crates share.

mod url;

pub use url::{DatabaseUrl, InvalidUrl};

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
