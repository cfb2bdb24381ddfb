// What every sample may take for granted. A page's own file, pasted before each of its samples, adds to it.

use std::{future::Pending, time::Duration};

use sqlx::{MySql, MySqlPool, PgConnection, PgPool, Postgres};

/// Stands for a value that the reader's program has.
fn given<T>() -> T {
    unreachable!()
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Order {
    id: i64,
}

async fn charge(tx: &mut PgConnection, order: &Order) -> Result<(), evenkeel_consumer::Failure> {
    given()
}
