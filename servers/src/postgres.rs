//! PostgreSQL.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::certificate::{self, CERTIFICATE, KEY};
use crate::install::{Program, version};
use crate::{Daemon, Port, Run, Scratch};

const POSTGRES: Program = Program::versioned("postgres", |banner| version(banner) >= vec![14])
    .apt(&["postgresql"])
    .conda("postgresql");

const USER: &str = "postgres";
const PASSWORD: &str = "admin-secret";

/// A PostgreSQL server. Every login needs its password. With the setting `("ssl", "on")` it offers TLS.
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
        let scratch = Scratch::new("postgres")?;
        scratch
            .command(executable.with_file_name("initdb"))
            .args(["--pgdata=data", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"])
            .args(["--username", USER, "--pwfile"])
            .arg(scratch.write("password", PASSWORD)?)
            .run()?;
        Self::serve(executable, scratch, settings)
    }

    /// Starts a copy that follows this server by asynchronous streaming, and answers queries that only read.
    pub fn standby(&self) -> Result<Self> {
        self.standby_through(self.port())
    }

    /// Like [`standby`](Self::standby), but it streams through another port, such as a [`Proxy`](crate::Proxy)'s.
    pub fn standby_through(&self, port: u16) -> Result<Self> {
        let scratch = Scratch::new("standby")?;
        scratch
            .command(self.executable.with_file_name("pg_basebackup"))
            .args(["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname"])
            .arg(format!("host=127.0.0.1 port={port} user={USER} password={PASSWORD}"))
            .run()?;
        Self::serve(self.executable.clone(), scratch, &[("wal_retrieve_retry_interval", "100ms")])
    }

    /// Makes a standby a primary, and waits until it takes writes.
    pub fn promote(&self) -> Result<()> {
        let promoted = self.program("psql").args(["-XAt", "-c", "SELECT pg_promote()"]).run()?;
        ensure!(promoted.trim() == "t", "the standby was not promoted within a minute");
        Ok(())
    }

    fn serve(executable: PathBuf, scratch: Scratch, settings: &[(&str, &str)]) -> Result<Self> {
        let port = Port::claim()?;
        certificate::issue(&scratch)?;
        let ours = [
            ("listen_addresses", "127.0.0.1"),
            ("port", &port.to_string()),
            ("unix_socket_directories", ""),
            ("max_connections", "500"),
            // These are read only with `ssl = on`.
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
