//! What the pages show.

use evenkeel_tests::Server;

use super::*;

on_every_database!(every_page_renders_and_users_text_stays_text);

async fn every_page_renders_and_users_text_stays_text(db: Db) {
    let site = Site::new(db).await;
    let (mut admin, mut viewer) = (site.browser("admin").await, site.browser("viewer").await);
    let id = site.shop.discrepancy(2).await.id;
    admin.submit(&format!("/do/discrepancies/{id}/comment"), &[("text", HOSTILE)]).await;
    let mut shown = 0;
    for page in every_page(&site.shop).await {
        let reply = admin.get(&page).await;
        assert!(
            reply.status == 200 && !reply.text.to_lowercase().contains("<img src=x"),
            "{page}: {}",
            reply.text
        );
        shown += usize::from(reply.text.to_lowercase().contains("&lt;img src=x"));
        let forms = viewer.get(&page).await.text.matches("/do/").count();
        assert!(forms == 0 || page == "/account", "{page} offers a viewer {forms} actions");
    }
    assert!(shown >= 8, "{shown}");

    let overview = admin.get("/").await.text;
    for need in [
        "3 messages have failed",
        "3 compensations wait for approval",
        "6 discrepancies are open",
        "1,004.50",
        "to do by hand",
    ] {
        assert!(overview.contains(need), "{need}: {overview}");
    }
    let csv = admin.get("/discrepancies.csv?kind=only_right").await.text;
    assert!(csv.lines().count() == 2 && csv.contains(",\"'=1+1"), "{csv}");
    assert!(admin.get("/audit.csv?actor=admin&action=discrepancy.comment").await.text.contains(",\"'=1+1"));
    assert_eq!(
        [admin.get("/discrepancies?status=lost").await.status, admin.get("/discrepancies/999").await.status],
        [400, 404]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_installation_says_what_to_do() {
    let db = Db::new(Server::Sqlite).await;
    let user = |_: &_| User::new("ada", Role::Admin).ok();
    let (listener, routes) = (
        tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
        Dashboard::new(Reconciler::new(&db.app)).login(user).router(),
    );
    let mut ada = Client::at(&format!("http://{}", listener.local_addr().unwrap()));
    tokio::spawn(async { axum::serve(listener, routes).await });
    for (page, says) in [
        ("/", "All is well"),
        ("/approvals", "Nothing awaits you"),
        ("/discrepancies", "No discrepancies"),
        ("/jobs", "[jobs.NAME]"),
        ("/messages", "The outbox is empty"),
        ("/failures", "Nothing has failed"),
        ("/transactions", "No transactions"),
        ("/instances", "None has run"),
        ("/audit", "Nobody has done anything"),
    ] {
        assert!(ada.get(page).await.text.contains(says), "{page}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn bulk_approval_covers_only_what_was_shown() {
    let site = Site::new(Db::new(Server::Postgres).await).await;
    let mut ada = site.browser("approver").await;
    let ids =
        [site.shop.compensation(101).await.id.to_string(), site.shop.compensation(102).await.id.to_string()];
    let review = ada.get(&format!("/approvals/review?ids={}&ids={}", ids[0], ids[1])).await.text;
    assert!(review.contains("Approve 2 compensations?") && review.contains("1,003.50"), "{review}");

    site.shop.set_amount(102, "5000.00").await;
    reconcile(&site.reconciler, 0).await;
    ada.submit("/do/compensations/approve", &[("ids", &ids[0]), ("ids", &ids[1]), ("back", "/approvals")])
        .await;
    assert!(ada.get("/approvals").await.text.contains("Approved 1, and left 1"));
    let expected = [
        "101 correct approved",
        "102 correct obsolete",
        "102 correct proposed",
        "103 correct proposed",
        "2 ask manual",
    ];
    assert_eq!(site.shop.compensations().await, expected);
    assert!(
        ada.get(&format!("/compensations/{}", ids[1])).await.text.contains("1012.50"),
        "it keeps the evidence that it had"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_masked_field_is_on_no_page_and_in_no_reply() {
    let site =
        Site::with(Db::new(Server::Sqlite).await, |dashboard| dashboard.mask(["Card", "paid_at"])).await;
    let rule =
        "[[rule]]\nname = 'tell'\nwhen = 'only_left'\nhttp = 'http://127.0.0.1:9/late/{left.paid_at}'\n";
    reconcile(&site.shop.reconciler("breaker = false", &(rules() + rule)), 0).await;
    let (mut admin, mut program, told) =
        (site.browser("admin").await, site.program("admin").await, site.shop.compensation(1).await);
    assert!(serde_json::to_string(&told).unwrap().contains("09%3A00"));

    let mut replies =
        vec![program.post(&format!("/api/v1/compensations/{}/approve", told.id), json!({})).await];
    for page in every_page(&site.shop).await.into_iter().chain([
        format!("/compensations/{}", told.id),
        "/audit.csv".into(),
        "/discrepancies.csv".into(),
    ]) {
        replies.push(admin.get(&page).await);
    }
    for path in [
        "messages/good",
        "compensations",
        "discrepancies",
        "audit",
        &format!("discrepancies/{}", told.discrepancy),
    ] {
        replies.push(program.get(&format!("/api/v1/{path}")).await);
    }
    for Reply { status, text, .. } in &replies {
        assert!(
            *status == 200
                && [CARD, "09%3A00", "03-01T09:00", "03-01 09:00", "mask_context"]
                    .iter()
                    .all(|secret| !text.contains(secret)),
            "{text}"
        );
    }
    assert!(replies.iter().filter(|reply| reply.text.contains("••••")).count() > 8);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_masked_value_is_hidden_in_errors_and_keys_and_its_failures_can_still_be_settled() {
    let site =
        Site::with(Db::new(Server::Postgres).await, |dashboard| dashboard.mask(["card", "amount"])).await;
    let (db, cards) = (&site.shop.db, ["4111-2222-3333", "5500-6666-7777"]);
    db.enqueue(cards.map(|card| Message::json("cards", &json!({ "card": card })).unwrap().key(card))).await;
    let (insert, once) = (
        "INSERT INTO effects (n) VALUES ($1::bigint)",
        RetryPolicy { max_attempts: 1, ..RetryPolicy::default() },
    );
    let consumer =
        Consumer::sql(db.app.clone(), "cards", &["cards".into()], insert, &["payload.card".into()]).unwrap();
    Relay::new(&db.app)
        .retry(once)
        .drain(&mut Local::new().consumer(consumer.retry(once)).unwrap())
        .await
        .unwrap();
    assert_eq!(db.count("evenkeel_held WHERE error LIKE '%4111-2222%'").await, 1);
    // A run's error quotes a cell, and a run of one key has that key.
    site.shop.bill(1, &["7 4111-2222-3333 EUR 09:00"]);
    let scope = evenkeel_reconciler::Scope::date;
    let failed = site.reconciler.reconcile("payments", scope("2026-03-02")).await.unwrap_err();
    assert!(failed.to_string().contains(cards[0]), "{failed}");
    let one = evenkeel_reconciler::Scope { key: Some(vec!["41112222".into()]), ..scope("2026-03-01") };
    site.reconciler.reconcile("payments", one).await.unwrap();

    let (mut admin, mut program) = (site.browser("admin").await, site.program("admin").await);
    let groups = program.get("/api/v1/failures").await.json();
    let of_cards = groups["consumers"].as_array().unwrap().iter().filter(|group| group["owner"] == "cards");
    let errors: Vec<_> = of_cards.map(|group| group["error"].as_str().unwrap()).collect();
    assert!(errors.len() == 2 && errors[0] != errors[1], "{errors:?}");
    let group = admin.get(&format!("/failures/group?consumer=cards&error={}", encoded(errors[0]))).await;
    assert!(group.text.contains("1 message with one error"), "{}", group.text);
    let which = json!({ "consumer": "cards", "error": errors[0], "all": true });
    assert_eq!(program.post("/api/v1/dead-letters/discard", which).await.json()["count"], 1);

    let mut replies = vec![group];
    for path in ["messages", "dead-letters", "failures", "runs", "jobs", "status", "alerts", "audit"] {
        replies.push(program.get(&format!("/api/v1/{path}")).await);
    }
    for page in ["/", "/messages", "/failures", "/jobs", "/jobs/payments", "/runs/2", "/runs/3", "/audit"] {
        replies.push(admin.get(page).await);
    }
    for Reply { status, text, .. } in replies {
        assert!(
            status == 200 && !cards.iter().chain(&["41112222"]).any(|card| text.contains(card)),
            "{text}"
        );
    }
}
