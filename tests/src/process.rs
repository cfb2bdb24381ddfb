//! The `evenkeel` binary, as real processes.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use tokio::process::{Child, Command};

use crate::{Db, unique, until, until_some};

/// The binary that cargo built beside this one.
pub fn binary() -> PathBuf {
    let this = std::env::current_exe().unwrap();
    let binary =
        this.ancestors().skip(1).take(2).map(|folder| folder.join("evenkeel")).find(|path| path.is_file());
    binary.expect("build the binary first, in the same profile: `cargo build`")
}

/// That binary, with none of the caller's settings.
pub fn evenkeel() -> Command {
    without_settings(&binary())
}

pub(crate) fn without_settings(binary: &Path) -> Command {
    let mut command = Command::new(binary);
    command.env_remove("EVENKEEL_DATABASE_URL").env_remove("EVENKEEL_BROKERS").env_remove("EVENKEEL_SCHEMA");
    command.env_remove("RUST_LOG").stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// A process that keeps running. It is killed on drop, and its log is printed if the test failed.
pub struct Process {
    command: Command,
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(mut command: Command, db: &Db) -> Self {
        let log = db.folder.path().join(unique("log"));
        command.stderr(File::options().create(true).append(true).open(&log).unwrap()).kill_on_drop(true);
        Self { child: command.spawn().unwrap(), command, log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub async fn until_logged(&self, text: &str) {
        until(&format!("the log says {text:?}"), async || self.log().contains(text)).await;
    }

    /// Sends a signal, such as `STOP`.
    pub fn signal(&self, name: &str) {
        let pid = self.child.id().expect("it has ended").to_string();
        let sent = std::process::Command::new("sh").args(["-c", "kill -s $0 $1", name, &pid]).status();
        assert!(sent.unwrap().success());
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub async fn kill(&mut self) {
        self.child.kill().await.unwrap();
    }

    /// Starts it again, after it has ended.
    pub fn start_again(&mut self) {
        self.child = self.command.spawn().unwrap();
    }

    /// Sends SIGTERM, and asserts that it exits cleanly within the 10 s that are promised.
    pub async fn terminate(&mut self) {
        self.signal("TERM");
        let ended = tokio::time::timeout(Duration::from_secs(10), self.child.wait()).await;
        let status = ended.expect("it did not exit within 10 s").unwrap();
        assert!(status.success(), "{status}");
    }

    pub async fn exit(&mut self) -> ExitStatus {
        until_some("it exits", async || self.child.try_wait().unwrap()).await
    }

    fn proc(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.child.id().unwrap())).unwrap()
    }

    /// The processor time that it has used.
    pub fn cpu(&self) -> Duration {
        let ticks: u64 =
            self.proc("stat").split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum();
        Duration::from_millis(ticks * 10)
    }

    pub fn peak_megabytes(&self) -> u64 {
        let status = self.proc("status");
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
    }

    async fn address(&self) -> String {
        let logged =
            async || Some(self.log().rsplit_once("listening on http://")?.1.split_once('\n')?.0.to_owned());
        until_some("it listens", logged).await
    }

    /// Where a process that was given `--listen` answers.
    pub async fn url(&self) -> String {
        format!("http://{}", self.address().await)
    }

    /// The status and body of one of its pages.
    pub async fn get(&self, path: &str) -> (u16, String) {
        let (address, request) = (self.address().await, format!("GET {path} HTTP/1.0\r\n\r\n"));
        let ask = move || {
            let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
            stream.write_all(request.as_bytes())?;
            stream.read_to_string(&mut answer).map(|_| answer)
        };
        let answer = tokio::task::spawn_blocking(ask).await.unwrap().unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(25).collect();
            // A signal leaves nothing in the log. Linux hangs up a paused process when the shell above it exits.
            let state = self.child.try_wait().ok().flatten().map_or("running".into(), |end| end.to_string());
            eprintln!("--- {:?}: {state}", self.command.as_std().get_args().collect::<Vec<_>>());
            tail.into_iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}

impl Db {
    /// A command on this database with this `evenkeel.toml`, which may name another URL.
    pub fn command(&self, line: &str, config: &str) -> Command {
        let path = self.folder.path().join(unique("config"));
        fs::write(&path, config).unwrap();
        let mut command = evenkeel();
        command.args(line.split(' ')).arg("--config").arg(path);
        if !config.contains("[database]") {
            command.env("EVENKEEL_DATABASE_URL", &self.url);
        }
        command
    }

    pub fn spawn(&self, line: &str, config: &str) -> Process {
        Process::start(self.command(line, config), self)
    }

    /// The JSON lines of a command that must succeed.
    pub async fn json(&self, line: &str) -> Vec<serde_json::Value> {
        let output = self.command(&format!("{line} --format json"), "").output().await.unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
    }

    /// The error of a command that must exit with 2 and keep the password to itself.
    pub async fn refusal(&self, line: &str, config: &str) -> String {
        let output = tokio::time::timeout(Duration::from_secs(60), self.command(line, config).output()).await;
        let output = output.expect("it kept running").unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{line}: {error}");
        assert!(!error.contains("hunter2"), "{error}");
        error
    }
}
