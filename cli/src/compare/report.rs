//! The summary for people: the sides, the first differences, the counts and the totals.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_compare::{Counts, Decimal, Difference, Found, Hand, Kind, SideSummary, Summary, Total, Value};
use indicatif::HumanCount;

use crate::terminal;

/// The longest that a value is shown.
const CHARACTERS: usize = 60;

/// Keeps the differences with the lowest keys, so that a rerun shows the same ones.
pub(super) struct Report {
    most: usize,
    first: BTreeMap<Vec<Rank>, Vec<Vec<String>>>,
    /// The fields in which a difference was only the spelling of a number.
    respelled: BTreeSet<String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Null,
    Number(Decimal),
    /// Shorter first, which puts `9` before `10`.
    Text(usize, String),
}

impl Report {
    pub(super) fn new(most: usize) -> Self {
        Self { most, first: BTreeMap::new(), respelled: BTreeSet::new() }
    }

    pub(super) fn consider(&mut self, difference: Difference<'_>) {
        let ranks = difference.key().map(|(_, value)| match value {
            Value::Number(number) => Rank::Number(number),
            other => other.into_text().map_or(Rank::Null, |text| Rank::Text(text.len(), text.into_owned())),
        });
        let ranks: Vec<_> = ranks.collect();
        if self.first.len() < self.most || self.first.last_key_value().is_some_and(|(last, _)| ranks < *last)
        {
            self.respelled.extend(respelled(difference));
            self.first.insert(ranks, describe(difference));
        }
        if self.first.len() > self.most {
            self.first.pop_last();
        }
    }

    pub(super) fn render(&self, summary: &Summary) -> String {
        let (counts, sides) =
            (summary.counts, [side(Hand::Left, &summary.left), side(Hand::Right, &summary.right)]);
        let mut sections = vec![terminal::aligned(&sides, |_| false)];
        for lines in self.first.values() {
            sections
                .push(terminal::aligned(&lines[..1], |_| false) + &terminal::aligned(&lines[1..], |_| false));
        }
        if let more @ 1.. = counts.differences() - self.first.len() as u64 {
            sections.push(format!(
                "{} more not shown; --format json or --format csv lists all\n",
                HumanCount(more)
            ));
        }
        sections.extend(self.respelled.iter().map(|name| {
            let name = terminal::printable(name);
            format!("{name} is compared as text. If it holds numbers, pass --tolerance {name}=0\n")
        }));
        sections.push(verdict(counts, &summary.totals));
        sections.join("\n")
    }
}

fn respelled(difference: Difference<'_>) -> Vec<String> {
    let [Some(left), Some(right)] = Hand::BOTH.map(|hand| difference.row(hand)) else { return Vec::new() };
    let number = |value: Value<'_>| value.into_text()?.parse::<Decimal>().ok();
    let same_number = |((name, left), (_, right)): ((&str, _), _)| {
        (difference.fields().any(|field| field == name) && number(left)? == number(right)?)
            .then(|| name.to_owned())
    };
    left.values().zip(right.values()).filter_map(same_number).collect()
}

/// The counts and the totals.
pub(crate) fn verdict(counts: Counts, sums: &[Total]) -> String {
    let mut sections = Vec::new();
    let mut verdict = format!("{} equal", HumanCount(counts.matched));
    if counts.tolerated > 0 {
        verdict += &format!(" ({} within tolerance or precision)", HumanCount(counts.tolerated));
    }
    let kinds =
        Kind::ALL.iter().zip([counts.only_left, counts.only_right, counts.mismatch, counts.duplicate]);
    let kinds: Vec<_> = kinds
        .filter(|(_, count)| *count > 0)
        .map(|(kind, count)| format!("{} {kind}", HumanCount(count)))
        .collect();
    sections.push(match counts.differences() {
        0 => format!("{verdict}, no differences\n"),
        all => format!("{verdict}, {} different: {}\n", HumanCount(all), kinds.join(", ")),
    });
    if !sums.is_empty() {
        sections.push(terminal::aligned(&totals(sums), |column| column > 0));
    }
    sections.join("\n")
}

fn side(hand: Hand, side: &SideSummary) -> Vec<String> {
    let name = match &side.parts[..] {
        [first, more @ ..] if !more.is_empty() => format!("{first} and {} more", more.len()),
        parts => parts.concat(),
    };
    let mut rows = format!("{} {}", HumanCount(side.rows), if side.rows == 1 { "row" } else { "rows" });
    if side.filtered > 0 {
        rows += &format!(", and {} filtered out", HumanCount(side.filtered));
    }
    vec![hand.to_string(), name, rows]
}

/// A heading, then a line for each field of a mismatch, with `*` on those that differ, or else for each row.
fn describe(difference: Difference<'_>) -> Vec<Vec<String>> {
    let mut lines = vec![vec![difference.kind().to_string(), pairs(difference.key())]];
    let heading = |hand: Hand, row: Found<'_>| {
        let place = row.place().map(|(file, line)| format!(" {file}:{line}")).unwrap_or_default();
        match difference.count(hand) {
            count @ 2.. if difference.kind() != Kind::Duplicate => {
                format!("{hand}{place} (sum of {count} rows)")
            }
            _ => format!("{hand}{place}"),
        }
    };
    if let (Kind::Mismatch, [Some(left), Some(right)]) =
        (difference.kind(), Hand::BOTH.map(|hand| difference.row(hand)))
    {
        lines.push(vec![String::new(), heading(Hand::Left, left), heading(Hand::Right, right)]);
        for ((name, left), (_, right)) in left.values().zip(right.values()) {
            let mark = if difference.fields().any(|field| field == name) { '*' } else { ' ' };
            let [left, right] = [left, right].map(|value| value.into_text().map(String::from));
            // Of two long texts, the part where they begin to differ is shown.
            let same = left
                .iter()
                .zip(&right)
                .flat_map(|(a, b)| a.chars().zip(b.chars()))
                .take_while(|(a, b)| a == b)
                .count();
            let skip = if mark == '*' && same > CHARACTERS - 20 { same - 10 } else { 0 };
            lines.push(vec![
                format!("  {mark} {name}"),
                shown(left.as_deref(), skip),
                shown(right.as_deref(), skip),
            ]);
        }
        return lines;
    }
    for hand in Hand::BOTH {
        lines.extend(
            difference.rows(hand).map(|row| vec![format!("    {}", heading(hand, row)), pairs(row.values())]),
        );
        if difference.count(hand) > difference.rows(hand).count() as u64
            && difference.kind() == Kind::Duplicate
        {
            lines.push(vec![
                format!("    {hand}"),
                format!("{} rows in all", HumanCount(difference.count(hand))),
            ]);
        }
    }
    lines
}

fn pairs<'a>(values: impl Iterator<Item = (&'a str, Value<'a>)>) -> String {
    values
        .map(|(name, value)| format!("{name}={}", shown(value.into_text().as_deref(), 0)))
        .collect::<Vec<_>>()
        .join("  ")
}

/// Text is quoted where it would otherwise look like NULL, like nothing, or like itself without its padding.
fn shown(text: Option<&str>, skip: usize) -> String {
    let Some(text) = text else { return "NULL".to_owned() };
    let mut rest = text.chars().skip(skip);
    let part: String = rest.by_ref().take(CHARACTERS).collect();
    let part =
        format!("{}{part}{}", if skip > 0 { "…" } else { "" }, if rest.next().is_some() { "…" } else { "" });
    if matches!(text, "" | "NULL") || text.trim() != text { format!("\"{part}\"") } else { part }
}

/// The totals, with a column for each cause that has a share in a gap.
fn totals(totals: &[Total]) -> Vec<Vec<String>> {
    let names =
        ["left", "right", "left - right", "only_left", "only_right", "mismatch", "duplicate", "tolerated"];
    let figures = |total: &Total| {
        let Total { left, right, only_left, only_right, mismatch, duplicate, tolerated, .. } = total;
        [left, right, &total.gap(), only_left, only_right, mismatch, duplicate, tolerated].map(Decimal::clone)
    };
    let shown: Vec<_> = (0..names.len())
        .filter(|at| *at < 3 || totals.iter().any(|total| !figures(total)[*at].is_zero()))
        .collect();
    let line = |first: &str, cells: [String; 8]| {
        [first.to_owned()].into_iter().chain(shown.iter().map(|at| cells[*at].clone())).collect()
    };
    let lines =
        totals.iter().map(|total| line(&total.currency, figures(total).map(|figure| figure.to_string())));
    [line("totals", names.map(str::to_owned))].into_iter().chain(lines).collect()
}
