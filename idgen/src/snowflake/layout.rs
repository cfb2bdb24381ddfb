//! Which bits of an id mean what.

use std::fmt;

use evenkeel_store::{Error, Result};
use jiff::Timestamp;

use crate::Id;

/// The fields of a time-based id, from the highest bits down. Together they have at most 63.
///
/// The default lasts from 2025 to 2094, with 16 business codes, 256 workers, and 1,024,000 ids a second for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The time that counts as zero.
    pub epoch: Timestamp,
    /// For the milliseconds since the epoch: 30 to 47.
    pub time_bits: u32,
    /// For a code of your own, such as the kind of thing that the id names: up to 16.
    pub business_bits: u32,
    /// For the number that each running generator leases: up to 16.
    pub worker_bits: u32,
    /// For the count within a millisecond: up to 16.
    pub counter_bits: u32,
}

impl Default for Layout {
    fn default() -> Self {
        let epoch = Timestamp::constant(1_735_689_600, 0);
        Self { epoch, time_bits: 41, business_bits: 4, worker_bits: 8, counter_bits: 10 }
    }
}

/// What a time-based id says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Parts {
    /// When it was issued, by the database's clock.
    pub time: Timestamp,
    /// Its business code.
    pub business: u16,
    /// The number of the generator that issued it.
    pub worker: u16,
    /// Its place within the millisecond.
    pub counter: u16,
}

impl Layout {
    /// Takes an id apart.
    pub fn decode(&self, id: Id) -> Result<Parts> {
        self.check()?;
        let mut rest = id.get();
        let [counter, worker, business] =
            [self.counter_bits, self.worker_bits, self.business_bits].map(|bits| {
                let field = rest & ((1 << bits) - 1);
                rest >>= bits;
                field as u16
            });
        let time = Timestamp::from_millisecond(self.first().saturating_add(rest)).ok();
        let time = time.filter(|_| rest >> self.time_bits == 0);
        let time =
            time.ok_or_else(|| Error::Invalid(format!("{id} is too large for the layout ({self})")))?;
        Ok(Parts { time, business, worker, counter })
    }

    /// `millisecond` is Unix time, here and below.
    pub(super) fn encode(&self, millisecond: i64, business: u16, worker: u16, counter: u16) -> Id {
        let fields =
            [(self.business_bits, business), (self.worker_bits, worker), (self.counter_bits, counter)];
        Id(fields.iter().fold(millisecond - self.first(), |id, (bits, field)| id << bits | i64::from(*field)))
    }

    pub(super) fn first(&self) -> i64 {
        self.epoch.as_millisecond()
    }

    /// The first millisecond that does not fit.
    pub(super) fn end(&self) -> i64 {
        self.first() + (1 << self.time_bits)
    }

    /// Reads what `Display` wrote.
    pub(super) fn from_stored(text: &str) -> Option<Self> {
        let mut values = text.split(", ").filter_map(|field| Some(field.split_once(' ')?.1));
        let epoch = values.next()?.parse().ok()?;
        let mut bits = || values.next()?.parse().ok();
        Some(Self {
            epoch,
            time_bits: bits()?,
            business_bits: bits()?,
            worker_bits: bits()?,
            counter_bits: bits()?,
        })
    }

    pub(super) fn check_time(&self, now: i64) -> Result<()> {
        let problem = match now {
            _ if now < self.first() => "its epoch is in the future, by the database's clock",
            _ if now >= self.end() => "its time bits have run out",
            _ => return Ok(()),
        };
        Err(Error::Setup(format!("the layout ({self}) cannot be used: {problem}")))
    }

    pub(super) fn check(&self) -> Result<()> {
        let others = [self.business_bits, self.worker_bits, self.counter_bits];
        let problem = if !(30..=47).contains(&self.time_bits) {
            "the time needs 30 to 47 bits"
        } else if others.iter().any(|bits| *bits > 16) {
            "the business code, the worker and the counter have at most 16 bits each"
        } else if self.time_bits + others.iter().sum::<u32>() > 63 {
            "its fields have more than 63 bits together"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("the layout ({self}) cannot be used: {problem}")))
    }
}

/// This text is stored and compared, so its form must never change.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { epoch, time_bits, business_bits, worker_bits, counter_bits } = self;
        let epoch = epoch.strftime("%Y-%m-%dT%H:%M:%S%.3fZ");
        write!(
            f,
            "epoch {epoch}, time {time_bits}, business {business_bits}, worker {worker_bits}, counter {counter_bits}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_layout_decodes_what_it_encoded_or_is_refused() {
        let (mut random, mut usable) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let [business_bits, worker_bits, counter_bits] = [(); 3].map(|()| random.u32(0..18));
            let epoch = Timestamp::from_millisecond(random.i64(0..1 << 41)).unwrap();
            let layout =
                Layout { epoch, time_bits: random.u32(28..50), business_bits, worker_bits, counter_bits };
            if layout.check().is_err() {
                assert!(layout.decode(Id(1)).is_err());
                continue;
            }
            usable += 1;
            let [business, worker, counter] =
                [business_bits, worker_bits, counter_bits].map(|bits| random.u32(..1 << bits) as u16);
            let millisecond = random.i64(layout.first()..layout.end());
            let id = layout.encode(millisecond, business, worker, counter);
            let time = Timestamp::from_millisecond(millisecond).unwrap();
            assert!(id.get() >= 0);
            assert_eq!(layout.decode(id).unwrap(), Parts { time, business, worker, counter });
            assert_eq!(Layout::from_stored(&layout.to_string()), Some(layout));
        }
        assert!(usable > 1000);
    }

    #[test]
    fn the_default_layout_is_stored_as_it_always_was() {
        let stored = "epoch 2025-01-01T00:00:00.000Z, time 41, business 4, worker 8, counter 10";
        assert_eq!(Layout::default().to_string(), stored);
    }
}
