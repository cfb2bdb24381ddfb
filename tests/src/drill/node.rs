//! One of the five machines: a network namespace, with folders of its own where the packages keep their files.

use std::{
    ffi::OsStr,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};
use evenkeel_servers::Run;

use super::network::Site;

/// So the recipe's scripts run as they are, and change nothing of the machine's.
const ENTER: &str = r#"
    set -e
    for folder in /etc/patroni /etc/haproxy /etc/zookeeper/conf /var/lib/zookeeper; do
        mkdir -p "/run/nodes/$0$folder"
        mount --bind "/run/nodes/$0$folder" $folder
    done
    mkdir -p /run/postgresql
    for folder in /var/lib/postgresql /run/postgresql; do
        install -d -o postgres -g postgres "/run/nodes/$0$folder"
        mount --bind "/run/nodes/$0$folder" $folder
    done
    exec "$@"
"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Node {
    pub(super) name: &'static str,
    pub(super) site: Site,
}

impl Node {
    pub(super) const ALL: [Self; 5] = [
        Self { name: "site1a", site: Site::One },
        Self { name: "site1b", site: Site::One },
        Self { name: "site2a", site: Site::Two },
        Self { name: "site2b", site: Site::Two },
        Self { name: "remote", site: Site::Remote },
    ];
    pub(super) const FIRST_PRIMARY: Self = Self::ALL[0];
    pub(super) const REMOTE: Self = Self::ALL[4];
    /// Where each site's services run.
    pub(super) const SERVING: [Self; 3] = [Self::ALL[1], Self::ALL[3], Self::REMOTE];

    /// A command that runs there as this user.
    pub(super) fn command(self, user: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", self.name, "sh", "-c", ENTER, self.name]);
        command.args(["setpriv", "--reuid", user, "--regid", user, "--init-groups"]).arg(program);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").current_dir("/");
        if user == "postgres" {
            command.env("HOME", "/var/lib/postgresql");
        }
        command
    }

    /// Kills all that runs there.
    pub(super) fn power_off(self) -> Result<()> {
        loop {
            let running = Command::new("ip").args(["netns", "pids", self.name]).run()?;
            if running.trim().is_empty() {
                return Ok(());
            }
            // Some end by themselves meanwhile.
            let _ = signal("KILL", running.split_whitespace());
        }
    }
}

fn signal<'a>(name: &str, processes: impl IntoIterator<Item = &'a str>) -> Result<()> {
    Command::new("sh").args(["-c", r#"kill -s $0 "$@""#, name]).args(processes).run().map(drop)
}

/// A program that keeps running, with all that it prints in a file.
pub(super) struct Service {
    child: Child,
    pub(super) log: PathBuf,
}

impl Service {
    pub(super) fn start(command: &mut Command, logs: &Path, name: &str) -> Result<Self> {
        let log = logs.join(format!("{name}.log"));
        let file = File::options().create(true).append(true).open(&log)?;
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot start {name}"))?, log })
    }

    pub(super) fn printed(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub(super) fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Ends it as a service manager does.
    pub(super) fn stop(&mut self) -> Result<()> {
        if self.is_running() {
            signal("TERM", [self.child.id().to_string().as_str()])?;
        }
        Ok(self.child.wait().map(drop)?)
    }
}
