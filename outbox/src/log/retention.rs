//! Removing rows that are old and that every subscription has passed.

use std::time::Duration;

use evenkeel_store::{Cause, Database, Dialect, Executor, Lease, Result, Session, Value, sql};

/// The partitions of the log on PostgreSQL.
const SLOTS: u32 = 4;

pub(crate) async fn remove_old(database: &Database, lease: &Lease, retention: Duration) -> Result<()> {
    if database.dialect() == Dialect::Postgres {
        return rotate(&mut database.session().await?, lease, retention).await;
    }
    // On SQLite, a message that was set aside unread has its contents only here.
    let unneeded = database.dialect().pick(
        "",
        "",
        "WHERE NOT EXISTS (SELECT 1 FROM evenkeel_held
                           WHERE log_seq = seq AND payload IS NULL AND state NOT IN ('discarded', 'appended'))",
    );
    let find = sql(format!(
        "SELECT seq FROM (SELECT seq, passed, created_at FROM evenkeel_logged {unneeded} ORDER BY seq LIMIT 1000) oldest
         WHERE passed = 1 AND created_at < {{now + $1}}"
    ));
    let remove = sql("DELETE FROM evenkeel_outbox WHERE seq = ANY($1)");
    database.sweep::<i64>(find.bind(Value::ago(retention)), remove).await
}

/// Empties the partitions that take no new rows, and moves the writers on once the next one is empty.
/// Dropping one would need a lock on the parent, which busy writers never leave free.
async fn rotate(session: &mut Session, lease: &Lease, retention: Duration) -> Result<()> {
    let current: i64 = sql("SELECT last_value FROM evenkeel_outbox_slot").row(session).await?.get(0)?;
    let slots = i64::from(SLOTS);
    for slot in (0..slots).filter(|slot| *slot != current) {
        match empty_if_old(session, lease, slot, retention).await {
            Err(error) if error.cause() == Cause::Contention => return Ok(()),
            emptied => emptied?,
        }
    }
    let next = (current + 1) % slots;
    let mut tx = session.begin().await?;
    lease.check(&mut tx).await?;
    sql(format!(
        "SELECT setval('evenkeel_outbox_slot', {next})
         WHERE (SELECT seq FROM evenkeel_outbox_{next} ORDER BY seq LIMIT 1) IS NULL
           AND (SELECT created_at FROM evenkeel_outbox_{current} ORDER BY seq LIMIT 1) < {{now + $1}}"
    ))
    .bind(Value::ago(retention / (SLOTS - 1)))
    .execute(&mut tx)
    .await?;
    tx.commit().await
}

async fn empty_if_old(session: &mut Session, lease: &Lease, slot: i64, retention: Duration) -> Result<()> {
    let table = format!("evenkeel_outbox_{slot}");
    // This can read the whole partition, so it comes before the lock, which the relay's reads wait for.
    let old = sql(format!(
        "SELECT 1 WHERE (SELECT max(seq) FROM {table}) IS NOT NULL
                    AND (SELECT seq FROM {table} WHERE created_at >= {{now + $1}} ORDER BY seq DESC LIMIT 1) IS NULL"
    ));
    if old.bind(Value::ago(retention)).patient().optional(session).await?.is_none() {
        return Ok(());
    }
    let mut tx = session.begin().await?;
    if !is_passed(&mut tx, &table).await? {
        return tx.commit().await;
    }
    sql(format!("LOCK TABLE {table} IN ACCESS EXCLUSIVE MODE NOWAIT")).execute(&mut tx).await?;
    // A slow transaction may have committed into it just before the lock.
    if is_passed(&mut tx, &table).await? {
        sql(format!("TRUNCATE {table}")).patient().execute(&mut tx).await?;
    }
    lease.check(&mut tx).await?;
    tx.commit().await
}

async fn is_passed(on: &mut impl Executor, table: &str) -> Result<bool> {
    let needed = sql(format!(
        "SELECT 1 FROM evenkeel_subscriptions s
         WHERE (SELECT max(seq) FROM {table}) > greatest(s.done_seq, s.floor_seq)
            OR (SELECT seq FROM {table}
                WHERE txid >= pg_snapshot_xmin(s.done_snapshot) AND seq + 0 > s.floor_seq
                  AND NOT pg_visible_in_snapshot(txid, s.done_snapshot)
                LIMIT 1) IS NOT NULL"
    ));
    Ok(needed.patient().rows(on).await?.is_empty())
}
