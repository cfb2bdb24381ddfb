//! Many messages that a consumer holds: setting them aside, and releasing them.

use std::{fs, sync::atomic::Ordering::SeqCst, time::Duration};

use evenkeel_consumer::{DeadLetterFilter, Decision, State};
use evenkeel_outbox::Filter;
use evenkeel_tests::{Db, Server, repository, until};
use rdkafka::admin::AdminOptions;

use crate::rig::{Broker, Rig};

const BRIEF: Duration = Duration::from_millis(600);

on_every_database!(
    one_decision_covers_all_of_a_keys_messages_that_are_older_than_the_inbox,
    messages_behind_a_failed_one_are_set_aside_in_large_batches,
);

#[tokio::test(flavor = "multi_thread")]
async fn dead_letters_of_partitions_that_are_gone_can_be_retried() {
    let mut rig = Rig::new(Server::Postgres, Broker::Kafka).await;
    rig.db.enqueue((0..30).map(|n| rig.message(&n.to_string(), n, "give up"))).await;
    rig.start();
    rig.until_parked(30).await;
    rig.stop().await;
    rig.topic.admin().delete_topics(&[&rig.topic.name], &AdminOptions::new()).await.unwrap();
    rig.topic.partitions = 1;
    rig.topic = rig.topic.clone().create(&[]).await;
    assert_eq!(rig.dead_letters().retry(&DeadLetterFilter::default()).await.unwrap(), 30);
    // As a crash in the middle of their attempts leaves them.
    rig.db.run("UPDATE evenkeel_held_keys SET claimed = 1 WHERE part LIKE '%/2'").await;

    rig.script.mended.store(true, SeqCst);
    rig.db.enqueue((0..30).map(|n| rig.message(&n.to_string(), n + 30, ""))).await;
    rig.start();
    // The consumer was down when the old topic went, so it cannot know that it had read all of it.
    until("it stops", async || rig.db.count("evenkeel_losses").await > 0).await;
    rig.db.json(&format!("consumers resume {} --accept-loss --reason tests", rig.topic.name)).await;
    rig.db.expect_effects(0..60).await;
}

async fn one_decision_covers_all_of_a_keys_messages_that_are_older_than_the_inbox(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    let ids = rig.db.enqueue_numbers(&rig.topic.name, 0..200, 1).await;
    rig.start();
    rig.db.expect_effects(0..200).await;
    rig.stop().await;
    rig.start_with(rig.relay(), rig.consumer().retention(BRIEF));
    until("the inbox is empty", async || rig.db.count("evenkeel_inbox").await == 0).await;
    rig.stop().await;
    rig.db.run("DELETE FROM effects").await;
    rig.db.messages().replay(&Filter::default()).await.unwrap();
    rig.start_with(rig.relay(), rig.consumer().retention(BRIEF));
    until("all are held", async || rig.db.count("evenkeel_held").await == 200).await;
    rig.stop().await;
    rig.start();
    rig.enqueue_numbers(200..201, 1).await;
    until("a new one waits too", async || rig.db.count("evenkeel_held").await == 201).await;

    let (letters, all, name) = (rig.dead_letters(), DeadLetterFilter::default(), &rig.topic.name);
    let counts = [(name.clone(), State::Held, 1), (name.clone(), State::Parked, 200)];
    assert_eq!(letters.counts().await.unwrap(), counts);
    // The first release stored them unmarked.
    rig.db.run("UPDATE evenkeel_held SET error = NULL, due_at = NULL WHERE state = 'held'").await;
    let folder = rig.db.dialect().pick("postgres", "mysql", "sqlite");
    let step =
        fs::read_to_string(repository().join(format!("migrations/{folder}/0011_payload_text.sql"))).unwrap();
    // On MySQL, all of a step must be safe to repeat.
    rig.db.run(if folder == "mysql" { &step } else { step.split_once(";\n").unwrap().0 }).await;
    assert_eq!(letters.counts().await.unwrap(), counts);
    let listed = rig.until_parked(200).await;
    assert!(listed.iter().all(|letter| letter.status == State::Parked && letter.due_at.is_none()));

    // A decision about one message says nothing of the others.
    assert_eq!(letters.retry(&DeadLetterFilter::id(&ids[0])).await.unwrap(), 1);
    assert_eq!(letters.retry(&DeadLetterFilter::id(&ids[5])).await.unwrap(), 1);
    assert_eq!(letters.discard(&DeadLetterFilter::id(&ids[7])).await.unwrap(), 1);
    until("the second has had its turn", async || {
        rig.db.count(&format!("evenkeel_held WHERE id = '{}' AND state = 'parked'", ids[1])).await == 1
    })
    .await;
    rig.db.expect_effects([0]).await;

    let [group] = &letters.failures(10).await.unwrap()[..] else { panic!("they have one error") };
    assert_eq!((group.count, group.seen), (197, letters.preview(&all, Decision::Retry).await.unwrap()));
    assert_eq!(letters.expecting(Some(group.seen)).retry(&all).await.unwrap(), 197);
    rig.db.expect_effects((0..=200).filter(|n| *n != 7)).await;
}

async fn messages_behind_a_failed_one_are_set_aside_in_large_batches(db: Db) {
    let mut rig = Rig::over(db, Broker::Local).await;
    rig.db.enqueue([rig.message("0", -1, "give up")]).await;
    rig.enqueue_numbers(0..2000, 1).await;
    rig.start();
    until("all are held", async || rig.db.count("evenkeel_held").await == 2001).await;
    let transactions = rig.db.number("SELECT count(DISTINCT batch) FROM evenkeel_inbox").await;
    assert!(transactions < 50, "it took {transactions} transactions");
}
