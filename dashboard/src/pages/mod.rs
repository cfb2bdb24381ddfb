//! The pages. A page is an operation with a template, and a form posts to `/do` and the path of an API operation.

mod account;
mod delivery;
mod overview;
mod reconciliation;
mod render;
mod sign_in;
mod transactions;
mod visit;

use std::sync::LazyLock;

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::StatusCode,
    response::Response,
    routing::{any, on},
};
use evenkeel_store::Error;
use serde_json::Value;
use visit::Visit;

use crate::{
    Dashboard, api, export,
    operation::{Operation, read_body},
    reply::Refusal,
};

static PAGES: LazyLock<Vec<Operation>> = LazyLock::new(|| {
    [overview::pages(), reconciliation::pages(), delivery::pages(), transactions::pages(), account::pages()]
        .concat()
});

/// All that a signed-in browser can reach, each with the prefix of its path.
pub(crate) fn operations() -> impl Iterator<Item = (&'static str, &'static Operation)> {
    let shared = api::OPERATIONS.iter().filter(|it| it.method == "POST" || !it.columns.is_empty());
    PAGES.iter().chain(shared).map(|it| (if it.method == "POST" { "/do" } else { "" }, it))
}

pub(crate) fn router(dashboard: &Dashboard) -> Router<Dashboard> {
    let routes = operations().fold(Router::new(), |routes, (prefix, operation)| {
        let handle = move |State(dashboard), request| serve(Some(operation), dashboard, request);
        routes.route(&format!("{prefix}{}", operation.path), on(api::method(operation), handle))
    });
    let routes = routes
        .merge(render::assets())
        .route("/{*rest}", any(|State(dashboard), request| serve(None, dashboard, request)));
    if dashboard.login.is_none() { routes.merge(sign_in::router()) } else { routes }
}

enum Answer {
    Page(&'static str, Value),
    /// Where to go back to, and what to say there.
    Done(String, Result<String, Refusal>),
    Download(Response),
}

async fn serve(operation: Option<&'static Operation>, dashboard: Dashboard, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    let mut visit = Visit::new(dashboard, parts).await;
    match answer(operation, &mut visit, body).await {
        Ok(Answer::Page(template, data)) => {
            let tallies = visit.dashboard.reconciler.desk().tallies(None).await.unwrap_or_default();
            let awaiting = tallies
                .iter()
                .filter(|it| matches!(it.status.as_str(), "proposed" | "manual" | "failed"))
                .map(|it| it.count)
                .sum();
            visit.show(StatusCode::OK, template, data, awaiting)
        }
        Ok(Answer::Done(back, outcome)) => {
            visit.announce(outcome.is_ok(), &outcome.unwrap_or_else(|refusal| refusal.message));
            visit.redirect(&back)
        }
        Ok(Answer::Download(response)) => response,
        Err(refusal) if refusal.status == StatusCode::UNAUTHORIZED && visit.dashboard.login.is_none() => {
            sign_in::first(visit)
        }
        Err(refusal) => visit.refuse(refusal),
    }
}

async fn answer(
    operation: Option<&'static Operation>,
    visit: &mut Visit,
    body: Body,
) -> Result<Answer, Refusal> {
    visit.identify().await?;
    let user = visit.user.clone().ok_or_else(|| Refusal::new(StatusCode::UNAUTHORIZED, "Sign in first."))?;
    let operation = operation.ok_or_else(|| Error::Missing("There is no such page.".into()))?;
    user.require(operation.role)?;
    let mut fields =
        if operation.method == "POST" { visit.form(&read_body(body).await?)? } else { Vec::new() };
    let back = visit::take(&mut fields, "back").unwrap_or_default();

    let call = operation.call(&visit.dashboard, user, &mut visit.parts, fields).await;
    if !operation.columns.is_empty() {
        return Ok(Answer::Download(export::download(operation, call?).await?));
    }
    let outcome = async {
        let call = call?;
        operation.check_form(&call)?;
        operation.run(call).await
    };
    match (outcome.await, operation.template) {
        (Ok(data), Some(template)) => Ok(Answer::Page(template, data)),
        (Err(error), _) if operation.method == "GET" => Err(error.into()),
        (outcome, _) => {
            Ok(Answer::Done(back, outcome.map(|result| (operation.notice)(&result)).map_err(Into::into)))
        }
    }
}
