//! The commands of reconciliation.

use std::process::Stdio;

use evenkeel_tests::{Db, Server};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::*;

pub(crate) const PASSWORD: &str = "a long passphrase";

/// Adds a user by command, and gives their token.
pub(crate) async fn add_user(db: &Db, name: &str, role: &str) -> String {
    let mut add = db.command(&format!("users add {name} --role {role} --password-stdin"), "");
    let mut add = add.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    add.stdin.take().unwrap().write_all(format!("{PASSWORD}\n").as_bytes()).await.unwrap();
    assert!(add.wait().await.unwrap().success());
    let token = db.command(&format!("users token {name}"), "").output().await.unwrap().stdout;
    String::from_utf8(token).unwrap().strip_suffix('\n').unwrap().into()
}

#[tokio::test]
async fn cron_finds_a_person_approves_and_the_next_command_repairs() {
    let shop = Merchant::on(Server::Postgres).await;
    let (db, config) = (&shop.db, shop.config("", CORRECT));
    let run = async |line: &str, token: &str| {
        let output = db.command(line, &config).env("EVENKEEL_TOKEN", token).output().await.unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    let expect = async |line: &str, token: &str, status, text: &str| {
        let (ended, said) = run(line, token).await;
        assert!(
            ended == status && said.contains(text) && !said.contains("hunter2"),
            "{line}: {ended}: {said}"
        );
    };
    let (ada, vic) = (add_user(db, "ada", "approver").await, add_user(db, "vic", "viewer").await);
    shop.set_amount(101, "11.00").await;
    shop.pay(0, "1 1.00 EUR 10:00").await;

    let day = format!("reconcile payments --date {}", DAYS[0]);
    expect(&format!("{day} --dry-run"), "", 0, "1 approval").await;
    assert_eq!(db.json("runs list").await, [] as [Value; 0]);
    expect(&format!("{day} --fail-on-open"), "", 1, "2 open, 0 waiting").await;
    expect("reconcile payments", "", 75, "is not due until").await;
    expect("reconcile payments --date 2026-01-01", "", 2, "was due by").await;
    expect("reconcile payments --date 01/02/2026", "", 2, "write it like 2027-01-31").await;
    expect("reconcile paymnets", "", 2, "there are payments").await;

    let found = &db.json("discrepancies list --job payments --status open --kind mismatch").await[0];
    assert_eq!(
        [&found["key"], &found["job"], &found["status"]],
        [&json!({ "id": "101" }), &json!("payments"), &json!("open")]
    );
    expect(&format!("discrepancies show {}", found["id"]), "", 0, "* amount").await;
    let id = &db.json("compensations list --status proposed").await[0]["id"];
    expect(&format!("compensations show {id}"), "", 0, "right.amount = 10.00").await;
    let approve = format!("compensations approve {id}");
    expect(&approve, "", 2, "set EVENKEEL_TOKEN").await;
    expect(&approve, "ek_guess", 2, "nobody's token").await;
    expect(&approve, &vic, 2, "needs the role approver").await;
    expect(&approve, &ada, 0, "is approved").await;
    assert!(shop.has_amount(101, "11.00").await);
    expect("compensations run", "", 0, "1 done").await;

    let other = &db.json("discrepancies list --status open").await[0]["id"];
    expect(&format!("discrepancies ignore {other} --reason test"), &ada, 0, "is ignored").await;
    expect(&format!("{day} --fail-on-open"), "", 0, "0 open").await;
    expect(
        &format!("runs show {}", db.json("runs list --limit 1").await[0]["id"]),
        "",
        0,
        "20 equal, 1 different",
    )
    .await;
    assert_eq!(db.json("audit list --actor ada").await.len(), 2);

    expect("users remove ada", "", 0, "removed").await;
    expect(&approve, &ada, 2, "nobody's token").await;
    assert_eq!(db.count(&format!("evenkeel_tokens WHERE digest = '{vic}'")).await, 0);
    assert_eq!(db.count("evenkeel_users WHERE password_hash LIKE '$argon2id$%'").await, 1);
    let typo = db.refusal("reconcile payments", &config.replace("grace", "graec")).await;
    assert!(typo.contains("did you mean `grace`"), "{typo}");
}

#[tokio::test]
async fn a_wait_is_explained_and_hides_neither_the_rule_nor_a_failure() {
    let shop = Merchant::on(Server::Sqlite).await;
    let (db, config) = (&shop.db, shop.config("grace = '1h'", CORRECT));
    let said = async |line: &str| {
        String::from_utf8(db.command(line, &config).output().await.unwrap().stdout).unwrap()
    };
    shop.set_amount(101, "11.00").await;
    let day = format!("reconcile payments --date {}", DAYS[0]);
    let foreseen = said(&format!("{day} --dry-run")).await;
    assert!(["waiting", "1 approval", "`grace`"].iter().all(|it| foreseen.contains(it)), "{foreseen}");
    assert!(said(&day).await.contains("`grace`") && shop.compensations().await.is_empty());
    assert!(
        said(&format!("discrepancies show {}", shop.discrepancy(101).await.id))
            .await
            .contains("waiting until 2")
    );

    said("reconcile payments --date 2026-01-01").await;
    said("reconcile payments").await;
    assert_eq!(db.json("runs list --limit 1").await[0]["status"], "waiting");
    let status = said("status").await;
    assert!(status.contains("last run failed") && status.contains("(period 2026-01-01)"), "{status}");
}

on_every_database!(sql_that_does_not_take_its_arguments_neither_reads_nor_repairs);

async fn sql_that_does_not_take_its_arguments_neither_reads_nor_repairs(db: Db) {
    let shop = Merchant::new(db).await;
    shop.set_amount(101, "11.00").await;
    let day = format!("reconcile payments --date {}", DAYS[0]);
    let refusal = shop.db.refusal(&day, &shop.config("", "").replace(", 'period.end'", "")).await;
    assert!(refusal.contains("takes 2 values, and is given 1"), "{refusal}");

    let rule = "[[rule]]\nname = 'short'\nwhen = 'mismatch'\napprovals = 0\nargs = ['key.id']\n\
                sql = 'UPDATE payments SET amount = 1 WHERE id = $1::bigint AND $2::text IS NULL'";
    shop.reconciler("", rule).reconcile("payments", Scope::date(DAYS[0])).await.unwrap();
    let error = shop.compensation(101).await.error.unwrap();
    assert!(
        error.contains("takes 2 values, and is given 1") && shop.has_amount(101, "11.00").await,
        "{error}"
    );
}
