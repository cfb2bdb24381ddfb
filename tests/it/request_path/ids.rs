//! No id is issued twice, and a generator that cannot be sure says so.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use evenkeel_idgen::{Counter, Error, Id, Layout, Skip, Snowflakes, Space, Ulid, ulid};
use evenkeel_servers::{Clock, Proxy};
use evenkeel_store::Database;
use evenkeel_tests::{Db, Server, until, until_some};
use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::task::block_in_place;

use super::{Output, service};

on_every_database!(
    eight_processes_repeat_no_id_through_kills_a_pause_and_clock_steps,
    two_holders_of_one_worker_number_share_no_millisecond,
    generators_that_start_together_get_numbers_and_segments_of_their_own,
    after_a_skip_no_forgotten_reservation_is_made_again,
);

fn problem<T: std::fmt::Debug>(result: Result<T, Error>) -> String {
    result.unwrap_err().to_string()
}

fn single_worker(db: &Db) -> Space {
    Space::new(&db.app).layout(Layout { worker_bits: 0, ..Layout::default() })
}

/// On SQLite the stepped clock is also the database's.
async fn eight_processes_repeat_no_id_through_kills_a_pause_and_clock_steps(db: Db) {
    let clock = block_in_place(Clock::new).unwrap();
    let outputs = [(); 9].map(|()| Output::new(&db));
    let start = |output: &Output| {
        let mut command = service(&["ids", &db.url]);
        command.envs(clock.variables());
        output.start(command, &db)
    };
    let all_issue =
        async |outputs: &[Output]| drop(join_all(outputs.iter().map(|it| it.until_more(50, "ids"))).await);
    let mut processes: Vec<_> = outputs[..8].iter().map(start).collect();
    all_issue(&outputs[..8]).await;

    // All numbers are taken, so the ninth process can only get that of the paused one.
    // On SQLite that must not be holding the one write lock, which would stop all the others.
    let mut session = db.admin.session().await.unwrap();
    let no_writer = session.begin().await.unwrap();
    processes[0].signal("STOP");
    no_writer.commit().await.unwrap();
    let mut ninth = start(&outputs[8]);
    outputs[8].until_more(50, "ids").await;
    processes[0].signal("CONT");
    // Nine now want eight numbers, and a busy machine may leave any of them without one.
    outputs[0].until_more(5, "").await;
    ninth.kill().await;

    for (step, victims) in [(-2, 1..4), (0, 4..7)] {
        clock.set(step).unwrap();
        for process in &mut processes[victims] {
            process.kill().await;
            process.start_again();
        }
        all_issue(&outputs[..8]).await;
    }
    drop(processes);

    let lines: Vec<_> = outputs.iter().flat_map(Output::lines).collect();
    assert!(lines.iter().any(|line| line == "stepped back"));
    assert!(lines.iter().any(|line| line.contains("all 8 worker numbers")));
    let (mut seen, mut latest) = (HashSet::new(), HashMap::new());
    for line in lines.iter().filter_map(|line| line.strip_prefix("ids ")) {
        let (process, ids) = line.split_once(' ').unwrap();
        for (kind, id) in ids.split(' ').enumerate() {
            assert!(seen.insert((kind, id)), "{id} was issued twice");
            let before = latest.insert((process, kind), (id.len(), id));
            assert!(before < Some((id.len(), id)), "{id} came after {before:?}");
        }
    }
    assert_eq!(latest.len(), 3 * 15);
}

async fn two_holders_of_one_worker_number_share_no_millisecond(db: Db) {
    let space = single_worker(&db).lease(Duration::from_secs(600));
    let first = space.clone().snowflakes().await.unwrap();
    assert!(problem(space.clone().snowflakes().await).contains("all 1 worker numbers"));

    // The lease ends early, as when the database's clock jumps ahead and back. The first holder cannot know.
    let expire = "UPDATE evenkeel_leases SET expires_at = '2001-01-01 00:00:00'";
    db.run(expire).await;
    let second = space.clone().snowflakes().await.unwrap();
    let time = async |ids: &Snowflakes| ids.layout().decode(ids.next().await.unwrap()).unwrap().time;
    let (of_second, of_first) = (time(&second).await, time(&first).await);
    assert!(of_second.duration_since(of_first).as_secs() > 500, "{of_first} and {of_second}");

    db.run(expire).await;
    assert!(problem(space.snowflakes().await).contains("clock has gone back"));
}

async fn generators_that_start_together_get_numbers_and_segments_of_their_own(db: Db) {
    let space = Space::new(&db.app).layout(Layout { worker_bits: 3, ..Layout::default() });
    let generators = join_all([(); 8].map(|()| space.clone().snowflakes())).await;
    let mut workers = HashSet::new();
    for ids in &generators {
        let ids = ids.as_ref().unwrap();
        workers.insert(ids.layout().decode(ids.next().await.unwrap()).unwrap().worker);
    }
    assert_eq!(workers.len(), 8);

    let take = async |()| {
        let ids = Counter::new(&db.app, "orders").start(5000).min_segment(1).segments().await.unwrap();
        let mut taken = Vec::new();
        for _ in 0..5000 {
            taken.push(ids.next().await.unwrap().get());
        }
        assert!(taken.is_sorted());
        taken
    };
    let all: HashSet<_> = join_all([(); 8].map(take)).await.into_iter().flatten().collect();
    assert_eq!((all.len(), all.iter().min()), (40_000, Some(&5000)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_outage_goes_unnoticed_a_long_one_is_an_error_and_both_end_by_themselves() {
    let db = Db::new(Server::Postgres).await;
    let proxy = Proxy::start(db.port()).unwrap();
    let database = Database::open(&db.url_through(proxy.port()).parse().unwrap()).unwrap();
    let lasting = Space::new(&database).snowflakes().await.unwrap();
    let brief = Space::new(&database).lease(Duration::from_secs(1)).snowflakes().await.unwrap();
    let segments = Counter::new(&database, "n").min_segment(100).segments().await.unwrap();
    proxy.refuse(true);
    proxy.cut();

    for n in 1..=200 {
        assert_eq!(segments.next().await.unwrap().get(), n);
    }
    assert!(problem(segments.next().await).contains("no id that is sure to be new: cannot connect"));
    let refusal = until_some("the reserved time is used up", async || brief.next().await.err()).await;
    assert!(matches!(refusal, Error::Unavailable(_)) && brief.health().problem().is_some());
    lasting.next().await.unwrap();

    proxy.refuse(false);
    assert_eq!(until_some("there are ids again", async || segments.next().await.ok()).await.get(), 201);
    until("the lease is back", async || brief.next().await.is_ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_counter_starts_where_it_is_told_never_moves_back_and_notices_a_restore() {
    let db = Db::new(Server::Sqlite).await;
    let from = |start| Counter::new(&db.app, "n").start(start);
    let reserve =
        async |start, count| from(start).reserve(count).await.map(|ids| ids.map(Id::get).collect::<Vec<_>>());
    assert_eq!(reserve(100, 2).await.unwrap(), [100, 101]);
    assert_eq!(reserve(1, 1).await.unwrap(), [102]);
    assert_eq!(reserve(500, 1).await.unwrap(), [500]);
    assert!(problem(reserve(-1, 1).await).contains("not negative"));
    assert!(problem(reserve(i64::MAX - 1, 2).await).contains("do not fit"));
    assert!(problem(Counter::new(&db.app, "n ").segments().await).contains("cannot name a counter"));

    let ids = from(1).min_segment(1).segments().await.unwrap();
    db.run("UPDATE evenkeel_id_counters SET next_id = 100").await;
    assert_eq!([ids.next().await.unwrap().get(), ids.next().await.unwrap().get()], [501, 502]);
    assert!(problem(ids.next().await).contains("has gone back from 503"));
    reserve(9000, 0).await.unwrap();
    assert_eq!(until_some("it goes on", async || ids.next().await.ok()).await.get(), 9000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_space_keeps_its_layout_and_a_closed_generator_hands_its_number_on() {
    let db = Db::new(Server::Sqlite).await;
    let future = Layout { epoch: "2999-01-01T00:00:00Z".parse().unwrap(), ..Layout::default() };
    assert!(
        problem(Space::new(&db.app).layout(future).snowflakes().await).contains("epoch is in the future")
    );
    let wide = Layout { counter_bits: 11, ..Layout::default() };
    assert!(problem(Space::new(&db.app).layout(wide).snowflakes().await).contains("more than 63 bits"));

    let (before, ids) = (Timestamp::now(), single_worker(&db).snowflakes().await.unwrap());
    assert!(problem(ids.business(16)).contains("highest is 15"));
    let parts = ids.layout().decode(ids.business(15).unwrap().next().await.unwrap()).unwrap();
    assert_eq!((parts.business, parts.worker, parts.counter), (15, 0, 0));
    assert!(before.as_millisecond() - 1 <= parts.time.as_millisecond() && parts.time <= Timestamp::now());
    let other = Space::new(&db.app).layout(Layout::default());
    assert!(problem(other.clone().snowflakes().await).contains("could repeat its ids"));
    other.named("other").snowflakes().await.unwrap();

    ids.close().await;
    assert!(problem(ids.next().await).contains("is closed"));
    let next = Space::new(&db.app).snowflakes().await.unwrap();
    let later = next.layout().decode(next.next().await.unwrap()).unwrap().time;
    assert_eq!(next.layout(), ids.layout());
    assert!(parts.time < later && later.as_millisecond() <= Timestamp::now().as_millisecond() + 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn ids_bind_and_decode_with_every_driver() {
    let given = (Id::try_from(i64::MAX).unwrap(), ulid());
    macro_rules! round_trip {
        ($server:ident, $pool:ident) => {{
            let db = Db::empty(Server::$server).await;
            db.create_table("t", "id BIGINT, trace CHAR(26)").await;
            let pool = sqlx::$pool::connect(&db.admin_url).await.unwrap();
            let insert = db.dialect().pick(
                "INSERT INTO t VALUES ($1, $2)",
                "INSERT INTO t VALUES (?, ?)",
                "INSERT INTO t VALUES (?, ?)",
            );
            sqlx::query(insert).bind(given.0).bind(given.1).execute(&pool).await.unwrap();
            assert_eq!(
                sqlx::query_as::<_, (Id, Ulid)>("SELECT * FROM t").fetch_one(&pool).await.unwrap(),
                given
            );
            (db, pool)
        }};
    }
    round_trip!(MySql, MySqlPool);
    round_trip!(Sqlite, SqlitePool);
    let (_db, pool) = round_trip!(Postgres, PgPool);
    let listed =
        sqlx::query("SELECT FROM t WHERE id = ANY($1) AND trace = ANY($2)").bind([given.0]).bind([given.1]);
    assert_eq!(listed.fetch_all(&pool).await.unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_prints_each_kind_and_leaves_no_lease_behind() {
    let db = Db::new(Server::Postgres).await;
    let print = async |line: &str| {
        let output = db.command(line, "").output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect::<Vec<_>>()
    };
    let ulids: Vec<Ulid> = print("id ulid -n 1000").await.iter().map(|id| id.parse().unwrap()).collect();
    assert!(ulids.len() == 1000 && ulids.is_sorted_by(|a, b| a < b));
    assert_eq!(print("id segment -n 3").await, ["1", "2", "3"]);
    assert_eq!(db.json("id segment").await, [serde_json::json!({ "id": "4" })]);

    let ids: Vec<Id> =
        print("id snowflake --business 3 -n 50000").await.iter().map(|id| id.parse().unwrap()).collect();
    assert!(ids.len() == 50_000 && ids.is_sorted_by(|a, b| a < b));
    assert!(db.refusal("id snowflake --space trdes --decode 1", "").await.contains("no space named"));
    assert!(db.command("id ulid", "[alerts]\nwebhook = '${UNSET}'").output().await.unwrap().status.success());
    assert_eq!(db.json(&format!("id snowflake --decode {}", ids[0])).await[0]["business"], 3);
    assert!(db.refusal("id snowflake --business 99", "").await.contains("does not fit"));
    assert_eq!(db.count("evenkeel_leases WHERE expires_at > now()").await, 0);

    let _running = Space::new(&db.app).snowflakes().await.unwrap();
    assert!(print("status").await.contains(&"no relay is running".into()));
}

async fn after_a_skip_no_forgotten_reservation_is_made_again(db: Db) {
    let (space, counter) = (single_worker(&db), Counter::new(&db.app, "receipts"));
    let (survivor, receipts) =
        (space.clone().snowflakes().await.unwrap(), counter.clone().segments().await.unwrap());
    let ceiling = "SELECT reserved_until FROM evenkeel_id_workers";
    let ceiling: Timestamp =
        evenkeel_store::sql(ceiling).row(&mut db.app.session().await.unwrap()).await.unwrap().get(0).unwrap();
    db.run("DELETE FROM evenkeel_id_workers; DELETE FROM evenkeel_leases; UPDATE evenkeel_id_counters SET next_id = 1").await;

    assert!(problem(Skip::new(&db.app).by(u64::MAX).run().await).contains("no room"));
    let skipped = db.json("id skip --by 5000").await.remove(0);
    assert_eq!(
        (&skipped["counters"]["receipts"], &skipped["spaces"][0]),
        (&"5001".into(), &"default".into())
    );
    assert_eq!(counter.reserve(1).await.unwrap().map(Id::get).collect::<Vec<_>>(), [5001]);
    assert_eq!(receipts.next().await.unwrap().get(), 1);

    // The survivor still issues under the only worker number, which the database has forgotten giving it.
    let newcomer = space.snowflakes().await.unwrap();
    let time = async |ids: &Snowflakes| ids.layout().decode(ids.next().await.unwrap()).unwrap().time;
    assert!(time(&survivor).await < ceiling && ceiling <= time(&newcomer).await);
}
