//! `/healthz`, `/readyz` and `/metrics`.

use std::{
    collections::HashSet,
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
use evenkeel_consumer::DeadLetters;
use evenkeel_outbox::Messages;
use evenkeel_store::{Database, Health};
use jiff::Timestamp;
use metrics::gauge;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::{net::TcpListener, sync::Mutex};

/// Anyone may ask for metrics, so they cost the database one look in this time at most.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// Below Prometheus's default timeout, so that a slow database does not hide the other metrics.
const DATABASE_DEADLINE: Duration = Duration::from_secs(4);

pub(crate) struct Monitoring {
    listener: TcpListener,
    metrics: PrometheusHandle,
}

struct Watched {
    database: Database,
    services: Vec<(String, Health)>,
    metrics: PrometheusHandle,
    measured: Mutex<Measured>,
}

#[derive(Default)]
struct Measured {
    at: Option<Instant>,
    consumers: HashSet<(String, &'static str)>,
}

impl Monitoring {
    pub(crate) async fn bind(address: &str) -> Result<Self> {
        let listener = TcpListener::bind(address).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {address}; give a free HOST:PORT"))?;
        tracing::info!("listening on http://{}", listener.local_addr()?);
        Ok(Self { listener, metrics: PrometheusBuilder::new().install_recorder()? })
    }

    pub(crate) async fn serve(self, database: Database, services: Vec<(String, Health)>) {
        let watched =
            Arc::new(Watched { database, services, metrics: self.metrics, measured: Mutex::default() });
        let routes = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness))
            .route("/metrics", get(metrics));
        if let Err(error) = axum::serve(self.listener, routes.with_state(watched)).await {
            tracing::error!("health checks are no longer answered: {error}");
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
    let mut measured = watched.measured.lock().await;
    if measured.at.is_none_or(|at| at.elapsed() > FRESH_FOR) {
        let outcome =
            tokio::time::timeout(DATABASE_DEADLINE, measure(&watched.database, &mut measured)).await;
        gauge!("evenkeel_database_up").set(u8::from(matches!(outcome, Ok(Ok(())))));
        measured.at = Some(Instant::now());
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], watched.metrics.render())
}

async fn measure(database: &Database, measured: &mut Measured) -> Result<()> {
    let backlog = Messages::new(database).backlog().await?;
    let statuses = [
        ("pending", backlog.pending),
        ("scheduled", backlog.scheduled),
        ("held", backlog.held),
        ("failed", backlog.failed),
    ];
    for (status, count) in statuses {
        gauge!("evenkeel_outbox_messages", "status" => status).set(count as f64);
    }
    let age =
        backlog.oldest_pending.map_or(0.0, |oldest| Timestamp::now().duration_since(oldest).as_secs_f64());
    gauge!("evenkeel_outbox_oldest_pending_seconds").set(age.max(0.0));

    let counts = DeadLetters::new(database).counts().await?;
    let held = |consumer: &str, status| gauge!("evenkeel_consumer_messages", "consumer" => consumer.to_owned(), "status" => status);
    // A count that has dropped to nothing has no row.
    measured.consumers.iter().for_each(|(consumer, status)| held(consumer, *status).set(0));
    for (consumer, state, count) in counts {
        held(&consumer, state.name()).set(count as f64);
        measured.consumers.insert((consumer, state.name()));
    }
    Ok(())
}
