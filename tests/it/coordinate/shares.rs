//! Participants that hang, beside one that is healthy.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use axum::{Router, routing::post};
use evenkeel_coordinator::{Saga, Status, Step};
use evenkeel_tests::{Db, Server, until};
use futures_util::future::try_join_all;
use tokio_util::sync::CancellationToken;

use super::{Instance, coordinator, millis, participant::listen, until_status};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn participants_that_hang_leave_room_for_a_healthy_one_and_catch_up_when_they_recover() {
    let db = Db::new(Server::Postgres).await;
    let (recovered, calls) = (CancellationToken::new(), Arc::new(AtomicUsize::new(0)));
    let hang = {
        let (recovered, calls) = (recovered.clone(), calls.clone());
        async move || {
            calls.fetch_add(1, Ordering::SeqCst);
            recovered.cancelled().await;
        }
    };
    let routes = Router::new().route("/healthy", post(async || {})).fallback(hang);
    let ((gateway, _gateway), (other, _other)) = (listen(routes.clone()).await, listen(routes).await);
    let one = || coordinator(&db, &gateway, 1).allow(&other).unwrap().call_timeout(millis(600_000));
    let (caller, _instance) = (one(), Instance::start(one()));
    let saga = |id: &str, url: String| Saga::new(id).step(Step::new(&url, &()).unwrap().compensate(url));

    // One hangs on the healthy one's host, and the other has a URL for each call.
    let url = |n: usize| {
        if n.is_multiple_of(2) { format!("{gateway}hangs") } else { format!("{other}accounts/{n}") }
    };
    try_join_all((0..1500).map(|n| caller.start(saga(&n.to_string(), url(n))))).await.unwrap();
    until("most of the room is taken", async || calls.load(Ordering::SeqCst) > 200).await;
    caller.start(saga("healthy", format!("{gateway}healthy")).timeout(millis(30_000))).await.unwrap();
    until_status(&caller, "healthy", Status::Committed).await;

    recovered.cancel();
    until("all commit", async || db.count("evenkeel_transactions WHERE status = 'committed'").await == 1501)
        .await;
    assert_eq!(calls.load(Ordering::SeqCst), 1500);
}
