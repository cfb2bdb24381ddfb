//! What the consumers' handlers do, and the check that each did it once.

use std::time::Duration;

use anyhow::{Result, ensure};
use sqlx::{PgConnection, PgPool};

/// An invoice's id comes from a sequence, which shows progress at no cost to the consumer.
pub(super) const TABLES: &str = "
    CREATE TABLE invoices (
        id         bigserial PRIMARY KEY,
        number     bigint NOT NULL,
        created_at timestamptz NOT NULL DEFAULT clock_timestamp()
    );
    CREATE TABLE stock (item bigint PRIMARY KEY, sold bigint NOT NULL DEFAULT 0);
    INSERT INTO stock SELECT generate_series(0, 9)";

#[derive(serde::Deserialize)]
pub(super) struct Order {
    pub(super) number: i64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    Insert,
    /// Also updates one of ten rows.
    UpdateStock,
    /// Waits 5 ms first, as for another service.
    Wait,
}

impl Work {
    /// It takes the order's number.
    pub(super) fn sql(self) -> &'static str {
        match self {
            Self::Insert | Self::Wait => "INSERT INTO invoices (number) VALUES ($1::bigint)",
            Self::UpdateStock => {
                "WITH sale AS (UPDATE stock SET sold = sold + 1 WHERE item = $1::bigint % 10)
                 INSERT INTO invoices (number) VALUES ($1::bigint)"
            }
        }
    }

    pub(super) async fn apply(self, order: &Order, tx: &mut PgConnection) -> sqlx::Result<()> {
        if self == Self::Wait {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        sqlx::query(self.sql()).bind(order.number).execute(tx).await.map(drop)
    }
}

/// [`Work::Insert`] for many orders in one statement.
pub(super) async fn insert_all(numbers: Vec<i64>, tx: &mut PgConnection) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO invoices (number) SELECT unnest($1)").bind(numbers).execute(tx).await.map(drop)
}

/// The invoices so far. They are only counted once the sequence says that all may be there.
pub(super) async fn progress(pool: &PgPool, expected: usize) -> Result<u64> {
    let query = "
        SELECT CASE WHEN last_value < $1 THEN last_value / 2 ELSE (SELECT count(*) FROM invoices) END
        FROM invoices_id_seq";
    Ok(sqlx::query_scalar::<_, i64>(query).bind(expected as i64).fetch_one(pool).await? as u64)
}

/// The seconds from the first invoice to the last, if every order has exactly one.
pub(super) async fn verified_duration(pool: &PgPool, expected: usize) -> Result<f64> {
    let query = "
        SELECT count(*), count(DISTINCT number), extract(epoch FROM max(created_at) - min(created_at))::float8
        FROM invoices";
    let (invoices, orders, seconds): (i64, i64, f64) = sqlx::query_as(query).fetch_one(pool).await?;
    ensure!(
        [invoices, orders] == [expected as i64; 2],
        "{orders} of {expected} orders got {invoices} invoices"
    );
    Ok(seconds)
}
