//! Headless Chromium, behind its WebDriver.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::install::Program;
use crate::{Daemon, Port, Scratch};

const PACKAGES: &[&str] = &["chromium", "chromium-driver", "fonts-liberation"];

/// A WebDriver server, which starts a browser for each session.
#[derive(Debug)]
pub struct Chromium {
    daemon: Daemon,
    port: Port,
    browser: PathBuf,
}

impl Chromium {
    /// Starts it.
    pub fn start() -> Result<Self> {
        let mut driver = Command::new(Program::any("chromedriver").apt(PACKAGES).locate()?);
        let (scratch, port, browser) =
            (Scratch::new("chromium")?, Port::claim()?, Program::any("chromium").apt(PACKAGES).locate()?);
        driver.arg(format!("--port={port}")).env("HOME", scratch.path());
        let mut daemon = Daemon::new(scratch, driver).ready_when("started successfully");
        daemon.start()?;
        Ok(Self { daemon, port, browser })
    }

    /// The WebDriver's URL.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// The browser's program and arguments, for a session's `goog:chromeOptions`. It reaches only this machine.
    pub fn options(&self) -> (&PathBuf, Vec<String>) {
        let fixed =
            ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server"];
        let loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".to_owned();
        let profile = format!("--user-data-dir={}", self.daemon.scratch().path().join("profile").display());
        (&self.browser, fixed.map(String::from).into_iter().chain([loopback, profile]).collect())
    }
}
