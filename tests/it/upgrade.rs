//! What a release has stored opens whole after `migrate`, and its unfinished work is done once.
//! `tests/fixtures/README.md` says what the fixtures hold.

use std::fs;

use axum::http::{StatusCode, header};
use evenkeel_servers::Clock;
use evenkeel_store::{Backend, Database, sql};
use evenkeel_tests::{
    Db, Process, Server, binary,
    ledger::Ledger,
    until,
    upgrade::{Bank, PASSWORD, Site, fixtures, folder_name, run_script},
};
use serde_json::{Value, json};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn version_1_on_postgres() {
    upgrade::<sqlx::Postgres>(load("v1", Server::Postgres).await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn version_1_on_mysql() {
    upgrade::<sqlx::MySql>(load("v1", Server::MySql).await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn version_1_on_mariadb() {
    upgrade::<sqlx::MySql>(load("v1", Server::MariaDb).await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn version_1_on_sqlite() {
    upgrade::<sqlx::Sqlite>(load("v1", Server::Sqlite).await).await;
}

/// SQLite takes its time from the process, so there the fixtures can be aged.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn version_1_on_sqlite_five_years_later() {
    let clock = Clock::new().unwrap();
    clock.set(5 * 365 * 86_400).unwrap();
    let mut site = load("v1", Server::Sqlite).await;
    site.variables.extend(clock.variables());
    upgrade::<sqlx::Sqlite>(site).await;
}

async fn load(version: &str, server: Server) -> Site {
    let bank = Bank::start(|_| Some(StatusCode::OK)).await;
    let mut site = Site::new(Db::empty(server).await, bank, &binary(), version);
    let folder = fixtures(version).join(folder_name(site.db.dialect()));
    for file in fs::read_dir(fixtures(version)).unwrap().chain(fs::read_dir(folder).unwrap()).flatten() {
        if file.path().is_file() {
            fs::copy(file.path(), site.db.folder.path().join(file.file_name())).unwrap();
        }
    }
    run_script(&site.db.admin_url, &read(&site, "database.sql")).await;
    run_script(&site.sqlite_url("shop.db"), &read(&site, "shop.sql")).await;
    run_script(&site.sqlite_url("journal.db"), &read(&site, "journal.sql")).await;
    if let Some(role) = site.db.role() {
        site.db.run(&format!("GRANT ALL ON effects TO {role}; GRANT ALL ON requests TO {role}")).await;
    }
    site.tokens = serde_json::from_str(&read(&site, "tokens.json")).unwrap();
    site
}

fn read(site: &Site, file: &str) -> String {
    fs::read_to_string(site.path(file)).unwrap()
}

async fn upgrade<DB: Backend>(site: Site) {
    site.migrate().await;
    everything_opens(&site).await;
    assert_eq!(site.run("id segment").await, "4\n");
    site.run("id snowflake").await;
    guards_remember::<DB>(&site).await;
    buffered_writes_are_applied::<DB>(&site).await;
    let published = compensations_are_made_once(&site).await;

    let mut serve = site.spawn("serve --listen 127.0.0.1:0");
    the_password_signs_in(&serve).await;
    transactions_end(&site, &serve).await;
    messages_take_effect_once(&site, published).await;
    serve.terminate().await;
}

async fn everything_opens(site: &Site) {
    let stored = read(site, "listings.txt");
    let listed = site.listings().await;
    // A migration may add entries, as to the audit log.
    let lost: Vec<_> = stored.lines().filter(|line| !listed.lines().any(|it| it == *line)).collect();
    assert!(lost.is_empty(), "{lost:#?} are not among:\n{listed}");
    for noun in ["messages", "dead-letters", "runs", "discrepancies", "transactions"] {
        for row in site.json(&format!("{noun} list")).await {
            site.run(&format!("{noun} show {}", row["id"].to_string().trim_matches('"'))).await;
        }
    }
    site.run("status").await;
}

async fn guards_remember<DB: Backend>(site: &Site) {
    assert_eq!(site.request::<DB>(2).await, 1);
    for (gid, op) in [("reserved", "try"), ("reserved", "confirm"), ("confirmed", "confirm")] {
        site.call_participant::<DB>(gid, op).await.unwrap();
    }
    for (gid, op) in [("confirmed", "cancel"), ("empty", "try")] {
        site.call_participant::<DB>(gid, op).await.unwrap_err();
    }
}

async fn buffered_writes_are_applied<DB: Backend>(site: &Site) {
    let buffer = site.buffer(Ledger::<DB>::default()).open(site.path("journal.db")).await.unwrap();
    for (key, value) in [("write-deleted", None), ("write-parked", Some(3)), ("write-pending", Some(5))] {
        assert_eq!(buffer.get(key).await.unwrap(), value, "{key}");
    }
    buffer.flush().await.unwrap();
    // Not with the site's variables, whose clock may be ahead of this process's.
    site.db.json("dead-letters retry --consumer buffer.requests").await;
    until("the parked writes are applied", async || site.db.count("requests WHERE n = 3").await == 1).await;
    buffer.close().await;
    assert_eq!(site.db.count("requests WHERE k = 'write-deleted'").await, 0);
}

fn payment(it: &Value) -> &str {
    it["key"]["id"].as_str().unwrap()
}

/// Gives the ids of the messages that they publish.
async fn compensations_are_made_once(site: &Site) -> Vec<String> {
    let stored = site.json("compensations list").await;
    run_script(&site.sqlite_url("shop.db"), "UPDATE payments SET frozen = 0").await;
    for day in ["02", "03"] {
        site.run(&format!("reconcile payments --date 2026-03-{day}")).await;
    }
    let opened = site.json("compensations list").await.into_iter().find(|it| payment(it) == "http-waiting");
    let mut expected: Vec<_> = stored.into_iter().chain([opened.unwrap()]).collect();
    // The rule's own proposal came back when this payment's write-off was rejected.
    expected.retain(|it| payment(it) != "writeoff-rejected");
    expected.retain(|it| it["status"] != "rejected" && it["status"] != "obsolete");
    for compensation in &expected {
        decide(site, compensation).await;
    }
    site.run("compensations run").await;
    site.run("reconcile payments --date 2026-03-01").await;
    site.run("compensations run").await;

    let keys = |all: &[Value], keep: &dyn Fn(&Value) -> bool| -> Vec<(String, String)> {
        let pair = |it: &Value| (payment(it).into(), it["idempotency_key"].as_str().unwrap().into());
        sorted(all.iter().filter(|it| keep(it)).map(pair))
    };
    let now = site.json("compensations list").await;
    assert_eq!(keys(&now, &|it| it["status"] == "done"), keys(&expected, &|_| true));
    let proposed = keys(&now, &|it| it["status"] == "proposed" && payment(it) != "writeoff-rejected");
    assert_eq!(proposed, [], "nothing that was repaired or rejected is proposed again");

    let calls = site.bank.calls("/refunds/").into_iter();
    let called = calls.map(|call| (call.uri.path().replace("/refunds/", ""), call.idempotency_key.unwrap()));
    assert_eq!(sorted(called), keys(&expected, &|it| it["rule"] == "http" && it["status"] != "done"));

    let shop = Database::open(&site.sqlite_url("shop.db").parse().unwrap()).unwrap();
    let mut shop = shop.session().await.unwrap();
    let refunds = sql("SELECT payment, idempotency_key FROM refunds").rows(&mut shop).await.unwrap();
    let refunds = refunds.iter().map(|row| (row.get(0).unwrap(), row.get(1).unwrap()));
    assert_eq!(sorted(refunds), keys(&expected, &|it| it["rule"] == "sql"));
    let corrected = sql("SELECT corrections FROM payments WHERE amount = '12.00'");
    assert_eq!(corrected.column::<i64>(&mut shop).await.unwrap(), [1, 1]);

    let discrepancies = site.json("discrepancies list").await;
    let unsettled = discrepancies.iter().filter(|it| it["status"] != "resolved" && it["status"] != "ignored");
    let rejected = ["http", "manual", "publish", "sql", "writeoff"].map(|it| format!("{it}-rejected"));
    let open = rejected.iter().map(String::as_str).chain(["none-open"]);
    assert_eq!(sorted(unsettled.map(payment)), sorted(open));
    assert!(!site.bank.calls("/alerts").is_empty());
    keys(&expected, &|it| it["rule"] == "publish").into_iter().map(|(_, key)| key).collect()
}

/// Does what people have yet to do for a compensation. The approvals that it has must still count.
async fn decide(site: &Site, compensation: &Value) {
    let id = &compensation["id"];
    let status = compensation["status"].as_str().unwrap();
    if status == "proposed" {
        let needed = compensation["needed"].as_u64().unwrap() as usize;
        for user in &["first", "second"][compensation["approvers"].as_array().unwrap().len()..needed] {
            site.run_as(user, &format!("compensations approve {id}")).await;
        }
    }
    if status == "failed" {
        site.run_as("operator", &format!("compensations retry {id}")).await;
    }
    if compensation["rule"] == "manual" && status != "done" {
        site.run_as("operator", &format!("compensations complete {id}")).await;
    }
}

async fn the_password_signs_in(serve: &Process) {
    let client = evenkeel_http::new_client().unwrap();
    let url = format!("{}/sign-in", serve.url().await);
    let page = client.get(&url).send().await.unwrap();
    let cookie = page.headers()[header::SET_COOKIE].to_str().unwrap().split(';').next().unwrap().to_owned();
    let page = page.text().await.unwrap();
    let csrf = page.split("name=\"csrf\" value=\"").nth(1).unwrap().split('"').next().unwrap();
    let form = format!("csrf={csrf}&name=admin&password={}", PASSWORD.replace(' ', "+"));
    let reply = client.post(&url).header(header::COOKIE, cookie).body(form).send().await.unwrap();
    assert_eq!(reply.status(), StatusCode::SEE_OTHER);
}

async fn transactions_end(site: &Site, serve: &Process) {
    site.run("transactions retry --all").await;
    // A confirmation would be refused once the reservation has expired.
    site.post(serve, "transactions/tcc-held/cancel", json!({})).await;
    until("none is running", async || site.json("transactions list --status running").await.is_empty()).await;
    for it in site.json("transactions list").await {
        let aborts = it["id"] == "saga-aborting" || it["id"] == "tcc-held";
        assert_eq!(it["status"], if aborts { "aborted" } else { "committed" }, "{it}");
    }
    let calls = site.bank.calls("/").into_iter().filter_map(|call| {
        let branch = evenkeel_coordinator::Branch::from_query(call.uri.query()?).unwrap();
        Some(format!("{} {} {}", branch.gid, branch.op, branch.branch_id))
    });
    let expected = [
        "message-held msg 00",
        "message-stuck msg 00",
        "saga-aborting compensate 01",
        "saga-running action 02",
        "saga-stuck action 02",
        "tcc-confirming confirm 01",
        "tcc-held cancel 01",
        "tcc-stuck confirm 01",
    ];
    assert_eq!(sorted(calls), expected);
}

async fn messages_take_effect_once(site: &Site, refunds: Vec<String>) {
    site.run("messages retry failed").await;
    site.run("dead-letters retry parked").await;
    site.run("messages replay published").await;
    until("all but the discarded one are published and handled", async || {
        let messages = site.json("messages list").await;
        messages.iter().all(|it| it["status"] == "published" || it["id"] == "discarded")
            && site.json("dead-letters list --all").await.is_empty()
    })
    .await;

    let effects = site.db.effects().await;
    let in_order: [&[(&str, i64)]; 8] = [
        &[("published", 1), ("pending", 2)],
        &[("failed", 1), ("held", 2), ("behind-held", 3)],
        &[("parked", 1), ("behind-parked", 2)],
        &[("scheduled", 1)],
        &[("write-deleted", 1), ("write-parked", 2), ("write-parked", 3)],
        &[("write-pending", 4), ("write-pending", 5)],
        &[("reserved try", 0), ("reserved confirm", 0)],
        &[("confirmed try", 0), ("confirmed confirm", 0)],
    ];
    let mut others: Vec<_> = effects.iter().map(|(name, n)| (name.as_str(), *n)).collect();
    for expected in in_order {
        assert_eq!(others.extract_if(.., |it| expected.contains(it)).collect::<Vec<_>>(), expected);
    }
    assert_eq!(others.extract_if(.., |(_, n)| *n == 7).count(), 2, "the held messages");
    assert_eq!(sorted(others.into_iter().map(|(id, _)| id)), sorted(refunds));
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort();
    items
}
