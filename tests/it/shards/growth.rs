//! Three shards grow to four under load, and the mover is killed on the way.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_shard::{Merge, Router};
use evenkeel_store::{Backend, Cause, sql};
use evenkeel_tests::{Server, Topic, until};
use sqlx::{Executor, FromRow, IntoArguments};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{Fleet, deposit};

const ACCOUNTS: i64 = 240;
const WRITERS: i64 = 4;

// It is the longest of these tests, and MariaDB and SQLite have the others.
mod three_shards_grow_to_four_and_nothing_is_lost_doubled_or_reordered {
    on_every_driver!(@ three_shards_grow_to_four_and_nothing_is_lost_doubled_or_reordered:
        postgres Postgres Postgres, mysql MySql MySql
    );
}

/// Deposits into its own accounts in turn, and returns how many commits each had. None may fail.
async fn write<DB: Backend>(
    router: Router<DB>,
    writer: i64,
    topic: String,
    stop: CancellationToken,
) -> BTreeMap<i64, i64> {
    let (mut commits, mut accounts) =
        (BTreeMap::new(), (0..ACCOUNTS).filter(|id| id % WRITERS == writer).cycle());
    while let Some(account) = accounts.next().filter(|_| !stop.is_cancelled()) {
        match deposit(&router, account, &topic).await {
            // SQLite's one lock may stay with a process that the test has stopped.
            Err(error) if error.cause() == Cause::Contention && DB::NAME == "SQLite" => continue,
            n => assert_eq!(n.unwrap(), *commits.entry(account).and_modify(|n| *n += 1).or_insert(1)),
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    commits
}

async fn three_shards_grow_to_four_and_nothing_is_lost_doubled_or_reordered<DB: Backend>(server: Server)
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    DB::Arguments: IntoArguments<DB>,
    (i64,): for<'r> FromRow<'r, DB::Row>,
{
    let (fleet, topic) = tokio::join!(Fleet::unjoined(server, 4), Topic::new());
    for count in [3, 4] {
        fleet.run("migrate", &fleet.config(count, |db| db.admin_url.clone())).await;
    }
    assert_eq!(fleet.counts("evenkeel_buckets").await, [342, 341, 341, 0]);
    let (statement, args) = fleet.seeing();
    let config = format!(
        "{}{}[consumers.{name}]\ntopics = ['{name}']\nsharded = true\nlanes = 2\nsql = '{statement}'\nargs = {args:?}\n",
        fleet.config(4, |db| db.url.clone()),
        topic.section(),
        name = topic.name,
    );
    let _services = ["relay", "consume"].map(|line| fleet.dbs[0].spawn(line, &config));

    let (router, stop, mut writers) = (fleet.router::<DB>(), CancellationToken::new(), JoinSet::new());
    for writer in 0..WRITERS {
        writers.spawn(write(router.clone(), writer, topic.name.clone(), stop.clone()));
    }
    let total = async |rows| fleet.counts(rows).await.iter().sum::<i64>();
    until("every account is in use", async || total("accounts").await == ACCOUNTS && total("seen").await > 0)
        .await;

    let grow = async {
        // Once before the move is decided, and once after.
        for (step, owned) in [("arriving", 32), ("handing", 96)] {
            let mut mover = fleet.dbs[0].spawn("shards rebalance --batch 32", &config);
            let new = &fleet.dbs[3];
            until("some have moved", async || {
                new.count("evenkeel_buckets WHERE state = 'owned'").await >= owned
            })
            .await;
            let at_step = format!("evenkeel_buckets WHERE state = '{step}'");
            let is_at_step = async || fleet.counts(&at_step).await.iter().any(|count| *count > 0);
            loop {
                assert!(!mover.has_ended(), "it was never seen at {step}: {}", mover.log());
                if is_at_step().await {
                    mover.signal("STOP");
                    if is_at_step().await {
                        break mover.kill().await;
                    }
                    mover.signal("CONT");
                }
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            until("the relay has finished that move", async || {
                total("evenkeel_buckets WHERE state NOT IN ('owned', 'gone')").await == 0
            })
            .await;
        }
        fleet.run("shards rebalance --batch 32", &config).await;
        stop.cancel();
    };
    let read = async {
        while !stop.is_cancelled() {
            let ids =
                router.merge(Merge::new("SELECT id FROM accounts ORDER BY id"), |(id,): &(i64,)| *id).await;
            assert!(
                ids.unwrap().into_iter().map(|(id,)| id).eq(0..ACCOUNTS),
                "a merged read missed or doubled a row"
            );
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::join!(grow, read);
    let commits: BTreeMap<_, _> = writers.join_all().await.into_iter().flatten().collect();
    let expected: Vec<_> =
        commits.iter().flat_map(|(account, last)| (1..=*last).map(|n| (*account, n, n))).collect();
    until("every message is handled", async || total("seen").await >= expected.len() as i64).await;

    assert_eq!(fleet.counts("evenkeel_buckets WHERE state = 'owned'").await, [256; 4]);
    assert!(fleet.dbs[3].count("entries").await > 0);
    for (table, columns) in [("entries", "account, n, n"), ("seen", "account, place, n")] {
        let mut found = Vec::new();
        for db in &fleet.dbs {
            let foreign = format!(
                "{table} WHERE bucket NOT IN (SELECT bucket FROM evenkeel_buckets WHERE state = 'owned')"
            );
            assert_eq!(db.count(&foreign).await, 0);
            let rows = sql(format!("SELECT {columns} FROM {table}"))
                .rows(&mut db.admin.session().await.unwrap())
                .await;
            found.extend(
                rows.unwrap()
                    .iter()
                    .map(|row| <(i64, i64, i64)>::from([0, 1, 2].map(|at| row.get(at).unwrap()))),
            );
        }
        found.sort_unstable();
        assert_eq!(found.iter().zip(&expected).find(|(found, due)| found != due), None, "in {table}");
        assert_eq!(found.len(), expected.len(), "in {table}");
    }
    let mut on_kafka = BTreeMap::new();
    for (key, n) in topic.records().iter().map(|record| record.numbered()) {
        let last = on_kafka.entry(key.parse::<i64>().unwrap()).or_insert(0);
        assert!(n <= *last + 1, "the account {key} has {n} on Kafka before {}", *last + 1);
        *last = n.max(*last);
    }
    assert_eq!(on_kafka, commits);
}
