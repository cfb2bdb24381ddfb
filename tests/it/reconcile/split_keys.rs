//! Keys whose rows lie in several periods of a table.

use evenkeel_tests::Server;

use super::*;

const PAY: &str = "[[rule]]\nname = 'pay'\nwhen = ['only_right', 'mismatch', 'duplicate']\napprovals = 0\nsettles = true\n\
    on = 'left'\nsql = 'INSERT INTO effects (k, n) VALUES ($1, $2::bigint)'\nargs = ['difference', 'key.id']\n";

/// A merchant whose provider has a table of these charges, each as its day, id and amount, beside the usual ones.
async fn with_charges(charges: &[(usize, i64, &str)]) -> Merchant {
    let shop = Merchant::on(Server::Sqlite).await;
    shop.db.run("CREATE TABLE charges AS SELECT id, amount, currency, paid_at FROM payments").await;
    for (day, id, amount) in charges {
        let values = format!("{id}, '{amount}', 'EUR', '{} 10:00:00'", DAYS[*day]);
        shop.db.run(&format!("INSERT INTO charges VALUES ({values})")).await;
    }
    shop
}

/// The job that compares the two tables. `right` is the rest of that side's settings.
fn job(shop: &Merchant, since: &str, right: &str) -> Reconciler {
    let config = shop.config("", &format!("{right}\n{PAY}"));
    let table = format!(
        "database = '{}'\nargs = ['period.start', 'period.end']\n\
         query = \"SELECT * FROM charges WHERE paid_at >= {since} AND paid_at < ?\"",
        shop.db.url
    );
    let file = format!("file = '{}/{{date}}.csv'", shop.db.folder.path().display());
    shop.reconciler_from(&config.replace(&file, &table)).unwrap()
}

#[tokio::test]
async fn a_sum_over_two_days_of_a_table_is_paid_on_all_its_rows() {
    let shop = with_charges(&[(0, 1, "60.00"), (1, 1, "30.00")]).await;
    shop.pay(0, "1 100.00 EUR 10:00").await;
    reconcile_all(&job(&shop, "?", "sum_by = ['id']")).await;
    assert_eq!(shop.db.effects().await, [("10.00".into(), 1)]);
}

#[tokio::test]
async fn a_sum_that_only_one_side_has_waits_for_the_rest_of_it() {
    let shop = Merchant::on(Server::Sqlite).await;
    shop.bill(0, &["1 60.00 EUR 23:59"]);
    shop.bill(1, &["1 -20.00 EUR 00:01"]);
    reconcile_all(&shop.reconciler("", &format!("sum_by = ['id']\n{PAY}"))).await;
    assert_eq!(shop.db.effects().await, [("-40.00".into(), 1)]);
}

#[tokio::test]
async fn a_charge_that_a_table_has_on_two_days_is_a_duplicate() {
    let shop = with_charges(&[(1, 101, "10.00")]).await;
    let job = job(&shop, "?", "");
    for day in [0, 1, 0, 1] {
        reconcile(&job, day).await;
    }
    assert_eq!(shop.discrepancies().await, ["101 duplicate resolved"]);
    assert_eq!(shop.db.effects().await, [("-10.00".into(), 101)]);
}

#[tokio::test]
async fn a_row_that_moves_or_that_two_periods_overlap_in_is_no_duplicate() {
    for (since, moves) in [("?", true), ("datetime(?, '-1 day')", false)] {
        let shop = with_charges(&[(0, 1, "5.00")]).await;
        let job = job(&shop, since, "where = 'id < 100'");
        shop.db.run("DELETE FROM payments").await;
        reconcile(&job, 0).await;
        if moves {
            shop.db.run("UPDATE charges SET paid_at = '2026-03-02 10:00:00' WHERE id = 1").await;
        }
        reconcile(&job, 1).await;
        assert_eq!(shop.timeline(1).await, "found proposed", "{since}");
    }
}
