//! Consumers whose database effects commit once per message, in the order of each key.
//!
//! ```no_run
//! use evenkeel_consumer::{Consumer, Failure, Json};
//! use evenkeel_outbox::Kafka;
//!
//! #[derive(serde::Deserialize)]
//! struct Order {
//!     id: i64,
//!     cents: i64,
//! }
//!
//! async fn charge(tx: &mut sqlx::PgConnection, order: &Order) -> Result<(), Failure> {
//!     sqlx::query("INSERT INTO invoices VALUES ($1, $2)").bind(order.id).bind(order.cents).execute(tx).await?;
//!     Ok(())
//! }
//!
//! # async fn example(pool: sqlx::PgPool, shutdown: std::future::Pending<()>) -> evenkeel_consumer::Result<()> {
//! Consumer::new(pool, "billing")
//!     .on("orders", async |order: Json<Order>, tx| charge(tx, &order).await)
//!     .run(Kafka::new("localhost:9092"), shutdown)
//!     .await
//! # }
//! ```
//!
//! A handler's writes commit together with the inbox row that marks the message as handled. Its transaction may be
//! rolled back and the handler called again, so anything outside the database goes through the outbox, in `tx`.
//!
//! [`Local`] feeds consumers from a relay with no broker. [`RequestKeys`] and [`Transitions`] guard work that
//! does not come as a message.

mod conceal;
mod consumer;
mod dead_letters;
mod failure;
mod guards;
mod handler;
mod inbox;
#[cfg(feature = "kafka")]
mod kafka;
mod lanes;
mod local;
mod losses;
mod offsets;
mod progress;
mod received;
mod registration;
mod rename;
#[doc(hidden)]
pub mod sharded;
mod sql_handler;
mod tally;

pub use consumer::{AnyDatabase, Consumer, Isolation};
pub use dead_letters::{DeadLetter, DeadLetterFilter, DeadLetters};
pub use evenkeel_store::{
    Error, Health, Result, RetryPolicy, Seen,
    held::{Decision, State},
};
pub use failure::Failure;
pub use guards::{Request, RequestKeys, Started, Transition, Transitions};
pub use handler::Handler;
pub use local::Local;
pub use losses::{Loss, LossState, Recovery};
pub use progress::{Position, Progress, Reception};
pub use received::{FromReceived, Json, Received};
pub use tally::Tally;
