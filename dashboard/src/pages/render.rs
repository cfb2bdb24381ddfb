//! The templates, their filters, and the static files.

use std::sync::LazyLock;

use axum::{Router, http::header, routing::get};
use jiff::Timestamp;
use minijinja::{
    Environment, Error, State, Value,
    value::{Kwargs, Serde},
};
use sha2::{Digest, Sha256};

macro_rules! embedded {
    ($folder:literal: $($name:literal),+ $(,)?) => { &[$(($name, include_str!(concat!("../../", $folder, "/", $name)))),+] };
}

const TEMPLATES: &[(&str, &str)] = embedded!("templates":
    "layout.html", "parts.html", "refusal.html", "sign_in.html", "setup.html", "overview.html",
    "approvals.html", "review.html", "case.html", "discrepancies.html", "jobs.html", "job.html", "run.html",
    "messages.html", "message.html", "failures.html", "failure_group.html", "settle.html",
    "instances.html", "shards.html", "transactions.html", "transaction.html",
    "audit.html", "users.html", "account.html", "token.html", "invitations.html", "invited.html", "accept.html",
);
const ASSETS: &[(&str, &str)] = embedded!("assets": "style.css", "script.js", "icon.svg");

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_loader(|wanted| {
        Ok(TEMPLATES.iter().find(|(name, _)| *name == wanted).map(|(_, text)| (*text).to_owned()))
    });
    // Every name ends in .html, so all that is printed is escaped.
    environment.set_formatter(|out, state, value| {
        if value.is_none() { Ok(()) } else { minijinja::escape_formatter(out, state, value) }
    });
    let hash = ASSETS.iter().fold(Sha256::new(), |hash, (_, text)| hash.chain_update(text)).finalize();
    environment.add_global("assets_version", hex::encode(&hash[..6]));
    environment.add_filter("grouped", grouped);
    environment.add_filter("length_of_time", length_of_time);
    environment.add_filter("relative", relative);
    environment.add_filter("utc", utc);
    environment.add_filter("json", json);
    environment.add_function("requery", requery);
    environment
});

pub(super) fn page(template: &str, context: &serde_json::Value) -> Result<String, Error> {
    ENVIRONMENT.get_template(template)?.render(Serde(context))
}

pub(super) fn assets<S: Clone + Send + Sync + 'static>() -> Router<S> {
    ASSETS.iter().zip(["text/css; charset=utf-8", "text/javascript; charset=utf-8", "image/svg+xml"]).fold(
        Router::new(),
        |routes, ((name, text), kind)| {
            // Pages ask for them by their hash.
            let headers = [
                (header::CONTENT_TYPE, kind),
                (header::CACHE_CONTROL, "public, max-age=31536000, immutable"),
            ];
            routes.route(&format!("/assets/{name}"), get(move || async move { (headers, *text) }))
        },
    )
}

/// A count or an amount with its thousands set apart. It stays text, so no digit changes.
fn grouped(number: &Value) -> String {
    let text = if number.is_none() { String::new() } else { number.to_string() };
    let (sign, unsigned) = text.split_at(usize::from(text.starts_with('-')));
    let (whole, rest) = unsigned.split_at(unsigned.bytes().take_while(u8::is_ascii_digit).count());
    let groups: Vec<_> = whole.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{sign}{}{rest}", groups.join(","))
}

fn length_of_time(seconds: i64) -> String {
    match seconds.unsigned_abs() {
        seconds @ 0..90 => format!("{seconds} s"),
        seconds @ 90..5400 => format!("{} min", (seconds + 30) / 60),
        seconds @ 5400..172_800 => format!("{} h", (seconds + 1800) / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

fn relative(time: &str) -> String {
    match time.parse().map(|time| Timestamp::now().duration_since(time).as_secs()) {
        Ok(-2..5) => "just now".into(),
        Ok(seconds @ 0..) => format!("{} ago", length_of_time(seconds)),
        Ok(seconds) => format!("in {}", length_of_time(seconds)),
        Err(_) => time.into(),
    }
}

fn utc(time: &str) -> String {
    time.parse().map_or_else(|_| time.into(), |time: Timestamp| time.strftime("%F %T UTC").to_string())
}

fn json(value: &Value) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default()
}

/// This page's query with some parameters changed, and from its first page unless `before` is among them.
fn requery(state: &State<'_, '_>, changes: Kwargs) -> Result<String, Error> {
    let (query, mut text) =
        (state.lookup("query").unwrap_or_default(), url::form_urlencoded::Serializer::new(String::new()));
    for name in query
        .try_iter()?
        .filter(|name| name.as_str().is_some_and(|name| name != "before" && !changes.has(name)))
    {
        text.append_pair(&name.to_string(), &query.get_item(&name)?.to_string());
    }
    for name in changes.args() {
        if let Some(value) = changes.get::<Option<Value>>(name)? {
            text.append_pair(name, &value.to_string());
        }
    }
    Ok(format!("?{}", text.finish()))
}
