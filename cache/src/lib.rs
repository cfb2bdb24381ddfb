//! A read-through cache that is invalidated in the writer's transaction, and never fills with a stale value.
//!
//! ```no_run
//! # async fn example(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
//! use evenkeel_cache::{Cache, Caches};
//!
//! let caches = Caches::builder(&pool).start().await?;
//! let reads = pool.clone();
//! let limits: Cache<i64, i64> = caches.cache("limits").load(move |account| {
//!     let pool = reads.clone();
//!     async move {
//!         let limit = sqlx::query_scalar("SELECT cents FROM limits WHERE account = $1");
//!         limit.bind(account).fetch_optional(&pool).await
//!     }
//! })?;
//!
//! let mut tx = pool.begin().await?;
//! sqlx::query("UPDATE limits SET cents = 5000 WHERE account = 7").execute(&mut *tx).await?;
//! limits.invalidate(&mut tx, &7).await?;
//! caches.commit(tx).await?;
//!
//! assert_eq!(limits.get(&7).await?, Some(5000));
//! # Ok(())
//! # }
//! ```
//!
//! An invalidation is a message in the outbox, so it exists if and only if the write committed. Every instance
//! follows the outbox's log, and one that cannot keep up reads from the database until it has. No read returns a
//! value that was invalidated more than a second earlier.
//!
//! The feature `redis` adds a level that instances share. `postgres`, `mysql` and `sqlite` choose the drivers.

mod builder;
mod cache;
mod caches;
mod clock;
mod error;
mod feed;
mod freshness;
mod key;
mod load;
mod memory;
#[cfg(feature = "redis")]
mod shared;

pub use builder::Builder;
pub use cache::Cache;
pub use caches::{Caches, Settings};
pub use error::LoadError;
pub use evenkeel_store::{Database, Error, Health, Result};
pub use key::{Key, invalidation, invalidation_of_all};
#[cfg(feature = "redis")]
pub use shared::Redis;
