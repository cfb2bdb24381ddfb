//! The dashboard over shards, one of which is down.

use evenkeel_shard::Shards;
use evenkeel_tests::Server;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn the_dashboard_covers_every_shard_that_is_up() {
    let (own, east, west) =
        tokio::join!(Db::new(Server::Sqlite), Db::new(Server::Sqlite), Db::new(Server::Sqlite));
    let node = |url: &str| url.parse().unwrap();
    Shards::new([("east", node(&east.url)), ("west", node(&west.url))]).unwrap().migrate(None).await.unwrap();
    for (db, id) in [(&east, "dawn"), (&west, "dusk")] {
        db.enqueue([Message::bytes("nowhere", "{}").id(id).key(format!("key of {id}"))]).await;
        let once = RetryPolicy { max_attempts: 1, ..RetryPolicy::default() };
        Relay::new(&db.app).retry(once).drain(&mut Local::new()).await.unwrap();
    }
    let gone = format!("sqlite:{}/gone.db", own.folder.path().display());
    let shards =
        Shards::new([("east", node(&east.url)), ("north", node(&gone)), ("west", node(&west.url))]).unwrap();
    let site = Site::with(own, |dashboard| dashboard.shards(&shards)).await;
    let (mut ada, mut program) = (site.browser("admin").await, site.program("admin").await);

    for (page, says) in [
        ("/", "5 messages have failed"),
        ("/", "The shard north cannot be used"),
        ("/shards", "title=\"512-1023\">512"),
        ("/failures", "3 messages at the relay"),
        ("/messages?shard=west", "dusk"),
        ("/messages?q=key+of+dusk", "id=dusk"),
        ("/message?id=dusk", "no local consumer reads"),
        ("/instances", "relay:default@west"),
    ] {
        let reply = ada.get(page).await;
        assert!(reply.status == 200 && reply.text.contains(says), "{page}: {}", reply.text);
    }
    let document = site.nobody().get("/api/v1/openapi.json").await.json();
    let listed = program.get("/api/v1/shards").await.json();
    assert!(api::fits(&listed[2], &json!({ "$ref": "#/components/schemas/Shard" }), &document), "{listed}");
    assert_eq!((&listed[2]["outbox"]["failed"], listed[1]["error"].is_string()), (&json!(1), true));
    assert_eq!(program.get("/api/v1/messages?shard=south").await.status, 404);

    program.post("/api/v1/services/pause", json!({ "service": "relay:default@west" })).await.json();
    assert_eq!((east.count("evenkeel_pauses").await, west.count("evenkeel_pauses").await), (0, 1));
    let discarded = program.post("/api/v1/messages/discard", json!({ "all": true, "shard": "east" })).await;
    assert_eq!(discarded.json()["count"], 1);
    let retried = program.post("/api/v1/messages/retry", json!({ "ids": ["dawn", "dusk"] })).await;
    assert!(retried.text.contains("shard north; messages changed on the others: 1"), "{}", retried.text);
}
