//! Databases that are dumped and restored.

use std::path::Path;

use evenkeel_consumer::Local;
use evenkeel_outbox::Outbox;
use evenkeel_servers::{Postgres, Run};
use evenkeel_tests::{Db, Topic, until};

use crate::rig::{Broker, Rig};

fn cluster() -> Postgres {
    tokio::task::block_in_place(|| Postgres::start_with(&[("fsync", "off")])).unwrap()
}

fn dump(postgres: &Postgres, db: &Db, file: &Path) {
    let mut dump = postgres.program("pg_dump");
    dump.args(["--no-privileges", "--clean", "--if-exists", "--dbname", &db.admin_url, "--file"])
        .arg(file)
        .run()
        .unwrap();
}

async fn restore(postgres: &Postgres, db: &Db, file: &Path) {
    let mut restore = postgres.program("psql");
    restore
        .args(["--quiet", "--set=ON_ERROR_STOP=1", "--dbname", &db.admin_url, "--file"])
        .arg(file)
        .run()
        .unwrap();
    db.admin.migrate(db.role()).await.unwrap();
    db.run(&format!("GRANT ALL ON effects TO {}", db.name)).await;
}

async fn use_up_transaction_ids(db: &Db, count: u32) {
    db.run(&format!(
        "DO $$ BEGIN FOR i IN 1..{count} LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_restored_into_a_fresh_cluster_arrives_with_no_manual_step() {
    let (old, new) = (cluster(), cluster());
    // The new cluster's ids are below the old ones, with and without a stored position, then among them, then above.
    for (relay_ran, used_in_new) in [(true, 0), (false, 0), (true, 2850), (true, 9000)] {
        let before = Rig::over(Db::on(&old.url()).await, Broker::Local).await;
        use_up_transaction_ids(&before.db, if used_in_new == 0 && relay_ran { 3000 } else { 0 }).await;
        let mut session = before.db.app.session().await.unwrap();
        let mut late = session.begin().await.unwrap();
        Outbox::new().enqueue(&mut late.connection(), before.message("late", 0, "")).await.unwrap();
        before.enqueue_numbers(1..100, 5).await;
        if relay_ran {
            before.relay().drain(&mut Local::new().consumer(before.consumer()).unwrap()).await.unwrap();
        }
        late.commit().await.unwrap();
        for start in (100..400).step_by(10) {
            before.enqueue_numbers(start..start + 10, 5).await;
        }
        let file = before.db.folder.path().join("dump.sql");
        dump(&old, &before.db, &file);

        let db = Db::empty_on(&new.url()).await;
        use_up_transaction_ids(&db, used_in_new).await;
        restore(&new, &db, &file).await;
        let mut after = Rig::over(db, Broker::Local).await;
        after.topic = before.topic.clone();
        let mut session = after.db.app.session().await.unwrap();
        let mut open = session.begin().await.unwrap();
        Outbox::new().enqueue(&mut open.connection(), after.message("open", 400, "")).await.unwrap();
        after.enqueue_numbers(401..500, 5).await;
        after.start();
        until("it leads", async || {
            after.db.count("evenkeel_subscriptions WHERE written_as = 'restored'").await == 1
        })
        .await;
        open.commit().await.unwrap();
        for start in (500..1000).step_by(5) {
            after.enqueue_numbers(start..start + 5, 5).await;
        }
        after.db.expect_effects(0..1000).await;
        after.stop().await;
        assert_eq!(after.tally.duplicates(), 0);
        assert_eq!(after.db.count("evenkeel_messages WHERE status <> 'published'").await, 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumers_database_restored_under_it_gets_the_lost_effects_again() {
    let postgres = cluster();
    let (orders, billing, topic) =
        (Db::on(&postgres.url()).await, Db::on(&postgres.url()).await, Topic::new().await);
    let _relay = orders.spawn("relay", &topic.section());
    let _consumer =
        billing.spawn("consume", &(topic.section() + &billing.consumer_section(&topic.name, &topic.name)));
    orders.enqueue_numbers(&topic.name, 0..200, 10).await;
    billing.expect_effects(0..200).await;
    let file = billing.folder.path().join("dump.sql");
    dump(&postgres, &billing, &file);
    orders.enqueue_numbers(&topic.name, 200..400, 10).await;
    billing.expect_effects(0..400).await;
    until("Kafka has the later offsets", async || topic.lag(&topic.name) == 0).await;

    restore(&postgres, &billing, &file).await;
    billing.admin.disconnect();
    billing.expect_effects(0..400).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sequence_that_was_left_behind_is_refused_with_the_remedy() {
    let rig = Rig::new(evenkeel_tests::Server::Postgres, Broker::Local).await;
    rig.enqueue_numbers(0..10, 1).await;
    rig.db.run("SELECT setval('evenkeel_outbox_seq', 1)").await;
    let error = rig.relay().run(Local::new(), std::future::pending()).await.unwrap_err().to_string();
    assert!(error.contains("setval('evenkeel_outbox_seq', 10)"), "{error}");
}
