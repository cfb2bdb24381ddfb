//! A `Database` opens a limited number of connections, and no work is stuck or starved for want of one.

use std::time::Duration;

use evenkeel_outbox::Messages;
use evenkeel_store::{Database, Lease, Session, sql};
use evenkeel_tests::{Db, Server};
use futures_util::{FutureExt, future::join_all};
use sqlx::postgres::PgPoolOptions;
use tokio::time::timeout;

fn pool_of_three(db: &Db) -> sqlx::PgPool {
    PgPoolOptions::new().max_connections(3).connect_lazy(&db.url).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn two_hundred_calls_at_once_open_no_more_connections_than_the_pool_may_have() {
    let db = Db::new(Server::Postgres).await;
    let id = db.enqueue_numbers("orders", 0..1, 1).await.remove(0).to_string();
    let pool =
        PgPoolOptions::new().max_connections(3).connect_lazy(&format!("{}?application_name=shop", db.url));
    let pool = pool.unwrap();
    // As a service that makes a handle for each request.
    let handles: Vec<_> = (0..200).map(|_| Messages::new(&pool)).collect();
    for found in join_all(handles.iter().map(|messages| messages.get(&id))).await {
        assert!(found.unwrap().is_some());
    }
    let open =
        db.count("pg_stat_activity WHERE datname = current_database() AND application_name = 'shop'").await;
    assert!((1..=3).contains(&open), "{open} are open");
}

#[tokio::test(flavor = "multi_thread")]
async fn work_that_holds_a_connection_can_always_get_another() {
    let db = Db::new(Server::Postgres).await;
    let database = Database::from(pool_of_three(&db));
    let nested = async |_| {
        let _outer = database.session().await?;
        let _middle = database.session().await?;
        sql("SELECT 1").execute(&mut database.session().await?).await
    };
    assert!(join_all((0..12).map(nested)).await.iter().all(Result::is_ok));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_is_renewed_while_other_work_waits_for_connections() {
    let db = Db::new(Server::Postgres).await;
    let database = Database::from(pool_of_three(&db));
    let take = async || database.session().await.unwrap();
    let _held: Vec<Session> = join_all([take(), take(), take()]).await;
    let mut waiting = Box::pin(take());

    let term = Duration::from_secs(3);
    let lease = Lease::acquire(&database, "job", "me", term).await.unwrap().unwrap();
    let kept = async {
        tokio::select! {
            error = lease.keep() => panic!("{error}"),
            _ = &mut waiting => panic!("a fourth connection was opened"),
        }
    };
    assert!(timeout(term, kept).await.is_err());
    lease.trust().unwrap();
    assert!(waiting.now_or_never().is_none());
}
