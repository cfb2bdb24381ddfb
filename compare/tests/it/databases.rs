//! Tables and queries on every engine, against each other and against files.

use evenkeel_compare::{ErrorKind, Seen, Side, Variables};
use evenkeel_servers::shared;
use serde_json::json;
use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection, PgConnection, SqliteConnection};

use crate::fixture::{Folder, assert_names, compare, comparison, finish, preview, refusal, side};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Engine {
    Postgres,
    MySql,
    MariaDb,
    Sqlite,
}
use Engine::*;

const ENGINES: [Engine; 4] = [Postgres, MySql, MariaDb, Sqlite];

/// A database of this test's own.
struct Database {
    engine: Engine,
    url: String,
    _folder: Folder,
}

impl Database {
    async fn new(engine: Engine, sql: &str) -> Self {
        let (folder, name) = (Folder::new(), format!("compare_{}", fastrand::u64(..)));
        let url = match engine {
            Postgres => shared::postgres(),
            MySql => shared::mysql(),
            MariaDb => shared::mariadb(),
            Sqlite => format!("sqlite:{}?mode=rwc", folder.path("a.db")),
        };
        let mut database = Self { engine, url, _folder: folder };
        if engine != Sqlite {
            database.execute(&format!("CREATE DATABASE {name}")).await;
            let mut url: url::Url = database.url.parse().unwrap();
            url.set_path(&name);
            database.url = url.into();
        }
        database.execute(sql).await;
        database
    }

    async fn execute(&self, sql: &str) {
        let (url, statements) = (&self.url, AssertSqlSafe(sql));
        let done = match self.engine {
            Postgres => PgConnection::connect(url).await.unwrap().execute(statements).await.map(drop),
            MySql | MariaDb => {
                MySqlConnection::connect(url).await.unwrap().execute(statements).await.map(drop)
            }
            Sqlite => SqliteConnection::connect(url).await.unwrap().execute(statements).await.map(drop),
        };
        done.unwrap_or_else(|error| panic!("{:?}: {error}", self.engine));
    }

    fn table(&self, name: &str) -> Side {
        Side::table(self.url.parse().unwrap(), name).unwrap()
    }

    fn side(&self, settings: &str, variables: &Variables) -> Side {
        Side::new(toml::from_str(&format!("database = '{}'\n{settings}", self.url)).unwrap(), variables)
            .unwrap()
    }
}

#[tokio::test]
async fn the_same_rows_are_equal_on_every_engine_and_in_a_file() {
    let rows = r#"
        (1, 'a', 123.30, 0.1, true, '2026-03-04', '2026-03-04 10:00:00.25', '{"a": 1, "b": [2.0]}'),
        (2, 'Zoë', -0.05, 1e-7, false, '1969-12-31', '1969-12-31 23:59:59', '[]'),
        (3, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
        (-9223372036854775807, 'x', 10000, 0.30000000000000004, true, '9999-12-31', '9999-12-31 23:59:59', '"x"')"#;
    let file = "id,name,amount,ratio,paid,day,at,doc\n\
        1,a,123.3,0.1,yes,2026-03-04,2026-03-04T11:00:00.25+01:00,\"{\"\"b\"\":[2],\"\"a\"\":1}\"\n\
        2,Zoë,-.05,0.0000001,FALSE,1969-12-31,1969-12-31 23:59:59,[ ]\n3,,,,,,,\n\
        -9223372036854775807,x,1e4,0.30000000000000004,1,9999-12-31,9999-12-31 23:59:59,\"\"\"x\"\"\"\n";
    let mut databases = Vec::new();
    for (engine, places) in ENGINES.into_iter().zip([2, 4, 3, 2]) {
        let time = if engine == Postgres { "timestamp" } else { "datetime(6)" };
        let columns = format!(
            "id bigint, name varchar(9), amount decimal(12, {places}), ratio double precision, paid boolean, day date, at {time}, doc json"
        );
        databases.push(
            Database::new(engine, &format!("CREATE TABLE t ({columns}); INSERT INTO t VALUES {rows}")).await,
        );
    }
    let folder = Folder::new();
    for database in &databases {
        let outcome = compare(&databases[0].table("t"), &database.table("t"), "key = 'id'").await;
        outcome.assert_equal(4);
        assert_eq!(outcome.summary.totals[0].right.to_string().trim_end_matches('0'), "10123.25");
        // MariaDB's JSON is only text.
        let matching = if database.engine == MariaDb { "key = 'id'\nignore = 'doc'" } else { "key = 'id'" };
        compare(&folder.file("t.csv", file, ""), &database.table("t"), matching).await.assert_equal(4);
    }
}

#[tokio::test]
async fn collations_make_no_difference_and_null_is_not_the_empty_string() {
    let keys = ["a", "A", "a ", "á", "B", "_", "ß", "ss", ""];
    let create = |collation: &str, memo: &str| {
        let rows = keys.map(|key| format!("('{key}', {})", if key == "B" { memo } else { "NULL" })).join(",");
        format!("CREATE TABLE t (id varchar(5) {collation}, memo text); INSERT INTO t VALUES {rows}")
    };
    let postgres = Database::new(Postgres, &create("COLLATE \"C\"", "NULL")).await;
    for (engine, collation) in
        [(MySql, ""), (MariaDb, "CHARSET latin1"), (MySql, "COLLATE utf8mb4_bin"), (Sqlite, "COLLATE NOCASE")]
    {
        let other = Database::new(engine, &create(collation, "''")).await;
        let outcome = compare(&postgres.table("t"), &other.table("t"), "key = 'id'").await;
        assert_eq!(outcome.brief(), ["mismatch B memo"], "{engine:?}");
        assert_eq!(
            (&outcome.differences[0]["left"], &outcome.differences[0]["right"]),
            (&json!({"memo": null}), &json!({"memo": ""}))
        );
        finish(comparison(&postgres.table("t"), &other.table("t"), "key = 'id'").only(["A"]))
            .await
            .unwrap()
            .assert_equal(1);
    }
}

#[tokio::test]
async fn times_and_floats_are_equal_at_the_coarser_precision_and_no_coarser() {
    let rows = "(1, '2026-03-04 10:00:00.4', 1.23456789), (2, '2026-03-04 10:00:00.6', 0.1)";
    let create = |time: &str, float: &str, third: &str| {
        format!(
            "CREATE TABLE t (id int, at {time}, ratio {float}); INSERT INTO t VALUES {rows}, (3, '2026-03-04 {third})"
        )
    };
    let fine = Database::new(Postgres, &create("timestamptz", "float8", "10:00:00.4', 1.5")).await;
    for (engine, time, float) in
        [(Postgres, "timestamp(0)", "real"), (MySql, "datetime", "float"), (MariaDb, "timestamp", "float")]
    {
        let coarse = Database::new(engine, &create(time, float, "10:00:01', 1.500001")).await;
        for side in
            [coarse.table("t"), Side::query(coarse.url.parse().unwrap(), "SELECT * FROM t; ").unwrap()]
        {
            assert_eq!(
                compare(&fine.table("t"), &side, "key = 'id'").await.brief(),
                ["mismatch 3 at ratio"],
                "{engine:?}"
            );
        }
    }
    fine.execute(
        "CREATE TABLE a AS SELECT id, date_trunc('second', at) AS at FROM t; CREATE TABLE b AS TABLE a",
    )
    .await;
    fine.execute("UPDATE b SET at = at + interval '1 microsecond' WHERE id = 2").await;
    assert_eq!(compare(&fine.table("a"), &fine.table("b"), "key = 'id'").await.brief(), ["mismatch 2 at"]);
}

#[tokio::test]
async fn postgres_values_are_decoded_as_the_server_prints_them() {
    let database = Database::new(
        Postgres,
        r#"SELECT setseed(0.5);
           CREATE TABLE numbers AS
             SELECT n AS id, round((random() - 0.5)::numeric * 10::numeric ^ (n % 61 - 20), n % 47) AS v
             FROM generate_series(1, 3000) n;
           CREATE TYPE mood AS ENUM ('calm');
           CREATE SCHEMA "a.b";
           CREATE TABLE "a.b"."Odd ones" AS
             SELECT 1::int2 AS id, 'NaN'::numeric AS "x""; --", 'infinity'::timestamptz AS never, 'calm'::mood AS mood,
                    'a'::char(3) AS code, '\x00ff'::bytea AS raw, ARRAY[1, 2] AS list, 1.5::money AS cash,
                    'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid AS uuid"#,
    )
    .await;
    let printed =
        Side::query(database.url.parse().unwrap(), "SELECT id, v::text FROM numbers -- as text").unwrap();
    compare(&database.table("numbers"), &printed, "key = 'id'\nfields.v = 'text'").await.assert_equal(3_000);

    let odd = database.table("\"a.b\".Odd ones");
    let expected = json!({
        "id": "1", "x\"; --": "NaN", "never": "infinity", "mood": "calm", "code": "a", "raw": "\\x00ff",
        "list": "{1,2}", "cash": "1.50", "uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    });
    assert_eq!(preview(&odd).unwrap(), [expected]);
    compare(&odd, &odd, "key = 'uuid'").await.assert_equal(1);
}

#[tokio::test]
async fn mysql_values_are_decoded() {
    let sql = "SET sql_mode = '';
        CREATE TABLE t (big bigint unsigned, small mediumint, flags bit(9), year year, clock time(3), state enum('a'),
                        tags set('x', 'y'), uuid binary(16), never datetime, wide decimal(65, 2));
        INSERT INTO t VALUES (18446744073709551615, -5, 257, 2026, '10:00:00.5', 'a', 'x,y',
                              UNHEX('A0EEBC999C0B4EF8BB6D6BB9BD380A11'), '0000-00-00', REPEAT('9', 63))";
    for engine in [MySql, MariaDb] {
        let expected = json!({
            "big": "18446744073709551615", "small": "-5", "flags": "257", "year": "2026", "clock": "10:00:00.5",
            "state": "a", "tags": "x,y", "uuid": "\\xa0eebc999c0b4ef8bb6d6bb9bd380a11", "never": null,
            "wide": format!("{}.00", "9".repeat(63)),
        });
        let (database, folder) = (Database::new(engine, sql).await, Folder::new());
        assert_eq!(preview(&database.table("t")).unwrap(), [expected], "{engine:?}");
        let file = folder.file("a.csv", "uuid\nA0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11\n", "");
        compare(&database.table("t"), &file, "key = 'uuid'\nfields.uuid = 'uuid'").await.assert_equal(1);
    }
}

#[tokio::test]
async fn a_query_takes_its_arguments_as_text_and_a_look_up_ignores_them() {
    let create = "CREATE TABLE t (id int, day varchar(10), amount decimal(9, 2));
        INSERT INTO t VALUES (1, '2026-03-03', 1.5), (2, '2026-03-04', 2.5), (3, '2026-03-04', 3.5)";
    let folder = Folder::new();
    let bill = folder.file("bill.csv", "id,amount\n1,1.50\n2,2.50\n3,3.60\n", "");
    for engine in ENGINES {
        let database = Database::new(engine, create).await;
        let (text, number) = if engine == Postgres { ("$1", "$1::int") } else { ("?", "?") };
        let query = format!("query = 'SELECT id, amount FROM t WHERE day = {text}'\nargs = ['period.start']");
        let lookup = format!("{query}\nlookup = 'SELECT id, amount FROM t WHERE id = {number}'");
        let day = |settings, day| database.side(settings, &Variables::default().with("period.start", day));
        let only =
            async |side: Side, key| finish(comparison(&side, &bill, "key = 'id'").only([key])).await.unwrap();

        assert_eq!(
            compare(&day(&query, "2026-03-04"), &bill, "key = 'id'").await.brief(),
            ["only_right 1", "mismatch 3 amount"]
        );
        assert_eq!(compare(&day(&query, "' OR ''='"), &bill, "key = 'id'").await.summary.left.rows, 0);
        only(day(&lookup, "2026-03-04"), "1").await.assert_equal(1);
        for side in [day(&query, "2026-03-04"), database.table("t")] {
            let outcome = only(side, "3").await;
            assert_eq!(
                (outcome.brief(), outcome.summary.left.filtered),
                (vec!["mismatch 3 amount".into()], 0),
                "{engine:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_query_cannot_write() {
    let function = "CREATE TABLE t (id int); INSERT INTO t VALUES (1);
        CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM t RETURNING id'";
    let database = Database::new(Postgres, function).await;
    let error = preview(&Side::query(database.url.parse().unwrap(), "SELECT wipe()").unwrap()).unwrap_err();
    assert_names(&error, &["read-only"]);
    assert_eq!(preview(&database.table("t")).unwrap().len(), 1);
}

#[test]
fn rows_written_after_the_reading_began_are_not_seen() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for engine in ENGINES {
        let wal = if engine == Sqlite { "PRAGMA journal_mode = WAL;" } else { "" };
        let database = runtime.block_on(Database::new(
            engine,
            &format!("{wal} CREATE TABLE t (id int); INSERT INTO t VALUES (1)"),
        ));
        let mut rows = 0;
        let watch = |seen: Seen<'_>| {
            match seen {
                Seen::Columns(_) => std::thread::scope(|scope| {
                    scope.spawn(|| runtime.block_on(database.execute("INSERT INTO t VALUES (2)")));
                }),
                _ => rows += 1,
            }
            Ok(())
        };
        database.table("t").preview(watch).unwrap();
        assert_eq!((rows, preview(&database.table("t")).unwrap().len()), (1, 2), "{engine:?}");
    }
}

#[tokio::test]
async fn a_connection_lost_half_way_fails_the_run() {
    let database = Database::new(Postgres, "SELECT 1").await;
    let query = "SELECT n AS id, n < 5000 OR pg_terminate_backend(pg_backend_pid()) AS v FROM generate_series(1, 9000) n";
    let side = Side::query(database.url.parse().unwrap(), query).unwrap();
    assert_eq!(refusal(&side, &side, "key = 'id'").await.kind(), ErrorKind::Unavailable);
}

#[tokio::test]
async fn a_missing_table_or_database_is_named_without_the_password() {
    let folder = Folder::new();
    for engine in ENGINES {
        let database = Database::new(engine, "SELECT 1").await;
        assert_names(&preview(&database.table("nope")).unwrap_err(), &["#nope", "check the table's name"]);
        let mut url: url::Url = database.url.parse().unwrap();
        if url.set_password(Some("hunter2")).is_ok() {
            url.set_path("absent");
            let error = preview(&side(&format!("database = '{url}'\ntable = 't'"))).unwrap_err();
            assert!(
                error.to_string().contains("cannot open") && !error.to_string().contains("hunter2"),
                "{error}"
            );
        }
    }
    let absent = side(&format!("database = 'sqlite:{}?mode=rwc'\ntable = 't'", folder.path("absent.db")));
    assert_names(&preview(&absent).unwrap_err(), &["cannot open"]);
    assert!(!std::fs::exists(folder.path("absent.db")).unwrap());
}

#[tokio::test]
async fn a_look_up_finds_a_uuid_however_sqlite_stores_it() {
    let (folder, uuid) = (Folder::new(), "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11");
    let file = folder.file("a.csv", format!("id\n{uuid}\n"), "");
    for stored in [format!("x'{}'", uuid.replace('-', "")), format!("'{}'", uuid.to_uppercase())] {
        let database =
            Database::new(Sqlite, &format!("CREATE TABLE t (id UUID); INSERT INTO t VALUES ({stored})"))
                .await;
        finish(comparison(&database.table("t"), &file, "key = 'id'").only([uuid]))
            .await
            .unwrap()
            .assert_equal(1);
    }
}
