//! The database layer that evenkeel's crates share: one handle for PostgreSQL, MySQL and SQLite, a thin
//! layer of portable SQL, and the mechanisms that recur (leases, the retry policy, due work, held keys).
//!
//! A service needs only [`Database`], and seldom that: a sqlx pool converts into one.
//!
//! ```no_run
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! use evenkeel_store::Database;
//!
//! let database = Database::open(&"postgres://localhost/shop".parse()?)?.in_schema("events")?;
//! database.migrate(Some("shop_app")).await?;
//! database.check().await?;
//! # Ok(())
//! # }
//! ```

#[cfg(not(any(feature = "postgres", feature = "mysql", feature = "sqlite")))]
compile_error!("enable at least one of the features `postgres`, `mysql` and `sqlite`");

/// Runs one expression on whichever driver an enum holds.
macro_rules! each_driver {
    ($value:expr, $kind:ident($inner:pat) => $body:expr) => {
        match $value {
            #[cfg(feature = "postgres")]
            $kind::Postgres($inner) => $body,
            #[cfg(feature = "mysql")]
            $kind::MySql($inner) => $body,
            #[cfg(feature = "sqlite")]
            $kind::Sqlite($inner) => $body,
        }
    };
    ($value:expr, $kind:ident($inner:pat) => $wrapper:ident: $body:expr) => {
        match $value {
            #[cfg(feature = "postgres")]
            $kind::Postgres($inner) => $wrapper::Postgres($body),
            #[cfg(feature = "mysql")]
            $kind::MySql($inner) => $wrapper::MySql($body),
            #[cfg(feature = "sqlite")]
            $kind::Sqlite($inner) => $wrapper::Sqlite($body),
        }
    };
}

mod batch;
mod bucket;
mod connections;
mod database;
#[doc(hidden)]
pub mod defaults;
mod dialect;
mod driver;
mod due;
mod error;
mod guard;
mod health;
mod heartbeat;
pub mod held;
mod insert;
mod lease;
mod length;
pub mod mask;
mod migrate;
mod moment;
mod name;
mod named;
mod pause;
mod record;
mod rehearse;
mod retry;
mod row;
mod seen;
mod session;
mod snapshot;
mod sql;
mod standby;
mod supervisor;
mod sweep;
mod url;
mod user_transaction;
mod value;

pub use batch::Batcher;
pub use bucket::{Bucket, Holding, Route, Settling, Tenure};
pub use database::Database;
pub use dialect::{Dialect, Schema};
pub use driver::{Backend, Connection, InTransaction};
pub use due::{Item, Queue};
pub use error::{Error, Result, explain};
pub use health::Health;
pub use heartbeat::Heartbeat;
pub use insert::Insert;
pub use lease::{Lease, holder_name};
pub use length::Length;
pub use migrate::migration_script;
pub use moment::moment;
pub use name::{NameRule, quoted};
pub use pause::Pause;
pub use record::{Record, Records};
pub use rehearse::rehearse;
pub use retry::{Cause, RetryPolicy};
pub use row::{Column, Row};
pub use seen::Seen;
pub use session::{Executor, Link, Session, Tx};
pub use sql::{Sql, now, sql};
pub use sqlx;
pub use supervisor::Supervisor;
pub use url::{DatabaseUrl, InvalidUrl};
pub use user_transaction::{
    AbandonedTransaction, PreparedTransaction, TransactionOptions, UserTransaction, refuses_commit,
    run_statement, run_statement_as_given,
};
pub use value::Value;
