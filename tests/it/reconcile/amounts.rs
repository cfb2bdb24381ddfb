//! The amounts that rules are given.

use evenkeel_reconciler::Action;
use evenkeel_tests::Server;

use super::*;

const TELL: &str = "[[rule]]\nname = 'tell'\nwhen = ['only_left', 'only_right', 'mismatch', 'duplicate']\napprovals = 1\n\
    manual = '{stake} {difference} {currency}'\n";

async fn told(shop: &Merchant) -> Vec<String> {
    let mut all = shop.desk.compensations(&CompensationFilter::default(), None, 100).await.unwrap();
    all.retain(|it| it.status.is_active());
    all.sort_by_key(|it| it.key.get().unwrap()["id"].clone());
    let instructions = |it: &Compensation| match it.action.get().unwrap() {
        Action::Manual { instructions } => instructions,
        other => panic!("{other:?}"),
    };
    all.iter().map(instructions).collect()
}

#[tokio::test]
async fn a_currency_or_an_amount_in_the_key_is_still_the_repairs() {
    for key in ["['id', 'currency']", "['id', 'amount', 'currency']"] {
        let shop = Merchant::on(Server::Sqlite).await;
        let job = shop.reconciler_from(&shop.config("", TELL).replace("['id']", key)).unwrap();
        shop.pay(0, "1 5.25 USD 10:00").await;
        shop.bill(0, &["2 7.25 CHF 10:00"]);
        reconcile_all(&job).await;
        assert_eq!(told(&shop).await, ["5.25 5.25 USD", "7.25 -7.25 CHF"], "{key}");
    }
}

#[tokio::test]
async fn a_sum_over_several_days_is_at_stake_whole() {
    let shop = Merchant::on(Server::Sqlite).await;
    let rule = TELL.replace("['only_left', ", "[").replace("{currency}", "{right.amount}");
    let job = shop.reconciler("", &format!("sum_by = ['id']\n{rule}"));
    shop.bill(0, &["1 6000 EUR 10:00", "1 4000 EUR 11:00"]);
    shop.bill(1, &["1 20000 EUR 10:00"]);
    reconcile_all(&job).await;
    assert_eq!(told(&shop).await, ["30000 -30000 30000"]);
}

#[tokio::test]
async fn a_duplicates_stake_is_what_the_other_side_does_not_explain_in_any_order() {
    let shop = Merchant::on(Server::Sqlite).await;
    let bills: [&[&str]; 6] =
        [&["10", "4"], &["4", "10"], &["10", "40"], &["40", "10"], &["6", "4"], &["4", "6"]];
    let mut lines = Vec::new();
    for (id, amounts) in (1..).zip(bills) {
        shop.pay(0, &format!("{id} 10 EUR 10:00")).await;
        lines.extend(amounts.iter().map(|amount| format!("{id} {amount} EUR 10:00")));
    }
    shop.bill(0, &lines.iter().map(String::as_str).collect::<Vec<_>>());
    reconcile(&shop.reconciler("", TELL), 0).await;
    assert_eq!(told(&shop).await, ["4 -4 EUR", "4 -4 EUR", "40 -40 EUR", "40 -40 EUR", "4 0 EUR", "4 0 EUR"]);
}

#[tokio::test]
async fn a_stake_that_was_stored_wrongly_is_put_right_before_its_repair_runs() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("", &REFUND.replace("'idempotency_key'", "'stake'"));
    shop.bill(0, &["101 4.00 EUR 10:00"]);
    reconcile(&shop.reconciler("", ""), 0).await;
    shop.db.run("UPDATE evenkeel_discrepancies SET amount = '10.00'").await;
    reconcile(&job, 0).await;
    assert_eq!(shop.compensation(101).await.stake.amount.unwrap().to_string(), "4.00");
}
