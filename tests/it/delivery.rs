//! The suite that every database and both publishers pass: atomic, ordered, once.

use std::time::Duration;

use evenkeel_outbox::{Filter, Message, Outbox, Status};
use evenkeel_store::sql;
use evenkeel_tests::until;
use jiff::Timestamp;

use crate::rig::Rig;

on_every_rig!(
    committed_messages_take_effect_once_and_in_key_order,
    a_replay_is_published_and_changes_nothing,
    scheduled_messages_wait_hold_nothing_up_and_can_be_cancelled,
    an_unsendable_message_holds_only_its_key_until_it_is_discarded,
);

async fn committed_messages_take_effect_once_and_in_key_order(mut rig: Rig) {
    rig.enqueue_numbers(0..1500, 7).await;
    rig.start();
    let mut session = rig.db.app.session().await.unwrap();
    let mut tx = session.begin().await.unwrap();
    let undone = Outbox::new().enqueue(&mut tx.connection(), rig.message("0", -1, "")).await.unwrap();
    tx.rollback().await.unwrap();
    for n in 1500..1520 {
        let plain = sql("INSERT INTO evenkeel_outbox (topic, message_key, payload) VALUES ($1, $2, $3)");
        let payload = format!("{{\"n\": {n}}}");
        plain.bind(&rig.topic.name).bind("0").bind(payload.as_bytes()).execute(&mut session).await.unwrap();
    }
    rig.db.expect_effects(0..1520).await;

    rig.stop().await;
    assert_eq!(rig.db.count("evenkeel_messages WHERE status = 'published'").await, 1520);
    assert!(rig.db.messages().get(&undone).await.unwrap().is_none());
    rig.enqueue_numbers(1520..1530, 7).await;
    assert_eq!(rig.db.messages().backlog().await.unwrap().pending, 10);
    rig.start();
    rig.db.expect_effects(0..1530).await;
    rig.stop().await;
    assert_eq!(
        (rig.tally.handled(), rig.tally.duplicates()),
        (10, 0),
        "a clean stop leaves nothing to repeat"
    );
}

async fn a_replay_is_published_and_changes_nothing(mut rig: Rig) {
    rig.enqueue_numbers(0..300, 3).await;
    rig.start();
    until("all are published", async || rig.db.messages().backlog().await.unwrap().pending == 0).await;
    let messages = rig.db.messages();
    assert_eq!(messages.replay(&Filter::key(&rig.topic.name, 1)).await.unwrap(), 100);
    assert_eq!(
        messages.replay(&Filter { since: Some(Timestamp::now()), ..Filter::default() }).await.unwrap(),
        0
    );
    assert_eq!(
        messages.replay(&Filter { until: Some(Timestamp::now()), ..Filter::default() }).await.unwrap(),
        300
    );
    until("the repeats have come", async || rig.tally.duplicates() == 400).await;
    rig.db.expect_effects(0..300).await;
    assert_eq!(rig.db.count("evenkeel_messages").await, 300);
}

async fn scheduled_messages_wait_hold_nothing_up_and_can_be_cancelled(mut rig: Rig) {
    let (due, never) =
        (Timestamp::now().checked_add(Duration::from_secs(4)).unwrap(), Duration::from_secs(3600));
    let ids = (rig.db)
        .enqueue([
            rig.message("k", 3, "").deliver_at(due),
            rig.message("k", -1, "").deliver_at(due),
            rig.message("k", -2, "").deliver_in(never),
            rig.message("k", 1, "").deliver_at(Timestamp::UNIX_EPOCH.checked_add(never).unwrap()),
            rig.message("k", 2, ""),
        ])
        .await;
    assert_eq!(rig.db.count("evenkeel_messages WHERE status = 'scheduled'").await, 3);
    let messages = rig.db.messages();
    assert!(messages.cancel(&ids[1]).await.unwrap(), "before any relay has seen it");
    rig.start();
    rig.db.expect_effects(1..=3).await;
    let waited = rig.script.calls_of(3)[0].elapsed();
    assert!(Timestamp::now().checked_sub(waited).unwrap() >= due, "it came early");

    rig.until_status(&ids[0], Status::Published).await;
    assert!(!messages.cancel(&ids[0]).await.unwrap());
    assert!(messages.cancel(&ids[2]).await.unwrap());
    assert_eq!(rig.db.count("evenkeel_messages WHERE status = 'discarded'").await, 2);
    assert_eq!(rig.db.count("evenkeel_messages").await, 5);
}

async fn an_unsendable_message_holds_only_its_key_until_it_is_discarded(mut rig: Rig) {
    rig.db.enqueue([rig.message("stuck", 0, "")]).await;
    let topic = &rig.topic.name;
    (rig.db)
        .run(&format!(
            "INSERT INTO evenkeel_outbox (id, topic, message_key, payload, headers)
             VALUES ('bad-headers', '{topic}', 'stuck', '{{}}', '[1]'), ('bad-topic', 'no spaces', 'k', '{{}}', NULL),
                    ('no-topic', '{topic}-missing', NULL, '{{}}', NULL)"
        ))
        .await;
    let behind = rig.db.enqueue([rig.message("stuck", 100, ""), rig.message("free", 1, "")]).await;
    rig.start();
    rig.db.expect_effects([0, 1]).await;
    for (id, cause) in
        [("bad-headers", "not a JSON object"), ("bad-topic", "cannot name a topic"), ("no-topic", "-missing")]
    {
        let error = rig.until_status(id, Status::Failed).await.error.unwrap();
        assert!(error.contains(cause), "{error}");
    }

    // The hold outlives the relay.
    rig.stop().await;
    rig.start();
    let later = rig
        .db
        .enqueue((101..=2600).map(|n| rig.message("stuck", n, "")).chain([rig.message("free", 2, "")]))
        .await;
    rig.until_status(&later[2499], Status::Held).await;
    rig.until_status(&behind[0], Status::Held).await;
    rig.db.expect_effects(0..=2).await;
    assert_eq!(rig.db.count("evenkeel_messages WHERE status = 'held'").await, 2501);

    assert_eq!(rig.db.messages().discard(&Filter::id(&later[0])).await.unwrap(), 1);
    assert_eq!(rig.db.messages().discard(&Filter::id("bad-headers")).await.unwrap(), 1);
    rig.db.enqueue([Message::bytes(&rig.topic.name, "{\"n\": 2601}").key("stuck")]).await;
    rig.db.expect_effects([0, 1, 2, 100].into_iter().chain(102..=2601)).await;
    rig.until_status(&behind[0], Status::Published).await;
    rig.until_status("bad-headers", Status::Discarded).await;
}
