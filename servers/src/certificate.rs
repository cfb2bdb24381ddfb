//! A certificate for `localhost` and 127.0.0.1, signed by an authority made for one server.

use std::path::PathBuf;

use anyhow::Result;

use crate::install::Program;
use crate::{Run, Scratch};

pub(crate) const AUTHORITY: &str = "ca.pem";
pub(crate) const CERTIFICATE: &str = "server.pem";
pub(crate) const KEY: &str = "server.key";

const OPENSSL: Program = Program::any("openssl").apt(&["openssl"]).conda("openssl");

const PROFILES: &str = "
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
[server]
basicConstraints = critical, CA:FALSE
extendedKeyUsage = serverAuth
subjectAltName = DNS:localhost, IP:127.0.0.1
";

/// Writes [`AUTHORITY`], [`CERTIFICATE`] and [`KEY`] in the folder.
pub(crate) fn issue(scratch: &Scratch) -> Result<()> {
    let openssl = OPENSSL.locate()?;
    let profiles = scratch.write("openssl.cnf", PROFILES)?;
    let request = |profile, subject| {
        let mut command = scratch.command(&openssl);
        command
            .args("req -x509 -days 365 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '))
            .args(["-extensions", profile, "-subj", subject, "-config"])
            .arg(&profiles);
        command
    };
    request("authority", "/CN=evenkeel tests").args(["-out", AUTHORITY, "-keyout", "ca.key"]).run()?;
    request("server", "/CN=localhost")
        .args(["-out", CERTIFICATE, "-keyout", KEY, "-CA", AUTHORITY, "-CAkey", "ca.key"])
        .run()?;
    Ok(())
}

pub(crate) fn authority(scratch: &Scratch) -> PathBuf {
    scratch.path().join(AUTHORITY)
}
