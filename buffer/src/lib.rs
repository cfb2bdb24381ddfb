//! A durable write buffer, for a service that must go on when its database is slow or away.
//!
//! A write is acknowledged once it is on the local disk, and reaches the main database shortly after: once, and in
//! the order of its key. A read sees it at once.
//!
//! ```no_run
//! use evenkeel_buffer::{Buffer, Failure, Table};
//! use sqlx::{PgConnection, PgPool, Postgres};
//!
//! struct Requests;
//!
//! impl Table for Requests {
//!     type Database = Postgres;
//!     type Value = i64;
//!
//!     async fn put(&self, tx: &mut PgConnection, id: &str, cents: i64) -> Result<(), Failure> {
//!         let upsert = "INSERT INTO requests VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET cents = $2";
//!         sqlx::query(upsert).bind(id).bind(cents).execute(tx).await?;
//!         Ok(())
//!     }
//!
//!     async fn delete(&self, tx: &mut PgConnection, id: &str) -> Result<(), Failure> {
//!         sqlx::query("DELETE FROM requests WHERE id = $1").bind(id).execute(tx).await?;
//!         Ok(())
//!     }
//!
//!     async fn get(&self, pool: &PgPool, id: &str) -> sqlx::Result<Option<i64>> {
//!         sqlx::query_scalar("SELECT cents FROM requests WHERE id = $1").bind(id).fetch_optional(pool).await
//!     }
//! }
//!
//! # async fn example(pool: PgPool) -> Result<(), evenkeel_buffer::Error> {
//! let requests = Buffer::builder(pool, "requests", Requests).open("/var/lib/gateway/requests.db").await?;
//! requests.put("r-7", &1250).await?;
//! assert_eq!(requests.get("r-7").await?, Some(1250));
//! requests.close().await;
//! # Ok(())
//! # }
//! ```
//!
//! The features `postgres` and `mysql` choose the main database's driver. SQLite is always there.

mod breaker;
mod buffer;
mod builder;
mod drain;
mod error;
mod journal;
mod pace;
mod set_aside;
mod table;

pub use buffer::{Buffer, Status};
pub use builder::Builder;
pub use error::Error;
pub use evenkeel_consumer::Failure;
pub use table::Table;
