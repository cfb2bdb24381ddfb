use evenkeel_dashboard::Dashboard;
let reconciler: evenkeel_reconciler::Reconciler = given();
