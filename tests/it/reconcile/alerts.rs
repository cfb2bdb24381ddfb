//! Alerts are durable, and do not flood.

use evenkeel_reconciler::Scope;
use evenkeel_tests::{Db, Server};
use serde_json::json;

use super::*;

on_every_database!(alerts_wait_out_the_webhook_and_are_not_repeated);

async fn alerts_wait_out_the_webhook_and_are_not_repeated(db: Db) {
    let (shop, slack) = (Merchant::new(db).await, Endpoint::start().await);
    let job =
        shop.reconciler("breaker = false", &format!("{CORRECT}[alerts]\nwebhook = '{}/hook'\n", slack.url));
    shop.db.run("UPDATE payments SET amount = 11 WHERE id BETWEEN 101 AND 104").await;
    slack.will_answer(&[500]);
    reconcile(&job, 0).await;
    assert_eq!(slack.alerts().len(), 1);

    shop.let_time_pass().await;
    reconcile(&job, 0).await;
    let alerts = slack.alerts();
    assert!(
        alerts.len() == 2
            && alerts[0].starts_with("payments 2026-03-01: new discrepancies: 4. Open in all: 4 (4"),
        "{alerts:?}"
    );
    assert!(alerts[1].contains("waiting for approval: 4"), "{alerts:?}");

    std::fs::write(shop.path(1), "id,amount,currency\n1,<!channel>,EUR\n").unwrap();
    for _ in 0..5 {
        job.reconcile("payments", Scope::date(DAYS[1])).await.unwrap_err();
    }
    let alerts = slack.alerts();
    assert!(
        alerts.len() == 1 && alerts[0].contains("the run failed") && alerts[0].contains("&lt;!channel&gt;"),
        "{alerts:?}"
    );

    // The repeats were put off, not dropped.
    shop.db.run("UPDATE evenkeel_alerts SET sent_at = '2020-01-01 00:00:00'").await;
    shop.let_time_pass().await;
    job.work().await.unwrap();
    assert_eq!(slack.alerts().len(), 1);
}

#[tokio::test]
async fn a_template_keeps_text_as_text_and_a_heartbeat_follows_only_success() {
    let (shop, pager, watchdog) =
        (Merchant::on(Server::Sqlite).await, Endpoint::start().await, Endpoint::start().await);
    let alerts = format!(
        "[alerts]\nwebhook = '{}'\ntemplate = {{ type = '{{kind}}', about = ['{{job}}', '{{text}}'] }}\n",
        pager.url
    );
    let job = shop.reconciler(&format!("heartbeat_url = '{}/alive'", watchdog.url), &alerts);
    reconcile(&job, 0).await;
    std::fs::remove_file(shop.path(1)).unwrap();
    let late = job.reconcile("payments", Scope::date(DAYS[1])).await.unwrap_err();
    let text = format!("payments 2026-03-02: the run failed: {late}");
    assert_eq!(
        pager.calls().iter().map(|call| &call.body).collect::<Vec<_>>(),
        [&json!({ "type": "run_late", "about": ["payments", text] })]
    );
    assert_eq!(watchdog.calls().iter().map(|call| &call.uri).collect::<Vec<_>>(), ["/alive"]);
}
