//! A merchant's three days, played by real processes.

use std::{fs, time::Duration};

use evenkeel_store::sql;
use evenkeel_tests::{Server, until};

use super::{commands::add_user, *};

#[tokio::test(flavor = "multi_thread")]
async fn the_books_end_equal_with_every_repair_applied_once() {
    let (shop, slack) = (Merchant::on(Server::Postgres).await, Endpoint::start().await);
    let tiers = "approvals = [{ up_to = { EUR = 5 }, people = 0 }, { people = 2 }]\n";
    let refund = format!("{}settles = true\n", REFUND.replace("['only_left', 'duplicate']", "'duplicate'"));
    let rules = format!("{CORRECT}{tiers}{}{refund}[alerts]\nwebhook = '{}'\n", automatic(BOOK), slack.url);
    let (db, config) =
        (&shop.db, shop.config("cutoff = { field = 'paid_at' }\nbreaker = { share = 0.2 }", &rules));
    let tokens = [add_user(db, "ada", "approver").await, add_user(db, "bob", "approver").await];
    let mut instances = [(); 2].map(|()| db.spawn("serve --listen 127.0.0.1:0", &config));
    let cron = async |day: usize| {
        let line = format!("reconcile payments --date {}", DAYS[day]);
        let (one, two) =
            tokio::join!(db.command(&line, &config).output(), db.command(&line, &config).output());
        [one, two].map(|output| output.unwrap().status.code().unwrap()).into_iter().min().unwrap()
    };
    let approve = async |key, token: &str| {
        let line = format!("compensations approve {}", shop.compensation(key).await.id);
        assert!(db.command(&line, "").env("EVENKEEL_TOKEN", token).output().await.unwrap().status.success());
    };

    // The first day: a payment just before midnight, a small wrong amount and a double charge.
    shop.pay(0, "1 30.00 EUR 23:59").await;
    shop.set_amount(101, "10.40").await;
    shop.bill(0, &["102 10.00 EUR 12:00"]);
    assert_eq!(cron(0).await, 0);
    approve(102, &tokens[0]).await;

    // The second: its bill is missing, and then cut off.
    fs::remove_file(shop.path(1)).unwrap();
    assert_eq!(cron(1).await, 2);
    shop.bill(1, &["1 30.00 EUR 00:00", "2 25.00 EUR 15:00"]);
    let whole = fs::read_to_string(shop.path(1)).unwrap();
    fs::write(shop.path(1), &whole[..whole.find("210,10.").unwrap() + 6]).unwrap();
    assert_eq!(cron(1).await, 2);
    assert_eq!(shop.discrepancies().await.len(), 3);
    assert_eq!(shop.discrepancies().await[0], "1 only_left waiting");

    // The third: the whole bill has come, and a large wrong amount needs two people.
    fs::write(shop.path(1), whole).unwrap();
    shop.set_amount(301, "1000.00").await;
    assert_eq!([cron(1).await, cron(2).await], [0, 0]);
    until("the rest is repaired", async || {
        db.count("evenkeel_discrepancies WHERE status <> 'resolved'").await == 1
    })
    .await;
    let mut session = db.admin.for_handlers(Duration::from_secs(90)).session().await.unwrap();
    let mut slow = session.begin().await.unwrap();
    sql("SELECT 1 FROM payments WHERE id = 301 FOR UPDATE").rows(&mut slow).await.unwrap();
    approve(301, &tokens[0]).await;
    approve(301, &tokens[1]).await;
    until("the repair is under way", async || db.count("pg_locks WHERE NOT granted AND pid IN (SELECT pid FROM pg_stat_activity WHERE datname = current_database())").await > 0).await;
    for instance in &mut instances {
        instance.kill().await;
    }
    slow.rollback().await.unwrap();
    instances.iter_mut().for_each(|instance| instance.start_again());
    until("all is resolved", async || {
        db.count("evenkeel_discrepancies WHERE status <> 'resolved'").await == 0
    })
    .await;

    for day in 0..3 {
        assert_eq!(cron(day).await, 0);
    }
    assert_eq!(
        shop.compensations().await,
        ["101 correct done", "102 refund done", "2 book done", "301 correct done"]
    );
    assert_eq!(shop.timeline(1).await, "found resolved");
    db.expect_effects([102]).await;
    assert_eq!(
        [db.count("payments WHERE repairs = 1").await, db.count("payments WHERE repairs > 1").await],
        [3, 0]
    );
    // What the provider billed, less the one refund, is what the merchant has booked.
    let billed: f64 = (0..3)
        .flat_map(|day| {
            fs::read_to_string(shop.path(day))
                .unwrap()
                .lines()
                .skip(1)
                .map(|line| line.split(',').nth(1).unwrap().parse::<f64>().unwrap())
                .collect::<Vec<_>>()
        })
        .sum();
    assert_eq!(db.number("SELECT sum(amount)::bigint FROM payments").await, billed as i64 - 10);
    assert_eq!(db.count("evenkeel_discrepancies WHERE status <> 'resolved'").await, 0);

    until("the alerts are out", async || db.count("evenkeel_alerts WHERE sent_at IS NULL").await == 0).await;
    let alerts = slack.alerts().join("\n");
    assert!(
        ["was due by", "line 11", "new discrepancies", "waiting for approval"]
            .iter()
            .all(|text| alerts.contains(text)),
        "{alerts}"
    );
    for instance in &mut instances {
        instance.terminate().await;
    }
}
