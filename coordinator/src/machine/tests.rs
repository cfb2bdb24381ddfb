//! The promises of the state machine, under random events.

use super::*;
use crate::{HeldMessage, Reservation, Saga, Step, Tcc, Xa};

const SECOND: Duration = Duration::from_secs(1);

fn some_plan(random: &mut fastrand::Rng) -> Plan {
    let steps = 0..random.usize(1..5);
    let tcc = steps.clone().fold(Tcc::new("t"), |tcc, _| tcc.step(Reservation::new("f", &0).unwrap()));
    let step = || Step::new("f", &0).unwrap().compensate("f");
    match random.u8(..5) {
        0 => steps.fold(Saga::new("t"), |saga, _| saga.step(step())).timeout(SECOND * 30).into(),
        1 => tcc.into(),
        2 => tcc.hold().into(),
        3 => steps.fold(HeldMessage::new("t", "f"), |message, _| message.call("f", &0).unwrap()).into(),
        _ => Xa::new(steps).into(),
    }
}

#[test]
fn no_events_reverse_a_decision_or_leave_a_step_out() {
    let policy = RetryPolicy { max_attempts: 2, ..RetryPolicy::default() };
    let mut endings = std::collections::BTreeSet::new();
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let plan = some_plan(&mut random);
        let (mut progress, mut age, mut decision) = (Progress::new(&plan), Duration::ZERO, None);
        // The steps that may have started, and those that have heard the decision, in order.
        let (mut started, mut told) = (if plan.mode == Mode::Xa { plan.steps.len() } else { 0 }, Vec::new());
        while !matches!(progress.status(), Status::Committed | Status::Aborted) {
            let next = progress.next(&plan, age);
            if let Next::Call(Call { step: Some(step), .. }) = next
                && decision.is_none()
            {
                started = step + 1;
            }
            let event = match (random.u8(..20), next) {
                (0, _) => Event::Cancelled("no"),
                (1..4, _) => Event::Confirmed,
                (_, Next::Expire) => Event::Expired,
                (_, Next::Rest) => Event::Retried("ada"),
                (_, Next::Wait(wait)) => {
                    age += wait;
                    continue;
                }
                (roll, Next::Call(call)) => {
                    let failures = [Failure::NotYet, Failure::refused("no"), "lost".into(), "lost".into()];
                    let outcome = failures.get(usize::from(roll - 4)).cloned().map_or(Ok(()), Err);
                    told.extend(call.step.filter(|_| decision.is_some() && outcome.is_ok()));
                    Event::Answered(call.op, outcome, policy)
                }
            };
            _ = progress.apply(&plan, age, event);
            assert!(decision.is_none() || decision == progress.phase.commits(), "seed {seed}");
            decision = progress.phase.commits();
        }
        let all: Vec<_> = (0..plan.steps.len()).collect();
        match (progress.status(), plan.mode) {
            (Status::Committed, Mode::Saga) => {
                assert_eq!((started, told.len()), (all.len(), 0), "seed {seed}")
            }
            (Status::Committed, _) => assert_eq!(told, all, "seed {seed}"),
            (_, Mode::Message) => assert!(told.is_empty(), "seed {seed}"),
            _ => {
                told.reverse();
                assert!(
                    told.len() >= started && all.starts_with(&told),
                    "seed {seed}: {told:?} of {started}"
                );
            }
        }
        endings.insert((plan.mode, progress.status()));
    }
    assert_eq!(endings.len(), 8);
}

#[test]
fn a_saga_aborts_by_itself_only_if_all_that_may_be_in_effect_is_undone() {
    let policy = RetryPolicy { max_attempts: 2, ..RetryPolicy::default() };
    let mut endings = std::collections::BTreeSet::new();
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let undoable: Vec<_> = (0..random.usize(1..5)).map(|_| random.u8(..3) > 0).collect();
        let step = |undoable: &bool| {
            let step = Step::new("f", &0).unwrap();
            if *undoable { step.compensate("f") } else { step }
        };
        let plan = undoable.iter().map(step).fold(Saga::new("t"), Saga::step).timeout(SECOND * 30).into();
        let (mut progress, mut age) = (Progress::new(&plan), Duration::ZERO);
        let mut in_effect = vec![false; undoable.len()];
        while !matches!(progress.status(), Status::Committed | Status::Aborted) {
            age += SECOND * random.u32(..5);
            let event = match (random.u8(..10), progress.next(&plan, age)) {
                (0, _) => Event::Cancelled("no"),
                (_, Next::Expire) => Event::Expired,
                (_, Next::Rest) => Event::Retried("ada"),
                (_, Next::Wait(_)) => continue,
                (1, Next::Call(Call { step, op })) => {
                    in_effect[step.unwrap()] |= op == Op::Action;
                    Event::Interrupted
                }
                (2, Next::Call(call)) => Event::Answered(call.op, Err(Failure::refused("no")), policy),
                (3, Next::Call(Call { step, op })) => {
                    in_effect[step.unwrap()] |= op == Op::Action;
                    Event::Answered(op, Err("lost".into()), policy)
                }
                (_, Next::Call(Call { step, op })) => {
                    in_effect[step.unwrap()] = op == Op::Action;
                    Event::Answered(op, Ok(()), policy)
                }
            };
            _ = progress.apply(&plan, age, event);
        }
        let committed = progress.status() == Status::Committed;
        assert!(in_effect.iter().all(|it| *it == committed), "seed {seed}: {in_effect:?} of {undoable:?}");
        endings.insert((committed, undoable.contains(&false)));
    }
    assert_eq!(endings.len(), 4);
}

#[test]
fn not_yet_uses_no_attempt_but_is_parked_after_a_day() {
    let plan = Saga::new("t").step(Step::new("f", &0).unwrap()).into();
    let policy = RetryPolicy { max_attempts: 1, ..RetryPolicy::default() };
    let mut progress = Progress::new(&plan);
    for hour in 0..=25 {
        assert_eq!(progress.status(), Status::Running);
        progress
            .apply(&plan, SECOND * 3600 * hour, Event::Answered(Op::Action, Err(Failure::NotYet), policy))
            .unwrap();
    }
    assert_eq!(progress.status(), Status::Stuck);
}

#[test]
fn a_parked_try_still_expires() {
    let plan = Tcc::new("t").step(Reservation::new("f", &0).unwrap()).into();
    let policy = RetryPolicy { max_attempts: 1, ..RetryPolicy::default() };
    let mut progress = Progress::new(&plan);
    progress.apply(&plan, SECOND, Event::Answered(Op::Try, Err("lost".into()), policy)).unwrap();
    assert_eq!((progress.status(), progress.next(&plan, SECOND)), (Status::Stuck, Next::Wait(SECOND * 59)));
    assert_eq!(progress.next(&plan, SECOND * 60), Next::Expire);
}
