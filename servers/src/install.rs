//! Finding programs, and installing those that are missing with apt or micromamba.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::Run;
use crate::command::IS_ROOT;

/// SQLite's shell.
pub fn sqlite3() -> Result<PathBuf> {
    Program::any("sqlite3").apt(&["sqlite3"]).conda("sqlite").locate()
}

/// Installs the compiler and the headers that the Kafka client is built with, if they are missing.
pub fn build_prerequisites() -> Result<()> {
    let tools = ["make", "c++"].iter().all(|tool| Program::any(tool).find().is_some());
    if tools && has_headers(&["openssl", "zlib"]) {
        return Ok(());
    }
    apt(&["build-essential", "pkg-config", "libssl-dev", "zlib1g-dev"])
}

/// Installs those of Debian's packages that are missing. Debian would run a new package's service, now and at each
/// boot, so one that has the package's name is stopped and disabled.
pub fn dormant(packages: &[&str]) -> Result<()> {
    let installed = |package: &str| {
        let status =
            Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", package]).run();
        status.is_ok_and(|status| status == "installed")
    };
    let missing: Vec<_> = packages.iter().copied().filter(|package| !installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    apt(&missing)?;
    for service in missing.iter().filter(|package| Path::new("/etc/init.d").join(package).exists()) {
        Command::new("update-rc.d").args([service, "disable"]).run()?;
        Command::new("invoke-rc.d").args([service, "stop"]).run()?;
    }
    Ok(())
}

pub(crate) fn has_headers(libraries: &[&str]) -> bool {
    Command::new("pkg-config").arg("--exists").args(libraries).run().is_ok()
}

/// A program that a server needs, and the packages that provide it.
pub(crate) struct Program {
    name: &'static str,
    /// Judges what `--version` prints.
    suits: Option<fn(&str) -> bool>,
    apt: &'static [&'static str],
    conda: Option<&'static str>,
}

impl Program {
    pub(crate) const fn any(name: &'static str) -> Self {
        Self { name, suits: None, apt: &[], conda: None }
    }

    pub(crate) const fn versioned(name: &'static str, suits: fn(&str) -> bool) -> Self {
        Self { suits: Some(suits), ..Self::any(name) }
    }

    pub(crate) const fn apt(self, packages: &'static [&'static str]) -> Self {
        Self { apt: packages, ..self }
    }

    pub(crate) const fn conda(self, package: &'static str) -> Self {
        Self { conda: Some(package), ..self }
    }

    /// The program's path, after installing it if need be.
    pub(crate) fn locate(&self) -> Result<PathBuf> {
        let name = self.name;
        let _installing = lock(name)?;
        if let Some(path) = self.find() {
            return Ok(path);
        }
        match self.conda {
            Some(package) if self.apt.is_empty() || apt_get().is_none() => conda(package, &cached(name)?),
            _ => apt(self.apt),
        }
        .with_context(|| format!("{name} is missing or too old; install it and put it on the PATH"))?;
        self.find()
            .with_context(|| format!("the {name} that was installed is too old; put a newer on the PATH"))
    }

    /// The program's path, if a version that suits is installed.
    pub(crate) fn find(&self) -> Option<PathBuf> {
        let java_home = env::var_os("JAVA_HOME").map(|home| Path::new(&home).join("bin"));
        let path = env::var_os("PATH").unwrap_or_default();
        // Debian keeps its servers off an ordinary user's PATH.
        let postgres = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let debian = postgres.map(|release| release.path().join("bin")).chain(["/usr/sbin".into()]);
        let ours = cached(self.name).ok().map(|prefix| prefix.join("bin"));
        let folders = java_home.into_iter().chain(env::split_paths(&path)).chain(debian).chain(ours);
        folders.map(|folder| folder.join(self.name)).filter(|file| file.is_file()).find(|file| {
            self.suits
                .is_none_or(|suits| Command::new(file).arg("--version").run().is_ok_and(|it| suits(&it)))
        })
    }
}

/// The numbers of the first version in a program's banner.
pub(crate) fn version(banner: &str) -> Vec<u32> {
    let word = banner.split_whitespace().find(|word| word.starts_with(|first: char| first.is_ascii_digit()));
    word.unwrap_or_default().split(['.', '-']).map_while(|number| number.parse().ok()).collect()
}

/// The place for a download of this name.
pub(crate) fn cached(name: &str) -> Result<PathBuf> {
    let caches = match env::var_os("XDG_CACHE_HOME") {
        // Root's home is closed to the user that its servers run as.
        _ if *IS_ROOT => "/var/cache".into(),
        Some(caches) => caches.into(),
        None => env::home_dir().context("there is no home folder; set XDG_CACHE_HOME")?.join(".cache"),
    };
    let cache = caches.join("evenkeel-servers");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    Ok(cache.join(name))
}

/// Keeps other threads and processes from installing the same thing at the same time.
pub(crate) fn lock(name: &str) -> Result<File> {
    let file = File::create(cached(&format!("{name}.lock"))?)?;
    file.lock()?;
    Ok(file)
}

pub(crate) fn apt(packages: &[&str]) -> Result<()> {
    let names = packages.join(" ");
    let (Some(mut update), Some(mut install)) = (apt_get(), apt_get()) else {
        bail!("cannot use apt as this user; run `sudo apt-get install {names}` or your system's equivalent");
    };
    let _installing = lock("apt")?;
    eprintln!("Installing {names} with apt");
    // An unrelated source that is out of reach fails the update, and need not stop the installation.
    let _ = update.arg("update").run();
    install.args(["install", "--yes", "--no-install-recommends"]).args(packages).run()?;
    Ok(())
}

/// `apt-get` with root's rights, if they can be had without a password.
fn apt_get() -> Option<Command> {
    let command = || {
        let words = ["sudo", "-n", "env", "DEBIAN_FRONTEND=noninteractive", "apt-get"];
        let words = if *IS_ROOT { &words[2..] } else { &words };
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).args(["-o", "DPkg::Lock::Timeout=300"]);
        command
    };
    command().arg("--version").run().is_ok().then(command)
}

fn conda(package: &str, prefix: &Path) -> Result<()> {
    let micromamba = Program::any("micromamba").find().with_context(|| {
        format!("with micromamba on the PATH, {package} would be installed from conda-forge")
    })?;
    let _installing = lock("micromamba")?;
    eprintln!("Installing {package} from conda-forge in {}", prefix.display());
    Command::new(micromamba)
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", package])
        .arg("--root-prefix")
        .arg(cached("micromamba")?)
        .arg("--prefix")
        .arg(prefix)
        .run()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::version;

    #[test]
    fn the_version_is_read_from_each_banner() {
        assert_eq!(version("PgBouncer 1.24.1\nlibevent 2.1.12-stable"), [1, 24, 1]);
        assert_eq!(version("/opt/8/mariadbd  Ver 10.11.19-MariaDB-0+deb12u1 for linux"), [10, 11, 19]);
        assert_eq!(version("openjdk 25 2025-09-16 LTS"), [25]);
        assert!(version("no number").is_empty());
    }
}
