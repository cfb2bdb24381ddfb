//! Processes over shards: sharing them out, and going on while one is down.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_servers::Proxy;
use evenkeel_shard::{Keeper, Mover, Router};
use evenkeel_store::{Lease, sql};
use evenkeel_tests::{Db, Server, Topic, until};
use sqlx::Postgres;
use tokio_util::task::AbortOnDropHandle;

use super::{Fleet, bucket, deposit};

/// The URL of a shard, which for `cut_off` leads through the proxy.
fn through<'a>(proxy: &'a Proxy, cut_off: &'a Db) -> impl Fn(&Db) -> String + 'a {
    move |db| if db.name == cut_off.name { db.url_through(proxy.port()) } else { db.url.clone() }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn instances_share_the_shards_out_take_over_and_go_on_while_one_is_down() {
    let (fleet, topic) = tokio::join!(Fleet::new(Server::Postgres, 4), Topic::new());
    let proxy = Proxy::start(fleet.dbs[3].port()).unwrap();
    let url = through(&proxy, &fleet.dbs[3]);
    let config = fleet.config(4, &url) + &topic.section();
    let loads = async || {
        let mut loads = BTreeMap::<_, usize>::new();
        for db in &fleet.dbs {
            Lease::holders(&db.app).await.unwrap().into_iter().for_each(|(_, holder)| {
                *loads.entry(holder.rsplit_once('/').unwrap().0.to_owned()).or_default() += 1;
            });
        }
        Vec::from_iter(loads.into_values())
    };
    let mut first = fleet.dbs[0].spawn("relay", &config);
    until("one leads all", async || loads().await == [4]).await;
    let second = fleet.dbs[0].spawn("relay --listen 127.0.0.1:0", &config);
    until("each leads two", async || loads().await == [2, 2]).await;

    // The router too starts while the shard is down.
    proxy.refuse(true);
    proxy.cut();
    first.kill().await;
    let router = Router::<Postgres>::new(&fleet.listed(4, |db| url(db).parse().unwrap())).unwrap();
    for shard in 0..3 {
        let account = fleet.accounts_on(shard).next().unwrap();
        tokio::time::timeout(Duration::from_secs(8), deposit(&router, account, &topic.name))
            .await
            .unwrap()
            .unwrap();
    }
    until("the others' messages are out", async || topic.size() == 3).await;
    let (code, status) = fleet.output("status", &config).await;
    assert!(
        code == Some(2)
            && status.contains("shard c: 256 buckets")
            && status.contains("shard d: cannot connect"),
        "{status}"
    );
    let (metrics, ready) = (second.get("/metrics").await.1, second.get("/readyz").await);
    assert!(
        metrics.contains("evenkeel_shard_up{shard=\"d\"} 0")
            && metrics.contains("evenkeel_shard_up{shard=\"c\"} 1")
    );
    assert!(ready.0 == 503 && ready.1.starts_with("relay of shard d"), "{ready:?}");

    proxy.refuse(false);
    deposit(&router, fleet.accounts_on(3).next().unwrap(), &topic.name).await.unwrap();
    until("its message is out", async || topic.size() == 4).await;
    assert_eq!(fleet.run("messages list --shard d --format json", &config).await.lines().count(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_bucket_is_given_back_when_its_mover_dies_and_its_new_shard_is_down() {
    let fleet = Fleet::new(Server::Postgres, 2).await;
    let ([old, new], router) = ([&fleet.dbs[0], &fleet.dbs[1]], fleet.router::<Postgres>());
    let (proxy, account) = (Proxy::start(new.port()).unwrap(), fleet.accounts_on(0).next().unwrap());
    let shards = fleet.listed(2, |db| through(&proxy, new)(db).parse().unwrap());
    let mover = Mover::new(&shards).lease(Duration::from_secs(1)).patience(Duration::from_secs(20));
    deposit(&router, account, "t").await.unwrap();

    let mut session = new.admin.session().await.unwrap();
    let mut obstacle = session.begin().await.unwrap();
    sql("LOCK TABLE entries IN SHARE MODE").execute(&mut obstacle).await.unwrap();
    let moving = [bucket(account)];
    tokio::select! {
        ended = mover.move_to(&moving, "b") => panic!("{ended:?}"),
        () = until("half is copied", async || new.count("accounts").await == 1) => {}
    }
    proxy.refuse(true);
    proxy.cut();
    obstacle.rollback().await.unwrap();

    let _keeper =
        AbortOnDropHandle::new(tokio::spawn(Keeper::new(&old.app).shards(mover).run(std::future::pending())));
    assert_eq!(deposit(&router, account, "t").await.unwrap(), 2);
    until("people are told", async || old.count("evenkeel_alerts WHERE kind = 'move'").await == 1).await;
    proxy.refuse(false);
    until("the half copy is gone", async || new.count("accounts").await == 0).await;
    assert_eq!(fleet.counts("entries").await, [2, 0]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_shard_that_missed_a_migration_stops_no_other() {
    let (fleet, topic) = tokio::join!(Fleet::new(Server::Postgres, 2), Topic::new());
    for shard in 0..2 {
        deposit(&fleet.router::<Postgres>(), fleet.accounts_on(shard).next().unwrap(), &topic.name)
            .await
            .unwrap();
    }
    fleet.dbs[1].run("UPDATE evenkeel_migrations SET version = -version WHERE version > 1").await;
    let relay = fleet.dbs[0].spawn("relay", &(fleet.config(2, |db| db.url.clone()) + &topic.section()));
    relay.until_logged("run `evenkeel migrate`").await;
    until("the other's message is out", async || topic.size() == 1).await;
    fleet.dbs[1].run("UPDATE evenkeel_migrations SET version = abs(version)").await;
    until("its own is out", async || topic.size() == 2).await;
}
