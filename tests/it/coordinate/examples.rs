//! The examples, each of which reports what became of its data.

use evenkeel_examples::{flash_sale, held_message, trip, two_banks};
use evenkeel_tests::{Db, Server};
use sqlx::PgPool;

async fn pool(db: &Db) -> PgPool {
    PgPool::connect(&db.admin_url).await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_flash_sale_of_100_items_to_10_000_buyers_neither_oversells_nor_strands_stock() {
    let db = Db::new(Server::Postgres).await;
    let sale = flash_sale::run(pool(&db).await, 10_000, 100).await.unwrap();
    assert_eq!((sale.sold + sale.available, sale.reserved, sale.sold), (100, 0, sale.paid), "{sale:?}");
    assert!(sale.paid > 0 && sale.unpaid > 0, "{sale:?}");
    assert_eq!(db.count("evenkeel_transactions WHERE status = 'aborted'").await, 10_000 - sale.sold);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_other_examples_do_what_they_say() {
    let (db, mysql) = (Db::with_prepared_transactions().await, Db::empty(Server::MySql).await);
    assert_eq!(trip::run(pool(&db).await).await.unwrap(), [("flights".into(), 1), ("rooms".into(), 0)]);
    assert_eq!(held_message::run(pool(&db).await).await.unwrap(), ["confirmed", "quiet"]);
    let west = sqlx::MySqlPool::connect(&mysql.admin_url).await.unwrap();
    assert_eq!(two_banks::run(pool(&db).await, west).await.unwrap(), (400, 1600));
}
