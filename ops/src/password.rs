//! Passwords, under Argon2id.

use argon2::{
    Argon2,
    password_hash::{PasswordHasher, PasswordVerifier, phc::PasswordHash},
};
use evenkeel_store::{Error, Result};
use tokio::sync::Semaphore;

const SHORTEST: usize = 8;
const LONGEST: usize = 1024;

/// Each hash takes 19 MB and a core, so a flood of attempts must queue.
static HASHING: Semaphore = Semaphore::const_new(2);

pub(crate) async fn hash(password: &str) -> Result<String> {
    if !(SHORTEST..=LONGEST).contains(&password.chars().count()) {
        return Err(Error::Invalid(format!("a password has {SHORTEST} to {LONGEST} characters")));
    }
    let password = password.to_owned();
    let hashed =
        aside(move || Argon2::default().hash_password(password.as_bytes()).map(|hash| hash.to_string()));
    hashed.await?.map_err(|error| Error::Unavailable(format!("cannot hash the password: {error}")))
}

/// Takes as long without a hash as with one, so that the time does not tell which names exist.
pub(crate) async fn verify(password: &str, hash: Option<String>) -> Result<bool> {
    let password = password.to_owned();
    aside(move || match hash.as_deref().map(PasswordHash::new) {
        Some(Ok(hash)) => Argon2::default().verify_password(password.as_bytes(), &hash).is_ok(),
        _ => {
            _ = std::hint::black_box(Argon2::default().hash_password(password.as_bytes()));
            false
        }
    })
    .await
}

async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let turn = HASHING.acquire().await;
    let done = tokio::task::spawn_blocking(move || (work(), turn).0).await;
    done.map_err(|error| Error::Unavailable(format!("cannot hash the password: {error}")))
}
