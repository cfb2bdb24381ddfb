//! Web pages for operations and finance people, and the JSON API, as an axum router. Templates and assets are
//! compiled in.
//!
//! ```no_run
//! # async fn example(reconciler: evenkeel_reconciler::Reconciler) -> Result<(), Box<dyn std::error::Error>> {
//! use evenkeel_dashboard::Dashboard;
//! use evenkeel_ops::User;
//!
//! let dashboard = Dashboard::new(reconciler.mask(["card_number"]))
//!     // Your own middleware has put the user there. Leave this out for evenkeel's own users and sign-in page.
//!     .login(|request| request.extensions.get::<User>().cloned());
//! tokio::spawn(dashboard.clone().keep_history(std::future::pending()));
//!
//! let app = axum::Router::new().nest("/ops", dashboard.router());
//! axum::serve(tokio::net::TcpListener::bind("127.0.0.1:8080").await?, app).await?;
//! # Ok(())
//! # }
//! ```
//!
//! Every route is an [operation](crate::Dashboard::routes) with a role. A form on a page posts to the same operation
//! as the API does, so no rule stands twice.

mod api;
mod dashboard;
mod export;
mod history;
mod mask;
mod masked_call;
mod measures;
mod operation;
mod pages;
mod param;
mod reply;
mod shards;

pub use dashboard::{Dashboard, Route};
pub use measures::{Held, JobMeasures, Leader, Measures, Sum};
pub use shards::ShardMeasures;
