//! The first half of a run: both sides are read whole, and nothing is stored yet.

use std::time::Duration;

use evenkeel_compare::{Comparison, Hand, Kind, Layout, Pair, Side, Summary, Value};
use evenkeel_store::{Error, Result, sql};
use futures_util::future::try_join;
use jiff::{Timestamp, civil::DateTime, tz::Offset};

use super::{
    Order, Stamp, files,
    spool::{Entry, Spool},
};
use crate::{
    DiscrepancyStatus as D, Evidence, Job, Period, Stake,
    book::shelves::bays,
    discrepancy::{job_seed, key_hash},
    evidence,
    job::Reach,
    look,
    worker::Worker,
};

/// All that a run has found.
pub(super) struct Reading {
    pub spool: Spool,
    pub summary: Summary,
    pub layout: Layout,
    pub files: Vec<Stamp>,
    /// The hashes of all the keys on each side whose keys are remembered.
    pub keys: [Option<Spool>; 2],
}

impl Worker {
    pub(super) async fn read(&self, order: &Order) -> Result<Reading> {
        let period = order.period.clone().map_or_else(|| self.job.period_or_any(None), Ok)?;
        let reach = if order.period.is_some() { Reach::Period } else { Reach::Everywhere };
        let sides = [self.job.left.side(&period, reach)?, self.job.right.side(&period, reach)?];
        for side in &sides {
            // One record is checked against the bill that is there.
            if order.key.is_none() || side.paths().is_err() {
                side.fetch().await?;
            }
        }
        let stamps = list_files(&sides)?;
        let mut spool = Spool::new();
        let is_whole_period = order.period.is_some() && order.key.is_none() && !order.dry_run;
        let mut keys =
            Hand::BOTH.map(|hand| (is_whole_period && self.job.remembers_keys(hand)).then(Spool::new));
        let comparison = Comparison::new(sides[0].clone(), sides[1].clone(), self.job.matching.clone());
        let comparison = match &order.key {
            Some(key) => comparison.only(key).with_equal(),
            None => {
                self.mark_stored(order, &mut spool).await?;
                if spool.has_marks() || keys.iter().any(Option::is_some) {
                    comparison.with_equal()
                } else {
                    comparison
                }
            }
        };
        let (mut differences, files) =
            try_join(async { Ok(comparison.run().await?) }, files::hashed(stamps.clone())).await?;
        if list_files(&sides)? != stamps {
            return Err(Error::Unavailable(
                "a file changed while it was read; run it again once it is complete".into(),
            ));
        }

        let layout = differences.layout();
        let mut writer = Writer::new(&self.name, &self.job, &layout, order.period.as_ref());
        let mut any = false;
        while let Some(batch) = differences.next().await? {
            for pair in batch.pairs() {
                let hash = writer.hash(pair);
                for (hand, keys) in Hand::BOTH.into_iter().zip(&mut keys) {
                    if let Some(keys) = keys.as_mut().filter(|_| pair.count(hand) > 0) {
                        keys.add_bare(hash)?;
                    }
                }
                if pair.difference().is_some() || order.key.is_some() || spool.may_be_marked(hash) {
                    spool.add(hash, writer.entry(pair))?;
                    any = true;
                }
            }
        }
        if let Some(key) = order.key.as_ref().filter(|_| !any) {
            // Neither side has it, so a row of its own must give the key's stored spelling.
            let row = key.iter().cloned().map(Some).collect();
            let hashes = look::collect(layout.judge(&self.job.matching, [vec![row], Vec::new()])?, |pair| {
                Writer::new(&self.name, &self.job, &layout, None).hash(pair)
            });
            let evidence = &serde_json::to_string(&Evidence::default())?;
            for (key, hash) in hashes.await? {
                spool.add(
                    hash,
                    Entry {
                        kind: None,
                        near: [false; 2],
                        key: &key.text,
                        evidence,
                        amount: "",
                        currency: "",
                    },
                )?;
            }
        }
        Ok(Reading { spool, summary: differences.summary().await?, layout, files, keys })
    }

    /// Marks the discrepancies on which this run's silence says something.
    async fn mark_stored(&self, order: &Order, spool: &mut Spool) -> Result<()> {
        let mut session = self.database.session().await?;
        let period = order.period.as_ref().map(|period| period.name.as_str());
        let stored = |statuses: &[D]| {
            sql("SELECT key_hash FROM evenkeel_discrepancies WHERE bay = ANY($1)")
                .bind(bays(&self.name, statuses))
                .and("period = ?", period.filter(|_| self.job.keys_recur))
                .patient()
        };
        stored(&[D::Waiting, D::Open, D::Ignored])
            .for_each(&mut session, |row| spool.mark(row.get(0)?))
            .await?;
        // A row that was matched with another period's may be gone from a corrected bill.
        if let Some(period) = period.filter(|_| self.job.is_sliced())
            && super::latest(&self.name, period, &mut session).await?.is_some()
        {
            let with_a_row_here =
                stored(&[D::Resolved]).and("evidence LIKE ?", Some(format!("%\"period\":\"{period}\"%")));
            with_a_row_here.for_each(&mut session, |row| spool.mark(row.get(0)?)).await?;
        }
        Ok(())
    }
}

fn list_files([left, right]: &[Side; 2]) -> Result<Vec<Stamp>> {
    Ok([files::list(Hand::Left, left)?, files::list(Hand::Right, right)?].concat())
}

/// Turns pairs into entries, in buffers that it keeps.
struct Writer<'a> {
    job: &'a Job,
    layout: &'a Layout,
    seed: u64,
    periods: [Option<&'a str>; 2],
    /// The period's bounds, and how near one a row must be for the other side to have it beyond.
    window: Option<([Timestamp; 2], Duration)>,
    booked: Option<&'a str>,
    texts: [String; 4],
}

impl<'a> Writer<'a> {
    fn new(name: &str, job: &'a Job, layout: &'a Layout, period: Option<&'a Period>) -> Self {
        let length = job.cutoff.clone().unwrap_or_default().window;
        let window = period.filter(|_| !job.keys_recur && !length.is_zero());
        Self {
            job,
            layout,
            seed: job_seed(name),
            periods: Hand::BOTH
                .map(|hand| period.filter(|_| job.feed(hand).is_periodic()).map(|it| it.name.as_str())),
            window: window.map(|period| ([period.start.timestamp(), period.end.timestamp()], length)),
            booked: job
                .booking_field()
                .and_then(|(name, _)| layout.slot(name))
                .map(|slot| slot.name.as_str()),
            texts: Default::default(),
        }
    }

    fn hash(&mut self, pair: Pair<'_>) -> i64 {
        let joined = &mut self.texts[0];
        joined.clear();
        for (at, (_, value)) in pair.key().enumerate() {
            joined.push_str(if at == 0 { "" } else { "," });
            value.write(joined);
        }
        key_hash(self.seed, joined)
    }

    fn entry(&mut self, pair: Pair<'_>) -> Entry<'_> {
        let kind = pair.difference().map(|difference| difference.kind());
        let may_be_split = match kind {
            Some(Kind::OnlyLeft | Kind::OnlyRight) => true,
            Some(Kind::Mismatch) => self.layout.summed.contains(&true),
            _ => false,
        };
        let near = if may_be_split { self.nearness(pair) } else { [false; 2] };
        let stake = Stake::of(pair, self.layout);
        self.texts.iter_mut().for_each(String::clear);
        let [key, evidence, amount, currency] = &mut self.texts;
        pair.write_key(key);
        Evidence::write(pair, self.periods, evidence);
        stake.amount.map_or(Value::Null, Value::Number).write(amount);
        *currency = stake.currency;
        Entry { kind, near, key, evidence, amount, currency }
    }

    fn nearness(&self, pair: Pair<'_>) -> [bool; 2] {
        let Some((bounds, window)) = self.window else { return [false; 2] };
        let in_job_zone = |time: DateTime| self.job.timezone.to_timestamp(time).ok();
        let mut times = Vec::new();
        for (hand, field) in Hand::BOTH.into_iter().filter_map(|hand| Some((hand, self.booked?))) {
            let Some(row) = pair.row(hand) else { continue };
            match evidence::value(pair, row, field) {
                Some(Value::Instant(time)) => {
                    // A time that named no zone was taken as UTC, and may as well be the job's.
                    let zoneless =
                        self.job.feed(hand).settings().is_none_or(|settings| settings.timezone.is_none());
                    times.extend(
                        [Some(time), in_job_zone(Offset::UTC.to_datetime(time)).filter(|_| zoneless)]
                            .into_iter()
                            .flatten(),
                    );
                }
                Some(Value::Text(text)) if text.contains(':') => {
                    times.extend(text.parse().ok().or_else(|| in_job_zone(text.parse().ok()?)))
                }
                _ => {}
            }
        }
        match times[..] {
            [] => [false, self.job.cutoff.is_some()],
            _ => bounds
                .map(|bound| times.iter().any(|time| time.duration_since(bound).unsigned_abs() <= window)),
        }
    }
}
