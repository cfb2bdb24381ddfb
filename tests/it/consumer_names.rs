//! A consumer's name: in Kafka's groups, and when it changes.

use std::sync::atomic::Ordering::SeqCst;

use evenkeel_consumer::{DeadLetterFilter, Local};
use evenkeel_outbox::Filter;
use evenkeel_servers::shared;
use evenkeel_tests::{Db, Server, Topic, unique, until};

use crate::rig::{Broker, Rig};

/// `staging` starts beside `production`, from a copy of all that `production` knows of its group.
async fn two_environments(partitions: i32, properties: &str) {
    let production = Db::new(Server::Postgres).await;
    let staging = Db::new(Server::MySql).await;
    let topic = Topic::missing(&shared::kafka(), partitions).create(&[]).await;
    let name = &topic.name;
    let kafka = format!("[kafka]\nbrokers = '{}'\nproperties = {{ {properties} }}\n", topic.brokers);
    let config = |db: &Db| kafka.clone() + &db.consumer_section(name, name);
    let _relay = production.spawn("relay", &kafka);
    let _first = [(); 2].map(|()| production.spawn("consume", &config(&production)));
    production.enqueue_numbers(name, 0..50, 20).await;
    production.expect_effects(0..50).await;

    let token = production.number("SELECT group_token FROM evenkeel_registrations").await;
    let copy = "INSERT INTO evenkeel_registrations (consumer, topics, group_token) VALUES";
    staging.run(&format!("{copy} ('{name}', '{name}', {token})")).await;
    let _second = staging.spawn("consume", &config(&staging));
    let moved = async |db: &Db| db.count("evenkeel_registrations WHERE group_suffix IS NOT NULL").await;
    until("one has moved", async || moved(&production).await + moved(&staging).await > 0).await;
    production.enqueue_numbers(name, 50..100, 20).await;
    production.expect_effects(0..100).await;
    staging.expect_effects(0..100).await;
    if partitions > 2 {
        assert_eq!(moved(&production).await, 0, "the one that was there first keeps its group");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn two_databases_with_one_consumer_name_each_get_all_messages() {
    two_environments(6, "").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_databases_each_get_all_of_a_single_partition() {
    two_environments(1, "").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_databases_each_get_all_with_the_newer_group_protocol() {
    two_environments(6, "'group.protocol' = 'consumer'").await;
}

on_every_rig!(a_renamed_consumer_is_refused_until_it_is_given_what_the_old_name_had);

async fn a_renamed_consumer_is_refused_until_it_is_given_what_the_old_name_had(mut rig: Rig) {
    let old = rig.topic.name.clone();
    let new = unique("invoicing");
    rig.db
        .enqueue([rig.message("free", 0, ""), rig.message("held", 1, "give up"), rig.message("held", 2, "")])
        .await;
    rig.start();
    rig.until_parked(1).await;
    until("all are settled", async || rig.db.count("evenkeel_inbox").await == 3).await;
    rig.stop().await;

    let kafka = if rig.broker == Broker::Kafka { rig.topic.section() } else { String::new() };
    let config = kafka.clone() + &rig.db.consumer_section(&new, &old);
    let refusal = rig.db.refusal("consume", &config).await;
    assert!(refusal.contains(&format!("evenkeel consumers rename {old} {new}")), "{refusal}");
    rig.db.json(&format!("consumers rename {old} {new}")).await;
    let refusal = rig.db.refusal("consume", &(kafka + &rig.db.consumer_section(&old, &old))).await;
    assert!(refusal.contains("was renamed"), "{refusal}");

    rig.db.messages().replay(&Filter::default()).await.unwrap();
    rig.db.enqueue([rig.message("held", 3, ""), rig.message("free", 4, "")]).await;
    let _all = rig.db.spawn("serve --listen 127.0.0.1:0", &config);
    until("all are settled", async || rig.db.count("evenkeel_inbox").await == 5).await;
    rig.db.expect_effects([0, 4]).await;
    rig.script.mended.store(true, SeqCst);
    assert_eq!(rig.dead_letters().retry(&DeadLetterFilter::default()).await.unwrap(), 1);
    rig.db.expect_effects(0..5).await;
    assert_eq!(rig.db.json("audit list --action consumers.rename").await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_consumer_starts_beside_a_running_one_or_once_it_is_added() {
    let mut rig = Rig::new(Server::Postgres, Broker::Kafka).await;
    rig.enqueue_numbers(0..10, 3).await;
    rig.start();
    until("it has read", async || {
        rig.db.number("SELECT sum(next_offset)::bigint FROM evenkeel_offsets").await == 10
    })
    .await;
    let [second, third] = ["second", "third"].map(unique);
    let [of_second, of_third] =
        [&second, &third].map(|name| rig.topic.section() + &rig.db.consumer_section(name, &rig.topic.name));
    let mut running = rig.db.spawn("consume", &of_second);
    until("the second has all", async || rig.db.count("effects").await == 20).await;
    running.terminate().await;

    assert!(rig.db.refusal("consume", &of_third).await.contains(&format!("evenkeel consumers add {third}")));
    rig.db.json(&format!("consumers add {third}")).await;
    let _running = rig.db.spawn("consume", &of_third);
    until("the third has all", async || rig.db.count("effects").await == 30).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_local_consumer_may_come_before_one_that_has_run() {
    let rig = Rig::new(Server::Postgres, Broker::Local).await;
    rig.enqueue_numbers(0..5, 1).await;
    rig.relay().drain(&mut Local::new().consumer(rig.consumer()).unwrap()).await.unwrap();
    let topics = [rig.topic.name.clone()];
    let new = evenkeel_consumer::Consumer::sql(rig.db.app.clone(), "new", &topics, "SELECT 1", &[]).unwrap();
    rig.enqueue_numbers(5..10, 1).await;
    let mut both = Local::new().consumer(new).unwrap().consumer(rig.consumer()).unwrap();
    rig.relay().drain(&mut both).await.unwrap();
    rig.db.expect_effects(0..10).await;
}
