//! Giving users' SQL the settings that a plain client of the same role and database would have.
//!
//! sqlx puts every connection in UTC, and changes MySQL's SQL mode and PostgreSQL's order of day and month. Under those,
//! `NOW()` and `a || b` do not mean what they mean in the server's own client.

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
mod utc_arguments;

#[cfg(feature = "mysql")]
pub use mysql::connect_to_mysql;
#[cfg(feature = "postgres")]
pub use postgres::{adopt_postgres_defaults, postgres_options};
pub(crate) use utc_arguments::RESTORE_ZONE;
pub use utc_arguments::localize_arguments;
