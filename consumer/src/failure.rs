//! How a handler fails.

use std::{any::Any, error::Error as StdError, fmt, time::Duration};

use evenkeel_store::{
    Cause, Error, explain,
    held::{Fault, Next},
    refuses_commit,
};

/// A handler's failure. `?` turns any error into one that is retried, or parked if the database calls the data bad.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(crate) fault: Fault,
    pub(crate) blame: Blame,
    /// The handler tried to commit, and this is the server's refusal.
    pub(crate) is_refused_commit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    /// The message, whatever else was in the transaction.
    Message,
    /// The message, if it also fails alone.
    Unproven,
    /// Another transaction.
    Contention,
}

impl Failure {
    /// Try again later, as the retry policy says.
    pub fn retry(reason: impl fmt::Display) -> Self {
        Self::asked(reason, Next::Retry)
    }

    /// Try again after this long. It counts as an attempt.
    pub fn retry_after(delay: Duration, reason: impl fmt::Display) -> Self {
        Self::asked(reason, Next::RetryAfter(delay))
    }

    /// Park the message for a person now. Its key waits for their decision.
    pub fn give_up(reason: impl fmt::Display) -> Self {
        Self::asked(reason, Next::Park)
    }

    fn asked(reason: impl fmt::Display, next: Next) -> Self {
        Self {
            fault: Fault { error: reason.to_string(), next },
            blame: Blame::Message,
            is_refused_commit: false,
        }
    }

    pub(crate) fn unproven(reason: impl fmt::Display) -> Self {
        Self { blame: Blame::Unproven, ..Self::retry(reason) }
    }

    pub(crate) fn of_panic(panic: Box<dyn Any + Send>) -> Self {
        let text =
            panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Self::unproven(format_args!("the handler panicked: {}", text.unwrap_or("no message")))
    }

    fn of(error: &(dyn StdError + 'static)) -> Self {
        let causes = || std::iter::successors(Some(error), |error| (*error).source());
        let cause = causes().find_map(|error| {
            error.downcast_ref::<Error>().map(Error::cause).or(error.downcast_ref().map(Cause::of))
        });
        let is_refused_commit = causes().any(|error| {
            let of_driver = match error.downcast_ref() {
                Some(Error::Database(error)) => Some(error),
                _ => error.downcast_ref(),
            };
            of_driver.and_then(sqlx::Error::as_database_error).is_some_and(refuses_commit)
        });
        let next = if cause == Some(Cause::Permanent) { Next::Park } else { Next::Retry };
        let blame = if cause == Some(Cause::Contention) { Blame::Contention } else { Blame::Unproven };
        Self { fault: Fault { error: explain(error), next }, blame, is_refused_commit }
    }
}

impl<E: Into<Box<dyn StdError + Send + Sync>> + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        // Boxing an anyhow error would hide the type of what it holds.
        match (&error as &dyn Any).downcast_ref::<anyhow::Error>() {
            Some(error) => Self::of(&**error),
            None => Self::of(&*error.into()),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.fault.error)
    }
}
