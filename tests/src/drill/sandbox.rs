//! Namespaces of the drill's own: network, mounts, processes and IPC.
//!
//! Its links, files and servers exist only there, and the kernel removes them all when the first process ends.
//! That process is killed when the one that started it dies, so there is nothing to clean up.

use std::{env, fs, process::Command};

use anyhow::{Result, ensure};
use evenkeel_servers::{Kafka, Run, install};

use super::recipe;

/// No fault takes this long.
const LIMIT: &str = "8m";

/// As the first process, the shell also reaps orphans: Patroni would take a dead postmaster for a live one.
const INSIDE: &str = r#"
    set -e
    mount -t tmpfs drill /run
    mkdir -m 1777 /run/tmp
    { echo "127.0.0.1 localhost $(uname -n)"; cat "$0"; } >/run/hosts
    mount --bind /run/hosts /etc/hosts
    TMPDIR=/run/tmp "$@"
    exit
"#;

/// Installs what is missing, which cannot be done from inside.
pub fn prepare() -> Result<()> {
    ensure!(
        Command::new("id").arg("-u").run()?.trim() == "0",
        "the drill needs root, to make its namespaces"
    );
    install::dormant(&["iproute2", "postgresql", "patroni", "python3-kazoo", "haproxy", "zookeeper"])?;
    Kafka::install().map(drop)
}

/// This program again, in a new sandbox.
pub fn command() -> Result<Command> {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig=KILL", "unshare", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child"]);
    command.args(["sh", "-c", INSIDE]).arg(recipe("hosts"));
    command.args(["timeout", "--foreground", "--signal=KILL", LIMIT]).arg(env::current_exe()?);
    Ok(command)
}

/// Keeps a command that was meant for a sandbox off the machine's own network and files.
pub(super) fn ensure_inside() -> Result<()> {
    let routes = fs::read_to_string("/proc/net/route")?.lines().skip(1).count();
    let mounted = fs::read_to_string("/proc/mounts")?.contains("drill /run tmpfs");
    ensure!(mounted && routes == 0, "this runs only inside the drill's sandbox");
    Ok(())
}
