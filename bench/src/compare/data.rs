//! Payments on two sides, worked out from their numbers, so that any count of them needs no memory.

use std::io::{self, Write};

use fastrand::Rng;

/// How many keys differ between the left and the right.
const PLANTED: u64 = 148;

pub(super) const COLUMNS: &str = "id,customer,amount,currency,status,created_at";

/// One side's rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Data {
    pub rows: u64,
    pub version: Version,
    /// Whether the key is 32 hexadecimal digits instead of an integer.
    pub text_keys: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Version {
    Left,
    /// The left with a few rows lacking, added or changed.
    Right,
    /// The right with two more zeros after each amount.
    Padded,
    /// The right with every amount as `1.234,56`, and every time as `25.03.2026 10:00:00`.
    German,
    /// The right with every amount a cent higher.
    Raised,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    Csv,
    Quoted,
    Gzip,
    JsonLines,
}

impl Data {
    pub(super) fn name(self) -> String {
        format!("{:?}_{}{}", self.version, self.rows, if self.text_keys { "_text" } else { "" })
            .to_lowercase()
    }

    pub(super) fn file_name(self, layout: Layout) -> String {
        self.name()
            + match layout {
                Layout::Csv => ".csv",
                Layout::Quoted => ".quoted.csv",
                Layout::Gzip => ".csv.gz",
                Layout::JsonLines => ".jsonl",
            }
    }

    /// The keys on which it differs from the left.
    pub(crate) fn differing_keys(self) -> impl Iterator<Item = String> {
        let differs = move |number: &u64| self.version == Version::Raised || self.fault(*number).is_some();
        (0..self.rows).filter(differs).map(move |number| self.key(number))
    }

    /// The rows' cells, in the order of their keys.
    pub(super) fn sorted(self) -> impl Iterator<Item = [String; 6]> {
        (0..self.rows).filter_map(move |number| self.row(number))
    }

    /// Writes the rows in an order that is random, and different on the two sides.
    pub(super) fn write(self, layout: Layout, out: &mut dyn Write) -> io::Result<()> {
        let bits = self.rows.next_power_of_two().ilog2().max(2);
        let odd =
            if self.version == Version::Left { 0x9e37_79b9_7f4a_7c15 } else { 0xd1b5_4a32_d192_ed03_u64 };
        // Each step permutes the numbers of that many bits.
        let stir = |number: u64| (number ^ number >> (bits / 2)).wrapping_mul(odd) & ((1 << bits) - 1);
        let numbers =
            (0..1 << bits).map(|number| stir(stir(stir(number)))).filter(|number| *number < self.rows);
        let separator = if self.version == Version::German { ";" } else { "," };
        if layout != Layout::JsonLines {
            writeln!(
                out,
                "{}{}",
                COLUMNS.replace(',', separator),
                if layout == Layout::Quoted { "\r" } else { "" }
            )?;
        }
        numbers.filter_map(|number| self.row(number)).try_for_each(|cells| match (layout, &cells) {
            (Layout::Csv | Layout::Gzip, _) => writeln!(out, "{}", cells.join(separator)),
            (Layout::Quoted, _) => write!(out, "\"{}\"\r\n", cells.join("\",\"")),
            (Layout::JsonLines, [id, customer, amount, currency, status, time]) => writeln!(
                out,
                r#"{{"id":{id},"customer":"{customer}","amount":{amount},"currency":"{currency}","status":"{status}","created_at":"{time}"}}"#
            ),
        })
    }

    /// Which of four faults was planted in that row.
    fn fault(self, number: u64) -> Option<u64> {
        let step = (self.rows / PLANTED).max(1);
        (number.is_multiple_of(step) && number / step < PLANTED).then_some(number / step % 4)
    }

    fn key(self, number: u64) -> String {
        if self.text_keys {
            format!("{:032x}", Rng::with_seed(!number).u128(..))
        } else {
            (number + 1).to_string()
        }
    }

    fn row(self, number: u64) -> Option<[String; 6]> {
        let mut random = Rng::with_seed(number);
        let mut cents = random.u32(1..500_000) + if self.version == Version::Raised { 1 } else { 0 };
        let mut status = ["succeeded", "succeeded", "refunded", "pending"][random.usize(..4)];
        match (self.fault(number), self.version == Version::Left) {
            (Some(0), true) | (Some(1), false) => return None,
            (Some(2), false) => cents += 100,
            (Some(3), false) => status = "disputed",
            _ => {}
        }
        let (units, cents) = (cents / 100, cents % 100);
        let (day, hour, minute, second) =
            (random.u8(1..=31), random.u8(..24), random.u8(..60), random.u8(..60));
        let clock = format!("{hour:02}:{minute:02}:{second:02}");
        let (amount, time) = match self.version {
            Version::German if units < 1_000 => {
                (format!("{units},{cents:02}"), format!("{day:02}.03.2026 {clock}"))
            }
            Version::German => (
                format!("{}.{:03},{cents:02}", units / 1_000, units % 1_000),
                format!("{day:02}.03.2026 {clock}"),
            ),
            Version::Padded => (format!("{units}.{cents:02}00"), format!("2026-03-{day:02} {clock}")),
            _ => (format!("{units}.{cents:02}"), format!("2026-03-{day:02} {clock}")),
        };
        let (customer, currency) =
            (format!("cus_{:016x}", random.u64(..)), ["EUR", "USD", "CNY"][random.usize(..3)]);
        Some([self.key(number), customer, amount, currency.to_owned(), status.to_owned(), time])
    }
}
