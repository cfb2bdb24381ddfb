//! The user's command that gets a side's files.

use std::{process::Stdio, time::Duration};

use tokio::process::Command;

use crate::{
    Side,
    error::{Error, ErrorKind, Result, invalid},
};

const DEADLINE: Duration = Duration::from_secs(30 * 60);
/// How much of the command's last words an error repeats.
const SHOWN: usize = 300;

impl Side {
    /// Runs the `fetch` command, if there is one. No shell is involved. If it fails, the files are taken to be
    /// [missing](ErrorKind::Missing), since whatever lies in their place may be incomplete.
    pub async fn fetch(&self) -> Result<()> {
        let words = self.settings.fetch.iter().map(|word| self.variables.fill(word, str::to_owned));
        let words = words.collect::<Result<Vec<_>>>()?;
        let [program, arguments @ ..] = &words[..] else { return Ok(()) };
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let child = command.kill_on_drop(true).spawn();
        let child = child.map_err(|error| invalid!("cannot run {program} to fetch the file: {error}"))?;
        let cause = match tokio::time::timeout(DEADLINE, child.wait_with_output()).await {
            Ok(Ok(output)) if output.status.success() => return Ok(()),
            Ok(Ok(output)) => {
                let said = String::from_utf8_lossy(&output.stderr);
                let last = said.trim().lines().next_back().unwrap_or("it gave no reason");
                format!("{}: {:?}", output.status, format!("{last:.SHOWN$}"))
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("stopped after {} minutes", DEADLINE.as_secs() / 60),
        };
        Err(Error::new(ErrorKind::Missing, format!("{program} did not fetch the file ({cause})")))
    }
}
