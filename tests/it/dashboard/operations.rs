//! Pausing, lag, metrics, `status` and `doctor`, on real processes.

use evenkeel_tests::{Server, Topic, until};

use super::*;
use crate::reconcile::commands::add_user;

#[tokio::test(flavor = "multi_thread")]
async fn a_paused_service_stops_in_every_process_and_its_lag_shows() {
    let (shop, topic) = (Merchant::on(Server::Postgres).await, Topic::new().await);
    let (db, name) = (&shop.db, &topic.name);
    let config = topic.section() + &db.consumer_section(name, name) + &shop.config("", "");
    let token = add_user(db, "olga", "operator").await;
    reconcile(&shop.reconciler("", ""), 0).await;
    let (mut serve, mut consume) =
        (db.spawn("serve --listen 127.0.0.1:0", &config), db.spawn("consume", &config));
    let mut olga = Client::at(&serve.url().await).header("authorization", &format!("Bearer {token}"));
    let first = db.enqueue_numbers(name, 0..10, 5).await;
    db.expect_effects(0..10).await;
    assert!(
        olga.get(&format!("/api/v1/messages/{}", first[0])).await.json()["consumers"][0]["received_at"]
            .is_string()
    );
    until("both have reported", async || {
        olga.get("/api/v1/instances").await.json().as_array().unwrap().len() == 2
    })
    .await;

    let consumer = json!({ "service": format!("consumer:{name}") });
    olga.post("/api/v1/services/pause", consumer.clone()).await.json();
    serve.until_logged("is paused").await;
    consume.until_logged("is paused").await;
    until("it has let go", async || db.count("evenkeel_offsets WHERE holder IS NOT NULL").await == 0).await;
    let unseen = db.enqueue_numbers(name, 10..17, 5).await;
    until("the lag shows", async || {
        serve.get("/metrics").await.1.contains(&format!("evenkeel_consumer_lag{{consumer=\"{name}\"}} 7"))
    })
    .await;
    assert!(
        olga.get(&format!("/api/v1/messages/{}", unseen[0])).await.json()["consumers"][0]["received_at"]
            .is_null()
    );
    let status = String::from_utf8(db.command("status", &config).output().await.unwrap().stdout).unwrap();
    assert!(
        ["7 behind", "paused by olga", "job payments: last run succeeded"]
            .iter()
            .all(|text| status.contains(text)),
        "{status}"
    );

    olga.post("/api/v1/services/pause", json!({ "service": "relay:default" })).await.json();
    until("the relay has stepped down", async || {
        olga.get("/api/v1/status").await.json()["leaders"] == json!([])
    })
    .await;
    db.enqueue_numbers(name, 17..20, 5).await;
    olga.post("/api/v1/services/resume", consumer).await.json();
    db.expect_effects(0..17).await;
    assert_eq!(olga.get("/api/v1/status").await.json()["outbox"]["pending"], 3);
    olga.post("/api/v1/services/resume", json!({ "service": "relay:default" })).await.json();
    db.expect_effects(0..20).await;

    // The alert rules name only metrics that exist.
    let (metrics, rules) =
        (serve.get("/metrics").await.1, include_str!("../../../deploy/prometheus-alerts.yml"));
    let named = rules
        .split(|it: char| !it.is_alphanumeric() && it != '_')
        .filter(|word| word.starts_with("evenkeel_"));
    let after_a_fault = [
        "evenkeel_consumer_losses_total",
        "evenkeel_consumer_stopped_partitions",
        "evenkeel_consumer_messages",
        "evenkeel_alerts_total",
    ];
    let in_the_shards_tests = ["evenkeel_shard_up", "evenkeel_replica_healthy"];
    for metric in
        named.filter(|metric| !after_a_fault.contains(metric) && !in_the_shards_tests.contains(metric))
    {
        assert!(metrics.contains(&format!("# TYPE {metric} ")), "{metric} is not in {metrics}");
    }
    consume.terminate().await;
    serve.terminate().await;
    assert_eq!(db.count("evenkeel_instances").await, 0);
}

on_every_database!(doctor_names_each_fault_with_its_remedy);

async fn doctor_names_each_fault_with_its_remedy(db: Db) {
    let shop = Merchant::new(db).await;
    let (db, config) = (&shop.db, shop.config("", CORRECT));
    let doctor = async |config: &str| {
        let output = db.command("doctor", config).output().await.unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    db.enqueue_numbers("orders", 0..1, 1).await;
    let (status, said) = doctor(&config).await;
    let remedies = ["start `evenkeel relay`", "--dry-run", "under [alerts]", "grants all that is needed"];
    assert!(
        status == 0 && remedies.iter().all(|remedy| said.contains(remedy)) && !said.contains("hunter2"),
        "{said}"
    );

    let sound = format!("{config}\n{}", db.consumer_section("billing", "orders"));
    assert_eq!(doctor(&sound).await.0, 0);
    for (right, wrong, place, cause) in [
        ("INTO effects", "INTO efects", "consumer billing", "efects"),
        ("'key', 'payload.n'", "'key'", "consumer billing", "takes 2 values, and is given 1"),
        ("'key', 'payload.n'", "'kye', 'payload.n'", "consumers", "unknown argument"),
        ("FROM payments", "FROM paymnets", "job payments: the left side", "paymnets"),
        (", 'period.end'", "", "job payments: the left side", "takes 2 values, and is given 1"),
        (
            "args = ['period",
            "lookup = 'SELECT 1'\nargs = ['period",
            "job payments: the left side's lookup",
            "is given 1",
        ),
        ("SET amount", "SET amont", "job payments: the rule", "amont"),
    ] {
        let (status, said) = doctor(&sound.replace(right, wrong)).await;
        let names_it = |line: &str| line.starts_with(&format!("ERROR   {place}")) && line.contains(cause);
        assert!(status == 2 && said.lines().any(names_it), "{wrong}: {said}");
    }

    if let Some(role) = db.role() {
        db.run(&format!("REVOKE DELETE ON evenkeel_due FROM {role}")).await;
        let (status, said) = doctor("").await;
        assert!(
            status == 2 && said.contains("lacks DELETE on evenkeel_due") && said.contains("--grant"),
            "{said}"
        );
    }
    db.run("DELETE FROM evenkeel_migrations").await;
    let (status, said) = doctor("").await;
    assert!(status == 2 && said.contains("run `evenkeel migrate`"), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn doctor_finds_a_missing_topic() {
    let (db, topic) = (Db::new(Server::Sqlite).await, Topic::new().await);
    let output = db
        .command("doctor", &(topic.section() + &db.consumer_section("billing", "no-such-topic")))
        .output()
        .await
        .unwrap();
    assert!(
        output.status.code() == Some(2)
            && String::from_utf8(output.stdout).unwrap().contains("the topic no-such-topic does not exist")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_demo_ends_in_the_dashboard_with_an_approval_waiting() {
    let db = Db::empty(Server::Sqlite).await;
    let (mut command, output) =
        (db.command("demo --orders 50 --listen 127.0.0.1:0", ""), db.folder.path().join("output"));
    command.stdout(std::fs::File::create(&output).unwrap());
    let mut demo = evenkeel_tests::Process::start(command, &db);
    let printed = async || {
        std::fs::read_to_string(&output)
            .unwrap()
            .lines()
            .find(|line| line.contains("/sign-in?link="))
            .map(|link| link.trim().to_owned())
    };
    let link = evenkeel_tests::until_some("it prints a link", printed).await;
    let (url, path) = link.split_at(link.find("/sign-in").unwrap());
    let mut guest = Client::at(url);
    assert_eq!(
        [guest.get(path).await.status, Client::at(url).get(path).await.status],
        [303, 403],
        "it works once"
    );
    assert!(guest.get("/approvals").await.text.contains("1,200.00"));
    guest
        .submit(
            &format!(
                "/do/compensations/{}/approve",
                db.number("SELECT id FROM evenkeel_compensations WHERE status = 'proposed'").await
            ),
            &[],
        )
        .await;
    until("all is well", async || guest.get("/").await.text.contains("All is well")).await;
    demo.terminate().await;
    assert_eq!(db.count("evenkeel_users").await, 0);
}
