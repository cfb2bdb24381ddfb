//! Request keys and forward-only transitions.

use std::time::Duration;

use evenkeel_consumer::{Request, RequestKeys, Transition, Transitions};
use evenkeel_tests::{Db, Server, until};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::rig::record;

on_every_database!(
    racing_repeats_get_the_first_result_and_a_different_request_is_refused,
    expired_request_keys_are_removed,
    a_state_only_moves_forward_and_one_racer_moves_it,
);

/// Records `n` unless the request is a repeat, and returns the result. A negative `n` rolls back.
async fn pay(db: &Db, keys: &RequestKeys, (scope, key): (&str, &str), request: Value, n: i64) -> Option<i64> {
    let mut session = db.app.session().await.unwrap();
    let mut tx = session.begin().await.unwrap();
    let result = match keys.start(&mut tx.connection(), scope, key, &request).await.unwrap() {
        Request::Repeat(result) => Some(result),
        Request::Different => None,
        Request::First(started) => {
            record(tx.connection(), None, n).await.unwrap();
            Some(started.finish(&mut tx.connection(), n).await.unwrap())
        }
    };
    if n < 0 { tx.rollback().await } else { tx.commit().await }.unwrap();
    result
}

async fn racing_repeats_get_the_first_result_and_a_different_request_is_refused(db: Db) {
    let (keys, request) = (RequestKeys::new(&db.app), || json!({ "cents": 5, "to": "bob" }));
    assert_eq!(pay(&db, &keys, ("ann", "k"), request(), -1).await, Some(-1));
    let results = join_all((1..=10).map(|n| pay(&db, &keys, ("ann", "k"), request(), n))).await;
    let [(_, first)] = db.effects().await[..] else { panic!("it must take effect once") };
    assert_eq!(results, [Some(first); 10]);

    assert_eq!(pay(&db, &keys, ("ann", "k"), json!({ "cents": 6, "to": "bob" }), 20).await, None);
    assert_eq!(pay(&db, &keys, ("eve", "k"), request(), 30).await, Some(30));
    assert_eq!(pay(&db, &keys, ("ann", "K"), request(), 40).await, Some(40));
}

async fn expired_request_keys_are_removed(db: Db) {
    let brief = RequestKeys::new(&db.app).retention(Duration::from_millis(100));
    pay(&db, &RequestKeys::new(&db.app), ("", "lasting"), json!(1), 1).await;
    pay(&db, &brief, ("", "brief"), json!(1), 2).await;
    until("only the lasting one is left", async || {
        assert_eq!(pay(&db, &brief, ("", "lasting"), json!(1), 3).await, Some(1));
        db.count("evenkeel_requests").await == 1
    })
    .await;
}

fn orders() -> Transitions {
    Transitions::new("orders", "id", "status")
        .stage(["placed"])
        .stage(["paid", "cancelled"])
        .stage(["it's shipped"])
}

async fn advance(
    db: &Db,
    orders: &Transitions,
    key: impl Into<evenkeel_store::Value<'_>>,
    to: &str,
) -> Result<Transition, String> {
    let mut session = db.app.session().await.unwrap();
    let mut tx = session.begin().await.unwrap();
    let outcome = orders.advance(&mut tx.connection(), key, to).await.map_err(|error| error.to_string());
    tx.commit().await.unwrap();
    outcome
}

async fn a_state_only_moves_forward_and_one_racer_moves_it(db: Db) {
    db.create_table("orders", "id BIGINT PRIMARY KEY, status VARCHAR(20)").await;
    db.run("INSERT INTO orders VALUES (1, 'placed'), (2, 'placed')").await;
    let orders = orders();
    let to = async |state| advance(&db, &orders, 1_i64, state).await;
    let raced = join_all([(); 8].map(|()| to("paid"))).await;
    assert_eq!(
        raced.iter().filter(|outcome| **outcome == Ok(Transition::Applied { from: "placed".into() })).count(),
        1
    );
    assert_eq!(raced.iter().filter(|outcome| **outcome == Ok(Transition::AlreadyThere)).count(), 7);
    for earlier in ["placed", "cancelled"] {
        assert_eq!(to(earlier).await, Ok(Transition::Stale { current: "paid".into() }));
    }
    assert_eq!(to("it's shipped").await, Ok(Transition::Applied { from: "paid".into() }));
    assert!(to("lost").await.unwrap_err().contains("\"lost\" is not a state"));
    assert!(advance(&db, &orders, 3_i64, "paid").await.unwrap_err().contains("has 0 rows"));
    assert_eq!(db.count("orders WHERE status = 'placed'").await, 1);
}

#[tokio::test]
async fn a_transition_works_on_an_enum_found_by_a_uuid() {
    let (db, id) = (Db::new(Server::Postgres).await, "7b0f6a0e-5a55-4a0c-9d2e-1f6f0c2b8a11");
    db.run("CREATE TYPE state AS ENUM ('placed', 'paid')").await;
    db.create_table("orders", "id uuid PRIMARY KEY, status state").await;
    db.run(&format!("INSERT INTO orders VALUES ('{id}', 'placed')")).await;
    assert_eq!(
        advance(&db, &orders().key_type("uuid"), id, "paid").await,
        Ok(Transition::Applied { from: "placed".into() })
    );
}
