//! Payloads that plain SQL writes as text.

use evenkeel_outbox::{Filter, Kafka, Relay, testing};
use evenkeel_store::sql;
use evenkeel_tests::{Db, Topic};

on_every_database!(payload_text_arrives_as_it_was_written);

async fn payload_text_arrives_as_it_was_written(db: Db) {
    let topic = Topic::new().await;
    let texts = [r#"{"name": "王芳 😀"}"#, r#"{"name": "\u738b\u82b3"}"#, r"CORP\\new \x41", " ", ""];
    let mut session = db.app.session().await.unwrap();
    for text in texts {
        let insert =
            sql("INSERT INTO evenkeel_outbox (topic, message_key, payload_text) VALUES ($1, $2, $3)");
        insert.bind(&topic.name).bind("k").bind(text).execute(&mut session).await.unwrap();
    }
    let written = texts.map(|text| Some(text.as_bytes().to_vec()));
    let enqueued = testing::enqueued(&db.app, &topic.name).await.unwrap();
    assert_eq!(enqueued.into_iter().map(|message| message.payload).collect::<Vec<_>>(), written);

    let (relay, mut kafka) = (Relay::new(&db.app), Kafka::new(&topic.brokers).publisher());
    relay.drain(&mut kafka).await.unwrap();
    db.messages().replay(&Filter::default()).await.unwrap();
    relay.drain(&mut kafka).await.unwrap();
    let sent: Vec<_> = topic.records().into_iter().map(|record| record.payload).collect();
    assert_eq!(sent, [written.clone(), written].concat());
}
