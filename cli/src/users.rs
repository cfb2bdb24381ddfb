//! `evenkeel users`, and who it is that runs a command.

use std::io::{self, Write};

use anyhow::{Context, Result};
use evenkeel_ops::{Role, User, Users};
use evenkeel_store::Database;
use serde_json::json;

use crate::{output::count, settings::Settings};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lists the users
    List,
    /// Adds one
    Add {
        /// Their name
        name: String,
        /// One of viewer, operator, approver and admin
        #[arg(long)]
        role: Role,
        /// Reads their password from standard input. Without one, they have only API tokens
        #[arg(long)]
        password_stdin: bool,
    },
    /// Prints a new API token, and nothing else
    Token(Name),
    /// Ends all of a user's API tokens
    Revoke(Name),
    /// Sets a password from standard input, and ends that user's sessions
    Password {
        /// Their name
        name: String,
        /// Reads it from standard input, which is the only way
        #[arg(long, required = true)]
        password_stdin: bool,
    },
    /// Gives one another role
    Role {
        /// Their name
        name: String,
        /// One of viewer, operator, approver and admin
        role: Role,
    },
    /// Removes one, with their tokens and sessions
    Remove(Name),
}

#[derive(clap::Args)]
pub(crate) struct Name {
    /// Their name
    name: String,
}

fn token() -> Option<String> {
    std::env::var("EVENKEEL_TOKEN").ok().filter(|token| !token.trim().is_empty())
}

/// The owner of `EVENKEEL_TOKEN`, for a decision about money. Without one it is the shell, whom the desk refuses.
pub(crate) async fn person(database: &Database) -> Result<User> {
    let Some(token) = token() else { return Ok(User::shell()) };
    let owner = Users::new(database).by_token(&token).await?;
    owner.context("EVENKEEL_TOKEN is nobody's token; `evenkeel users token NAME` prints a new one")
}

/// Whoever can reach the database may do all else. A token then only gives the audit log their name.
pub(crate) async fn operator(database: &Database) -> Result<User> {
    let Some(token) = token() else { return Ok(User::shell()) };
    match Users::new(database).by_token(&token).await? {
        Some(owner) => Ok(User::new(owner.name(), Role::Admin)?),
        None => Ok(User::shell()),
    }
}

fn read_password() -> Result<String> {
    let line = io::stdin().lines().next().transpose().context("cannot read the password")?;
    line.context("standard input is empty; pipe the password in")
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let (users, by, format) = (Users::new(&database), operator(&database).await?, settings.format);
    match command {
        Command::List => format.print_list(&users.list().await?, &["name", "role", "tokens", "created_at"]),
        Command::Add { name, role, password_stdin } => {
            let password = password_stdin.then(read_password).transpose()?;
            let user = users.add(&by, &name, role, password.as_deref()).await?;
            format.print(&user, format!("{} has the role {role}", user.name()))
        }
        Command::Token(Name { name }) => {
            Ok(writeln!(io::stdout(), "{}", users.new_token(&by, &name).await?)?)
        }
        Command::Revoke(Name { name }) => {
            let revoked = users.revoke_tokens(&by, &name).await?;
            format.print(&json!({ "revoked": revoked }), format!("{} revoked", count(revoked, "token")))
        }
        Command::Password { name, .. } => {
            users.set_password(&by, &name, &read_password()?).await?;
            format.print(&json!({ "name": name }), "the password is set")
        }
        Command::Role { name, role } => {
            users.set_role(&by, &name, role).await?;
            format.print(&json!({ "name": name, "role": role }), format!("{name} has the role {role}"))
        }
        Command::Remove(Name { name }) => {
            users.remove(&by, &name).await?;
            format.print(&json!({ "removed": name }), format!("{name} is removed"))
        }
    }
}
