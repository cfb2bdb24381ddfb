//! Setting aside a message of the outbox that is too large to read.
//!
//! Its row is written without its payload and headers, which the database then copies by itself. SQLite would do that in
//! this process's memory, so there they stay in the outbox, and retention leaves that row until the message is settled.

use crate::{Dialect, Executor, Record, Result, Tx, sql};

/// The expression for the payload of a row of the outbox, as bytes.
pub fn logged_payload(dialect: Dialect) -> &'static str {
    dialect.pick(
        "coalesce(payload, convert_to(payload_text, 'UTF8'))",
        "COALESCE(payload, CAST(payload_text AS BINARY))",
        "coalesce(payload, payload_text)",
    )
}

/// The expressions for the payload and the headers of a row of `evenkeel_held`.
pub fn contents(dialect: Dialect) -> [String; 2] {
    [("payload", logged_payload(dialect)), ("headers", "headers")].map(|(column, logged)| match dialect {
        Dialect::Sqlite => {
            format!("coalesce({column}, (SELECT {logged} FROM evenkeel_outbox WHERE seq = log_seq))")
        }
        _ => column.into(),
    })
}

/// Completes the copies that `owner` has just made of those of these records that were left unread.
pub async fn complete(tx: &mut Tx<'_>, owner: &str, records: &[Record<'_>]) -> Result<()> {
    let dialect = tx.dialect();
    if dialect == Dialect::Sqlite {
        return Ok(());
    }
    let payload = logged_payload(dialect);
    let headers = dialect.pick("headers::text", "headers", "headers");
    for record in records.iter().filter(|record| record.unread.is_some()) {
        let copy = sql(format!(
            "UPDATE evenkeel_held
             SET payload = (SELECT {payload} FROM evenkeel_outbox WHERE seq = $1),
                 headers = (SELECT {headers} FROM evenkeel_outbox WHERE seq = $1)
             WHERE log_seq = $1 AND owner = $2 AND payload IS NULL AND state <> 'appended'"
        ));
        copy.bind(record.seq).bind(owner).patient().execute(tx).await?;
    }
    Ok(())
}
