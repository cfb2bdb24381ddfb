//! Redis.

use std::process::Command;

use anyhow::Result;

use crate::install::Program;
use crate::{Daemon, Port, Scratch};

const REDIS: Program = Program::any("redis-server").apt(&["redis-server"]).conda("redis-server");

const PASSWORD: &str = "admin-secret";

/// A Redis server that needs a password.
#[derive(Debug)]
pub struct Redis {
    daemon: Daemon,
    port: Port,
}

impl Redis {
    /// Starts an empty server.
    pub fn start() -> Result<Self> {
        Self::start_with(&[])
    }

    /// Starts an empty server with further settings, such as `("appendonly", "yes")`.
    pub fn start_with(settings: &[(&str, &str)]) -> Result<Self> {
        let mut server = Command::new(REDIS.locate()?);
        let (scratch, port) = (Scratch::new("redis")?, Port::claim()?);
        server.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--requirepass", PASSWORD]);
        for (name, value) in settings {
            server.arg(format!("--{name}")).arg(value);
        }
        let mut daemon = Daemon::new(scratch, server).unprivileged().ready_when("Ready to accept");
        daemon.start()?;
        Ok(Self { daemon, port })
    }

    /// Its URL.
    pub fn url(&self) -> String {
        self.url_through(self.port())
    }

    /// Its URL, through another port.
    pub fn url_through(&self, port: u16) -> String {
        format!("redis://:{PASSWORD}@127.0.0.1:{port}")
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// Kills the server.
    pub fn stop(&mut self) {
        self.daemon.stop();
    }

    /// Starts it again on the same port and data, and waits until it is ready.
    pub fn resume(&mut self) -> Result<()> {
        self.daemon.start()
    }
}
