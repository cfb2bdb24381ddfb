//! Sagas, and what all modes share: the protocol, ids, lists, people's actions and retention.

use evenkeel_coordinator::{Coordinator, Error, Happening, Mode, Op, Phase, Saga, Status, Step};
use evenkeel_ops::{AuditFilter, AuditLog, RaisedAlert, Role, User};
use evenkeel_servers::Proxy;
use evenkeel_tests::{Db, Server, until};
use futures_util::future::join_all;
use serde_json::{json, value::RawValue};

use super::{
    Instance, coordinator, millis, operator,
    participant::{HANG, Scripted},
    until_status,
};

on_every_database!(
    a_refusal_compensates_in_reverse_every_step_that_may_have_started,
    a_saga_in_the_callers_transaction_runs_if_and_only_if_that_commits,
    an_id_starts_one_saga_and_refuses_other_content,
    a_stuck_saga_alerts_and_waits_for_a_person,
    pages_give_each_transaction_once_and_old_ones_are_removed,
);

fn saga(id: &str, url: &str, steps: usize) -> Saga {
    (0..steps).fold(Saga::new(id), |saga, step| saga.step(Step::new(url, &step).unwrap().compensate(url)))
}

async fn rig(db: &Db, max_attempts: u32) -> (Scripted, Coordinator, Instance) {
    let participant = Scripted::start().await;
    let one = || coordinator(db, &participant.url, max_attempts);
    let (caller, instance) = (one(), Instance::start(one()));
    (participant, caller, instance)
}

async fn a_refusal_compensates_in_reverse_every_step_that_may_have_started(db: Db) {
    let (participant, coordinator, _instance) = rig(&db, 5).await;
    participant.answer("action 03", &[500, 409]);
    participant.answer("compensate 02", &[409, 503, 200]);
    coordinator.start(saga("s", &participant.url, 4)).await.unwrap();

    let ended = coordinator.wait("s").await.unwrap();
    assert_eq!((ended.status, ended.reason.as_deref()), (Status::Aborted, Some("step 3 refused: SUCCESS")));
    let expected = ["action 01", "action 02", "action 03", "compensate 03", "compensate 02", "compensate 01"];
    assert_eq!(participant.sequence(), expected);
    assert_eq!(db.count("evenkeel_due").await, 0);
}

#[tokio::test]
async fn participants_are_called_as_dtm_calls_them() {
    let db = Db::new(Server::Postgres).await;
    let (participant, coordinator, _instance) = rig(&db, 3).await;
    // Two failures are allowed, so the five "not yet" use up none.
    participant.answer("action 01", &[425, 425, 425, 425, 425, 307, 404, 200]);
    let payload = RawValue::from_string(r#"{"amount":0.10000000000000000001}"#.into()).unwrap();
    let id = "order 7/é&op=cancel";
    coordinator.start(Saga::new(id).step(Step::new(&participant.url, &payload).unwrap())).await.unwrap();

    let timeline = until_status(&coordinator, id, Status::Committed).await.timeline;
    let timeline: Vec<_> = timeline.iter().map(|moment| (moment.what, moment.times)).collect();
    assert_eq!(timeline, [(Happening::NotYet, 5), (Happening::Unknown, 2), (Happening::Done, 1)]);
    assert_eq!(participant.calls(), ["action 01"; 8], "a redirect leads to branch 99");
    let (method, branch, body) = participant.requests().remove(0);
    assert_eq!(
        (method.as_str(), &*branch.gid, branch.trans_type, &*body),
        ("POST", id, Mode::Saga, payload.get())
    );
}

#[tokio::test]
async fn a_timeout_compensates_the_step_that_never_answered() {
    let db = Db::new(Server::Postgres).await;
    let (participant, coordinator, _instance) = rig(&db, 5).await;
    participant.answer("action 01", &[HANG]);
    coordinator.start(saga("s", &participant.url, 2).timeout(millis(1500))).await.unwrap();

    let ended = until_status(&coordinator, "s", Status::Aborted).await;
    assert_eq!(ended.reason.as_deref(), Some("its timeout passed"));
    assert_eq!(
        participant.calls().iter().filter(|call| !call.starts_with("action 01")).collect::<Vec<_>>(),
        ["compensate 01"]
    );
}

#[tokio::test]
async fn a_step_whose_outcome_is_unknown_is_asked_before_it_is_repeated() {
    let db = Db::new(Server::Postgres).await;
    let (participant, coordinator, _instance) = rig(&db, 5).await;
    participant.answer("action 01", &[500]);
    participant.answer("status 01", &[425, 200]);
    participant.answer("action 02", &[500, 200]);
    participant.answer("status 02", &[404]);
    let step = || Step::new(&participant.url, &()).unwrap().status(&participant.url);
    coordinator.start(Saga::new("s").step(step()).step(step())).await.unwrap();

    until_status(&coordinator, "s", Status::Committed).await;
    assert_eq!(
        participant.calls(),
        ["action 01", "status 01", "status 01", "action 02", "status 02", "action 02"]
    );
}

async fn a_saga_in_the_callers_transaction_runs_if_and_only_if_that_commits(db: Db) {
    let (participant, coordinator, _instance) = rig(&db, 5).await;
    let mut session = db.app.session().await.unwrap();
    let mut tx = session.begin().await.unwrap();
    coordinator.start_in(&mut tx.connection(), saga("dropped", &participant.url, 1)).await.unwrap();
    tx.rollback().await.unwrap();

    let mut tx = session.begin().await.unwrap();
    for _ in 0..2 {
        coordinator.start_in(&mut tx.connection(), saga("kept", &participant.url, 1)).await.unwrap();
    }
    let other = coordinator.start_in(&mut tx.connection(), saga("kept", &participant.url, 2)).await;
    assert!(matches!(other, Err(Error::Conflict(_))), "{other:?}");
    tx.commit().await.unwrap();

    until_status(&coordinator, "kept", Status::Committed).await;
    assert!(matches!(coordinator.status("dropped").await, Err(Error::Missing(_))));
    assert_eq!(participant.calls(), ["action 01"]);
}

#[tokio::test]
async fn a_repeat_in_an_open_transaction_holds_up_nothing() {
    for server in [Server::Postgres, Server::MySql] {
        let (db, participant) = (Db::new(server).await, Scripted::start().await);
        let caller = coordinator(&db, &participant.url, 5);
        caller.start(saga("s", &participant.url, 1)).await.unwrap();
        let mut session = db.app.session().await.unwrap();
        let mut tx = session.begin().await.unwrap();
        caller.start_in(&mut tx.connection(), saga("s", &participant.url, 1)).await.unwrap();
        let _instance = Instance::start(coordinator(&db, &participant.url, 5));
        until_status(&caller, "s", Status::Committed).await;
        tx.commit().await.expect("the server did not have to end it first");
    }
}

#[tokio::test]
async fn a_start_that_waits_for_an_open_transaction_holds_up_no_other() {
    for server in [Server::Postgres, Server::MySql, Server::MariaDb] {
        let db = Db::new(server).await;
        let (participant, coordinator, _instance) = rig(&db, 5).await;
        let (mut session, one) = (db.app.session().await.unwrap(), |id| saga(id, &participant.url, 1));
        let mut tx = session.begin().await.unwrap();
        coordinator.start_in(&mut tx.connection(), one("open")).await.unwrap();
        let others = async {
            for id in ["in-its-batch", "later"] {
                coordinator.start(one(id)).await.unwrap();
            }
            tx.commit().await.expect("the server did not have to end it first");
        };
        tokio::join!(coordinator.start(one("open")), others).0.unwrap();
        for id in ["open", "in-its-batch", "later"] {
            until_status(&coordinator, id, Status::Committed).await;
        }
        assert_eq!(participant.calls().len(), 3);
    }
}

async fn an_id_starts_one_saga_and_refuses_other_content(db: Db) {
    let (participant, coordinator, _instance) = rig(&db, 5).await;
    let other_instance = super::coordinator(&db, &participant.url, 5);
    let start = |(on, steps): (&Coordinator, usize)| {
        let (on, saga) = (on.clone(), saga("s", &participant.url, steps));
        async move { on.start(saga).await.map(|started| (steps, started.steps.len())) }
    };
    let racers = [&coordinator, &other_instance].into_iter().flat_map(|on| [(on, 1), (on, 2)].repeat(5));
    let (started, refused): (Vec<_>, Vec<_>) =
        join_all(racers.map(start)).await.into_iter().partition(Result::is_ok);

    let steps = until_status(&coordinator, "s", Status::Committed).await.steps.len();
    assert_eq!(started.into_iter().flatten().collect::<Vec<_>>(), [(steps, steps); 10]);
    assert!(
        refused.iter().all(|it| matches!(it, Err(Error::Conflict(why)) if why.contains("different content")))
    );
    assert_eq!(participant.calls().len(), steps);
    coordinator.start(saga("S", &participant.url, 3)).await.expect("letter case counts");
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause_and_nothing_is_stored() {
    let db = Db::new(Server::Sqlite).await;
    let (participant, stranger) = (Scripted::start().await, Scripted::start().await);
    let (coordinator, url) = (coordinator(&db, &participant.url, 5), &participant.url);
    for (saga, cause) in [
        (saga("s", &stranger.url, 1), "is not allowed"),
        (Saga::new("s").step(Step::new(url, &()).unwrap().compensate(&stranger.url)), "is not allowed"),
        (saga("s", "debit", 1), "nor a function"),
        (saga("s", url, 0), "has 0 steps"),
        (saga("s", url, 100), "has 100 steps"),
        (saga("s ", url, 1), "not a usable id"),
        (saga(&"s".repeat(129), url, 1), "not a usable id"),
        (saga("s", url, 1).timeout(millis(0)), "above zero"),
        (Saga::new("s").step(Step::new(url, &"x".repeat(1_000_000)).unwrap()), "the limit is 1000000"),
    ] {
        let refusal = coordinator.start(saga).await;
        assert!(matches!(&refusal, Err(Error::Invalid(why)) if why.contains(cause)), "{cause}: {refusal:?}");
    }
    assert_eq!(db.count("evenkeel_transactions").await, 0);

    // The list is also checked at each call.
    super::coordinator(&db, &stranger.url, 1).start(saga("s", &stranger.url, 1)).await.unwrap();
    let _instance = Instance::start(super::coordinator(&db, url, 1));
    assert!(until_status(&coordinator, "s", Status::Stuck).await.error.unwrap().contains("is not allowed"));
    assert!(stranger.calls().is_empty());
}

#[tokio::test]
async fn a_step_that_may_still_be_undone_cannot_be_completed_by_hand() {
    let db = Db::new(Server::Sqlite).await;
    let (participant, coordinator, _instance) = rig(&db, 1).await;
    participant.answer("action 01", &[500]);
    coordinator.start(saga("s", &participant.url, 2)).await.unwrap();
    until_status(&coordinator, "s", Status::Stuck).await;
    let refused = coordinator.transactions().complete(&operator(), "s", "debited by hand").await;
    assert!(matches!(&refused, Err(Error::Conflict(why)) if why.contains("may still abort")), "{refused:?}");
}

async fn a_stuck_saga_alerts_and_waits_for_a_person(db: Db) {
    let (participant, coordinator, _instance) = rig(&db, 3).await;
    let (desk, ada) = (coordinator.transactions(), operator());
    participant.answer("action 02", &[500]);
    participant.answer("compensate 01", &[500]);
    coordinator.start(saga("s", &participant.url, 2)).await.unwrap();
    assert_eq!(until_status(&coordinator, "s", Status::Stuck).await.phase, Phase::Trying);
    assert_eq!(participant.calls(), ["action 01", "action 02", "action 02", "action 02"]);
    let alerts = RaisedAlert::recent(&db.app, 10).await.unwrap();
    assert!(matches!(&alerts[..], [alert] if alert.message.contains("saga \"s\" while trying")));

    let viewer = User::new("vi", Role::Viewer).unwrap();
    assert!(matches!(desk.retry(&viewer, "s").await, Err(Error::Denied(_))));
    assert!(matches!(desk.abort(&User::shell(), "s", "why").await, Err(Error::Denied(_))));
    assert_eq!(desk.retry_all(&ada).await.unwrap(), 1);
    until_status(&coordinator, "s", Status::Stuck).await;
    assert_eq!((participant.calls().len(), desk.counts().await.unwrap().stuck), (7, 1));

    desk.abort(&ada, "s", "the warehouse burned down").await.unwrap();
    assert_eq!(until_status(&coordinator, "s", Status::Stuck).await.phase, Phase::Aborting);
    let ended = desk.complete(&ada, "s", "refunded by hand").await.unwrap();
    let last = ended.timeline.last().unwrap();
    assert_eq!((ended.status, last.step, last.op), (Status::Aborted, Some(1), Some(Op::Compensate)));
    assert!(matches!(desk.retry(&ada, "s").await, Err(Error::Conflict(_))));

    let about = AuditFilter { subject: Some("transaction s".into()), ..AuditFilter::default() };
    let acts = AuditLog::new(&db.app).list(&about, None, 10).await.unwrap();
    assert_eq!(
        acts.iter().map(|it| &it.action).collect::<Vec<_>>(),
        ["transaction.complete", "transaction.abort"]
    );
    assert_eq!(acts[0].before, json!({ "status": "stuck", "phase": "aborting" }));
}

async fn pages_give_each_transaction_once_and_old_ones_are_removed(db: Db) {
    let participant = Scripted::start().await;
    let coordinator = coordinator(&db, &participant.url, 1);
    let (desk, ids): (_, Vec<_>) =
        (coordinator.transactions(), (0..25).map(|n| format!("s{n:02}")).collect());
    participant.answer("action 02", &[500]);
    let start = |(n, id): (usize, &String)| {
        coordinator.start(saga(id, &participant.url, 1 + usize::from(n % 5 == 0)))
    };
    assert!(join_all(ids.iter().enumerate().map(start)).await.iter().all(Result::is_ok));
    let instance = Instance::start(super::coordinator(&db, &participant.url, 1));
    until("none runs", async || desk.counts().await.unwrap().running == 0).await;
    drop(instance);

    for (status, count) in [(None, 25), (Some(Status::Stuck), 5), (Some(Status::Aborted), 0)] {
        let mut seen = Vec::new();
        while let page =
            desk.list(status, seen.last().map(|(_, id)| id).map(String::as_str), 4).await.unwrap()
            && !page.is_empty()
        {
            seen.extend(page.into_iter().map(|it| (it.created_at, it.id)));
        }
        assert!(seen.len() == count && seen.is_sorted_by(|a, b| a > b), "{seen:?}");
    }
    let some = desk.get_many(&["s05".into(), "none".into(), "s01".into()]).await.unwrap();
    assert_eq!(some.iter().map(|it| it.status).collect::<Vec<_>>(), [Status::Stuck, Status::Committed]);

    let _instance = Instance::start(super::coordinator(&db, &participant.url, 1).retention(millis(0)));
    until("only the stuck ones are left", async || db.count("evenkeel_transactions").await <= 5).await;
    assert_eq!(desk.counts().await.unwrap().stuck, 5);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_function_that_panics_or_hangs_is_repeated_and_another_coordinator_keeps_off() {
    let db = Db::new(Server::Postgres).await;
    let _stranger = Instance::start(Coordinator::new(&db.admin, "other").unwrap());
    let calls = std::sync::Arc::new(std::sync::atomic::AtomicU32::new(0));
    let function = async move |_, expected: u32| match calls.fetch_add(1, std::sync::atomic::Ordering::SeqCst)
    {
        0 => panic!("as the test intends"),
        1 => std::future::pending().await,
        call => (call == expected).then_some(()).ok_or("called too often".into()),
    };
    let coordinator =
        coordinator(&db, "http://127.0.0.1/", 3).call_timeout(millis(200)).function("f", function);
    let serving = tokio::spawn(coordinator.clone().serve(std::future::pending()));
    coordinator.start(Saga::new("s").step(Step::new("f", &2).unwrap())).await.unwrap();
    until_status(&coordinator, "s", Status::Committed).await;
    serving.abort();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_call_that_outlasts_a_claim_is_made_once_and_an_outage_of_the_log_is_waited_out() {
    let db = Db::new(Server::Postgres).await;
    let (participant, proxy) = (Scripted::start().await, Proxy::start(db.port()).unwrap());
    participant.answer("action 01", &[HANG, 200]);
    let database = evenkeel_store::Database::open(&db.url_through(proxy.port()).parse().unwrap()).unwrap();
    let behind_proxy = Coordinator::new(database, "test").unwrap().allow(&participant.url).unwrap();
    let (health, _instance) =
        (behind_proxy.health(), Instance::start(behind_proxy.call_timeout(millis(60_000))));
    let caller = coordinator(&db, &participant.url, 1);
    caller.start(saga("slow", &participant.url, 1)).await.unwrap();
    participant.until_called("action 01").await;
    let renewed = "evenkeel_due WHERE claimed_until > due_at + interval '12 seconds' AND attempts = 1";
    until("the claim is renewed", async || db.count(renewed).await == 1).await;

    proxy.refuse(true);
    proxy.cut();
    until("it is not ready", async || health.problem().is_some()).await;
    caller.start(saga("later", &participant.url, 1)).await.unwrap();
    proxy.refuse(false);
    until_status(&caller, "later", Status::Committed).await;
    assert_eq!(participant.requests().iter().filter(|(_, branch, _)| branch.gid == "slow").count(), 1);
}
