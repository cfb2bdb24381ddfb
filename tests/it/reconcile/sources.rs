//! Jobs on other sources than a period's query and a daily file.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    extract::{Path, State},
    http::StatusCode,
    routing::get,
};
use evenkeel_compare::{Column, Hand, Part, Request, Sink, Source, Value};
use evenkeel_reconciler::{Feed, Job, Kind, Matching, Remedy, Rule, Type};
use evenkeel_store::Error;
use evenkeel_tests::Server;
use serde_json::json;

use super::*;

#[tokio::test]
async fn a_whole_table_against_daily_bills_keeps_an_earlier_days_mismatch() {
    let shop = Merchant::on(Server::Sqlite).await;
    shop.db.run("DELETE FROM payments WHERE id > 200").await;
    let config = shop.config("breaker = false", &automatic(REFUND));
    let (start, end) = (config.find("query =").unwrap(), config.find("[jobs.payments.right]").unwrap());
    let job =
        shop.reconciler_from(&format!("{}table = 'payments'\n{}", &config[..start], &config[end..])).unwrap();
    shop.set_amount(101, "9.00").await;
    reconcile(&job, 0).await;
    let second = reconcile(&job, 1).await;
    assert_eq!(
        (shop.discrepancies().await[0].as_str(), shop.db.count("effects").await),
        ("101 mismatch open", 0)
    );
    assert!(second.run.report.notes.iter().any(|note| note.contains("read whole")));
}

#[tokio::test]
async fn a_sum_that_is_split_over_two_bills_is_matched() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop
        .reconciler("cutoff = { field = 'paid_at' }", &format!("sum_by = ['id']\n{}", automatic(CORRECT)));
    shop.pay(0, "1 10.00 EUR 23:58").await;
    shop.bill(0, &["1 4.00 EUR 23:59"]);
    shop.bill(1, &["1 5.00 EUR 00:01", "1 1.00 EUR 00:02"]);
    reconcile(&job, 0).await;
    reconcile(&job, 1).await;
    assert_eq!((shop.timeline(1).await.as_str(), shop.compensations().await.len()), ("found resolved", 0));
}

#[tokio::test]
async fn one_key_is_checked_in_the_period_of_its_discrepancy() {
    let shop = Merchant::on(Server::Sqlite).await;
    let job = shop.reconciler("", "");
    shop.set_amount(101, "9.00").await;
    reconcile(&job, 0).await;
    assert!(job.check("payments", [101]).await.unwrap().is_some());
    shop.set_amount(101, "10.00").await;
    assert_eq!(job.check("payments", [101]).await.unwrap(), None);
    assert!(matches!(job.check("payments", [102]).await, Err(Error::Later(_) | Error::Missing(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_api_is_looked_up_before_a_repair_and_a_wrong_lookup_closes_nothing() {
    type Charges = Arc<Mutex<BTreeMap<String, &'static str>>>;
    let charge = |(id, amount): (&String, &&str)| json!({ "id": id, "amount": amount, "currency": "EUR" });
    let list = move |State(all): State<Charges>| async move {
        all.lock().unwrap().iter().map(charge).collect::<serde_json::Value>().to_string()
    };
    let one = move |State(all): State<Charges>, Path(id): Path<String>| async move {
        all.lock().unwrap().get_key_value(&id).map(|it| charge(it).to_string()).ok_or(StatusCode::NOT_FOUND)
    };
    let charges: Charges = Arc::new(Mutex::new((101..=120).map(|id| (id.to_string(), "10.00")).collect()));
    let routes = Router::new()
        .route("/days/{date}", get(list))
        .route("/charges/{id}", get(one))
        .with_state(charges.clone());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let api = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, routes).await });

    let shop = Merchant::on(Server::Postgres).await;
    let job = |lookup: &str| {
        let right = format!("url = '{api}/days/{{date}}'\nlookup = '{api}/{lookup}/{{id}}'");
        shop.reconciler_from(
            &shop
                .config("", CORRECT)
                .replace(&format!("file = '{}/{{date}}.csv'", shop.db.folder.path().display()), &right),
        )
        .unwrap()
    };
    let approve =
        async |key| shop.desk.approve(&approver("ada"), shop.compensation(key).await.id, None).await.unwrap();
    shop.db.run("UPDATE payments SET amount = 9 WHERE id IN (101, 102)").await;
    reconcile(&job("charges"), 0).await;
    approve(101).await;
    charges.lock().unwrap().insert("101".into(), "8.00");
    job("charges").work().await.unwrap();
    approve(102).await;
    job("mistyped").work().await.unwrap();
    assert_eq!(
        shop.compensations().await,
        ["101 correct obsolete", "101 correct proposed", "102 correct done"]
    );
    assert_eq!(shop.discrepancies().await, ["101 mismatch open", "102 mismatch resolved"]);
}

/// A provider that has the first day's payments, one of them for more, and notes what it is asked for.
struct Provider {
    period: String,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Source for Provider {
    fn read(&self, request: &Request, sink: &mut dyn Sink) -> evenkeel_compare::Result<()> {
        self.asked.lock().unwrap().push(format!("{} {:?}", self.period, request.keys()));
        sink.begin(Part::new(
            "provider",
            [Column::new("id", Type::Integer), Column::new("amount", Type::Decimal)],
        ))?;
        (101..=120).try_for_each(|id: i64| {
            sink.row(0, &[Value::from(id), Value::from(if id == 107 { "11" } else { "10" })])
        })
    }
}

#[tokio::test]
async fn a_source_of_ones_own_is_told_the_period_and_the_keys_of_a_look_up() {
    let (shop, asked) = (Merchant::on(Server::Postgres).await, Arc::new(Mutex::new(Vec::new())));
    let notes = asked.clone();
    let theirs =
        Feed::by_period(move |period| Provider { period: period.name.clone(), asked: notes.clone() });
    let query = "SELECT id, amount FROM payments WHERE paid_at >= $1::timestamp AND paid_at < $2::timestamp";
    let ours = Feed::query(shop.db.url.parse().unwrap(), query, ["period.start", "period.end"]);
    let correct = Remedy::sql(
        Hand::Left,
        "UPDATE payments SET amount = $1::numeric WHERE id = $2::bigint",
        ["right.amount", "key.id"],
    );
    let job = Job::new(ours, theirs, Matching::on(["id"]).field("amount", Type::Decimal))
        .grace(std::time::Duration::ZERO)
        .rule(Rule::new("correct", Kind::Mismatch, correct).approvals(0));
    reconcile(&Reconciler::new(&shop.db.app).job("payments", job).unwrap(), 0).await;

    assert!(shop.has_amount(107, "11.00").await);
    assert_eq!(shop.discrepancies().await, ["107 mismatch resolved"]);
    assert_eq!(asked.lock().unwrap()[..2], ["2026-03-01 None", r#"2026-03-01 Some([[Some("107")]])"#]);
}
