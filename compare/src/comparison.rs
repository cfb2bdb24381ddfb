//! Runs a comparison on threads of its own, and hands its differences to an async caller.

use std::{
    num::NonZero,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::sync::mpsc;

use crate::{
    Differences, Hand, Matching, Progress, Request, Side, Summary,
    differences::Report,
    engine::{
        Context,
        join::Join,
        partition::Space,
        plan,
        scan::{Scan, Scanned},
    },
    error::{Error, ErrorKind, Result, invalid, listed},
    source::{Only, folded},
    summary::Tally,
};

/// Two sides, and how to match them.
#[derive(Clone, Debug)]
pub struct Comparison {
    sides: [Side; 2],
    matching: Arc<Matching>,
    space: Space,
    only: Option<Arc<Only>>,
    with_equal: bool,
    progress: Progress,
}

impl Comparison {
    /// The memory that rows may fill unless [`Comparison::memory`] says otherwise.
    pub(crate) const DEFAULT_MEMORY: usize = 256 << 20;

    /// A comparison that has not started.
    pub fn new(left: Side, right: Side, matching: Matching) -> Self {
        let space = Space { memory: Self::DEFAULT_MEMORY, folder: std::env::temp_dir() };
        Self {
            sides: [left, right],
            matching: Arc::new(matching),
            space,
            only: None,
            with_equal: false,
            progress: Progress::default(),
        }
    }

    /// Sets the bytes of memory that rows may fill. The rest go to disk.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.space.memory = bytes;
        self
    }

    /// Sets the folder for the rows that do not fit in memory. By default it is the system's temporary one.
    pub fn spill_to(mut self, folder: impl Into<PathBuf>) -> Self {
        self.space.folder = folder.into();
        self
    }

    /// Compares one key only, given as a value for each of its fields. A table is searched by it and a `lookup`
    /// is used where there is one; other sources are read through.
    pub fn only<S: Into<String>>(self, key: impl IntoIterator<Item = S>) -> Self {
        self.among(vec![key.into_iter().map(|value| Some(value.into())).collect()], true)
    }

    /// Like [`Comparison::only`], for up to some hundred keys, in which `None` is NULL. A `lookup` serves only
    /// for one. Without `search`, every source is read through, which also finds a key that is stored padded.
    pub fn among(mut self, keys: Vec<Vec<Option<String>>>, search: bool) -> Self {
        self.only = Some(Arc::new(Only { keys, search }));
        self
    }

    /// Reports the keys on which the sides agree as well, in [`Batch::pairs`](crate::Batch::pairs).
    pub fn with_equal(mut self) -> Self {
        self.with_equal = true;
        self
    }

    /// A view of the reading, to watch while [`Comparison::run`] is awaited.
    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    /// Reads both sides whole. So any fault in the input is an error here, before any difference is seen.
    ///
    /// Dropping the future stops the reading.
    pub async fn run(&self) -> Result<Differences> {
        self.check()?;
        let [left, right] = self.scan().await?;
        let (mut summary, ledgers) = (Summary::default(), [left.ledger, right.ledger]);
        summary.doubts = left.notes.doubt.iter().chain(&right.notes.doubt).cloned().collect();
        summary.notes = [left.notes.into_vec(), right.notes.into_vec(), left.plan.notes()].concat();
        (summary.left, summary.right) = (left.summary, right.summary);
        let context = Arc::new(Context {
            plan: left.plan,
            with_equal: self.with_equal,
            time_digits: left.time_digits.into_iter().zip(right.time_digits).map(Into::into).collect(),
            places: [left.places, right.places],
        });

        let sides = Arc::new([left.partitions, right.partitions]);
        let partitions = sides[0].count();
        let count = std::thread::available_parallelism().map_or(1, NonZero::get).min(8);
        let space = Space { memory: self.space.memory / 4 / count, ..self.space.clone() };
        let mut workers = Vec::new();
        for worker in 0..count {
            let (sender, receiver) = mpsc::channel(16);
            let (sides, context, space) = (sides.clone(), context.clone(), space.clone());
            spawn("join", move || {
                let send = |report| sender.blocking_send(report).map_err(|_| Error::cancelled());
                let send_batch = |batch| send(Ok(Report::Batch(batch)));
                let mut join = Join::new(context, space, &send_batch);
                // This fails only when nobody listens any more.
                _ = (worker..partitions).step_by(count).try_for_each(|partition| {
                    send(join.partition(&sides, partition).map(|tally| Report::Done(Box::new(tally))))
                });
            })?;
            workers.push(receiver);
        }
        Ok(Differences {
            context,
            workers,
            remaining: 0..partitions,
            tally: Tally::default(),
            ledgers,
            summary,
        })
    }

    fn check(&self) -> Result<()> {
        let key = &self.matching.key;
        let distinct: std::collections::HashSet<_> = key.iter().map(|name| folded(name)).collect();
        if key.is_empty() || distinct.len() < key.len() || distinct.contains("") {
            return Err(invalid!("the key must name the fields that identify a row, each once"));
        }
        let mut seen = std::collections::HashSet::new();
        if let Some(name) = self.matching.fields.keys().find(|name| !seen.insert(folded(name))) {
            return Err(invalid!(
                "the field {name:?} is also named in another letter case; spell it one way"
            ));
        }
        if self.only.iter().flat_map(|only| &only.keys).any(|only| only.len() != key.len()) {
            return Err(invalid!("a look-up needs one value for each of {}", listed(key)));
        }
        if self.sides.iter().any(|side| ![0, key.len()].contains(&side.settings.sum_by.len())) {
            return Err(invalid!("`sum_by` needs one column for each of {}", listed(key)));
        }
        if !self.matching.compares_all_shared() && !self.matching.ignore.is_empty() {
            return Err(invalid!(
                "`ignore` is for comparing all shared columns; with fields named, leave it out"
            ));
        }
        Ok(())
    }

    async fn scan(&self) -> Result<[Scanned; 2]> {
        let stop = StopOnDrop(Arc::default());
        let (sender, mut results) = mpsc::unbounded_channel();
        let ((to_left, from_right), (to_right, from_left)) =
            (std::sync::mpsc::channel(), std::sync::mpsc::channel());
        for (hand, to_other, from_other) in
            [(Hand::Left, to_right, from_right), (Hand::Right, to_left, from_left)]
        {
            let scan = Scan {
                hand,
                sides: self.sides.clone(),
                matching: self.matching.clone(),
                request: self.request(hand, &stop),
                space: Space { memory: self.space.memory / 8 * 3, ..self.space.clone() },
                to_other,
                from_other,
            };
            let sender = sender.clone();
            spawn(hand.name(), move || _ = sender.send((hand, scan.run())))?;
        }
        drop(sender);

        let mut scanned = [None, None];
        while let Some((hand, result)) = results.recv().await {
            match result {
                Ok(side) => scanned[hand as usize] = Some(side),
                Err(error) if error.kind() == ErrorKind::Cancelled => {}
                Err(error) if error.setting().is_some() => return Err(error.on(hand)),
                Err(error) => return Err(error),
            }
        }
        let [Some(left), Some(right)] = scanned else { return Err(stopped()) };
        Ok([left, right])
    }

    fn request(&self, hand: Hand, stop: &StopOnDrop) -> Request {
        let (matching, side) = (&*self.matching, &self.sides[hand as usize]);
        let fields = matching.key.iter().chain(matching.fields.keys()).chain(side.settings.columns.keys());
        let mut columns = plan::columns_of(
            fields.chain(&matching.amount).chain(&matching.currency),
            &matching.key,
            &side.settings,
        );
        columns.extend(plan::columns_of(matching.carried.keys(), &matching.key, &side.settings));
        columns.extend(side.filter.iter().flat_map(|filter| filter.columns()));
        Request {
            key_columns: plan::columns_of(&matching.key, &matching.key, &side.settings),
            columns,
            key: match self.only.as_deref() {
                Some(Only { keys, search: true }) if keys.len() == 1 => matching
                    .key
                    .iter()
                    .zip(&keys[0])
                    .map(|(name, value)| Some((name.clone(), value.clone()?)))
                    .collect(),
                _ => None,
            },
            only: self.only.clone(),
            gauge: self.progress.gauge(hand),
            cancelled: stop.0.clone(),
        }
    }
}

struct StopOnDrop(Arc<AtomicBool>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(format!("compare-{name}")).spawn(work);
    thread.map(drop).map_err(|error| Error::unavailable(format!("a thread cannot be started: {error}")))
}

pub(crate) fn stopped() -> Error {
    Error::unavailable("a thread of the comparison stopped before its work was done")
}
