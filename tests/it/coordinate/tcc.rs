//! Try, confirm, cancel.

use evenkeel_coordinator::{Error, Phase, Reservation, Status, Tcc};
use evenkeel_tests::Db;

use super::{
    Instance, coordinator, expire_claims, millis, operator,
    participant::{HANG, Scripted},
    until_status,
};

on_every_database!(
    a_cancelled_try_is_never_confirmed_even_if_the_failed_one_succeeds_after_a_crash,
    a_confirm_that_keeps_failing_is_parked_and_never_cancelled,
    a_held_reservation_gets_one_verdict_or_expires,
);

fn tcc(id: &str, url: &str) -> Tcc {
    (0..2).fold(Tcc::new(id), |tcc, step| tcc.step(Reservation::new(url, &step).unwrap()))
}

async fn a_cancelled_try_is_never_confirmed_even_if_the_failed_one_succeeds_after_a_crash(db: Db) {
    let participant = Scripted::start().await;
    let one = || coordinator(&db, &participant.url, 5);
    participant.answer("try 02", &[409, 200]);
    participant.answer("cancel 01", &[HANG, 200]);
    let (caller, first) = (one(), Instance::start(one()));
    caller.start(tcc("t", &participant.url)).await.unwrap();
    participant.until_called("cancel 01").await;

    drop(first);
    expire_claims(&db).await;
    let _second = Instance::start(one());
    until_status(&caller, "t", Status::Aborted).await;
    assert_eq!(participant.calls(), ["try 01", "try 02", "cancel 02", "cancel 01", "cancel 01"]);
}

async fn a_confirm_that_keeps_failing_is_parked_and_never_cancelled(db: Db) {
    let participant = Scripted::start().await;
    let one = || coordinator(&db, &participant.url, 3);
    participant.answer("confirm 02", &[409, 500, 409, 200]);
    let (caller, _instance) = (one(), Instance::start(one()));
    caller.start(tcc("t", &participant.url)).await.unwrap();
    assert_eq!(until_status(&caller, "t", Status::Stuck).await.phase, Phase::Committing);

    assert!(matches!(caller.cancel("t").await, Err(Error::Conflict(_))));
    assert!(matches!(caller.transactions().abort(&operator(), "t", "why").await, Err(Error::Conflict(_))));
    caller.transactions().retry(&operator(), "t").await.unwrap();
    until_status(&caller, "t", Status::Committed).await;
    assert_eq!(participant.sequence(), ["try 01", "try 02", "confirm 01", "confirm 02"]);
}

async fn a_held_reservation_gets_one_verdict_or_expires(db: Db) {
    let participant = Scripted::start().await;
    let one = || coordinator(&db, &participant.url, 5);
    let (caller, rival) = (one(), one());
    caller.start(tcc("unpaid", &participant.url).hold().timeout(millis(700))).await.unwrap();
    assert!(matches!(caller.confirm("unpaid").await, Err(Error::Conflict(_))), "it has not been tried");
    let _instance = Instance::start(one());

    for id in ["a", "b", "c", "d"] {
        caller.start(tcc(id, &participant.url).hold()).await.unwrap();
        assert_eq!(caller.wait(id).await.unwrap().phase, Phase::Held);
        let (status, op) = match tokio::join!(caller.confirm(id), rival.cancel(id)) {
            (Ok(_), Err(Error::Conflict(_))) => (Status::Committed, "confirm"),
            (Err(Error::Conflict(_)), Ok(_)) => (Status::Aborted, "cancel"),
            both => panic!("{both:?}"),
        };
        until_status(&caller, id, status).await;
        let ops = participant.requests().into_iter().filter(|it| it.1.gid == id).map(|it| it.1.op.name());
        assert_eq!(ops.collect::<Vec<_>>(), ["try", "try", op, op]);
    }
    until_status(&caller, "unpaid", Status::Aborted).await;
    assert!(caller.confirm("unpaid").await.unwrap_err().to_string().contains("its timeout passed"));
}
