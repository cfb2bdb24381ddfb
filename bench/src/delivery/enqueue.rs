//! What an enqueue costs the business transaction.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use evenkeel_outbox::Outbox;
use evenkeel_store::Dialect;
use sqlx::{Executor, PgPool};
use tokio::task::JoinSet;

use super::program;
use super::testbed::{Testbed, pool};
use super::workload::{Message, Shape, Workload};
use super::writers::INTO_EVENKEEL;
use crate::report::Figures;

const WRITERS: usize = 8;
const TRANSACTIONS: usize = 25_000;

const TABLES: &str = "
    CREATE TABLE orders (id bigint PRIMARY KEY, customer text NOT NULL, placed_at timestamptz DEFAULT now());
    CREATE TABLE plain_outbox (
        id          bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
        topic       text NOT NULL,
        message_key text,
        payload     bytea,
        created_at  timestamptz NOT NULL DEFAULT now()
    )";
const INTO_PLAIN: &str =
    "INSERT INTO plain_outbox (topic, message_key, payload) VALUES ($1, $2, convert_to($3, 'UTF8'))";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Enqueue {
    PlainTable,
    Sql,
    Library,
}

impl Enqueue {
    pub(super) async fn run(self, testbed: &mut Testbed) -> Result<Figures> {
        let messages = testbed.scaled(TRANSACTIONS);
        let workload = Arc::new(Workload::new(Shape { messages, ..Shape::STANDARD }, &["orders".into()]));
        let url = testbed.database(Dialect::Postgres).await?;
        program::migrate(&url)?;
        let pool = pool(&url, WRITERS as u32).await?;
        pool.execute(TABLES).await?;
        testbed.settle().await?;

        let start = Instant::now();
        let writers = (0..WRITERS).map(|writer| self.place_orders(pool.clone(), workload.clone(), writer));
        JoinSet::from_iter(writers).join_all().await.into_iter().collect::<Result<()>>()?;
        let elapsed = start.elapsed();

        let count = "SELECT (SELECT count(*) FROM plain_outbox) + (SELECT count(*) FROM evenkeel_outbox)";
        let stored: i64 = sqlx::query_scalar(count).fetch_one(&pool).await?;
        ensure!(stored == messages as i64, "{stored} of {messages} messages were stored");
        Ok(vec![("transactions/s", messages as f64 / elapsed.as_secs_f64())])
    }

    async fn place_orders(self, pool: PgPool, workload: Arc<Workload>, writer: usize) -> Result<()> {
        for number in (writer..workload.messages).step_by(WRITERS) {
            let Message { topic, key, payload } = workload.message(number);
            let mut tx = pool.begin().await?;
            let order = sqlx::query("INSERT INTO orders (id, customer) VALUES ($1, $2)");
            order.bind(number as i64).bind(&key).execute(&mut *tx).await?;
            if self == Self::Library {
                let message = evenkeel_outbox::Message::bytes(topic, payload).key(key);
                Outbox::new().enqueue(&mut tx, message).await?;
            } else {
                let insert = if self == Self::PlainTable { INTO_PLAIN } else { INTO_EVENKEEL };
                sqlx::query(insert).bind(topic).bind(key).bind(payload).execute(&mut *tx).await?;
            }
            tx.commit().await?;
        }
        Ok(())
    }
}
