//! The JSON API does what its description says.

use std::collections::BTreeSet;

use evenkeel_tests::Server;

use super::*;

/// Whether a value has exactly the shape that a schema describes.
pub(super) fn fits(value: &Value, schema: &Value, document: &Value) -> bool {
    if let Some(path) = schema["$ref"].as_str() {
        return fits(value, document.pointer(&path[1..]).expect(path), document);
    }
    if let Some(choices) = schema["anyOf"].as_array() {
        return choices.iter().any(|choice| fits(value, choice, document));
    }
    let required = || schema["required"].as_array().into_iter().flatten().map(|name| name.as_str().unwrap());
    match (schema["type"].as_str(), value) {
        (Some("array"), Value::Array(items)) => {
            items.iter().all(|item| fits(item, &schema["items"], document))
        }
        (Some("object"), Value::Object(members)) => {
            let member = |name| {
                schema
                    .get("properties")
                    .map_or(Some(&schema["additionalProperties"]), |known| known.get(name))
            };
            required().all(|name| members.contains_key(name))
                && members
                    .iter()
                    .all(|(name, value)| member(name).is_some_and(|it| fits(value, it, document)))
        }
        (None, _)
        | (Some("string"), Value::String(_))
        | (Some("boolean"), Value::Bool(_))
        | (Some("null"), Value::Null) => true,
        (Some(other), _) => other == "integer" && value.is_i64(),
    }
}

on_every_database!(every_operation_answers_as_described);

async fn every_operation_answers_as_described(db: Db) {
    let site = Site::new(db).await;
    let (shop, mut admin) = (&site.shop, site.program("admin").await);
    let document = site.nobody().get("/api/v1/openapi.json").await.json();
    let [small, large, third, manual] = [
        shop.compensation(101).await,
        shop.compensation(102).await,
        shop.compensation(103).await,
        shop.compensation(2).await,
    ];
    shop.db
        .run(&format!("UPDATE evenkeel_compensations SET status = 'failed' WHERE id = {}", third.id))
        .await;
    tokio::spawn(Dashboard::new(site.reconciler.clone()).keep_history(std::future::pending()));
    evenkeel_tests::until("a sample is taken", async || shop.db.count("evenkeel_samples").await > 0).await;

    let ignored = shop.discrepancy(104).await.id;
    shop.desk
        .ignore(&crate::reconcile::person("olga", Role::Operator), ignored, None, "a test")
        .await
        .unwrap();
    let (why, none) = (|| json!({ "reason": "because" }), || json!({}));
    let (one, case) = (small.id.to_string(), large.discrepancy.to_string());
    let gets = "status history alerts instances services shards messages failures dead-letters jobs runs discrepancies discrepancies/aging compensations audit me users";
    let mut calls: Vec<_> = gets.split(' ').map(|path| (path, String::new(), None)).collect();
    calls.extend([
        ("messages/statuses", "?id=good&id=lost&id=unknown".into(), None),
        ("messages/{id}", encoded(HOSTILE), None),
        ("runs/{id}", "1".into(), None),
        ("discrepancies/statuses", format!("?id={case}"), None),
        ("compensations/statuses", format!("?id={one}"), None),
        ("compensations/{id}", one.clone(), None),
        ("services/pause", String::new(), Some(json!({ "service": "relay:default" }))),
        ("services/resume", String::new(), Some(json!({ "service": "relay:default" }))),
        ("messages/retry", String::new(), Some(json!({ "ids": ["lost"] }))),
        ("messages/discard", String::new(), Some(json!({ "all": true }))),
        ("messages/replay", String::new(), Some(json!({ "all": true, "key": "good" }))),
        ("dead-letters/retry", String::new(), Some(json!({ "all": true }))),
        ("dead-letters/discard", String::new(), Some(json!({ "ids": ["bad"], "consumer": "billing" }))),
        ("jobs/{job}/run", "payments".into(), Some(json!({ "date": "2026-03-01" }))),
        ("discrepancies/{id}/comment", case.clone(), Some(json!({ "text": "seen" }))),
        ("discrepancies/{id}/assign", case.clone(), Some(json!({ "to": "operator" }))),
        ("compensations/approve", String::new(), Some(json!({ "ids": [large.id, 999] }))),
        ("compensations/{id}/reject", large.id.to_string(), Some(why())),
        ("discrepancies/{id}/propose", case.clone(), Some(why())),
        ("discrepancies/{id}/ignore", case.clone(), Some(why())),
        ("discrepancies/{id}", case, None),
        ("discrepancies/{id}/reopen", ignored.to_string(), Some(why())),
        ("compensations/{id}/approve", one, Some(none())),
        ("compensations/{id}/complete", manual.id.to_string(), Some(none())),
        ("compensations/{id}/retry", third.id.to_string(), Some(none())),
        ("users", String::new(), Some(json!({ "name": "eve", "role": "viewer" }))),
        ("users/{name}/invite", "viewer".into(), Some(json!({ "role": "operator" }))),
        ("invitations", String::new(), None),
        ("invitations/{id}/confirm", "1".into(), Some(none())),
        ("invitations/{id}/cancel", "1".into(), Some(none())),
        ("users/{name}/role", "approver".into(), Some(json!({ "role": "operator" }))),
        ("users/{name}/revoke", "approver".into(), Some(none())),
        ("users/{name}/remove", "approver".into(), Some(none())),
    ]);
    site.users().set_role(&User::shell(), "approver", Role::Admin).await.unwrap();
    let ivy = json!({ "name": "ivy", "role": "approver" });
    site.program("approver").await.post("/api/v1/users", ivy).await.json();
    let changes = calls.iter().filter(|(_, _, body)| body.is_some()).count();
    let (mut called, mut replies) = (BTreeSet::new(), BTreeMap::new());
    for (path, argument, body) in calls {
        let template = format!("/api/v1/{path}");
        let url = template.split_once('{').map_or(format!("{template}{argument}"), |(before, rest)| {
            format!("{before}{argument}{}", rest.split_once('}').unwrap().1)
        });
        let (method, reply) = match body {
            Some(body) => {
                let before = admin.last_entry("/api/v1/audit").await;
                let reply = admin.post(&url, body).await.json();
                assert_ne!(admin.last_entry("/api/v1/audit").await, before, "{url} is not in the audit log");
                ("post", reply)
            }
            None => ("get", admin.get(&url).await.json()),
        };
        let schema = &document["paths"][&template][method]["responses"]["200"]["content"]["application/json"]
            ["schema"];
        assert!(schema.is_object() && fits(&reply, schema, &document), "{url}: {reply}");
        called.insert(template);
        replies.insert(path, reply);
    }
    let described = document["paths"].as_object().unwrap().keys().filter(|path| !path.ends_with(".csv"));
    let described = described.filter(|path| !transactions::is_about_them(path));
    assert_eq!(described.cloned().collect::<BTreeSet<_>>(), called);

    let counts = [
        "messages/retry",
        "messages/discard",
        "messages/replay",
        "dead-letters/retry",
        "dead-letters/discard",
        "users/{name}/revoke",
    ];
    assert_eq!(counts.map(|path| replies[path]["count"].as_i64().unwrap()), [1, 1, 1, 2, 1, 1]);
    assert_eq!(
        replies["messages/statuses"].as_array().unwrap().iter().map(|it| &it["status"]).collect::<Vec<_>>(),
        ["published", "failed"]
    );
    assert_eq!(replies["messages/{id}"]["consumers"][0]["set_aside"]["status"], "parked");
    assert_eq!(
        [&replies["failures"]["consumers"][0]["count"], &replies["history"][0]["highest"]["open"]],
        [2, 6]
    );
    assert_eq!(replies["discrepancies/{id}/ignore"]["write_off"]["status"], "proposed");
    let logged = shop.db.count("evenkeel_audit WHERE actor = 'admin' AND action NOT LIKE '%.done'").await;
    assert_eq!(logged, changes as i64);
}

#[tokio::test(flavor = "multi_thread")]
async fn lists_are_paged_and_bad_input_is_named() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    let mut operator = site.program("operator").await;
    let first = operator.get("/api/v1/discrepancies?limit=4").await.json();
    let second =
        operator.get(&format!("/api/v1/discrepancies?limit=2&before={}", first["next"])).await.json();
    assert_eq!(
        (
            first["items"].as_array().unwrap().len(),
            second["items"].as_array().unwrap().len(),
            &second["next"]
        ),
        (4, 2, &Value::Null)
    );

    let many = vec!["x"; 501];
    for (path, body, status, cause) in [
        ("messages/discard", json!({}), 400, "give `ids`, or `all`"),
        ("messages/discard", json!({ "all": true, "topik": "orders" }), 400, "is not a parameter"),
        ("messages/discard", json!({ "all": true, "topic": "" }), 400, "`topic` is empty"),
        ("dead-letters/discard?all=true&consumer=", json!({}), 400, "`consumer` is empty"),
        ("messages/retry", json!({ "ids": many }), 400, "at most 500"),
        ("messages/retry", json!({ "ids": ["a\u{0}"] }), 400, "without NUL"),
        ("messages/retry", json!({ "ids": ["x".repeat(300_000)] }), 413, "256 KB"),
        ("discrepancies/one/comment", json!({ "text": "x" }), 400, "`id` must be a whole number"),
        ("discrepancies/1/ignore", json!({ "reason": "x", "version": 9 }), 409, "has new evidence"),
        ("jobs/payments/run", json!({ "date": "yesterday" }), 400, "write it like"),
        ("services/pause", json!({ "service": "consumer:billing" }), 404, "can be paused"),
    ] {
        let reply = operator.post(&format!("/api/v1/{path}"), body).await;
        assert!(reply.status == status && reply.text.contains(cause), "{path}: {reply:?}");
    }
}
