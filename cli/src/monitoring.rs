//! The listener, with `/healthz`, `/readyz` and `/metrics`.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use evenkeel_dashboard::{Dashboard, Measures};
use evenkeel_store::Health;
use metrics::gauge;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::{net::TcpListener, sync::Mutex, time::timeout};

/// Anyone may ask for metrics, so they cost the database one look in this time at most.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// Below Prometheus's default timeout, so that a slow server does not hide the other metrics.
const DEADLINE: Duration = Duration::from_secs(4);

pub(crate) struct Monitoring {
    listener: TcpListener,
    metrics: PrometheusHandle,
}

struct Watched {
    dashboard: Dashboard,
    services: Vec<(String, Health)>,
    metrics: PrometheusHandle,
    measured: Mutex<(Option<Instant>, Option<Measures>)>,
}

impl Monitoring {
    pub(crate) async fn bind(address: &str) -> Result<Self> {
        let listener = TcpListener::bind(address).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {address}; give a free HOST:PORT"))?;
        tracing::info!("listening on http://{}", listener.local_addr()?);
        Ok(Self { listener, metrics: PrometheusBuilder::new().install_recorder()? })
    }

    pub(crate) fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// The dashboard gives the measures, and `pages` is whatever else is served.
    pub(crate) async fn serve(self, dashboard: Dashboard, services: Vec<(String, Health)>, pages: Router) {
        let watched =
            Arc::new(Watched { dashboard, services, metrics: self.metrics, measured: Mutex::default() });
        let routes = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness))
            .route("/metrics", get(metrics));
        if let Err(error) = axum::serve(self.listener, routes.with_state(watched).merge(pages)).await {
            tracing::error!("requests are no longer answered: {error}");
        }
    }
}

async fn readiness(State(watched): State<Arc<Watched>>) -> (StatusCode, String) {
    let problem = |(name, health): &(String, Health)| Some(format!("{name}: {}\n", health.problem()?));
    match watched.services.iter().filter_map(problem).collect::<String>() {
        problems if problems.is_empty() => (StatusCode::OK, "ready\n".into()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems),
    }
}

async fn metrics(State(watched): State<Arc<Watched>>) -> impl IntoResponse {
    for (name, health) in &watched.services {
        gauge!("evenkeel_ready", "service" => name.clone()).set(u8::from(health.problem().is_none()));
    }
    let (at, last) = &mut *watched.measured.lock().await;
    if at.is_none_or(|at| at.elapsed() > FRESH_FOR) {
        let (measures, lag) = tokio::join!(
            timeout(DEADLINE, watched.dashboard.measures()),
            timeout(DEADLINE, watched.dashboard.lag())
        );
        gauge!("evenkeel_database_up").set(u8::from(matches!(measures, Ok(Ok(_)))));
        if let Ok(Ok(mut measures)) = measures {
            // While the brokers are away the lag is unknown, which is not zero.
            let known = || last.as_ref().map(|last| last.lag.clone());
            measures.lag = lag.ok().and_then(Result::ok).or_else(known).unwrap_or_default();
            measures.publish(last.as_ref());
            *last = Some(measures);
        }
        *at = Some(Instant::now());
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], watched.metrics.render())
}
