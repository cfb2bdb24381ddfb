//! The participants' guard.

use evenkeel_coordinator::{Branch, Failure, Guard, Mode, Op, Outcome};
use evenkeel_tests::{Db, Server, until};
use futures_util::future::{BoxFuture, join_all};
use tokio::{sync::oneshot, task::JoinHandle};

use super::{
    millis,
    participant::{AnyGuard, done},
};

on_every_database!(
    calls_in_any_order_take_effect_at_most_once_and_never_after_a_cancel,
    twenty_cancels_race_a_delayed_try,
    old_branches_are_forgotten_but_not_an_open_reservation,
);

/// The work records the call in `effects`.
fn call(guard: &AnyGuard, gid: &str, op: Op, then: BoxFuture<'static, Outcome>) -> JoinHandle<Outcome> {
    let (guard, work) = (guard.clone(), format!("INSERT INTO effects (k, n) VALUES ('{gid}', {})", op as u8));
    let branch = Branch { gid: gid.into(), trans_type: Mode::Tcc, branch_id: "01".into(), op };
    tokio::spawn(async move { guard.run(&branch, work, then).await })
}

async fn effects(db: &Db, gid: &str) -> Vec<Op> {
    db.effects().await.into_iter().filter(|(k, _)| k == gid).map(|(_, n)| Op::ALL[n as usize]).collect()
}

async fn calls_in_any_order_take_effect_at_most_once_and_never_after_a_cancel(db: Db) {
    use Op::{Action, Cancel, Compensate, Confirm, Status, Try};
    let guard = AnyGuard::new(&db);
    // Each answer is done, refused or unknown.
    let cases: [(&[Op], &str, &[Op]); 7] = [
        (&[Try, Try, Confirm, Confirm, Try, Cancel], "dddddr", &[Try, Confirm]),
        (&[Try, Cancel, Cancel, Confirm, Try], "dddrr", &[Try, Cancel]),
        (&[Cancel, Try, Confirm, Cancel], "drrd", &[]),
        (&[Confirm, Try, Confirm], "rdd", &[Try, Confirm]),
        (&[Action, Action, Compensate, Compensate, Action], "ddddr", &[Action, Compensate]),
        (&[Compensate, Action], "dr", &[]),
        (&[Status, Action, Status, Compensate, Status], "udddr", &[Action, Compensate]),
    ];
    for (number, (ops, expected, effective)) in cases.into_iter().enumerate() {
        let (gid, mut answers) = (format!("g{number}"), String::new());
        for op in ops {
            answers.push(match call(&guard, &gid, *op, done()).await.unwrap() {
                Ok(()) => 'd',
                Err(Failure::Refused(_)) => 'r',
                Err(_) => 'u',
            });
        }
        assert_eq!((&*answers, &*effects(&db, &gid).await), (expected, effective), "{ops:?}");
    }

    let failed = call(&guard, "failed", Action, Box::pin(async { Err("disk full".into()) })).await.unwrap();
    assert_eq!(failed, Err(Failure::Unknown("disk full".into())));
    call(&guard, "failed", Compensate, done()).await.unwrap().unwrap();
    assert_eq!(effects(&db, "failed").await, []);
}

async fn twenty_cancels_race_a_delayed_try(db: Db) {
    let guard = AnyGuard::new(&db);
    let cancels = |gid: &str| (0..20).map(|_| call(&guard, gid, Op::Cancel, done())).collect::<Vec<_>>();
    let all_done = async |cancels: Vec<JoinHandle<Outcome>>| {
        assert_eq!(join_all(cancels).await.into_iter().flatten().collect::<Vec<_>>(), vec![Ok(()); 20]);
    };
    for gid in ["a", "b", "c"] {
        let mut racing = cancels(gid);
        racing.remove(0).await.unwrap().unwrap();
        let late = call(&guard, gid, Op::Try, done());
        racing.push(call(&guard, gid, Op::Cancel, done()));
        all_done(racing).await;
        assert!(matches!(late.await.unwrap(), Err(Failure::Refused(_))));
        assert_eq!(effects(&db, gid).await, []);
    }

    // Now the try is first, and they all wait for it. Its rollback is what makes MySQL's waiters deadlock.
    for (gid, outcome, expected) in
        [("d", Ok(()), &[Op::Try, Op::Cancel][..]), ("e", Err("lost".into()), &[])]
    {
        let (inside, is_inside) = oneshot::channel();
        let slow = call(
            &guard,
            gid,
            Op::Try,
            Box::pin(async move {
                inside.send(()).unwrap();
                tokio::time::sleep(millis(300)).await;
                outcome
            }),
        );
        is_inside.await.unwrap();
        all_done(cancels(gid)).await;
        assert_eq!(slow.await.unwrap().is_ok(), !expected.is_empty());
        assert_eq!(effects(&db, gid).await, expected);
    }
}

async fn old_branches_are_forgotten_but_not_an_open_reservation(db: Db) {
    db.run(
        "INSERT INTO evenkeel_branches (gid, branch_id, state, created_at)
            VALUES ('a', '01', 'done', '2001-01-01'), ('b', '01', 'reserved', '2001-01-01')",
    )
    .await;
    call(&AnyGuard::new(&db), "c", Op::Action, done()).await.unwrap().unwrap();
    until("the old one is gone", async || db.count("evenkeel_branches WHERE gid = 'a'").await == 0).await;
    assert_eq!(db.count("evenkeel_branches").await, 2);
    call(&AnyGuard::new(&db).forgetful(), "b", Op::Try, done()).await.unwrap().unwrap();
    until("the new one is gone", async || db.count("evenkeel_branches WHERE gid = 'c'").await == 0).await;
    assert_eq!(db.count("evenkeel_branches WHERE gid = 'b'").await, 1);
}

#[tokio::test]
async fn work_that_ignores_a_failed_statement_is_not_answered_as_done() {
    let db = Db::new(Server::Postgres).await;
    let guard = Guard::new(&sqlx::PgPool::connect(&db.url).await.unwrap());
    let branch = Branch::from_query("gid=g&trans_type=saga&branch_id=01&op=action").unwrap();
    let outcome = guard.run(&branch, async |tx| {
        _ = sqlx::query("SELECT 1 / 0").execute(tx).await;
        Ok(())
    });
    assert!(matches!(outcome.await, Err(Failure::Unknown(_))));
    assert!(
        Branch::from_query("gid=g&trans_type=saga&op=action").unwrap_err().to_string().contains("branch_id")
    );
}
