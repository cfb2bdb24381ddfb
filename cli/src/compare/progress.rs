//! The progress bar, which is drawn only on a terminal and only once a comparison has taken a moment.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use evenkeel_compare::{Hand, Progress};
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

const STEPS: u64 = 1_000;
const TICK: Duration = Duration::from_millis(200);

pub(super) struct Bar(ProgressBar);

impl Bar {
    pub(super) fn new() -> Self {
        let style = ProgressStyle::with_template("{spinner} {bar:30} {msg} ({elapsed})");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        Self(ProgressBar::new(STEPS).with_style(style).with_finish(ProgressFinish::AndClear))
    }

    pub(super) async fn while_reading<T>(&self, progress: Progress, reading: impl Future<Output = T>) -> T {
        let mut reading = std::pin::pin!(reading);
        loop {
            if let Ok(outcome) = tokio::time::timeout(TICK, &mut reading).await {
                return outcome;
            }
            let [left, right] = Hand::BOTH.map(|hand| HumanCount(progress.rows(hand)));
            let shares = Hand::BOTH.map(|hand| progress.share(hand).unwrap_or(0.0));
            self.show(
                shares[0].midpoint(shares[1]),
                format!("reading: {left} rows on the left, {right} on the right"),
            );
        }
    }

    pub(super) fn matching(&self, share: f64) {
        if self.0.elapsed() > TICK {
            self.show(share, "matching".to_owned());
        }
    }

    /// Writes to standard output, without tearing the bar if that is the same terminal.
    pub(super) fn print(&self, text: &str) -> io::Result<()> {
        let print = || io::stdout().write_all(text.as_bytes());
        if io::stdout().is_terminal() && self.0.elapsed() > TICK { self.0.suspend(print) } else { print() }
    }

    fn show(&self, share: f64, message: String) {
        self.0.set_position((share * STEPS as f64) as u64);
        self.0.set_message(message);
    }
}
