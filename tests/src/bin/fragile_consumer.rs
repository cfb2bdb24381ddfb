//! A service on PostgreSQL whose handler kills the process on a message that has `"fatal": true`.

use std::{future::pending, time::Duration};

use evenkeel_consumer::{Consumer, Json, Local, RetryPolicy};
use evenkeel_outbox::{Kafka, Relay};

#[derive(serde::Deserialize)]
struct Payload {
    n: i64,
    #[serde(default)]
    fatal: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, topic, brokers @ ..] = &arguments[..] else { anyhow::bail!("give URL TOPIC [BROKERS]") };
    let pool = sqlx::PgPool::connect(url).await?;
    let consumer =
        Consumer::new(pool.clone(), topic).retry(RetryPolicy { max_attempts: 2, ..RetryPolicy::default() });
    let consumer = consumer.on(topic, async |payload: Json<Payload>, tx| {
        if payload.fatal {
            std::process::exit(9);
        }
        let insert = sqlx::query("INSERT INTO effects (k, n) VALUES ($1, $2)");
        insert.bind(payload.message().key()).bind(payload.n).execute(tx).await?;
        Ok(())
    });
    match brokers {
        [brokers] => {
            consumer.run(Kafka::new(brokers).property("session.timeout.ms", "6000")?, pending()).await?
        }
        _ => {
            Relay::new(pool)
                .lease(Duration::from_secs(1))
                .run(Local::new().consumer(consumer)?, pending())
                .await?
        }
    }
    Ok(())
}
