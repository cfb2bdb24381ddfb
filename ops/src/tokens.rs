//! What proves who someone is: API tokens, browser sessions and one-time links. Only their digests are stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use evenkeel_store::{Error, Executor, Result, Value, named, sql};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{
    User, Users,
    user::Proof,
    users::{act, lock, oneself_or_admin, oneself_or_shell},
};

named! {
    pub(crate) enum Purpose {
        Api = "api",
        Session = "session",
        Link = "link",
        Setup = "setup",
    }
}

pub(crate) const LINK_TERM: Duration = Duration::from_secs(3600);

/// 256 random bits, in hexadecimal.
pub fn secret() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::Unavailable(format!("the system gives no randomness: {error}")))?;
    Ok(hex::encode(bytes))
}

/// The prefix lets a scanner recognise one that has leaked.
pub(crate) fn new_secret() -> Result<String> {
    Ok(format!("ek_{}", secret()?))
}

pub(crate) fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

pub(crate) async fn issue(
    on: &mut impl Executor,
    purpose: Purpose,
    user: Option<&str>,
    term: Option<Duration>,
) -> Result<String> {
    sql("DELETE FROM evenkeel_tokens WHERE expires_at <= {now}").execute(on).await?;
    let token = new_secret()?;
    let add = sql("INSERT INTO evenkeel_tokens (digest, purpose, user_name, created_at, expires_at)
                   VALUES ($1, $2, $3, {now}, {now + $4})");
    add.bind(digest(&token)).bind(purpose).bind(user).bind(term).execute(on).await?;
    Ok(token)
}

/// Asks again, under the user's lock, whether the session or token of a request is still good. A request that was let in
/// just before its account changed hands could otherwise leave the former holder a way back.
pub(crate) async fn expect_signed_in(on: &mut impl Executor, by: &User) -> Result<()> {
    let Proof::Token(digest) = &by.proof else { return Ok(()) };
    let same = sql("SELECT 1 FROM evenkeel_tokens t JOIN evenkeel_users u ON u.name = t.user_name
                    WHERE digest = $1 AND role = $2");
    let found = same.bind(digest).bind(by.role()).optional(on).await?;
    found.map(drop).ok_or_else(|| Error::Denied("your account has just been changed; sign in again".into()))
}

impl Users {
    /// A new API token for oneself or, as the [shell](User::shell), for anyone. It cannot be shown again.
    pub async fn new_token(&self, by: &User, name: &str) -> Result<String> {
        self.grant(by, name, Purpose::Api, None).await
    }

    /// The secret of a link that signs a user in once, within an hour. It takes the same right as a token.
    pub async fn new_link(&self, by: &User, name: &str) -> Result<String> {
        self.grant(by, name, Purpose::Link, Some(LINK_TERM)).await
    }

    async fn grant(&self, by: &User, name: &str, purpose: Purpose, term: Option<Duration>) -> Result<String> {
        oneself_or_shell(by, name)?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let user = lock(&mut tx, name).await?;
        expect_signed_in(&mut tx, by).await?;
        let token = issue(&mut tx, purpose, Some(user.name()), term).await?;
        act(by, "user.token", user.name()).after(json!({ "purpose": purpose })).record(&mut tx).await?;
        tx.commit().await?;
        Ok(token)
    }

    /// Ends all of a user's API tokens, and counts them.
    pub async fn revoke_tokens(&self, by: &User, name: &str) -> Result<u64> {
        oneself_or_admin(by, name)?;
        let mut session = self.database.session().await?;
        let mut tx = session.begin().await?;
        let user = lock(&mut tx, name).await?;
        self.as_seen(&mut tx, user.name()).await?;
        let remove = sql("DELETE FROM evenkeel_tokens WHERE user_name = $1 AND purpose = $2");
        let revoked = remove.bind(user.name()).bind(Purpose::Api).execute(&mut tx).await?;
        act(by, "user.revoke", user.name()).before(json!({ "tokens": revoked })).record(&mut tx).await?;
        tx.commit().await?;
        Ok(revoked)
    }

    /// The owner of an API token.
    pub async fn by_token(&self, token: &str) -> Result<Option<User>> {
        self.owner(Purpose::Api, token).await
    }

    /// The owner of each of these API tokens, of which there must be some.
    pub async fn by_tokens(&self, tokens: &[impl AsRef<str> + Sync]) -> Result<Vec<Option<User>>> {
        self.owners(Purpose::Api, tokens).await
    }

    /// The owner of a session.
    pub async fn by_session(&self, session: &str) -> Result<Option<User>> {
        self.owner(Purpose::Session, session).await
    }

    pub(crate) async fn owner(&self, purpose: Purpose, token: &str) -> Result<Option<User>> {
        Ok(self.owners(purpose, &[token]).await?.remove(0))
    }

    async fn owners(&self, purpose: Purpose, tokens: &[impl AsRef<str> + Sync]) -> Result<Vec<Option<User>>> {
        let digests: Vec<_> = tokens.iter().map(|token| digest(token.as_ref().trim())).collect();
        let owners = sql(
            "SELECT digest, u.name, u.role FROM evenkeel_tokens t JOIN evenkeel_users u ON u.name = t.user_name
             WHERE digest = ANY($1) AND purpose = $2 AND (expires_at IS NULL OR expires_at > {now})",
        );
        let owners = owners.bind(Value::list(BTreeSet::from_iter(&digests))).bind(purpose);
        let mut found = BTreeMap::<String, _>::new();
        for row in owners.rows(&mut self.database.session().await?).await? {
            let user = User::new(&row.get::<String>(1)?, row.get(2)?)?;
            found.insert(row.get(0)?, user.proven_by(Proof::Token(row.get(0)?)));
        }
        Ok(digests.iter().map(|digest| found.get(digest).cloned()).collect())
    }
}
