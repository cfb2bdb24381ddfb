//! The demo's two services and their tables.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use evenkeel_consumer::Consumer;
use evenkeel_outbox::{Message, Outbox};
use evenkeel_store::{Database, DatabaseUrl, Dialect, Error, sql};
use serde_json::json;

use super::{drift::JOB, live::USER};

pub(super) const ORDERS: &str = "evenkeel_demo_orders";
pub(super) const INVOICES: &str = "evenkeel_demo_invoices";
const TOPIC_PREFIX: &str = "evenkeel.demo.";

pub(super) struct Shop {
    pub(super) orders: Database,
    pub(super) orders_url: DatabaseUrl,
    pub(super) billing: Database,
    pub(super) billing_url: DatabaseUrl,
    /// Each run has its own, so that it meets no other run's messages.
    pub(super) topic: String,
}

pub(super) fn customer(order: u64) -> String {
    format!("customer-{}", order % 23)
}

/// An order's amount in euros, with some cents too many.
pub(super) fn amount(order: u64, extra_cents: u64) -> String {
    let cents = order * 7919 % 20_000 + 100 + extra_cents;
    format!("{}.{:02}", cents / 100, cents % 100)
}

impl Shop {
    /// On SQLite billing has a file of its own, beside the orders'. On a server they share the database.
    pub(super) async fn open(url: &DatabaseUrl) -> Result<Self> {
        let billing_url = match url.dialect() {
            Dialect::Sqlite => format!("{}-billing.db", url.to_string().trim_end_matches(".db")).parse()?,
            _ => url.clone(),
        };
        let (orders, billing) = (Database::create(url)?, Database::create(&billing_url)?);
        ensure_unused(&orders).await?;
        for (database, table) in [(&orders, ORDERS), (&billing, INVOICES)] {
            database.migrate(None).await?;
            let money = database.dialect().pick("NUMERIC(12, 2)", "DECIMAL(12, 2)", "TEXT");
            // No unique key, so that an invoice written twice would show.
            sql(format!(
                "DROP TABLE IF EXISTS {table};
                 CREATE TABLE {table} (order_id BIGINT NOT NULL, customer VARCHAR(40) NOT NULL, amount {money} NOT NULL,
                                       currency CHAR(3) NOT NULL)"
            ))
            .script(&mut database.session().await?)
            .await?;
        }
        let topic = format!("{TOPIC_PREFIX}{}", evenkeel_idgen::ulid());
        Ok(Self { orders, orders_url: url.clone(), billing, billing_url, topic })
    }

    /// Places each order in a transaction of its own, rolls every tenth back, and counts the others.
    pub(super) async fn place_orders(&self, numbers: RangeInclusive<u64>) -> Result<u64> {
        let (mut session, mut committed) = (self.orders.session().await?, 0);
        let cast = self.orders.dialect().pick("::numeric", "", "");
        for number in numbers {
            let (id, customer, amount) = (number.cast_signed(), customer(number), amount(number, 0));
            let mut tx = session.begin().await?;
            let order = sql(format!("INSERT INTO {ORDERS} VALUES ($1, $2, $3{cast}, 'EUR')"));
            order.bind(id).bind(&customer).bind(&amount).execute(&mut tx).await?;
            let message = Message::json(&self.topic, &json!({ "id": id, "amount": amount }))?.key(&customer);
            Outbox::new().enqueue(&mut tx.connection(), message).await?;
            if number % 10 == 0 {
                tx.rollback().await?;
                // SQLite has one writer, and the relay needs its turn.
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            } else {
                tx.commit().await?;
                committed += 1;
            }
        }
        Ok(committed)
    }

    pub(super) fn billing_service(&self) -> Result<Consumer> {
        let values = self.billing.dialect().pick("$1::bigint, $2, $3::numeric", "?, ?, ?", "?, ?, ?");
        let (statement, args) = (
            format!("INSERT INTO {INVOICES} VALUES ({values}, 'EUR')"),
            ["payload.id", "key", "payload.amount"],
        );
        let topics = std::slice::from_ref(&self.topic);
        Ok(Consumer::sql(self.billing.clone(), &self.topic, topics, &statement, &args.map(String::from))?)
    }

    pub(super) async fn invoices(&self) -> Result<u64> {
        let count =
            sql(format!("SELECT count(*) FROM {INVOICES}")).row(&mut self.billing.session().await?).await?;
        Ok(count.get::<i64>(0)?.cast_unsigned())
    }
}

/// The demo's relay would take real messages, so it stays out of an outbox that anything else has used.
async fn ensure_unused(database: &Database) -> Result<()> {
    let mut session = database.session().await?;
    let others = sql(format!(
        "SELECT 1 FROM evenkeel_log
         WHERE EXISTS (SELECT 1 FROM evenkeel_outbox WHERE topic NOT LIKE '{TOPIC_PREFIX}%')
            OR EXISTS (SELECT 1 FROM evenkeel_held WHERE topic NOT LIKE '{TOPIC_PREFIX}%')
            OR EXISTS (SELECT 1 FROM evenkeel_users WHERE name <> '{USER}') AND NOT EXISTS (SELECT 1 FROM evenkeel_jobs)
            OR EXISTS (SELECT 1 FROM evenkeel_jobs WHERE name <> '{JOB}')
            OR EXISTS (SELECT 1 FROM evenkeel_subscriptions) AND NOT EXISTS (SELECT 1 FROM evenkeel_outbox)"
    ));
    let in_use = match others.optional(&mut session).await {
        Err(Error::Setup(_)) => false,
        found => found?.is_some(),
    };
    ensure!(
        !in_use,
        "the outbox in {database} is in use: give the demo a database of its own with --database-url"
    );
    Ok(())
}
