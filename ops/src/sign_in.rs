//! Starting and ending sessions: by password, by a one-time link, and for the first admin.

use std::time::Duration;

use evenkeel_store::{Error, Executor, Result, RetryPolicy, Value, sql};

use crate::{
    Role, User, Users, password,
    tokens::{LINK_TERM, Purpose, digest, issue},
    users::{act, insert, lock},
};

/// Wrong passwords for one name that cost no wait.
const FREE_TRIES: u32 = 5;
/// Short enough that someone who only guesses cannot keep the real user out for long.
const LOCKOUT: RetryPolicy = RetryPolicy {
    max_attempts: u32::MAX,
    first_delay: Duration::from_secs(15),
    max_delay: Duration::from_secs(900),
};

impl Users {
    /// Checks a password, and starts a session that lasts for `term`. Wrong passwords for a name, whether or not
    /// it exists, lead to growing waits, which are an [`Error::Later`].
    pub async fn sign_in(&self, name: &str, password: &str, term: Duration) -> Result<String> {
        let wrong = || Error::Denied("the name or the password is wrong".into());
        let name = User::spelled(name).map_err(|_| wrong())?;
        self.count_try(&name).await?;
        let stored = || sql("SELECT password_hash FROM evenkeel_users WHERE name = $1").bind(&name);
        let hash =
            stored().column::<Option<String>>(&mut self.database.session().await?).await?.pop().flatten();
        if !password::verify(password, hash.clone()).await? {
            return Err(wrong());
        }
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let user = lock(&mut tx, &name).await?;
        // A change of password meanwhile has ended every session, and must end this one too.
        if stored().column::<Option<String>>(&mut tx).await?.pop().flatten() != hash {
            return Err(wrong());
        }
        sql("DELETE FROM evenkeel_throttles WHERE digest = $1").bind(digest(&name)).execute(&mut tx).await?;
        let token = start_session(&mut tx, &user, term).await?;
        tx.commit().await?;
        Ok(token)
    }

    /// Counts a try as a failure before it is checked, so that tries made side by side are all counted.
    async fn count_try(&self, name: &str) -> Result<()> {
        let (mut session, name) = (self.database.session().await?, digest(name));
        let forget = sql("DELETE FROM evenkeel_throttles WHERE locked_until < {now + $1}");
        forget.bind(Value::ago(Duration::from_secs(86_400))).execute(&mut session).await?;
        let first = sql("INSERT {ignore} INTO evenkeel_throttles VALUES ($1, 0, {now}) {if absent}");
        first.bind(&name).execute(&mut session).await?;
        let mut tx = session.begin().await?;
        let free = sql(
            "SELECT failures FROM evenkeel_throttles WHERE digest = $1 AND (failures < $2 OR locked_until <= {now}) {for update}",
        );
        let Some(row) = free.bind(&name).bind(i64::from(FREE_TRIES)).optional(&mut tx).await? else {
            tx.rollback().await?;
            return Err(Error::Later(
                "too many wrong passwords for this name; wait a while and try again".into(),
            ));
        };
        let failures = u32::try_from(row.get::<i64>(0)? + 1).unwrap_or(u32::MAX);
        let wait = failures.checked_sub(FREE_TRIES).map(|over| LOCKOUT.wait(over + 1)).unwrap_or_default();
        let count = sql(
            "UPDATE evenkeel_throttles SET failures = failures + 1, locked_until = {now + $2} WHERE digest = $1",
        );
        count.bind(&name).bind(wait).execute(&mut tx).await?;
        tx.commit().await
    }

    /// Spends a secret from [`new_link`](Self::new_link), and starts a session.
    pub async fn sign_in_by_link(&self, link: &str, term: Duration) -> Result<String> {
        let owner = self.owner(Purpose::Link, link).await?.ok_or_else(spent_link)?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let user = lock(&mut tx, owner.name()).await?;
        if !spend(&mut tx, Purpose::Link, link).await? {
            return Err(spent_link());
        }
        let token = start_session(&mut tx, &user, term).await?;
        tx.commit().await?;
        Ok(token)
    }

    /// Ends a session.
    pub async fn sign_out(&self, session: &str) -> Result<()> {
        let Some(user) = self.by_session(session).await? else { return Ok(()) };
        let mut connection = self.database.session().await?;
        let mut tx = connection.begin().await?;
        if spend(&mut tx, Purpose::Session, session).await? {
            act(&user, "user.sign_out", user.name()).record(&mut tx).await?;
        }
        tx.commit().await
    }

    /// While there is no user, the secret of a link that creates the first admin, within an hour.
    pub async fn setup_link(&self) -> Result<Option<String>> {
        let mut session = self.database.session().await?;
        if any_user(&mut session).await? {
            return Ok(None);
        }
        issue(&mut session, Purpose::Setup, None, Some(LINK_TERM)).await.map(Some)
    }

    /// Spends a secret from [`setup_link`](Self::setup_link): creates the first admin, and starts their session.
    pub async fn set_up(&self, link: &str, name: &str, password: &str, term: Duration) -> Result<String> {
        let links = || sql("SELECT digest FROM evenkeel_tokens WHERE purpose = $1").bind(Purpose::Setup);
        if !links().column(&mut self.database.session().await?).await?.contains(&digest(link)) {
            return Err(spent_link());
        }
        let (user, hash) = (User::new(name, Role::Admin)?, password::hash(password).await?);
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        // Each instance has printed a link of its own. Locking them all lets only one through.
        links().push("ORDER BY digest {for update}").rows(&mut tx).await?;
        if !spend(&mut tx, Purpose::Setup, link).await? || any_user(&mut tx).await? {
            return Err(spent_link());
        }
        insert(&mut tx, &user, &user, Some(hash)).await?;
        let token = start_session(&mut tx, &user, term).await?;
        tx.commit().await?;
        Ok(token)
    }
}

async fn any_user(on: &mut impl Executor) -> Result<bool> {
    Ok(sql("SELECT 1 FROM evenkeel_users LIMIT 1").optional(on).await?.is_some())
}

pub(crate) async fn start_session(on: &mut impl Executor, user: &User, term: Duration) -> Result<String> {
    act(user, "user.sign_in", user.name()).record(on).await?;
    issue(on, Purpose::Session, Some(user.name()), Some(term)).await
}

/// Removes a token, and says whether it was still good.
async fn spend(on: &mut impl Executor, purpose: Purpose, token: &str) -> Result<bool> {
    let remove = sql("DELETE FROM evenkeel_tokens WHERE digest = $1 AND purpose = $2 AND expires_at > {now}");
    Ok(remove.bind(digest(token)).bind(purpose).execute(on).await? == 1)
}

pub(crate) fn spent_link() -> Error {
    Error::Denied("this link has been used or has expired".into())
}
