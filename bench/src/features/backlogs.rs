//! What works through many messages. Delivery is local, into a handler that inserts a row.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use evenkeel_consumer::{Consumer, DeadLetterFilter, DeadLetters, Failure, Local, Received};
use evenkeel_outbox::{Filter, Message, Messages, Outbox, Relay, RetryPolicy, Status};
use evenkeel_store::Backend;

use super::{Shop, new_id, place_order};
use crate::report::Table;

const DELAY: Duration = Duration::from_secs(2);

pub(super) async fn measure<DB: Backend>(shop: &Shop<DB>, count: usize, table: &mut Table) -> Result<()> {
    let refusing = Arc::new(AtomicBool::new(false));
    let refuses = refusing.clone();
    let billing = Consumer::new(shop.pool.clone(), "billing").on("orders", async move |_: Received, tx| {
        if refuses.load(Ordering::Relaxed) {
            return Err(Failure::give_up("refused"));
        }
        Ok(place_order::<DB>(tx, &new_id()).await?)
    });
    let relay = Relay::new(&shop.pool).retry(RetryPolicy { max_attempts: 1, ..RetryPolicy::default() });
    let (mut local, messages) = (Local::new().consumer(billing)?, Messages::new(&shop.pool));
    let mut drain = async || anyhow::Ok(relay.drain(&mut local).await?);
    let enqueue = async |topic: &str, keys: usize, delay: Option<Duration>| {
        for numbers in Vec::from_iter(0..count).chunks(1000) {
            let message = |number: &usize| {
                let message = Message::bytes(topic, [b'x'; 256]).key(number % keys);
                delay.into_iter().fold(message, Message::deliver_in)
            };
            let mut tx = shop.begin().await?;
            Outbox::new().enqueue_all(&mut tx, numbers.iter().map(message)).await?;
            tx.commit().await?;
        }
        anyhow::Ok(())
    };
    let all = |changed: u64| {
        ensure!(changed == count as u64, "{changed} of {count} messages were changed");
        Ok(())
    };
    let mut watch = Stopwatch { table, count };

    drain().await?;
    watch.time("enqueue, 1,000 at a time", enqueue("orders", 10_000, None)).await?;
    watch.time("deliver", drain()).await?;
    watch.time("replay", async { all(messages.replay(&Filter::default()).await?) }).await?;
    watch.time("skip as repeats", drain()).await?;

    enqueue("orders", 10_000, Some(DELAY)).await?;
    tokio::time::sleep(DELAY).await;
    watch.time("deliver scheduled ones", drain()).await?;

    // A key each, so that all fail and none merely waits.
    enqueue("unknown", count, None).await?;
    watch.time("fail in the relay", drain()).await?;
    watch
        .time("discard those", async { all(messages.discard(&Filter::status(Status::Failed)).await?) })
        .await?;

    refusing.store(true, Ordering::Relaxed);
    enqueue("orders", count, None).await?;
    watch.time("fail in the handler", drain()).await?;
    refusing.store(false, Ordering::Relaxed);
    let retry = async {
        all(DeadLetters::new(&shop.pool).retry(&DeadLetterFilter::default()).await?)?;
        drain().await
    };
    watch.time("retry and deliver those", retry).await?;
    let orders = shop.orders().await?;
    ensure!(orders == 3 * count as i64, "{} messages placed {orders} orders", 3 * count);
    Ok(())
}

struct Stopwatch<'a> {
    table: &'a mut Table,
    count: usize,
}

impl Stopwatch<'_> {
    async fn time(&mut self, name: &'static str, work: impl Future<Output = Result<()>>) -> Result<()> {
        let began = Instant::now();
        work.await?;
        self.table.record(name, &vec![("messages/s", self.count as f64 / began.elapsed().as_secs_f64())]);
        Ok(())
    }
}
