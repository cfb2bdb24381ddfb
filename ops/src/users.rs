//! The users that evenkeel knows itself.

use evenkeel_store::{Database, Error, Result, Tx, sql};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use crate::{Act, Role, User, password, tokens::Purpose};

/// A user as the list shows them.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Account {
    /// The name.
    pub name: String,
    /// The role.
    pub role: Role,
    /// When they were added.
    pub created_at: Timestamp,
    /// How many API tokens they have.
    pub tokens: i64,
}

/// The users in a database. Every change takes the user who makes it, checks their right, and is audited.
#[derive(Clone, Debug)]
pub struct Users {
    pub(crate) database: Database,
}

impl Users {
    /// Those in this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into() }
    }

    /// All of them, by name.
    pub async fn list(&self) -> Result<Vec<Account>> {
        let all = sql("SELECT name, role, created_at,
                              (SELECT count(*) FROM evenkeel_tokens t WHERE t.user_name = u.name AND purpose = $1)
                       FROM evenkeel_users u ORDER BY name");
        let rows = all.bind(Purpose::Api).rows(&mut self.database.session().await?).await?;
        rows.iter()
            .map(|row| {
                Ok(Account {
                    name: row.get(0)?,
                    role: row.get(1)?,
                    created_at: row.get(2)?,
                    tokens: row.get(3)?,
                })
            })
            .collect()
    }

    /// Adds one. Without a password they can use only API tokens.
    pub async fn add(&self, by: &User, name: &str, role: Role, password: Option<&str>) -> Result<User> {
        by.require(Role::Admin)?;
        let user = User::new(name, role)?;
        let hash = match password {
            Some(password) => Some(password::hash(password).await?),
            None => None,
        };
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        insert(&mut tx, by, &user, hash).await?;
        tx.commit().await?;
        Ok(user)
    }

    /// Removes one, with their tokens and sessions. What they approved stays approved.
    pub async fn remove(&self, by: &User, name: &str) -> Result<()> {
        not_oneself(by, name)?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let user = lock(&mut tx, name).await?;
        sql("DELETE FROM evenkeel_tokens WHERE user_name = $1").bind(user.name()).execute(&mut tx).await?;
        sql("DELETE FROM evenkeel_users WHERE name = $1").bind(user.name()).execute(&mut tx).await?;
        act(by, "user.remove", &user).before(json!(user)).record(&mut tx).await?;
        tx.commit().await
    }

    /// Gives one another role, which their tokens and sessions have at once.
    pub async fn set_role(&self, by: &User, name: &str, role: Role) -> Result<()> {
        not_oneself(by, name)?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let user = lock(&mut tx, name).await?;
        sql("UPDATE evenkeel_users SET role = $2 WHERE name = $1")
            .bind(user.name())
            .bind(role)
            .execute(&mut tx)
            .await?;
        act(by, "user.role", &user)
            .before(json!(user))
            .after(json!({ "role": role }))
            .record(&mut tx)
            .await?;
        tx.commit().await
    }

    /// Sets a password, and ends that user's sessions.
    pub async fn set_password(&self, by: &User, name: &str, password: &str) -> Result<()> {
        oneself_or_admin(by, name)?;
        let hash = password::hash(password).await?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let user = lock(&mut tx, name).await?;
        let update = sql("UPDATE evenkeel_users SET password_hash = $2 WHERE name = $1");
        update.bind(user.name()).bind(hash).execute(&mut tx).await?;
        let sessions = sql("DELETE FROM evenkeel_tokens WHERE user_name = $1 AND purpose <> $2");
        sessions.bind(user.name()).bind(Purpose::Api).execute(&mut tx).await?;
        act(by, "user.password", &user).record(&mut tx).await?;
        tx.commit().await
    }
}

pub(crate) async fn insert(tx: &mut Tx<'_>, by: &User, user: &User, hash: Option<String>) -> Result<()> {
    let add = sql("INSERT {ignore} INTO evenkeel_users (name, role, password_hash, created_at)
                   VALUES ($1, $2, $3, {now}) {if absent}");
    if add.bind(user.name()).bind(user.role()).bind(hash).execute(tx).await? == 0 {
        return Err(Error::Conflict(format!("there is a user named {} already", user.name())));
    }
    act(by, "user.add", user).after(json!(user)).record(tx).await
}

/// The user, who then cannot be removed until the transaction ends.
pub(crate) async fn lock(tx: &mut Tx<'_>, name: &str) -> Result<User> {
    let name = User::spelled(name)?;
    let row =
        sql("SELECT role FROM evenkeel_users WHERE name = $1 {for update}").bind(&name).optional(tx).await?;
    User::new(&name, row.ok_or_else(|| Error::Missing(format!("there is no user named {name}")))?.get(0)?)
}

pub(crate) fn act<'a>(by: &'a User, action: &'a str, user: &User) -> Act<'a> {
    Act::new(by, action, format!("user {}", user.name()))
}

pub(crate) fn oneself_or_admin(by: &User, name: &str) -> Result<()> {
    if User::spelled(name).is_ok_and(|name| name == by.name()) { Ok(()) } else { by.require(Role::Admin) }
}

/// So that the last admin cannot lock everyone out.
fn not_oneself(by: &User, name: &str) -> Result<()> {
    by.require(Role::Admin)?;
    if User::spelled(name)? == by.name() {
        return Err(Error::Conflict(
            "you cannot remove yourself or change your own role; ask another admin".into(),
        ));
    }
    Ok(())
}
