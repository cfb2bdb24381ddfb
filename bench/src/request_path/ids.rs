//! How fast ids come.

use std::{
    hint::black_box,
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_idgen::{Counter, Database, Layout, Space};
use evenkeel_servers::Postgres;

use super::{migrated, nanoseconds_each};
use crate::report::Table;

const ROUNDS: usize = 3;
const CALLS: usize = 1_000_000;
/// Ids a second, for the segments.
const DEMAND: f64 = 10_000_000.0;

pub(super) async fn run() -> Result<()> {
    let postgres = Postgres::start()?;
    let database = migrated(&postgres.url()).await?;
    println!("## ULIDs\n\n{}", ulids());
    println!("## Time-based ids\n\n{}", snowflakes(&database).await?);
    println!("## Segments\n\n{}", segments(&database).await?);
    Ok(())
}

fn ulids() -> Table {
    let (mut table, shared) = (Table::default(), Mutex::new(ulid::Generator::new()));
    for _ in 0..3 * ROUNDS {
        for (unit, threads) in [("ns, 1 thread", 1), ("ns, 2 threads", 2)] {
            let mut record = |contender, time| table.record(contender, &vec![(unit, time)]);
            record(
                "ulid: generate, not monotonic",
                nanoseconds_each(threads, CALLS, async |_| ulid::Ulid::generate()),
            );
            let locked = async |_| shared.lock().ok().and_then(|mut generator| generator.generate().ok());
            record("ulid: Generator in a Mutex", nanoseconds_each(threads, CALLS, locked));
            record("evenkeel", nanoseconds_each(threads, CALLS, async |_| evenkeel_idgen::ulid()));
        }
        let (mut own, began) = (ulid::Generator::new(), Instant::now());
        (0..CALLS).for_each(|_| _ = black_box(own.generate().ok()));
        let time = began.elapsed().as_secs_f64() * 1e9 / CALLS as f64;
        table.record("ulid: Generator, not shared", &vec![("ns, 1 thread", time)]);
    }
    table
}

async fn snowflakes(database: &Database) -> Result<Table> {
    let wide = Layout { worker_bits: 6, counter_bits: 12, ..Layout::default() };
    let mut table = Table::default();
    for (contender, layout) in
        [("10 counter bits, the default", Layout::default()), ("12 counter bits", wide)]
    {
        let ids = Space::new(database).named(contender).layout(layout).snowflakes().await?;
        let ceiling = 1000 << layout.counter_bits;
        let next = async |_| ids.next().await.expect("the database is up");
        for _ in 0..ROUNDS {
            // This uses up what a burst may borrow.
            nanoseconds_each(1, ceiling / 10, next);
            let rate = 1e9 / nanoseconds_each(1, ceiling, next);
            table.record(
                contender,
                &vec![("ids/s", rate), ("% of the ceiling", 100.0 * rate / ceiling as f64)],
            );
        }
    }
    Ok(table)
}

async fn segments(database: &Database) -> Result<Table> {
    let mut table = Table::default();
    for _ in 0..ROUNDS {
        for (contender, least) in [("From 1,000, the default", 1000), ("From 1,000,000", 1_000_000)] {
            let ids = Counter::new(database, "n").min_segment(least).segments().await?;
            // Four seconds of demand from a cold start, a thousand at a time.
            let (began, mut waits, mut waited, mut last) =
                (Instant::now(), 0.0, Duration::ZERO, Duration::ZERO);
            for number in 0..4 * DEMAND as usize {
                if number % 1000 == 0 {
                    std::thread::sleep(
                        Duration::from_secs_f64(number as f64 / DEMAND).saturating_sub(began.elapsed()),
                    );
                }
                if black_box(ids.try_next()).is_none() {
                    let asked = Instant::now();
                    ids.next().await?;
                    (waits, waited, last) = (waits + 1.0, waited + asked.elapsed(), began.elapsed());
                }
            }
            let mut figures = vec![
                ("millions/s, asked for 10", 4.0 * DEMAND / 1e6 / began.elapsed().as_secs_f64()),
                ("waits", waits),
                ("ms waited in all", waited.as_secs_f64() * 1e3),
                ("ms until the last wait", last.as_secs_f64() * 1e3),
            ];
            for (unit, threads) in [("millions/s, 1 thread", 1), ("millions/s, 2 threads", 2)] {
                let each = nanoseconds_each(threads, 4 * CALLS, async |_| {
                    ids.next().await.expect("the database is up")
                });
                figures.push((unit, threads as f64 * 1e3 / each));
            }
            table.record(contender, &figures);
        }
    }
    Ok(table)
}
