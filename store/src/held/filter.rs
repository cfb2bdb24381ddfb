//! A set of keys in fixed memory, which may say yes wrongly and never says no wrongly.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::KeyHash;

/// 512 KB: with 10,000 keys held, one other key in 400 costs a look-up.
const WORDS: usize = 1 << 16;

#[derive(Debug)]
pub(super) struct Filter {
    bits: Box<[AtomicU64]>,
    used: AtomicBool,
}

impl Filter {
    pub(super) fn new() -> Self {
        Self { bits: (0..WORDS).map(|_| AtomicU64::new(0)).collect(), used: AtomicBool::new(false) }
    }

    pub(super) fn insert(&self, key: KeyHash) {
        let (word, bit) = self.locate(key);
        word.fetch_or(bit, Ordering::Release);
        self.used.store(true, Ordering::Release);
    }

    pub(super) fn may_contain(&self, key: KeyHash) -> bool {
        let (word, bit) = self.locate(key);
        word.load(Ordering::Acquire) & bit != 0
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.used.load(Ordering::Acquire)
    }

    fn locate(&self, key: KeyHash) -> (&AtomicU64, u64) {
        let hash = key.0.cast_unsigned();
        (&self.bits[(hash >> 6) as usize % WORDS], 1 << (hash & 63))
    }
}
