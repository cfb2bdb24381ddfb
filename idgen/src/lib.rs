//! Ids that sort by the time at which they were made.
//!
//! ```
//! let (first, second) = (evenkeel_idgen::ulid(), evenkeel_idgen::ulid());
//! assert!(first < second);
//! assert_eq!(first.to_string().len(), 26);
//! ```

use std::sync::{Mutex, PoisonError};

use ulid::Generator;
pub use ulid::Ulid;

static GENERATOR: Mutex<Generator> = Mutex::new(Generator::new());

/// A ULID above every other that this process has made, also when the clock steps back.
pub fn ulid() -> Ulid {
    let mut generator = GENERATOR.lock().unwrap_or_else(PoisonError::into_inner);
    generator.generate().unwrap_or_else(|overflow| overflow.commit_overflow_increment())
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, thread};

    #[test]
    fn ids_rise_in_each_thread_and_never_repeat() {
        let make = || (0..20_000).map(|_| super::ulid()).collect::<Vec<_>>();
        let threads = [(); 4].map(|()| thread::spawn(make));
        let runs = threads.map(|thread| thread.join().unwrap());
        assert!(runs.iter().all(|run| run.is_sorted()));
        assert_eq!(runs.iter().flatten().collect::<HashSet<_>>().len(), 80_000);
    }
}
