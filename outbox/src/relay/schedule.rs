//! Scheduled messages. They wait outside the log, which they would otherwise pin, and are appended again when due.
//!
//! The waiting row outlives its time, as `appended`, until the log has lost the original. So whoever copies a
//! message out late, a slower subscription or a cancellation, finds it there and changes nothing.

use evenkeel_store::{
    Executor, Lease, Record, Result, Tx, Value,
    held::{self, Side, State, large},
    sql,
};

use super::Relay;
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
pub(super) async fn append_due(relay: &Relay, lease: &Lease) -> Result<bool> {
    let database = &relay.database;
    let due = sql("SELECT place, size FROM evenkeel_held
                   WHERE state = 'scheduled' AND due_at <= {now} AND side = 'relay'
                   ORDER BY state, due_at, place");
    let mut session = database.session().await?;
    if due.clone().push("LIMIT 1").optional(&mut session).await?.is_none() {
        return Ok(false);
    }
    let mut tx = session.begin().await?;
    let (mut places, mut bytes, mut too_large) = (Vec::new(), 0, None);
    for row in due.push("LIMIT 2000 {for update}").rows(&mut tx).await? {
        let (place, size): (i64, i64) = (row.get(0)?, row.get(1)?);
        if bytes > MAX_BYTES {
            break;
        }
        if size as usize > relay.max_size {
            too_large = Some(place);
            break;
        }
        places.push(place);
        bytes += size;
    }
    let records = held::read(&mut tx, &places).await?;
    append(database.dialect(), &records.iter().collect::<Vec<_>>()).execute(&mut tx).await?;
    if let Some(place) = too_large {
        append_unread(&mut tx, place).await?;
        places.push(place);
    }
    if !places.is_empty() {
        let appended =
            sql("UPDATE evenkeel_held SET state = 'appended', payload = NULL WHERE place = ANY($1)");
        appended.bind(Value::list(places)).execute(&mut tx).await?;
    }
    lease.check(&mut tx).await?;
    tx.commit().await?;
    Ok(true)
}

/// Has the database append a message that is too large to read.
async fn append_unread(tx: &mut Tx<'_>, place: i64) -> Result<()> {
    let dialect = tx.dialect();
    let [payload, headers] = large::contents(dialect);
    let key = dialect.pick(
        "convert_from(message_key, 'UTF8')",
        "CONVERT(message_key USING utf8mb4)",
        "CAST(message_key AS TEXT)",
    );
    let as_json = dialect.pick("::jsonb", "", "");
    let insert = sql(format!(
        "INSERT INTO evenkeel_outbox (id, topic, message_key, payload, event_type, content_type, headers)
         SELECT id, topic, {key}, {payload}, event_type, content_type, {headers}{as_json}
         FROM evenkeel_held WHERE place = $1"
    ));
    insert.bind(place).patient().execute(tx).await.map(drop)
}
