//! Long-running programs that cannot outlive this process.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::Scratch;
use crate::command::drop_privileges;

/// Becomes the program, leaving a watcher that signals it when standard input closes: because we stop
/// it, or because we died. Standard output arrives as the hold on the folder, and is kept open as 4.
const WATCHED: &str = r#"
    exec 3<&0 4>&1 </dev/null >&2
    (read -r _ <&3; kill -s "$0" 0) &
    exec "$@" 3<&-
"#;

const LOG: &str = "output.log";
const START_LIMIT: Duration = Duration::from_secs(180);

/// A program that runs in its own scratch folder until it is stopped or dropped.
#[derive(Debug)]
pub struct Daemon {
    program: Command,
    ready_line: &'static str,
    stop_signal: &'static str,
    unprivileged: bool,
    running: Option<Child>,
    scratch: Scratch,
}

impl Daemon {
    /// Describes a daemon with the program, arguments and added environment of `program`.
    pub fn new(scratch: Scratch, program: Command) -> Self {
        Self { program, ready_line: "", stop_signal: "KILL", unprivileged: false, running: None, scratch }
    }

    /// Makes [`start`](Self::start) wait until the program has printed `text`.
    pub fn ready_when(mut self, text: &'static str) -> Self {
        self.ready_line = text;
        self
    }

    pub(crate) fn stopped_by(mut self, signal: &'static str) -> Self {
        self.stop_signal = signal;
        self
    }

    pub(crate) fn unprivileged(mut self) -> Self {
        self.unprivileged = true;
        self
    }

    /// Starts the program, unless it has been started and not stopped, and waits until it is ready.
    pub fn start(&mut self) -> Result<()> {
        if self.running.is_none() {
            self.running = Some(self.spawn().with_context(|| format!("cannot run {:?}", self.program))?);
        }
        let deadline = Instant::now() + START_LIMIT;
        loop {
            self.ensure_running()?;
            if self.log().contains(self.ready_line) {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, self.complaint(&format!("was not ready in {START_LIMIT:?}")));
            sleep(Duration::from_millis(20));
        }
    }

    /// Ends the program abruptly and waits until it is gone.
    pub fn stop(&mut self) {
        if let Some(mut child) = self.running.take() {
            // Waiting closes its standard input first.
            let _ = child.wait();
        }
    }

    /// The id of the program's process, or an error with its last words if it has ended.
    pub fn ensure_running(&mut self) -> Result<u32> {
        let Some(child) = &mut self.running else { bail!(self.complaint("is stopped")) };
        match child.try_wait()? {
            None => Ok(child.id()),
            Some(status) => {
                self.stop();
                bail!(self.complaint(&format!("ended ({status})")))
            }
        }
    }

    /// What the program has printed since it last started.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch.path().join(LOG)).unwrap_or_default()).into_owned()
    }

    pub(crate) fn scratch(&self) -> &Scratch {
        &self.scratch
    }

    fn spawn(&self) -> Result<Child> {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", WATCHED, self.stop_signal])
            .arg(self.program.get_program())
            .args(self.program.get_args())
            .envs(self.program.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .current_dir(self.scratch.path())
            .stdin(Stdio::piped())
            .stdout(self.scratch.hold()?)
            .stderr(File::create(self.scratch.path().join(LOG))?)
            // The watcher signals its whole group, which must not be ours.
            .process_group(0);
        if self.unprivileged {
            drop_privileges(&mut shell);
        }
        Ok(shell.spawn()?)
    }

    fn complaint(&self, what: &str) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let last_words = lines[lines.len().saturating_sub(30)..].join("\n");
        format!("{} {what}. It last printed:\n{last_words}", self.program.get_program().display())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.stop();
    }
}
