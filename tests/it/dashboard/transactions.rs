//! Transactions across services, through the API, the pages and the binary.

use std::collections::BTreeSet;

use evenkeel_coordinator::{Coordinator, Failure, Saga, Status, Step};
use evenkeel_tests::{Server, until, until_some};

use super::{api::fits, *};
use crate::coordinate::participant::{HANG, Scripted};

/// Whether a path of the API is one that the tests here hold against its description.
pub(super) fn is_about_them(path: &str) -> bool {
    path.contains("transactions")
        || ["/sagas", "/tcc", "/held-messages", "/xa"].iter().any(|end| path.ends_with(end))
}

/// Two sagas that are stuck, with an error that repeats their payload.
pub(super) async fn fill(db: &Db) {
    let fail = async |_, payload: Value| Err(Failure::Unknown(format!("{HOSTILE} {}", payload["card"])));
    let once = RetryPolicy { max_attempts: 1, ..RetryPolicy::default() };
    let coordinator = Coordinator::new(&db.app, "shop").unwrap().retry(once).function("charge", fail);
    let stuck = async {
        for id in ["stuck", HOSTILE] {
            let charge = Step::new("charge", &json!({ "card": CARD })).unwrap();
            coordinator.start(Saga::new(id).step(charge)).await.unwrap();
            assert_eq!(coordinator.wait(id).await.unwrap().status, Status::Stuck);
        }
    };
    coordinator.clone().serve(stuck).await.unwrap();
}

/// A program that calls a running `serve`, and holds each reply against the API's description.
struct Caller {
    client: Client,
    document: Value,
    called: BTreeSet<String>,
}

impl Caller {
    async fn of(serve: &evenkeel_tests::Process, db: &Db, starts: usize) -> Self {
        let address =
            async || Some(serve.log().split("listening on ").nth(starts)?.split_once('\n')?.0.to_owned());
        let users = Users::new(&db.app);
        _ = users.add(&User::shell(), "shop", Role::Operator, None).await;
        let token = format!("Bearer {}", users.new_token(&User::shell(), "shop").await.unwrap());
        let url = format!("{}/api/v1", until_some("it listens", address).await);
        let mut client = Client::at(&url).header("authorization", &token);
        Self { document: client.get("/openapi.json").await.json(), client, called: BTreeSet::new() }
    }

    /// `line` is like `GET /transactions/{id}?wait=5`.
    async fn call(&mut self, line: &str, id: &str, body: Value) -> Value {
        let (method, path) = line.split_once(' ').unwrap();
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let before = self.client.last_entry("/audit").await;
        let reply =
            self.client.send(method.parse().unwrap(), &path.replace("{id}", &encoded(id)), body).await.json();
        let template = format!("/api/v1{}", path.split('?').next().unwrap());
        let described = &self.document["paths"][&template][method.to_lowercase()];
        let schema = &described["responses"]["200"]["content"]["application/json"]["schema"];
        assert!(schema.is_object() && fits(&reply, schema, &self.document), "{line}: {reply}");
        // A later call may be a repeat, which changes nothing.
        if self.called.insert(template) && method == "POST" {
            assert_ne!(self.client.last_entry("/audit").await, before, "{line} is not in the audit log");
        }
        reply
    }

    async fn until(&mut self, id: &str, phase: &str) {
        let has =
            async || self.call("GET /transactions/{id}?wait=1", id, Value::Null).await["phase"] == phase;
        until(&format!("{id} is {phase}"), has).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_operation_on_transactions_answers_as_described() {
    let (db, participant) = (Db::with_prepared_transactions().await, Scripted::start().await);
    let (url, none) = (&participant.url, || Value::Null);
    let config = format!("[coordinator]\nallow = ['{url}']\nmax_attempts = 1\ndatabases.bank = '{}'", db.url);
    let serve = db.spawn("serve --listen 127.0.0.1:0", &config);
    let mut shop = Caller::of(&serve, &db, 1).await;

    let exact = r#"{"amount": 1234567890123456789.10}"#;
    let saga = format!(
        r#"{{"id": "a/1", "steps": [{{"action": "{url}", "compensate": "{url}", "payload": {exact}}}]}}"#
    );
    assert_eq!(shop.client.send(Method::POST, "/sagas", saga.clone()).await.json()["status"], "running");
    shop.until("a/1", "committed").await;
    assert_eq!(participant.requests()[0].2, exact);
    assert_eq!(shop.client.send(Method::POST, "/sagas", saga.clone()).await.json()["status"], "committed");
    for (path, body, status, cause) in [
        ("/sagas", saga.replace("789.10", "789.11"), 409, "different content"),
        ("/sagas", saga.replace("compensate", "compensation"), 400, "unknown field `compensation`"),
        ("/sagas", saga.replace(url, "http://127.0.0.1:1/"), 400, "is not allowed"),
        ("/sagas", r#"{"steps": []}"#.into(), 400, "has 0 steps"),
        ("/sagas?timeout=5s", saga.clone(), 400, "as the JSON body"),
        ("/xa", r#"{"databases": ["other"]}"#.into(), 400, "has no database"),
        ("/transactions/a%2F1/cancel", String::new(), 409, "never reversed"),
        ("/transactions/none/confirm", String::new(), 404, "no transaction"),
    ] {
        let reply = shop.client.send(Method::POST, path, body).await;
        assert!(reply.status == status && reply.text.contains(cause), "{cause}: {reply:?}");
    }

    let step = json!({ "try": url, "confirm": url, "cancel": url });
    shop.call("POST /tcc", "", json!({ "id": "t", "steps": [step], "hold": true })).await;
    shop.until("t", "held").await;
    shop.call("POST /transactions/{id}/cancel", "t", none()).await;
    shop.until("t", "aborted").await;
    let publish = json!([{ "topic": "orders", "payload": 1 }]);
    shop.call("POST /held-messages", "", json!({ "id": "m", "check": url, "publish": publish })).await;
    assert_eq!(shop.call("POST /transactions/{id}/confirm", "m", none()).await["status"], "committed");
    let xa = shop.call("POST /xa", "", json!({ "id": "x", "databases": ["bank"] })).await;
    let xid = xa["steps"][0]["xid"].as_str().unwrap();
    let prepare = format!("BEGIN; INSERT INTO effects (n) VALUES (1); PREPARE TRANSACTION '{xid}'");
    evenkeel_store::sql(prepare).script(&mut db.app.session().await.unwrap()).await.unwrap();
    shop.call("POST /transactions/{id}/confirm", "x", none()).await;
    shop.until("x", "committed").await;
    let repeat = shop.call("POST /xa", "", json!({ "id": "x", "databases": ["bank"] })).await;
    assert!(repeat["steps"][0]["xid"].is_null(), "a branch could be prepared twice: {repeat}");
    assert_eq!((db.count("evenkeel_outbox").await, db.count("effects").await), (1, 1));

    participant.answer("action 01", &[500]);
    participant.answer("compensate 01", &[500]);
    shop.call("POST /sagas", "", json!({ "id": "s", "steps": [{ "action": url, "compensate": url }] })).await;
    let why = || json!({ "reason": "because" });
    for (line, body) in [
        ("POST /transactions/{id}/retry", none()),
        ("POST /stuck-transactions/retry", json!({ "all": true })),
        ("POST /transactions/{id}/abort", why()),
        ("POST /transactions/{id}/complete", why()),
    ] {
        assert_eq!(shop.call("GET /transactions/{id}?wait=60", "s", none()).await["status"], "stuck");
        shop.call(line, "s", body).await;
    }
    let statuses = shop.call("GET /transactions/statuses?id=s&id=none&id=m", "", none()).await;
    assert_eq!(
        [&statuses[0]["status"], &statuses[1]["status"], &statuses[2]],
        [&json!("aborted"), &json!("committed"), &none()]
    );
    let first = shop.call("GET /transactions?limit=3", "", none()).await;
    let second =
        shop.call("GET /transactions?limit=2&before={id}", first["next"].as_str().unwrap(), none()).await;
    assert_eq!((&second["items"][1]["id"], &second["next"]), (&json!("a/1"), &none()));

    let described = shop.document["paths"].as_object().unwrap().keys().filter(|path| is_about_them(path));
    assert_eq!(described.cloned().collect::<BTreeSet<_>>(), shop.called);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_saga_outlives_the_kill_of_serve() {
    let (db, participant) = (Db::new(Server::MySql).await, Scripted::start().await);
    participant.answer("action 02", &[HANG, 200]);
    let mut serve =
        db.spawn("serve --listen 127.0.0.1:0", &format!("[coordinator]\nallow = ['{}']", participant.url));
    let step = json!({ "action": participant.url });
    Caller::of(&serve, &db, 1)
        .await
        .call("POST /sagas", "", json!({ "id": "s", "steps": [step, step] }))
        .await;
    participant.until_called("action 02").await;

    serve.kill().await;
    serve.start_again();
    Caller::of(&serve, &db, 2).await.until("s", "committed").await;
    assert_eq!(participant.calls(), ["action 01", "action 02", "action 02"]);
    serve.terminate().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stuck_transaction_is_shown_with_its_timeline_and_can_be_retried() {
    let site = Site::with(Db::new(Server::Sqlite).await, |dashboard| dashboard.mask(["card"])).await;
    let (db, mut ada) = (&site.shop.db, site.browser("operator").await);
    assert!(ada.get("/").await.text.contains("2 transactions are stuck"));
    let list = ada.get("/transactions?status=stuck").await.text;
    let link = list
        .split("class=\"mono\" href=\"")
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap()
        .replace("&#x2f;", "/");
    let link = link.strip_prefix("/ops").unwrap();
    let page = ada.get(link).await.text;
    assert!(page.contains("Step 1, action: outcome unknown") && page.contains("&lt;img src=x"), "{page}");
    assert!(!page.contains(CARD) && !list.contains(CARD));

    let retry = ada.get(link).await.form("/retry");
    ada.press(&retry, &[]).await;
    let stuck = db.json("transactions list --status stuck").await;
    assert_eq!(stuck.iter().map(|it| &it["id"]).collect::<Vec<_>>(), ["stuck"]);
    assert!(db.refusal("transactions abort stuck --reason none", "").await.contains("EVENKEEL_TOKEN"));
    assert_eq!(db.json("transactions retry --all").await, [json!({ "retried": 1 })]);
    assert_eq!(db.json("transactions show stuck").await[0]["status"], "running");
}
