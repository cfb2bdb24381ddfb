//! Runs one of the coordinator's examples on empty databases.

use anyhow::{Result, bail};
use evenkeel_coordinator::Database;
use evenkeel_examples::{flash_sale, held_message, trip, two_banks};

const USAGE: &str =
    "give flash-sale, trip or held-message and a PostgreSQL URL, or two-banks with that and a MySQL URL";

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [example, url, more @ ..] = &arguments[..] else { bail!(USAGE) };
    let pool = sqlx::PgPool::connect(url).await?;
    Database::from(&pool).migrate(None).await?;
    match (example.as_str(), more) {
        ("flash-sale", []) => println!("{:?}", flash_sale::run(pool, 10_000, 100).await?),
        ("trip", []) => println!("left: {:?}", trip::run(pool).await?),
        ("held-message", []) => println!("receipts: {:?}", held_message::run(pool).await?),
        ("two-banks", [mysql]) => {
            println!("balances: {:?}", two_banks::run(pool, sqlx::MySqlPool::connect(mysql).await?).await?);
        }
        _ => bail!(USAGE),
    }
    Ok(())
}
