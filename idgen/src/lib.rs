//! Ids that never collide, of three kinds.
//!
//! | Kind | Size | Sorts by | Needs the database |
//! |---|---|---|---|
//! | [`ulid()`] | 128 bits | Time | Never |
//! | [`Snowflakes`] | 64 bits | Time | Every few seconds, to keep its worker number |
//! | [`Segments`] | 64 bits | The order of issue, within a process | For each block of numbers, ahead of need |
//!
//! ```no_run
//! # async fn example(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
//! use evenkeel_idgen::{Counter, Space, ulid};
//!
//! let payments = Space::new(&pool).snowflakes().await?;
//! let receipts = Counter::new(&pool, "receipts").start(100_000).segments().await?;
//!
//! sqlx::query("INSERT INTO payments (id, receipt, trace) VALUES ($1, $2, $3)")
//!     .bind(payments.next().await?)
//!     .bind(receipts.next().await?)
//!     .bind(ulid())
//!     .execute(&pool)
//!     .await?;
//! # Ok(())
//! # }
//! ```
//!
//! Any number of processes may run with the same settings. A generator that cannot be sure of an id returns an error.
//!
//! The features `postgres`, `mysql` and `sqlite` choose the drivers. With none there are only ULIDs.

#[cfg(feature = "database")]
mod binding;
mod id;
#[cfg(feature = "database")]
mod segments;
#[cfg(feature = "database")]
mod skip;
#[cfg(feature = "database")]
mod snowflake;
#[cfg(feature = "database")]
mod supply;
mod ulid;

#[cfg(feature = "database")]
pub use evenkeel_store::{Database, Error, Health, Result};
pub use id::{Id, InvalidId};
#[cfg(feature = "database")]
pub use segments::{Counter, Segments};
#[cfg(feature = "database")]
pub use skip::{Skip, Skipped};
#[cfg(feature = "database")]
pub use snowflake::{Layout, Parts, Snowflakes, Space};

pub use self::ulid::{Ulid, ulid};
