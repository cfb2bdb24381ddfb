//! The demo's end: the shop goes on selling, and the dashboard shows it.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use evenkeel_dashboard::Dashboard;
use evenkeel_ops::{Instance, Role, User, Users};
use evenkeel_reconciler::Reconciler;
use evenkeel_store::Health;
use tokio_util::sync::CancellationToken;

use super::shop::Shop;
use crate::monitoring::Monitoring;

/// It has no password, and is removed at the end.
pub(super) const USER: &str = "demo";

pub(super) struct Live<'a> {
    pub shop: &'a Shop,
    pub dashboard: Dashboard,
    pub reconciler: Reconciler,
    pub monitoring: Monitoring,
    pub healths: Vec<(String, Health)>,
    pub next_order: u64,
}

impl Live<'_> {
    pub(super) async fn run(mut self, stop: &CancellationToken) -> Result<()> {
        let (users, shell) = (Users::new(&self.shop.orders), User::shell());
        _ = users.remove(&shell, USER).await;
        users.add(&shell, USER, Role::Admin, None).await?;
        let link = format!(
            "http://{}/sign-in?link={}",
            self.monitoring.address()?,
            users.new_link(&shell, USER).await?
        );
        writeln!(
            io::stdout(),
            "\nThe shop stays open. Approve that compensation in the dashboard; this link signs you in once:\n\n    {link}\n\nCtrl-C ends the demo."
        )?;

        self.healths.push(("reconciler".into(), self.reconciler.health()));
        let shutdown = || stop.clone().cancelled_owned();
        tokio::spawn(self.dashboard.clone().keep_history(shutdown()));
        tokio::spawn(self.monitoring.serve(
            self.dashboard.clone(),
            self.healths.clone(),
            self.dashboard.router(),
        ));
        let sell = async {
            while stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await.is_some() {
                self.shop.place_orders(self.next_order..=self.next_order).await?;
                self.next_order += 1;
            }
            anyhow::Ok(())
        };
        let report = async {
            Instance::report(self.shop.orders.clone(), self.healths, shutdown()).await;
            anyhow::Ok(())
        };
        let ended = tokio::try_join!(sell, report, async { Ok(self.reconciler.serve(shutdown()).await?) });
        users.remove(&shell, USER).await?;
        ended.map(drop)
    }
}
