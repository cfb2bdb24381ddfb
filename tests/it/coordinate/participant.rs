//! Participants for the tests: one that answers as it is told, and the guard on whichever database.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    http::{Method, StatusCode},
};
use evenkeel_coordinator::{Branch, Failure, Guard, Outcome, Result};
use evenkeel_store::{Backend, Connection, Dialect, Link, sql};
use evenkeel_tests::{Db, until};
use futures_util::future::BoxFuture;
use sqlx::Pool;
use tokio_util::task::AbortOnDropHandle;

/// Serves on a free loopback port, and gives the URL.
pub(super) async fn listen(routes: Router) -> (String, AbortOnDropHandle<()>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    (url, AbortOnDropHandle::new(tokio::spawn(async { axum::serve(listener, routes).await.unwrap() })))
}

/// In place of a status: the call is never answered.
pub(crate) const HANG: u16 = 0;

#[derive(Default)]
struct Script {
    /// By calls such as `action 01`. The last answer repeats, and with none it is 200.
    answers: HashMap<String, VecDeque<u16>>,
    calls: Vec<(Method, Branch, String)>,
}

pub(crate) struct Scripted {
    pub url: String,
    script: Arc<Mutex<Script>>,
    _server: AbortOnDropHandle<()>,
}

fn name(branch: &Branch) -> String {
    format!("{} {}", branch.op, branch.branch_id)
}

impl Scripted {
    pub(crate) async fn start() -> Self {
        let script = Arc::<Mutex<Script>>::default();
        let shared = script.clone();
        let answer = async move |method: Method, branch: Branch, body: String| {
            let status = {
                let mut script = shared.lock().unwrap();
                let answers = script.answers.entry(name(&branch)).or_default();
                let status = if answers.len() > 1 { answers.pop_front() } else { answers.front().copied() };
                script.calls.push((method, branch, body));
                status.unwrap_or(200)
            };
            if status == HANG {
                std::future::pending::<()>().await;
            }
            (
                StatusCode::from_u16(status).unwrap(),
                [("location", "/?gid=x&trans_type=saga&branch_id=99&op=action")],
                "SUCCESS",
            )
        };
        let (url, _server) = listen(Router::new().fallback(answer)).await;
        Self { url, script, _server }
    }

    pub(crate) fn answer(&self, call: &str, statuses: &[u16]) {
        self.script.lock().unwrap().answers.insert(call.into(), statuses.iter().copied().collect());
    }

    pub(crate) fn requests(&self) -> Vec<(Method, Branch, String)> {
        self.script.lock().unwrap().calls.clone()
    }

    pub(crate) fn calls(&self) -> Vec<String> {
        self.requests().iter().map(|(_, branch, _)| name(branch)).collect()
    }

    /// The calls, without immediate repeats.
    pub(super) fn sequence(&self) -> Vec<String> {
        let mut calls = self.calls();
        calls.dedup();
        calls
    }

    pub(crate) async fn until_called(&self, call: &str) {
        until(&format!("{call} is called"), async || self.calls().iter().any(|it| it == call)).await;
    }
}

#[derive(Clone)]
pub(super) enum AnyGuard {
    Postgres(Guard<sqlx::Postgres>),
    MySql(Guard<sqlx::MySql>),
    Sqlite(Guard<sqlx::Sqlite>),
}

macro_rules! each {
    ($any:expr, $guard:ident => $body:expr) => {
        match $any {
            AnyGuard::Postgres($guard) => $body,
            AnyGuard::MySql($guard) => $body,
            AnyGuard::Sqlite($guard) => $body,
        }
    };
}

impl AnyGuard {
    pub(super) fn new(db: &Db) -> Self {
        fn on<DB: Backend>(url: &str) -> Guard<DB> {
            let pool: Pool<DB> =
                sqlx::pool::PoolOptions::new().max_connections(24).connect_lazy(url).unwrap();
            Guard::new(&pool)
        }
        match db.dialect() {
            Dialect::Postgres => Self::Postgres(on(&db.url)),
            Dialect::MySql => Self::MySql(on(&db.url)),
            Dialect::Sqlite => Self::Sqlite(on(&db.url)),
        }
    }

    pub(super) fn forgetful(mut self) -> Self {
        each!(&mut self, guard => *guard = guard.clone().retention(std::time::Duration::ZERO));
        self
    }

    /// The work is a statement, which refuses if it matches no row, and then whatever `then` does.
    pub(super) async fn run(
        &self,
        branch: &Branch,
        statement: String,
        then: BoxFuture<'static, Outcome>,
    ) -> Outcome {
        async fn work(
            connection: Connection<'_>,
            statement: String,
            then: BoxFuture<'static, Outcome>,
        ) -> Outcome {
            match sql(statement).execute(&mut Link::borrowed(connection, None)).await? {
                0 => Err(Failure::refused("no row matches")),
                _ => then.await,
            }
        }
        use evenkeel_store::InTransaction;
        each!(self, guard => guard.run(branch, async |tx| work(tx.connection(), statement, then).await).await)
    }

    pub(super) async fn answer(&self, branch: &Branch) -> Outcome {
        each!(self, guard => guard.answer(branch).await)
    }

    pub(super) async fn mark_sent(&self, mut tx: Connection<'_>, id: &str) -> Result<()> {
        each!(self, guard => guard.mark_sent(&mut tx, id).await)
    }
}

pub(super) fn done() -> BoxFuture<'static, Outcome> {
    Box::pin(async { Ok(()) })
}
