//! Real databases and brokers for tests and benchmarks, without containers.
//!
//! Starting a server installs what is missing, and runs it on a free loopback port with its data in a
//! scratch folder. The server and its folder go when the value is dropped, and also when this process
//! dies, even by `SIGKILL`.
//!
//! ```no_run
//! use evenkeel_servers::Postgres;
//!
//! let mut postgres = Postgres::start()?;
//! println!("{}", postgres.url());
//! postgres.stop();
//! postgres.resume()?;
//! # anyhow::Ok(())
//! ```
//!
//! A test that does not disturb its server uses one of the [`shared`] ones instead.

mod certificate;
mod chromium;
mod clock;
mod command;
mod daemon;
mod debezium;
pub mod install;
pub mod java;
mod kafka;
mod mysql;
mod pgbouncer;
mod port;
mod postgres;
mod proxy;
mod redis;
mod scratch;
pub mod shared;

pub use chromium::Chromium;
pub use clock::Clock;
pub use command::Run;
pub use daemon::Daemon;
pub use debezium::Debezium;
pub use kafka::Kafka;
pub use mysql::{Flavor, MySql};
pub use pgbouncer::PgBouncer;
pub use port::Port;
pub use postgres::Postgres;
pub use proxy::Proxy;
pub use redis::Redis;
pub use scratch::Scratch;
