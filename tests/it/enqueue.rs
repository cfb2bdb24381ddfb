//! Enqueueing, and looking messages up.

use std::time::Duration;

use evenkeel_examples::{with_sea_orm, with_tokio_postgres};
use evenkeel_outbox::{Filter, Message, Outbox, Status, testing};
use evenkeel_store::sql;
use evenkeel_tests::{Db, Server};
use jiff::Timestamp;

on_every_database!(
    a_bad_message_is_refused_and_the_transaction_goes_on,
    messages_are_found_by_id_and_key_and_listed_in_pages,
    plain_sql_gets_a_ulid_of_the_present,
    a_batch_of_any_size_is_stored_whole_and_in_order,
);

async fn a_bad_message_is_refused_and_the_transaction_goes_on(db: Db) {
    let (outbox, good) = (Outbox::new(), || Message::bytes("orders", "x"));
    let mut session = db.app.session().await.unwrap();
    let mut tx = session.begin().await.unwrap();
    for (message, cause) in [
        (Message::bytes("my orders", "x"), "cannot name a topic"),
        (Message::bytes("", "x"), "cannot name a topic"),
        (Message::bytes("orders", vec![0; 1_000_001]), "too large, at 1000001 bytes"),
        (good().key("k".repeat(1025)), "the key has 1025 bytes"),
        (good().key("a\0b"), "NUL"),
        (good().header("h", "a\0b"), "NUL"),
        (good().header("ce_id", "1"), "set by the relay"),
        (good().id(""), "the id is empty"),
    ] {
        let error =
            outbox.enqueue_all(&mut tx.connection(), [good(), message]).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    outbox.enqueue(&mut tx.connection(), good()).await.unwrap();
    assert_eq!(outbox.enqueue_all(&mut tx.connection(), []).await.unwrap(), []);
    tx.commit().await.unwrap();
    assert_eq!(db.count("evenkeel_outbox").await, 1);
}

async fn messages_are_found_by_id_and_key_and_listed_in_pages(db: Db) {
    let ids = db.enqueue_numbers("orders", 0..25, 5).await;
    assert!(ids.is_sorted());
    db.enqueue([
        Message::tombstone("orders", "K"),
        Message::bytes("orders", "").key("k"),
        Message::bytes("other", "").key(3),
    ])
    .await;
    let messages = db.messages();
    let found = messages.get(&ids[7]).await.unwrap().unwrap();
    assert_eq!((found.key.as_deref(), found.status), (Some("2"), Status::Pending));
    assert!(Timestamp::now().duration_since(found.created_at).abs().as_secs() < 60);
    assert_eq!(messages.list(&Filter::key("orders", "k"), None, 10).await.unwrap().len(), 1);

    let (mut listed, mut before) = (Vec::new(), None);
    while let page @ [.., last] = &messages.list(&Filter::key("orders", 3), before, 2).await.unwrap()[..] {
        listed.extend(page.iter().map(|message| message.id.clone()));
        before = Some(last.seq);
    }
    assert_eq!(listed, [23, 18, 13, 8, 3].map(|n| ids[n].clone()));
    assert_eq!(messages.list(&Filter::status(Status::Pending), None, 100).await.unwrap().len(), 28);
    let payloads: Vec<_> =
        testing::enqueued(&db.app, "orders").await.unwrap().into_iter().skip(25).map(|m| m.payload).collect();
    assert_eq!(payloads, [None, Some(Vec::new())], "a tombstone is not an empty payload");
}

async fn plain_sql_gets_a_ulid_of_the_present(db: Db) {
    let rows = vec!["('orders', NULL, NULL)"; 500].join(", ");
    let mut session = db.app.session().await.unwrap();
    sql(format!("INSERT INTO evenkeel_outbox (topic, message_key, payload) VALUES {rows}"))
        .script(&mut session)
        .await
        .unwrap();
    assert_eq!(db.number("SELECT count(DISTINCT id) FROM evenkeel_messages").await, 500);
    for message in db.messages().list(&Filter::default(), None, 500).await.unwrap() {
        let digits: Vec<_> =
            message.id.chars().map(|c| "0123456789ABCDEFGHJKMNPQRSTVWXYZ".find(c).unwrap() as i64).collect();
        let millisecond = digits[..10].iter().fold(0, |time, digit| time * 32 + digit);
        assert_eq!(digits.len(), 26);
        assert!((millisecond - message.created_at.as_millisecond()).abs() < 2000, "{message:?}");
    }
}

async fn a_batch_of_any_size_is_stored_whole_and_in_order(db: Db) {
    let size = |n| if n < 24 { 900_000 } else { 1 };
    let ids = db.enqueue((0..9000).map(|n| Message::bytes("orders", vec![7; size(n)]))).await;
    let listed = db.messages().list(&Filter::default(), None, 10_000).await.unwrap();
    assert!(listed.iter().rev().map(|message| &message.id).eq(&ids));
    assert_eq!(db.count("evenkeel_outbox WHERE length(payload) = 900000").await, 24);
}

#[tokio::test]
async fn a_connection_with_no_transaction_is_refused_and_copy_enqueues() {
    let db = Db::new(Server::Postgres).await;
    let mut connection = <sqlx::PgConnection as sqlx::Connection>::connect(&db.url).await.unwrap();
    let error = Outbox::new().enqueue(&mut connection, Message::bytes("orders", "")).await.unwrap_err();
    assert!(error.to_string().contains("no transaction is open"), "{error}");

    let mut copy = connection
        .copy_in_raw("COPY evenkeel_outbox (topic, message_key, payload) FROM STDIN")
        .await
        .unwrap();
    copy.send(&b"orders\ta\t{}\norders\t\\N\t\\N\n"[..]).await.unwrap();
    copy.finish().await.unwrap();
    assert_eq!(db.count("evenkeel_messages WHERE status = 'pending'").await, 2);
}

#[tokio::test]
async fn a_writer_that_seeds_its_random_numbers_still_gets_distinct_ids() {
    let db = Db::new(Server::Postgres).await;
    db.run("DO $$ BEGIN FOR i IN 1..500 LOOP PERFORM setseed(0); INSERT INTO evenkeel_outbox (topic) VALUES ('orders'); END LOOP; END $$").await;
    assert_eq!(db.number("SELECT count(DISTINCT id) FROM evenkeel_outbox").await, 500);
}

#[tokio::test]
async fn other_database_libraries_enqueue_in_their_own_transactions() {
    let db = Db::new(Server::Postgres).await;
    db.create_table("orders", "id BIGINT PRIMARY KEY").await;
    let full =
        || Message::bytes("orders", [0, 255]).key("k").header("a", "b").deliver_in(Duration::from_secs(60));
    with_sea_orm::place_order(&db.url, 1, full()).await.unwrap();
    with_tokio_postgres::place_order(&db.url, 2, full()).await.unwrap();
    with_sea_orm::place_order(&db.url, 3, Message::tombstone("others", 3)).await.unwrap();
    with_tokio_postgres::place_order(&db.url, 4, Message::tombstone("others", 4)).await.unwrap();
    // The order is refused after the enqueue, which must go with it.
    with_sea_orm::place_order(&db.url, 1, full()).await.unwrap_err();
    with_tokio_postgres::place_order(&db.url, 1, full()).await.unwrap_err();

    assert_eq!(db.count("evenkeel_outbox").await, 4);
    for message in testing::enqueued(&db.app, "orders").await.unwrap() {
        assert_eq!((message.payload, message.status), (Some(vec![0, 255]), Status::Scheduled));
        assert_eq!(message.headers["a"], "b");
    }
}
