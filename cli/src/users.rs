//! `evenkeel users`, and who it is that runs a command.

use std::io::{self, Write};

use anyhow::{Context, Result};
use evenkeel_ops::{Role, User, Users};
use evenkeel_store::Database;
use serde_json::json;

use crate::{output::count, selection::AsSeen, settings::Settings};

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
    /// Prints a link with which someone sets their own password. For a user who exists, it resets their sign-in
    Invite {
        /// Their name
        name: String,
        /// One of viewer, operator, approver and admin [default: the role that they have]
        #[arg(long)]
        role: Option<Role>,
    },
    /// Prints a new API token, and nothing else
    Token(Name),
    /// Ends all of a user's API tokens
    Revoke(Listed),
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
        #[command(flatten)]
        user: Listed,
        /// One of viewer, operator, approver and admin
        role: Role,
    },
    /// Removes one, with their tokens and sessions
    Remove(Listed),
}

#[derive(clap::Args)]
pub(crate) struct Name {
    /// Their name
    name: String,
}

#[derive(clap::Args)]
pub(crate) struct Listed {
    /// Their name
    name: String,
    #[command(flatten)]
    as_seen: AsSeen,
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
    Ok(Users::new(database).by_token(&token).await?.map_or_else(User::shell, User::at_shell))
}

fn read_password() -> Result<String> {
    let line = io::stdin().lines().next().transpose().context("cannot read the password")?;
    line.context("standard input is empty; pipe the password in")
}

pub(crate) async fn run(command: Command, settings: Settings) -> Result<()> {
    let database = settings.checked_database().await?;
    let (users, by, format) = (Users::new(&database), operator(&database).await?, settings.format);
    match command {
        Command::List => format
            .print_list(&users.list().await?, &["name", "role", "tokens", "created_at", "sponsor", "seen"]),
        Command::Add { name, role, password_stdin } => {
            let password = password_stdin.then(read_password).transpose()?;
            let user = users.add(&by, &name, role, password.as_deref()).await?;
            format.print(&user, format!("{} has the role {role}", user.name()))
        }
        Command::Invite { name, role } => {
            let name = User::spelled(&name)?;
            let is_new = users.list().await?.iter().all(|account| account.name != name);
            let (invitation, secret) = if is_new {
                let role = role
                    .with_context(|| format!("there is no user named {name}; for a new one, give --role"))?;
                users.invite(&by, &name, role).await?
            } else {
                users.invite_again(&by, &name, role).await?
            };
            let link = format!("/invitation?link={secret}");
            let dashboard = settings.public_url().unwrap_or_else(|| format!("http://{}", settings.listen()));
            let text =
                format!("Give this link to {name} alone. It works once, within a week:\n{dashboard}{link}");
            format.print(&json!({ "name": name, "role": invitation.role, "link": link }), text)
        }
        Command::Token(Name { name }) => {
            Ok(writeln!(io::stdout(), "{}", users.new_token(&by, &name).await?)?)
        }
        Command::Revoke(Listed { name, as_seen }) => {
            let revoked = users.expecting(as_seen.seen).revoke_tokens(&by, &name).await?;
            format.print(&json!({ "revoked": revoked }), format!("{} revoked", count(revoked, "token")))
        }
        Command::Password { name, .. } => {
            users.set_password(&by, &name, &read_password()?).await?;
            format.print(&json!({ "name": name }), "the password is set")
        }
        Command::Role { user: Listed { name, as_seen }, role } => {
            users.expecting(as_seen.seen).set_role(&by, &name, role).await?;
            format.print(&json!({ "name": name, "role": role }), format!("{name} has the role {role}"))
        }
        Command::Remove(Listed { name, as_seen }) => {
            users.expecting(as_seen.seen).remove(&by, &name).await?;
            format.print(&json!({ "removed": name }), format!("{name} is removed"))
        }
    }
}
