//! PostgreSQL.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::certificate::{self, CERTIFICATE, KEY};
use crate::install::{Program, version};
use crate::{Daemon, Port, Run, Scratch};

const POSTGRES: Program = Program::versioned("postgres", |banner| version(banner) >= vec![14])
    .apt(&["postgresql"])
    .conda("postgresql");

const USER: &str = "postgres";
const PASSWORD: &str = "admin-secret";

/// A PostgreSQL server. Every login needs its password; TLS is offered and optional.
#[derive(Debug)]
pub struct Postgres {
    daemon: Daemon,
    port: Port,
    executable: PathBuf,
}

impl Postgres {
    /// Starts an empty server.
    pub fn start() -> Result<Self> {
        Self::start_with(&[])
    }

    /// Starts an empty server with further settings, such as `("wal_level", "logical")`.
    pub fn start_with(settings: &[(&str, &str)]) -> Result<Self> {
        let executable = POSTGRES.locate()?.canonicalize()?;
        let (scratch, port) = (Scratch::new("postgres")?, Port::claim()?);
        certificate::issue(&scratch)?;
        scratch
            .command(executable.with_file_name("initdb"))
            .args(["--pgdata=data", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"])
            .args(["--username", USER, "--pwfile"])
            .arg(scratch.write("password", PASSWORD)?)
            .run()?;

        let ours = [
            ("listen_addresses", "127.0.0.1"),
            ("port", &port.to_string()),
            ("unix_socket_directories", ""),
            ("max_connections", "500"),
            ("max_prepared_transactions", "100"),
            ("ssl", "on"),
            ("ssl_cert_file", &format!("../{CERTIFICATE}")),
            ("ssl_key_file", &format!("../{KEY}")),
        ];
        let mut server = Command::new(&executable);
        server.args(["-D", "data"]);
        server.args(ours.iter().chain(settings).map(|(name, value)| format!("--{name}={value}")));
        // SIGQUIT is a crash that takes the backends along, where SIGKILL would leave them running.
        let mut daemon =
            Daemon::new(scratch, server).unprivileged().stopped_by("QUIT").ready_when("is ready to accept");
        daemon.start()?;
        Ok(Self { daemon, port, executable })
    }

    /// The superuser's URL for the database `postgres`.
    pub fn url(&self) -> String {
        format!("postgres://{USER}:{PASSWORD}@{}/postgres", self.port.address())
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The authority, in PEM, that signed the certificate for `localhost` and 127.0.0.1.
    pub fn ca_file(&self) -> PathBuf {
        certificate::authority(self.daemon.scratch())
    }

    /// One of the server's own programs, such as `pg_dump`, set to log in to it as the superuser.
    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(self.executable.with_file_name(name));
        command.envs([("PGHOST", "127.0.0.1"), ("PGUSER", USER), ("PGPASSWORD", PASSWORD)]);
        command.env("PGPORT", self.port.to_string());
        command
    }

    /// Crashes the server: no checkpoint is written, and the next start recovers from the log.
    pub fn stop(&mut self) {
        self.daemon.stop();
    }

    /// Starts it again on the same port and data, and waits until it is ready.
    pub fn resume(&mut self) -> Result<()> {
        self.daemon.start()
    }
}
