//! No message outlives its transaction, also when its writer did not wait for the commit.

use std::time::Duration;

use evenkeel_consumer::{Local, Received};
use evenkeel_coordinator::{Branch, Guard};
use evenkeel_servers::Postgres;
use evenkeel_tests::{Db, Server, until};
use tokio::task::block_in_place;

use crate::rig::{Broker, Rig};

/// Its writers do not wait, and it is in no hurry to write for them.
async fn hasty_server() -> (Postgres, Rig) {
    let settings =
        [("synchronous_commit", "off"), ("wal_writer_delay", "10s"), ("bgwriter_lru_maxpages", "0")];
    let postgres = block_in_place(|| Postgres::start_with(&settings)).unwrap();
    let rig = Rig::over(Db::on(&postgres.url()).await, Broker::Kafka).await;
    (postgres, rig)
}

/// Returns once the relay has published a message and saved its position.
async fn start_relay(rig: &Rig) -> evenkeel_tests::Process {
    let relay = rig.db.spawn("relay", &rig.topic.section());
    rig.enqueue_numbers(0..1, 1).await;
    until("it has saved", async || rig.db.count("evenkeel_messages WHERE status = 'published'").await == 1)
        .await;
    relay
}

fn insert(rig: &Rig) -> String {
    format!("INSERT INTO evenkeel_outbox (topic) VALUES ('{}')", rig.topic.name)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_published_message_survives_a_crash_whether_or_not_the_server_shows_its_wal() {
    for hidden in [false, true] {
        let (mut postgres, rig) = hasty_server().await;
        if hidden {
            rig.db.run("REVOKE ALL ON FUNCTION pg_current_wal_flush_lsn FROM PUBLIC").await;
        }
        let _relay = start_relay(&rig).await;
        // The relay's next save would put the message on disk too, so it is kept waiting.
        let mut session = rig.db.admin.session().await.unwrap();
        let mut lock = session.begin().await.unwrap();
        evenkeel_store::sql("LOCK TABLE evenkeel_subscriptions").script(&mut lock).await.unwrap();
        rig.db.run(&insert(&rig)).await;
        until("it is on Kafka", async || rig.topic.size() == 2).await;
        postgres.stop();
        block_in_place(|| postgres.resume()).unwrap();
        rig.db.admin.disconnect();
        assert_eq!(rig.db.count("evenkeel_outbox").await, 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_published_before_a_synchronous_standby_has_it() {
    let (_postgres, rig) = hasty_server().await;
    let _relay = start_relay(&rig).await;
    let await_standby = async |name: &str| {
        rig.db.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'")).await;
        rig.db.run("SELECT pg_reload_conf()").await;
        // No view shows that every process has read the setting.
        tokio::time::sleep(Duration::from_millis(500)).await;
    };
    await_standby("absent").await;
    rig.db.run(&format!("BEGIN; SET LOCAL synchronous_commit = local; {}; COMMIT", insert(&rig))).await;
    until("the relay waits for the standby", async || {
        rig.db.count("pg_stat_activity WHERE wait_event = 'SyncRep'").await > 0
    })
    .await;
    assert_eq!(rig.topic.size(), 1);
    await_standby("").await;
    until("it is on Kafka", async || rig.topic.size() >= 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_and_guarded_work_wait_for_their_commit_whatever_the_default() {
    const NOTE: &str = "INSERT INTO effects (k, n) VALUES (current_setting('synchronous_commit'), 1)";
    let rig = Rig::new(Server::Postgres, Broker::Local).await;
    let options = rig.db.url.parse::<sqlx::postgres::PgConnectOptions>().unwrap();
    let hasty = sqlx::PgPool::connect_lazy_with(options.options([("synchronous_commit", "off")]));
    sqlx::query(NOTE).execute(&hasty).await.unwrap();

    let consumer = evenkeel_consumer::Consumer::new(hasty.clone(), "billing")
        .on(&rig.topic.name, async |_: Received, tx| Ok(sqlx::query(NOTE).execute(tx).await.map(drop)?));
    rig.enqueue_numbers(0..1, 1).await;
    rig.relay().drain(&mut Local::new().consumer(consumer).unwrap()).await.unwrap();
    let branch = Branch::from_query("gid=g&trans_type=saga&branch_id=01&op=action").unwrap();
    Guard::new(&hasty)
        .run(&branch, async |tx| Ok(sqlx::query(NOTE).execute(tx).await.map(drop)?))
        .await
        .unwrap();
    assert_eq!(
        Vec::from_iter(rig.db.effects().await.into_iter().map(|effect| effect.0)),
        ["off", "on", "on"]
    );
}
