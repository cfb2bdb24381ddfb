//! PgBouncer in transaction mode.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::install::{Program, apt, cached, has_headers, lock, version};
use crate::{Daemon, Port, Run, Scratch};

/// By default, earlier versions lose the named prepared statements that sqlx uses.
const PGBOUNCER: Program = Program::versioned("pgbouncer", |banner| version(banner) >= vec![1, 24]);

/// Debian 12 has 1.18 and conda-forge has none, so we build Debian 13's source package. apt fetches it
/// from the system's own mirror, with lists of its own, so the system's sources stay as they are.
const BUILD: &str = r#"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?} trixie main" >sources
    mkdir -p lists/partial
    private_apt() {
        apt-get -o Dir::Etc::SourceList="$PWD/sources" -o Dir::Etc::SourceParts=- \
            -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" "$@"
    }
    private_apt update
    private_apt source pgbouncer
    cd pgbouncer-*/
    ./configure --without-cares CFLAGS=-O1
    make -j4 pgbouncer
    install -D pgbouncer "$0"
"#;

/// A pooler that may give each transaction another of the server's connections.
#[derive(Debug)]
pub struct PgBouncer {
    _daemon: Daemon,
    port: Port,
}

impl PgBouncer {
    /// Starts a pooler for every role and database of the server whose superuser `postgres_url` names.
    pub fn start(postgres_url: &str) -> Result<Self> {
        let [user, password, host, server_port] = login(postgres_url)
            .context("PgBouncer needs a URL of the form postgres://USER:PASSWORD@HOST:PORT/DATABASE")?;
        let mut server = Command::new(locate()?);
        let (scratch, port) = (Scratch::new("pgbouncer")?, Port::claim()?);
        scratch.write("users", &format!("\"{user}\" \"{password}\"\n"))?;
        let settings = format!(
            "[databases]
             * = host={host} port={server_port} auth_user={user}
             [pgbouncer]
             listen_addr = 127.0.0.1
             listen_port = {port}
             unix_socket_dir =
             auth_file = users
             pool_mode = transaction
             server_round_robin = 1\n"
        );
        server.arg(scratch.write("pgbouncer.ini", &settings)?);
        let mut daemon = Daemon::new(scratch, server).unprivileged().ready_when("process up");
        daemon.start()?;
        Ok(Self { _daemon: daemon, port })
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }
}

fn login(url: &str) -> Option<[&str; 4]> {
    let authority = url.split('/').nth(2)?;
    let (account, address) = authority.rsplit_once('@')?;
    let (user, password) = account.split_once(':')?;
    let (host, port) = address.rsplit_once(':')?;
    Some([user, password, host, port])
}

fn locate() -> Result<PathBuf> {
    let _installing = lock("pgbouncer")?;
    PGBOUNCER.find().map_or_else(build, Ok).context("install PgBouncer 1.24 or later and put it on the PATH")
}

fn build() -> Result<PathBuf> {
    if !has_headers(&["libevent", "openssl"]) {
        apt(&["build-essential", "pkg-config", "libevent-dev", "libssl-dev"])?;
    }
    let program = cached("pgbouncer")?.join("bin/pgbouncer");
    eprintln!("Building {} from Debian's source package", program.display());
    let scratch = Scratch::new("pgbouncer-build")?;
    Command::new("sh").args(["-ec", BUILD]).arg(&program).current_dir(scratch.path()).run()?;
    Ok(program)
}
