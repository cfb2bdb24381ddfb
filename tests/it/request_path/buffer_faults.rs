//! A buffer goes on while its database is away, hangs or is slow, and loses nothing when it is killed.

use std::{collections::HashSet, sync::atomic::Ordering::SeqCst, time::Duration};

use evenkeel_buffer::{Buffer, Error};
use evenkeel_servers::{Postgres, Proxy};
use evenkeel_store::{Backend, sql};
use evenkeel_tests::{Db, Server, ledger::Ledger, until};
use sqlx::PgPool;
use tokio::task::block_in_place;

use super::{
    Output,
    buffer::{flush, open, put_all, with_requests},
    service,
};

const BRIEF: Duration = Duration::from_millis(500);

async fn until_breaker<DB: Backend>(buffer: &Buffer<Ledger<DB>>, open: bool) {
    until(&format!("the breaker's being open is {open}"), async || buffer.status().problem.is_some() == open)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_of_postgres_is_ridden_out_up_to_the_size_limit() {
    ride_out::<sqlx::Postgres>(Server::Postgres).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_of_mysql_is_ridden_out_up_to_the_size_limit() {
    ride_out::<sqlx::MySql>(Server::MySql).await;
}

async fn ride_out<DB: Backend>(server: Server) {
    let db = with_requests(Db::new(server).await).await;
    let proxy = Proxy::start(db.port()).unwrap();
    let pool = sqlx::Pool::<DB>::connect_lazy(&db.url_through(proxy.port())).unwrap();
    let (buffer, controls) = open(&db, &pool, |buffer| buffer.max_bytes(10_000).timeout(4 * BRIEF)).await;
    put_all(&buffer, 0..10).await;
    flush(&buffer).await;

    proxy.refuse(true);
    proxy.cut();
    buffer.delete("0").await.unwrap();
    let mut n = 10;
    let refusal = loop {
        match buffer.put(&n.to_string(), &n).await {
            Ok(()) => n += 1,
            Err(refusal) => break refusal,
        }
    };
    let status = buffer.status();
    assert!(
        matches!(refusal, Error::Full { pending, limit: 10_000 } if pending == status.pending),
        "{refusal}"
    );
    assert!((9800..=10_000).contains(&status.bytes), "{status:?}");

    until_breaker(&buffer, true).await;
    assert_eq!((buffer.get("10").await.unwrap(), buffer.get("0").await.unwrap()), (Some(10), None));
    assert!(matches!(buffer.get("1").await, Err(Error::Unavailable(_))));
    assert_eq!(controls.lookups.load(SeqCst), 0);

    proxy.refuse(false);
    flush(&buffer).await;
    db.expect_effects(0..n).await;
    until_breaker(&buffer, false).await;
    assert_eq!((buffer.get("1").await.unwrap(), buffer.get("0").await.unwrap()), (Some(1), None));
    buffer.put("again", &1).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn lookups_that_hang_open_the_breaker_and_a_probe_closes_it() {
    let db = with_requests(Db::new(Server::Postgres).await).await;
    let proxy = Proxy::start(db.port()).unwrap();
    let pool = PgPool::connect_lazy(&db.url_through(proxy.port())).unwrap();
    let (buffer, controls) = open(&db, &pool, |buffer| buffer.timeout(BRIEF)).await;
    put_all(&buffer, 0..1).await;
    flush(&buffer).await;

    proxy.freeze(true);
    for _ in 0..10 {
        assert!(matches!(buffer.get("0").await, Err(Error::Unavailable(_))));
    }
    assert!(controls.lookups.load(SeqCst) <= 3);
    put_all(&buffer, 1..50).await;
    proxy.freeze(false);
    db.expect_effects(0..50).await;
    until("lookups work again", async || matches!(buffer.get("0").await, Ok(Some(0)))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_database_that_answers_but_applies_nothing_opens_the_breaker_and_no_write_is_given_up() {
    let db = with_requests(Db::new(Server::Postgres).await).await;
    let (buffer, _) =
        open(&db, &PgPool::connect_lazy(&db.url).unwrap(), |buffer| buffer.timeout(BRIEF)).await;
    let mut session = db.admin.session().await.unwrap();
    let mut tx = session.begin_with("BEGIN".into()).await.unwrap();
    sql("LOCK TABLE requests").execute(&mut tx).await.unwrap();
    put_all(&buffer, 0..200).await;
    until_breaker(&buffer, true).await;
    tx.commit().await.unwrap();
    db.expect_effects(0..200).await;
    until_breaker(&buffer, false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_hangs_does_not_keep_the_others_back() {
    let db = with_requests(Db::new(Server::Postgres).await).await;
    let (buffer, controls) =
        open(&db, &PgPool::connect_lazy(&db.url).unwrap(), |buffer| buffer.timeout(BRIEF)).await;
    controls.hanging.store(1, SeqCst);
    put_all(&buffer, 1..100).await;
    flush(&buffer).await;
    db.expect_effects(2..100).await;
    controls.hanging.store(0, SeqCst);
    db.expect_effects(1..100).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_acknowledged_is_lost_or_applied_twice_through_kills_of_the_service_and_its_database() {
    let mut postgres = block_in_place(Postgres::start).unwrap();
    let db = with_requests(Db::on(&postgres.url()).await).await;
    let (output, file) = (Output::new(&db), db.folder.path().join("buffer.db").display().to_string());
    let mut random = fastrand::Rng::with_seed(1);
    for life in 0..6 {
        let mut gateway =
            output.start(service(&["gateway", &db.url, &file, &(life * 1_000_000).to_string()]), &db);
        output.until_more(random.usize(150..400), "").await;
        match life {
            2 => postgres.stop(),
            3 => block_in_place(|| postgres.resume()).unwrap(),
            _ => {}
        }
        output.until_more(50, "").await;
        gateway.kill().await;
    }

    db.admin.disconnect();
    let (buffer, _) = open(&db, &PgPool::connect_lazy(&db.url).unwrap(), |buffer| buffer).await;
    flush(&buffer).await;
    until("nothing is set aside", async || db.count("evenkeel_held").await == 0).await;
    let applied: HashSet<_> = db.effects().await.into_iter().map(|(_, n)| n).collect();
    let acknowledged: HashSet<i64> = output.lines().iter().map(|line| line.parse().unwrap()).collect();
    assert_eq!(Vec::from_iter(acknowledged.difference(&applied)), Vec::<&i64>::new());
    // Each caller may have had one write on disk, and no answer yet, at each kill.
    assert!(applied.len() <= acknowledged.len() + 4 * 6);
    db.expect_effects(applied).await;
}
