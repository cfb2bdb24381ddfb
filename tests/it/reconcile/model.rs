//! Whatever the order in which days are run and books are edited, the discrepancies end as the books say.

use std::collections::BTreeMap;

use evenkeel_tests::Server;

use super::*;

/// By key, the day on which a side has it, and its amount.
type Books = BTreeMap<i64, (usize, u8)>;

#[tokio::test]
async fn the_open_discrepancies_are_exactly_the_differences_across_all_days() {
    for (seed, server) in (0..).zip([Server::Sqlite, Server::Postgres, Server::MySql, Server::MariaDb]) {
        let (shop, mut random) = (Merchant::on(server).await, fastrand::Rng::with_seed(seed));
        let (job, mut books) = (shop.reconciler("", ""), [Books::new(), Books::new()]);
        for _ in 0..5 {
            // Each key keeps its day on either side, and comes, goes or changes its amount.
            for (key, side) in (1..=40).flat_map(|key| [(key, 0), (key, 1)]) {
                let day = (key as usize + side * usize::from(key % 4 == 0)) % 3;
                match random.u8(..8) {
                    0 => _ = books[side].remove(&key),
                    1..=3 => _ = books[side].insert(key, (day, random.u8(1..=2))),
                    _ => {}
                }
            }
            let rows = books[0].iter().map(|(key, (day, amount))| {
                format!("({key}, '{amount}.00', 'EUR', '{} 10:00:00')", DAYS[*day])
            });
            let rows = rows.collect::<Vec<_>>().join(", ");
            shop.db.run(&format!("DELETE FROM payments WHERE id < 100; INSERT INTO payments (id, amount, currency, paid_at) VALUES {rows}")).await;
            for day in 0..3 {
                let lines = books[1]
                    .iter()
                    .filter(|(_, row)| row.0 == day)
                    .map(|(key, (_, amount))| format!("{key} {amount}.00 EUR 10:00"));
                shop.bill(day, &lines.collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>());
            }
            let mut days = [0, 1, 2, random.usize(..3)];
            random.shuffle(&mut days);
            for day in days {
                reconcile(&job, day).await;
            }

            let difference = |key| match books.each_ref().map(|side| side.get(&key).map(|row| row.1)) {
                [left, right] if left == right => None,
                [_, None] => Some(format!("{key} only_left open")),
                [None, _] => Some(format!("{key} only_right open")),
                _ => Some(format!("{key} mismatch open")),
            };
            let mut expected: Vec<_> = (1..=40).filter_map(difference).collect();
            expected.sort();
            let unsettled: Vec<_> =
                shop.discrepancies().await.into_iter().filter(|it| !it.ends_with("resolved")).collect();
            assert_eq!(unsettled, expected, "seed {seed}, days {days:?}");
            shop.check_tallies().await;
            shop.check_filters(&mut random).await;
        }
    }
}
