//! Trace context goes from an enqueue to the handler, and on to what that enqueues.

use std::sync::{Arc, Mutex};

use evenkeel_consumer::{Consumer, Local, Received};
use evenkeel_outbox::{Message, Outbox, Relay, TraceContext};
use evenkeel_tests::{Db, Server};
use opentelemetry::trace::TracerProvider;
use tracing::Instrument;
use tracing_subscriber::prelude::*;

/// The `traceparent` of a message, and of the one that its handler enqueues.
async fn two_hops(db: &Db) -> Vec<String> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (first, second) = (seen.clone(), seen.clone());
    let consumer = Consumer::new(sqlx::SqlitePool::connect_lazy(&db.url).unwrap(), "billing")
        .on("orders", async move |order: Received, tx| {
            first.lock().unwrap().extend(order.header("traceparent").map(String::from));
            Ok(Outbox::new().enqueue(tx, Message::bytes("invoices", "")).await.map(drop)?)
        })
        .on("invoices", async move |invoice: Received, _| {
            second.lock().unwrap().extend(invoice.header("traceparent").map(String::from));
            Ok(())
        });
    Relay::new(&db.app).drain(&mut Local::new().consumer(consumer).unwrap()).await.unwrap();
    seen.lock().unwrap().clone()
}

/// One test, since `tracing` remembers for the whole process whether anything listens.
#[tokio::test]
async fn a_context_is_passed_on_as_it_is_or_with_opentelemetry_through_a_span() {
    let (db, parent) =
        (Db::new(Server::Sqlite).await, "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01");
    assert_eq!(TraceContext::new(&parent.to_uppercase(), None), None);
    TraceContext::new(parent, None).unwrap().scope(db.enqueue([Message::bytes("orders", "")])).await;
    db.enqueue([Message::bytes("orders", "")]).await;
    assert_eq!(two_hops(&db).await, [parent; 2]);

    let tracer = opentelemetry_sdk::trace::SdkTracerProvider::builder().build().tracer("test");
    let _recording =
        tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer)).set_default();
    let (db, request) = (Db::new(Server::Sqlite).await, tracing::info_span!("request"));
    db.enqueue([Message::bytes("orders", "")]).instrument(request.clone()).await;
    let (origin, hops) = (request.in_scope(TraceContext::current).unwrap(), two_hops(&db).await);
    assert_eq!(hops[0], origin.traceparent());
    assert!(hops[1].contains(origin.trace_id()) && hops[1] != hops[0], "{hops:?}");
}
