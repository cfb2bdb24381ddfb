//! The service that compensations, transactions and alerts go to. It is reached as an HTTP proxy, so that the URLs
//! that are stored need no port.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Debug)]
pub struct Call {
    pub uri: Uri,
    pub idempotency_key: Option<String>,
}

pub struct Bank {
    pub(super) proxy: String,
    calls: Arc<Mutex<Vec<Call>>>,
    _server: AbortOnDropHandle<()>,
}

impl Bank {
    /// `answer` gives the status for a path, or `None` if the call is to hang.
    pub async fn start(answer: fn(&str) -> Option<StatusCode>) -> Self {
        let calls = Arc::<Mutex<Vec<Call>>>::default();
        let log = calls.clone();
        let routes = Router::new().fallback(async move |uri: Uri, headers: HeaderMap| {
            let status = answer(uri.path());
            let idempotency_key = headers.get("idempotency-key").map(|key| key.to_str().unwrap().into());
            log.lock().unwrap().push(Call { uri, idempotency_key });
            match status {
                Some(status) => status,
                None => std::future::pending().await,
            }
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = format!("http://{}", listener.local_addr().unwrap());
        let server = tokio::spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self { proxy, calls, _server: AbortOnDropHandle::new(server) }
    }

    /// The calls whose path begins so.
    pub fn calls(&self, start: &str) -> Vec<Call> {
        self.calls.lock().unwrap().iter().filter(|call| call.uri.path().starts_with(start)).cloned().collect()
    }
}
