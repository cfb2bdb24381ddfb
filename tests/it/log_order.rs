//! Transactions that overlap, on the databases that let them.

use evenkeel_consumer::Local;
use evenkeel_outbox::{Outbox, Status};
use evenkeel_store::sql;
use evenkeel_tests::Server;

use crate::rig::{Broker, Rig};

const SERVERS: [Server; 3] = [Server::Postgres, Server::MySql, Server::MariaDb];

#[tokio::test(flavor = "multi_thread")]
async fn an_open_transaction_holds_nothing_up_and_is_published_when_it_commits() {
    for server in SERVERS {
        let mut rig = Rig::new(server, Broker::Kafka).await;
        let mut session =
            rig.db.app.for_handlers(std::time::Duration::from_secs(600)).session().await.unwrap();
        // Committed rows on both sides of the open ones.
        rig.enqueue_numbers(1000..1200, 5).await;
        let mut slow = session.begin().await.unwrap();
        let early = (0..300).map(|n| rig.message("slow", n, ""));
        let ids = Outbox::new().enqueue_all(&mut slow.connection(), early).await.unwrap();
        rig.start();
        rig.enqueue_numbers(1200..3000, 5).await;
        rig.db.expect_effects(1000..3000).await;

        rig.stop().await;
        Outbox::new().enqueue(&mut slow.connection(), rig.message("slow", 300, "")).await.unwrap();
        slow.commit().await.unwrap();
        rig.until_status(&ids[0], Status::Pending).await;
        assert_eq!(rig.db.messages().backlog().await.unwrap().pending, 301);
        rig.start();
        rig.db.expect_effects((0..=300).chain(1000..3000)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_transaction_that_writes_a_key_later_comes_later_though_it_began_first() {
    for server in SERVERS {
        let mut rig = Rig::new(server, Broker::Local).await;
        let mut session = rig.db.app.session().await.unwrap();
        let mut first = session.begin().await.unwrap();
        Outbox::new().enqueue(&mut first.connection(), rig.message("other", 0, "")).await.unwrap();
        rig.db.enqueue([rig.message("k", 1, "")]).await;
        sql("SAVEPOINT a").script(&mut first).await.unwrap();
        Outbox::new().enqueue(&mut first.connection(), rig.message("k", -1, "")).await.unwrap();
        sql("ROLLBACK TO SAVEPOINT a; SAVEPOINT b").script(&mut first).await.unwrap();
        Outbox::new().enqueue(&mut first.connection(), rig.message("k", 2, "")).await.unwrap();
        first.commit().await.unwrap();
        rig.start();
        rig.db.expect_effects(0..=2).await;
    }
}

/// Every read falls between two steps of the writers, and must give exactly what has committed.
#[tokio::test(flavor = "multi_thread")]
async fn seeded_interleavings_of_writers_lose_and_reorder_nothing() {
    for server in SERVERS {
        let rig = Rig::new(server, Broker::Local).await;
        let patient = rig.db.app.for_handlers(std::time::Duration::from_secs(600));
        let mut local = Local::new().consumer(rig.consumer()).unwrap();
        let (mut random, mut committed, mut n) = (fastrand::Rng::with_seed(11), Vec::new(), 0);
        let mut writers = Vec::new();
        for _ in 0..4 {
            writers.push((patient.session().await.unwrap(), Vec::new()));
        }
        for _ in 0..250 {
            let writer = random.usize(..4);
            let (session, open) = &mut writers[writer];
            match random.u8(..10) {
                0..=4 => {
                    if open.is_empty() {
                        sql("BEGIN").script(session).await.unwrap();
                    }
                    // Now and then more than a first page.
                    for _ in 0..if random.u8(..20) == 0 { 100 } else { 1 } {
                        n += 1;
                        let insert = sql(
                            "INSERT INTO evenkeel_outbox (topic, message_key, payload) VALUES ($1, $2, $3)",
                        );
                        let payload = format!("{{\"n\": {n}}}");
                        insert
                            .bind(&rig.topic.name)
                            .bind(writer.to_string())
                            .bind(payload.as_bytes())
                            .execute(session)
                            .await
                            .unwrap();
                        open.push(n);
                    }
                }
                5 | 6 => {
                    sql("COMMIT").script(session).await.unwrap();
                    committed.append(open);
                }
                7 => {
                    sql("ROLLBACK").script(session).await.unwrap();
                    open.clear();
                }
                _ => {
                    rig.relay().drain(&mut local).await.unwrap();
                    assert_eq!(rig.db.count("effects").await, committed.len() as i64, "{server:?}");
                }
            }
        }
        rig.relay().drain(&mut local).await.unwrap();
        rig.db.expect_effects(committed).await;
    }
}
