//! Seeded transfers as sagas, TCC and held messages, through every fault at every kind of call.
//! `EVENKEEL_SEED` picks another run.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use axum::{Router, extract::State};
use evenkeel_coordinator::{
    Branch, Coordinator, HeldMessage, Mode, Op, Outcome, Reservation, Saga, Status, Step, Tcc,
};
use evenkeel_store::sql;
use evenkeel_tests::{Db, until, until_some};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;

use super::{
    Instance, coordinator, expire_claims, millis,
    participant::{AnyGuard, done, listen},
};

on_every_database!(transfers_conserve_the_total_through_kills_and_lost_late_and_repeated_calls);

const ACCOUNTS: i64 = 6;
const OPENING: i64 = 1000;
const TRANSFERS: usize = 90;

#[derive(Clone, Copy, Debug)]
enum Fault {
    CallLost,
    /// Also what a participant looks like that dies just after its commit.
    AnswerLost,
    /// The coordinator gives up, and the call arrives after those that follow it.
    Delayed,
    Repeated,
    ParticipantDiesBeforeCommit,
    CoordinatorDiesBeforeCall,
    CoordinatorDiesAfterCall,
}

const FAULTS: [Fault; 7] = [
    Fault::CallLost,
    Fault::AnswerLost,
    Fault::Delayed,
    Fault::Repeated,
    Fault::ParticipantDiesBeforeCommit,
    Fault::CoordinatorDiesBeforeCall,
    Fault::CoordinatorDiesAfterCall,
];

/// The faults that each kind of call has yet to meet. After those it meets some at random.
type Unmet = BTreeMap<(Mode, Op), Vec<Fault>>;

struct Bank {
    guard: AnyGuard,
    faults: Mutex<(fastrand::Rng, Unmet)>,
    kill: mpsc::UnboundedSender<oneshot::Sender<()>>,
    stragglers: TaskTracker,
}

/// An account, and what is added to it.
type Entry = (i64, i64);

/// A debit is reserved at the try, and a credit is given only at the confirm.
fn statement(op: Op, (account, cents): Entry) -> String {
    let (change, reserve) = match (op, cents < 0) {
        (Op::Action, _) | (Op::Confirm, false) => (cents, 0),
        (Op::Compensate, _) => (-cents, 0),
        (Op::Try, true) => (cents, -cents),
        (Op::Confirm, true) => (0, cents),
        (Op::Cancel, true) => (-cents, cents),
        _ => (0, 0),
    };
    let covered = if matches!(op, Op::Action | Op::Try) && cents < 0 {
        format!("AND cents >= {}", -cents)
    } else {
        "".into()
    };
    format!(
        "UPDATE accounts SET cents = cents + {change}, reserved = reserved + {reserve} WHERE id = {account} {covered}"
    )
}

impl Bank {
    fn next_fault(&self, branch: &Branch) -> Option<Fault> {
        let (random, faults) = &mut *self.faults.lock().unwrap();
        let left = faults.entry((branch.trans_type, branch.op)).or_insert_with(|| {
            let mut all = FAULTS.to_vec();
            random.shuffle(&mut all);
            all
        });
        left.pop().or_else(|| FAULTS[..5].get(random.usize(..25)).copied())
    }

    async fn kill_coordinator(&self) {
        let (killed, is_dead) = oneshot::channel();
        _ = self.kill.send(killed);
        _ = is_dead.await;
    }

    async fn suffer(self: Arc<Self>, branch: Branch, work: String) -> Outcome {
        let serve = || self.guard.run(&branch, work.clone(), done());
        let later = || {
            let (bank, branch, work) = (self.clone(), branch.clone(), work.clone());
            self.stragglers.spawn(async move {
                tokio::time::sleep(millis(400)).await;
                bank.guard.run(&branch, work, done()).await
            });
        };
        match self.next_fault(&branch) {
            None => return serve().await,
            Some(Fault::CallLost) => {}
            Some(Fault::AnswerLost) => _ = serve().await,
            Some(Fault::Delayed) => later(),
            Some(Fault::Repeated) => {
                later();
                return tokio::join!(serve(), serve()).0;
            }
            Some(Fault::ParticipantDiesBeforeCommit) => {
                let (die, dies) = oneshot::channel();
                let hang = Box::pin(async {
                    _ = die.send(());
                    std::future::pending().await
                });
                tokio::select! { _ = self.guard.run(&branch, work.clone(), hang) => {}, _ = dies => {} }
            }
            Some(Fault::CoordinatorDiesBeforeCall) => {
                self.kill_coordinator().await;
                later();
            }
            Some(Fault::CoordinatorDiesAfterCall) => {
                _ = serve().await;
                self.kill_coordinator().await;
            }
        }
        Err("lost".into())
    }
}

async fn answer(State(bank): State<Arc<Bank>>, branch: Branch, body: String) -> Outcome {
    let work = statement(branch.op, serde_json::from_str(&body).unwrap_or_default());
    // A real server goes on with a call whose caller has died.
    bank.stragglers.spawn(bank.clone().suffer(branch, work)).await?
}

/// The sender debits in its own transaction, and may die before it commits or before it confirms.
async fn send(db: &Db, bank: &Bank, caller: &Coordinator, id: &str, debit: Entry, fate: u8) {
    let mut session = db.app.session().await.unwrap();
    let Ok(mut tx) = session.begin().await else { return };
    let debited = bank.guard.mark_sent(tx.connection(), id).await.is_ok()
        && sql(statement(Op::Action, debit)).execute(&mut tx).await.is_ok_and(|rows| rows == 1);
    if debited && fate > 0 && tx.commit().await.is_ok() && fate > 1 {
        caller.confirm(id).await.unwrap();
    }
}

async fn transfers_conserve_the_total_through_kills_and_lost_late_and_repeated_calls(db: Db) {
    let seed = super::seed();
    let mut random = fastrand::Rng::with_seed(seed);
    db.create_table("accounts", "id BIGINT PRIMARY KEY, cents BIGINT NOT NULL, reserved BIGINT NOT NULL")
        .await;
    let rows: Vec<_> = (0..ACCOUNTS).map(|id| format!("({id}, {OPENING}, 0)")).collect();
    db.run(&format!("INSERT INTO accounts VALUES {}", rows.join(", "))).await;

    let ((kill, mut kills), faults) =
        (mpsc::unbounded_channel(), Mutex::new((random.fork(), BTreeMap::new())));
    let bank = Arc::new(Bank { guard: AnyGuard::new(&db), faults, kill, stragglers: TaskTracker::new() });
    let (url, _server) = listen(Router::new().fallback(answer).with_state(bank.clone())).await;
    let one = || coordinator(&db, &url, u32::MAX).concurrency(8);
    let (caller, mut transfers) = (one(), Vec::new());

    // The other instance lives on, and loses its claims in mid-call as if it had been paused.
    let (_survivor, mut victim) = (Instance::start(one()), Instance::start(one()));
    let killing = async {
        while let Some(killed) = kills.recv().await {
            victim = Instance::start(one());
            _ = killed.send(());
            expire_claims(&db).await;
        }
    };
    let transferring = async {
        for number in 0..TRANSFERS {
            let (id, cents) = (format!("t{number}"), random.i64(1..400));
            // One account in seven does not exist.
            let (debit, mut credit) = ((random.i64(0..ACCOUNTS), -cents), (random.i64(0..=ACCOUNTS), cents));
            let hurry = if random.u8(..5) == 0 { millis(random.u64(1..200)) } else { millis(600_000) };
            let step = |entry| Step::new(&url, &entry).unwrap().compensate(&url);
            let reserve = |entry| Reservation::new(&url, &entry).unwrap();
            let started = match number % 3 {
                0 => caller.start(Saga::new(&id).step(step(debit)).step(step(credit)).timeout(hurry)).await,
                1 => {
                    caller
                        .start(Tcc::new(&id).step(reserve(debit)).step(reserve(credit)).timeout(hurry))
                        .await
                }
                _ => {
                    credit.0 %= ACCOUNTS;
                    let message = HeldMessage::new(&id, &url).call(&url, &credit).unwrap();
                    let held = caller.start(message.check_after(millis(random.u64(1..100)))).await;
                    send(&db, &bank, &caller, &id, debit, random.u8(..3)).await;
                    held
                }
            };
            transfers.push((started.unwrap().id, [debit, credit]));
        }
        let desk = caller.transactions();
        until("all have ended", async || desk.counts().await.unwrap().running == 0).await;
        bank.stragglers.close();
        bank.stragglers.wait().await;
    };
    tokio::select! { () = killing => unreachable!(), () = transferring => {} }

    let (mut expected, mut endings) = (vec![OPENING; ACCOUNTS as usize], BTreeMap::<_, usize>::new());
    for (id, entries) in transfers {
        let ended = until_some("it can be read", async || caller.status(&id).await.ok()).await;
        *endings.entry((ended.mode, ended.status)).or_default() += 1;
        for (account, cents) in entries.into_iter().filter(|_| ended.status == Status::Committed) {
            expected[account as usize] += cents;
        }
    }
    let balances = sql("SELECT cents FROM accounts WHERE reserved = 0 ORDER BY id");
    let balances: Vec<i64> = balances.column(&mut db.app.session().await.unwrap()).await.unwrap();
    assert_eq!(balances, expected, "seed {seed}");
    assert_eq!(balances.iter().sum::<i64>(), ACCOUNTS * OPENING);
    assert_eq!(
        db.count("evenkeel_due").await + db.count("evenkeel_branches WHERE state = 'reserved'").await,
        0
    );
    assert_eq!(endings.len(), 6, "each mode must both commit and abort, and none be stuck: {endings:?}");
    let unmet = &bank.faults.lock().unwrap().1;
    assert!(
        unmet.len() == 7 && unmet.values().all(Vec::is_empty),
        "not every call met every fault: {unmet:?}"
    );
}
