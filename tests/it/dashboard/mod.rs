//! The dashboard and the API, over real sockets.

mod access;
mod api;
mod audit;
mod browser;
mod double_click;
mod forms;
mod leaks;
mod operations;
mod pages;
mod second_person;
mod shards;
mod transactions;
mod what_you_saw;

use std::collections::BTreeMap;

use evenkeel_consumer::{Consumer, Local};
use evenkeel_dashboard::Dashboard;
use evenkeel_ops::{Role, User, Users};
use evenkeel_outbox::{Message, Relay};
use evenkeel_reconciler::Reconciler;
use evenkeel_store::RetryPolicy;
use evenkeel_tests::Db;
use reqwest::{Method, header::HeaderMap};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::reconcile::{CORRECT, Merchant, commands::PASSWORD, reconcile};

/// Users' text that would be markup, a formula and a path if it did not stay text.
const HOSTILE: &str = "=1+1\"'><img src=x onerror=\"document.title='ran'\">/../";
const CARD: &str = "4111111111111111";

/// A dashboard nested under `/ops`, with something of everything and a user named for each role.
struct Site {
    _server: AbortOnDropHandle<()>,
    shop: Merchant,
    reconciler: Reconciler,
    url: String,
}

/// Discrepancies of each kind, and messages in each state.
async fn fill(shop: &Merchant, reconciler: &Reconciler) {
    for (id, amount) in [(101, "11.00"), (102, "1012.50"), (103, "9.00")] {
        shop.set_amount(id, amount).await;
    }
    shop.pay(0, "1 7.00 USD 09:00").await;
    shop.bill(0, &["104 10.00 EUR 12:00"]);
    let hostile_row = format!("2,8.00,\"{}\",2026-03-01 09:00:00\n", HOSTILE.replace('"', "\"\""));
    std::fs::write(shop.path(0), std::fs::read_to_string(shop.path(0)).unwrap() + &hostile_row).unwrap();
    reconcile(reconciler, 0).await;

    let order =
        |id: &str, topic, body| Message::json(topic, &body).unwrap().id(id).key(id).header("note", HOSTILE);
    let messages = [
        order("good", "orders", json!({ "n": 1, "card": CARD })),
        order(HOSTILE, "orders", json!({ "text": HOSTILE })),
        order("bad", "orders", json!({})),
        order("lost", "nowhere", json!({})),
    ];
    shop.db.enqueue(messages).await;
    let (insert, once) = (
        shop.sql("INSERT INTO effects (n) VALUES ($1::bigint)"),
        RetryPolicy { max_attempts: 1, ..RetryPolicy::default() },
    );
    let billing =
        Consumer::sql(shop.db.app.clone(), "billing", &["orders".into()], &insert, &["payload.n".into()])
            .unwrap();
    Relay::new(&shop.db.app)
        .retry(once)
        .drain(&mut Local::new().consumer(billing.retry(once)).unwrap())
        .await
        .unwrap();
    transactions::fill(&shop.db).await;
    shop.db.enqueue([order("waiting", "orders", json!({ "n": 2 }))]).await;
}

fn rules() -> String {
    format!("{CORRECT}[[rule]]\nname = 'ask'\nwhen = 'only_right'\nmanual = 'Ask about {{right.currency}}'\n")
}

impl Site {
    async fn new(db: Db) -> Self {
        Self::with(db, |dashboard| dashboard).await
    }

    async fn with(db: Db, settings: impl FnOnce(Dashboard) -> Dashboard) -> Self {
        let shop = Merchant::new(db).await;
        let reconciler = shop.reconciler("breaker = false", &rules());
        fill(&shop, &reconciler).await;
        for role in Role::ALL {
            Users::new(&shop.db.app).add(&User::shell(), role.name(), *role, None).await.unwrap();
        }
        let routes = axum::Router::new().nest("/ops", settings(Dashboard::new(reconciler.clone())).router());
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/ops", listener.local_addr().unwrap());
        Self {
            _server: AbortOnDropHandle::new(tokio::spawn(async {
                axum::serve(listener, routes).await.unwrap()
            })),
            shop,
            reconciler,
            url,
        }
    }

    fn users(&self) -> Users {
        Users::new(&self.shop.db.app)
    }

    fn nobody(&self) -> Client {
        Client::at(&self.url)
    }

    /// Signed in with a browser's cookies only.
    async fn browser(&self, name: &str) -> Client {
        let mut client = self.nobody();
        let link = self.users().new_link(&User::shell(), name).await.unwrap();
        assert_eq!(client.get(&format!("/sign-in?link={link}")).await.status, 303);
        client.get("/account").await;
        client
    }

    /// With an API token only.
    async fn program(&self, name: &str) -> Client {
        self.nobody().header(
            "authorization",
            &format!("Bearer {}", self.users().new_token(&User::shell(), name).await.unwrap()),
        )
    }
}

/// Keeps cookies and the last form token that it saw, and follows no redirect.
#[derive(Clone)]
struct Client {
    url: String,
    headers: Vec<(&'static str, String)>,
    cookies: BTreeMap<String, String>,
    csrf: String,
}

#[derive(Debug)]
struct Reply {
    status: u16,
    headers: HeaderMap,
    text: String,
}

impl Reply {
    fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

fn encoded(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

impl Client {
    fn at(url: &str) -> Self {
        Self { url: url.into(), headers: Vec::new(), cookies: BTreeMap::new(), csrf: String::new() }
    }

    fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    async fn send(&mut self, method: Method, path: &str, body: String) -> Reply {
        let cookies =
            self.cookies.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("; ");
        let url = format!("{}{}", self.url, if path == "/" { "" } else { path });
        // The shared client's connections would outlive each test's runtime.
        let request = evenkeel_http::client()
            .unwrap()
            .request(method, url)
            .header("connection", "close")
            .header("cookie", cookies)
            .body(body);
        let response = self
            .headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, value))
            .send()
            .await
            .unwrap();
        for cookie in response.headers().get_all("set-cookie") {
            let (name, value) = cookie.to_str().unwrap().split(';').next().unwrap().split_once('=').unwrap();
            self.cookies.insert(name.into(), value.into());
        }
        self.cookies.retain(|_, value| !value.is_empty());
        let reply = Reply {
            status: response.status().into(),
            headers: response.headers().clone(),
            text: response.text().await.unwrap(),
        };
        if let Some((_, rest)) = reply.text.split_once("name=\"csrf\" value=\"") {
            self.csrf = rest[..64].into();
        }
        reply
    }

    async fn get(&mut self, path: &str) -> Reply {
        self.send(Method::GET, path, String::new()).await
    }

    async fn post(&mut self, path: &str, body: Value) -> Reply {
        self.send(Method::POST, path, body.to_string()).await
    }

    async fn submit(&mut self, path: &str, fields: &[(&str, &str)]) -> Reply {
        let form = url::form_urlencoded::Serializer::new(String::new())
            .append_pair("csrf", &self.csrf)
            .extend_pairs(fields)
            .finish();
        self.send(Method::POST, path, form).await
    }

    async fn sign_in(&mut self, name: &str, password: &str) -> Reply {
        self.get("/sign-in").await;
        self.submit("/sign-in", &[("name", name), ("password", password)]).await
    }
}

/// Every page, with the ids that [`fill`] gives.
async fn every_page(shop: &Merchant) -> Vec<String> {
    let (mismatch, manual) = (shop.compensation(101).await, shop.compensation(2).await);
    let letters = evenkeel_consumer::DeadLetters::new(&shop.db.app).failures(1).await.unwrap();
    let relay = shop.db.messages().failures(1).await.unwrap();
    let fixed = "/ /approvals /approvals?show=manual /approvals?show=all /approvals?show=failed /discrepancies /discrepancies?status=open&kind=duplicate \
                 /discrepancies?key=none /jobs /jobs/payments /runs/1 /messages /messages?q=good /messages?status=held /message?id=good \
                 /message?id=lost /message?id=waiting /failures /transactions /transactions/stuck \
                 /instances /audit /users /invitations /account";
    let mut pages: Vec<_> = fixed.split_whitespace().map(String::from).collect();
    pages.extend([
        format!("/approvals/review?ids={}&ids={}", mismatch.id, shop.compensation(102).await.id),
        format!("/compensations/{}", mismatch.id),
        format!("/discrepancies/{}", manual.discrepancy),
        format!("/discrepancies/{}", shop.discrepancy(104).await.id),
        format!("/message?id={}", encoded(HOSTILE)),
        format!("/messages?q={}", encoded(HOSTILE)),
        format!("/failures/group?consumer=billing&error={}", encoded(&letters[0].error)),
        format!("/failures/group?error={}", encoded(&relay[0].error)),
    ]);
    pages
}
