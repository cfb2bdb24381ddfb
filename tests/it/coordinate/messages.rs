//! Held messages.

use std::sync::Arc;

use axum::{Router, routing::get};
use evenkeel_coordinator::{Branch, Error, HeldMessage, Op, Phase, Status};
use evenkeel_tests::{Db, Server};
use tokio::sync::Notify;

use super::{
    Instance, coordinator, millis,
    participant::{AnyGuard, Scripted, listen},
    until_status,
};

on_every_database!(
    a_message_whose_transaction_stays_open_past_the_check_back_is_sent_if_and_only_if_that_commits,
    the_first_verdict_stands,
);

async fn a_message_whose_transaction_stays_open_past_the_check_back_is_sent_if_and_only_if_that_commits(
    db: Db,
) {
    // The sender has a database of its own, since an open transaction on SQLite would hold up the log.
    let log = Db::new(Server::Sqlite).await;
    let (guard, asked) = (AnyGuard::new(&db), Arc::new(Notify::new()));
    let (answering, asking) = (guard.clone(), asked.clone());
    let check = async move |branch: Branch| {
        asking.notify_one();
        answering.answer(&branch).await
    };
    let (url, _server) = listen(Router::new().route("/", get(check))).await;
    let (caller, _instance) = (coordinator(&log, &url, 5), Instance::start(coordinator(&log, &url, 5)));
    let message =
        |id| HeldMessage::new(id, &url).publish("orders", Some(id), &id).unwrap().check_after(millis(1));

    let mut session = db.app.session().await.unwrap();
    for (id, commits) in [("committed", true), ("rolled back", false)] {
        let mut tx = session.begin().await.unwrap();
        guard.mark_sent(tx.connection(), id).await.unwrap();
        caller.start(message(id)).await.unwrap();
        asked.notified().await;
        let early = tokio::time::timeout(millis(300), caller.wait(id)).await;
        assert!(early.is_err(), "the check-back did not wait: {early:?}");
        if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
        until_status(&caller, id, if commits { Status::Committed } else { Status::Aborted }).await;
    }

    caller.start(message("late")).await.unwrap();
    until_status(&caller, "late", Status::Aborted).await;
    let mut tx = session.begin().await.unwrap();
    assert!(matches!(guard.mark_sent(tx.connection(), "late").await, Err(Error::Conflict(_))));
    tx.rollback().await.unwrap();
    assert_eq!(log.count("evenkeel_outbox").await, 1);
    assert_eq!(log.count("evenkeel_outbox WHERE topic = 'orders' AND message_key = 'committed'").await, 1);
}

async fn the_first_verdict_stands(db: Db) {
    let participant = Scripted::start().await;
    let (url, one) = (&participant.url, || coordinator(&db, &participant.url, 5));
    let (caller, _instance) = (one(), Instance::start(one()));
    for id in ["sent", "dropped"] {
        let message = HeldMessage::new(id, url).call(url, &id).unwrap().publish("orders", None, &id).unwrap();
        assert_eq!(caller.start(message.check_after(millis(600_000))).await.unwrap().phase, Phase::Held);
    }
    for _ in 0..2 {
        let (first, second) = tokio::join!(caller.confirm("sent"), caller.confirm("sent"));
        first.and(second).and(caller.cancel("dropped").await).unwrap();
        assert!(matches!(caller.cancel("sent").await, Err(Error::Conflict(_))));
        assert!(matches!(caller.confirm("dropped").await, Err(Error::Conflict(_))));
    }
    until_status(&caller, "sent", Status::Committed).await;
    until_status(&caller, "dropped", Status::Aborted).await;
    assert_eq!(participant.requests().into_iter().map(|it| it.2).collect::<Vec<_>>(), ["\"sent\""]);
    assert_eq!((db.count("evenkeel_outbox").await, db.count("evenkeel_due").await), (1, 0));
}

#[tokio::test]
async fn a_message_whose_sender_never_answers_is_parked_and_can_still_be_confirmed() {
    let (db, participant) = (Db::new(Server::Postgres).await, Scripted::start().await);
    let (url, one) = (&participant.url, || coordinator(&db, &participant.url, 3));
    let (caller, _instance) = (one(), Instance::start(one()));
    participant.answer("msg 00", &[503]);
    caller.start(HeldMessage::new("m", url).call(url, &1).unwrap().check_after(millis(1))).await.unwrap();
    assert_eq!(until_status(&caller, "m", Status::Stuck).await.phase, Phase::Held);

    caller.confirm("m").await.unwrap();
    until_status(&caller, "m", Status::Committed).await;
    assert_eq!(participant.calls(), ["msg 00", "msg 00", "msg 00", "action 01"]);
    let (method, check, _) = participant.requests().remove(0);
    assert_eq!((method.as_str(), check.op), ("GET", Op::Check));

    let bad_topic = caller.start(HeldMessage::new("n", url).publish("no spaces", None, &1).unwrap()).await;
    assert!(bad_topic.unwrap_err().to_string().contains("cannot name a topic"));
}
