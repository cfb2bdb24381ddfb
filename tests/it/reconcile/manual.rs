//! A repair by hand is checked against the sides before anyone sees it, approves it or completes it.

use evenkeel_ops::Role;
use evenkeel_reconciler::CompensationStatus;
use evenkeel_tests::Server;

use super::{commands::add_user, *};

const WIRE: &str = "[[rule]]\nname = 'wire'\nwhen = 'only_left'\nmanual = 'Wire {stake} again'\n";

/// A merchant with one payment to be wired again, and its job.
async fn to_be_wired(approvals: u8) -> (Merchant, String, i64) {
    let shop = Merchant::on(Server::Sqlite).await;
    let config = shop.config("", &format!("{WIRE}approvals = {approvals}\n"));
    shop.pay(1, "1 100.00 EUR 10:00").await;
    reconcile_all(&shop.reconciler_from(&config).unwrap()).await;
    let id = shop.compensation(1).await.id;
    (shop, config, id)
}

#[tokio::test]
async fn a_corrected_bill_ends_a_manual_repair_before_it_is_approved_or_completed() {
    for (approvals, verb) in [(1, "approve"), (0, "complete")] {
        let (shop, config, id) = to_be_wired(approvals).await;
        let token = add_user(&shop.db, "ada", "approver").await;
        shop.bill(1, &["1 100.00 EUR 10:00"]);
        // Without the job's settings the bill cannot be read, but it can be seen to have changed.
        for (config, cause) in [("", "has changed"), (&config, "is obsolete")] {
            let mut command = shop.db.command(&format!("compensations {verb} {id}"), config);
            let refusal = command.env("EVENKEEL_TOKEN", &token).output().await.unwrap();
            let said = String::from_utf8(refusal.stderr).unwrap();
            assert!(!refusal.status.success() && said.contains(cause), "{verb}: {said}");
        }
        assert_eq!(shop.compensations().await, ["1 wire obsolete"]);
        let reported = shop.db.count("evenkeel_alerts WHERE message LIKE '%may have to be undone%'").await;
        assert_eq!(reported, i64::from(verb == "complete"), "whoever has wired it must not go unheard");
    }
}

#[tokio::test]
async fn a_list_leaves_out_a_manual_repair_that_either_side_has_made_needless() {
    for side in ["bill", "next bill", "table"] {
        let (shop, config, _) = to_be_wired(0).await;
        let desk = shop.reconciler_from(&config).unwrap().desk();
        let filter = CompensationFilter { status: Some(CompensationStatus::Manual), ..Default::default() };
        assert_eq!(desk.compensations(&filter, None, 10).await.unwrap().len(), 1);
        match side {
            "bill" => shop.bill(1, &["1 100.00 EUR 10:00"]),
            "next bill" => shop.bill(2, &["1 100.00 EUR 10:00"]),
            _ => shop.db.run("DELETE FROM payments WHERE id = 1").await,
        }
        assert_eq!(desk.compensations(&filter, None, 10).await.unwrap(), [], "{side}");
    }
}

#[tokio::test]
async fn a_manual_repair_that_cannot_be_checked_says_so_and_cannot_be_approved() {
    let (shop, config, id) = to_be_wired(1).await;
    let desk = shop.reconciler_from(&config).unwrap().desk();
    shop.edit_bill(1, |_| "<html>503</html>".into());
    assert!(desk.compensation(id).await.unwrap().error.unwrap_or_default().contains("could not be checked"));
    assert!(desk.approve(&approver("ada"), id, None).await.is_err());

    shop.bill(1, &[]);
    desk.approve(&approver("ada"), id, None).await.unwrap();
    // The person's own work changes the table, and must not be taken for a reason to refuse it.
    shop.db.run("DELETE FROM payments WHERE id = 1").await;
    let done = desk.complete(&person("olga", Role::Operator), id, None).await.unwrap();
    assert_eq!((done.status, done.error), (CompensationStatus::Done, None));
}
