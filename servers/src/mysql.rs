//! MySQL and MariaDB.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::certificate::{self, AUTHORITY, CERTIFICATE, KEY};
use crate::install::{Program, version};
use crate::{Daemon, Port, Run, Scratch};

/// MariaDB also installs a `mysqld`.
const MYSQL: Program =
    Program::versioned("mysqld", |banner| version(banner) >= vec![8] && !banner.contains("MariaDB"))
        .conda("mysql-server=8");
/// The `-core` packages hold the programs and set up no system service.
const MARIADB: Program = Program::versioned("mariadbd", |banner| version(banner) >= vec![10, 6])
    .apt(&["mariadb-server-core", "mariadb-client-core"]);
const MARIADB_INSTALL: Program = Program::any("mariadb-install-db").apt(&["mariadb-server-core"]);

const USER: &str = "admin";
const PASSWORD: &str = "admin-secret";

/// Which of the two servers to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// MySQL 8 or later.
    MySql,
    /// MariaDB 10.6 or later.
    MariaDb,
}

/// A MySQL or MariaDB server. Create users for the host `'%'`.
#[derive(Debug)]
pub struct MySql {
    daemon: Daemon,
    port: Port,
}

impl MySql {
    /// Starts an empty server.
    pub fn start(flavor: Flavor) -> Result<Self> {
        Self::start_with(flavor, &[])
    }

    /// Starts an empty server that offers TLS with a certificate from [`ca_file`](Self::ca_file).
    pub fn start_with_tls(flavor: Flavor) -> Result<Self> {
        // The server looks for them from its data folder.
        let [authority, certificate, key] = [AUTHORITY, CERTIFICATE, KEY].map(|name| format!("../{name}"));
        Self::start_with(flavor, &[("ssl_ca", &authority), ("ssl_cert", &certificate), ("ssl_key", &key)])
    }

    /// Starts an empty server with further settings, such as `("sync_binlog", "0")`.
    pub fn start_with(flavor: Flavor, settings: &[(&str, &str)]) -> Result<Self> {
        let (scratch, port) = (Scratch::new("mysql")?, Port::claim()?);
        certificate::issue(&scratch)?;
        let mut server = Command::new(initialize(flavor, &scratch)?);
        let first_statements = format!(
            "CREATE USER IF NOT EXISTS {USER} IDENTIFIED BY '{PASSWORD}';
             GRANT ALL ON *.* TO {USER} WITH GRANT OPTION;
             CREATE DATABASE IF NOT EXISTS test;\n"
        );
        scratch.write("start.sql", &first_statements)?;

        let file = |name| scratch.path().join(name).display().to_string();
        let ours = [
            ("bind_address", "127.0.0.1"),
            ("port", &port.to_string()),
            ("socket", &file("socket")),
            ("init_file", &file("start.sql")),
            // Otherwise 127.0.0.1 is `localhost`, whose anonymous account on MariaDB hides those for `%`.
            ("skip_name_resolve", "1"),
            // MySQL's second protocol would listen on a fixed port.
            ("loose_mysqlx", "0"),
            ("max_connections", "500"),
        ];
        server.args(folders(scratch.path()));
        server.args(ours.iter().chain(settings).map(|(name, value)| format!("--{name}={value}")));
        let mut daemon = Daemon::new(scratch, server).unprivileged().ready_when("ready for connections");
        daemon.start()?;
        Ok(Self { daemon, port })
    }

    /// The URL of a user with every privilege, for the empty database `test`.
    pub fn url(&self) -> String {
        format!("mysql://{USER}:{PASSWORD}@{}/test", self.port.address())
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The authority, in PEM, that signed the certificate for `localhost` and 127.0.0.1.
    pub fn ca_file(&self) -> PathBuf {
        certificate::authority(self.daemon.scratch())
    }

    /// Kills the server with `SIGKILL`.
    pub fn stop(&mut self) {
        self.daemon.stop();
    }

    /// Starts it again on the same port and data, and waits until it is ready.
    pub fn resume(&mut self) -> Result<()> {
        self.daemon.start()
    }
}

/// Creates the system tables, and returns the server's program.
fn initialize(flavor: Flavor, scratch: &Scratch) -> Result<PathBuf> {
    let (server, initializer, flag) = match flavor {
        Flavor::MySql => (MYSQL.locate()?, MYSQL.locate()?, "--initialize-insecure"),
        Flavor::MariaDb => (MARIADB.locate()?, MARIADB_INSTALL.locate()?, "--skip-test-db"),
    };
    scratch.command(initializer).args(folders(scratch.path())).arg(flag).run()?;
    Ok(server)
}

/// A starting server deletes the temporary tables that it finds, so each has a folder of its own for them.
fn folders(scratch: &Path) -> [String; 3] {
    let scratch = scratch.display();
    ["--no-defaults".into(), format!("--datadir={scratch}/data"), format!("--tmpdir={scratch}")]
}
