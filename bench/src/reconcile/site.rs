//! evenkeel's own database, and the binary that works on it.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Result, ensure};
use evenkeel_store::{Database, sql};
use wait4::Wait4;

use crate::{report::Figures, store::Server};

pub(super) struct Site {
    pub database: Database,
    url: String,
    folder: PathBuf,
}

impl Site {
    /// With empty tables.
    pub(super) async fn new(server: &Server, folder: &Path) -> Result<Self> {
        let url = server.fresh("site").await?;
        let database = Database::create(&url.parse()?)?;
        database.migrate(None).await?;
        Ok(Self { database, url, folder: folder.into() })
    }

    pub(super) async fn run(&self, script: &str) -> Result<()> {
        Ok(sql(script).verbatim().patient().script(&mut self.database.session().await?).await?)
    }

    pub(super) fn command(&self, line: &str, config: &str) -> Result<Command> {
        fs::write(self.folder.join("evenkeel.toml"), config)?;
        let mut command = Command::new(env::current_exe()?.with_file_name("evenkeel"));
        command
            .args(line.split(' '))
            .current_dir(&self.folder)
            .env("EVENKEEL_DATABASE_URL", &self.url)
            .stdin(Stdio::null());
        Ok(command)
    }

    /// Runs a command that must succeed, and gives what it printed.
    pub(super) fn measure(&self, line: &str, config: &str) -> Result<(Figures, String)> {
        Ok((self.time(self.command(line, config)?, 0)?, fs::read_to_string(self.folder.join("output"))?))
    }

    /// The bare comparison, which prints every difference to a file.
    pub(super) fn diff(&self, settings: &str) -> Result<Figures> {
        fs::write(self.folder.join("diff.toml"), settings)?;
        self.time(self.command("diff --settings=diff.toml --format=json", "")?, 1)
    }

    fn time(&self, mut command: Command, expected: i32) -> Result<Figures> {
        command
            .stdout(File::create(self.folder.join("output"))?)
            .stderr(File::create(self.folder.join("errors"))?);
        let start = Instant::now();
        let used = command.spawn()?.wait4()?;
        let seconds = start.elapsed().as_secs_f64();
        ensure!(
            used.status.code() == Some(expected),
            "{}: {}",
            used.status,
            fs::read_to_string(self.folder.join("errors"))?
        );
        let processor = (used.rusage.utime + used.rusage.stime).as_secs_f64();
        Ok(vec![
            ("seconds", seconds),
            ("peak MB", used.rusage.maxrss as f64 / 1e6),
            ("own processor seconds", processor),
        ])
    }
}
