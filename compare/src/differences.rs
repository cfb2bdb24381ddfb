//! What a comparison finds, as its caller takes it.

use std::sync::Arc;

use tokio::sync::mpsc;

use crate::{
    Batch, Layout, Result, Summary, comparison::stopped, engine::Context, summary::Tally, totals::Ledger,
};

pub(crate) enum Report {
    Batch(Batch),
    /// The end of a partition.
    Done(Box<Tally>),
}

/// The differences between two sides that have been read. They are found as they are asked for, so memory stays
/// bounded however many there are. Their order has no meaning.
pub struct Differences {
    pub(crate) context: Arc<Context>,
    /// Worker `n` joins every partition whose number leaves the remainder `n`.
    pub(crate) workers: Vec<mpsc::Receiver<Result<Report>>>,
    pub(crate) remaining: std::ops::Range<usize>,
    pub(crate) tally: Tally,
    pub(crate) ledgers: [Ledger; 2],
    pub(crate) summary: Summary,
}

impl Differences {
    /// The names of the key's fields.
    pub fn key(&self) -> impl Iterator<Item = &str> {
        self.context.plan.fields[..self.context.plan.keys].iter().map(|field| field.name.as_str())
    }

    /// The names of the other fields that are compared.
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.context.plan.fields[self.context.plan.keys..].iter().map(|field| field.name.as_str())
    }

    /// How the fields were read.
    pub fn layout(&self) -> Layout {
        Layout::of(&self.context)
    }

    /// The share of the keys that has been matched, from 0 to 1.
    pub fn share(&self) -> f64 {
        self.remaining.start as f64 / self.remaining.end as f64
    }

    /// The next few differences, or `None` after the last. It is cancel-safe, and fails only if the disk does.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        while !self.remaining.is_empty() {
            let worker = self.remaining.start % self.workers.len();
            match self.workers[worker].recv().await.unwrap_or_else(|| Err(stopped())) {
                Ok(Report::Batch(batch)) => return Ok(Some(batch)),
                Ok(Report::Done(tally)) => self.tally.merge(&tally),
                Err(error) => {
                    // Later calls fail too, so that nobody takes a part of the result for all of it.
                    self.workers[worker] = mpsc::channel(1).1;
                    return Err(error);
                }
            }
            self.remaining.start += 1;
        }
        Ok(None)
    }

    /// Passes over any differences that are left, and counts everything.
    pub async fn summary(mut self) -> Result<Summary> {
        while self.next().await?.is_some() {}
        Ok(Summary {
            counts: self.tally.counts,
            totals: self.tally.explained.totals(&self.ledgers),
            ..self.summary
        })
    }
}

impl std::fmt::Debug for Differences {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Differences").field("summary", &self.summary).finish_non_exhaustive()
    }
}
