use axum::Router;
use evenkeel_dashboard::Dashboard;
use evenkeel_ops::User;
let (reconciler, shutdown): (evenkeel_reconciler::Reconciler, Pending<()>) = given();
