//! A row that one side lacks is repaired without people only once that is proven.

use std::fs;

use evenkeel_reconciler::CompensationStatus;
use evenkeel_tests::{Db, Server, until};
use jiff::{Timestamp, ToSpan, tz::TimeZone};

use super::*;

on_every_database!(
    a_refund_waits_for_the_next_bill_which_may_have_the_payment,
    a_row_that_was_matched_and_moves_to_another_day_is_not_refunded
);

async fn a_refund_waits_for_the_next_bill_which_may_have_the_payment(db: Db) {
    let shop = Merchant::new(db).await;
    let job = shop.reconciler("grace = '10m'", &automatic(REFUND));
    shop.pay(0, "1 1.00 EUR 23:59").await;
    shop.pay(0, "2 2.00 EUR 10:00").await;
    shop.bill(1, &["1 1.00 EUR 00:00"]);
    let run = async |day| {
        reconcile(&job, day).await;
        shop.let_time_pass().await;
        job.work().await.unwrap();
    };
    run(0).await;
    assert_eq!(shop.discrepancies().await, ["1 only_left waiting", "2 only_left waiting"]);
    run(1).await;
    assert_eq!(
        [shop.timeline(1).await, shop.timeline(2).await],
        ["found resolved", "found opened proposed done"]
    );
    shop.db.expect_effects([2]).await;
    shop.check_tallies().await;
}

async fn a_row_that_was_matched_and_moves_to_another_day_is_not_refunded(db: Db) {
    let shop = Merchant::new(db).await;
    let job = shop.reconciler("", &automatic(REFUND));
    reconcile(&job, 0).await;
    fs::remove_file(shop.path(0)).unwrap();
    shop.db.run("UPDATE payments SET paid_at = '2026-03-02 09:00:00' WHERE id = 101").await;
    shop.db.run("UPDATE payments SET paid_at = '2026-03-03 09:00:00' WHERE id = 102").await;
    reconcile(&job, 1).await;
    reconcile(&job, 2).await;
    assert_eq!(shop.compensations().await, ["101 refund proposed", "102 refund proposed"]);
    assert!(shop.compensation(102).await.note.unwrap().contains("the right side has it in 2026-03-01"));
}

#[tokio::test]
async fn what_was_billed_is_not_forgotten_over_a_renaming_a_new_key_or_an_upgrade() {
    for (old, new) in [("jobs.payments", "jobs.charges"), ("['id']", "['id', 'currency']"), ("", "")] {
        let shop = Merchant::on(Server::Sqlite).await;
        let config = shop.config("", &automatic(REFUND));
        reconcile(&shop.reconciler_from(&config).unwrap(), 0).await;
        if old.is_empty() {
            let forget =
                ["definitions", "read_periods", "read_keys"].map(|it| format!("DELETE FROM evenkeel_{it};"));
            shop.db.run(&forget.concat()).await;
        }
        shop.db.run("UPDATE payments SET paid_at = '2026-03-03 09:00:00' WHERE id = 101").await;
        let job = shop.reconciler_from(&config.replace(old, new)).unwrap();
        reconcile(&job, 2).await;
        let notes = shop.db.count("evenkeel_compensations WHERE note LIKE '%has it in 2026-03-01%'").await;
        assert_eq!(notes, 1, "{new}");
    }
}

#[tokio::test]
async fn the_bill_before_a_jobs_first_period_is_read_or_awaited() {
    for bill_is_there in [true, false] {
        let shop = Merchant::on(Server::Sqlite).await;
        let job = shop.reconciler("", &automatic(REFUND));
        shop.pay(1, "1 1.00 EUR 00:00").await;
        shop.pay(1, "2 2.00 EUR 10:00").await;
        shop.bill(0, &["1 1.00 EUR 23:59"]);
        if !bill_is_there {
            fs::remove_file(shop.path(0)).unwrap();
        }
        reconcile(&job, 1).await;
        reconcile(&job, 2).await;
        if bill_is_there {
            assert_eq!(shop.compensations().await, ["1 refund proposed", "2 refund done"]);
        } else {
            assert_eq!(shop.discrepancy(2).await.awaits.as_deref(), Some(DAYS[0]));
            assert_eq!(shop.db.count("evenkeel_compensations").await, 0);
        }
    }
}

#[tokio::test]
async fn a_proposal_says_which_period_may_still_have_the_row() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("", REFUND);
    shop.pay(0, "1 1.00 EUR 23:59").await;
    reconcile(&job, 0).await;
    assert!(shop.compensation(1).await.note.unwrap_or_default().contains("2026-03-02 has not been compared"));
    reconcile(&job, 1).await;
    assert_eq!(shop.compensation(1).await.note, None);
}

#[tokio::test]
async fn a_sum_is_not_corrected_before_the_next_bill_has_brought_the_rest() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("", &format!("sum_by = ['id']\n{}", automatic(CORRECT)));
    shop.pay(0, "1 10.00 EUR 23:58").await;
    shop.bill(0, &["1 4.00 EUR 23:59"]);
    shop.bill(1, &["1 6.00 EUR 00:01"]);
    reconcile_all(&job).await;
    assert_eq!((shop.timeline(1).await.as_str(), shop.compensations().await.len()), ("found resolved", 0));
}

#[tokio::test]
async fn a_bill_whose_last_line_has_no_end_repairs_nothing_and_proves_nothing() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("", &(automatic(REFUND) + &automatic(CORRECT)));
    shop.pay(0, "1 1.00 EUR 23:59").await;
    shop.set_amount(219, "10.99").await;
    let rows: String = (201..=218).map(|id| format!("{id},EUR,10.00\n")).collect();
    fs::write(shop.path(1), format!("id,currency,amount\n{rows}219,EUR,10")).unwrap();
    reconcile_all(&job).await;
    assert_eq!(shop.compensations().await, ["219 correct proposed", "220 refund proposed"]);
    assert!(shop.compensation(219).await.note.unwrap().contains("no line end"));
    assert_eq!(shop.discrepancy(1).await.awaits.as_deref(), Some(DAYS[1]));
}

#[tokio::test]
async fn the_breaker_keeps_its_share_on_a_small_day_and_holds_manual_repairs_too() {
    let wire = "[[rule]]\nname = 'wire'\nwhen = 'only_left'\nmanual = 'Wire {stake} again'\n";
    for (rule, missing) in [(automatic(REFUND), 10), (automatic(REFUND), 4), (wire.into(), 10)] {
        let shop = Merchant::on(Server::Sqlite).await;
        let payments: Vec<_> = (1..=11).map(|id| format!("{id} 1.00 EUR 10:00")).collect();
        for payment in &payments {
            shop.pay(1, payment).await;
        }
        shop.bill(1, &payments[missing..].iter().map(String::as_str).collect::<Vec<_>>());
        let job = shop.reconciler("", &rule);
        reconcile(&job, 0).await;
        reconcile(&job, 2).await;
        let dry = job.run("payments", Scope { dry_run: true, ..Scope::date(DAYS[1]) }).await.unwrap().report;
        assert!(dry.preview.iter().all(|change| change.needed == Some(1)));
        assert_eq!(dry.changes.proposed, missing as u64);
        assert_eq!(reconcile(&job, 1).await.run.report.breaker, Some(format!("{missing} of 31 keys differ")));
        assert_eq!(shop.db.count("evenkeel_compensations WHERE status = 'proposed'").await, missing as i64);
    }
}

#[tokio::test]
async fn a_period_that_has_not_ended_proves_nothing() {
    let shop = Merchant::on(Server::Sqlite).await;
    let now = Timestamp::now().to_zoned_datetime(TimeZone::UTC);
    // It is about noon in this zone, so the day does not end under the test.
    let settings = format!("timezone = '{:+03}:00'\ncutoff = '10m'", 12 - now.hour());
    let job = shop.reconciler(&settings, &automatic(REFUND));
    let days = [2, 1, 0].map(|ago| now.date() - ago.days());
    let mut bills = days.map(|_| String::from("id,amount,currency\n"));
    for id in 1..=60 {
        let (ago, billed) = (id as usize % 3, id > 3);
        let paid_at = (now.timestamp() - (24 * (2 - ago as i64)).hours()).strftime("%F %T");
        if id != 3 {
            shop.db.run(&format!("INSERT INTO payments VALUES ({id}, '1.00', 'EUR', '{paid_at}', 0)")).await;
        }
        bills[ago] += &if billed { format!("{id},1.00,EUR\n") } else { String::new() };
    }
    for (day, bill) in days.iter().zip(bills) {
        fs::write(shop.db.folder.path().join(format!("{day}.csv")), bill).unwrap();
        job.reconcile("payments", Scope::date(&day.to_string())).await.unwrap();
    }
    assert_eq!(shop.discrepancies().await, ["1 only_left waiting", "2 only_left waiting"]);
    assert_eq!(shop.discrepancy(1).await.awaits, Some(days[2].to_string()));
}

#[tokio::test]
async fn a_neighbouring_bill_that_is_corrected_in_time_stops_the_refund() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("", REFUND);
    shop.pay(0, "1 1.00 EUR 23:59").await;
    reconcile_all(&job).await;
    shop.desk.approve(&approver("ada"), shop.compensation(1).await.id, None).await.unwrap();
    shop.bill(1, &["1 1.00 EUR 00:00"]);
    job.work().await.unwrap();
    assert_eq!(shop.compensations().await, ["1 refund obsolete"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_waited_behind_slow_ones_looks_at_both_sides_again() {
    for bill_changes in [false, true] {
        let (shop, provider) = (Merchant::on(Server::Postgres).await, Endpoint::start().await);
        let rule = refund_by_call(&provider).replace("only_left", "mismatch");
        let job = shop.reconciler("breaker = false", &rule);
        shop.db.run("UPDATE payments SET amount = 11 WHERE id <= 120").await;
        job.run("payments", Scope::date(DAYS[0])).await.unwrap();
        provider.stall(true);
        let meanwhile = async {
            let began = std::time::Instant::now();
            until("the first calls are under way", async || provider.calls().len() == 8).await;
            // They must be slower than the look before them was, however busy the machine is.
            tokio::time::sleep(began.elapsed()).await;
            match bill_changes {
                true => shop.edit_bill(0, |bill| bill.replace("10.00", "11.000")),
                false => shop.db.run("UPDATE payments SET amount = 10").await,
            }
            provider.stall(false);
        };
        tokio::join!(job.work(), meanwhile).0.unwrap();
        assert_eq!(provider.calls().len(), 8);
        let filter = CompensationFilter { status: Some(CompensationStatus::Obsolete), ..Default::default() };
        let dropped = shop.desk.compensations(&filter, None, 100).await.unwrap();
        assert_eq!(dropped.iter().filter(|it| !it.unconfirmed).count(), 12);
    }
}
