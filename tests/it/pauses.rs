//! Only a person lifts a pause.

use std::time::Duration;

use evenkeel_servers::Proxy;
use evenkeel_store::{Database, Health, Pause};
use evenkeel_tests::{Db, Server, until};
use tokio_util::sync::CancellationToken;

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_lasts_through_an_outage_which_is_reported() {
    let db = Db::new(Server::Postgres).await;
    let set = async |by| Pause::set(&mut db.app.session().await.unwrap(), "relay:default", by).await.unwrap();
    set(Some("operator")).await;
    let proxy = Proxy::start(db.port()).unwrap();
    let database = Database::open(&db.url_through(proxy.port()).parse().unwrap()).unwrap();
    let (health, stop) = (Health::default(), CancellationToken::new());

    // The service starts in an outage, and later meets another.
    proxy.refuse(true);
    let mut wait = Box::pin(Pause::wait(&database, "relay:default", &health, &stop));
    let outages = async {
        for _ in 0..2 {
            proxy.refuse(true);
            proxy.cut();
            let is_reported = async || health.problem().is_some_and(|it| it.contains("cannot connect"));
            until("the outage is reported", is_reported).await;
            proxy.refuse(false);
            until("the pause is seen", async || health.problem().is_none()).await;
        }
    };
    tokio::select! {
        _ = &mut wait => panic!("the pause was lifted"),
        () = outages => {}
    }
    set(None).await;
    assert!(tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap().is_some());
}
