//! Monotonic ULIDs, without a lock.
//!
//! The upper half is the millisecond and a 16-bit count, and rises with every id. The lower half is drawn anew each
//! time, so one id does not give the next away.

use std::{
    fmt,
    str::FromStr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::InvalidId;

/// A 128-bit id that sorts by time, also as text. It is 26 characters in JSON and in SQL.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ulid(::ulid::Ulid);

static LAST: AtomicU64 = AtomicU64::new(0);

/// A ULID above every other that this process has made, also when the clock steps back.
#[inline]
pub fn ulid() -> Ulid {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    after(&LAST, now.as_secs() * 1000 + u64::from(now.subsec_millis()))
}

#[inline]
fn after(last: &AtomicU64, millisecond: u64) -> Ulid {
    let upper = loop {
        let next = last.fetch_add(1, Relaxed) + 1;
        if next >> 16 >= millisecond {
            break next;
        }
        // The count starts at random in its lower half. If it overflows, it runs into the next millisecond.
        last.fetch_max(millisecond << 16 | u64::from(rand::random::<u16>() >> 1), Relaxed);
    };
    Ulid((upper, rand::random()).into())
}

impl Ulid {
    /// When it was made, to the millisecond.
    pub fn time(self) -> SystemTime {
        self.0.datetime()
    }
}

impl From<Ulid> for u128 {
    fn from(id: Ulid) -> Self {
        id.0.into()
    }
}

impl From<u128> for Ulid {
    fn from(bits: u128) -> Self {
        Self(bits.into())
    }
}

impl FromStr for Ulid {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        // 26 digits hold 130 bits, and the decoder would drop the upper two.
        let fits = text.starts_with(|first| ('0'..='7').contains(&first));
        let invalid =
            || InvalidId::new(text, "a ULID: 26 digits of Crockford's base 32, the first at most 7");
        text.parse().ok().filter(|_| fits).map(Self).ok_or_else(invalid)
    }
}

impl fmt::Display for Ulid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.array_to_str(&mut [0; ::ulid::ULID_LEN]))
    }
}

impl fmt::Debug for Ulid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ulid({self})")
    }
}

impl Serialize for Ulid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Ulid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, thread, time::Duration};

    use super::*;

    #[test]
    fn ids_rise_in_each_thread_and_never_repeat() {
        let make = || (0..20_000).map(|_| u128::from(ulid()) >> 64).collect::<Vec<_>>();
        let threads = [(); 4].map(|()| thread::spawn(make));
        let runs = threads.map(|thread| thread.join().unwrap());
        assert!(runs.iter().all(|run| run.is_sorted()));
        assert_eq!(runs.iter().flatten().collect::<HashSet<_>>().len(), 80_000);
    }

    #[test]
    fn ids_rise_while_the_clock_stands_or_steps_back_and_follow_it_again_afterwards() {
        let last = AtomicU64::new(0);
        let clock = std::iter::repeat_n(5000, 70_000).chain([1000, 0, 4999, 9000]);
        let ids: Vec<_> = clock.map(|millisecond| after(&last, millisecond)).collect();
        assert!(ids.is_sorted_by(|a, b| a.to_string() < b.to_string()));
        let times = [ids[0].time(), ids[ids.len() - 1].time()];
        assert_eq!(times, [5, 9].map(|seconds| UNIX_EPOCH + Duration::from_secs(seconds)));
    }

    #[test]
    fn a_ulid_survives_json_and_text_that_is_none_is_refused() {
        let id = ulid();
        assert_eq!(serde_json::to_string(&id).unwrap(), format!("\"{id}\""));
        assert_eq!(serde_json::from_str::<Ulid>(&format!("\"{id}\"").to_lowercase()).unwrap(), id);
        for bad in
            ["", "01ARZ3NDEKTSV4RRFFQ69G5FA", "01ARZ3NDEKTSV4RRFFQ69G5FAU", "81ARZ3NDEKTSV4RRFFQ69G5FAV"]
        {
            assert!(bad.parse::<Ulid>().unwrap_err().to_string().contains("is not a ULID"));
        }
    }
}
