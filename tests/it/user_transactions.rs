//! Users' code cannot commit the transaction that it runs in. What a server cannot refuse or undo is left to a person.

use evenkeel_consumer::{Consumer, DeadLetterFilter, Local};
use evenkeel_coordinator::{Branch, Coordinator, Failure, Guard, Outcome};
use evenkeel_ops::Role;
use evenkeel_outbox::Relay;
use evenkeel_reconciler::{Compensation, CompensationStatus};
use evenkeel_store::{Backend, Dialect, Error, Link, sql};
use evenkeel_tests::{Db, Server, until};

use crate::{
    reconcile::{Merchant, person, reconcile},
    rig::{Broker, Rig, record},
};

on_every_database!(
    a_compensation_that_commits_has_no_effect,
    a_handler_that_commits_has_no_effect_and_holds_up_no_other,
    guarded_work_that_commits_has_no_effect,
    nested_transactions_work_each_time_that_a_connection_is_reused,
    what_follows_a_handlers_rollback_never_takes_effect_twice,
);

const INSERT: &str = "INSERT INTO effects (k, n) VALUES ('work', 1)";

/// Creates `refund(id)`, which records an effect and then does `rest`.
async fn create_refund(db: &Db, rest: &str) {
    let body = format!("BEGIN INSERT INTO effects (k, n) VALUES (id, 1); {rest}; END");
    let create = match db.dialect() {
        Dialect::Postgres => format!("CREATE PROCEDURE refund(id text) LANGUAGE plpgsql AS $$ {body} $$"),
        _ => format!("CREATE PROCEDURE refund(id TEXT) {body}"),
    };
    db.run(&create).await;
    db.run(&format!("GRANT EXECUTE ON PROCEDURE refund TO {}", db.name)).await;
}

/// A database whose `effects` no rollback undoes.
async fn with_myisam(server: Server) -> Db {
    let db = Db::new(server).await;
    db.run("ALTER TABLE effects ENGINE = MyISAM").await;
    db
}

/// Has a compensation run this statement for as long as it is tried, after a person has approved it.
async fn compensate(shop: &Merchant, statement: &str, settings: &str) -> Compensation {
    let rule = format!(
        "[[rule]]\nname = 'refund'\nwhen = 'mismatch'\nsql = '{statement}'\nargs = ['key.id']\nmax_attempts = 2\n{settings}"
    );
    let reconciler = shop.reconciler("", &rule);
    shop.set_amount(101, "12.00").await;
    reconcile(&reconciler, 0).await;
    let approver = person("approver", Role::Approver);
    shop.desk.approve(&approver, shop.compensation(101).await.id, None).await.unwrap();
    for _ in 0..3 {
        shop.let_time_pass().await;
        reconciler.work().await.unwrap();
    }
    shop.compensation(101).await
}

async fn a_compensation_that_commits_has_no_effect(db: Db) {
    let shop = Merchant::new(db).await;
    let statement = if shop.db.dialect() == Dialect::Sqlite {
        "INSERT INTO effects (k, n) VALUES ($1, 1); COMMIT"
    } else {
        create_refund(&shop.db, "COMMIT").await;
        "CALL refund($1)"
    };
    let failed = compensate(&shop, statement, "").await;
    assert_eq!(shop.db.effects().await, []);
    assert_eq!((failed.status, failed.unconfirmed), (CompensationStatus::Failed, false));
    assert!(failed.error.as_ref().unwrap().contains("must not commit"), "{failed:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_procedure_that_swallows_the_refusal_of_its_commit_is_not_taken_for_done() {
    for server in [Server::MySql, Server::MariaDb] {
        for refused in ["START TRANSACTION", "TRUNCATE payments"] {
            let shop = Merchant::on(server).await;
            let body = format!(
                "DECLARE EXIT HANDLER FOR SQLEXCEPTION SELECT 'failed'; {refused}; INSERT INTO effects (n) VALUES (1)"
            );
            let grant = format!("GRANT EXECUTE ON PROCEDURE refund TO {}", shop.db.name);
            shop.db.run(&format!("CREATE PROCEDURE refund(id TEXT) BEGIN {body}; END; {grant}")).await;
            let failed = compensate(&shop, "/* refund */ call refund($1)", "expect_rows = 'any'").await;
            assert_eq!(failed.status, CompensationStatus::Failed, "{refused}");
            assert!(failed.error.as_ref().unwrap().contains("must not commit"), "{failed:?}");

            shop.db.enqueue_numbers("orders", 0..1, 1).await;
            let (topics, args) = (["orders".into()], ["id".into()]);
            let consumer =
                Consumer::sql(shop.db.app.clone(), "billing", &topics, "CALL refund(?)", &args).unwrap();
            Relay::new(&shop.db.app).drain(&mut Local::new().consumer(consumer).unwrap()).await.unwrap();
            assert_eq!(shop.db.json("dead-letters list").await.len(), 1, "{refused}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_temporary_table_works_or_is_refused_with_the_setting_that_allows_it() {
    for (server, effects) in [(Server::MySql, 0), (Server::MariaDb, 1)] {
        let shop = Merchant::on(server).await;
        create_refund(&shop.db, "CREATE TEMPORARY TABLE sums (n INT); DROP TEMPORARY TABLE sums").await;
        let ended = compensate(&shop, "CALL refund($1)", "expect_rows = 'any'").await;
        assert_eq!(shop.db.count("effects").await, effects, "{ended:?}");
        assert_eq!(ended.error.is_some_and(|error| error.contains("xa_detach_on_prepare")), effects == 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_doctor_names_a_table_that_cannot_roll_back() {
    for server in [Server::MySql, Server::MariaDb] {
        let db = with_myisam(server).await;
        let report = db.command("doctor", "").output().await.unwrap().stdout;
        assert!(String::from_utf8(report).unwrap().contains("the table effects cannot roll back"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compensation_that_cannot_be_rolled_back_is_not_said_to_be_and_not_repeated() {
    let cases =
        [("SIGNAL SQLSTATE '45000'", ""), ("DO 0", "expect_rows = 5"), ("DO SLEEP(3)", "timeout = '2s'")];
    for server in [Server::MySql, Server::MariaDb] {
        for (rest, settings) in cases {
            let shop = Merchant::new(with_myisam(server).await).await;
            create_refund(&shop.db, rest).await;
            let failed = compensate(&shop, "CALL refund($1)", settings).await;
            assert_eq!(shop.db.count("effects").await, 1, "{rest}");
            assert_eq!((failed.status, failed.unconfirmed), (CompensationStatus::Failed, true), "{rest}");
            assert!(failed.error.as_ref().unwrap().contains("may have taken effect"), "{failed:?}");
        }
    }
}

async fn a_handler_that_commits_has_no_effect_and_holds_up_no_other(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    let act = |n| if n == 5 { "SELECT 1; COMMIT" } else { "" };
    rig.db.enqueue((0..60).map(|n| rig.message(&n.to_string(), n, act(n)))).await;
    rig.start();
    rig.db.expect_effects((0..60).filter(|n| *n != 5)).await;
    let error = rig.until_parked(1).await.remove(0).error.unwrap();
    assert!(error.contains("must not commit"), "{error}");
}

async fn what_follows_a_handlers_rollback_never_takes_effect_twice(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    rig.db.enqueue([rig.message("k", 0, &format!("ROLLBACK; {INSERT}"))]).await;
    rig.start();
    let error = rig.until_parked(1).await.remove(0).error.unwrap();
    // Only PostgreSQL cannot be made to refuse it.
    let escapes = rig.db.dialect() == Dialect::Postgres;
    assert_eq!(rig.db.count("effects").await, i64::from(escapes));
    assert_eq!(error.contains("may have taken effect"), escapes, "{error}");
}

/// Discards what is parked, as often as it takes for nothing to wait, and gives the errors.
async fn discard_all(rig: &Rig) -> Vec<String> {
    let mut errors = Vec::new();
    until("nothing waits", async || {
        for letter in rig.dead_letters().list(&DeadLetterFilter::default(), None, 100).await.unwrap() {
            rig.db.json(&format!("dead-letters discard {}", letter.id)).await;
            errors.extend(letter.error);
        }
        rig.db.count("evenkeel_messages WHERE status <> 'published'").await == 0
            && rig.db.count("evenkeel_held WHERE state <> 'discarded'").await == 0
    })
    .await;
    errors
}

#[tokio::test(flavor = "multi_thread")]
async fn no_message_of_a_batch_that_cannot_be_rolled_back_runs_again_unasked() {
    for (server, behind_a_dead_letter) in [
        (Server::Postgres, false),
        (Server::Postgres, true),
        (Server::MySql, false),
        (Server::MySql, true),
        (Server::MariaDb, false),
    ] {
        let (db, culprit) = match server {
            Server::Postgres => (Db::new(server).await, "ROLLBACK"),
            _ => (with_myisam(server).await, "fail"),
        };
        let mut rig = Rig::over(db, Broker::Local).await;
        let first = if behind_a_dead_letter { "give up" } else { "" };
        let acts = [first, "", "", culprit, "", ""];
        rig.db.enqueue((0..).zip(acts).map(|(n, act)| rig.message("k", n, act))).await;
        rig.start();
        let errors = discard_all(&rig).await;
        let calls: Vec<_> = (0..6).map(|n| rig.script.calls_of(n).len()).collect();
        assert_eq!(calls, [1; 6], "{server:?}: {errors:#?}");
        assert!(errors.last().unwrap().contains("may have taken effect"), "{errors:#?}");
    }
}

/// Calls a participant whose work is this script.
async fn call(db: &Db, op: &str, script: &str) -> Outcome {
    async fn on<DB: Backend>(db: &Db, branch: &Branch, script: &str) -> Outcome {
        let guard = Guard::new(&sqlx::Pool::<DB>::connect_lazy(&db.url).unwrap());
        let work = async |tx: &mut DB::Connection| {
            let ran = sql(script).verbatim().script(&mut Link::borrowed(DB::erase(tx), None)).await;
            ran.map_err(Failure::refused)
        };
        guard.run(branch, work).await
    }
    let branch = Branch::from_query(&format!("gid=g&trans_type=saga&branch_id=01&op={op}")).unwrap();
    match db.dialect() {
        Dialect::Postgres => on::<sqlx::Postgres>(db, &branch, script).await,
        Dialect::MySql => on::<sqlx::MySql>(db, &branch, script).await,
        Dialect::Sqlite => on::<sqlx::Sqlite>(db, &branch, script).await,
    }
}

async fn nested_transactions_work_each_time_that_a_connection_is_reused(db: Db) {
    async fn on<DB: Backend>(db: &Db) {
        let guard = Guard::new(&sqlx::Pool::<DB>::connect_lazy(&db.url).unwrap());
        for n in 0..4 {
            let branch =
                Branch::from_query(&format!("gid={n}&trans_type=saga&branch_id=01&op=action")).unwrap();
            let work = async |tx: &mut DB::Connection| {
                let mut kept = sqlx::Connection::begin(&mut *tx).await?;
                record(DB::erase(&mut kept), None, n).await.unwrap();
                kept.commit().await?;
                let mut dropped = sqlx::Connection::begin(tx).await?;
                record(DB::erase(&mut dropped), None, 100).await.unwrap();
                if n == 1 { Err(Failure::refused("no")) } else { Ok(()) }
            };
            assert_eq!(guard.run(&branch, work).await.is_ok(), n != 1);
        }
    }
    match db.dialect() {
        Dialect::Postgres => on::<sqlx::Postgres>(&db).await,
        Dialect::MySql => on::<sqlx::MySql>(&db).await,
        Dialect::Sqlite => on::<sqlx::Sqlite>(&db).await,
    }
    db.expect_effects([0, 2, 3]).await;
}

async fn guarded_work_that_commits_has_no_effect(db: Db) {
    let failure = call(&db, "action", &format!("{INSERT}; COMMIT; SELECT missing")).await.unwrap_err();
    assert_eq!(db.effects().await, []);
    assert!(failure.to_string().contains("must not commit"), "{failure}");
}

#[tokio::test(flavor = "multi_thread")]
async fn guarded_work_that_cannot_be_rolled_back_is_neither_refused_nor_repeated() {
    let cases = [
        (Db::new(Server::Postgres).await, format!("ROLLBACK; {INSERT}")),
        (Db::new(Server::Postgres).await, format!("ROLLBACK; {INSERT}; COMMIT; BEGIN; SELECT missing")),
        (with_myisam(Server::MySql).await, format!("{INSERT}; SELECT missing")),
        (with_myisam(Server::MariaDb).await, format!("{INSERT}; SELECT missing")),
    ];
    for (db, script) in cases {
        for op in ["action", "action", "compensate"] {
            let outcome = call(&db, op, &script).await;
            let is_in_doubt =
                matches!(&outcome, Err(Failure::Unknown(why)) if why.contains("may have taken effect"));
            assert!(is_in_doubt, "{script}: {op}: {outcome:?}");
        }
        assert_eq!(db.count("effects").await, 1);
    }
}

/// MySQL rolls a deadlock's victim back by itself.
#[tokio::test(flavor = "multi_thread")]
async fn a_deadlock_does_not_hide_what_cannot_be_rolled_back() {
    for server in [Server::MySql, Server::MariaDb] {
        let db = with_myisam(server).await;
        db.create_table("stock", "id BIGINT PRIMARY KEY, n BIGINT").await;
        let rows: Vec<_> = (1..=50).map(|id| format!("({id}, 0)")).collect();
        db.run(&format!("INSERT INTO stock VALUES {}", rows.join(", "))).await;
        db.run("CREATE TABLE notes (n INT) ENGINE = MyISAM").await;
        // The victim is the one that has done less, of those that have written to such a table.
        let mut session = db.admin.session().await.unwrap();
        let mut rival = session.begin().await.unwrap();
        sql("INSERT INTO notes VALUES (1); UPDATE stock SET n = 1 WHERE id > 1")
            .script(&mut rival)
            .await
            .unwrap();
        let script =
            format!("UPDATE stock SET n = 2 WHERE id = 1; {INSERT}; UPDATE stock SET n = 2 WHERE id = 2");
        let close_the_circle = async {
            until("it has its first lock", async || db.count("effects").await == 1).await;
            sql("UPDATE stock SET n = 1 WHERE id = 1").script(&mut rival).await.unwrap();
        };
        let (outcome, ()) = tokio::join!(call(&db, "action", &script), close_the_circle);
        rival.rollback().await.unwrap();
        let failure = outcome.unwrap_err().to_string();
        assert!(
            failure.contains("Deadlock") && failure.contains("may have taken effect"),
            "{server:?}: {failure}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_branch_of_a_two_phase_commit_cannot_commit_alone() {
    let (east, west) = tokio::join!(Db::with_prepared_transactions(), Db::with_prepared_transactions());
    let coordinator = Coordinator::new(&east.app, "test").unwrap();
    let coordinator = coordinator.database("east", &east.app).unwrap().database("west", &west.app).unwrap();
    for end in ["COMMIT", "ROLLBACK"] {
        let transfer = coordinator.two_phase(["east", "west"]).run(async |on| {
            for (name, script) in [("east", INSERT.to_owned()), ("west", format!("{INSERT}; {end}"))] {
                let connection = on.database::<sqlx::Postgres>(name)?;
                sqlx::raw_sql(sqlx::AssertSqlSafe(script)).execute(connection).await?;
            }
            Ok::<_, Error>(())
        });
        let outcome = transfer.await;
        assert_eq!([east.count("effects").await, west.count("effects").await], [0, 0], "{end}");
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("on west the code ended evenkeel's transaction"), "{error}");
    }
}
