//! Signing in and out, accepting an invitation, and creating the first admin. These alone need no user.

use axum::{
    Router,
    extract::{Request, State},
    http::{Method, StatusCode},
    response::Response,
    routing::{get, post},
};
use evenkeel_store::{Error, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::visit::{SESSION, Visit, take};
use crate::{Dashboard, operation::read_body, param, reply::Refusal};

/// Checking a password is slow on purpose, so only a few wait for it, and apart from signed-in users' requests.
static CHECKS: Semaphore = Semaphore::const_new(6);

/// A way to a session.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Entrance {
    SignIn,
    Setup,
    Invitation,
}

impl Entrance {
    fn template(self) -> &'static str {
        match self {
            Self::SignIn => "sign_in.html",
            Self::Setup => "setup.html",
            Self::Invitation => "accept.html",
        }
    }
}

pub(super) fn router() -> Router<Dashboard> {
    let form = |entrance| {
        let handle = move |State(dashboard), request| enter(entrance, dashboard, request);
        get(handle).post(handle)
    };
    Router::new()
        .route("/sign-in", form(Entrance::SignIn))
        .route("/setup", form(Entrance::Setup))
        .route("/invitation", form(Entrance::Invitation))
        .route("/sign-out", post(sign_out))
}

/// Sends someone who is not signed in to do that, and then back.
pub(super) fn first(visit: Visit) -> Response {
    let returns = visit.parts.method == Method::GET && visit.here() != "/";
    let next = if returns {
        format!("?next={}", utf8_percent_encode(visit.here(), NON_ALPHANUMERIC))
    } else {
        String::new()
    };
    visit.redirect(&format!("/sign-in{next}"))
}

async fn enter(entrance: Entrance, dashboard: Dashboard, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    let mut visit = Visit::new(dashboard, parts).await;
    let posted = visit.parts.method == Method::POST;
    let fields = match posted {
        true => read_body(body).await.and_then(|body| visit.form(&body)),
        false => Ok(param::urlencoded(visit.parts.uri.query().unwrap_or_default().as_bytes())),
    };
    let mut fields = match fields {
        Ok(fields) => fields,
        Err(refusal) => return visit.refuse(refusal),
    };
    let [name, password, link, code, next] = ["name", "password", "link", "code", "next"]
        .map(|field| take(&mut fields, field).unwrap_or_default());

    let (users, term) = (visit.dashboard.users(), visit.dashboard.session);
    let invitation = match entrance {
        Entrance::Invitation => users.invitation(&link).await.map(Some),
        _ => Ok(None),
    };
    let invitation = match invitation {
        Ok(invitation) => invitation,
        Err(error) => return visit.refuse(error.into()),
    };
    let session = async {
        if !posted && (entrance != Entrance::SignIn || link.is_empty()) {
            return Ok(None);
        }
        let _turn = CHECKS
            .try_acquire()
            .map_err(|_| Error::Later("too many are signing in at once; try again".into()))?;
        let session: Result<String> = match entrance {
            Entrance::SignIn if posted => users.sign_in(&name, &password, term).await,
            Entrance::SignIn => users.sign_in_by_link(&link, term).await,
            Entrance::Setup => users.set_up(&link, &name, &password, term).await,
            Entrance::Invitation => users.accept(&link, &code, &password, term).await,
        };
        session.map(Some)
    };
    let again = |error: Value| json!({ "name": name, "link": link, "next": next, "invitation": invitation, "error": error });
    match session.await.map_err(Refusal::from) {
        Ok(Some(session)) => {
            visit.set_cookie(SESSION, &session, Some(term.as_secs()));
            visit.redirect(&next)
        }
        Ok(None) => visit.show(StatusCode::OK, entrance.template(), again(Value::Null), 0),
        Err(refusal) => visit.show(refusal.status, entrance.template(), again(refusal.message.into()), 0),
    }
}

async fn sign_out(State(dashboard): State<Dashboard>, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    let mut visit = Visit::new(dashboard, parts).await;
    let ended = async {
        visit.form(&read_body(body).await?)?;
        Ok(visit.dashboard.users().sign_out(&visit.cookie(SESSION).unwrap_or_default()).await?)
    };
    if let Err(refusal) = ended.await {
        return visit.refuse(refusal);
    }
    visit.set_cookie(SESSION, "", None);
    visit.redirect("/sign-in")
}
