//! Medians and ratios, as Markdown tables.

use std::fmt;

/// What one run measured: a unit and a value for each figure.
pub(crate) type Figures = Vec<(&'static str, f64)>;

/// Every run of every contender in one comparison. Ratios are to the contender that was recorded first.
#[derive(Default)]
pub(crate) struct Table {
    series: Vec<Series>,
}

struct Series {
    contender: &'static str,
    unit: &'static str,
    sorted: Vec<f64>,
}

impl Table {
    pub(crate) fn record(&mut self, contender: &'static str, figures: &Figures) {
        for &(unit, value) in figures {
            match self.series.iter_mut().find(|series| (series.contender, series.unit) == (contender, unit)) {
                Some(Series { sorted, .. }) => sorted.insert(sorted.partition_point(|&it| it < value), value),
                None => self.series.push(Series { contender, unit, sorted: vec![value] }),
            }
        }
    }
}

impl Series {
    fn median(&self) -> f64 {
        let count = self.sorted.len();
        self.sorted[(count - 1) / 2].midpoint(self.sorted[count / 2])
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |[unit, contender, median, range, ratio]: [&str; 5]| {
            writeln!(out, "| {unit:24} | {contender:32} | {median:>9} | {range:>20} | {ratio:>7} |")
        };
        row(["Figure", "Contender", "Median", "Range", "Ratio"])?;
        row(["---", "---", "---:", "---:", "---:"])?;
        for (index, base) in self.series.iter().enumerate() {
            let same_unit = |series: &&Series| series.unit == base.unit;
            if self.series[..index].iter().any(|series| same_unit(&series)) {
                continue;
            }
            for series in self.series.iter().filter(same_unit) {
                let [least, most] = [0, series.sorted.len() - 1].map(|at| rounded(series.sorted[at]));
                let ratio = format!("{}x", rounded(series.median() / base.median()));
                let ratio = if series.contender == base.contender { "" } else { &ratio };
                let median = rounded(series.median());
                row([series.unit, series.contender, &median, &format!("{least} to {most}"), ratio])?;
            }
        }
        Ok(())
    }
}

/// About three significant digits.
pub(crate) fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::Table;

    #[test]
    fn the_ratio_is_between_medians() {
        let mut table = Table::default();
        for (peer, ours) in [(30.0, 900.0), (10.0, 50.0), (20.0, 70.0), (90.0, 80.0)] {
            table.record("peer", &vec![("rate", peer)]);
            table.record("ours", &vec![("rate", ours)]);
        }
        let text = table.to_string().replace(' ', "");
        assert!(text.ends_with("|rate|peer|25.0|10.0to90.0||\n|rate|ours|75.0|50.0to900|3.00x|\n"), "{text}");
    }
}
