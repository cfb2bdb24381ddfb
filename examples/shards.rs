//! Two shards grow to three. Run it with `cargo run -p evenkeel-examples --example shards`; it needs no server.

use std::cmp::Reverse;

use evenkeel_shard::{Merge, Mover, Router, Shards, Table};

const ORDERS: &str = "CREATE TABLE orders (id BIGINT PRIMARY KEY, customer TEXT, bucket INT, cents BIGINT);
                      CREATE INDEX orders_by_bucket ON orders (bucket)";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let listed = |names: &[&'static str]| -> anyhow::Result<Shards> {
        let node =
            |name| format!("sqlite:{}/{name}.db", folder.path().display()).parse().map(|node| (name, node));
        let shards = Shards::new(names.iter().copied().map(node).collect::<Result<Vec<_>, _>>()?)?;
        Ok(shards.tables([Table::new("orders", "customer").bucket("bucket")]))
    };
    // The first two share the buckets out. The third joins with none.
    listed(&["a", "b"])?.migrate(None).await?;
    let shards = listed(&["a", "b", "c"])?;
    shards.migrate(None).await?;
    let router = Router::<sqlx::Sqlite>::new(&shards)?;
    for (_, pools) in router.pools() {
        sqlx::raw_sql(ORDERS).execute(pools.primary()).await?;
    }

    for id in 0..60_i64 {
        let customer = format!("customer {}", id % 20);
        let mut tx = router.begin(&customer).await?;
        let insert = sqlx::query("INSERT INTO orders VALUES (?, ?, ?, ?)").bind(id).bind(&customer);
        insert.bind(tx.bucket().number()).bind(id * 100).execute(&mut *tx).await?;
        tx.commit().await?;
    }

    let moved = Mover::new(&shards).batch(256).rebalance(&[]).await?;
    println!("{} buckets moved, with {} rows", moved.buckets, moved.rows);
    for shard in shards.status().await {
        println!("{} has the buckets {}", shard.shard, shard.ranges);
    }

    let largest = Merge::new("SELECT cents, customer FROM orders ORDER BY cents DESC").limit(3);
    let largest = router.merge(largest, |(cents, _): &(i64, String)| Reverse(*cents)).await?;
    println!("the largest orders are {largest:?}");
    assert!(moved.rows > 0 && largest.iter().map(|order| order.0).eq([5900, 5800, 5700]));
    Ok(())
}

#[test]
fn the_shards_example_runs() -> anyhow::Result<()> {
    main()
}
