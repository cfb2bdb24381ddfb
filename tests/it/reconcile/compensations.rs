//! Compensations take effect once, and only while their evidence holds.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use evenkeel_ops::User;
use evenkeel_outbox::Filter;
use evenkeel_reconciler::{
    CompensationStatus, Feed, Job, Kind, Matching, Reconciler, Remedy, Rule, Scope, Type,
};
use evenkeel_servers::Proxy;
use evenkeel_store::{Database, sql};
use evenkeel_tests::{Db, Server, until};
use futures_util::future::join_all;
use serde_json::json;

use super::*;

on_every_database!(racing_workers_apply_each_compensation_once, a_wrong_or_empty_bill_refunds_nobody);

async fn racing_workers_apply_each_compensation_once(db: Db) {
    let shop = Merchant::new(db).await;
    let rules = [REFUND, CORRECT, BOOK].map(automatic).concat();
    let rows = (1..=60)
        .map(|id| format!("({id}, '1.00', 'EUR', '{} 10:00:00')", DAYS[0]))
        .collect::<Vec<_>>()
        .join(", ");
    shop.db.run(&format!("INSERT INTO payments (id, amount, currency, paid_at) VALUES {rows}")).await;
    shop.set_amount(101, "9.00").await;
    shop.bill(0, &["70 7.00 EUR 10:00"]);
    let workers = [(); 4].map(|()| shop.reconciler("breaker = false", &rules));
    for day in [1, 0] {
        workers[0].run("payments", Scope::date(DAYS[day])).await.unwrap();
    }
    until("all are done", async || {
        join_all(workers.iter().map(Reconciler::work))
            .await
            .into_iter()
            .for_each(|worked| _ = worked.unwrap());
        shop.db.count("evenkeel_compensations WHERE status = 'done'").await == 62
    })
    .await;

    // The refunded still differ, and are not refunded again.
    reconcile(&workers[0], 0).await;
    shop.db.expect_effects(1..=60).await;
    assert_eq!(shop.db.number("SELECT count(*) FROM payments WHERE repairs = 1").await, 2);
    assert_eq!(
        (
            shop.db.count("evenkeel_compensations").await,
            shop.db.count("evenkeel_discrepancies WHERE status = 'open'").await
        ),
        (62, 60)
    );
    shop.check_tallies().await;
}

async fn a_wrong_or_empty_bill_refunds_nobody(db: Db) {
    let shop = Merchant::new(db).await;
    let job = shop.reconciler("", &automatic(REFUND));
    shop.bill_of_only(0, &[]);
    std::fs::copy(shop.path(2), shop.path(1)).unwrap();
    for (day, reason) in
        [(0, "the right side is empty"), (1, "40 of 40 keys differ"), (0, "the right side is empty")]
    {
        assert_eq!(reconcile(&job, day).await.run.report.breaker.as_deref(), Some(reason));
    }
    job.reconcile("payments", Scope { key: Some(vec!["101".into()]), ..Scope::date(DAYS[0]) }).await.unwrap();
    assert_eq!(shop.db.count("evenkeel_compensations WHERE status = 'proposed' AND needed = 1").await, 40);

    (0..2).for_each(|day| shop.bill(day, &[]));
    reconcile(&job, 0).await;
    reconcile(&job, 1).await;
    assert_eq!(
        [
            shop.db.count("evenkeel_compensations WHERE status <> 'obsolete'").await,
            shop.db.count("effects").await
        ],
        [0, 0]
    );
    assert_eq!(shop.db.count("evenkeel_discrepancies WHERE status <> 'resolved'").await, 0);
    shop.check_tallies().await;
}

#[tokio::test]
async fn the_breaker_counts_keys_and_money_and_outlasts_the_grace_period() {
    let shop = Merchant::on(Server::Postgres).await;
    for (day, payments) in
        [["1 1.00", "2 1.00", "3 1.00"], ["4 60000.00", "5 60000.00", "6 1.00"]].iter().enumerate()
    {
        for payment in payments {
            shop.pay(day, &format!("{payment} EUR 10:00")).await;
        }
    }
    shop.bill_of_only(2, &[]);
    let jobs = ["breaker = { count = 2, share = 0.2 }", "breaker = { share = 0.2 }", "grace = '1h'"]
        .map(|settings| shop.reconciler(settings, &automatic(REFUND)));
    for (day, reason) in ["more than 2 keys differ", "120001.00 EUR is at stake", "the right side is empty"]
        .into_iter()
        .enumerate()
    {
        assert_eq!(reconcile(&jobs[day], day).await.run.report.breaker.as_deref(), Some(reason));
    }
    shop.let_time_pass().await;
    jobs[2].work().await.unwrap();
    assert_eq!(
        [
            shop.db.count("evenkeel_compensations WHERE status = 'proposed'").await,
            shop.db.count("effects").await
        ],
        [26, 0]
    );
}

/// The worker is killed after its SQL has committed on another database, and before it could record that.
#[tokio::test(flavor = "multi_thread")]
async fn sql_on_another_database_takes_effect_once_through_a_kill() {
    for server in [Server::Postgres, Server::MySql] {
        let (ours, theirs) = (Db::new(Server::Postgres).await, Merchant::on(server).await);
        theirs.pay(0, "1 1.00 EUR 10:00").await;
        // The statement waits for the row that the test holds.
        let slow = REFUND.replace(
            "VALUES ($1, $2::bigint)",
            "SELECT $1, id FROM payments WHERE id = $2::bigint FOR UPDATE",
        );
        let config = theirs.config("", &automatic(&slow));
        let (mut on_theirs, mut on_ours) = (
            theirs.db.admin.for_handlers(Duration::from_secs(90)).session().await.unwrap(),
            ours.admin.for_handlers(Duration::from_secs(90)).session().await.unwrap(),
        );
        let mut row = on_theirs.begin().await.unwrap();
        sql("SELECT 1 FROM payments WHERE id = 1 FOR UPDATE").rows(&mut row).await.unwrap();

        let next_day =
            ours.command(&format!("reconcile payments --date {}", DAYS[1]), &config).output().await;
        assert!(next_day.unwrap().status.success());
        let mut worker = ours.spawn(&format!("reconcile payments --date {}", DAYS[0]), &config);
        until("it runs", async || ours.count("evenkeel_compensations WHERE status = 'running'").await == 1)
            .await;
        let mut job = on_ours.begin().await.unwrap();
        sql("SELECT 1 FROM evenkeel_jobs FOR UPDATE").rows(&mut job).await.unwrap();
        row.rollback().await.unwrap();
        until("it has committed", async || theirs.db.count("effects").await == 1).await;
        worker.kill().await;
        job.rollback().await.unwrap();
        assert_eq!(ours.count("evenkeel_compensations WHERE status = 'running'").await, 1);

        ours.run("UPDATE evenkeel_due SET claimed_until = NULL").await;
        assert!(ours.command("compensations run", &config).output().await.unwrap().status.success());
        assert_eq!(
            [
                ours.count("evenkeel_compensations WHERE status = 'done'").await,
                theirs.db.count("effects").await
            ],
            [1, 1]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_changes_after_the_last_look_is_not_overwritten() {
    for server in [Server::Postgres, Server::MySql] {
        let shop = Merchant::on(server).await;
        let job = shop.reconciler("", CORRECT);
        shop.set_amount(101, "11.00").await;
        reconcile(&job, 0).await;
        shop.desk.approve(&approver("ada"), shop.compensation(101).await.id, None).await.unwrap();

        let mut session = shop.db.admin.for_handlers(Duration::from_secs(90)).session().await.unwrap();
        let mut unseen = session.begin().await.unwrap();
        sql("UPDATE payments SET amount = 12 WHERE id = 101").execute(&mut unseen).await.unwrap();
        let commit_late = async {
            until("it runs", async || shop.compensation(101).await.status == CompensationStatus::Running)
                .await;
            unseen.commit().await.unwrap();
        };
        tokio::join!(job.work(), commit_late).0.unwrap();
        assert!(shop.has_amount(101, "12.00").await);
        assert_eq!(shop.compensations().await, ["101 correct obsolete", "101 correct proposed"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn compensations_that_share_a_last_look_each_get_their_own_answer() {
    for server in [Server::Postgres, Server::MySql] {
        let shop = Merchant::on(server).await;
        let job = shop.reconciler("breaker = false", &automatic(CORRECT));
        shop.db.run("UPDATE payments SET amount = 11 WHERE id <= 108").await;
        job.run("payments", Scope::date(DAYS[0])).await.unwrap();

        // All eight wait for this transaction, which changes the odd ones.
        let mut session = shop.db.admin.for_handlers(Duration::from_secs(90)).session().await.unwrap();
        let mut unseen = session.begin().await.unwrap();
        sql("UPDATE payments SET amount = 11 + id % 2 WHERE id <= 108").execute(&mut unseen).await.unwrap();
        let commit_late = async {
            until("they run", async || {
                shop.db.count("evenkeel_compensations WHERE status = 'running'").await == 8
            })
            .await;
            unseen.commit().await.unwrap();
        };
        tokio::join!(job.work(), commit_late).0.unwrap();
        assert_eq!(
            shop.db
                .count("payments WHERE id <= 108 AND amount = 10 + id % 2 * 2 AND repairs = 1 - id % 2")
                .await,
            8
        );
    }
}

#[tokio::test]
async fn sql_that_changes_other_rows_than_expected_is_rolled_back_and_parked() {
    let shop = Merchant::on(Server::Postgres).await;
    let job = shop.reconciler("", &automatic(&CORRECT.replace("id = $2", "id >= $2")));
    shop.set_amount(319, "11.00").await;
    reconcile(&job, 2).await;
    let parked = shop.compensation(319).await;
    assert!(parked.status == CompensationStatus::Failed && parked.error.unwrap().contains("changed 2 rows"));
    assert_eq!(shop.db.count("payments WHERE repairs > 0").await, 0);

    shop.db.run("DELETE FROM payments WHERE id = 320").await;
    shop.desk.retry(&User::shell(), parked.id).await.unwrap();
    job.work().await.unwrap();
    assert_eq!(shop.timeline(319).await, "found proposed parked retried done resolved");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_of_the_target_uses_up_no_attempts() {
    let shop = Merchant::on(Server::Postgres).await;
    let proxy = Proxy::start(shop.db.port()).unwrap();
    let config = shop
        .config("", &format!("{}max_attempts = 2\n", automatic(CORRECT)))
        .replace(&shop.db.url, &shop.db.url_through(proxy.port()));
    let job = shop.reconciler_from(&config).unwrap();
    shop.set_amount(101, "11.00").await;
    job.run("payments", Scope::date(DAYS[0])).await.unwrap();
    proxy.refuse(true);
    proxy.cut();
    for _ in 0..4 {
        shop.let_time_pass().await;
        job.work().await.unwrap_err();
    }
    proxy.refuse(false);
    shop.let_time_pass().await;
    job.work().await.unwrap();
    assert!(shop.has_amount(101, "10.00").await && shop.compensation(101).await.attempts == 1);
}

#[tokio::test]
async fn a_target_without_the_guard_says_so_and_migrate_gives_it_one() {
    let (ours, theirs) = (Db::new(Server::Sqlite).await, Merchant::on(Server::Postgres).await);
    theirs.db.run("DROP TABLE evenkeel_applied").await;
    theirs.set_amount(101, "11.00").await;
    let config = theirs.config("", &automatic(CORRECT)).replace(&theirs.db.url, &theirs.db.admin_url);
    let run = async |line: &str| {
        assert!(ours.command(line, &config).output().await.unwrap().status.success(), "{line}")
    };
    run(&format!("reconcile payments --date {}", DAYS[0])).await;
    assert!(
        ours.json("compensations list").await[0]["error"]
            .as_str()
            .unwrap()
            .contains("run `evenkeel migrate`")
    );
    run("migrate").await;
    ours.run("UPDATE evenkeel_due SET due_at = '2020-01-01 00:00:00'").await;
    run("compensations run").await;
    assert!(theirs.has_amount(101, "10.00").await);
}

#[tokio::test]
async fn a_call_keeps_its_idempotency_key_backs_off_and_parks() {
    let (shop, provider) = (Merchant::on(Server::Postgres).await, Endpoint::start().await);
    let rule = format!(
        "[[rule]]\nname = 'refund'\nwhen = 'duplicate'\napprovals = 0\nmax_attempts = 3\nsettles = true\n\
         http = {{ url = '{}/charges/{{key.id}}/refund?token=hunter2&in={{currency}}', headers = {{ Authorization = 'hunter2' }}, body = {{ amount = '{{stake}}' }} }}\n",
        provider.url
    );
    let job = shop.reconciler("", &rule);
    shop.bill(0, &["101 10.00 EUR 12:00"]);
    provider.will_answer(&[503, 429, 500, 302]);
    reconcile(&job, 0).await;
    until("it is parked", async || {
        job.work().await.unwrap().parked > 0
            || shop.compensation(101).await.status == CompensationStatus::Failed
    })
    .await;
    let parked = shop.compensation(101).await;
    assert_eq!((parked.attempts, provider.calls().len()), (3, 3));
    assert!(!serde_json::to_string(&parked).unwrap().contains("hunter2"));

    for status in [CompensationStatus::Failed, CompensationStatus::Done] {
        shop.desk.retry(&User::shell(), parked.id).await.unwrap();
        job.work().await.unwrap();
        assert_eq!(shop.compensation(101).await.status, status);
    }
    reconcile(&job, 0).await;
    assert_eq!(
        (provider.calls().len(), shop.discrepancies().await),
        (5, vec!["101 duplicate resolved".into()])
    );
    for call in provider.calls() {
        assert_eq!(
            (call.uri.as_str(), call.body),
            ("/charges/101/refund?token=hunter2&in=EUR", json!({ "amount": "10.00" }))
        );
        assert_eq!(
            [&call.headers["idempotency-key"], &call.headers["authorization"]],
            [&parked.idempotency_key, "hunter2"]
        );
    }

    // The double charge vanishes from a wrong bill, and comes back with the right one.
    for more in [&[][..], &["101 10.00 EUR 12:00"]] {
        shop.bill(0, more);
        reconcile(&job, 0).await;
    }
    assert_eq!(shop.compensations().await, ["101 refund done", "101 refund proposed"]);
}

#[tokio::test]
async fn conditions_choose_the_rule_and_a_message_is_enqueued_once() {
    let shop = Merchant::on(Server::Postgres).await;
    let small = "[[rule]]\nname = 'small'\nwhen = 'only_left'\nwhere = \"stake < 5 and left.currency = 'EUR'\"\napprovals = 0\npublish = 'refunds'\n";
    let job = shop.reconciler("breaker = false", &format!("{small}{REFUND}{}", automatic(CORRECT)));
    for payment in ["1 4.99 EUR 10:00", "2 5.00 EUR 10:00", "3 1.00 USD 10:00", "4 1.00 USD 10:00"] {
        shop.pay(0, payment).await;
    }
    shop.bill(0, &["4 0.90 EUR 10:00"]);
    for day in [0, 1, 0] {
        reconcile(&job, day).await;
    }
    assert_eq!(shop.compensations().await, ["1 small done", "2 refund proposed", "3 refund proposed"]);
    let [message] = &shop.db.messages().list(&Filter::default(), None, 10).await.unwrap()[..] else {
        panic!("not one message")
    };
    assert_eq!(
        (message.id.to_string(), message.key.as_deref()),
        (shop.compensation(1).await.idempotency_key, Some("1"))
    );
    let contents = shop.db.messages().contents(message).await.unwrap();
    let payload: serde_json::Value =
        serde_json::from_slice(contents.iter().next().unwrap().payload.unwrap()).unwrap();
    assert_eq!(
        [&payload["key"]["id"], &payload["left"]["amount"], &payload["kind"]],
        ["1", "4.99", "only_left"]
    );
}

#[tokio::test]
async fn a_function_that_panics_is_called_again_with_the_same_key() {
    let (shop, keys) = (Merchant::on(Server::Sqlite).await, Arc::new(Mutex::new(Vec::new())));
    let (database, seen) = (shop.db.admin.clone(), keys.clone());
    let remove = Remedy::function(move |repair| {
        let (database, seen): (Database, _) = (database.clone(), seen.clone());
        async move {
            seen.lock().unwrap().push(repair.idempotency_key);
            assert!(seen.lock().unwrap().len() > 1, "the function's own bug");
            let id = repair.discrepancy.key.get()?["id"].clone();
            sql("DELETE FROM payments WHERE id = $1")
                .bind(id)
                .execute(&mut database.session().await?)
                .await?;
            Ok(())
        }
    });
    shop.db.run("DELETE FROM payments WHERE id > 200").await;
    shop.pay(0, "1 1.00 EUR 10:00").await;
    let sides =
        (Feed::table(shop.db.url.parse().unwrap(), "payments"), Feed::file(shop.path(0).to_str().unwrap()));
    let job =
        Job::new(sides.0, sides.1, Matching::on(["id"]).field("amount", Type::Decimal)).grace(Duration::ZERO);
    let job = Reconciler::new(&shop.db.app)
        .job("payments", job.rule(Rule::new("remove", Kind::OnlyLeft, remove).approvals(0)))
        .unwrap();
    job.run("payments", Scope::default()).await.unwrap();
    until("it is resolved", async || job.work().await.unwrap().resolved == 1).await;
    let key = shop.compensation(1).await.idempotency_key;
    assert_eq!(*keys.lock().unwrap(), vec![key; 2]);
}

#[tokio::test]
async fn a_rule_that_cannot_work_is_refused_with_its_cause() {
    let shop = Merchant::on(Server::Sqlite).await;
    for (rule, cause) in [
        (CORRECT.replace("'mismatch'", "'missmatch'"), "is not one of only_left"),
        (CORRECT.replace("right.amount", "rigth.amount"), "is not one of key.id, left.FIELD"),
        (CORRECT.replace("on = 'left'", "on = 'right'"), "name a side with a `database`"),
        (CORRECT.replace("['amount']", "['amuont']"), "must be a compared field"),
        (BOOK.replace("right.amount", "left.amount"), "is for keys that the left side lacks"),
        (format!("{CORRECT}publish = 'refunds'"), "exactly one of"),
        (format!("{CORRECT}{CORRECT}"), "the same name"),
        (format!("{CORRECT}approvals = -1"), "a number of people"),
        (
            "[[rule]]\nname = 'x'\nwhen = 'only_left'\nhttp = 'https://{left.host}/refund'".into(),
            "must not choose the host",
        ),
    ] {
        let refusal = shop.reconciler_from(&shop.config("", &rule)).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
