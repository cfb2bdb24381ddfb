//! The users that evenkeel knows itself.

use evenkeel_store::{Database, Error, Executor, Result, Row, Seen, Tx, Value, sql};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use crate::{
    Act, Role, User, password,
    tokens::{Purpose, expect_signed_in},
};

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
    /// The admin who let them in with no second person, and so could have taken the account.
    pub sponsor: Option<String>,
    /// The account's fingerprint, for [`Users::expecting`].
    pub seen: Seen,
}

/// The users in a database. Every change takes the user who makes it, checks their right, and is audited.
#[derive(Clone, Debug)]
pub struct Users {
    pub(crate) database: Database,
    seen: Option<Seen>,
}

impl Users {
    /// Those in this database.
    pub fn new(database: impl Into<Database>) -> Self {
        Self { database: database.into(), seen: None }
    }

    /// Refuses to change a role, remove, invite again or revoke tokens unless the account is still as it was `seen`.
    #[must_use]
    pub fn expecting(self, seen: Option<Seen>) -> Self {
        Self { seen, ..self }
    }

    /// All of them, by name.
    pub async fn list(&self) -> Result<Vec<Account>> {
        accounts(&mut self.database.session().await?, None).await
    }

    /// The account, if there is one. Lock it first.
    pub(crate) async fn as_seen(&self, tx: &mut Tx<'_>, name: &str) -> Result<Option<Account>> {
        let account = accounts(tx, Some(name)).await?.pop();
        if let Some(account) = &account {
            account.seen.check(self.seen, &format!("the user {name}"))?;
        }
        Ok(account)
    }

    /// Adds one at once, which only the [shell](User::shell) may; an admin [invites](Self::invite). Without a
    /// password they can use only API tokens.
    pub async fn add(&self, by: &User, name: &str, role: Role, password: Option<&str>) -> Result<User> {
        if !by.has_database() {
            return Err(Error::Denied("only the command line adds a user at once; invite them".into()));
        }
        let user = User::new(name, role)?;
        let hash = match password {
            Some(password) => Some(password::hash(password).await?),
            None => None,
        };
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        lock_all(&mut tx).await?;
        insert(&mut tx, by, &user, hash).await?;
        tx.commit().await?;
        Ok(user)
    }

    /// Removes one, with their tokens, sessions and invitations. What they approved stays approved.
    pub async fn remove(&self, by: &User, name: &str) -> Result<()> {
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let account = self.lock_other(&mut tx, by, name).await?;
        remember_approver(&mut tx, &account).await?;
        end_access(&mut tx, &account.name).await?;
        sql("DELETE FROM evenkeel_users WHERE name = $1").bind(&account.name).execute(&mut tx).await?;
        act(by, "user.remove", &account.name).before(account.state()).record(&mut tx).await?;
        tx.commit().await
    }

    /// Gives one another role, which their tokens and sessions have at once. Only the [shell](User::shell) may raise
    /// one in this way; an admin [invites them again](Self::invite_again).
    pub async fn set_role(&self, by: &User, name: &str, role: Role) -> Result<()> {
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let account = self.lock_other(&mut tx, by, name).await?;
        let name = &account.name;
        if role > account.role && !by.has_database() {
            return Err(Error::Denied(format!(
                "raising a role takes an invitation: invite {name} again, as {role}"
            )));
        }
        if let Some(sponsor) = account.sponsor.as_ref().filter(|_| role > account.role) {
            return Err(Error::Conflict(format!(
                "{sponsor} alone let {name} in, and so may hold the account; raise its role with \
                 `evenkeel users invite {name} --role {role}`"
            )));
        }
        if role < Role::Approver {
            remember_approver(&mut tx, &account).await?;
        }
        end_invitations(&mut tx, name).await?;
        let update = sql("UPDATE evenkeel_users SET role = $2 WHERE name = $1");
        update.bind(name).bind(role).execute(&mut tx).await?;
        act(by, "user.role", name)
            .before(account.state())
            .after(json!({ "role": role }))
            .record(&mut tx)
            .await?;
        tx.commit().await
    }

    /// Sets one's own password or, as the [shell](User::shell), anyone's. It ends that user's sessions.
    pub async fn set_password(&self, by: &User, name: &str, password: &str) -> Result<()> {
        oneself_or_shell(by, name)?;
        let hash = password::hash(password).await?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let user = lock(&mut tx, name).await?;
        expect_signed_in(&mut tx, by).await?;
        let update = sql("UPDATE evenkeel_users SET password_hash = $2 WHERE name = $1");
        update.bind(user.name()).bind(hash).execute(&mut tx).await?;
        let sessions = sql("DELETE FROM evenkeel_tokens WHERE user_name = $1 AND purpose <> $2");
        sessions.bind(user.name()).bind(Purpose::Api).execute(&mut tx).await?;
        act(by, "user.password", user.name()).record(&mut tx).await?;
        tx.commit().await
    }

    /// The account of someone else, which the admin `by` is about to change.
    async fn lock_other(&self, tx: &mut Tx<'_>, by: &User, name: &str) -> Result<Account> {
        not_oneself(by, name)?;
        lock_all(tx).await?;
        expect_signed_in(tx, by).await?;
        let name = User::spelled(name)?;
        self.as_seen(tx, &name).await?.ok_or_else(|| no_user(&name))
    }
}

impl Account {
    fn read(row: &Row) -> Result<Self> {
        let name: String = row.get(0)?;
        let role: Role = row.get(1)?;
        let created_at: Timestamp = row.get(2)?;
        let tokens: i64 = row.get(3)?;
        let seen = Seen::of(&format!("{name} {role} {created_at} {tokens}"));
        Ok(Self { name, role, created_at, tokens, sponsor: row.get(4)?, seen })
    }

    /// What the audit log keeps of it.
    fn state(&self) -> serde_json::Value {
        json!({ "name": self.name, "role": self.role })
    }
}

async fn accounts(on: &mut impl Executor, name: Option<&str>) -> Result<Vec<Account>> {
    let select = sql("SELECT name, role, created_at,
                             (SELECT count(*) FROM evenkeel_tokens t WHERE t.user_name = u.name AND purpose = $1),
                             (SELECT sponsor FROM evenkeel_sponsors s WHERE s.name = u.name)
                      FROM evenkeel_users u WHERE TRUE");
    let rows = select.bind(Purpose::Api).and("name = ?", name).push("ORDER BY name").rows(on).await?;
    rows.iter().map(Account::read).collect()
}

/// The names of those who may approve.
pub(crate) async fn approvers(on: &mut impl Executor) -> Result<Vec<String>> {
    let roles = Value::list([Role::Approver, Role::Admin]);
    sql("SELECT name FROM evenkeel_users WHERE role = ANY($1)").bind(roles).column(on).await
}

/// Notes that there has been a second person, before one of two stops being an approver.
async fn remember_approver(tx: &mut Tx<'_>, account: &Account) -> Result<()> {
    if account.role >= Role::Approver && approvers(tx).await?.len() > 1 {
        let remember = sql("INSERT {ignore} INTO evenkeel_former_approvers (name) VALUES ($1) {if absent}");
        remember.bind(&account.name).execute(tx).await?;
    }
    Ok(())
}

/// Ends all that the present holder of an account has, apart from its password.
pub(crate) async fn end_access(tx: &mut Tx<'_>, name: &str) -> Result<()> {
    sql("DELETE FROM evenkeel_tokens WHERE user_name = $1").bind(name).execute(tx).await?;
    sql("DELETE FROM evenkeel_sponsors WHERE name = $1").bind(name).execute(tx).await?;
    end_invitations(tx, name).await
}

/// An invitation rests on the accounts of the three people in it being as they were.
async fn end_invitations(tx: &mut Tx<'_>, name: &str) -> Result<()> {
    let theirs =
        sql("DELETE FROM evenkeel_invitations WHERE name = $1 OR invited_by = $1 OR confirmed_by = $1");
    theirs.bind(name).execute(tx).await.map(drop)
}

pub(crate) async fn insert(tx: &mut Tx<'_>, by: &User, user: &User, hash: Option<String>) -> Result<()> {
    let add = sql("INSERT {ignore} INTO evenkeel_users (name, role, password_hash, created_at)
                   VALUES ($1, $2, $3, {now}) {if absent}");
    if add.bind(user.name()).bind(user.role()).bind(hash).execute(tx).await? == 0 {
        return Err(Error::Conflict(format!("there is a user named {} already", user.name())));
    }
    end_invitations(tx, user.name()).await?;
    // A link for the first admin must not come back to life if all users are removed.
    sql("DELETE FROM evenkeel_tokens WHERE purpose = $1").bind(Purpose::Setup).execute(tx).await?;
    act(by, "user.add", user.name()).after(json!(user)).record(tx).await
}

/// The user, who then cannot be removed until the transaction ends.
pub(crate) async fn lock(tx: &mut Tx<'_>, name: &str) -> Result<User> {
    let name = User::spelled(name)?;
    let row =
        sql("SELECT role FROM evenkeel_users WHERE name = $1 {for update}").bind(&name).optional(tx).await?;
    User::new(&name, row.ok_or_else(|| no_user(&name))?.get(0)?)
}

/// Makes changes of who may do what take turns, since each depends on who else there is.
pub(crate) async fn lock_all(tx: &mut Tx<'_>) -> Result<()> {
    sql("SELECT name FROM evenkeel_users ORDER BY name {for update}").rows(tx).await.map(drop)
}

pub(crate) fn no_user(name: &str) -> Error {
    Error::Missing(format!("there is no user named {name}"))
}

pub(crate) fn act<'a>(by: &'a User, action: &'a str, name: &str) -> Act<'a> {
    Act::new(by, action, format!("user {name}"))
}

pub(crate) fn oneself_or_admin(by: &User, name: &str) -> Result<()> {
    if User::spelled(name)? == by.name() { Ok(()) } else { by.require(Role::Admin) }
}

pub(crate) fn oneself_or_shell(by: &User, name: &str) -> Result<()> {
    if by.has_database() || User::spelled(name)? == by.name() {
        return Ok(());
    }
    Err(Error::Denied("people set their own passwords and make their own tokens".into()))
}

/// So that the last admin cannot lock everyone out.
pub(crate) fn not_oneself(by: &User, name: &str) -> Result<()> {
    by.require(Role::Admin)?;
    if User::spelled(name)? == by.name() {
        return Err(Error::Conflict(
            "you cannot remove or invite yourself, or change your own role; ask another admin".into(),
        ));
    }
    Ok(())
}
