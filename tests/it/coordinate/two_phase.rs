//! Two- and three-phase commit between PostgreSQL and MySQL or MariaDB.

use std::{future::poll_fn, pin::pin, task::Poll};

use evenkeel_coordinator::{Branches, Coordinator, Error, Phase, Readiness, Result, Status, TwoPhase, Xa};
use evenkeel_servers::{Postgres, Proxy};
use evenkeel_store::{Database, sql};
use evenkeel_tests::{Db, Server, unique, until};

use super::{Instance, millis, until_status};

macro_rules! with_both {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use evenkeel_tests::Server;

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn mysql() {
                super::$test(super::Banks::new(Server::MySql).await).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn mariadb() {
                super::$test(super::Banks::new(Server::MariaDb).await).await;
            }
        }
    )*};
}

with_both!(
    both_databases_commit_or_neither,
    transfers_conserve_the_total_when_the_caller_dies_at_every_step,
    recovery_leaves_alone_what_someone_else_prepared,
    a_participant_that_times_out_asks_the_log_and_never_commits_on_its_own,
    a_database_that_is_lost_at_any_step_follows_the_decision_when_it_is_back,
    the_first_round_says_no_before_any_work,
    a_deadlock_across_servers_ends_at_the_timeout,
);

pub(super) const ACCOUNTS: usize = 600;

/// `east` is on PostgreSQL and has the log. Each has accounts from 0 up, with 100 in each.
pub(super) struct Banks {
    pub east: Db,
    pub west: Db,
}

pub(super) fn open(url: &str) -> Database {
    Database::open(&url.parse().unwrap()).unwrap()
}

impl Banks {
    async fn new(server: Server) -> Self {
        let (east, west) = tokio::join!(Db::with_prepared_transactions(), Db::empty(server));
        Self::on(east, west, server == Server::MySql).await
    }

    pub(super) async fn on(east: Db, west: Db, needs_grant: bool) -> Self {
        let rows: Vec<_> = (0..ACCOUNTS).map(|id| format!("({id}, 100)")).collect();
        for db in [&east, &west] {
            db.create_table("accounts", "id BIGINT PRIMARY KEY, cents BIGINT NOT NULL").await;
            db.run(&format!("INSERT INTO accounts VALUES {}", rows.join(", "))).await;
        }
        if needs_grant {
            let unable = Coordinator::new(&east.app, "test").unwrap().database("west", &west.app).unwrap();
            let readiness = unable.readiness("west").await.unwrap();
            assert!(
                matches!(readiness, Readiness::Unable { remedy, .. } if remedy.contains("XA_RECOVER_ADMIN"))
            );
            west.run(&format!("GRANT XA_RECOVER_ADMIN ON *.* TO {}", west.name)).await;
        }
        Self { east, west }
    }

    pub(super) fn coordinator(&self) -> Coordinator {
        self.coordinator_with(&self.west.url)
    }

    fn coordinator_with(&self, west: &str) -> Coordinator {
        let coordinator = Coordinator::new(open(&self.east.url), "test").unwrap();
        coordinator.database("east", open(&self.east.url)).unwrap().database("west", open(west)).unwrap()
    }

    async fn balances(&self, account: i64) -> (i64, i64) {
        let query = format!("SELECT cents FROM accounts WHERE id = {account}");
        (self.east.number(&query).await, self.west.number(&query).await)
    }

    async fn ours_in_doubt(&self) -> usize {
        let coordinator = self.coordinator();
        let (east, west) =
            (coordinator.in_doubt("east").await.unwrap(), coordinator.in_doubt("west").await.unwrap());
        east.iter().chain(&west).filter(|branch| branch.is_ours).count()
    }

    /// Waits for the end of transfers of 7, one an account, and compares the accounts with the log.
    pub(super) async fn expect_all_or_nothing(&self, ids: &[String]) -> Vec<Status> {
        let (coordinator, _instance) = (self.coordinator(), Instance::start(self.coordinator()));
        let desk = coordinator.transactions();
        until("all have ended", async || desk.counts().await.unwrap().running == 0).await;
        until("nothing is in doubt", async || self.ours_in_doubt().await == 0).await;
        let mut endings = Vec::new();
        for (id, account) in ids.iter().zip(0..) {
            let status = coordinator.status(id).await.map_or(Status::Aborted, |it| it.status);
            let expected = if status == Status::Committed { (93, 107) } else { (100, 100) };
            assert_eq!(self.balances(account).await, expected, "step {account} is {status}");
            endings.push(status);
        }
        endings
    }

    /// Prepares a change to an account by hand, as a caller in another language would, and disconnects.
    async fn prepare(db: &Db, xid: &str, account: i64) {
        let update = format!("UPDATE accounts SET cents = cents + 1 WHERE id = {account}");
        let script = db.dialect().pick(
            format!("BEGIN; {update}; PREPARE TRANSACTION '{xid}'"),
            format!("XA START '{xid}'; {update}; XA END '{xid}'; XA PREPARE '{xid}'"),
            String::new(),
        );
        sql(script).script(&mut open(&db.url).session().await.unwrap()).await.unwrap();
    }
}

pub(super) async fn add(on: &mut Branches<'_>, database: &str, account: i64, cents: i64) -> Result<()> {
    let update =
        sqlx::AssertSqlSafe(format!("UPDATE accounts SET cents = cents + {cents} WHERE id = {account}"));
    match database {
        "east" => _ = sqlx::query(update).execute(on.database::<sqlx::Postgres>("east")?).await?,
        _ => _ = sqlx::query(update).execute(on.database::<sqlx::MySql>("west")?).await?,
    }
    Ok(())
}

async fn transfer(commit: TwoPhase<'_>, account: i64) -> Result<()> {
    commit.run(async |on| add(on, "east", account, -7).await.and(add(on, "west", account, 7).await)).await
}

/// Runs `work` until it has had to wait `waits` times. Then it calls `then`, and drops the work if that says so.
pub(super) async fn interrupted<T>(
    work: impl Future<Output = T>,
    mut waits: i64,
    then: impl Fn() -> bool,
) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
        Poll::Pending => {
            waits -= 1;
            if waits == -1 && then() { Poll::Ready(None) } else { Poll::Pending }
        }
    })
    .await
}

async fn both_databases_commit_or_neither(banks: Banks) {
    let coordinator = banks.coordinator();
    let both = || coordinator.two_phase(["east", "west"]);
    let on_a_task = coordinator.clone();
    tokio::spawn(async move { transfer(on_a_task.two_phase(["east", "west"]), 0).await })
        .await
        .unwrap()
        .unwrap();
    assert_eq!(banks.balances(0).await, (93, 107));

    let failed = both().run(async |on| {
        add(on, "west", 1, 7).await?;
        Err::<(), _>(Error::Invalid("changed my mind".into()))
    });
    assert_eq!(failed.await.unwrap_err().to_string(), "changed my mind");

    let ignoring = both().run(async |on| {
        add(on, "west", 1, 7).await?;
        _ = sqlx::query("SELECT 1 / 0").execute(on.database::<sqlx::Postgres>("east")?).await;
        Ok::<_, Error>(())
    });
    assert!(ignoring.await.unwrap_err().to_string().contains("east could not prepare"));

    let hanging = both().timeout(millis(300)).run(async |on| {
        add(on, "west", 1, 7).await?;
        std::future::pending::<Result<()>>().await
    });
    assert!(hanging.await.unwrap_err().to_string().contains("rolled back"));
    assert_eq!(banks.balances(1).await, (100, 100));

    // A branch that only reads is one that MariaDB treats apart.
    both().run(async |on| add(on, "east", 2, 1).await).await.unwrap();
    for database in ["east", "west"] {
        coordinator.two_phase([database]).run(async |on| add(on, database, 1, 5).await).await.unwrap();
    }
    assert_eq!((banks.balances(1).await, banks.balances(2).await), ((105, 105), (101, 100)));
    banks.expect_all_or_nothing(&[]).await;
    let logged = coordinator.transactions().list(None, None, 10).await.unwrap();
    let logged: Vec<_> = logged.iter().rev().map(|it| it.status.name()).collect();
    assert_eq!(logged, ["committed", "aborted", "aborted", "aborted", "committed"], "one phase needs no log");
    assert_eq!(banks.ours_in_doubt().await + banks.east.count("evenkeel_due").await as usize, 0);
}

async fn transfers_conserve_the_total_when_the_caller_dies_at_every_step(banks: Banks) {
    let (coordinator, mut ids, mut most_in_doubt) = (banks.coordinator(), Vec::new(), 0);
    for three_phase in [false, true] {
        for waits in 0.. {
            // The connections that a death closed are opened anew, so that the steps are the same each time.
            let warm =
                coordinator.two_phase(["east", "west"]).three_phase().run(async |_| Ok::<_, Error>(()));
            warm.await.unwrap();
            let commit = coordinator.two_phase(["east", "west"]).timeout(millis(2500));
            let (commit, account) =
                (if three_phase { commit.three_phase() } else { commit }, ids.len() as i64);
            ids.push(commit.id().to_owned());
            if interrupted(transfer(commit, account), waits, || true).await.is_some() {
                break;
            }
        }
        most_in_doubt = most_in_doubt.max(banks.ours_in_doubt().await);
    }
    let endings = banks.expect_all_or_nothing(&ids).await;
    assert!(most_in_doubt > 0, "no death left a prepared branch");
    assert!(endings.contains(&Status::Committed) && endings.contains(&Status::Aborted), "{endings:?}");
}

async fn a_database_that_is_lost_at_any_step_follows_the_decision_when_it_is_back(banks: Banks) {
    let proxy = Proxy::start(banks.west.port()).unwrap();
    let (coordinator, mut ids, mut answers) =
        (banks.coordinator_with(&banks.west.url_through(proxy.port())), Vec::new(), Vec::new());
    let was_cut = std::sync::atomic::AtomicBool::new(true);
    while was_cut.swap(false, std::sync::atomic::Ordering::SeqCst) {
        let warm =
            async || coordinator.two_phase(["east", "west"]).run(async |_| Ok::<_, Error>(())).await.is_ok();
        until("it has connections", warm).await;
        let (commit, step) = (coordinator.two_phase(["east", "west"]), ids.len() as i64);
        ids.push(commit.id().to_owned());
        let cut = || {
            proxy.cut();
            was_cut.swap(true, std::sync::atomic::Ordering::SeqCst)
        };
        let answer = interrupted(transfer(commit, step), step, cut).await.unwrap();
        answers.push(if answer.is_ok() { Status::Committed } else { Status::Aborted });
    }
    assert_eq!(banks.expect_all_or_nothing(&ids).await, answers);
    assert!(answers.contains(&Status::Aborted));
}

async fn recovery_leaves_alone_what_someone_else_prepared(banks: Banks) {
    let coordinator = banks.coordinator();
    let ours = coordinator.start(Xa::new(["east", "west"]).timeout(millis(1))).await.unwrap();
    for (db, step) in [&banks.east, &banks.west].into_iter().zip(&ours.steps) {
        let xid = step.xid.as_deref().unwrap();
        // Another program's, another log's for the same id, and ours for a transaction that a restore has lost.
        let others =
            [unique("theirs"), format!("evenkeel:000000000000{}", &xid[21..]), xid.replace(&ours.id, "lost")];
        for (xid, account) in others.iter().map(String::as_str).chain([xid]).zip(0..) {
            Banks::prepare(db, xid, account).await;
        }
        let name = db.dialect().pick("east", "west", "");
        let find =
            async |xid: &str| coordinator.in_doubt(name).await.unwrap().into_iter().find(|it| it.xid == xid);
        until("ours is rolled back", async || {
            _ = coordinator.recover().await;
            find(xid).await.is_none()
        })
        .await;
        for (other, is_ours) in others.iter().zip([false, false, true]) {
            let found = find(other).await.expect("it was left alone");
            assert_eq!((found.is_ours, found.is_logged), (is_ours, false));
            let commit = db.dialect().pick("COMMIT PREPARED", "XA COMMIT", "");
            db.run(&format!("{commit} '{other}'")).await;
        }
        assert_eq!(db.count("accounts WHERE cents = 101").await, 3);
    }
}

async fn a_participant_that_times_out_asks_the_log_and_never_commits_on_its_own(banks: Banks) {
    let coordinator = banks.coordinator();
    let west_alone =
        Coordinator::new(&banks.east.app, "west").unwrap().database("west", open(&banks.west.url)).unwrap();
    let mut ids = Vec::new();
    for (account, is_confirmed) in [(0, true), (1, false)] {
        let begun = coordinator.start(Xa::new(["east", "west"]).timeout(millis(3000))).await.unwrap();
        Banks::prepare(&banks.east, begun.steps[0].xid.as_ref().unwrap(), account).await;
        assert!(
            coordinator.confirm(&begun.id).await.unwrap_err().to_string().contains("not prepared on west")
        );
        Banks::prepare(&banks.west, begun.steps[1].xid.as_ref().unwrap(), account).await;
        if is_confirmed {
            assert_eq!(coordinator.confirm(&begun.id).await.unwrap().phase, Phase::Committing);
        }
        ids.push(begun.id);
    }
    until("west has finished its branches", async || {
        _ = west_alone.recover().await;
        west_alone.in_doubt("west").await.unwrap().iter().all(|branch| !branch.is_ours)
    })
    .await;
    assert_eq!([banks.balances(0).await, banks.balances(1).await], [(100, 101), (100, 100)]);
    assert!(matches!(coordinator.confirm(&ids[1]).await, Err(Error::Conflict(_))));

    let _instance = Instance::start(banks.coordinator());
    until_status(&coordinator, &ids[0], Status::Committed).await;
    until_status(&coordinator, &ids[1], Status::Aborted).await;
    assert_eq!([banks.balances(0).await, banks.balances(1).await], [(101, 101), (100, 100)]);
}

async fn a_deadlock_across_servers_ends_at_the_timeout(banks: Banks) {
    let (coordinator, both_hold) = (banks.coordinator(), tokio::sync::Barrier::new(2));
    let cross = async |first, second, limit| {
        let work = async |on: &mut Branches<'_>| {
            add(on, first, 0, -7).await?;
            both_hold.wait().await;
            add(on, second, 0, 7).await
        };
        coordinator.two_phase(["east", "west"]).timeout(millis(limit)).run(work).await
    };
    let (hasty, patient) = tokio::join!(cross("west", "east", 3000), cross("east", "west", 60_000));
    assert!(hasty.is_err() && patient.is_ok(), "{hasty:?} {patient:?}");
    assert_eq!(banks.balances(0).await, (93, 107));
}

async fn the_first_round_says_no_before_any_work(banks: Banks) {
    let coordinator = banks.coordinator();
    let covered = |cents| {
        let query = format!("SELECT 1 FROM accounts WHERE id = 0 AND cents >= {cents}");
        coordinator.two_phase(["east", "west"]).only_if("west", query)
    };
    let refused = covered(101).run(async |_| -> Result<()> { panic!("the work ran") }).await;
    assert!(refused.unwrap_err().to_string().contains("west cannot take part"));
    transfer(covered(100), 0).await.unwrap();
    assert_eq!(banks.balances(0).await, (93, 107));
}

#[tokio::test]
async fn a_server_with_prepared_transactions_turned_off_is_named_with_the_remedy() {
    let server = Postgres::start_with(&[("max_prepared_transactions", "0"), ("fsync", "off")]).unwrap();
    let db = Db::on(&server.url()).await;
    let coordinator = Coordinator::new(&db.app, "test").unwrap().database("a", &db.app).unwrap();
    let coordinator = coordinator.database("b", &db.app).unwrap();
    let refused = coordinator.two_phase(["a", "b"]).three_phase().run(async |_| Ok::<_, Error>(())).await;
    assert!(refused.unwrap_err().to_string().contains("set max_prepared_transactions"));

    let named = format!("[coordinator.databases]\nbank = '{}'", db.url);
    let doctor = db.command("doctor", &named).output().await.unwrap();
    let said = String::from_utf8(doctor.stdout).unwrap();
    assert!(
        said.contains("ERROR   two-phase commit on bank: prepared transactions are turned off"),
        "{said}"
    );
    assert!(db.command("doctor", "").output().await.unwrap().status.success(), "nothing needs them");
    assert!(coordinator.database("c", open("sqlite:x.db")).unwrap_err().to_string().contains("SQLite"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn doctor_reports_old_branches_and_serve_finishes_them() {
    let banks = Banks::new(Server::MariaDb).await;
    let begun = banks.coordinator().start(Xa::new(["west"])).await.unwrap();
    let xid = begun.steps[0].xid.as_deref().unwrap();
    Banks::prepare(&banks.west, xid, 0).await;
    let config = format!("[coordinator.databases]\nwest = '{}'", banks.west.url);
    let doctor =
        async || String::from_utf8(banks.east.command("doctor", &config).output().await.unwrap().stdout);
    assert!(!doctor().await.unwrap().contains(xid), "a young one is no fault");

    banks.east.run("UPDATE evenkeel_transactions SET created_at = now() - interval '1 hour'").await;
    assert!(doctor().await.unwrap().contains(&format!("'{xid}' has been in doubt for 60 min")));
    let _serve = banks.east.spawn("serve --listen 127.0.0.1:0", &config);
    until("it is rolled back", async || banks.ours_in_doubt().await == 0).await;
    assert_eq!(banks.balances(0).await, (100, 100));
}
