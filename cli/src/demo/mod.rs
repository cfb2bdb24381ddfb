//! `evenkeel demo`: an order service and a billing service go through real faults, and their books are compared.

mod broker;
mod drift;
mod live;
mod shop;

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use evenkeel_consumer::{Local, Tally};
use evenkeel_outbox::{Filter, Kafka, Messages, Relay};
use evenkeel_reconciler::{CompensationFilter, CompensationStatus, Scope};
use evenkeel_store::Health;
use futures_util::TryFutureExt;
use live::Live;
use serde_json::json;
use shop::Shop;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{monitoring::Monitoring, output::count, services::stop_on_signal, settings::Settings};

/// The demo gives up if nothing moves for this long.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many orders to place
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    orders: u32,
    /// Prints the outcome and exits, without the dashboard
    #[arg(long)]
    once: bool,
    /// Where the dashboard listens [default: 127.0.0.1:8080, or a free port]
    #[arg(long, value_name = "ADDR", conflicts_with = "once")]
    listen: Option<String>,
}

/// The relay and the billing service.
struct Services<'a> {
    shop: &'a Shop,
    kafka: Option<&'a Kafka>,
    stop: CancellationToken,
    relay: JoinSet<evenkeel_store::Result<()>>,
    consumer: JoinSet<evenkeel_store::Result<()>>,
    tally: Tally,
    relay_health: Health,
}

impl Services<'_> {
    fn start(&mut self) -> Result<()> {
        let relay = Relay::new(&self.shop.orders).lease(Duration::from_secs(2)).switch_publisher(true);
        let (billing, shutdown) = (self.shop.billing_service()?, || self.stop.clone().cancelled_owned());
        self.relay_health = relay.health();
        let Some(kafka) = self.kafka else {
            self.tally = billing.tally();
            self.relay.spawn(relay.run(Local::new().consumer(billing)?, shutdown()));
            return Ok(());
        };
        self.relay.spawn(relay.run(kafka.publisher(), shutdown()));
        if self.consumer.is_empty() {
            self.tally = billing.tally();
            self.consumer.spawn(billing.run(kafka.clone(), shutdown()));
        }
        Ok(())
    }

    async fn stop(self) -> Result<()> {
        self.stop.cancel();
        let ended = self.relay.join_all().await.into_iter().chain(self.consumer.join_all().await);
        Ok(ended.collect::<Result<(), _>>()?)
    }

    /// Waits until a rising count reaches `goal`.
    async fn wait_for(
        &mut self,
        what: &str,
        goal: u64,
        progress: impl AsyncFn() -> Result<u64>,
    ) -> Result<()> {
        let (mut last, mut moved) = (0, Instant::now());
        loop {
            let now = progress().await?;
            if now >= goal {
                return Ok(());
            }
            if now > last {
                (last, moved) = (now, Instant::now());
            }
            ensure!(
                moved.elapsed() < PATIENCE,
                "the demo is stuck at {now} of {goal} {what}; see `evenkeel status`"
            );
            self.relay.try_join_next().or_else(|| self.consumer.try_join_next()).transpose()?.transpose()?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

pub(crate) async fn run(args: Args, settings: Settings) -> Result<ExitCode> {
    let kafka = settings.kafka()?;
    let shop = Shop::open(&settings.url).await?;
    let Some(kafka) = &kafka else { return play(&args, &settings, &shop, None).await };
    broker::create_topic(kafka, &shop.topic).await?;
    let outcome = play(&args, &settings, &shop, Some(kafka)).await;
    broker::delete_topic(kafka, &shop.topic).await;
    outcome
}

async fn play(args: &Args, settings: &Settings, shop: &Shop, kafka: Option<&Kafka>) -> Result<ExitCode> {
    let (stop, relay, consumer, tally, relay_health) = Default::default();
    let mut services = Services { shop, kafka, stop, relay, consumer, tally, relay_health };
    let (orders, half) = (u64::from(args.orders), u64::from(args.orders).div_ceil(2));
    services.start()?;
    let mut committed = shop.place_orders(1..=half).await?;
    services.wait_for("invoices", 1, async || shop.invoices().await).await?;

    // No shutdown: its lease stays taken, and its position may be unsaved.
    services.relay.shutdown().await;
    committed += shop.place_orders(half + 1..=orders).await?;
    let messages = Messages::new(&shop.orders);
    let stranded = messages.backlog().await?.pending.cast_unsigned();
    services.start()?;
    services.wait_for("invoices", committed, async || shop.invoices().await).await?;
    services
        .wait_for("published messages", committed, async || {
            Ok(committed.saturating_sub(messages.backlog().await?.pending.cast_unsigned()))
        })
        .await?;

    let tally = services.tally.clone();
    let repeated_before = tally.duplicates();
    let replayed = messages.replay(&Filter::key(&shop.topic, shop::customer(1))).await?;
    services.wait_for("duplicates", repeated_before + replayed, async || Ok(tally.duplicates())).await?;

    let reconciler = drift::reconciler(shop, committed, Duration::ZERO)?;
    let summary = reconciler.reconcile(drift::JOB, Scope::default()).await?.run.report;
    drift::plant(shop).await?;
    let drifted = reconciler.reconcile(drift::JOB, Scope::default()).await?;
    let proposed = CompensationFilter {
        job: Some(drift::JOB.into()),
        status: Some(CompensationStatus::Proposed),
        awaiting: None,
    };
    let waiting = reconciler.desk().compensations(&proposed, None, 10).await?;
    let (found, repaired) = (drifted.run.report.counts.differences(), drifted.afterwards.resolved);

    let (rolled_back, duplicates, different) =
        (orders - committed, tally.duplicates(), summary.counts.differences());
    let lines = [
        format!(
            "Orders are in {} and invoices in {}, with {}.",
            shop.orders,
            shop.billing,
            kafka.map_or("local delivery", |_| "Kafka in between")
        ),
        format!("Placed {}: {committed} committed, {rolled_back} rolled back.", count(orders, "order")),
        format!(
            "Stopped the relay abruptly. {} waited in the outbox until a new one took over.",
            count(stranded, "message")
        ),
        format!("Delivered {} twice. Billing skipped each repeat.", count(duplicates, "message")),
        format!(
            "Compared {} with {}: {}.",
            count(summary.left_rows, "order"),
            count(summary.right_rows, "invoice"),
            if different == 0 {
                "0 differences, the books agree".into()
            } else {
                count(different, "difference")
            }
        ),
        format!(
            "Changed invoices behind billing's back. The next comparison found {}.",
            count(found, "difference")
        ),
        format!(
            "Repaired {repaired} automatically, as the rule allows up to {} EUR.",
            drift::AUTOMATIC_UP_TO
        ),
    ];
    let waits = waiting.iter().map(|it| {
        let amount = it.stake.amount.clone().unwrap_or_default();
        format!(
            "Compensation {}, for {} and {amount} {}, waits for approval.",
            it.id, it.key, it.stake.currency
        )
    });
    let lines: Vec<_> = lines.into_iter().chain(waits).collect();
    let outcome = json!({
        "placed": orders, "committed": committed, "rolled_back": rolled_back, "stranded": stranded,
        "duplicates": duplicates, "orders": summary.left_rows, "invoices": summary.right_rows, "differences": different,
        "drift_found": found, "repaired": repaired, "awaiting_approval": waiting.len(),
    });
    settings.format.print(&outcome, lines.join("\n"))?;
    if !args.once {
        let monitoring = match &args.listen {
            Some(address) => Monitoring::bind(address).await?,
            None => Monitoring::bind(&settings.listen()).or_else(|_| Monitoring::bind("127.0.0.1:0")).await?,
        };
        // While the shop sells, an invoice is a moment behind its order.
        let reconciler = drift::reconciler(shop, committed, Duration::from_secs(10))?;
        let dashboard = settings.dashboard(reconciler.clone())?.consumers_in(&shop.billing);
        let healths = vec![("relay".into(), services.relay_health.clone())];
        Live { shop, dashboard, reconciler, monitoring, healths, next_order: orders + 1 }
            .run(&stop_on_signal()?)
            .await?;
    }
    services.stop().await?;
    Ok(ExitCode::from(u8::from(different > 0)))
}
