//! A user's HTTP endpoint, which records its calls.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
};
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Debug)]
pub(crate) struct Called {
    pub uri: String,
    pub headers: HeaderMap,
    pub body: Value,
}

#[derive(Default)]
struct Log {
    calls: Vec<Called>,
    /// The next answers, last first. After them it is 200.
    answers: Vec<u16>,
    /// While it is set, calls are recorded and wait for their answer.
    stalled: watch::Sender<bool>,
}

pub(crate) struct Endpoint {
    pub url: String,
    log: Arc<Mutex<Log>>,
    _server: AbortOnDropHandle<()>,
}

impl Endpoint {
    pub(crate) async fn start() -> Self {
        let answer =
            async |State(log): State<Arc<Mutex<Log>>>, uri: Uri, headers: HeaderMap, body: String| {
                let (status, mut stalled) = {
                    let mut log = log.lock().unwrap();
                    let body = serde_json::from_str(&body).unwrap_or_default();
                    log.calls.push(Called { uri: uri.to_string(), headers, body });
                    (log.answers.pop().unwrap_or(200), log.stalled.subscribe())
                };
                stalled.wait_for(|stalled| !stalled).await.unwrap();
                (StatusCode::from_u16(status).unwrap(), [("location", "/elsewhere")])
            };
        let (listener, log) =
            (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Log>>::default());
        let (url, routes) = (
            format!("http://{}", listener.local_addr().unwrap()),
            Router::new().fallback(answer).with_state(log.clone()),
        );
        Self {
            url,
            log,
            _server: AbortOnDropHandle::new(tokio::spawn(async {
                axum::serve(listener, routes).await.unwrap()
            })),
        }
    }

    pub(crate) fn will_answer(&self, statuses: &[u16]) {
        self.log.lock().unwrap().answers = statuses.iter().rev().copied().collect();
    }

    pub(crate) fn stall(&self, stalled: bool) {
        self.log.lock().unwrap().stalled.send_replace(stalled);
    }

    /// The calls that a receiver would act on: the first under each idempotency key.
    pub(crate) fn effects(&self) -> Vec<Called> {
        let (mut calls, mut keys) = (self.calls(), HashSet::new());
        calls.retain(|call| keys.insert(call.headers["idempotency-key"].clone()));
        calls
    }

    pub(crate) fn calls(&self) -> Vec<Called> {
        self.log.lock().unwrap().calls.clone()
    }

    /// The texts of the alerts since this was last asked.
    pub(crate) fn alerts(&self) -> Vec<String> {
        self.log
            .lock()
            .unwrap()
            .calls
            .drain(..)
            .map(|call| call.body["text"].as_str().unwrap().into())
            .collect()
    }
}
