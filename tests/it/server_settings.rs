//! Users' SQL runs in the server's own time zone and SQL mode, and evenkeel's times stay right in it.

use std::time::Duration;

use evenkeel_consumer::{Consumer, Local};
use evenkeel_outbox::Relay;
use evenkeel_servers::{Flavor, MySql, PgBouncer, Postgres};
use evenkeel_store::{Database, TransactionOptions, UserTransaction, run_statement};
use evenkeel_tests::{Db, Server};
use serde_json::Value;
use tokio::task::block_in_place;

use crate::reconcile::{Merchant, reconcile};

fn open(url: &str) -> Database {
    Database::open(&url.parse().unwrap()).unwrap()
}

/// Has a SQL consumer run this for one new message.
async fn consume(db: &Db, database: Database, statement: &str) {
    db.enqueue_numbers("orders", 0..1, 1).await;
    let consumer = Consumer::sql(database, "billing", &["orders".into()], statement, &[]).unwrap();
    Relay::new(&db.app).drain(&mut Local::new().consumer(consumer).unwrap()).await.unwrap();
}

/// The one row that a source gives.
async fn preview(db: &Db, source: &str, settings: &[&str]) -> Value {
    let mut command = evenkeel_tests::evenkeel();
    command.current_dir(db.folder.path()).args(["preview", source, "--format", "json"]);
    command.args(["--var", "start.utc=2026-03-01 20:00:00"]);
    let output = command.args(settings.iter().flat_map(|setting| ["--set", setting])).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The condition that a column without a zone holds about the present time, this many hours east of UTC.
fn is_now_at(db: &Db, column: &str, hours: i64) -> String {
    let utc = db.dialect().pick("(now() AT TIME ZONE 'UTC')", "UTC_TIMESTAMP()", "");
    let now = format!("{utc} + INTERVAL '{hours}' HOUR");
    format!("{column} BETWEEN {now} - INTERVAL '10' MINUTE AND {now} + INTERVAL '10' MINUTE")
}

async fn create_bookings(db: &Db) {
    let time = db.dialect().pick("TIMESTAMP", "DATETIME", "");
    db.create_table("bookings", &format!("n INT, written {time}, defaulted {time} DEFAULT NOW()")).await;
}

async fn a_consumer_writes_the_time_at(hours: i64, db: &Db, database: Database) {
    consume(db, database, "INSERT INTO bookings (n, written) VALUES (1, NOW())").await;
    let local = format!("{} AND {}", is_now_at(db, "written", hours), is_now_at(db, "defaulted", hours));
    assert_eq!(db.count(&format!("bookings WHERE {local}")).await, 1, "at {hours} hours from UTC");
    db.run("DELETE FROM bookings").await;
}

/// A payment is missing just after midnight in UTC, and its repair runs on a server at +08:00.
async fn a_job_keeps_its_periods_and_times(db: Db, column_type: &str) {
    let shop = Merchant::new(db).await;
    let db = &shop.db;
    db.run(db.dialect().pick(
        &format!("ALTER TABLE payments ALTER paid_at TYPE {column_type}, ADD repaired_at TIMESTAMP"),
        &format!("ALTER TABLE payments MODIFY paid_at {column_type} NULL, ADD repaired_at DATETIME"),
        "",
    ))
    .await;
    shop.pay(0, "150 5.00 EUR 23:30").await;
    shop.pay(1, "250 5.00 EUR 00:30").await;
    shop.bill(0, &["150 5.00 EUR 23:30", "151 7.00 EUR 00:30"]);
    shop.bill(1, &["250 5.00 EUR 00:30"]);
    let rule = "[[rule]]\nname = 'book'\nwhen = 'only_right'\napprovals = 1\n\
                sql = 'INSERT INTO payments (id, amount, currency, paid_at, repaired_at) \
                VALUES ($1::bigint, $2::numeric, $3, $4::timestamp, NOW())'\n\
                args = ['key.id', 'right.amount', 'right.currency', 'right.paid_at']";
    let config =
        shop.config("", rule).replace("currency = 'text'", "currency = 'text', paid_at = 'timestamp'");
    let job = shop.reconciler_from(&config.replace("::timestamp", &format!("::{column_type}"))).unwrap();
    reconcile(&job, 0).await;
    assert_eq!(shop.discrepancies().await, ["151 only_right open"], "{column_type}");

    let approver = crate::reconcile::person("approver", evenkeel_ops::Role::Approver);
    shop.desk.approve(&approver, shop.compensation(151).await.id, None).await.unwrap();
    job.work().await.unwrap();
    // The owner's own connections are in UTC.
    let repaired = format!("paid_at = '2026-03-01 00:30:00' AND {}", is_now_at(db, "repaired_at", 8));
    let count = db.count(&format!("payments WHERE id = 151 AND {repaired}")).await;
    assert_eq!(count, 1, "{column_type}: {:?}", shop.compensation(151).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_runs_users_sql_in_its_own_zone_also_behind_pgbouncer() {
    let settings =
        [("fsync", "off"), ("timezone", "Asia/Shanghai"), ("datestyle", "ISO, DMY"), ("ssl", "on")];
    let postgres = block_in_place(|| Postgres::start_with(&settings)).unwrap();
    let bouncer = block_in_place(|| PgBouncer::start(&postgres.url())).unwrap();
    let db = Db::on(&postgres.url()).await;
    create_bookings(&db).await;
    let verified = format!("{}?sslmode=verify-full&sslrootcert={}", db.url, postgres.ca_file().display());
    for url in [verified, db.url_through(bouncer.port())] {
        a_consumer_writes_the_time_at(8, &db, open(&url)).await;
        let query =
            "query=SELECT '2026-03-01T20:00Z'::timestamptz::date AS day, '03/04/2026'::date AS written";
        let row = preview(&db, &url, &[query]).await;
        assert_eq!((&row["day"], &row["written"]), (&"2026-03-02".into(), &"2026-04-03".into()));
    }
    a_consumer_writes_the_time_at(0, &db, open(&format!("{}?options=-c%20TimeZone%3DUTC", db.url))).await;
    db.run(&format!("ALTER ROLE {} SET timezone = 'Asia/Tokyo'", db.name)).await;
    a_consumer_writes_the_time_at(9, &db, open(&db.url)).await;

    for column_type in ["timestamptz", "timestamp"] {
        a_job_keeps_its_periods_and_times(Db::on(&postgres.url()).await, column_type).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn mysql_runs_users_sql_in_its_own_zone_and_mode() {
    at_plus_eight(Flavor::MySql).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn mariadb_runs_users_sql_in_its_own_zone_and_mode() {
    at_plus_eight(Flavor::MariaDb).await;
}

async fn at_plus_eight(flavor: Flavor) {
    let settings = [("innodb_flush_log_at_trx_commit", "2"), ("default_time_zone", "+08:00")];
    let server = block_in_place(|| MySql::start_with(flavor, &settings)).unwrap();
    let db = Db::on(&server.url()).await;
    create_bookings(&db).await;
    a_consumer_writes_the_time_at(8, &db, open(&db.url)).await;
    a_consumer_writes_the_time_at(0, &db, open(&format!("{}?timezone=%2B00:00", db.url))).await;
    assert_eq!(db.count(&format!("evenkeel_inbox WHERE {}", is_now_at(&db, "received_at", 0))).await, 2);

    db.run("INSERT INTO bookings (n) VALUES (1)").await;
    consume(
        &db,
        open(&db.url),
        "UPDATE bookings SET n = 1 + (@@sql_mode = @@global.sql_mode) WHERE n = 1 || n = 5",
    )
    .await;
    assert_eq!(db.count("bookings WHERE n = 2").await, 1);

    db.create_table("stamps", "at TIMESTAMP(3) NULL, never TIMESTAMP NULL").await;
    db.run("SET sql_mode = ''; INSERT INTO stamps VALUES ('2026-03-01 20:00:00.125', '0000-00-00')").await;
    let row = preview(&db, &db.url, &["query=SELECT at, never, DATE(at) AS day FROM stamps"]).await;
    assert_eq!(
        row,
        serde_json::json!({ "at": "2026-03-01 20:00:00.125Z", "never": null, "day": "2026-03-02" })
    );

    // The second hides the column that the time meets.
    for condition in ["at BETWEEN ? AND ? + INTERVAL 1 HOUR", "TIMESTAMPDIFF(HOUR, at, ?) = 0 AND ? < at"] {
        let query = format!("query=SELECT count(*) AS found FROM stamps WHERE {condition}");
        let row = preview(&db, &db.url, &[&query, "args=['start.utc', 'start.utc']"]).await;
        assert_eq!(row["found"], "1", "{condition}");
    }

    both_of_a_repeated_hour_are_kept_apart(&db).await;
    for column_type in ["TIMESTAMP", "DATETIME"] {
        a_job_keeps_its_periods_and_times(Db::on(&server.url()).await, column_type).await;
    }
}

/// In a zone whose clocks go back from +02:00 to +01:00 at 01:00 UTC on 25 October 2026, for good.
async fn both_of_a_repeated_hour_are_kept_apart(db: &Db) {
    db.run(
        "INSERT INTO mysql.time_zone VALUES (9000, 'N');
         INSERT INTO mysql.time_zone_name VALUES ('Autumn', 9000);
         INSERT INTO mysql.time_zone_transition_type VALUES (9000, 0, 7200, 1, 'S'), (9000, 1, 3600, 0, 'W');
         INSERT INTO mysql.time_zone_transition VALUES (9000, 1, 0), (9000, 1792890000, 1)",
    )
    .await;
    let url = format!("{}?timezone=Autumn", db.url);
    let mut session = open(&url).for_handlers(Duration::from_secs(90)).session().await.unwrap();
    for time in ["2026-10-25 00:30:00", "2026-10-25 01:30:00"] {
        db.run("DELETE FROM stamps").await;
        let mut tx = UserTransaction::begin(&mut session, TransactionOptions::default()).await.unwrap();
        run_statement(&mut tx, "INSERT INTO stamps (at) VALUES (?)", vec![time.into()]).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!(preview(db, &format!("{url}#stamps"), &[]).await["at"], format!("{time}.000Z"));
    }
    let mut tx = UserTransaction::begin(&mut session, TransactionOptions::default()).await.unwrap();
    let in_its_zone = "DELETE FROM stamps WHERE @@time_zone = 'Autumn'";
    assert_eq!(run_statement(&mut tx, in_its_zone, Vec::new()).await.unwrap(), 1);
    tx.commit().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn code_on_a_services_own_pool_runs_as_the_rest_of_that_service() {
    let db = Db::new(Server::MySql).await;
    create_bookings(&db).await;
    let options = db.url.parse::<sqlx::mysql::MySqlConnectOptions>().unwrap().timezone("+03:00".to_owned());
    a_consumer_writes_the_time_at(3, &db, sqlx::MySqlPool::connect_lazy_with(options).into()).await;

    let db = Db::new(Server::Postgres).await;
    create_bookings(&db).await;
    let pool = sqlx::postgres::PgPoolOptions::new().after_connect(|connection, _| {
        Box::pin(async { sqlx::Executor::execute(connection, "SET TIME ZONE 'Asia/Tokyo'").await.map(drop) })
    });
    a_consumer_writes_the_time_at(9, &db, pool.connect_lazy(&db.url).unwrap().into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_comparison_reads_doubles_exactly_behind_pgbouncer() {
    let db = Db::new(Server::Postgres).await;
    let bouncer = block_in_place(|| PgBouncer::start(&evenkeel_servers::shared::postgres())).unwrap();
    db.create_table("ratios", "one float8, many float8[]").await;
    db.run("INSERT INTO ratios VALUES (0.30000000000000004, '{0.30000000000000004}')").await;
    db.run(&format!("ALTER DATABASE {} SET extra_float_digits = 0", db.name)).await;
    let row = preview(&db, &format!("{}#ratios", db.url_through(bouncer.port())), &[]).await;
    assert_eq!(row, serde_json::json!({ "one": "0.30000000000000004", "many": "{0.30000000000000004}" }));
}
