//! The life of a discrepancy.

use std::fs;

use evenkeel_ops::Role;
use evenkeel_reconciler::{Changes, DiscrepancyFilter, DiscrepancyStatus, Kind, RunStatus, Scope};
use evenkeel_store::Error;
use evenkeel_tests::{Db, Server};

use super::*;

on_every_database!(
    discrepancies_persist_close_by_themselves_and_reopen,
    a_row_past_the_cutoff_is_matched_in_the_next_period_and_never_raised,
    lists_are_filtered_and_paged,
    what_is_settled_is_removed_after_its_term,
);

async fn discrepancies_persist_close_by_themselves_and_reopen(db: Db) {
    let shop = Merchant::new(db).await;
    let job = shop.reconciler("", "");
    shop.set_amount(101, "10.50").await;
    shop.pay(0, "1 7.00 USD 09:00").await;
    shop.bill(0, &["2 8.00 EUR 09:00", "102 10.00 EUR 12:00"]);
    let first = reconcile(&job, 0).await;
    let all = ["1 only_left open", "101 mismatch open", "102 duplicate open", "2 only_right open"];
    assert_eq!(shop.discrepancies().await, all);
    assert_eq!(
        (first.open, first.run.report.counts.matched, first.run.report.totals[0].right.to_string()),
        (4, 18, "218.00".into())
    );
    let mismatch = shop.discrepancy(101).await;
    let evidence = mismatch.evidence.get().unwrap();
    assert_eq!(
        (mismatch.stake.amount.unwrap().to_string(), &evidence.fields[..]),
        ("0.50".into(), &["amount".to_owned()][..])
    );
    assert_eq!(
        (evidence.left[0].values["amount"].as_deref(), evidence.right[0].line),
        (Some("10.50"), Some(2))
    );
    assert_eq!(shop.desk.run(first.run.id).await.unwrap().report.files[0].sha256.len(), 64);

    // Neither the same period again nor another one changes anything.
    assert_eq!(reconcile(&job, 0).await.run.report.changes, Changes::default());
    assert_eq!(reconcile(&job, 1).await.run.report.changes, Changes::default());
    assert_eq!(shop.discrepancies().await, all);

    shop.set_amount(101, "10.00").await;
    shop.db.run("DELETE FROM payments WHERE id = 1").await;
    reconcile(&job, 0).await;
    assert_eq!(
        shop.discrepancies().await,
        ["1 only_left resolved", "101 mismatch resolved", "102 duplicate open", "2 only_right open"]
    );
    shop.set_amount(101, "11.00").await;
    reconcile(&job, 0).await;
    assert_eq!(
        (shop.discrepancy(101).await.id, shop.timeline(101).await.as_str()),
        (mismatch.id, "found resolved reopened opened")
    );

    // No later run covers that day, so what is open in it is looked up.
    shop.set_amount(101, "10.00").await;
    reconcile(&job, 2).await;
    assert_eq!(shop.discrepancy(101).await.status, DiscrepancyStatus::Resolved);
    shop.check_tallies().await;
}

async fn a_row_past_the_cutoff_is_matched_in_the_next_period_and_never_raised(db: Db) {
    let shop = Merchant::new(db).await;
    let job = shop.reconciler(
        "cutoff = { field = 'paid_at' }\nbreaker = { share = 0.2 }",
        &(automatic(REFUND) + &automatic(BOOK)),
    );
    for payment in ["1 1.00 EUR 23:59", "2 2.00 EUR 23:58", "3 3.00 EUR 23:57"] {
        shop.pay(0, payment).await;
    }
    shop.pay(1, "4 4.00 EUR 00:00").await;
    shop.bill(0, &["4 4.00 EUR 23:59"]);
    shop.bill(1, &["1 1.00 EUR 00:00", "2 2.50 EUR 00:00"]);
    reconcile(&job, 0).await;
    shop.let_time_pass().await;
    job.work().await.unwrap();
    assert_eq!(
        shop.discrepancies().await,
        ["1 only_left waiting", "2 only_left waiting", "3 only_left waiting", "4 only_right waiting"]
    );

    for day in [1, 0, 1, 2] {
        reconcile(&job, day).await;
        assert_eq!(
            shop.discrepancies().await,
            ["1 only_left resolved", "2 mismatch open", "3 only_left open", "4 only_right resolved"]
        );
    }
    assert_eq!([shop.timeline(1).await, shop.timeline(4).await], ["found resolved"; 2]);
    assert_eq!(shop.compensations().await, ["3 refund done"]);

    // A corrected bill takes the match back.
    shop.bill(1, &["2 2.50 EUR 00:00"]);
    job.run("payments", Scope::date(DAYS[1])).await.unwrap();
    assert_eq!(shop.discrepancies().await[0], "1 only_left open");
    shop.check_tallies().await;
}

#[tokio::test]
async fn a_charge_that_comes_again_in_a_later_bill_is_neither_closed_nor_booked() {
    let shop = Merchant::on(Server::Postgres).await;
    let job = shop.reconciler("", &automatic(BOOK));
    shop.bill(1, &["101 10.00 EUR 08:00"]);
    for day in [0, 1, 2, 1] {
        reconcile(&job, day).await;
    }
    assert_eq!(shop.discrepancies().await, ["101 only_right open"]);
    assert!(shop.discrepancy(101).await.evidence.get().unwrap().elsewhere);
    assert_eq!(shop.compensations().await, ["101 book obsolete"]);

    shop.bill(2, &["101 10.00 EUR 08:00"]);
    reconcile(&job, 2).await;
    assert_eq!(shop.discrepancy(101).await.kind, Kind::Duplicate);
}

#[tokio::test]
async fn a_difference_that_ends_within_its_grace_is_never_raised() {
    let shop = Merchant::on(Server::Postgres).await;
    let job = shop.reconciler("grace = '1h'", &automatic(BOOK));
    shop.bill(0, &["1 1.00 EUR 10:00", "2 2.00 EUR 10:00"]);
    assert_eq!((reconcile(&job, 0).await.waiting, reconcile(&job, 0).await.waiting), (2, 2));
    shop.pay(0, "1 1.00 EUR 10:00").await;
    shop.let_time_pass().await;
    job.work().await.unwrap();
    assert_eq!(
        [shop.timeline(1).await, shop.timeline(2).await],
        ["found resolved", "found opened proposed done resolved"]
    );
}

#[tokio::test]
async fn a_row_that_was_on_one_side_and_is_deleted_closes_and_is_not_compensated() {
    let shop = Merchant::on(Server::Postgres).await;
    let job = shop.reconciler("", REFUND);
    shop.pay(0, "1 1.00 EUR 10:00").await;
    reconcile(&job, 0).await;
    shop.desk.approve(&approver("ada"), shop.compensation(1).await.id, None).await.unwrap();
    shop.db.run("DELETE FROM payments WHERE id = 1").await;
    job.work().await.unwrap();
    assert_eq!(
        [shop.discrepancies().await, shop.compensations().await],
        [["1 only_left resolved"], ["1 refund obsolete"]]
    );
    assert_eq!(shop.db.count("effects").await, 0);
}

#[tokio::test]
async fn a_failed_run_and_a_dry_run_change_nothing() {
    let shop = Merchant::on(Server::Postgres).await;
    let job = shop.reconciler("", &automatic(CORRECT));
    shop.pay(0, "1 1.00 EUR 10:00").await;
    reconcile(&job, 0).await;
    shop.db.run("DELETE FROM payments WHERE id = 1").await;
    shop.set_amount(101, "9.00").await;

    let dry =
        job.reconcile("payments", Scope { dry_run: true, ..Scope::date(DAYS[0]) }).await.unwrap().run.report;
    assert_eq!(
        (dry.changes.found, dry.changes.resolved, dry.changes.automatic, dry.preview.len()),
        (1, 1, 1, 2)
    );
    fs::write(shop.path(0), fs::read_to_string(shop.path(0)).unwrap() + "7,\"1.0").unwrap();
    assert!(matches!(job.reconcile("payments", Scope::date(DAYS[0])).await, Err(Error::Invalid(_))));

    assert_eq!(shop.discrepancies().await, ["1 only_left open"]);
    let runs = shop.desk.runs(None, None, 10).await.unwrap();
    assert_eq!(
        runs.iter().map(|run| run.status).collect::<Vec<_>>(),
        [RunStatus::Failed, RunStatus::Succeeded]
    );
    assert!(
        runs[0].error.as_ref().unwrap().contains("line 22") && shop.has_amount(101, "9.00").await,
        "{runs:?}"
    );
}

#[tokio::test]
async fn checking_one_key_touches_no_other() {
    let shop = Merchant::on(Server::Postgres).await;
    let job = shop.reconciler("", "");
    shop.pay(0, "1 1.00 EUR 10:00").await;
    shop.db.run("UPDATE payments SET amount = 1 WHERE id IN (101, 102)").await;
    reconcile(&job, 0).await;
    shop.db.run("UPDATE payments SET amount = 10 WHERE id IN (101, 102); UPDATE payments SET amount = 2 WHERE id IN (103, 104)").await;
    shop.db.run("DELETE FROM payments WHERE id = 1").await;
    // The last belongs to another day, whose bill this one is not.
    for (key, open) in [("0101", 0), ("103", 1), ("1", 0), ("201", 0)] {
        let outcome = job
            .reconcile("payments", Scope { key: Some(vec![key.into()]), ..Scope::date(DAYS[0]) })
            .await
            .unwrap();
        assert_eq!(outcome.open, open, "{key}");
    }
    assert_eq!(
        shop.discrepancies().await,
        ["1 only_left resolved", "101 mismatch resolved", "102 mismatch open", "103 mismatch open"]
    );
}

#[tokio::test]
async fn a_service_checks_a_record_of_any_period_between_two_tables() {
    use evenkeel_reconciler::{Feed, Job, Matching, Reconciler};
    let shop = Merchant::on(Server::Postgres).await;
    shop.db.create_table("ledger", "id BIGINT, amount NUMERIC, paid_at TIMESTAMP").await;
    shop.db.run("INSERT INTO ledger SELECT id, amount, paid_at FROM payments WHERE id <> 102").await;
    let feed = |table| {
        let query = format!(
            "SELECT id, amount FROM {table} WHERE paid_at >= $1::timestamp AND paid_at < $2::timestamp"
        );
        Feed::query(shop.db.url.parse().unwrap(), &query, ["period.start", "period.end"])
    };
    let job = Reconciler::new(&shop.db.app)
        .job("ledger", Job::new(feed("payments"), feed("ledger"), Matching::on(["id"])))
        .unwrap();
    assert_eq!(job.check("ledger", [101]).await.unwrap(), None);
    let missing = job.check("ledger", [102]).await.unwrap().unwrap();
    assert_eq!((missing.kind, missing.status), (Kind::OnlyLeft, DiscrepancyStatus::Waiting));
    shop.db.run("INSERT INTO ledger SELECT id, amount, paid_at FROM payments WHERE id = 102").await;
    assert_eq!(job.check("ledger", [102]).await.unwrap(), None);
}

#[tokio::test]
async fn keys_that_recur_have_a_discrepancy_for_each_period() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("keys_recur = true", "");
    (0..2).for_each(|day| shop.bill(day, &["1 5.00 EUR 10:00"]));
    shop.pay(2, "1 5.00 EUR 10:00").await;
    shop.bill(2, &["1 5.00 EUR 10:00"]);
    for day in [0, 1, 2, 0] {
        reconcile(&job, day).await;
    }
    assert_eq!(shop.discrepancies().await, ["1 only_right open"; 2]);
}

async fn lists_are_filtered_and_paged(db: Db) {
    let shop = Merchant::new(db).await;
    shop.db.run("UPDATE payments SET amount = 1 WHERE id BETWEEN 101 AND 107").await;
    shop.bill(0, &["1 1.00 USD 10:00", "2 1.00 EUR 10:00"]);
    reconcile(&shop.reconciler("", ""), 0).await;
    let (ada, id) = (person("Ada", Role::Operator), shop.discrepancy(103).await.id);
    shop.desk.assign(&ada, id, Some("Grace")).await.unwrap();
    shop.desk.comment(&ada, id, "asked the bank 'again' \u{1f4b8}").await.unwrap();
    shop.desk.ignore(&ada, shop.discrepancy(104).await.id, None, "a test payment").await.unwrap();
    assert_eq!(shop.timeline(103).await, "found assigned commented");

    for (filter, expected) in [
        ("", 9),
        ("job = 'payments'", 9),
        ("job = 'other'", 0),
        ("status = 'open'", 8),
        ("status = 'open'\nkind = 'mismatch'", 6),
        ("kind = 'only_right'\ncurrency = 'usd'", 1),
        ("assignee = 'grace'\nstatus = 'open'", 1),
        ("assignee = 'grace'\nkind = 'duplicate'", 0),
        ("key = '104'\nstatus = 'ignored'", 1),
        ("key = '104'\nstatus = 'open'", 0),
        ("period = '2026-03-01'\nsince = '2026-01-01T00:00Z'", 9),
        ("status = 'open'\nuntil = '2026-01-01T00:00Z'", 0),
    ] {
        let (parsed, mut ids) = (toml::from_str::<DiscrepancyFilter>(filter).unwrap(), Vec::new());
        while let page @ [_, ..] =
            &shop.desk.discrepancies(&parsed, ids.last().copied(), 4).await.unwrap()[..]
        {
            ids.extend(page.iter().map(|it| it.id));
        }
        assert!(ids.len() == expected && ids.is_sorted_by(|a, b| a > b), "{filter}: {ids:?}");
    }
}

async fn what_is_settled_is_removed_after_its_term(db: Db) {
    let shop = Merchant::new(db).await;
    let job = shop.reconciler("retention = '30d'", &automatic(CORRECT));
    shop.set_amount(101, "9.00").await;
    shop.pay(1, "1 1.00 EUR 10:00").await;
    for day in [0, 1, 1] {
        reconcile(&job, day).await;
    }
    for (table, column) in
        [("runs", "started_at"), ("discrepancies", "checked_at"), ("events", "at"), ("applied", "applied_at")]
    {
        shop.db.run(&format!("UPDATE evenkeel_{table} SET {column} = '2020-01-01 00:00:00'")).await;
    }
    reconcile(&job, 2).await;
    assert_eq!(shop.discrepancies().await, ["1 only_left open"]);
    let counts = [
        shop.db.count("evenkeel_runs").await,
        shop.db.count("evenkeel_events").await,
        shop.db.count("evenkeel_applied").await,
    ];
    assert_eq!(counts, [2, 0, 0]);

    // What was done in a forgotten period is unknown, so nothing there is automatic.
    shop.set_amount(101, "9.00").await;
    reconcile(&job, 0).await;
    assert_eq!(shop.compensations().await, ["101 correct proposed"]);
}
