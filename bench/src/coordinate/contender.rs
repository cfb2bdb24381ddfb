//! The coordinators, each as a process of its own that wants a token.

use std::{
    env,
    net::TcpStream,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use evenkeel_http as http;
use evenkeel_ops::{Role, User, Users};
use evenkeel_servers::{Daemon, Port, Run, Scratch};
use evenkeel_store::{Database, sql};

use super::PAYLOAD;
use crate::{
    delivery::usage,
    store::{Server, Store},
};

pub(super) enum Contender {
    Evenkeel,
    /// With this many connections to the database.
    Dtmrs(PathBuf, u32),
}

pub(super) struct Running {
    daemon: Daemon,
    database: Database,
    is_ours: bool,
    endpoint: url::Url,
    token: String,
}

pub(super) fn install_dtmrs(scratch: &Scratch) -> Result<PathBuf> {
    eprintln!("Building dtmrs, which takes some minutes.");
    Command::new("cargo").args(["install", "dtmrs", "--locked", "--root"]).arg(scratch.path()).run()?;
    Ok(scratch.path().join("bin/dtmrs"))
}

pub(super) async fn fresh_database(server: &Server) -> Result<String> {
    // dtmrs is built without TLS, so neither uses it.
    let plain = match server.store {
        Store::Postgres => "?sslmode=disable",
        Store::MySql => "?ssl-mode=disabled",
        Store::Sqlite => "",
    };
    Ok(server.fresh("sagas").await? + plain)
}

impl Contender {
    /// The peer on its defaults comes first, since ratios are to it.
    pub(super) fn all(dtmrs: &Path) -> [Self; 3] {
        [Self::Dtmrs(dtmrs.into(), 32), Self::Dtmrs(dtmrs.into(), 64), Self::Evenkeel]
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Evenkeel => "evenkeel",
            Self::Dtmrs(_, 32) => "dtmrs",
            Self::Dtmrs(..) => "dtmrs, 64 connections",
        }
    }

    pub(super) async fn start(&self, url: &str, participants: &str) -> Result<Running> {
        let (scratch, port, database) =
            (Scratch::new("coordinator")?, Port::claim()?, Database::create(&url.parse()?)?);
        let (mut program, path, token) = match self {
            Self::Evenkeel => {
                database.migrate(None).await?;
                let (users, shell) = (Users::new(&database), User::shell());
                users.add(&shell, "bench", Role::Operator, None).await?;
                let config =
                    scratch.write("evenkeel.toml", &format!("[coordinator]\nallow = ['{participants}']"))?;
                let mut program = Command::new(env::current_exe()?.with_file_name("evenkeel"));
                program
                    .args(["serve", "--listen", &port.address(), "--database-url", url, "--config"])
                    .arg(config);
                (program, "api/v1/sagas", users.new_token(&shell, "bench").await?)
            }
            Self::Dtmrs(path, connections) => {
                let (mut program, token) = (Command::new(path), evenkeel_ops::secret()?);
                program.envs([
                    ("DTMRS_DB", url),
                    ("DTMRS_ADDR", &port.address()),
                    ("DTMRS_AUTH_TOKEN", &token),
                ]);
                program.env("DTMRS_GRPC_ADDR", "127.0.0.1:0").env("DTMRS_DB_POOL", connections.to_string());
                (program, "api/dtmsvr/submit", token)
            }
        };
        // By default dtmrs would log a line for each saga.
        program.env("RUST_LOG", "warn");
        let mut daemon = Daemon::new(scratch, program);
        daemon.start()?;
        while TcpStream::connect(port.address()).is_err() {
            daemon.ensure_running()?;
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let endpoint = format!("http://{}/{path}", port.address()).parse()?;
        Ok(Running { daemon, database, is_ours: matches!(self, Self::Evenkeel), endpoint, token })
    }
}

impl Running {
    pub(super) async fn submit(&self, number: usize, participants: &str) -> Result<()> {
        // dtmrs takes the payload as a string.
        let (id, payload) =
            if self.is_ours { ("id", PAYLOAD.into()) } else { ("gid", serde_json::to_string(PAYLOAD)?) };
        let [debit, credit] = ["debit", "credit"].map(|name| {
            format!(r#"{{"action":"{participants}{name}","compensate":"{participants}{name}/undo","payload":{payload}}}"#)
        });
        let request = http::client()?.post(self.endpoint.clone()).bearer_auth(&self.token);
        let body = format!(r#"{{"{id}":"saga-{number}","steps":[{debit},{credit}]}}"#);
        let response = request.header("content-type", "application/json").body(body).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        ensure!(status.is_success() && !text.contains("FAILURE"), "{status}: {text}");
        Ok(())
    }

    pub(super) async fn committed(&self) -> Result<usize> {
        let rows = match self.is_ours {
            true => "evenkeel_transactions WHERE status = 'committed'",
            false => "trans_global WHERE status = 'succeed'",
        };
        let count =
            sql(format!("SELECT count(*) FROM {rows}")).row(&mut self.database.session().await?).await?;
        Ok(count.get::<i64>(0)?.try_into()?)
    }

    pub(super) fn peak_memory(&mut self) -> Result<f64> {
        usage::peak_memory(self.daemon.ensure_running()?)
    }
}
