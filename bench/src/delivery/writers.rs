//! Writing messages to an outbox with plain SQL.

use anyhow::Result;
use futures_util::future::try_join;
use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection, PgConnection, SqliteConnection};

use evenkeel_store::Dialect;

use super::workload::{Message, Workload};

/// Statements that take a topic, a key and a payload as text.
pub(super) const INTO_EVENKEEL: &str =
    "INSERT INTO evenkeel_outbox (topic, message_key, payload) VALUES ($1, $2, convert_to($3, 'UTF8'))";
pub(super) const INTO_DEBEZIUM: &str =
    "INSERT INTO outbox (aggregatetype, aggregateid, payload) VALUES ($1, $2, $3)";

/// Writes the whole workload. `insert` is used on PostgreSQL; only evenkeel runs on the others.
pub(super) async fn write_backlog(
    dialect: Dialect,
    url: &str,
    insert: &str,
    workload: &Workload,
) -> Result<()> {
    match dialect {
        Dialect::Postgres => {
            let half = |which| write_in_server(url, insert, workload, which);
            try_join(half(0), half(1)).await?;
        }
        Dialect::MySql => {
            let mut connection = MySqlConnection::connect(url).await?;
            for sql in transactions(workload, "BINARY") {
                connection.execute(AssertSqlSafe(sql)).await?;
            }
        }
        Dialect::Sqlite => {
            let mut connection = SqliteConnection::connect(url).await?;
            for sql in transactions(workload, "BLOB") {
                connection.execute(AssertSqlSafe(sql)).await?;
            }
        }
    }
    Ok(())
}

/// One statement for each transaction.
fn transactions(workload: &Workload, bytes: &str) -> impl Iterator<Item = String> {
    workload.chunks(workload.shape.per_transaction).map(move |numbers| {
        let row =
            |Message { topic, key, payload }| format!("('{topic}', '{key}', CAST('{payload}' AS {bytes}))");
        let rows = Vec::from_iter(numbers.map(|number| row(workload.message(number))));
        format!("INSERT INTO evenkeel_outbox (topic, message_key, payload) VALUES {}", rows.join(","))
    })
}

/// Writes every second chunk. The transactions are real, but a procedure commits them, without waiting for
/// the disk: a million round trips would take longer than all the measuring.
async fn write_in_server(url: &str, insert: &str, workload: &Workload, which: usize) -> Result<()> {
    let per_transaction = workload.shape.per_transaction;
    let insert = insert.replace("$1", "m.topic").replace("$2", "m.key").replace("$3", "m.payload");
    let procedure = format!(
        "SET synchronous_commit = off;
         CREATE PROCEDURE pg_temp.write(topics text[], keys text[], payloads text[]) LANGUAGE plpgsql AS $$
         DECLARE m record;
         BEGIN
             FOR m IN SELECT * FROM unnest(topics, keys, payloads) WITH ORDINALITY AS _(topic, key, payload, n)
             LOOP
                 {insert};
                 IF m.n % {per_transaction} = 0 THEN COMMIT; END IF;
             END LOOP;
         END $$"
    );
    let mut connection = PgConnection::connect(url).await?;
    connection.execute(AssertSqlSafe(procedure)).await?;
    let chunk = (1_000_000 / workload.shape.payload_bytes).next_multiple_of(per_transaction);
    for numbers in workload.chunks(chunk).skip(which).step_by(2) {
        let (topics, keys, payloads): (Vec<_>, Vec<_>, Vec<_>) =
            numbers.map(|number| workload.message(number)).map(|it| (it.topic, it.key, it.payload)).collect();
        let call = sqlx::query("CALL pg_temp.write($1, $2, $3)").bind(topics).bind(keys).bind(payloads);
        call.execute(&mut connection).await?;
    }
    Ok(())
}
