//! A record is paid once, whatever happens to the job's settings or to evenkeel's own tables.

use evenkeel_ops::{AuditFilter, AuditLog, Role};
use evenkeel_reconciler::CompensationStatus;
use evenkeel_tests::{Db, Server};
use serde_json::{Value, json};

use super::*;

on_every_database!(
    a_restore_and_a_new_name_give_a_refund_its_old_idempotency_key,
    after_a_change_to_its_definition_a_job_only_proposes_for_the_periods_that_ran
);

/// A merchant with a payment on the second day that the provider never billed, and the job that refunds it.
async fn unbilled(db: Db) -> (Merchant, Endpoint, String) {
    let (shop, provider) = (Merchant::new(db).await, Endpoint::start().await);
    shop.pay(1, "1 100.00 EUR 10:00").await;
    let config = shop.config("", &refund_by_call(&provider));
    (shop, provider, config)
}

fn renamed(config: &str) -> String {
    config.replace("jobs.payments", "jobs.charges")
}

fn keyed_by_currency_too(config: &str) -> String {
    config.replace("key = ['id']", "key = ['id', 'currency']")
}

async fn proposals(shop: &Merchant) -> Vec<Value> {
    let filter = CompensationFilter { status: Some(CompensationStatus::Proposed), ..Default::default() };
    shop.desk.compensations(&filter, None, 100).await.unwrap().iter().map(|it| json!(it)).collect()
}

async fn a_restore_and_a_new_name_give_a_refund_its_old_idempotency_key(db: Db) {
    let (shop, provider, config) = unbilled(db).await;
    shop.dump().await;
    for config in [config.clone(), config.clone(), renamed(&config), keyed_by_currency_too(&config)] {
        shop.restore().await;
        reconcile_all(&shop.reconciler_from(&config).unwrap()).await;
    }
    assert_eq!((provider.calls().len(), provider.effects().len()), (4, 1));
}

#[tokio::test]
async fn a_renamed_or_rekeyed_job_shows_the_first_refund_and_makes_no_second() {
    for change in [renamed, keyed_by_currency_too] {
        let (shop, provider, config) = unbilled(Db::new(Server::Sqlite).await).await;
        reconcile_all(&shop.reconciler_from(&config).unwrap()).await;
        let first = shop.compensation(1).await.id;

        let changed = shop.reconciler_from(&change(&config)).unwrap();
        reconcile_all(&changed).await;
        let [proposal] = &proposals(&shop).await[..] else { panic!("not one proposal") };
        assert_eq!((provider.calls().len(), &proposal["earlier"][0]["id"]), (1, &json!(first)));

        shop.desk.approve(&approver("ada"), proposal["id"].as_i64().unwrap(), None).await.unwrap();
        changed.work().await.unwrap();
        assert_eq!((provider.calls().len(), provider.effects().len()), (2, 1));
    }
}

#[tokio::test]
async fn an_amount_that_is_spelled_anew_keeps_its_idempotency_key() {
    let (shop, provider) = (Merchant::on(Server::Sqlite).await, Endpoint::start().await);
    let rule = format!(
        "[[rule]]\nname = 'refund'\nwhen = 'only_right'\napprovals = 0\n\
         http = {{ url = '{}', body = {{ amount = '{{right.amount}}', stake = '{{stake}}' }} }}\n",
        provider.url
    );
    shop.dump().await;
    for amount in ["25.00", "25"] {
        shop.restore().await;
        shop.bill(0, &[&format!("1 {amount} EUR 10:00")]);
        reconcile(&shop.reconciler("", &rule), 0).await;
    }
    assert_eq!((provider.calls().len(), provider.effects().len()), (2, 1));
}

#[tokio::test]
async fn work_that_a_renaming_leaves_behind_is_pointed_out() {
    let shop = Merchant::on(Server::Sqlite).await;
    let config = shop.config("", CORRECT);
    shop.set_amount(101, "9.00").await;
    reconcile(&shop.reconciler_from(&config).unwrap(), 0).await;
    let token = commands::add_user(&shop.db, "ada", "approver").await;
    for line in ["compensations approve 1", "doctor"] {
        let output = shop.db.command(line, &renamed(&config)).env("EVENKEEL_TOKEN", &token).output().await;
        let said = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(said.contains("the job payments is not configured here"), "{said}");
    }
}

#[tokio::test]
async fn a_renamed_job_remembers_what_people_decided() {
    let (shop, provider, config) = unbilled(Db::new(Server::Sqlite).await).await;
    let job = shop.reconciler_from(&config).unwrap();
    reconcile(&job, 1).await;
    let id = shop.discrepancy(1).await.id;
    shop.desk.ignore(&person("olga", Role::Operator), id, None, "refunded by hand").await.unwrap();
    reconcile_all(&shop.reconciler_from(&renamed(&config)).unwrap()).await;
    assert_eq!((provider.calls().len(), proposals(&shop).await.len()), (0, 1));
}

#[tokio::test]
async fn what_waited_under_an_old_key_is_neither_refunded_nor_in_the_way() {
    let (shop, provider, config) = unbilled(Db::new(Server::Sqlite).await).await;
    shop.pay(0, "2 2.00 EUR 23:59").await;
    shop.bill(1, &["2 2.50 EUR 00:00"]);
    shop.bill(2, &["1 100.00 EUR 00:00"]);
    let job = shop.reconciler_from(&config).unwrap();
    reconcile(&job, 0).await;
    reconcile(&job, 1).await;
    let rekeyed = shop.reconciler_from(&keyed_by_currency_too(&config)).unwrap();
    reconcile(&rekeyed, 2).await;
    reconcile_all(&rekeyed).await;
    assert_eq!(provider.calls().len(), 0);
    assert_eq!(shop.db.count("evenkeel_discrepancies WHERE status <> 'resolved'").await, 1);
}

#[tokio::test]
async fn a_difference_is_open_again_when_the_job_goes_back_to_its_old_key() {
    let (shop, _provider, config) = unbilled(Db::new(Server::Sqlite).await).await;
    for config in [config.clone(), keyed_by_currency_too(&config), config] {
        let outcome = reconcile(&shop.reconciler_from(&config).unwrap(), 1).await;
        assert_eq!(outcome.open + outcome.waiting, 1);
    }
}

async fn after_a_change_to_its_definition_a_job_only_proposes_for_the_periods_that_ran(db: Db) {
    let shop = Merchant::new(db).await;
    let config = shop.config("", &automatic(CORRECT));
    reconcile(&shop.reconciler_from(&config).unwrap(), 0).await;
    let changes = [
        ("label = 'Our books'\nquery =", "query ="),
        ("query = 'SELECT id, repairs,", "query = 'SELECT id,"),
        ("{ amount = { type = 'decimal', tolerance = 0.01 },", "{ amount = 'decimal',"),
    ];
    for (id, (new, old)) in (101..).zip(changes) {
        shop.set_amount(id, "9.00").await;
        let job = shop.reconciler_from(&config.replace(old, new)).unwrap();
        let dry = job.run("payments", Scope { dry_run: true, ..Scope::date(DAYS[0]) }).await.unwrap();
        assert_eq!(dry.report.changes.automatic, u64::from(id == 101));
        reconcile(&job, 0).await;
    }
    let job = shop.reconciler_from(&config.replace(changes[2].1, changes[2].0)).unwrap();
    shop.set_amount(104, "9.00").await;
    shop.set_amount(201, "9.00").await;
    reconcile(&job, 1).await;
    job.reconcile("payments", Scope { key: Some(vec!["104".into()]), ..Scope::date(DAYS[0]) }).await.unwrap();
    assert_eq!(
        shop.compensations().await,
        [
            "101 correct done",
            "102 correct proposed",
            "103 correct proposed",
            "104 correct proposed",
            "201 correct done"
        ]
    );
    assert!(shop.compensation(102).await.note.unwrap().contains("key, sides or fields changed"));
    let audit = AuditLog::new(&shop.db.app).list(&AuditFilter::default(), None, 10).await.unwrap();
    assert_eq!(audit.iter().map(|entry| &entry.action).collect::<Vec<_>>(), ["job.change"; 2]);
    assert!(!json!(audit).to_string().contains("hunter2"));
}

#[tokio::test]
async fn another_jobs_record_with_the_same_key_and_amount_is_not_taken_for_paid() {
    let (shop, provider, config) = unbilled(Db::new(Server::Sqlite).await).await;
    reconcile_all(&shop.reconciler_from(&config).unwrap()).await;
    shop.db.run("CREATE TABLE payouts AS SELECT * FROM payments").await;
    for day in 0..3 {
        std::fs::copy(shop.path(day), shop.path(day).with_extension("tsv")).unwrap();
    }
    let other = renamed(&config).replace("FROM payments", "FROM payouts").replace(".csv", ".tsv");
    let other = shop.reconciler_from(&other).unwrap();
    reconcile_all(&other).await;
    for proposal in proposals(&shop).await {
        shop.desk.approve(&approver("ada"), proposal["id"].as_i64().unwrap(), None).await.unwrap();
    }
    other.work().await.unwrap();
    assert_eq!(provider.effects().len(), 2);
}

#[tokio::test]
async fn a_refund_settles_although_its_service_marks_the_record() {
    let (shop, provider) = (Merchant::on(Server::Sqlite).await, Endpoint::start().await);
    shop.db.run("ALTER TABLE payments ADD status TEXT DEFAULT 'paid'").await;
    let at_once = "[[rule]]\nname = 'mark'\nwhen = 'only_left'\nwhere = 'stake = 2'\napprovals = 0\nsettles = true\n\
        sql = \"UPDATE payments SET status = 'refunded', repairs = repairs + 1 WHERE id = $1\"\nargs = ['key.id']\n";
    let config = shop.config("evidence = ['status']", &format!("{at_once}{}", refund_by_call(&provider)));
    let job = shop.reconciler_from(&config.replace("paid_at FROM", "paid_at, status FROM")).unwrap();
    shop.pay(1, "1 1.00 EUR 10:00").await;
    shop.pay(1, "2 2.00 EUR 10:00").await;
    reconcile_all(&job).await;
    shop.db.run("UPDATE payments SET status = 'refunded' WHERE id = 1").await;
    reconcile_all(&job).await;
    assert_eq!(shop.compensations().await, ["1 refund done", "2 mark done"]);
    assert_eq!(shop.discrepancies().await, ["1 only_left resolved", "2 only_left resolved"]);

    // What was settled was one euro, and not any amount.
    shop.set_amount(1, "7.00").await;
    reconcile(&job, 1).await;
    let [proposal] = &proposals(&shop).await[..] else { panic!("not one proposal") };
    assert_eq!([&proposal["earlier"][0]["amount"], &proposal["earlier"][0]["status"]], ["1.00", "done"]);
    let shown =
        shop.db.command(&format!("compensations show {}", proposal["id"]), "").output().await.unwrap();
    assert!(String::from_utf8(shown.stdout).unwrap().contains("(refund, 1.00 EUR) is done"));
    shop.check_tallies().await;
}

#[tokio::test]
async fn a_repair_that_is_needed_again_gets_a_new_key() {
    let (shop, provider) = (Merchant::on(Server::Sqlite).await, Endpoint::start().await);
    let rules = automatic(CORRECT) + &refund_by_call(&provider).replace("settles = true", "");
    let config =
        shop.config("", &rules).replace("currency = 'text'", "currency = 'text', paid_at = 'timestamp'");
    let job = shop.reconciler_from(&config).unwrap();
    // The amount is mended twice, although the time differs all along.
    shop.db.run("UPDATE payments SET paid_at = '2026-03-01 13:00:00' WHERE id = 101").await;
    for _ in 0..2 {
        shop.set_amount(101, "9.00").await;
        reconcile(&job, 0).await;
        assert!(shop.has_amount(101, "10.00").await);
    }

    // People who have seen that a call did nothing can have it made anew.
    shop.pay(1, "1 1.00 EUR 10:00").await;
    reconcile_all(&job).await;
    let id = shop.discrepancy(1).await.id;
    let again = job.propose(&approver("ada"), id, None, Some("refund"), "it bounced").await.unwrap();
    shop.desk.approve(&approver("bob"), again.id, None).await.unwrap();
    job.work().await.unwrap();
    assert_eq!(provider.effects().len(), 2);
}
