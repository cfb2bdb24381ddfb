//! Writes that bypass the router, during a move and after it.

use std::time::Duration;

use evenkeel_store::{Backend, sql};
use evenkeel_tests::{Server, until};

use super::{Fleet, bucket};

on_every_driver!(a_shard_refuses_the_rows_of_a_bucket_that_it_does_not_have);

async fn a_shard_refuses_the_rows_of_a_bucket_that_it_does_not_have<DB: Backend>(server: Server) {
    let fleet = Fleet::new(server, 2).await;
    let account = fleet.accounts_on(0).next().unwrap();
    let insert = async |shard: usize, place: i64| {
        let insert = sql(format!("INSERT INTO seen VALUES ({account}, {place}, 0, {})", bucket(account)));
        insert.execute(&mut fleet.dbs[shard].app.session().await.unwrap()).await.map_err(|it| it.to_string())
    };
    insert(0, 1).await.unwrap();
    assert!(insert(1, 2).await.unwrap_err().contains("is on another shard"));

    fleet.mover().move_to(&[bucket(account)], "b").await.unwrap();
    assert!(insert(0, 3).await.unwrap_err().contains("is on another shard"));
    insert(1, 4).await.unwrap();
    super::deposit(&fleet.router::<DB>(), account, "t").await.unwrap();
    assert_eq!(fleet.counts("seen").await, [0, 2]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_write_that_commits_after_the_copy_was_compared_is_not_lost() {
    for server in [Server::Postgres, Server::MySql, Server::MariaDb] {
        let fleet = Fleet::new(server, 2).await;
        let account = fleet.accounts_on(0).next().unwrap();
        let moving = [bucket(account)];
        fleet.dbs[0].run(&format!("INSERT INTO accounts VALUES ({account}, {}, 1)", moving[0])).await;
        let mut session = fleet.dbs[0].admin.session().await.unwrap();
        let mut tx = session.begin().await.unwrap();
        sql("UPDATE accounts SET n = 2").execute(&mut tx).await.unwrap();

        let mover = fleet.mover().patience(Duration::from_secs(20));
        let moved = tokio::spawn(async move { mover.move_to(&moving, "b").await });
        let waiting = fleet.dialect().pick(
            "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
            "information_schema.processlist WHERE db = DATABASE() AND time > 0 AND id <> CONNECTION_ID() AND info LIKE '%accounts%'",
            "",
        );
        until("the move waits for the row", async || fleet.dbs[0].count(waiting).await > 0).await;
        tx.commit().await.unwrap();

        let refusal = moved.await.unwrap().unwrap_err().to_string();
        assert!(refusal.contains("changed since they were copied"), "{refusal}");
        fleet.mover().move_to(&moving, "b").await.unwrap();
        assert_eq!(fleet.counts("accounts WHERE n = 2").await, [0, 1]);
    }
}
