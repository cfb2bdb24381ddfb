//! The JSON API. Its tables of operations also serve the pages' forms.

mod decisions;
mod masked_errors;
pub(crate) mod messages;
mod openapi;
pub(crate) mod people;
pub(crate) mod reconciliation;
mod schemas;
pub(crate) mod system;
pub(crate) mod transactions;

use std::sync::LazyLock;

use axum::{
    Router,
    extract::{NestedPath, Request, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{MethodFilter, any, get, on},
};
use evenkeel_ops::User;
use evenkeel_store::Error;
use serde_json::{Map, Value, json};

use crate::{
    Dashboard, export,
    operation::{Operation, read_body},
    reply::Refusal,
};

pub(crate) const PREFIX: &str = "/api/v1";

pub(crate) static OPERATIONS: LazyLock<Vec<Operation>> = LazyLock::new(|| {
    [
        system::operations(),
        messages::operations(),
        reconciliation::operations(),
        transactions::operations(),
        people::operations(),
    ]
    .concat()
});

pub(crate) fn method(operation: &Operation) -> MethodFilter {
    if operation.method == "GET" { MethodFilter::GET } else { MethodFilter::POST }
}

pub(crate) fn router() -> Router<Dashboard> {
    let routes = OPERATIONS.iter().fold(Router::new(), |routes, operation| {
        let handle = move |State(dashboard), request| async move {
            answer(operation, dashboard, request).await.unwrap_or_else(refuse)
        };
        routes.route(&format!("{PREFIX}{}", operation.path), on(method(operation), handle))
    });
    let unknown = |status, message: &'static str| {
        move |State(dashboard), headers| async move {
            refuse(bearer(&dashboard, &headers).await.err().unwrap_or(Refusal::new(status, message)))
        }
    };
    let describe = async |base: Result<NestedPath, _>| {
        reply(StatusCode::OK, &openapi::document(base.as_ref().map_or("", NestedPath::as_str)))
    };
    routes
        .route(&format!("{PREFIX}/openapi.json"), get(describe))
        .method_not_allowed_fallback(unknown(
            StatusCode::METHOD_NOT_ALLOWED,
            "this path does not take that method",
        ))
        .route(
            "/api/{*rest}",
            any(unknown(StatusCode::NOT_FOUND, "there is no such operation; see /api/v1/openapi.json")),
        )
}

/// A browser's cookies count for nothing here, so no other site can make it call.
async fn bearer(dashboard: &Dashboard, headers: &HeaderMap) -> Result<User, Refusal> {
    let credentials =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let refusal = |message| Refusal::new(StatusCode::UNAUTHORIZED, message);
    let (_, token) =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(|| {
            refusal("send `Authorization: Bearer TOKEN`, with a token from `evenkeel users token NAME`")
        })?;
    let user = dashboard.tokens.ask(token.into()).await?;
    user.ok_or_else(|| {
        refusal("this is nobody's token, or it was revoked; `evenkeel users token NAME` makes one")
    })
}

async fn answer(
    operation: &'static Operation,
    dashboard: Dashboard,
    request: Request,
) -> Result<Response, Refusal> {
    let (mut parts, body) = request.into_parts();
    let user = bearer(&dashboard, &parts.headers).await?;
    user.require(operation.role)?;
    let body = read_body(body).await?;
    let given: Map<_, _> = match body.trim_ascii() {
        [] => Map::new(),
        body => serde_json::from_slice(body)
            .map_err(|error| Error::Invalid(format!("the body must be a JSON object: {error}")))?,
    };
    let mut call = operation.call(&dashboard, user, &mut parts, given.into_iter().collect()).await?;
    call.body = parts.uri.query().is_none().then_some(body);
    match operation.columns {
        [] => Ok(reply(StatusCode::OK, &operation.run(call).await?)),
        _ => Ok(export::download(operation, call).await?),
    }
}

fn reply(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

fn refuse(Refusal { status, message }: Refusal) -> Response {
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    (challenge, reply(status, &json!({ "error": message }))).into_response()
}
