//! The SQL schema of evenkeel, for each database. `evenkeel migrate` applies it.
//!
//! ```
//! let first = &evenkeel_migrations::MIGRATIONS[0];
//! assert!(first.postgres.contains("CREATE TABLE evenkeel_outbox"));
//! ```

/// One step of the schema, in each dialect.
#[derive(Debug)]
pub struct Migration {
    /// Its number, counted from 1.
    pub version: i64,
    /// The oldest version whose programs still work after this step.
    pub compatible_with: i64,
    /// Runs in one transaction.
    pub postgres: &'static str,
    /// Each statement commits by itself there, so each must be safe to repeat.
    pub mysql: &'static str,
    /// Runs in one transaction.
    pub sqlite: &'static str,
}

/// Every step, oldest first.
pub const MIGRATIONS: &[Migration] = &[
    Migration {
        version: 1,
        compatible_with: 1,
        postgres: include_str!("../postgres/0001_delivery.sql"),
        mysql: include_str!("../mysql/0001_delivery.sql"),
        sqlite: include_str!("../sqlite/0001_delivery.sql"),
    },
    Migration {
        version: 2,
        compatible_with: 1,
        postgres: include_str!("../postgres/0002_ids.sql"),
        mysql: include_str!("../mysql/0002_ids.sql"),
        sqlite: include_str!("../sqlite/0002_ids.sql"),
    },
];

/// What a role needs at run time on every server: rights, and the tables that they apply to.
pub const GRANTS: &[(&str, &[&str])] = &[
    ("SELECT", &["evenkeel_migrations", "evenkeel_logged", "evenkeel_messages"]),
    ("SELECT, INSERT", &["evenkeel_outbox"]),
    ("SELECT, UPDATE", &["evenkeel_log"]),
    ("SELECT, INSERT, UPDATE", &["evenkeel_leases", "evenkeel_subscriptions", "evenkeel_consumers"]),
    ("SELECT, INSERT", &["evenkeel_id_spaces"]),
    ("SELECT, INSERT, UPDATE", &["evenkeel_id_workers", "evenkeel_id_counters"]),
    (
        "SELECT, INSERT, UPDATE, DELETE",
        &["evenkeel_held", "evenkeel_held_keys", "evenkeel_inbox", "evenkeel_offsets", "evenkeel_requests"],
    ),
];

/// What it needs besides on PostgreSQL, where retention empties whole partitions.
pub const POSTGRES_GRANTS: &[(&str, &[&str])] = &[
    ("SELECT", &["evenkeel_outbox_seq"]),
    ("SELECT, UPDATE", &["evenkeel_outbox_slot"]),
    (
        "SELECT, TRUNCATE",
        &["evenkeel_outbox_0", "evenkeel_outbox_1", "evenkeel_outbox_2", "evenkeel_outbox_3"],
    ),
];

/// What it needs besides on MySQL, where retention deletes rows and the relay stamps them.
pub const MYSQL_GRANTS: &[(&str, &[&str])] = &[("UPDATE, DELETE", &["evenkeel_outbox"])];
