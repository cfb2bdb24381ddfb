//! A transactional outbox: a message is published if and only if its transaction commits.
//!
//! Enqueue in the transaction that makes the change:
//!
//! ```no_run
//! # async fn example(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
//! use evenkeel_outbox::{Message, Messages, Outbox};
//!
//! let order = serde_json::json!({ "id": 7, "total": "12.50" });
//! let mut tx = pool.begin().await?;
//! sqlx::query("INSERT INTO orders (id) VALUES (7)").execute(&mut *tx).await?;
//! let id = Outbox::new().enqueue(&mut tx, Message::json("orders", &order)?.key(7)).await?;
//! tx.commit().await?;
//!
//! println!("{:?}", Messages::new(&pool).get(&id).await?);
//! # Ok(())
//! # }
//! ```
//!
//! A pool is not a transaction, and does not compile there:
//!
//! ```compile_fail,E0277
//! # async fn example(mut pool: sqlx::PgPool, message: evenkeel_outbox::Message) {
//! evenkeel_outbox::Outbox::new().enqueue(&mut pool, message).await;
//! # }
//! ```
//!
//! A [`Relay`], in the service or as `evenkeel relay`, then hands the messages to a [`Publisher`]: Kafka, with
//! the `kafka` feature, or `evenkeel_consumer::Local`. The features `postgres`, `mysql` and `sqlite` choose the drivers.

mod enqueue;
mod filter;
#[doc(hidden)]
pub mod handover;
#[cfg(feature = "kafka")]
pub mod kafka;
mod log;
mod message;
mod messages;
mod publisher;
mod relay;
mod replay;
#[doc(hidden)]
pub mod replay_mark;
mod status;
pub mod testing;
mod trace;
pub mod wire;

pub use enqueue::{Outbox, Parameter, Statement};
pub use evenkeel_store::{
    Database, Dialect, Error, Health, InTransaction, Record, Result, RetryPolicy, Seen,
    held::{Decision, Fault, Next},
};
pub use filter::Filter;
#[cfg(feature = "kafka")]
pub use kafka::Kafka;
pub use log::tail::{INVALIDATIONS, Tail};
pub use message::{Message, MessageId, check_topic};
pub use messages::{Backlog, Messages};
pub use publisher::{Publisher, Rejection, Subscription};
pub use relay::{Relay, Sharing};
pub use status::{MessageStatus, Status};
pub use trace::TraceContext;
