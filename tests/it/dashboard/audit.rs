//! Every change leaves an entry. The walks of the API in `api.rs` and `transactions.rs` check that for each operation.

use evenkeel_tests::Server;

use super::*;

impl Client {
    /// The number of the newest entry, which is at `path`.
    pub(super) async fn last_entry(&mut self, path: &str) -> Value {
        self.get(&format!("{path}?limit=1")).await.json()["items"][0]["id"].take()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_only_a_page_or_a_command_can_do_is_logged() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    let db = &site.shop.db;
    site.users().set_password(&User::shell(), "viewer", PASSWORD).await.unwrap();
    let logged =
        async || db.count("evenkeel_audit WHERE actor = 'viewer' AND action <> 'user.sign_in'").await;
    let routes = Dashboard::routes();
    let in_api = |path: &str| routes.iter().any(|it| it.path == path.replacen("/do", "/api/v1", 1));
    let of_pages = routes.iter().filter(|it| it.path.starts_with("/do/") && !in_api(&it.path));
    for path in of_pages.map(|it| it.path.as_str()).chain(["/sign-out"]) {
        let passwords = [("current", PASSWORD), ("password", PASSWORD)];
        let (mut viewer, before) = (site.browser("viewer").await, logged().await);
        viewer.submit(path, if path.ends_with("/password") { &passwords } else { &[] }).await;
        assert_eq!(logged().await, before + 1, "{path}");
    }
    db.json("id skip").await;
    assert_eq!(db.count("evenkeel_audit WHERE action = 'ids.skip'").await, 1);
}

on_every_database!(each_start_and_verdict_is_logged_once_though_many_share_a_commit);

async fn each_start_and_verdict_is_logged_once_though_many_share_a_commit(db: Db) {
    let coordinator = evenkeel_coordinator::Coordinator::new(&db.app, "serve").unwrap();
    let coordinator = coordinator.function("check", async |_, _: Value| Ok(()));
    let site = Site::with(db, |dashboard| dashboard.coordinator(coordinator)).await;
    let program = site.program("operator").await;
    let send = async |n: usize| {
        let (id, verdict) = (n % 10, if n.is_multiple_of(2) { "confirm" } else { "cancel" });
        let publish = json!([{ "topic": "payouts", "payload": { "card": CARD } }]);
        let message = json!({ "id": format!("m{id}"), "check": "check", "publish": publish });
        program.clone().post("/api/v1/held-messages", message).await.json();
        program.clone().post(&format!("/api/v1/transactions/m{id}/{verdict}"), json!({})).await.json();
    };
    futures_util::future::join_all((0..20).map(send)).await;

    let db = &site.shop.db;
    for (action, entries) in [("start", 10), ("confirm", 5), ("cancel", 5)] {
        let logged = format!("evenkeel_audit WHERE actor = 'operator' AND action = 'transaction.{action}'");
        assert_eq!(db.count(&logged).await, entries, "{action}");
    }
    let log = program.clone().get("/api/v1/audit?subject=transaction+m0").await.text;
    assert!(log.contains("payouts") && log.contains("committed") && !log.contains(CARD), "{log}");
}
