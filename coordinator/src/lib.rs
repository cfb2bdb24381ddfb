//! Transactions across services and databases, driven to their end through any crash.
//!
//! | Use | When |
//! |---|---|
//! | [`Saga`] | Each step takes effect at once, and can be undone |
//! | [`Tcc`] | Each step reserves first, and then all are confirmed or all cancelled |
//! | [`TwoPhase`] | PostgreSQL and MySQL databases commit together |
//! | [`HeldMessage`] | A service that keeps no outbox sends a message if and only if its transaction commits |
//!
//! A participant is a function or an HTTP endpoint. Its calls may be repeated, late or out of order, and the
//! [`Guard`] makes all of that safe.
//!
//! ```no_run
//! # async fn example(pool: evenkeel_store::sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
//! # use evenkeel_store::sqlx;
//! use evenkeel_coordinator::{Coordinator, Failure, Guard, Op, Saga, Status, Step};
//!
//! let guard = Guard::new(&pool);
//! let coordinator = Coordinator::new(&pool, "shop")?.allow("http://shipping.internal/")?.function(
//!     "wallet",
//!     async move |branch, cents: i64| {
//!         let change = if branch.op == Op::Action { -cents } else { cents };
//!         let update = sqlx::query("UPDATE wallet SET cents = cents + $1 WHERE cents + $1 >= 0").bind(change);
//!         guard
//!             .run(&branch, async |tx| match update.execute(tx).await?.rows_affected() {
//!                 0 => Err(Failure::refused("not enough money")),
//!                 _ => Ok(()),
//!             })
//!             .await
//!     },
//! );
//! tokio::spawn(coordinator.clone().serve(std::future::pending()));
//!
//! let saga = Saga::new("order-7")
//!     .step(Step::new("wallet", &1250)?.compensate("wallet"))
//!     .step(Step::new("http://shipping.internal/parcels", &"order-7")?);
//! coordinator.start(saga).await?;
//! assert_eq!(coordinator.wait("order-7").await?.status, Status::Committed);
//! # Ok(())
//! # }
//! ```

mod audit;
mod branch;
mod coordinator;
mod desk;
mod drive;
mod guard;
mod journal;
mod machine;
mod modes;
mod participant;
mod plan;
mod record;
mod service;
mod settings;
mod shares;
mod timeline;
mod transaction;
mod xa;

pub use branch::{Branch, Failure, Mode, Op, Outcome};
pub use coordinator::Coordinator;
pub use desk::{Counts, Transactions};
pub use evenkeel_store::{Database, Error, Health, Result, RetryPolicy, Seen};
pub use guard::{Admission, Guard};
pub use machine::{Phase, Status};
pub use modes::{HeldMessage, Reservation, Saga, Step, Tcc, Xa};
pub use plan::Plan;
pub use settings::Settings;
pub use timeline::Happening;
pub use transaction::{Moment, StepView, Transaction};
pub use xa::{Branches, InDoubt, Readiness, TwoPhase};
