//! A job that refunds unbilled payments, driven at random through late, moved, cut and replaced bills, restores,
//! changed settings, kills and approvals. `EVENKEEL_TEST_SEEDS=100` plays that many further seeds.

mod checker;

use std::{collections::BTreeMap, fs, time::Duration};

use checker::{Fact, Violation};
use evenkeel_reconciler::CompensationStatus;
use evenkeel_tests::{Db, Server};

use super::*;

const LAST_DAY: usize = 5;
const STEPS: usize = 70;
const TIERS: &str = "approvals = [{ up_to = 50, people = 0 }, { up_to = 500, people = 1 }, { people = 2 }]";

/// A way to break the job on purpose.
#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    /// Each restore gives the refund another address, and so another idempotency key.
    NewKeys,
    /// Each day is taken for a world of its own.
    NoNeighbours,
    NoApprovals,
}

struct World {
    shop: Merchant,
    provider: Endpoint,
    random: fastrand::Rng,
    sabotage: Option<Sabotage>,
    /// By record, its day in our books and its amount.
    booked: BTreeMap<i64, (usize, u32)>,
    /// By record, its day at the provider.
    billed: BTreeMap<i64, usize>,
    /// The days before this one have had a bill.
    next_bill: usize,
    /// Whether the job has another name, another key, other fields, and a grace period.
    changes: [bool; 4],
    restores: usize,
    facts: Vec<Fact>,
    calls_seen: usize,
}

fn date(day: usize) -> String {
    format!("2026-03-{:02}", day + 1)
}

impl World {
    async fn new(db: Db, seed: u64, sabotage: Option<Sabotage>) -> Self {
        let shop = Merchant::new(db).await;
        shop.db.run("DELETE FROM payments").await;
        (0..DAYS.len()).for_each(|day| fs::remove_file(shop.path(day)).unwrap());
        let mut world = Self {
            shop,
            provider: Endpoint::start().await,
            random: fastrand::Rng::with_seed(seed),
            sabotage,
            booked: BTreeMap::new(),
            billed: BTreeMap::new(),
            next_bill: 0,
            changes: [false; 4],
            restores: 0,
            facts: Vec::new(),
            calls_seen: 0,
        };
        let mut rows = Vec::new();
        for (day, number) in (0..=LAST_DAY).flat_map(|day| (0..120).map(move |number| (day, number))) {
            let record = 1000 * (day as i64 + 1) + number;
            let amount = world.random.choice([7, 7, 7, 70, 700]).unwrap();
            rows.push(format!("({record}, '{amount}.00', 'EUR', '{} 12:00:00', 0)", date(day)));
            world.booked.insert(record, (day, amount));
            world.facts.push(Fact::Booked { record, day, amount });
            match number {
                0 | 1 if day < LAST_DAY => {}
                2 if day < LAST_DAY => world.bill(record, day + 1),
                3 if day > 0 => world.bill(record, day - 1),
                _ => world.bill(record, day),
            }
        }
        world.shop.db.run(&format!("INSERT INTO payments VALUES {}", rows.join(", "))).await;
        world.shop.dump().await;
        world
    }

    fn bill(&mut self, record: i64, day: usize) {
        self.billed.insert(record, day);
        self.facts.push(Fact::Billed { record, day });
    }

    /// Writes a day's bill, or only the beginning of one: up to somewhere in a line, or without its last third.
    fn deliver(&mut self, day: usize, whole: bool) {
        let records = self.billed.iter().filter(|(_, theirs)| **theirs == day);
        let mut lines: Vec<_> =
            records.map(|(id, _)| format!("{id},EUR,{}.00\n", self.booked[id].1)).collect();
        self.random.shuffle(&mut lines);
        let in_a_line = self.random.bool();
        if !whole {
            lines.truncate(if in_a_line {
                lines.len() - self.random.usize(..4)
            } else {
                lines.len() * 2 / 3
            });
        }
        let mut bill = format!("id,currency,amount\n{}", lines.concat());
        if !whole && in_a_line {
            bill.truncate(bill.len() - self.random.usize(1..9));
        }
        fs::write(self.shop.db.folder.path().join(format!("{}.csv", date(day))), bill).unwrap();
    }

    fn config(&self) -> String {
        let [renamed, rekeyed, tolerant, gracious] = self.changes;
        let sabotaged = |how| self.sabotage == Some(how);
        let mut rule = refund_by_call(&self.provider);
        if !sabotaged(Sabotage::NoApprovals) {
            rule = rule.replace("approvals = 0", TIERS);
        }
        if sabotaged(Sabotage::NewKeys) {
            rule = rule.replace("/refunds", &format!("/refunds/{}", self.restores));
        }
        let settings = format!(
            "evidence = ['repairs']\nkeys_recur = {}\ngrace = '{}m'",
            sabotaged(Sabotage::NoNeighbours),
            10 * u8::from(gracious)
        );
        let edits = [
            (true, "paid_at FROM", "repairs FROM"),
            (renamed, "jobs.payments", "jobs.charges"),
            (rekeyed, "['id']", "['id', 'currency']"),
            (tolerant, "'decimal'", "{ type = 'decimal', tolerance = 0.01 }"),
        ];
        let edits = edits.into_iter().filter(|(applies, ..)| *applies);
        edits.fold(self.shop.config(&settings, &rule), |config, (_, old, new)| config.replace(old, new))
    }

    fn job(&self) -> (&'static str, Reconciler) {
        (
            if self.changes[0] { "charges" } else { "payments" },
            self.shop.reconciler_from(&self.config()).unwrap(),
        )
    }

    /// A run may well fail, on a bill that is cut.
    async fn run(&self, day: usize) {
        let (name, job) = self.job();
        _ = job.reconcile(name, Scope::date(&date(day))).await;
    }

    /// Kills a run at some moment, or with calls under way that the provider has acted on and not yet answered.
    async fn kill(&mut self, day: usize) {
        let line = format!("reconcile {} --date {}", self.job().0, date(day));
        self.provider.stall(true);
        let mut process = self.shop.db.spawn(&line, &self.config());
        for _ in 0..self.random.usize(5..60) {
            if self.provider.calls().len() == self.calls_seen {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        process.kill().await;
        self.provider.stall(false);
        self.shop.let_time_pass().await;
    }

    /// People approve without reading, which is the worst that they can do.
    async fn approve(&mut self, by: &'static str, at_most: usize) {
        let (name, job) = self.job();
        let filter = CompensationFilter {
            job: Some(name.into()),
            status: Some(CompensationStatus::Proposed),
            awaiting: None,
        };
        let mut proposed = job.desk().compensations(&filter, None, 1000).await.unwrap();
        proposed.sort_by_key(|it| (it.key.get().unwrap()["id"].as_ref().unwrap()[1..].to_owned(), it.id));
        for it in proposed.into_iter().take(at_most) {
            if job.desk().approve(&approver(by), it.id, None).await.is_ok() {
                let record = it.key.get().unwrap()["id"].as_ref().unwrap().parse().unwrap();
                self.facts.push(Fact::Approved { record, compensation: it.id, by });
            }
        }
    }

    /// The provider's refunds reach our books, which mark the record.
    async fn note_refunds(&mut self) {
        for call in self.provider.calls().into_iter().skip(self.calls_seen) {
            let record = call.body["key"]["id"].as_str().unwrap().parse().unwrap();
            self.facts
                .push(Fact::Called { record, key: call.headers["idempotency-key"].to_str().unwrap().into() });
            self.shop.db.run(&format!("UPDATE payments SET repairs = 1 WHERE id = {record}")).await;
            self.calls_seen += 1;
        }
    }

    async fn step(&mut self) {
        let day = self.random.usize(..self.next_bill.max(1));
        let choice = self.random.u8(..40);
        eprintln!(
            "step {choice}, day {day}, with {} bills, {:?} and {} calls",
            self.next_bill, self.changes, self.calls_seen
        );
        match choice {
            0..=5 if self.next_bill <= LAST_DAY => {
                let whole = self.random.u8(..5) > 0;
                self.deliver(self.next_bill, whole);
                self.next_bill += 1;
                self.run(self.next_bill - 1).await;
            }
            6 if self.next_bill > 0 => self.deliver(day, false),
            7..=9 if self.next_bill > 0 => self.deliver(day, true),
            10 if day + 1 < self.next_bill => {
                // The provider finds a payment that it had left out.
                let (record, theirs) = (1000 * (day as i64 + 1), day + self.random.usize(..2));
                if !self.billed.contains_key(&record) {
                    self.bill(record, theirs);
                    self.deliver(theirs, true);
                }
            }
            11..=13 if day < LAST_DAY => {
                let record = 1000 * (day as i64 + 1) + self.random.choice([2, 4]).unwrap();
                let (day, amount) = (day + 1, self.booked[&record].1);
                let moved =
                    format!("UPDATE payments SET paid_at = '{} 01:00:00' WHERE id = {record}", date(day));
                self.shop.db.run(&moved).await;
                self.facts.push(Fact::Booked { record, day, amount });
            }
            14..=15 => self.shop.dump().await,
            16..=17 => {
                self.shop.restore().await;
                self.restores += 1;
            }
            18..=19 => self.changes[self.random.usize(..4)] ^= true,
            20..=22 => self.kill(day).await,
            23..=26 => {
                let by = self.random.choice(["ada", "bob"]).unwrap();
                self.approve(by, 3).await;
            }
            27..=30 => {
                self.shop.let_time_pass().await;
                _ = self.job().1.work().await;
            }
            _ => self.run(day).await,
        }
        self.note_refunds().await;
    }

    /// Prints what evenkeel knows of a record, for whoever looks into a failure.
    async fn tell_of(&self, record: i64) {
        for key in [record.to_string(), format!("{record},EUR")] {
            let filter = DiscrepancyFilter { key: Some(key), ..DiscrepancyFilter::default() };
            for it in self.shop.desk.discrepancies(&filter, None, 10).await.unwrap() {
                eprintln!(
                    "{}",
                    serde_json::json!(self.shop.desk.as_stored().discrepancy(it.id).await.unwrap())
                );
            }
        }
    }

    /// Every bill arrives whole, and people approve all that is left.
    async fn calm_down(&mut self) {
        (0..=LAST_DAY).for_each(|day| self.deliver(day, true));
        self.shop.let_time_pass().await;
        for day in 0..=LAST_DAY {
            self.run(day).await;
        }
        for by in ["ada", "bob", "eve"] {
            self.shop.let_time_pass().await;
            self.job().1.work().await.unwrap();
            self.note_refunds().await;
            self.approve(by, usize::MAX).await;
        }
        self.job().1.work().await.unwrap();
        self.note_refunds().await;
    }
}

async fn play(db: Db, seed: u64, sabotage: Option<Sabotage>) -> Vec<Violation> {
    let mut world = World::new(db, seed, sabotage).await;
    for _ in 0..STEPS {
        world.step().await;
    }
    world.calm_down().await;
    let violations = checker::check(&world.facts);
    if let Some(
        Violation::PaidTwice(record)
        | Violation::PaidWithoutCause(record)
        | Violation::PaidWithoutItsPeople(record)
        | Violation::NeverPaid(record),
    ) = violations.first()
    {
        world.tell_of(*record).await;
    }
    violations
}

on_every_database!(money_moves_once_with_cause_and_with_its_people);

async fn money_moves_once_with_cause_and_with_its_people(db: Db) {
    let seed = db.dialect().pick(1, 2, 3);
    assert_eq!(play(db, seed, None).await, [], "seed {seed}");
}

#[tokio::test(flavor = "multi_thread")]
async fn further_seeds_hold_too() {
    let count: u64 = std::env::var("EVENKEEL_TEST_SEEDS").map_or(1, |count| count.parse().unwrap());
    for seed in 4..4 + count {
        assert_eq!(play(Db::new(Server::Sqlite).await, seed, None).await, [], "seed {seed}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_reports_a_job_that_is_broken_on_purpose() {
    let found = async |sabotage| play(Db::new(Server::Sqlite).await, 3, Some(sabotage)).await;
    let (twice, causeless, unapproved) =
        tokio::join!(found(Sabotage::NewKeys), found(Sabotage::NoNeighbours), found(Sabotage::NoApprovals));
    assert!(twice.iter().any(|it| matches!(it, Violation::PaidTwice(_))), "{twice:?}");
    assert!(causeless.iter().any(|it| matches!(it, Violation::PaidWithoutCause(_))), "{causeless:?}");
    assert!(unapproved.iter().any(|it| matches!(it, Violation::PaidWithoutItsPeople(_))), "{unapproved:?}");
}
