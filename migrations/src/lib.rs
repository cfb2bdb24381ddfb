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

/// A step that only adds, so that all earlier programs still work.
macro_rules! adding {
    ($version:literal, $file:literal) => {
        Migration {
            version: $version,
            compatible_with: 1,
            postgres: include_str!(concat!("../postgres/", $file, ".sql")),
            mysql: include_str!(concat!("../mysql/", $file, ".sql")),
            sqlite: include_str!(concat!("../sqlite/", $file, ".sql")),
        }
    };
}

/// Every step, oldest first.
pub const MIGRATIONS: &[Migration] = &[
    adding!(1, "0001_delivery"),
    adding!(2, "0002_ids"),
    adding!(3, "0003_operations"),
    adding!(4, "0004_reconciliation"),
    GUARD,
    adding!(6, "0006_coordination"),
    adding!(7, "0007_shards"),
    adding!(8, "0008_invitations"),
    adding!(9, "0009_proof"),
    adding!(10, "0010_consumers"),
    adding!(11, "0011_payload_text"),
    adding!(12, "0012_routed_branches"),
];

/// The one table that another database needs for compensations to run their SQL on it. It is safe to repeat.
pub const GUARD: Migration = adding!(5, "0005_guard");

/// What a role needs at run time on every server: rights, and the tables that they apply to.
pub const GRANTS: &[(&str, &[&str])] = &[
    ("SELECT", &["evenkeel_migrations", "evenkeel_logged", "evenkeel_messages"]),
    ("SELECT, INSERT", &["evenkeel_outbox", "evenkeel_audit"]),
    ("SELECT, INSERT, DELETE", &["evenkeel_applied", "evenkeel_events", "evenkeel_pauses"]),
    ("SELECT, UPDATE", &["evenkeel_log"]),
    ("SELECT, INSERT, UPDATE", &["evenkeel_leases", "evenkeel_subscriptions", "evenkeel_consumers"]),
    ("SELECT, INSERT, UPDATE, DELETE", &["evenkeel_registrations", "evenkeel_losses"]),
    ("SELECT, INSERT", &["evenkeel_id_spaces"]),
    ("SELECT, INSERT, UPDATE", &["evenkeel_id_workers", "evenkeel_id_counters"]),
    (
        "SELECT, INSERT, UPDATE, DELETE",
        &["evenkeel_held", "evenkeel_held_keys", "evenkeel_inbox", "evenkeel_offsets", "evenkeel_requests"],
    ),
    (
        "SELECT, INSERT, UPDATE, DELETE",
        &[
            "evenkeel_due",
            "evenkeel_users",
            "evenkeel_tokens",
            "evenkeel_throttles",
            "evenkeel_alerts",
            "evenkeel_instances",
            "evenkeel_samples",
        ],
    ),
    (
        "SELECT, INSERT, UPDATE, DELETE",
        &[
            "evenkeel_jobs",
            "evenkeel_runs",
            "evenkeel_discrepancies",
            "evenkeel_compensations",
            "evenkeel_tallies",
            "evenkeel_shelves",
        ],
    ),
    ("SELECT, INSERT", &["evenkeel_definitions"]),
    ("SELECT, INSERT, UPDATE, DELETE", &["evenkeel_read_periods", "evenkeel_read_keys"]),
    ("SELECT, INSERT, UPDATE, DELETE", &["evenkeel_transactions", "evenkeel_branches"]),
    ("SELECT, INSERT, UPDATE", &["evenkeel_shard", "evenkeel_bids"]),
    ("SELECT, INSERT, UPDATE, DELETE", &["evenkeel_buckets", "evenkeel_gates"]),
    ("SELECT, UPDATE", &["evenkeel_heartbeat"]),
    ("SELECT, INSERT, UPDATE, DELETE", &["evenkeel_invitations"]),
    ("SELECT, INSERT, DELETE", &["evenkeel_sponsors"]),
    ("SELECT, INSERT", &["evenkeel_former_approvers"]),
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
