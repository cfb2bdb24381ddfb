//! Running a program to its end, and running it without root's rights.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

/// The user and the group `nobody`.
pub(crate) const NOBODY: u32 = 65534;

pub(crate) static IS_ROOT: LazyLock<bool> =
    LazyLock::new(|| Command::new("id").arg("-u").run().is_ok_and(|id| id.trim() == "0"));

/// Runs a [`Command`] that is expected to succeed.
pub trait Run {
    /// Returns its standard output, or an error that quotes all that it printed.
    fn run(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output().with_context(|| format!("cannot run {self:?}"))?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(output.status.success(), "{self:?} failed ({}):\n{stdout}{stderr}", output.status);
        Ok(stdout.into_owned())
    }
}

/// The databases refuse to run as root, so root runs them as `nobody`.
pub(crate) fn drop_privileges(command: &mut Command) {
    if *IS_ROOT {
        command.uid(NOBODY).gid(NOBODY);
    }
}
