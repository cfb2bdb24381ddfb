//! evenkeel's calls to users' endpoints. They trust the system's certificates and follow no redirect, and no message
//! repeats a URL or a header, which hold secrets.
//!
//! ```no_run
//! # async fn example() -> evenkeel_store::Result<()> {
//! use evenkeel_http::{Address, client, send};
//!
//! let address: Address = "https://monitor.internal/ping?token=secret".parse()?;
//! assert_eq!(format!("{address:?}"), "https://monitor.internal");
//! send(client()?.get(address.expose().clone()), std::time::Duration::from_secs(10)).await
//! # }
//! ```

mod address;
mod client;

pub use address::{Address, Headers, escape};
pub use client::{client, failure, new_client, send, with_json};
