//! Two participants that only count their calls, so that the coordinator is what is measured.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use anyhow::Result;
use axum::{Router, body::Bytes, routing::post};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub(super) struct Participants {
    pub url: String,
    calls: Arc<AtomicUsize>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Participants {
    pub(super) async fn start() -> Result<Self> {
        let (listener, calls) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(AtomicUsize::new(0)));
        let (url, counter) = (format!("http://{}/", listener.local_addr()?), calls.clone());
        let done = post(async move |_: Bytes| {
            counter.fetch_add(1, Ordering::Relaxed);
            r#"{"dtm_result":"SUCCESS"}"#
        });
        let routes = Router::new().route("/debit", done.clone()).route("/credit", done);
        Ok(Self {
            url,
            calls,
            _server: AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())),
        })
    }

    pub(super) fn calls(&self) -> usize {
        self.calls.load(Ordering::Relaxed)
    }
}
