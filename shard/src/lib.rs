//! Past one database: a key's transaction runs on its shard, reads may go to replicas or to all shards at once, and
//! buckets of keys move while traffic goes on. It is no SQL proxy: you name the key, and get a sqlx transaction.
//!
//! ```no_run
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! use evenkeel_outbox::{Message, Outbox};
//! use evenkeel_shard::{Merge, Mover, Router, Shards, Table};
//!
//! let shards = Shards::new([("a", "postgres://db-a/shop".parse()?), ("b", "postgres://db-b/shop".parse()?)])?
//!     .tables([Table::new("orders", "customer")]);
//! shards.migrate(None).await?;
//! let router = Router::<sqlx::Postgres>::new(&shards)?;
//!
//! let mut tx = router.begin(42).await?;
//! sqlx::query("INSERT INTO orders (id, customer) VALUES (7, 42)").execute(&mut *tx).await?;
//! Outbox::new().enqueue(&mut tx, Message::json("orders", &7)?.key(42)).await?;
//! tx.commit().await?;
//!
//! let page = Merge::new("SELECT id, customer FROM orders ORDER BY id").offset(100).limit(50);
//! let orders: Vec<(i64, i64)> = router.merge(page, |order: &(i64, i64)| order.0).await?;
//!
//! Mover::new(&shards).rebalance(&[]).await?;
//! # Ok(())
//! # }
//! ```
//!
//! [`Replicated`] chooses among the replicas of a single database. The features `postgres`, `mysql` and `sqlite`
//! choose the drivers.

mod founding;
mod keeper;
mod merge;
mod mover;
mod node;
mod replicated;
mod routed;
mod router;
mod shards;
mod status;

pub use evenkeel_store::{Bucket, Error, Result, Tenure};
pub use keeper::Keeper;
pub use merge::Merge;
pub use mover::{Move, Moved, Mover, Table};
pub use node::{Lag, Node, Replica};
pub use replicated::{Read, Replicated};
pub use routed::Routed;
pub use router::Router;
pub use shards::{Shard, Shards};
pub use status::{Moving, ShardStatus, ranges};
