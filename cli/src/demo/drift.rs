//! The demo's reconciliation: its job, and the drift that it plants.

use std::time::Duration;

use anyhow::Result;
use evenkeel_compare::Settings;
use evenkeel_reconciler::{
    Approvals, Hand, Job, Kind, Limit, Matching, Reconciler, Remedy, Rule, Tier, Type,
};
use evenkeel_store::{DatabaseUrl, sql};

use super::shop::{INVOICES, ORDERS, Shop, amount};

pub(super) const JOB: &str = "demo-invoices";
/// The orders whose invoices go wrong, and by how many cents.
pub(super) const DRIFT: [(u64, u64); 2] = [(1, 40), (2, 120_000)];
pub(super) const AUTOMATIC_UP_TO: i64 = 5;

pub(super) fn reconciler(shop: &Shop, orders: u64, grace: Duration) -> Result<Reconciler> {
    let values = shop.billing.dialect().pick(["$1::numeric", "$2::bigint"], ["?"; 2], ["?"; 2]);
    let correct = format!("UPDATE {INVOICES} SET amount = {} WHERE order_id = {}", values[0], values[1]);
    let small = Limit::ByCurrency([("EUR".into(), AUTOMATIC_UP_TO.into())].into());
    let rule = Rule::new(
        "correct-invoice",
        Kind::Mismatch,
        Remedy::sql(Hand::Right, &correct, ["left.amount", "key.order_id"]),
    )
    .fields(["amount"])
    .approvals(Approvals::tiers([Tier { up_to: Some(small), people: 0 }, Tier { up_to: None, people: 1 }])?);
    let matching = Matching::on(["order_id"])
        .field("customer", Type::Text)
        .field("amount", Type::Decimal)
        .field("currency", Type::Text);
    let side = |url: &DatabaseUrl, table: &str, label: &str| Settings {
        database: Some(url.clone()),
        table: Some(table.into()),
        label: Some(label.into()),
        ..Settings::default()
    };
    let sides = (side(&shop.orders_url, ORDERS, "Orders"), side(&shop.billing_url, INVOICES, "Invoices"));
    let mut job = Job::new(sides.0, sides.1, matching).scheduled("* * * * *", "UTC")?.grace(grace).rule(rule);
    // In a shop of two orders, the drift is everything.
    job.breaker.on = orders > DRIFT.len() as u64;
    Ok(Reconciler::new(&shop.orders).job(JOB, job)?)
}

/// Changes invoices behind billing's back, as a careless script would.
pub(super) async fn plant(shop: &Shop) -> Result<()> {
    for (order, cents) in DRIFT {
        let wrong =
            format!("UPDATE {INVOICES} SET amount = '{}' WHERE order_id = {order}", amount(order, cents));
        sql(wrong).script(&mut shop.billing.session().await?).await?;
    }
    Ok(())
}
