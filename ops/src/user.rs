//! Who acts, and what they may do.

use evenkeel_store::{Error, Result, named, quoted};
use serde::Serialize;

named! {
    /// What a user may do. Each role includes those before it.
    pub enum Role {
        /// Reads.
        Viewer = "viewer",
        /// Retries, discards, pauses, starts runs, comments, assigns, proposes, ignores and completes.
        Operator = "operator",
        /// Approves and rejects compensations.
        Approver = "approver",
        /// Manages users.
        Admin = "admin",
    }
}

/// Someone whose identity has been established.
#[derive(Clone, Debug, Eq, Serialize)]
pub struct User {
    name: String,
    role: Role,
    #[serde(skip)]
    pub(crate) proof: Proof,
}

/// How a user's identity was established.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Proof {
    /// The program vouches for them.
    Vouched,
    /// They have the session or API token with this digest.
    Token(String),
    /// They have the database's URL, which is the root of all trust.
    Database,
}

impl PartialEq for User {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.role == other.role
    }
}

/// No user's name has a colon, so nobody can pass for the shell, or the shell for them.
const SHELL: &str = "shell:";

impl User {
    /// A user whom your own login vouches for. The name is what keeps people apart when approvals are counted, so
    /// give each person one, and always the same. Letter case does not count.
    pub fn new(name: &str, role: Role) -> Result<Self> {
        Ok(Self { name: Self::spelled(name)?, role, proof: Proof::Vouched })
    }

    /// Whoever runs a command with the database's own password. They may do everything but decide about money.
    pub fn shell() -> Self {
        let login = std::env::var("SUDO_USER").ok().or_else(|| whoami::username().ok());
        let name = format!("{SHELL}{:.100}", login.as_deref().unwrap_or("unknown"));
        Self { name, role: Role::Admin, proof: Proof::Database }
    }

    /// This user with the rights of the [shell](Self::shell), for a command that the audit log should put their name to.
    #[must_use]
    pub fn at_shell(self) -> Self {
        Self { name: self.name, ..Self::shell() }
    }

    pub(crate) fn proven_by(self, proof: Proof) -> Self {
        Self { proof, ..self }
    }

    pub(crate) fn has_database(&self) -> bool {
        self.proof == Proof::Database
    }

    /// The name, in lower case.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The role.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Fails unless the role includes `needed`.
    pub fn require(&self, needed: Role) -> Result<()> {
        if self.role >= needed {
            return Ok(());
        }
        Err(Error::Denied(format!(
            "this needs the role {needed}, and {} has the role {}",
            self.name, self.role
        )))
    }

    /// Like [`require`](Self::require), for a decision about money, which the shell cannot make.
    pub fn require_person(&self, needed: Role) -> Result<()> {
        if self.name.starts_with(SHELL) {
            return Err(Error::Denied(
                "a decision about money needs a user: set EVENKEEL_TOKEN to a token from `evenkeel users token NAME`".into(),
            ));
        }
        self.require(needed)
    }

    /// A name in the one spelling under which it is stored.
    pub fn spelled(name: &str) -> Result<String> {
        let name = name.trim().to_lowercase();
        let plain = name.chars().all(|it| it.is_alphanumeric() || "._-+@'".contains(it));
        if plain && name.starts_with(char::is_alphanumeric) && name.len() <= 200 {
            return Ok(name);
        }
        Err(Error::Invalid(format!(
            "{} is not a usable name: start with a letter or a digit, and use those and . _ - + @ '",
            quoted(&name)
        )))
    }
}
