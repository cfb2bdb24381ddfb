use evenkeel_consumer::*;
use evenkeel_outbox::Kafka;
let (pool, shutdown, tx, order_id): (PgPool, Pending<()>, &mut PgConnection, i64) = given();
async fn ship(tx: &mut PgConnection) -> sqlx::Result<()> { given() }
