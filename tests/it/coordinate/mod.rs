//! Transactions across services.

mod bank;
mod bank_xa;
mod dtm_answers;
mod examples;
mod guard;
mod irreversible;
mod messages;
pub(crate) mod participant;
mod sagas;
mod shares;
mod tcc;
mod two_phase;

use std::time::Duration;

use evenkeel_coordinator::{Coordinator, RetryPolicy, Status, Transaction};
use evenkeel_ops::{Role, User};
use evenkeel_store::Database;
use evenkeel_tests::{Db, until_some};
use tokio::runtime::Runtime;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// One with connections of its own, which retries quickly and may call below `allowed`.
fn coordinator(db: &Db, allowed: &str, max_attempts: u32) -> Coordinator {
    let database = Database::open(&db.url.parse().unwrap()).unwrap();
    let policy = RetryPolicy { max_attempts, first_delay: millis(5), max_delay: millis(50) };
    Coordinator::new(database, "test").unwrap().allow(allowed).unwrap().retry(policy)
}

fn seed() -> u64 {
    std::env::var("EVENKEEL_SEED").map_or(11, |seed| seed.parse().unwrap())
}

fn operator() -> User {
    User::new("ada", Role::Operator).unwrap()
}

/// A coordinator on a runtime of its own. Dropping it ends its tasks and closes its sockets wherever they are.
struct Instance(Option<Runtime>);

impl Instance {
    fn start(coordinator: Coordinator) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        runtime.spawn(coordinator.serve(std::future::pending()));
        Self(Some(runtime))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown_background();
    }
}

/// Saves the ten seconds that a dead instance's claims take to run out.
async fn expire_claims(db: &Db) {
    let expire = evenkeel_store::sql("UPDATE evenkeel_due SET claimed_until = NULL");
    until_some("the claims expire", async || {
        expire.clone().execute(&mut db.admin.session().await.ok()?).await.ok()
    })
    .await;
}

async fn until_status(coordinator: &Coordinator, id: &str, status: Status) -> Transaction {
    let found = async || coordinator.status(id).await.ok().filter(|it| it.status != Status::Running);
    let transaction = until_some(&format!("{id} is {status}"), found).await;
    assert_eq!(transaction.status, status, "{transaction:#?}");
    transaction
}
