//! One request of a browser: its cookies, its proof against forged requests, and where it is sent next.

use axum::{
    extract::{FromRequestParts, NestedPath},
    http::{HeaderValue, StatusCode, header, request::Parts},
    response::{Html, IntoResponse, Response},
};
use cookie::{Cookie, SameSite, time::Duration};
use evenkeel_ops::{User, secret};
use evenkeel_store::Result;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::render;
use crate::{Dashboard, param, reply::Refusal};

pub(super) const SESSION: &str = "evenkeel_session";
/// A secret of this browser's, from which its forms' tokens are made.
const BROWSER: &str = "evenkeel_browser";
/// What the next page says about the last action. In a URL, anyone could put words into our mouth.
const NOTICE: &str = "evenkeel_notice";

pub(super) struct Visit {
    pub dashboard: Dashboard,
    pub parts: Parts,
    pub user: Option<User>,
    /// The path under which we are nested.
    base: String,
    browser: String,
    set_cookies: Vec<String>,
}

impl Visit {
    pub(super) async fn new(dashboard: Dashboard, mut parts: Parts) -> Self {
        let base = NestedPath::from_request_parts(&mut parts, &())
            .await
            .map_or(String::new(), |base| base.as_str().trim_end_matches('/').into());
        let mut visit =
            Self { dashboard, parts, user: None, base, browser: String::new(), set_cookies: Vec::new() };
        visit.browser = visit.cookie(BROWSER).filter(|secret| secret.len() == 64).unwrap_or_default();
        visit
    }

    pub(super) async fn identify(&mut self) -> Result<()> {
        self.user = match (&self.dashboard.login, self.cookie(SESSION)) {
            (Some(login), _) => login(&self.parts),
            (None, Some(session)) => self.dashboard.users().by_session(&session).await?,
            (None, None) => None,
        };
        Ok(())
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.parts.headers.get(name)?.to_str().ok()
    }

    pub(super) fn cookie(&self, name: &str) -> Option<String> {
        let all =
            self.parts.headers.get_all(header::COOKIE).into_iter().filter_map(|value| value.to_str().ok());
        let found =
            all.flat_map(Cookie::split_parse_encoded).flatten().find(|cookie| cookie.name() == name)?;
        Some(found.value().into())
    }

    /// Without a term it lasts until the browser closes. An empty value removes it.
    pub(super) fn set_cookie(&mut self, name: &str, value: &str, seconds: Option<u64>) {
        let https = self.dashboard.https
            || self.header("x-forwarded-proto").is_some_and(|scheme| scheme.starts_with("https"));
        let mut cookie = Cookie::build((name, value))
            .path(if self.base.is_empty() { "/" } else { &self.base })
            .http_only(true)
            .same_site(SameSite::Lax)
            .secure(https)
            .build();
        let term = if value.is_empty() { Some(0) } else { seconds };
        cookie.set_max_age(term.map(|seconds| Duration::seconds(seconds.try_into().unwrap_or(i64::MAX))));
        self.set_cookies.push(cookie.encoded().to_string());
    }

    /// It depends on the session too, since a neighbouring site may be able to set a cookie, though not to read one.
    fn form_token(&self) -> String {
        let who = self
            .cookie(SESSION)
            .filter(|_| self.dashboard.login.is_none())
            .or(self.user.as_ref().map(|user| user.name().into()));
        hex::encode(Sha256::digest(format!("form {} {}", self.browser, who.unwrap_or_default())))
    }

    /// The fields of a form that one of our own pages has sent, without its token.
    pub(super) fn form(&self, body: &[u8]) -> Result<Vec<(String, Value)>, Refusal> {
        let mut fields = param::urlencoded(body);
        let token = take(&mut fields, "csrf").unwrap_or_default();
        let from_here =
            self.header("sec-fetch-site").is_none_or(|site| matches!(site, "same-origin" | "none"));
        if from_here
            && !self.browser.is_empty()
            && bool::from(token.as_bytes().ct_eq(self.form_token().as_bytes()))
        {
            return Ok(fields);
        }
        Err(Refusal::new(
            StatusCode::FORBIDDEN,
            "This form is out of date, or came from another site. Go back, reload the page and try again.",
        ))
    }

    /// The path and the query, below the base.
    pub(super) fn here(&self) -> &str {
        self.parts.uri.path_and_query().map_or("/", |here| here.as_str())
    }

    /// Sends the browser to a page of ours. Anything else leads to the overview.
    pub(super) fn redirect(self, to: &str) -> Response {
        let ours = to.starts_with('/')
            && !to.starts_with("//")
            && to.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
        let to = if ours { to } else { "/" };
        let location = if self.base.is_empty() || !(to == "/" || to.starts_with("/?")) {
            format!("{}{to}", self.base)
        } else {
            format!("{}{}", self.base, &to[1..])
        };
        self.finish((StatusCode::SEE_OTHER, [(header::LOCATION, location)]).into_response())
    }

    pub(super) fn announce(&mut self, good: bool, text: &str) {
        self.set_cookie(NOTICE, &format!("{}{text:.300}", if good { '+' } else { '-' }), Some(60));
    }

    pub(super) fn show(mut self, status: StatusCode, template: &str, data: Value, awaiting: i64) -> Response {
        if self.browser.is_empty() {
            let Ok(fresh) = secret() else { return StatusCode::INTERNAL_SERVER_ERROR.into_response() };
            self.set_cookie(BROWSER, &fresh, None);
            self.browser = fresh;
        }
        let notice = self
            .cookie(NOTICE)
            .and_then(|notice| Some(json!({ "good": notice.starts_with('+'), "text": notice.get(1..)? })));
        if notice.is_some() {
            self.set_cookie(NOTICE, "", None);
        }
        let query: Map<_, _> =
            param::urlencoded(self.parts.uri.query().unwrap_or_default().as_bytes()).into_iter().collect();
        let may: Vec<_> = evenkeel_ops::Role::ALL
            .iter()
            .filter(|role| self.user.as_ref().is_some_and(|user| user.role() >= **role))
            .collect();
        let context = json!({
            "places": self.dashboard.place_names(),
            "base": self.base, "path": self.parts.uri.path(), "here": self.here(), "query": query, "csrf": self.form_token(),
            "user": self.user, "may": may, "own_login": self.dashboard.login.is_none(), "notice": notice, "awaiting": awaiting, "data": data,
        });
        match render::page(template, &context) {
            Ok(page) => self.finish((status, Html(page)).into_response()),
            Err(error) => {
                tracing::error!("the page {template} cannot be made: {error}");
                (StatusCode::INTERNAL_SERVER_ERROR, "The page cannot be made; the server's log says why.")
                    .into_response()
            }
        }
    }

    pub(super) fn refuse(self, Refusal { status, message }: Refusal) -> Response {
        self.show(
            status,
            "refusal.html",
            json!({ "title": status.canonical_reason(), "message": message }),
            0,
        )
    }

    fn finish(self, mut response: Response) -> Response {
        for cookie in self.set_cookies.iter().filter_map(|cookie| HeaderValue::from_str(cookie).ok()) {
            response.headers_mut().append(header::SET_COOKIE, cookie);
        }
        response
    }
}

/// Removes a field, and gives its last value.
pub(super) fn take(fields: &mut Vec<(String, Value)>, name: &str) -> Option<String> {
    fields
        .extract_if(.., |(field, _)| field == name)
        .last()
        .and_then(|(_, value)| value.as_str().map(Into::into))
}
