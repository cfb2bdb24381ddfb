//! Who may decide what, and what voids a decision.

use evenkeel_ops::{AuditFilter, AuditLog, Role, User};
use evenkeel_reconciler::{CompensationStatus, DiscrepancyStatus};
use evenkeel_store::{Dialect, Error, sql};
use evenkeel_tests::{Db, Server};
use futures_util::future::join_all;

use super::*;

const TIERS: &str = "approvals = [{ up_to = { EUR = 1 }, people = 0 }, { up_to = { EUR = 100 }, people = 1 }, { people = 2 }]\n";

on_every_database!(
    approvals_go_by_tier_and_nobody_counts_twice,
    the_audit_log_keeps_who_did_what_and_cannot_be_changed
);

async fn approvals_go_by_tier_and_nobody_counts_twice(db: Db) {
    let shop = Merchant::new(db).await;
    let job = shop.reconciler("breaker = false", &format!("{CORRECT}{TIERS}"));
    shop.pay(0, "1 5.01 USD 10:00").await;
    shop.bill(0, &["1 5.00 USD 10:00"]);
    for (id, amount) in [(101, "11.00"), (102, "11.01"), (103, "500.00")] {
        shop.set_amount(id, amount).await;
    }
    reconcile(&job, 0).await;
    assert_eq!(
        shop.compensations().await,
        ["1 correct proposed", "101 correct done", "102 correct proposed", "103 correct proposed"]
    );
    assert_eq!([shop.compensation(1).await.needed, shop.compensation(102).await.needed], [2, 1]);

    let large = shop.compensation(103).await.id;
    for user in [person("olga", Role::Operator), User::shell()] {
        assert!(matches!(shop.desk.approve(&user, large, None).await, Err(Error::Denied(_))));
    }
    let ada = ["ada", "ADA", " Ada", "ada"].map(approver);
    let racing = join_all(ada.iter().map(|ada| shop.desk.approve(ada, large, None))).await;
    assert_eq!(racing.iter().filter(|approved| approved.is_ok()).count(), 1);
    job.work().await.unwrap();
    assert!(shop.has_amount(103, "500.00").await);

    assert_eq!(
        shop.desk.approve(&approver("bob"), large, None).await.unwrap().status,
        CompensationStatus::Approved
    );
    assert!(shop.has_amount(103, "500.00").await, "approving only records");
    job.work().await.unwrap();
    assert!(shop.has_amount(103, "10.00").await && !shop.compensation(103).await.unconfirmed);
    assert_eq!(shop.timeline(103).await, "found proposed approved approved done resolved");
    shop.check_tallies().await;
}

#[tokio::test]
async fn changed_evidence_or_a_changed_action_voids_the_approvals() {
    let shop = Merchant::on(Server::Postgres).await;
    let job = shop.reconciler("", CORRECT);
    shop.set_amount(101, "11.00").await;
    reconcile(&job, 0).await;
    let approve =
        async || shop.desk.approve(&approver("ada"), shop.compensation(101).await.id, None).await.unwrap().id;

    let first = approve().await;
    shop.set_amount(101, "12.00").await;
    job.work().await.unwrap();
    let refusal = shop.desk.approve(&approver("bob"), first, None).await.unwrap_err().to_string();
    assert!(refusal.contains("is obsolete") && refusal.contains("has taken its place"), "{refusal}");

    approve().await;
    shop.reconciler("", &CORRECT.replace("repairs + 1", "repairs + 2")).work().await.unwrap();
    approve().await;
    let changed = shop.reconciler("", &format!("{CORRECT}approvals = 2\n"));
    changed.work().await.unwrap();

    // A bill that is replaced is compared again first.
    approve().await;
    shop.desk.approve(&approver("bob"), shop.compensation(101).await.id, None).await.unwrap();
    std::fs::write(
        shop.path(0),
        std::fs::read_to_string(shop.path(0)).unwrap().replace("101,10.00", "101,10.75"),
    )
    .unwrap();
    changed.work().await.unwrap();
    assert_eq!(
        shop.compensations().await,
        [["101 correct obsolete"; 4].as_slice(), &["101 correct proposed"]].concat()
    );
    assert!(shop.has_amount(101, "12.00").await && shop.compensation(101).await.approvers.is_empty());

    // One that is gone leaves its stored row standing.
    approve().await;
    shop.desk.approve(&approver("bob"), shop.compensation(101).await.id, None).await.unwrap();
    std::fs::remove_file(shop.path(0)).unwrap();
    changed.work().await.unwrap();
    assert!(shop.has_amount(101, "10.75").await);
}

#[tokio::test]
async fn a_rejection_stands_and_whoever_proposes_another_cannot_approve_it() {
    let shop = Merchant::on(Server::Postgres).await;
    let zero = CORRECT.replace("'correct'", "'zero'").replace("$1::numeric", "0 * $1::numeric");
    let job = shop.reconciler("", &format!("{CORRECT}approvals = 2\n{}", automatic(&zero)));
    shop.set_amount(101, "11.00").await;
    reconcile(&job, 0).await;
    let (ada, id) = (approver("ada"), shop.discrepancy(101).await.id);
    assert!(shop.desk.reject(&ada, shop.compensation(101).await.id, " ").await.is_err());
    shop.desk.reject(&ada, shop.compensation(101).await.id, "the bill is wrong").await.unwrap();
    reconcile(&job, 0).await;
    assert_eq!(shop.compensations().await, ["101 correct rejected"]);

    assert!(matches!(job.propose(&ada, id, Some(7), Some("zero"), "void it").await, Err(Error::Conflict(_))));
    let other = job.propose(&ada, id, Some(1), Some("zero"), "void it").await.unwrap();
    assert_eq!(other.needed, 2, "a milder rule is no way round the approvals");
    assert!(matches!(shop.desk.approve(&ada, other.id, None).await, Err(Error::Denied(_))));
    for name in ["bob", "eve"] {
        reconcile(&job, 0).await;
        shop.desk.approve(&approver(name), other.id, None).await.unwrap();
    }
    job.work().await.unwrap();
    assert!(shop.has_amount(101, "0").await);
}

#[tokio::test]
async fn ignoring_a_large_amount_is_a_write_off_that_needs_a_repairs_approvals() {
    let shop = Merchant::on(Server::Postgres).await;
    let job = shop.reconciler("grace = '1h'", &format!("{CORRECT}{TIERS}"));
    shop.set_amount(101, "10.10").await;
    shop.set_amount(102, "900.00").await;
    shop.bill(0, &["1 5000.00 EUR 10:00"]);
    reconcile(&job, 0).await;
    let ada = approver("ada");
    let ignore = async |key| {
        shop.desk.ignore(&ada, shop.discrepancy(key).await.id, None, "not worth it").await.unwrap()
    };
    assert!(
        shop.desk
            .ignore(&person("vic", Role::Viewer), shop.discrepancy(101).await.id, None, "why not")
            .await
            .is_err()
    );
    assert_eq!(ignore(101).await.discrepancy.status, DiscrepancyStatus::Ignored);
    assert_eq!(ignore(1).await.write_off.unwrap().needed, 1);

    let write_off = ignore(102).await.write_off.unwrap();
    assert!(shop.desk.approve(&ada, write_off.id, None).await.is_err());
    for (name, status) in [("bob", DiscrepancyStatus::Waiting), ("eve", DiscrepancyStatus::Ignored)] {
        shop.desk.approve(&approver(name), write_off.id, None).await.unwrap();
        reconcile(&job, 0).await;
        assert_eq!(shop.discrepancy(102).await.status, status);
    }
    assert!(shop.has_amount(102, "900.00").await);

    // What was accepted was 10 cents, not any amount.
    shop.set_amount(101, "99.00").await;
    reconcile(&job, 0).await;
    assert_eq!(
        shop.discrepancies().await,
        ["1 only_right waiting", "101 mismatch waiting", "102 mismatch ignored"]
    );
    shop.check_tallies().await;
}

#[tokio::test]
async fn a_manual_compensation_is_completed_by_a_person_and_confirmed_by_the_books() {
    let shop = Merchant::on(Server::Postgres).await;
    let job =
        shop.reconciler("", "[[rule]]\nname = 'ask'\nwhen = 'mismatch'\nmanual = 'Ask about {key.id}'\n");
    shop.db.run("UPDATE payments SET amount = 1 WHERE id IN (101, 102)").await;
    reconcile(&job, 0).await;
    assert!(serde_json::to_string(&shop.compensation(101).await).unwrap().contains("Ask about 101"));
    shop.set_amount(101, "10.00").await;
    for key in [101, 102] {
        assert!(shop.desk.complete(&User::shell(), shop.compensation(key).await.id, None).await.is_err());
        shop.desk
            .complete(&person("olga", Role::Operator), shop.compensation(key).await.id, None)
            .await
            .unwrap();
    }
    job.work().await.unwrap();
    reconcile(&job, 0).await;
    assert_eq!(shop.compensations().await, ["101 ask done", "102 ask done"]);
    assert_eq!(shop.discrepancies().await, ["101 mismatch resolved", "102 mismatch open"]);
}

async fn the_audit_log_keeps_who_did_what_and_cannot_be_changed(db: Db) {
    let shop = Merchant::new(db).await;
    shop.set_amount(101, "11.00").await;
    reconcile(&shop.reconciler("", CORRECT), 0).await;
    let id = shop.compensation(101).await.id;
    shop.desk.approve(&approver("ada"), id, Some("the bill is right")).await.unwrap();
    shop.desk.approve(&approver("bob"), id, None).await.unwrap_err();

    let log = AuditLog::new(&shop.db.app);
    let [entry] = &log.list(&AuditFilter::default(), None, 10).await.unwrap()[..] else {
        panic!("not one entry")
    };
    assert_eq!(
        [&entry.actor, &entry.action, entry.reason.as_ref().unwrap()],
        ["ada", "compensation.approve", "the bill is right"]
    );
    assert_eq!(
        [&entry.before["compensation"]["status"], &entry.after["compensation"]["status"]],
        ["proposed", "approved"]
    );
    assert_eq!(entry.before["discrepancy"]["evidence"]["left"][0]["values"]["amount"], "11.00");

    let even_the_owner = (shop.db.dialect() != Dialect::MySql).then_some(&shop.db.admin);
    for database in [&shop.db.app].into_iter().chain(even_the_owner) {
        for change in ["UPDATE evenkeel_audit SET actor = 'eve'", "DELETE FROM evenkeel_audit"] {
            assert!(sql(change).execute(&mut database.session().await.unwrap()).await.is_err(), "{change}");
        }
    }
    shop.db.run("INSERT INTO evenkeel_audit (at, actor, action, subject) VALUES ('2020-01-01 00:00:00', 'old', 'x', 'y')").await;
    let term = std::time::Duration::from_secs(400 * 86_400);
    assert_eq!(AuditLog::new(&shop.db.admin).prune(&User::shell(), term).await.unwrap(), 1);
}
