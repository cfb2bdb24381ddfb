//! Sagas with a step that has no compensation.

use evenkeel_coordinator::{Error, Saga, Status, Step};
use evenkeel_tests::{Db, Server};

use super::{
    Instance, coordinator, expire_claims, millis, operator,
    participant::{HANG, Scripted},
    until_status,
};

/// Takes the money, and then ships.
fn order(url: &str) -> Saga {
    let step = || Step::new(url, &()).unwrap();
    Saga::new("s").step(step().compensate(url)).step(step())
}

#[tokio::test]
async fn a_timeout_during_the_shipping_refunds_nothing() {
    let (db, participant) = (Db::new(Server::Postgres).await, Scripted::start().await);
    let one = || coordinator(&db, &participant.url, 5).call_timeout(millis(3500));
    let (caller, _instance) = (one(), Instance::start(one()));
    participant.answer("action 02", &[HANG, 200]);
    caller.start(order(&participant.url).timeout(millis(3000))).await.unwrap();
    participant.until_called("action 02").await;
    let cancelled = caller.cancel("s").await;
    assert!(matches!(&cancelled, Err(Error::Conflict(why)) if why.contains("step 2")), "{cancelled:?}");

    until_status(&caller, "s", Status::Committed).await;
    assert_eq!(participant.sequence(), ["action 01", "action 02"]);
}

#[tokio::test]
async fn a_refusal_aborts_only_if_nothing_can_have_been_shipped() {
    for (shipping, afterwards, ending) in [
        (&[425, 409][..], 200, Status::Aborted),
        (&[500, 409], 200, Status::Stuck),
        (&[200], 409, Status::Stuck),
    ] {
        let (db, participant) = (Db::new(Server::Sqlite).await, Scripted::start().await);
        let url = &participant.url;
        let (caller, _instance) = (coordinator(&db, url, 3), Instance::start(coordinator(&db, url, 3)));
        participant.answer("action 02", shipping);
        participant.answer("action 03", &[afterwards]);
        caller.start(order(url).step(Step::new(url, &()).unwrap().compensate(url))).await.unwrap();

        let ended = until_status(&caller, "s", ending).await;
        assert_eq!(participant.calls().contains(&"compensate 01".into()), ending == Status::Aborted);
        if ending == Status::Stuck {
            assert_eq!(ended.irreversible, [2]);
            let shown = db.command("transactions show s", "").output().await.unwrap().stdout;
            assert!(String::from_utf8(shown).unwrap().contains("Step 2 cannot be undone"));
            caller.transactions().abort(&operator(), "s", "the parcel came back").await.unwrap();
            assert_eq!(
                until_status(&caller, "s", Status::Aborted).await.reason.unwrap(),
                "ada aborted it: the parcel came back; step 2 cannot be undone, and may still be in effect"
            );
        }
    }
}

#[tokio::test]
async fn a_refusal_after_a_crash_during_the_shipping_waits_for_a_person() {
    let (db, participant) = (Db::new(Server::Postgres).await, Scripted::start().await);
    let one = || coordinator(&db, &participant.url, 2);
    let (caller, doomed) = (one(), Instance::start(one()));
    participant.answer("action 02", &[HANG, 409]);
    caller.start(order(&participant.url).step(Step::new(&participant.url, &()).unwrap())).await.unwrap();
    participant.until_called("action 02").await;
    drop(doomed);
    expire_claims(&db).await;
    let _instance = Instance::start(one());

    until_status(&caller, "s", Status::Stuck).await;
    caller.transactions().complete(&operator(), "s", "the carrier has the parcel").await.unwrap();
    until_status(&caller, "s", Status::Committed).await;
    assert_eq!(participant.sequence(), ["action 01", "action 02", "action 03"]);
}
