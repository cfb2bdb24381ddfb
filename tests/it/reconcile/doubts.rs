//! What keeps a compensation from being automatic.

use evenkeel_ops::Role;
use evenkeel_reconciler::Scope;
use evenkeel_tests::Server;

use super::*;

const PAY_BACK: &str = "[[rule]]\nname = 'pay-back'\nwhen = ['only_right', 'mismatch']\napprovals = 0\nsettles = true\n\
    sql = 'INSERT INTO effects (k, n) VALUES ($1, $2::bigint)'\nargs = ['difference', 'key.id']\n";
const CUTOFF: &str = "cutoff = { field = 'paid_at' }";

#[tokio::test]
async fn a_refund_is_not_repeated_when_another_field_catches_up_or_a_bill_flaps() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop
        .reconciler_from(
            &shop
                .config("", PAY_BACK)
                .replace("currency = 'text'", "paid_at = 'text'")
                .replace("paid_at FROM", "trim(paid_at) AS paid_at FROM"),
        )
        .unwrap();
    shop.pay(0, "1 9.00 EUR 10:00").await;
    let right = ["1 10.00 EUR 11:00", "2 50.00 EUR 10:00"];
    shop.bill(0, &right);
    reconcile(&job, 0).await;
    let mut refunds = shop.db.effects().await;
    refunds.sort();
    assert_eq!(refunds, [("-1.00".into(), 1), ("-50.00".into(), 2)]);

    shop.db.run("UPDATE payments SET paid_at = '2026-03-01 11:00:00' WHERE id = 1").await;
    for more in [&right[..1], &right] {
        shop.bill(0, more);
        reconcile(&job, 0).await;
    }
    assert_eq!(shop.compensations().await, ["1 pay-back done", "2 pay-back done", "2 pay-back proposed"]);
}

#[tokio::test]
async fn sql_that_was_seen_to_mend_its_row_runs_again_when_the_drift_is_back() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("", &automatic(CORRECT));
    for _ in 0..2 {
        shop.set_amount(101, "9.00").await;
        reconcile(&job, 0).await;
    }
    assert_eq!(shop.compensations().await, ["101 correct done"; 2]);
}

#[tokio::test]
async fn a_wrong_bill_closes_nothing_and_peoples_decisions_are_remembered() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("grace = '1h'", PAY_BACK);
    shop.bill(0, &["1 5.00 EUR 10:00"]);
    reconcile(&job, 0).await;
    shop.desk
        .ignore(&person("olga", Role::Operator), shop.discrepancy(1).await.id, None, "refunded by hand")
        .await
        .unwrap();
    shop.bill_of_only(0, &[]);
    reconcile(&job, 0).await;
    assert_eq!(shop.discrepancies().await[0], "1 only_right ignored");

    for more in [&[][..], &["1 5.00 EUR 10:00"]] {
        shop.bill(0, more);
        reconcile(&job, 0).await;
    }
    shop.let_time_pass().await;
    job.work().await.unwrap();
    assert_eq!(shop.compensations().await, ["1 pay-back proposed"]);
}

#[tokio::test]
async fn a_row_at_the_cutoff_waits_for_a_sound_bill_on_either_side_and_not_for_ever() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler(CUTOFF, &automatic(REFUND));
    for payment in ["1 1.00 EUR 00:00", "2 2.00 EUR 23:59"] {
        shop.pay(1, payment).await;
    }
    reconcile(&job, 1).await;
    shop.bill_of_only(2, &[]);
    reconcile(&job, 2).await;
    assert_eq!(
        [shop.discrepancy(1).await.awaits.unwrap(), shop.discrepancy(2).await.awaits.unwrap()],
        [DAYS[0], DAYS[2]]
    );

    shop.bill(0, &["1 1.00 EUR 23:59"]);
    reconcile(&job, 0).await;
    shop.db
        .run("UPDATE evenkeel_discrepancies SET opens_at = '2020-01-01 00:00:00' WHERE awaits IS NOT NULL")
        .await;
    shop.let_time_pass().await;
    job.work().await.unwrap();
    assert_eq!(shop.timeline(1).await, "found resolved");
    assert!(shop.compensation(2).await.note.unwrap().contains("2026-03-03 had not been compared"));
    assert_eq!(shop.db.count("effects").await, 0);
}

#[tokio::test]
async fn a_booking_time_without_a_zone_may_be_in_the_jobs() {
    let shop = Merchant::on(Server::Sqlite).await;
    shop.bill(0, &["1 1.00 EUR 23:59", "2 1.00 EUR 20:00"]);
    reconcile(&shop.reconciler(&format!("{CUTOFF}\ntimezone = 'America/New_York'"), ""), 0).await;
    assert_eq!(shop.discrepancies().await, ["1 only_right waiting", "2 only_right open"]);
}

#[tokio::test]
async fn a_refund_for_a_row_that_was_two_days_late_is_reported() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("", &automatic(REFUND));
    shop.pay(0, "1 1.00 EUR 10:00").await;
    shop.bill(2, &["1 1.00 EUR 10:00"]);
    reconcile_all(&job).await;
    assert_eq!(shop.db.count("evenkeel_alerts WHERE message LIKE '%may have to be undone%'").await, 1);
}

#[tokio::test]
async fn a_short_bill_an_empty_cell_and_a_single_key_repair_nothing_by_themselves() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("", &(automatic(REFUND) + &automatic(CORRECT)));
    shop.edit_bill(0, |bill| bill[..bill.find("111,").unwrap()].into());
    shop.edit_bill(1, |bill| bill.replace("201,10.00", "201,"));
    reconcile(&job, 0).await;
    reconcile(&job, 1).await;
    shop.bill_of_only(2, &["301 10.00 EUR 12:00"]);
    job.reconcile("payments", Scope { key: Some(vec!["302".into()]), ..Scope::date(DAYS[2]) }).await.unwrap();
    assert_eq!(
        [
            shop.db.count("evenkeel_compensations").await,
            shop.db.count("evenkeel_compensations WHERE status = 'proposed'").await
        ],
        [12, 12]
    );
}

#[tokio::test]
async fn a_damaged_old_bill_holds_up_only_its_own_compensations() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("grace = '1h'", &automatic(CORRECT));
    for (day, id) in [(0, 101), (1, 201)] {
        shop.set_amount(id, "9.00").await;
        reconcile(&job, day).await;
    }
    std::fs::write(shop.path(0), "<html>503</html>").unwrap();
    shop.let_time_pass().await;
    job.work().await.unwrap();
    assert_eq!(shop.compensations().await, ["101 correct approved", "201 correct done"]);
    assert!(shop.compensation(101).await.error.unwrap().contains("the file has changed"));
}
