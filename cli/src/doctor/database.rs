//! The database: its tables, our rights, and the settings that the promises rest on.

use anyhow::Result;
use evenkeel_store::{Cause, Database, Dialect, now, sql};
use jiff::Timestamp;

use super::{Findings, Verdict};

/// Whether the other checks can use it.
pub(super) async fn reach(database: &Database, findings: &mut Findings) -> bool {
    let checked = async {
        database.check().await?;
        database.lacking_rights().await
    }
    .await;
    match &checked {
        Ok(lacking) if lacking.is_empty() => {
            findings.ok("database", format!("{database} is up to date, and grants all that is needed"))
        }
        Ok(lacking) => findings.error(
            "rights",
            format!("the role lacks {}", lacking.join(", ")),
            "run `evenkeel migrate --grant ROLE` as the tables' owner",
        ),
        Err(error) if error.cause() == Cause::Outage => {
            findings.error("database", error, "start it, or correct its URL")
        }
        // These name their own remedy.
        Err(error) => findings.add(Verdict::Error, "database", error, None),
    }
    checked.is_ok_and(|lacking| lacking.is_empty())
}

pub(super) async fn server(database: &Database, findings: &mut Findings) -> Result<()> {
    let mut session = database.session().await?;
    // Each gives 1 if all is well.
    let probes: &[(&str, &str, &str)] = match database.dialect() {
        Dialect::Postgres => &[
            ("SELECT (NOT pg_is_in_recovery())::int::bigint", "it is a standby", "name the primary"),
            (
                "SELECT (current_setting('fsync') = 'on')::int::bigint",
                "fsync is off, so a crash can undo commits",
                "set fsync = on",
            ),
            (
                "SELECT (count(*) = 0)::int::bigint FROM pg_stat_activity WHERE datname = current_database() AND backend_xid IS NOT NULL AND xact_start < now() - interval '1 hour'",
                "a transaction has been writing for over an hour, and holds back retention",
                "find it in pg_stat_activity, and end it",
            ),
        ],
        Dialect::MySql => &[
            ("SELECT CAST(@@read_only = 0 AS SIGNED)", "it is read-only", "name the primary"),
            (
                "SELECT CAST(@@innodb_flush_log_at_trx_commit = 1 AS SIGNED)",
                "commits are not flushed, so a crash can undo one whose message has gone out",
                "set innodb_flush_log_at_trx_commit = 1",
            ),
        ],
        Dialect::Sqlite => &[(
            "SELECT journal_mode = 'wal' FROM pragma_journal_mode",
            "it is not in WAL mode, so readers block writers",
            "run `evenkeel migrate`",
        )],
    };
    let before = findings.0.len();
    for (probe, problem, remedy) in probes {
        if !sql(*probe).row(&mut session).await?.get::<bool>(0)? {
            findings.warning("server", problem, remedy);
        }
    }
    if let Some(table) = database.table_without_rollback().await? {
        findings.warning(
            "server",
            format!(
                "the table {table} cannot roll back, so a handler's write to it can repeat after a crash"
            ),
            "convert it to InnoDB",
        );
    }
    let skew = now(&mut session).await?.duration_since(Timestamp::now()).as_secs().abs();
    if skew > 5 {
        findings.warning(
            "server",
            format!("its clock is {skew} s from this machine's"),
            "keep both in time with NTP",
        );
    }
    if findings.0.len() == before {
        findings.ok("server", "it takes writes, keeps commits, and has this machine's time");
    }
    Ok(())
}
