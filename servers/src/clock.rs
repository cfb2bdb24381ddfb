//! A wall clock that can be stepped, for processes that a test starts.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::install::Program;
use crate::{Run, Scratch};

const FAKETIME: Program = Program::any("faketime").apt(&["faketime"]).conda("libfaketime");

/// The real time plus an offset, through libfaketime. The monotonic clock is left alone, as in a real step.
#[derive(Debug)]
pub struct Clock {
    library: String,
    scratch: Scratch,
}

impl Clock {
    /// One that shows the real time.
    pub fn new() -> Result<Self> {
        let library =
            Command::new(FAKETIME.locate()?).args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).run()?;
        let clock = Self { library: library.trim().into(), scratch: Scratch::new("clock")? };
        clock.set(0).map(|()| clock)
    }

    /// The variables that put a process on this clock.
    pub fn variables(&self) -> [(&'static str, String); 4] {
        [
            ("LD_PRELOAD", self.library.clone()),
            ("FAKETIME_TIMESTAMP_FILE", self.scratch.path().join("offset").display().to_string()),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("DONT_FAKE_MONOTONIC", "1".into()),
        ]
    }

    /// Steps it to this many seconds from the real time, also for the processes that are running.
    pub fn set(&self, seconds: i64) -> Result<()> {
        let next = self.scratch.write("next", &format!("{seconds:+}\n"))?;
        Ok(fs::rename(next, self.scratch.path().join("offset"))?)
    }
}
