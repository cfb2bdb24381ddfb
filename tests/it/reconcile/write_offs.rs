//! Ignoring a discrepancy is no way round the approvals of its repair.

use evenkeel_ops::Role;
use evenkeel_tests::Server;

use super::{commands::add_user, *};

/// How many others must agree before the operator's write-off of this key stands.
async fn needed(shop: &Merchant, desk: &Desk, key: i64) -> i64 {
    let id = shop.discrepancy(key).await.id;
    let ignored = desk.ignore(&person("olga", Role::Operator), id, None, "not worth it").await.unwrap();
    ignored.write_off.map_or(0, |write_off| write_off.needed)
}

#[tokio::test]
async fn an_amount_that_is_not_known_takes_the_strictest_tier() {
    let shop = Merchant::on(Server::Sqlite).await;
    let rule = "[[rule]]\nname = 'ask'\nwhen = 'mismatch'\nmanual = 'Ask'\n\
        approvals = [{ up_to = 10, people = 1 }, { people = 3 }]\n";
    let config =
        shop.config("", rule).replace("amount = ", "total = ").replace("id, amount", "id, amount AS total");
    shop.edit_bill(0, |bill| bill.replace("amount", "total"));
    shop.set_amount(101, "5000000").await;
    shop.pay(0, "1 5000000 EUR 10:00").await;
    reconcile(&shop.reconciler_from(&config).unwrap(), 0).await;
    assert_eq!([needed(&shop, &shop.desk, 101).await, needed(&shop, &shop.desk, 1).await], [3, 1]);
    assert_eq!(shop.discrepancy(1).await.stake.currency, "EUR");
}

#[tokio::test]
async fn a_write_off_never_needs_fewer_people_than_the_repair() {
    let shop = Merchant::on(Server::Sqlite).await;
    shop.db.run("UPDATE payments SET amount = 1009 WHERE id IN (101, 102, 103)").await;
    reconcile(&shop.reconciler("", CORRECT), 0).await;
    assert_eq!(needed(&shop, &shop.desk, 101).await, 0);

    // The rule is made stricter, and the job has not run since.
    let stricter = shop.reconciler("", &format!("{CORRECT}approvals = 2\n"));
    assert_eq!(needed(&shop, &stricter.desk(), 102).await, 2);
    assert_eq!(needed(&shop, &shop.desk, 103).await, 2);
}

#[tokio::test]
async fn ignoring_and_writing_off_can_be_undone() {
    let shop = Merchant::on(Server::Sqlite).await;
    let config = shop.config("", &automatic(CORRECT));
    let job = shop.reconciler_from(&config).unwrap();
    shop.set_amount(101, "11.00").await;
    shop.set_amount(102, "5000.00").await;
    reconcile(&shop.reconciler("", ""), 0).await;
    assert_eq!([needed(&shop, &shop.desk, 101).await, needed(&shop, &shop.desk, 102).await], [0, 1]);
    shop.desk.approve(&approver("ada"), shop.compensation(102).await.id, None).await.unwrap();
    job.work().await.unwrap();
    assert_eq!(shop.discrepancies().await, ["101 mismatch ignored", "102 mismatch ignored"]);

    let token = add_user(&shop.db, "olga", "operator").await;
    for (key, succeeds) in [(101, true), (102, true), (102, false)] {
        let line = format!("discrepancies reopen {} --reason mistake", shop.discrepancy(key).await.id);
        let output = shop.db.command(&line, &config).env("EVENKEEL_TOKEN", &token).output().await.unwrap();
        assert_eq!(output.status.success(), succeeds, "{output:?}");
    }
    job.work().await.unwrap();
    assert_eq!(shop.discrepancies().await, ["101 mismatch open", "102 mismatch open"]);
    assert_eq!(
        shop.compensations().await,
        ["101 correct proposed", "102 write-off done", "102 correct proposed"]
    );
    assert_eq!(shop.db.json("audit list --action discrepancy.reopen").await.len(), 2);
    shop.check_tallies().await;

    let id = shop.discrepancy(101).await.id;
    for _ in 0..2 {
        let own = job.propose(&approver("ada"), id, None, Some("correct"), "please pay").await.unwrap();
        assert_eq!(own.note.unwrap(), "please pay (check it first, since people once chose to ignore it)");
    }
}
