//! Folders that are removed however this process ends.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, PipeWriter};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use crate::command::{IS_ROOT, NOBODY, drop_privileges};

/// A temporary folder.
///
/// A shell waits on a pipe and removes the folder when the last writing end closes. This process holds
/// one and the folder's server another, so the folder goes when both have, whatever ended them.
#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
    // Declared, and so closed, before the remover is waited for.
    in_use: PipeWriter,
    _remover: Awaited,
}

impl Scratch {
    /// Creates an empty folder with `name` in its name.
    pub fn new(name: &str) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix(&format!("evenkeel-{name}-")).tempdir();
        let path = folder.context("cannot create a scratch folder; set TMPDIR to a writable one")?.keep();
        let (until_unused, in_use) = io::pipe()?;
        let remover = Command::new("sh")
            .args(["-c", r#"read -r _; rm -rf "$0""#])
            .arg(&path)
            .stdin(until_unused)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of reach of the terminal's Ctrl-C.
            .process_group(0)
            .spawn()?;
        let scratch = Self { path, in_use, _remover: Awaited(remover) };
        if *IS_ROOT {
            chown(&scratch.path, Some(NOBODY), Some(NOBODY))?;
        }
        Ok(scratch)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a file in the folder and returns its path.
    pub fn write(&self, name: &str, contents: &str) -> Result<PathBuf> {
        let file = self.path.join(name);
        fs::write(&file, contents).with_context(|| format!("cannot write {}", file.display()))?;
        Ok(file)
    }

    /// A command that runs in the folder, as its owner.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        drop_privileges(command.current_dir(&self.path));
        command
    }

    /// A handle that keeps the folder for as long as any process has it open.
    pub(crate) fn hold(&self) -> io::Result<PipeWriter> {
        self.in_use.try_clone()
    }
}

#[derive(Debug)]
struct Awaited(Child);

impl Drop for Awaited {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
