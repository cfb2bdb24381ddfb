//! What a move does to rows, and what it refuses.

use std::time::Duration;

use evenkeel_consumer::{Request, RequestKeys};
use evenkeel_coordinator::{Admission, Branch, Guard};
use evenkeel_outbox::{Message, Outbox};
use evenkeel_shard::{Error, Mover, Read, Shards, Table};
use evenkeel_store::{Backend, Dialect, sql};
use evenkeel_tests::{Server, until};
use sqlx::Postgres;

use super::{Fleet, bucket, deposit, link, write_deposit};

on_every_driver!(
    a_write_that_is_open_while_its_bucket_moves_lands_on_the_new_owner,
    every_type_arrives_as_it_was_or_nothing_moves,
    a_guarded_step_is_done_and_undone_once_wherever_its_bucket_goes,
);

async fn a_guarded_step_is_done_and_undone_once_wherever_its_bucket_goes<DB: Backend>(server: Server) {
    let fleet = Fleet::new(server, 2).await;
    let (router, account) = (fleet.router::<DB>(), fleet.accounts_on(0).next().unwrap());
    let guard = Guard::new(router.pools().next().unwrap().1.primary());
    let runs = async |gid: &str, op: &str| {
        let branch = Branch::from_query(&format!("gid={gid}&trans_type=saga&branch_id=01&op={op}")).unwrap();
        let mut tx = router.begin(account).await.unwrap();
        let admission = guard.enter(&mut tx, &branch).await.unwrap();
        tx.commit().await.unwrap();
        admission == Admission::Run
    };
    fleet.dbs[0]
        .run("INSERT INTO evenkeel_branches (gid, branch_id, state) VALUES ('unrouted', '01', 'done')")
        .await;
    assert!(runs("routed", "action").await);

    fleet.mover().move_to(&[bucket(account)], "b").await.unwrap();
    for gid in ["routed", "unrouted"] {
        assert!(!runs(gid, "action").await && runs(gid, "compensate").await, "{gid}");
    }
    fleet.mover().move_to(&[bucket(account)], "a").await.unwrap();
    for gid in ["routed", "unrouted"] {
        assert!(!runs(gid, "compensate").await, "{gid}");
    }
}

async fn a_write_that_is_open_while_its_bucket_moves_lands_on_the_new_owner<DB: Backend>(server: Server) {
    let fleet = Fleet::new(server, 2).await;
    let (router, mut accounts) = (fleet.router::<DB>(), fleet.accounts_on(0));
    let (account, neighbour) = (accounts.next().unwrap(), accounts.next().unwrap());
    let (keys, moving) = (RequestKeys::new(&fleet.dbs[0].app), [bucket(account)]);
    let mut open = router.begin(account).await.unwrap();
    let Request::<i64>::First(request) = keys.start(&mut open, "ada", "pay-1", "5 EUR").await.unwrap() else {
        panic!()
    };
    let n = write_deposit(&mut open, account, "t").await.unwrap();
    request.finish(&mut open, n).await.unwrap();
    let stray = Outbox::new().enqueue(&mut open, Message::bytes("t", "").key(neighbour)).await;
    assert!(stray.unwrap_err().to_string().contains("not of this transaction's bucket"));

    let has_row_locks = fleet.dialect() != Dialect::Sqlite;
    if has_row_locks {
        let impatient = fleet.mover().patience(Duration::from_millis(50)).move_to(&moving, "b").await;
        assert!(matches!(impatient, Err(Error::Later(_))), "{impatient:?}");
        router.clone().patience(Duration::ZERO).begin(account).await.expect("the bucket was not given back");
    }
    let mover = fleet.mover().patience(Duration::from_secs(20));
    let moved = tokio::spawn(async move { mover.move_to(&moving, "b").await });
    let waiting = fleet.dialect().pick(
        "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
        "information_schema.processlist WHERE db = DATABASE() AND time > 0 AND info LIKE 'UPDATE%evenkeel_buckets%'",
        "evenkeel_shard",
    );
    until("the move waits for the write", async || fleet.dbs[0].count(waiting).await > 0).await;
    // There is nothing more to wait for: the move must not end.
    tokio::time::sleep(Duration::from_secs(1)).await;
    if has_row_locks {
        deposit(&router, neighbour, "t").await.expect("only the moving bucket may pause");
        router.read(account, Read::Primary).await.expect("reads go on");
    }
    assert!(!moved.is_finished(), "{:?}", moved.await);
    let (later, committed) = tokio::join!(deposit(&router, account, "t"), async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        open.commit().await
    });
    committed.unwrap();
    assert!(moved.await.unwrap().unwrap().rows >= 2);
    assert_eq!(later.unwrap(), 2);
    assert_eq!(fleet.counts(&format!("entries WHERE account = {account}")).await, [0, 2]);

    // One that has never seen the map finds it too, and the request is still known.
    let mut repeat = fleet.router::<DB>().begin(account).await.unwrap();
    assert!(matches!(keys.start(&mut repeat, "ada", "pay-1", "5 EUR").await.unwrap(), Request::Repeat(1)));
}

/// The columns of a table, rows for it, and a condition that holds for each row only if it is unchanged.
fn oddities(dialect: Dialect) -> (&'static str, &'static str, &'static str) {
    match dialect {
        Dialect::Postgres => (
            r#"id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, k text, bucket int, "a ""b"" $1" numeric, f float4, d float8,
               t timestamptz, i interval, j jsonb, raw bytea, list text[], twice numeric GENERATED ALWAYS AS ("a ""b"" $1" * 2) STORED"#,
            r#"(k, bucket, "a ""b"" $1", f, d, t, i, j, raw, list) VALUES
               ('é ''k''', BUCKET, 1.500, 0.1234567, 0.30000000000000004, 'infinity', '1 mon -2 days', '{"a": [1]}', '\x00ff', '{NULL,""}'),
               ('é ''k''', BUCKET, NULL, NULL, NULL, NULL, NULL, NULL, '', NULL)"#,
            r#"id = 1 AND "a ""b"" $1"::text = '1.500' AND f = 0.1234567::float4 AND d = 0.1::float8 + 0.2::float8 AND t = 'infinity'
                   AND i = '1 mon -2 days' AND j->'a' = '[1]' AND raw = '\x00ff' AND list[1] IS NULL AND list[2] = '' AND twice = 3
               OR id = 2 AND raw = '' AND j IS NULL"#,
        ),
        Dialect::MySql => (
            "id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY, k VARCHAR(20) CHARACTER SET latin1, bucket INT, `a ``b`` ?` DECIMAL(40, 3),
             f FLOAT, d DOUBLE, t TIMESTAMP(6) NULL, b BIT(9), j JSON, raw BLOB, e ENUM('2', '1'), twice DOUBLE AS (d * 2) STORED",
            r#"(id, k, bucket, `a ``b`` ?`, f, d, t, b, j, raw, e) VALUES
               (18446744073709551615, 'é ''k''', BUCKET, 1.5, 16777215, 0.30000000000000004e0, '2026-03-29 01:30:00.000001', 257, '{"a": "😀"}', x'00ff', '1'),
               (2, 'é ''k''', BUCKET, NULL, NULL, NULL, NULL, NULL, NULL, '', NULL)"#,
            "id = 18446744073709551615 AND `a ``b`` ?` = 1.5 AND f = 16777215 AND d = 0.1e0 + 0.2e0 AND t = '2026-03-29 01:30:00.000001'
                 AND b = 257 AND HEX(JSON_UNQUOTE(JSON_EXTRACT(j, '$.a'))) = 'F09F9880' AND raw = x'00ff' AND e = '1' AND twice > 0.6
             OR id = 2 AND raw = '' AND j IS NULL",
        ),
        Dialect::Sqlite => (
            "id INTEGER PRIMARY KEY, k TEXT, bucket INT, `a ``b`` ?`, d REAL, raw BLOB, twice AS (d * 2)",
            "(k, bucket, `a ``b`` ?`, d, raw) VALUES
             ('é ''k''', BUCKET, 9007199254740993, 0.1 + 0.2, x'00ff'), ('é ''k''', BUCKET, '7' || char(0) || '8', NULL, x'')",
            "id = 1 AND `a ``b`` ?` = 9007199254740993 AND d = 0.1 + 0.2 AND raw = x'00ff' AND twice > 0.6
             OR id = 2 AND `a ``b`` ?` = '7' || char(0) || '8' AND d IS NULL AND raw = x''",
        ),
    }
}

async fn every_type_arrives_as_it_was_or_nothing_moves<DB: Backend>(server: Server) {
    let (fleet, key) = (Fleet::new(server, 2).await, "é 'k'");
    let (dialect, moving) = (fleet.dialect(), [evenkeel_shard::Bucket::of(key)]);
    let (columns, rows, unchanged) = oddities(dialect);
    let (from, to) = if moving[0].index() < 512 { (0, 1) } else { (1, 0) };
    let (old, new, table) = (&fleet.dbs[from], &fleet.dbs[to], dialect.quote("evenkeel_odd {now}"));
    for db in &fleet.dbs {
        db.create_table(&table, columns).await;
    }
    old.run(&format!("INSERT INTO {table} {}", rows.replace("BUCKET", &moving[0].to_string()))).await;
    let declared = Table::new("evenkeel_odd {now}", "k").allow_triggers();
    let declared = if dialect == Dialect::Sqlite { declared.bucket("bucket") } else { declared };
    let mover = Mover::new(&fleet.shards().tables([declared]));
    let refused = async |why: &str| {
        let error = mover.move_to(&moving, super::NAMES[to]).await.unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
        assert_eq!((old.count(&table).await, new.count(&table).await), (2, 0));
        fleet
            .router::<DB>()
            .patience(Duration::ZERO)
            .begin(key)
            .await
            .expect("the bucket was not given back");
    };

    new.run(&match dialect {
        Dialect::Postgres => format!(
            "CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.d := 0.3; RETURN NEW; END';
             CREATE TRIGGER spoil BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION spoil()"
        ),
        Dialect::MySql => format!("CREATE TRIGGER spoil BEFORE INSERT ON {table} FOR EACH ROW SET NEW.d = 0.3"),
        Dialect::Sqlite => format!("CREATE TRIGGER spoil AFTER INSERT ON {table} BEGIN UPDATE {table} SET d = 0.3; END"),
    })
    .await;
    refused("2 differ, such as in d").await;
    new.run(&format!(
        "DROP TRIGGER spoil {}",
        dialect.pick(format!("ON {table}"), String::new(), String::new())
    ))
    .await;

    let id = dialect.pick("bigint", "BIGINT UNSIGNED", "INTEGER");
    old.create_table(
        "notes",
        &format!("odd {id}, FOREIGN KEY (odd) REFERENCES {table} (id) ON DELETE CASCADE"),
    )
    .await;
    old.run("INSERT INTO notes VALUES (2)").await;
    refused("rows of notes refer to it").await;
    old.run("DELETE FROM notes").await;

    assert_eq!(mover.move_to(&moving, super::NAMES[to]).await.unwrap().rows, 2);
    // A question mark in a name is no parameter only to a statement that is not prepared.
    new.run(&format!("DELETE FROM {table} WHERE ({unchanged}) IS NOT TRUE")).await;
    assert_eq!((old.count(&table).await, new.count(&table).await), (0, 2));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_moment_moves_between_shards_in_different_time_zones() {
    let fleet = Fleet::new(Server::Postgres, 2).await;
    let account = fleet.accounts_on(0).next().unwrap();
    for db in &fleet.dbs {
        db.run("ALTER TABLE accounts ADD opened timestamptz DEFAULT '2026-10-25 00:30Z'").await;
    }
    let zone = "format('ALTER DATABASE %I SET TimeZone = ''Asia/Shanghai''', current_database())";
    fleet.dbs[1].run(&format!("DO $$ BEGIN EXECUTE {zone}; END $$")).await;
    fleet.dbs[0].run(&format!("INSERT INTO accounts VALUES ({account}, 0, 1)")).await;
    fleet.mover().move_to(&[bucket(account)], "b").await.unwrap();
    assert_eq!(fleet.counts("accounts WHERE opened = '2026-10-25 00:30Z'").await, [0, 1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_move_that_would_lose_or_strand_rows_is_refused() {
    let fleet = Fleet::new(Server::Postgres, 2).await;
    let ([old, new], router) = ([&fleet.dbs[0], &fleet.dbs[1]], fleet.router::<Postgres>());
    let account = fleet.accounts_on(0).next().unwrap();
    deposit(&router, account, "t").await.unwrap();
    let refused = async |shards: Shards, why: &str| {
        let error = Mover::new(&shards).move_to(&[bucket(account)], "b").await.unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
        let mut tx = router.clone().patience(Duration::ZERO).begin(account).await.unwrap();
        assert_eq!(sql("SELECT 1 FROM entries").rows(&mut link(&mut tx)).await.unwrap().len(), 1);
    };
    let node = |db: &evenkeel_tests::Db| db.url.parse().unwrap();
    refused(Shards::new([("a", node(old)), ("b", node(new))]).unwrap(), "no tables are declared").await;
    refused(
        Shards::new([("b", node(old)), ("a", node(new))]).unwrap().tables([]),
        "correct the name or the URL",
    )
    .await;

    let trigger = "CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
                   CREATE TRIGGER audit AFTER DELETE ON entries EXECUTE FUNCTION nothing()";
    let faults = [
        (
            new,
            // As a restore writes, which fires no trigger.
            format!(
                "SET LOCAL session_replication_role = replica; INSERT INTO accounts VALUES ({account}, 0, 99)"
            ),
            "DELETE FROM accounts WHERE n = 99",
            "already has rows",
        ),
        (
            old,
            format!("INSERT INTO seen VALUES ({account}, 1, 1, NULL)"),
            "DELETE FROM seen",
            "has the bucket NULL",
        ),
        (
            new,
            "ALTER TABLE entries ADD note text".into(),
            "ALTER TABLE entries DROP note",
            "the column note of entries",
        ),
        (old, trigger.into(), "DROP TRIGGER audit ON entries", "has triggers"),
        (old, "CREATE TABLE heir (note text) INHERITS (seen)".into(), "DROP TABLE heir", "is inherited"),
        (
            old,
            "INSERT INTO evenkeel_offsets (consumer, part) VALUES ('billing', 'orders:0')".into(),
            "DELETE FROM evenkeel_offsets",
            "`billing` has run on the shard a alone",
        ),
        (old, "ALTER TABLE seen ENABLE ROW LEVEL SECURITY".into(), "SELECT 1", "row-level security"),
    ];
    for (db, fault, remedy, why) in faults {
        db.run(&fault).await;
        refused(fleet.shards(), why).await;
        db.run(remedy).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_database_that_has_rows_keeps_every_bucket_until_it_is_drained() {
    let fleet = Fleet::unjoined(Server::Sqlite, 2).await;
    let config = fleet.config(2, |db| db.url.clone());
    let row = |id: i64| format!("INSERT INTO accounts VALUES ({id}, {}, 7)", bucket(id));
    fleet.dbs[0].run(&row(1)).await;
    fleet.dbs[1].run(&row(2)).await;
    assert!(fleet.dbs[0].refusal("migrate", &config).await.contains("a and b already have rows"));
    fleet.dbs[0].run("DELETE FROM accounts").await;
    fleet.run("migrate", &config).await;
    assert!(fleet.run("shards status", &config).await.contains("shard b: 1,024 buckets (0-1023)"));
    assert!(
        fleet.run("shards rebalance --dry-run", &config).await.contains("512 buckets from b to a: 512-1023")
    );

    fleet.run("shards move --key 2 --to a", &config).await;
    assert!(
        fleet
            .run("shards status --key 2", &config)
            .await
            .contains(&format!("bucket {}, on the shard a", bucket(2)))
    );
    fleet.run("shards rebalance --drain a", &config).await;
    assert_eq!(fleet.counts("accounts").await, [0, 1]);
    assert!(fleet.run("doctor", &config).await.contains("they have every bucket"));
    assert!(fleet.run("audit list", &config).await.contains("shards.rebalance"));
    for (line, why) in [("shards move 1024 --to a", "0 to 1023"), ("shards move 1 --to z", "there are a, b")]
    {
        assert!(fleet.dbs[0].refusal(line, &config).await.contains(why));
    }
    let without_b = fleet.config(1, |db| db.url.clone());
    assert!(fleet.dbs[0].refusal("shards status", &without_b).await.contains("a shard is not listed"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_database_in_use_keeps_every_bucket_and_passes_its_request_keys_on() {
    for server in [Server::Postgres, Server::MySql, Server::Sqlite] {
        let fleet = Fleet::unjoined(server, 2).await;
        let is_first = async |db: &evenkeel_tests::Db| {
            let mut session = db.app.session().await.unwrap();
            let mut tx = session.begin().await.unwrap();
            let keys = evenkeel_consumer::RequestKeys::new(&db.app);
            let request = keys.start::<i64>(&mut tx.connection(), "ada", "pay-1", &5).await.unwrap();
            let evenkeel_consumer::Request::First(started) = request else { return false };
            started.finish(&mut tx.connection(), &5).await.unwrap();
            tx.commit().await.is_ok()
        };
        assert!(is_first(&fleet.dbs[0]).await);
        fleet.listed(2, |db| db.admin_url.parse().unwrap()).migrate(None).await.unwrap();
        assert_eq!(fleet.counts("evenkeel_buckets").await, [1024, 0]);

        fleet.dbs[0].run("INSERT INTO evenkeel_offsets (consumer, part) VALUES ('mail', 'orders:0')").await;
        fleet.mover().unsharded(["mail"]).move_to(&[bucket(1)], "b").await.unwrap();
        assert!(!is_first(&fleet.dbs[0]).await && !is_first(&fleet.dbs[1]).await);
    }
}
