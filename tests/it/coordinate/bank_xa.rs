//! Seeded transfers by two- and three-phase commit, through every fault at every step, and crashes of both servers
//! between prepare and commit. `EVENKEEL_SEED` picks another run.

use std::{cell::Cell, sync::Arc};

use evenkeel_coordinator::{Coordinator, Error, Status};
use evenkeel_servers::{Flavor, MySql, Postgres, Proxy};
use evenkeel_store::sql;
use evenkeel_tests::{Db, until, until_some};

use super::{
    Instance, expire_claims, millis, seed,
    two_phase::{ACCOUNTS, Banks, add, interrupted, open},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    CallerDies,
    /// The connections to a server break, with a call or its answer on the way. The first also has the log.
    Lost(usize),
    Delayed(usize),
}

struct Transfer {
    id: String,
    account: usize,
    cents: i64,
    /// What the caller was told, if it lived and could be told.
    answer: Option<Status>,
}

struct Run {
    random: fastrand::Rng,
    caller: Coordinator,
    proxies: [Arc<Proxy>; 2],
    transfers: Vec<Transfer>,
}

impl Run {
    /// Makes a transfer that meets this fault at this step, and says whether it had that many steps.
    async fn transfer(&mut self, three_phase: bool, fault: Fault, step: i64) -> bool {
        let both = || self.caller.two_phase(["east", "west"]);
        // The connections that a fault closed are opened anew, so that the steps are the same each time.
        let warm = async || both().three_phase().run(async |_| Ok::<_, Error>(())).await.is_ok();
        until("it has connections", warm).await;

        let commit = if three_phase { both().three_phase() } else { both() }.timeout(millis(2500));
        let (id, account, cents) = (commit.id().to_owned(), self.transfers.len(), self.random.i64(-99..100));
        assert!(account < ACCOUNTS);
        let (struck, delay) = (Cell::new(false), millis(self.random.u64(1..40)));
        let strike = || {
            struck.set(true);
            match fault {
                Fault::CallerDies => {}
                Fault::Lost(server) => self.proxies[server].cut(),
                Fault::Delayed(server) => {
                    let proxy = self.proxies[server].clone();
                    proxy.freeze(true);
                    tokio::spawn(async move {
                        tokio::time::sleep(delay).await;
                        proxy.freeze(false);
                    });
                }
            }
            fault == Fault::CallerDies
        };
        let work = commit.run(async |on| {
            add(on, "east", account as i64, -cents).await?;
            add(on, "west", account as i64, cents).await
        });
        let answer = match interrupted(work, step, strike).await {
            Some(Ok(())) => Some(Status::Committed),
            Some(Err(error)) if !error.to_string().contains("unknown") => Some(Status::Aborted),
            _ => None,
        };
        self.transfers.push(Transfer { id, account, cents, answer });
        struck.get()
    }
}

async fn transfers_conserve_the_total(flavor: Flavor) {
    let mut postgres =
        Postgres::start_with(&[("fsync", "off"), ("max_prepared_transactions", "200")]).unwrap();
    let mut mysql = MySql::start_with(flavor, &[("innodb_flush_log_at_trx_commit", "2")]).unwrap();
    let banks =
        Banks::on(Db::on(&postgres.url()).await, Db::empty_on(&mysql.url()).await, flavor == Flavor::MySql)
            .await;
    let proxies = [&banks.east, &banks.west].map(|db| Arc::new(Proxy::start(db.port()).unwrap()));
    let (east, west) = (banks.east.url_through(proxies[0].port()), banks.west.url_through(proxies[1].port()));
    let one = || {
        let coordinator = Coordinator::new(open(&east), "test").unwrap();
        coordinator.database("east", open(&east)).unwrap().database("west", open(&west)).unwrap()
    };
    let mut run =
        Run { random: fastrand::Rng::with_seed(seed()), caller: one(), proxies, transfers: Vec::new() };

    // Two instances race to finish what is left, so that commits and rollbacks are repeated, and they are killed too.
    let mut instances = [Instance::start(one()), Instance::start(one())];
    for three_phase in [false, true] {
        let mut faults =
            vec![Fault::CallerDies, Fault::Lost(0), Fault::Lost(1), Fault::Delayed(usize::from(three_phase))];
        let mut step = 0;
        while !faults.is_empty() {
            run.random.shuffle(&mut faults);
            for fault in std::mem::take(&mut faults) {
                faults.extend(run.transfer(three_phase, fault, step).await.then_some(fault));
            }
            instances[run.random.usize(..2)] = Instance::start(one());
            step += 1;
        }
    }
    drop(instances);

    for three_phase in [false, true] {
        let mut step = 0;
        while run.transfer(three_phase, Fault::CallerDies, step).await {
            step += 1;
        }
    }
    let coordinator = banks.coordinator();
    for database in ["east", "west"] {
        assert!(
            !coordinator.in_doubt(database).await.unwrap().is_empty(),
            "nothing is prepared on {database}"
        );
    }
    postgres.stop();
    mysql.stop();
    postgres.resume().and(mysql.resume()).unwrap();
    [&banks.east, &banks.west].iter().for_each(|db| db.admin.disconnect());
    expire_claims(&banks.east).await;
    banks.expect_all_or_nothing(&[]).await;

    let (coordinator, mut moved) = (banks.coordinator(), vec![0; ACCOUNTS]);
    for Transfer { id, account, cents, answer } in &run.transfers {
        let status = match coordinator.status(id).await {
            Err(Error::Missing(_)) => Status::Aborted,
            logged => logged.unwrap().status,
        };
        assert!(
            status != Status::Stuck && answer.is_none_or(|it| it == status),
            "{account}: {answer:?}, but {status}"
        );
        moved[*account] = if status == Status::Committed { *cents } else { 0 };
    }
    for (db, sign) in [(&banks.east, -1), (&banks.west, 1)] {
        let all = async || {
            sql("SELECT cents FROM accounts ORDER BY id")
                .column(&mut db.admin.session().await.ok()?)
                .await
                .ok()
        };
        let balances: Vec<i64> = until_some("it can be read", all).await;
        assert_eq!(
            balances,
            moved.iter().map(|cents| 100 + sign * cents).collect::<Vec<_>>(),
            "seed {}",
            seed()
        );
    }
    let unanswered = |it: &&Transfer| it.answer.is_none();
    let (committed, aborted): (Vec<_>, Vec<_>) =
        run.transfers.iter().filter(unanswered).partition(|it| moved[it.account] != 0);
    assert!(!committed.is_empty() && !aborted.is_empty(), "recovery must both commit and roll back");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn transfers_conserve_the_total_with_mysql() {
    transfers_conserve_the_total(Flavor::MySql).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn transfers_conserve_the_total_with_mariadb() {
    transfers_conserve_the_total(Flavor::MariaDb).await;
}
