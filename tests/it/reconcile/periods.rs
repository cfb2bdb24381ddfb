//! Periods, bills and schedules.

use std::{fs, time::Duration};

use evenkeel_ops::Role;
use evenkeel_reconciler::{RunStatus, Scope};
use evenkeel_store::{Error, Lease};
use evenkeel_tests::{Db, Server, until};
use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};
use tokio_util::task::AbortOnDropHandle;

use super::*;

on_every_database!(
    a_periods_bounds_are_those_of_the_jobs_zone,
    each_period_runs_once_among_instances_and_after_downtime
);

/// The clock must not pass midnight under a test, so it is noon or so in this zone.
fn noon_zone() -> String {
    format!("{:+03}:00", 12 - Timestamp::now().to_zoned_datetime(TimeZone::UTC).hour())
}

fn days_ago(days: i64) -> Date {
    Timestamp::now().to_zoned_datetime(noon_zone().parse::<evenkeel_compare::Zone>().unwrap().0).date()
        - days.days()
}

impl Merchant {
    fn empty_bill(&self, date: Date) {
        fs::write(self.db.folder.path().join(format!("{date}.csv")), "id,amount,currency\n").unwrap();
    }

    async fn succeeded(&self) -> Vec<String> {
        let runs = self
            .desk
            .runs(None, None, 100)
            .await
            .unwrap()
            .into_iter()
            .filter(|run| run.status == RunStatus::Succeeded);
        let mut periods: Vec<_> = runs.map(|run| run.period.unwrap_or_default()).collect();
        periods.sort();
        periods
    }

    async fn was_last_scheduled(&self, days: i64) {
        let then = Timestamp::now() - Duration::from_secs(days as u64 * 86_400);
        self.db.run(&format!("UPDATE evenkeel_jobs SET scheduled_at = '{}'", then.strftime("%F %T"))).await;
    }
}

async fn a_periods_bounds_are_those_of_the_jobs_zone(db: Db) {
    let shop = Merchant::new(db).await;
    shop.db.run("DELETE FROM payments").await;
    for (day, payment) in
        [(0, "1 1.00 EUR 15:59"), (0, "2 1.00 EUR 16:00"), (1, "3 1.00 EUR 15:59"), (1, "4 1.00 EUR 16:00")]
    {
        shop.pay(day, payment).await;
    }
    shop.bill_of_only(1, &[]);
    reconcile(&shop.reconciler("timezone = 'Asia/Shanghai'", ""), 1).await;
    assert_eq!(shop.discrepancies().await, ["2 only_left open", "3 only_left open"]);
}

async fn each_period_runs_once_among_instances_and_after_downtime(db: Db) {
    let shop = Merchant::new(db).await;
    (1..=4).for_each(|days| shop.empty_bill(days_ago(days)));
    let instance = || shop.reconciler(&format!("schedule = '* * * * *'\ntimezone = '{}'", noon_zone()), "");
    let serve =
        || [(); 3].map(|()| AbortOnDropHandle::new(tokio::spawn(instance().serve(std::future::pending()))));
    let idle = async |runs: usize| {
        shop.succeeded().await.len() >= runs
            && shop.db.count("evenkeel_due WHERE queue LIKE 'run%'").await == 0
    };
    let instances = serve();
    until("yesterday has run", async || idle(1).await).await;
    drop(instances);

    shop.was_last_scheduled(4).await;
    shop.let_time_pass().await;
    let _instances = serve();
    until("it has caught up", async || idle(4).await).await;
    assert_eq!(shop.succeeded().await, [4, 3, 2, 1].map(|days| days_ago(days).to_string()));
    assert_eq!(shop.db.count("evenkeel_alerts WHERE kind = 'run_late'").await, 1);

    instance().request_run(&person("olga", Role::Operator), "payments", None).await.unwrap();
    until("it has run again", async || idle(5).await).await;
}

#[tokio::test]
async fn cron_alone_catches_up_and_comes_back_for_a_late_bill() {
    let shop = Merchant::on(Server::Postgres).await;
    let job = shop.reconciler(&format!("timezone = '{}'", noon_zone()), "");
    let cron = async || job.reconcile("payments", Scope::default()).await;
    assert!(matches!(cron().await, Err(Error::Later(_))));
    assert_eq!(shop.db.count("evenkeel_alerts").await, 0, "the bill is not due yet");

    shop.was_last_scheduled(3).await;
    [1, 3].into_iter().for_each(|days| shop.empty_bill(days_ago(days)));
    cron().await.unwrap();
    assert_eq!(shop.succeeded().await, [3, 1].map(|days| days_ago(days).to_string()));
    assert_eq!(shop.db.count("evenkeel_alerts WHERE message LIKE '%was due by%'").await, 1);

    shop.empty_bill(days_ago(2));
    shop.let_time_pass().await;
    cron().await.unwrap();
    assert_eq!(shop.succeeded().await, [3, 2, 1, 1].map(|days| days_ago(days).to_string()));
}

#[tokio::test]
async fn a_bill_is_fetched_and_may_be_empty_but_not_cut_off() {
    let shop = Merchant::on(Server::Sqlite).await;
    let (folder, date) = (shop.db.folder.path().display(), days_ago(1));
    let right = format!(
        "preset = 'wechat'\nfetch = ['cp', '{folder}/at-wechat-{{date:%Y%m%d}}', '{folder}/{{date}}.csv']\n"
    );
    let job = shop.reconciler(&format!("timezone = '{}'", noon_zone()), &right);
    let cron = async || job.reconcile("payments", Scope::default()).await;
    assert!(matches!(cron().await, Err(Error::Later(cause)) if cause.contains("cp did not fetch the file")));

    let header = "交易时间,公众账号ID,商户号,微信订单号,商户订单号,交易状态,货币种类,应结订单金额,微信退款单号,商户退款单号,退款金额,手续费,订单金额,申请退款金额\n";
    let totals = "总交易单数,应结订单总金额,退款总金额,手续费总金额,订单总金额,申请退款总金额\n`0,`0.00,`0.00,`0.00,`0.00,`0.00\n";
    let remote = shop.db.folder.path().join(format!("at-wechat-{}", date.strftime("%Y%m%d")));
    fs::write(&remote, header).unwrap();
    assert!(matches!(cron().await, Err(Error::Invalid(cause)) if cause.contains("cut off")));
    fs::write(&remote, format!("{header}{totals}")).unwrap();
    let report = cron().await.unwrap().run.report;
    assert_eq!((report.right_rows, report.counts.differences(), report.breaker), (0, 0, None));
}

#[tokio::test]
async fn a_run_waits_its_turn_and_one_that_lost_it_stores_nothing() {
    let shop = Merchant::on(Server::Postgres).await;
    let folder = shop.db.folder.path().display();
    let job = shop
        .reconciler("", &format!("fetch = ['sh', '-c', 'until test -e {folder}/go; do sleep 0.02; done']\n"));
    shop.set_amount(101, "11.00").await;
    let meanwhile = async {
        until("it has begun", async || shop.db.count("evenkeel_runs").await == 1).await;
        assert!(matches!(job.run("payments", Scope::date(DAYS[1])).await, Err(Error::Conflict(_))));
        until("the lease is taken over", async || {
            shop.let_time_pass().await;
            Lease::acquire(&shop.db.app, "run payments", "a successor", Duration::from_secs(60))
                .await
                .unwrap()
                .is_some()
        })
        .await;
        fs::write(format!("{folder}/go"), "").unwrap();
    };
    assert!(matches!(
        tokio::join!(job.run("payments", Scope::date(DAYS[0])), meanwhile).0,
        Err(Error::Fenced(_))
    ));
    assert!(shop.discrepancies().await.is_empty());
}
