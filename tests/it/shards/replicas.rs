//! Reading from a real standby, which falls behind and then goes away.

use std::{collections::BTreeSet, time::Duration};

use evenkeel_ops::{AlertKind, RaisedAlert};
use evenkeel_servers::Postgres;
use evenkeel_shard::{Node, Read, Replica, Replicated};
use evenkeel_store::{Database, Heartbeat, sql};
use evenkeel_tests::{Db, Server, until};

use super::{Fleet, deposit};

const LAG: Duration = Duration::from_millis(500);

/// Whether the read ran on the standby.
async fn on_standby(pools: &Replicated<sqlx::Postgres>, read: Read) -> evenkeel_store::Result<bool> {
    Ok(sqlx::query_scalar("SELECT pg_is_in_recovery()").fetch_one(&mut *pools.acquire(read).await?).await?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_is_read_only_within_its_lag_and_its_lag_is_never_drift() {
    let primary = Postgres::start().unwrap();
    let fleet = Fleet::over(vec![Db::on(&primary.url()).await]).await;
    fleet.listed(1, |db| db.admin_url.parse().unwrap()).migrate(None).await.unwrap();
    let (mut standby, db) = (primary.standby().unwrap(), &fleet.dbs[0]);
    let (copy, control) =
        (db.url_through(standby.port()), Database::open(&standby.url().parse().unwrap()).unwrap());
    let replay = async |verb: &str| {
        sql(format!("SELECT pg_wal_replay_{verb}()"))
            .script(&mut control.session().await.unwrap())
            .await
            .unwrap();
    };
    let node = db.url.parse::<Node>().unwrap().replica(copy.parse::<Replica>().unwrap());
    let pools = Replicated::new(&node, None).unwrap();
    let router = evenkeel_shard::Router::<sqlx::Postgres>::new(&fleet.listed(1, |_| node.clone())).unwrap();
    let served = async |read| matches!(on_standby(&pools, read).await, Ok(true));

    assert!(!on_standby(&pools, Read::Primary).await.unwrap());
    until("the replica serves", async || {
        served(Read::Replica(LAG)).await && served(Read::PreferReplica(LAG)).await
    })
    .await;
    let mut places = BTreeSet::new();
    for _ in 0..40 {
        places.insert(on_standby(&pools, Read::Weighted(Duration::from_secs(10))).await.unwrap());
    }
    assert_eq!(places.len(), 2);

    let bill = db.folder.path().join("bill.csv");
    std::fs::write(&bill, "id,n\n1,2\n").unwrap();
    let config = |patience: &str| {
        format!(
            "[database]\nurl = '{url}'\nreplicas = [{{ url = '{copy}', max_lag = '1s' }}]\n\
             [jobs.books]\nkey = ['id']\ngrace = '0s'\nfields = {{ n = 'integer' }}\nright = {{ file = '{}' }}\n\
             left = {{ database = '{url}', replica = true, max_lag = '{patience}', \
                       query = 'SELECT id, n FROM accounts WHERE pg_is_in_recovery()' }}\n",
            bill.display(),
            url = db.url
        )
    };
    let server = db.spawn("serve --listen 127.0.0.1:0", &config("1s"));
    let is_healthy = async || {
        let metrics = server.get("/metrics").await.1;
        metrics.lines().any(|line| line.starts_with("evenkeel_replica_healthy") && line.ends_with(" 1"))
    };
    deposit(&router, 1, "t").await.unwrap();
    until("it is healthy", is_healthy).await;

    replay("pause").await;
    deposit(&router, 1, "t").await.unwrap();
    tokio::time::sleep(LAG).await;
    assert!(on_standby(&pools, Read::Replica(LAG)).await.unwrap_err().to_string().contains("no replica"));
    for read in [Read::PreferReplica(LAG), Read::Weighted(LAG)] {
        let mut tx = router.read(1, read).await.unwrap();
        let n: i64 = sqlx::query_scalar("SELECT n FROM accounts").fetch_one(&mut *tx).await.unwrap();
        assert_eq!(n, 2, "a commit older than the limit was missed");
    }
    let alerted = async |text: &str| {
        let alerts = RaisedAlert::recent(&db.app, 10).await.unwrap();
        alerts.iter().any(|alert| alert.kind == AlertKind::Replica && alert.message.contains(text))
    };
    until("the lag raises an alert", async || alerted("past its limit").await).await;
    assert!(db.refusal("reconcile books", &config("300ms")).await.contains("did not catch up"));

    let (patient, catch_up) = (config("60s"), async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        replay("resume").await;
    });
    tokio::join!(fleet.run("reconcile books --fail-on-open", &patient), catch_up);
    assert_eq!(db.count("evenkeel_discrepancies").await, 0);

    until("it is healthy again", is_healthy).await;
    assert!(served(Read::PreferReplica(Duration::from_secs(10))).await);
    standby.stop();
    assert!(!on_standby(&pools, Read::PreferReplica(Duration::from_secs(10))).await.unwrap());
    until("the outage raises an alert", async || alerted("cannot be checked").await).await;
}

#[tokio::test]
async fn a_database_that_is_no_copy_is_never_read_as_one() {
    let (ours, other) =
        tokio::join!(Db::new(evenkeel_tests::Server::Sqlite), Db::new(evenkeel_tests::Server::Sqlite));
    other.run("UPDATE evenkeel_heartbeat SET beat_at = '2999-01-01 00:00:00'").await;
    let node = ours.url.parse::<Node>().unwrap().replica(other.url.parse::<Replica>().unwrap());
    let refused = Replicated::<sqlx::Sqlite>::new(&node, None).unwrap().acquire(Read::Replica(LAG)).await;
    assert!(refused.unwrap_err().to_string().contains("a copy of another database"));
}

#[tokio::test]
async fn a_beat_is_later_than_the_last_although_the_clock_has_stepped_back() {
    let db = Db::new(Server::Postgres).await;
    db.run("UPDATE evenkeel_heartbeat SET beat_at = '2100-01-01'").await;
    Heartbeat::write(&db.app).await.unwrap();
    assert_eq!(db.count("evenkeel_heartbeat WHERE beat_at > '2100-01-01'").await, 1);
}
