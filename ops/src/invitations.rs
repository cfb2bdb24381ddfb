//! Invitations: the one way in which an admin adds a user, raises a role or resets a sign-in.
//!
//! Approvals are counted by name, so nobody may come by a second name that can decide about money.
//!
//! - Nothing changes until an invitation is accepted. The account then gets its role and a new password, and whoever
//!   held it before loses every way in.
//! - Above the role `viewer`, accepting takes two secrets: the link, which only the inviter gets, and a code, which only
//!   the second person gets. Neither of them can take the account alone.
//! - The first admin needs no second person until there has been one. That is asked when the invitation is accepted,
//!   so invitations made in advance gain nothing.

use std::time::Duration;

use evenkeel_store::{Error, Executor, Result, Sql, Tx, sql};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use crate::{
    Role, User, Users, password, secret,
    sign_in::{spent_link, start_session},
    tokens::{digest, expect_signed_in, new_secret},
    users::{act, approvers, end_access, insert, lock_all, no_user, not_oneself},
};

const TERM: Duration = Duration::from_secs(7 * 86_400);

/// The offer of an account to whoever has its secrets. What it offers never changes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Invitation {
    /// Its number.
    pub id: i64,
    /// The account's name.
    pub name: String,
    /// The role that the account gets.
    pub role: Role,
    /// The role that the account has now, if it exists.
    pub present_role: Option<Role>,
    /// Who was given the link.
    pub invited_by: String,
    /// Who was given the code. On the command line the inviter confirms, and there is no code.
    pub confirmed_by: Option<String>,
    /// Whether accepting it takes a second person's code.
    pub needs_code: bool,
    /// When it lapses.
    pub expires_at: Timestamp,
    #[serde(skip)]
    code_digest: Option<String>,
}

impl Users {
    /// The invitations that are open, oldest first.
    pub async fn invitations(&self) -> Result<Vec<Invitation>> {
        read(&mut self.database.session().await?, open()).await
    }

    /// The invitation whose link has this secret.
    pub async fn invitation(&self, link: &str) -> Result<Invitation> {
        by_link(&mut self.database.session().await?, link).await
    }

    /// Invites a new user. Gives the invitation and the secret of its link, which cannot be shown again.
    pub async fn invite(&self, by: &User, name: &str, role: Role) -> Result<(Invitation, String)> {
        self.offer(by, name, |present| match present {
            None => Ok(role),
            Some(_) => Err(Error::Conflict(format!("there is a user named {name} already"))),
        })
        .await
    }

    /// Like [`invite`](Self::invite), for a user who exists: to reset their sign-in, and with `role` to raise that too.
    pub async fn invite_again(
        &self,
        by: &User,
        name: &str,
        role: Option<Role>,
    ) -> Result<(Invitation, String)> {
        self.offer(by, name, |present| match present {
            None => Err(no_user(name)),
            Some(present) if role.is_some_and(|role| role < present) => Err(Error::Conflict(format!(
                "{name} has the role {present}, and an invitation lowers no role; change the role first"
            ))),
            Some(present) => Ok(role.unwrap_or(present)),
        })
        .await
    }

    /// `role` gives the role to offer, from the one that the account has.
    async fn offer(
        &self,
        by: &User,
        name: &str,
        role: impl FnOnce(Option<Role>) -> Result<Role>,
    ) -> Result<(Invitation, String)> {
        let name = User::spelled(name)?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        lock_all(&mut tx).await?;
        if !by.has_database() {
            not_oneself(by, &name)?;
            expect_approver(&mut tx, by).await?;
        }
        let present = self.as_seen(&mut tx, &name).await?.map(|account| account.role);
        let user = User::new(&name, role(present)?)?;
        let replaced = sql("DELETE FROM evenkeel_invitations WHERE name = $1 OR expires_at <= {now}");
        replaced.bind(&name).execute(&mut tx).await?;
        let link = new_secret()?;
        sql(
            "INSERT INTO evenkeel_invitations (name, role, link_digest, invited_by, confirmed_by, expires_at)
             VALUES ($1, $2, $3, $4, $5, {now + $6})",
        )
        .bind(&name)
        .bind(user.role())
        .bind(digest(&link))
        .bind(by.name())
        .bind(by.has_database().then(|| by.name()))
        .bind(TERM)
        .execute(&mut tx)
        .await?;
        let invitation = by_link(&mut tx, &link).await?;
        act(by, "user.invite", &name).after(json!(invitation)).record(&mut tx).await?;
        tx.commit().await?;
        Ok((invitation, link))
    }

    /// Agrees to an invitation as its second person, and gives the code that the invited person needs. The same second
    /// person may ask again, which ends the earlier code.
    pub async fn confirm_invitation(&self, by: &User, id: i64) -> Result<(Invitation, String)> {
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        lock_all(&mut tx).await?;
        expect_approver(&mut tx, by).await?;
        let invitation = by_id(&mut tx, id).await?;
        if invitation.invited_by == by.name() {
            return Err(Error::Denied("you made this invitation, so someone else must confirm it".into()));
        }
        if !invitation.needs_code {
            return Err(Error::Conflict("this invitation needs no second person".into()));
        }
        if let Some(other) = invitation.confirmed_by.filter(|name| name != by.name()) {
            return Err(Error::Conflict(format!("{other} has confirmed this invitation already")));
        }
        let code = new_code()?;
        let confirm =
            sql("UPDATE evenkeel_invitations SET confirmed_by = $2, code_digest = $3 WHERE id = $1");
        confirm.bind(id).bind(by.name()).bind(code_digest(&code)).execute(&mut tx).await?;
        let invitation = by_id(&mut tx, id).await?;
        act(by, "user.confirm", &invitation.name).after(json!(invitation)).record(&mut tx).await?;
        tx.commit().await?;
        Ok((invitation, code))
    }

    /// Ends an invitation. The account, if there is one, stays as it is.
    pub async fn cancel_invitation(&self, by: &User, id: i64) -> Result<()> {
        by.require(Role::Approver)?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        lock_all(&mut tx).await?;
        let invitation = by_id(&mut tx, id).await?;
        sql("DELETE FROM evenkeel_invitations WHERE id = $1").bind(id).execute(&mut tx).await?;
        act(by, "user.uninvite", &invitation.name).before(json!(invitation)).record(&mut tx).await?;
        tx.commit().await
    }

    /// Spends an invitation: gives its account this password, and starts a session that lasts for `term`.
    pub async fn accept(&self, link: &str, code: &str, password: &str, term: Duration) -> Result<String> {
        // Hashing is slow on purpose, so a stranger does not get that far.
        self.invitation(link).await?.check(code)?;
        let hash = password::hash(password).await?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        lock_all(&mut tx).await?;
        let invitation = by_link(&mut tx, link).await?;
        invitation.check(code)?;

        let user = User::new(&invitation.name, invitation.role)?;
        let sponsor = invitation.sponsor(&mut tx).await?;
        end_access(&mut tx, user.name()).await?;
        if let Some(sponsor) = sponsor {
            let mark = sql("INSERT INTO evenkeel_sponsors (name, sponsor) VALUES ($1, $2)");
            mark.bind(user.name()).bind(sponsor).execute(&mut tx).await?;
        }
        if invitation.present_role.is_some() {
            let update = sql("UPDATE evenkeel_users SET role = $2, password_hash = $3 WHERE name = $1");
            update.bind(user.name()).bind(user.role()).bind(hash).execute(&mut tx).await?;
        } else {
            insert(&mut tx, &user, &user, Some(hash)).await?;
        }
        act(&user, "user.accept", user.name()).after(json!(invitation)).record(&mut tx).await?;
        let token = start_session(&mut tx, &user, term).await?;
        tx.commit().await?;
        Ok(token)
    }
}

impl Invitation {
    /// The one person on whose word the account would rest. Two accounts that may be one person's are no two people.
    async fn sponsor(&self, tx: &mut Tx<'_>) -> Result<Option<String>> {
        let inviter = possible_holder(tx, &self.invited_by).await?;
        let is_alone = match &self.confirmed_by {
            None => true,
            Some(second) => self.code_digest.is_some() && possible_holder(tx, second).await? == inviter,
        };
        Ok(is_alone.then_some(inviter))
    }

    fn check(&self, code: &str) -> Result<()> {
        if !self.needs_code || self.code_digest == Some(code_digest(code)) {
            return Ok(());
        }
        Err(Error::Denied(match &self.confirmed_by {
            Some(second) => format!("that is not the code; {second} has it"),
            None => "a second person must first confirm this invitation, and give you its code".into(),
        }))
    }
}

/// 80 random bits, few enough to read out over the phone.
fn new_code() -> Result<String> {
    let digits = secret()?;
    Ok([0, 4, 8, 12, 16].map(|start| &digits[start..start + 4]).join("-"))
}

fn code_digest(code: &str) -> String {
    digest(&code.to_lowercase().replace(|it: char| !it.is_alphanumeric(), ""))
}

/// A name from a service's own login does not count, since the same person may have another one here.
async fn expect_approver(tx: &mut Tx<'_>, by: &User) -> Result<()> {
    by.require(Role::Approver)?;
    expect_signed_in(tx, by).await?;
    if approvers(tx).await?.iter().any(|name| name == by.name()) {
        return Ok(());
    }
    Err(Error::Denied(format!("{} is not an approver or an admin among evenkeel's own users", by.name())))
}

fn open<'a>() -> Sql<'a> {
    sql("SELECT id, i.name, i.role, u.role, invited_by, confirmed_by, expires_at, code_digest
         FROM evenkeel_invitations i LEFT JOIN evenkeel_users u ON u.name = i.name
         WHERE expires_at > {now}")
}

async fn read(on: &mut impl Executor, select: Sql<'_>) -> Result<Vec<Invitation>> {
    let has_been_second =
        sql("SELECT 1 FROM evenkeel_former_approvers LIMIT 1").optional(on).await?.is_some();
    let approvers = approvers(on).await?;
    let mut invitations = Vec::new();
    for row in select.push("ORDER BY id").rows(on).await? {
        let role: Role = row.get(2)?;
        let invited_by: String = row.get(4)?;
        let confirmed_by: Option<String> = row.get(5)?;
        let code_digest: Option<String> = row.get(7)?;
        let is_alone = !has_been_second && approvers == [invited_by.as_str()];
        let awaits_second = confirmed_by.is_none() && role > Role::Viewer && !is_alone;
        invitations.push(Invitation {
            id: row.get(0)?,
            name: row.get(1)?,
            role,
            present_role: row.get(3)?,
            invited_by,
            confirmed_by,
            needs_code: awaits_second || code_digest.is_some(),
            expires_at: row.get(6)?,
            code_digest,
        });
    }
    Ok(invitations)
}

async fn by_link(on: &mut impl Executor, link: &str) -> Result<Invitation> {
    read(on, open().and("link_digest = ?", Some(digest(link)))).await?.pop().ok_or_else(spent_link)
}

async fn by_id(on: &mut impl Executor, id: i64) -> Result<Invitation> {
    read(on, open().and("id = ?", Some(id))).await?.pop().ok_or_else(|| {
        Error::Missing(format!(
            "there is no invitation {id}: it was accepted, replaced or cancelled, or has expired"
        ))
    })
}

/// An account's sponsor, or else its own name.
async fn possible_holder(tx: &mut Tx<'_>, name: &str) -> Result<String> {
    let sponsor =
        sql("SELECT sponsor FROM evenkeel_sponsors WHERE name = $1").bind(name).column(tx).await?.pop();
    Ok(sponsor.unwrap_or_else(|| name.into()))
}
