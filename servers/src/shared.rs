//! The servers that all tests of a run share, named in the environment.
//!
//! Each function panics if its variable is unset: a missing server fails a test and never skips it.

use std::env;

/// The variable that holds a PostgreSQL superuser's URL.
pub const POSTGRES: &str = "EVENKEEL_TEST_POSTGRES";
/// The variable that holds a MySQL administrator's URL.
pub const MYSQL: &str = "EVENKEEL_TEST_MYSQL";
/// The variable that holds a MariaDB administrator's URL.
pub const MARIADB: &str = "EVENKEEL_TEST_MARIADB";
/// The variable that holds Kafka's brokers.
pub const KAFKA: &str = "EVENKEEL_TEST_KAFKA";

/// The URL in [`POSTGRES`].
pub fn postgres() -> String {
    named_by(POSTGRES)
}

/// The URL in [`MYSQL`].
pub fn mysql() -> String {
    named_by(MYSQL)
}

/// The URL in [`MARIADB`].
pub fn mariadb() -> String {
    named_by(MARIADB)
}

/// The brokers in [`KAFKA`].
pub fn kafka() -> String {
    named_by(KAFKA)
}

fn named_by(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| {
        panic!("{variable} is not set; run `cargo xtask test`, or export what `cargo xtask servers` prints")
    })
}
