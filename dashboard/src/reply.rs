//! Refusals, and the headers of every response.

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::Response,
};
use evenkeel_store::{Cause, Error};

/// Why a request was not carried out.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Denied(_) => StatusCode::FORBIDDEN,
            Error::Missing(_) => StatusCode::NOT_FOUND,
            Error::Conflict(_) => StatusCode::CONFLICT,
            Error::Later(_) => StatusCode::TOO_MANY_REQUESTS,
            // These name servers and roles, and may reach someone who has not signed in.
            _ => {
                tracing::warn!("a request failed: {error}");
                return match error.cause() {
                    Cause::Outage | Cause::Contention => Self::new(
                        StatusCode::SERVICE_UNAVAILABLE,
                        "the database is out of reach or busy; try again shortly",
                    ),
                    _ => Self::new(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        "the request failed; the server's log says why",
                    ),
                };
            }
        };
        Self::new(status, error.to_string())
    }
}

pub(crate) async fn harden(mut response: Response) -> Response {
    let policy = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; \
                  form-action 'self'; frame-ancestors 'none'; base-uri 'none'";
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, policy),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
