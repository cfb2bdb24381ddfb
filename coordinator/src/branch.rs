//! What a participant is asked, and what it answers. The names are DTM's, so that its SDKs serve.

use std::{error::Error as StdError, fmt};

use evenkeel_store::{Error, Result, named};

use crate::plan::check_id;

named! {
    /// A kind of transaction.
    pub enum Mode {
        /// Steps with compensations.
        Saga = "saga",
        /// Try, then confirm or cancel.
        Tcc = "tcc",
        /// Two- or three-phase commit.
        Xa = "xa",
        /// A held message.
        Message = "msg",
    }
}

named! {
    /// What a call asks for.
    pub enum Op {
        /// Do a saga's step, or take a message.
        Action = "action",
        /// Undo a saga's step, if it was done.
        Compensate = "compensate",
        /// Reserve.
        Try = "try",
        /// Use what was reserved.
        Confirm = "confirm",
        /// Release what was reserved, if anything.
        Cancel = "cancel",
        /// Commit a prepared transaction.
        Commit = "commit",
        /// Roll back a prepared transaction.
        Rollback = "rollback",
        /// Say for good whether the transaction behind a held message committed.
        Check = "msg",
        /// Say what became of an action or a try.
        Status = "status",
    }
}

/// One call to a participant. With the feature `axum` it is an extractor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Branch {
    /// The transaction's id.
    pub gid: String,
    /// Its kind.
    pub trans_type: Mode,
    /// The step's number, from `01`. A held message's sender is `00`.
    pub branch_id: String,
    /// What is asked.
    pub op: Op,
}

impl Branch {
    pub(crate) const PARAMETERS: [&str; 4] = ["gid", "trans_type", "branch_id", "op"];

    pub(crate) fn new(gid: &str, trans_type: Mode, step: Option<usize>, op: Op) -> Self {
        let branch_id = format!("{:02}", step.map_or(0, |step| step + 1));
        Self { gid: gid.into(), trans_type, branch_id, op }
    }

    /// Reads the query string of a call, for a web framework other than axum.
    pub fn from_query(query: &str) -> Result<Self> {
        let [gid, trans_type, branch_id, op] = Self::PARAMETERS.map(|name| {
            let mut pairs = url::form_urlencoded::parse(query.as_bytes());
            let value = pairs.find_map(|(key, value)| (key == name).then(|| value.into_owned()));
            value.ok_or_else(|| Error::Invalid(format!("the query parameter `{name}` is missing")))
        });
        let branch =
            Self { gid: gid?, trans_type: trans_type?.parse()?, branch_id: branch_id?, op: op?.parse()? };
        branch.check().map(|()| branch)
    }

    /// MySQL would cut a longer key short, or ignore a space at its end, and so take two branches for one.
    pub(crate) fn check(&self) -> Result<()> {
        check_id(&self.gid)?;
        if (1..=64).contains(&self.branch_id.len()) && self.branch_id.bytes().all(|it| it.is_ascii_graphic())
        {
            return Ok(());
        }
        Err(Error::Invalid("`branch_id` must be 1 to 64 visible ASCII characters".into()))
    }
}

/// A participant's answer. With the feature `axum` it is a response: 200, 409, 425 or 500.
pub type Outcome = Result<(), Failure>;

/// Any answer but "done". `?` turns an error into [`Unknown`](Self::Unknown).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// It was not done. This aborts a transaction that is not decided yet.
    Refused(String),
    /// It is under way: ask again. This uses up no attempt.
    NotYet,
    /// It may or may not have been done, so it is asked for again.
    Unknown(String),
}

impl Failure {
    /// A refusal, with a reason for the timeline.
    pub fn refused(reason: impl ToString) -> Self {
        Self::Refused(reason.to_string())
    }
}

impl<E: Into<Box<dyn StdError + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Unknown(error.into().to_string())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(text) | Self::Unknown(text) => f.write_str(text),
            Self::NotYet => f.write_str("not yet"),
        }
    }
}

#[cfg(feature = "axum")]
mod extractor {
    use axum::{
        extract::FromRequestParts,
        http::{StatusCode, request::Parts},
        response::{IntoResponse, Response},
    };

    use super::{Branch, Failure};

    impl<S: Sync> FromRequestParts<S> for Branch {
        type Rejection = (StatusCode, String);

        async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
            Self::from_query(parts.uri.query().unwrap_or_default())
                .map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
        }
    }

    impl IntoResponse for Failure {
        fn into_response(self) -> Response {
            let status = match self {
                Self::Refused(_) => StatusCode::CONFLICT,
                Self::NotYet => StatusCode::TOO_EARLY,
                Self::Unknown(_) => StatusCode::INTERNAL_SERVER_ERROR,
            };
            (status, self.to_string()).into_response()
        }
    }
}
