//! A decision applies to exactly what its page or listing showed, or is refused.

use evenkeel_coordinator::{Coordinator, Failure, Saga, Status, Step};
use evenkeel_shard::Shards;
use evenkeel_tests::Server;

use super::*;

const REFUSED: &str = "has changed since you looked";
const ONCE: RetryPolicy = RetryPolicy {
    max_attempts: 1,
    first_delay: std::time::Duration::ZERO,
    max_delay: std::time::Duration::ZERO,
};

/// The changes that need no `seen`, by the end of their path. Think before you add one.
const EXEMPT: &[(&str, &[&str])] = &[
    ("it makes something new", &["/sagas", "/tcc", "/held-messages", "/xa", "/users", "/comment", "/run"]),
    ("a compensation never changes", &["/compensations/approve", "/approve", "/reject"]),
    ("a compensation never changes", &["/compensations/{id}/complete", "/compensations/{id}/retry"]),
    ("neither an invitation nor a transaction's plan ever changes", &["/confirm", "/cancel"]),
    ("it names the state that is wanted", &["/pause", "/resume", "/assign"]),
    ("it is about one's own account", &["/account/token", "/account/revoke", "/account/password"]),
];

fn is_exempt(path: &str) -> bool {
    EXEMPT.iter().flat_map(|(_, ends)| *ends).any(|end| path.ends_with(end))
}

/// Has messages fail: at the relay on the topic `nowhere`, and at the consumer `billing` on `orders`.
async fn fail(db: &Db, topic: &str, numbers: std::ops::Range<i64>) {
    db.enqueue(numbers.map(|n| Message::bytes(topic, "{}").id(format!("{topic}-{n}")).key(n))).await;
    let insert = format!("INSERT INTO effects (n) VALUES ({})", db.dialect().pick("$1::bigint", "?", "?"));
    let billing =
        Consumer::sql(db.app.clone(), "billing", &["orders".into()], &insert, &["payload.n".into()]);
    let mut local = Local::new().consumer(billing.unwrap().retry(ONCE)).unwrap();
    Relay::new(&db.app).retry(ONCE).drain(&mut local).await.unwrap();
}

/// Drives a saga until it is stuck. Its third step is refused, and none of the three can be undone.
async fn get_stuck(db: &Db, id: &str) {
    let coordinator = Coordinator::new(&db.app, "trips")
        .unwrap()
        .retry(ONCE)
        .function("book", async |_, step: i64| if step < 3 { Ok(()) } else { Err(Failure::refused("full")) })
        .function("refund", async |_, _: i64| Err(Failure::Unknown("down".into())));
    let step = |n: i64| Step::new("book", &n).unwrap().compensate("refund");
    let stuck = async {
        coordinator.start(Saga::new(id).step(step(1)).step(step(2)).step(step(3))).await.unwrap();
        assert_eq!(coordinator.wait(id).await.unwrap().status, Status::Stuck);
    };
    coordinator.clone().serve(stuck).await.unwrap();
}

on_every_database!(messages_that_fail_after_the_page_loaded_are_not_discarded);

async fn messages_that_fail_after_the_page_loaded_are_not_discarded(db: Db) {
    let site = Site::new(db).await;
    let (db, mut olga) = (&site.shop.db, site.browser("operator").await);
    let discarded = async || db.count("evenkeel_held WHERE state = 'discarded'").await;
    for (topic, action) in [("nowhere", "/messages/discard"), ("orders", "/dead-letters/discard")] {
        let (before, old) = (discarded().await, olga.get("/failures").await.form(action));
        fail(db, topic, 0..25).await;
        let page = olga.press(&old, &[("reason", "junk")]).await;
        assert_eq!(discarded().await, before, "{action}");
        assert!(page.text.contains(REFUSED), "{}", page.text);

        olga.press(&page.form(action), &[("reason", "junk")]).await;
        assert!(discarded().await > before + 25, "{action}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn as_many_other_messages_are_not_the_same_messages() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    let (db, mut program) = (&site.shop.db, site.program("operator").await);
    let group = program.get("/api/v1/failures").await.json()["relay"][0].take();
    fail(db, "nowhere", 0..1).await;
    program.post("/api/v1/messages/discard", json!({ "ids": ["lost"] })).await.json();
    let which = json!({ "all": true, "error": group["error"], "seen": group["seen"] });
    assert_eq!(program.post("/api/v1/messages/discard", which).await.status, 409);

    let preview =
        program.post("/api/v1/messages/discard", json!({ "all": true, "dry_run": true })).await.json();
    assert_eq!(
        (&preview["count"], db.count("evenkeel_held WHERE state = 'discarded'").await),
        (&json!(1), 1)
    );
    let which = json!({ "all": true, "seen": preview["seen"] });
    assert_eq!(program.post("/api/v1/messages/discard", which).await.json()["count"], 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_on_one_shard_refuses_the_decision_on_all() {
    let (own, east) = tokio::join!(Db::new(Server::Sqlite), Db::new(Server::Sqlite));
    let shards = Shards::new([("east", east.url.parse().unwrap())]).unwrap();
    shards.migrate(None).await.unwrap();
    let site = Site::with(own, |dashboard| dashboard.shards(&shards)).await;
    let mut olga = site.browser("operator").await;
    let discarded = async |db: &Db| db.count("evenkeel_held WHERE state = 'discarded'").await;
    fail(&east, "nowhere", 0..2).await;
    let old = olga.get("/failures").await.form("/messages/discard");
    fail(&east, "nowhere", 2..3).await;
    let page = olga.press(&old, &[]).await;
    assert_eq!([discarded(&site.shop.db).await, discarded(&east).await], [0, 0]);
    olga.press(&page.form("/messages/discard"), &[]).await;
    assert_eq!([discarded(&site.shop.db).await, discarded(&east).await], [1, 3]);
}

on_every_database!(an_old_page_of_a_saga_completes_no_other_step);

async fn an_old_page_of_a_saga_completes_no_other_step(db: Db) {
    let site = Site::new(db).await;
    let (db, mut olga) = (&site.shop.db, site.browser("operator").await);
    let retry_all = olga.get("/transactions").await.form("/stuck-transactions/retry");
    get_stuck(db, "trip").await;
    let old = olga.get("/transactions/trip").await.form("/complete");
    olga.press(&old, &[("reason", "refunded by hand")]).await;
    get_stuck(db, "trip").await;

    let page = olga.press(&old, &[("reason", "refunded by hand")]).await;
    assert_eq!(db.count("evenkeel_audit WHERE action = 'transaction.complete'").await, 1);
    assert!(page.text.contains(REFUSED), "{}", page.text);
    let page = olga.press(&retry_all, &[]).await;
    assert_eq!(db.count("evenkeel_transactions WHERE status = 'stuck'").await, 3);
    olga.press(&page.form("/stuck-transactions/retry"), &[]).await;
    assert_eq!(db.count("evenkeel_transactions WHERE status = 'stuck'").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_is_held_to_what_was_listed() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    let db = &site.shop.db;
    let changes = [
        ("messages retry --all --dry-run", "messages retry --all"),
        ("messages replay --all --dry-run", "messages replay --all"),
        ("dead-letters discard --all --dry-run", "dead-letters discard --all"),
        ("transactions show trip", "transactions retry trip"),
        ("transactions retry --all --dry-run", "transactions retry --all"),
        ("users list", "users revoke admin"),
    ];
    let held_to = async |(listing, change): (&str, &str)| {
        format!("{change} --seen {}", db.json(listing).await[0]["seen"].as_str().unwrap())
    };
    get_stuck(db, "trip").await;
    let old = futures_util::future::join_all(changes.map(held_to)).await;

    fail(db, "nowhere", 0..1).await;
    fail(db, "orders", 0..1).await;
    let (desk, olga) = (evenkeel_coordinator::Transactions::new(&db.app), User::new("olga", Role::Operator));
    desk.complete(&olga.unwrap(), "trip", "by hand").await.unwrap();
    get_stuck(db, "trip").await;
    site.program("admin").await;
    let entries = db.count("evenkeel_audit").await;
    for line in old {
        assert!(db.refusal(&line, "").await.contains(REFUSED), "{line}");
    }
    assert_eq!(db.count("evenkeel_audit").await, entries);
    for change in changes {
        db.json(&held_to(change).await).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_operation_and_form_on_a_changing_subject_has_the_check() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    let (mut admin, mut program) = (site.browser("admin").await, site.program("admin").await);
    let document = program.get("/api/v1/openapi.json").await.json();
    let discrepancy = site.shop.discrepancy(101).await.id.to_string();
    let changes = Dashboard::routes().into_iter().filter(|it| it.method == "POST" && !is_exempt(&it.path));
    let mut checked = Vec::new();
    for route in changes {
        let path = route.path.trim_start_matches("/api/v1").trim_start_matches("/do").to_owned();
        let operation = &document["paths"][format!("/api/v1{path}")]["post"];
        let takes = &operation["requestBody"]["content"]["application/json"]["schema"]["properties"];
        assert!(takes["seen"].is_object(), "{path} cannot be told what was seen");

        let all = json!({ "seen": "9-0000000000000000", "all": true, "reason": "why", "role": "viewer" });
        let body = all.as_object().unwrap().clone().into_iter().filter(|(name, _)| takes[name].is_object());
        let id = if path.starts_with("/discrepancies") { &discrepancy } else { "stuck" };
        let url = format!("/api/v1{}", path.replace("{id}", id).replace("{name}", "operator"));
        let reply = program.post(&url, Value::Object(body.collect())).await;
        assert_eq!(reply.status, 409, "{path}: {}", reply.text);
        checked.push(path);
    }

    let matches = |action: &str, path: &str| {
        let (given, known): (Vec<_>, Vec<_>) = (action[3..].split('/').collect(), path.split('/').collect());
        given.len() == known.len() && given.iter().zip(known).all(|(a, b)| *a == b || b.starts_with('{'))
    };
    let mut forms = 0;
    for page in every_page(&site.shop).await {
        for mut form in admin.get(&page).await.forms() {
            // A message never changes, so a form that names messages one by one needs no more.
            let names_messages = form.action.contains("/messages/") || form.action.contains("/dead-letters/");
            if !checked.iter().any(|path| matches(&form.action, path)) || (names_messages && !form.has("all"))
            {
                continue;
            }
            assert!(form.has("seen"), "{page}: {form:?}");
            forms += 1;
            form.fields.retain(|(name, _)| name != "seen");
            let refusal = admin.press(&form, &[]).await.text;
            assert!(refusal.contains("notice bad"), "{page}: {form:?} is taken without `seen`");
        }
    }
    assert!(forms > 20, "{forms}");
    assert_eq!(
        site.shop.db.count("evenkeel_audit WHERE actor = 'admin' AND action <> 'user.sign_in'").await,
        0
    );
}
