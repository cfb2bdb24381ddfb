//! Reading all shards: merged queries, and a job's source.

use std::cmp::Reverse;

use evenkeel_shard::Merge;
use evenkeel_store::Backend;
use evenkeel_tests::Server;
use sqlx::{Encode, Executor, FromRow, IntoArguments, Type};

use super::{Fleet, bucket, deposit};

on_every_driver!(a_query_and_a_job_see_each_row_of_all_shards_once);

async fn a_query_and_a_job_see_each_row_of_all_shards_once<DB: Backend>(server: Server)
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    DB::Arguments: IntoArguments<DB>,
    (i64,): for<'r> FromRow<'r, DB::Row>,
    i64: for<'q> Encode<'q, DB> + Type<DB>,
{
    let fleet = Fleet::new(server, 2).await;
    let router = fleet.router::<DB>();
    for account in 0..30 {
        deposit(&router, account, "t").await.unwrap();
    }
    let text = format!(
        "SELECT id FROM accounts WHERE id < {} ORDER BY id DESC -- newest",
        fleet.dialect().pick("$1", "?", "?")
    );
    let page = || Merge::new(&text).bind(25_i64).offset(3).limit(4);
    assert_eq!(
        router.merge(page(), |(id,): &(i64,)| Reverse(*id)).await.unwrap(),
        [(21,), (20,), (19,), (18,)]
    );
    assert!(
        router.merge(page(), |(id,): &(i64,)| *id).await.unwrap_err().to_string().contains("another order")
    );

    let bill = fleet.dbs[0].folder.path().join("bill.csv");
    let rows: String = (0..30).map(|id| format!("{id},{}\n", if id == 7 { 2 } else { 1 })).collect();
    std::fs::write(&bill, format!("id,n\n{rows}")).unwrap();
    let config = |shards: &str| {
        format!(
            "{}[jobs.books]\nkey = ['id']\ngrace = '0s'\nfields = {{ n = 'integer' }}\n\
             left = {{ shards = {shards}, table = 'accounts' }}\nright = {{ file = '{}' }}\n",
            fleet.config(2, |db| db.url.clone()),
            bill.display()
        )
    };
    // As in a move: the new shard has a copy of a row, and the old one has it still.
    let (account, [old, new]) = (fleet.accounts_on(0).next().unwrap(), [&fleet.dbs[0], &fleet.dbs[1]]);
    let moving = bucket(account);
    new.run(&format!(
        "INSERT INTO evenkeel_buckets (bucket, state, peer) VALUES ({moving}, 'arriving', 'a')"
    ))
    .await;
    new.run(&format!("INSERT INTO accounts VALUES ({account}, {moving}, 1)")).await;
    let end_the_move = async {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        old.run(&format!("UPDATE evenkeel_buckets SET state = 'gone', peer = 'b' WHERE bucket = {moving}"))
            .await;
        old.run(&format!("DELETE FROM accounts WHERE id = {account}")).await;
        new.run(&format!("UPDATE evenkeel_buckets SET state = 'owned' WHERE bucket = {moving}")).await;
    };
    let (all, every_shard) = (Merge::new("SELECT id FROM accounts ORDER BY id"), config("true"));
    let (ids, ..) = tokio::join!(
        router.merge(all, |(id,): &(i64,)| *id),
        fleet.run("reconcile books", &every_shard),
        end_the_move
    );
    assert_eq!(ids.unwrap().len(), 30);
    let found = old.json("discrepancies list").await;
    assert_eq!(
        (found.len(), &found[0]["key"]["id"], &found[0]["kind"]),
        (1, &"7".into(), &"mismatch".into())
    );

    assert!(old.refusal("reconcile books", &config("['a']")).await.contains("went to the shard b"));
    assert!(old.refusal("reconcile books", &config("['z']")).await.contains("there are a, b"));
    let by_url = config(&format!("['{}', '{}']", old.url, new.url));
    fleet.run(&format!("reconcile books --key {account} --fail-on-open --dry-run"), &by_url).await;
}
