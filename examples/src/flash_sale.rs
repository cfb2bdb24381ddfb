//! TCC: a flash sale reserves an item for each buyer, waits for the payment, and releases the item if none comes.

use std::{future::pending, time::Duration};

use evenkeel_coordinator::{
    Branch, Coordinator, Error, Failure, Guard, Op, Outcome, Phase, Reservation, Tcc,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use sqlx::{PgConnection, PgPool};

const TIME_TO_PAY: Duration = Duration::from_secs(3);

/// The stock when every order has ended, and what the buyers saw.
#[derive(Debug)]
pub struct Sale {
    /// Items on the shelf.
    pub available: i64,
    /// Items that still wait for a payment.
    pub reserved: i64,
    /// Items that were sold.
    pub sold: i64,
    /// Buyers who paid for a reserved item in time.
    pub paid: i64,
    /// Buyers who reserved one and did not.
    pub unpaid: i64,
}

/// The guard has already turned away repeats, and the cancel of an item that was never reserved.
async fn move_stock(tx: &mut PgConnection, op: Op) -> Outcome {
    let update = match op {
        Op::Try => "UPDATE stock SET available = available - 1, reserved = reserved + 1 WHERE available > 0",
        Op::Confirm => "UPDATE stock SET reserved = reserved - 1, sold = sold + 1",
        _ => "UPDATE stock SET reserved = reserved - 1, available = available + 1",
    };
    match sqlx::query(update).execute(tx).await?.rows_affected() {
        0 => Err(Failure::refused("sold out")),
        _ => Ok(()),
    }
}

/// Whether the buyer paid, if they got an item to pay for. One in four walks away.
async fn buy(coordinator: &Coordinator, buyer: usize) -> Result<Option<bool>, Error> {
    let id = format!("order-{buyer}");
    coordinator
        .start(Tcc::new(&id).step(Reservation::new("stock", &())?).hold().timeout(TIME_TO_PAY))
        .await?;
    if coordinator.wait(&id).await?.phase != Phase::Held {
        return Ok(None);
    }
    if buyer.is_multiple_of(4) {
        return Ok(Some(false));
    }
    match coordinator.confirm(&id).await {
        // The payment came too late: the item has gone back, and a real shop would refund it.
        Err(Error::Conflict(_)) => Ok(Some(false)),
        confirmed => confirmed.map(|_| Some(true)),
    }
}

/// Runs the sale on a migrated database.
pub async fn run(pool: PgPool, buyers: usize, items: i64) -> anyhow::Result<Sale> {
    let stock =
        "CREATE TABLE stock AS SELECT $1::bigint AS available, 0::bigint AS reserved, 0::bigint AS sold";
    sqlx::query(stock).bind(items).execute(&pool).await?;

    let guard = Guard::new(&pool);
    let coordinator =
        Coordinator::new(&pool, "sale")?.function("stock", async move |branch: Branch, (): ()| {
            guard.run(&branch, async |tx| move_stock(tx, branch.op).await).await
        });
    let serving = tokio::spawn(coordinator.clone().serve(pending()));

    let crowd = stream::iter(0..buyers).map(|buyer| buy(&coordinator, buyer)).buffer_unordered(200);
    let payments: Vec<_> = crowd.try_collect().await?;
    while coordinator.transactions().counts().await?.running > 0 {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    serving.abort();

    let count = |paid| payments.iter().filter(|payment| **payment == Some(paid)).count() as i64;
    let (available, reserved, sold) = sqlx::query_as("SELECT * FROM stock").fetch_one(&pool).await?;
    Ok(Sale { available, reserved, sold, paid: count(true), unpaid: count(false) })
}
