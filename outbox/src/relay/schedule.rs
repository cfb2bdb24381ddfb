//! Scheduled messages. They wait outside the log, which they would otherwise pin, and are appended again when due.
//!
//! The waiting row outlives its time, as `appended`, until the log has lost the original. So whoever copies a
//! message out late, a slower subscription or a cancellation, finds it there and changes nothing.

use evenkeel_store::{
    Database, Executor, Lease, Record, Result, Value,
    held::{self, Side, State},
    sql,
};

use crate::enqueue::append;

/// Scheduled messages belong to no one subscription.
pub(crate) const OWNER: &str = "";
const MAX_BYTES: i64 = 4 << 20;

/// Copies scheduled messages out of the log, unless that has been done.
pub(crate) async fn keep(on: &mut impl Executor, records: &[Record<'_>]) -> Result<()> {
    held::copies(Side::Relay, OWNER, records)
        .constant("state", State::Scheduled.name())
        .column("due_at", records.iter().map(|record| record.deliver_at))
        .if_absent()
        .execute(on)
        .await
        .map(drop)
}

/// Appends a batch of those that are due, and returns whether there were any.
pub(super) async fn append_due(database: &Database, lease: &Lease) -> Result<bool> {
    let due = sql("SELECT place, size FROM evenkeel_held
                   WHERE state = 'scheduled' AND due_at <= {now} AND side = 'relay'
                   ORDER BY state, due_at, place");
    let mut session = database.session().await?;
    if due.clone().push("LIMIT 1").optional(&mut session).await?.is_none() {
        return Ok(false);
    }
    let mut tx = session.begin().await?;
    let (mut places, mut bytes) = (Vec::new(), 0);
    for row in due.push("LIMIT 2000 {for update}").rows(&mut tx).await? {
        if bytes <= MAX_BYTES {
            places.push(row.get(0)?);
            bytes += row.get::<i64>(1)?;
        }
    }
    if !places.is_empty() {
        let records = held::read(&mut tx, &places).await?;
        append(database.dialect(), &records.iter().collect::<Vec<_>>()).execute(&mut tx).await?;
        let appended =
            sql("UPDATE evenkeel_held SET state = 'appended', payload = NULL WHERE place = ANY($1)");
        appended.bind(Value::list(places)).execute(&mut tx).await?;
    }
    lease.check(&mut tx).await?;
    tx.commit().await?;
    Ok(true)
}
