use axum::{Json, extract::State};
use evenkeel_coordinator::*;
#[derive(serde::Serialize, serde::Deserialize)]
struct Payment { cents: i64, account: i64 }
async fn ship(branch: Branch, order: Order) -> Outcome { given() }
let (pool, east, west, shutdown): (PgPool, PgPool, MySqlPool, Pending<()>) = given();
let (coordinator, guard, mut tx): (Coordinator, Guard<Postgres>, sqlx::Transaction<'_, Postgres>) = given();
let (payment, parcel, item, order): (Payment, Order, Order, Order) = given();
let (id, key, minutes_15): (String, String, Duration) = given();
let (debit, credit) = (sqlx::query::<Postgres>(""), sqlx::query::<MySql>(""));
