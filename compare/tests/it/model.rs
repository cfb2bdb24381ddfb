//! The engine against a naive comparison in memory, on seeded random sides.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_compare::{Column, Decimal, Part, Request, Result, Settings, Side, Sink, Source, Type, Value};
use fastrand::Rng;

use crate::fixture::{Folder, comparison, finish};

#[derive(Clone)]
struct Payment {
    /// A key of two parts, which a plain concatenation would confuse.
    key: (String, Option<String>),
    cents: Option<i64>,
    currency: &'static str,
    memo: Option<String>,
}

struct Payments(Vec<Payment>);

impl Source for Payments {
    fn read(&self, _: &Request, sink: &mut dyn Sink) -> Result<()> {
        let ty = |name| if name == "amount" { Type::Decimal } else { Type::Text };
        sink.begin(Part::new(
            "payments",
            ["a", "b", "amount", "currency", "memo"].map(|name| Column::new(name, ty(name))),
        ))?;
        self.0.iter().zip(1..).try_for_each(|(payment, line)| {
            // The same amount is spelled with two, three or four places.
            let places = line as u32 % 3;
            let amount = payment.cents.map(|cents| {
                Value::Number(Decimal::new((cents * 10_i64.pow(places)).into(), 2 + places as u8))
            });
            let (a, b) = &payment.key;
            let row = [
                a.as_str().into(),
                b.as_deref().into(),
                amount.into(),
                payment.currency.into(),
                payment.memo.as_deref().into(),
            ];
            sink.row(line, &row)
        })
    }
}

fn payment(random: &mut Rng, keys: u32) -> Payment {
    let digits = random.u32(..keys).to_string();
    let (a, b) = digits.split_at(random.usize(..=digits.len()));
    Payment {
        key: (a.to_owned(), (!b.is_empty() || random.bool()).then(|| b.to_owned())),
        cents: (random.u8(..20) > 0).then(|| random.i64(-500..500)),
        currency: ["EUR", "EUR", "EUR", "USD"][random.usize(..4)],
        memo: [None, None, None, Some(String::new()), Some("é\"".repeat(90))][random.usize(..5)].clone(),
    }
}

fn drifted(random: &mut Rng, left: &[Payment], keys: u32) -> Vec<Payment> {
    let mut right = Vec::new();
    for row in left {
        let other = payment(random, keys);
        match random.u8(..16) {
            0 => {}
            1 => right.extend([row.clone(), other]),
            2 => right.extend([row.clone(), row.clone()]),
            3 => right.push(Payment { key: row.key.clone(), ..other }),
            4 => right
                .push(Payment { cents: row.cents.map(|cents| cents + random.i64(-3..=3)), ..row.clone() }),
            _ => right.push(row.clone()),
        }
    }
    random.shuffle(&mut right);
    right
}

/// One side's rows of a key as one row, or `Err` if they are duplicates.
fn merged(rows: &[Payment], key: &(String, Option<String>), summed: bool) -> Result<Option<Payment>, ()> {
    let mut rows = rows.iter().filter(|row| row.key == *key);
    let Some(first) = rows.next().cloned() else { return Ok(None) };
    let add = |sum: Payment, row: &Payment| match summed
        && (sum.currency, &sum.memo) == (row.currency, &row.memo)
    {
        true => Ok(Payment { cents: sum.cents.into_iter().chain(row.cents).reduce(|a, b| a + b), ..sum }),
        false => Err(()),
    };
    rows.try_fold(first, add).map(Some)
}

fn naive(left: &[Payment], right: &[Payment], summed: bool, tolerance: i64) -> BTreeSet<String> {
    let keys: BTreeSet<_> = left.iter().chain(right).map(|row| &row.key).collect();
    let verdict = |key: &(String, Option<String>)| {
        let name = format!("{} {}", key.0, key.1.as_deref().unwrap_or("NULL"));
        match (merged(left, key, false), merged(right, key, summed)) {
            (Err(()), _) | (_, Err(())) => Some(format!("duplicate {name}")),
            (Ok(None), _) => Some(format!("only_right {name}")),
            (_, Ok(None)) => Some(format!("only_left {name}")),
            (Ok(Some(a)), Ok(Some(b))) => {
                let amount =
                    a.cents.zip(b.cents).map_or(a.cents != b.cents, |(a, b)| (a - b).abs() > tolerance);
                let fields = [
                    (" amount", amount),
                    (" currency", a.currency != b.currency),
                    (" memo", a.memo != b.memo),
                ];
                let fields: String =
                    fields.iter().filter(|(_, differs)| *differs).map(|(name, _)| *name).collect();
                (!fields.is_empty()).then(|| format!("mismatch {name}{fields}"))
            }
        }
    };
    keys.into_iter().filter_map(verdict).collect()
}

fn sums(rows: &[Payment]) -> BTreeMap<String, Decimal> {
    let mut sums = BTreeMap::<String, Decimal>::new();
    for row in rows {
        *sums.entry(row.currency.to_owned()).or_default() += &Decimal::new(row.cents.unwrap_or(0).into(), 2);
    }
    sums
}

#[tokio::test]
async fn every_difference_and_no_other_is_found_in_memory_and_on_disk() {
    let mut spilled = 0;
    for seed in 0..48 {
        let mut random = Rng::with_seed(seed);
        let (keys, summed, tolerance) =
            ([3, 300, 100_000][seed as usize % 3], random.bool(), random.i64(0..3));
        let left: Vec<_> = (0..random.usize(..1_200)).map(|_| payment(&mut random, keys)).collect();
        let right = drifted(&mut random, &left, keys);

        let sum_by = if summed { vec!["a".to_owned(), "b".to_owned()] } else { Vec::new() };
        let sides = [(&left, Settings::default()), (&right, Settings { sum_by, ..Settings::default() })];
        let [ours, theirs] =
            sides.map(|(rows, settings)| Side::custom(Payments(rows.clone()), settings).unwrap());
        let matching = format!(
            "key = ['a', 'b']\nfields = {{ amount.tolerance = '0.0{tolerance}', currency = 'text', memo = 'text' }}"
        );
        let memory = if seed % 4 == 0 { 64 << 20 } else { 0 };
        let outcome = finish(comparison(&ours, &theirs, &matching).memory(memory)).await.unwrap();

        let expected = naive(&left, &right, summed, tolerance);
        assert_eq!(outcome.differences.len(), expected.len(), "seed {seed}");
        assert_eq!(outcome.brief().into_iter().collect::<BTreeSet<_>>(), expected, "seed {seed}");
        for total in &outcome.summary.totals {
            let sum = |rows| sums(rows).remove(&total.currency).unwrap_or_default();
            assert_eq!((&total.left, &total.right), (&sum(&left), &sum(&right)), "seed {seed}");
        }
        assert!(memory == 0 || outcome.summary.left.spilled == 0);
        spilled += usize::from(outcome.summary.left.spilled > 0 && outcome.summary.right.spilled > 0);
    }
    assert!(spilled >= 30, "only {spilled} runs went to disk");
}

#[tokio::test]
async fn a_disk_that_cannot_take_the_spill_fails_the_run() {
    let mut random = Rng::with_seed(1);
    let rows = (0..2_000).map(|_| payment(&mut random, 1_000)).collect();
    let side = Side::custom(Payments(rows), Settings::default()).unwrap();
    let nowhere = Folder::new().path("gone");
    let error = finish(comparison(&side, &side, "key = 'a'").memory(0).spill_to(&nowhere)).await.unwrap_err();
    assert!(error.to_string().contains(&nowhere), "{error}");
}

/// Gives rows until it is told to stop, then says so.
struct Endless(std::sync::mpsc::Sender<()>);

impl Source for Endless {
    fn read(&self, _: &Request, sink: &mut dyn Sink) -> Result<()> {
        let rows = sink.begin(Part::new("endless", [Column::new("id", Type::Integer)]));
        let ended = rows.and_then(|_| (0..).try_for_each(|id: i64| sink.row(0, &[id.into()])));
        self.0.send(()).unwrap();
        ended
    }
}

#[tokio::test]
async fn a_failure_on_one_side_stops_the_other() {
    let (folder, (sender, stopped)) = (Folder::new(), std::sync::mpsc::channel());
    let endless = Side::custom(Endless(sender), Settings::default()).unwrap();
    let error = finish(comparison(&endless, &folder.file("a.csv", "id\n1\nx\n", ""), "key = 'id'"))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("line 3"), "{error}");
    stopped.recv_timeout(std::time::Duration::from_secs(30)).unwrap();
}
