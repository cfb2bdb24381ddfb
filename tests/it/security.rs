//! TLS and logins, against the real servers.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use evenkeel_servers::{Flavor, Kafka, MySql, Postgres};
use evenkeel_tests::{Db, Server, Topic};
use serde_json::json;
use tokio::task::block_in_place;

/// What the broker's validator for unsigned tokens takes.
fn token_response(expires_in: i64) -> String {
    let now = jiff::Timestamp::now().as_second();
    let [header, claims] = [
        json!({ "alg": "none" }),
        json!({ "sub": "evenkeel", "iat": now - 100_000, "exp": now + expires_in }),
    ];
    let token = format!(
        "{}.{}.",
        URL_SAFE_NO_PAD.encode(header.to_string()),
        URL_SAFE_NO_PAD.encode(claims.to_string())
    );
    json!({ "access_token": token, "expires_in": 2 }).to_string()
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_is_reached_by_tls_scram_and_oauth_and_refused_credentials_are_an_outage() {
    let kafka = block_in_place(Kafka::start).unwrap();
    let trust = format!("'ssl.ca.location' = '{}'", kafka.ca_file().display());
    let scram = |password| {
        format!(
            "brokers = '{}'\nproperties = {{ {trust}, 'security.protocol' = 'SASL_SSL', 'sasl.mechanism' = 'SCRAM-SHA-512', \
             'sasl.username' = '{}', 'sasl.password' = '{password}' }}",
            kafka.scram_brokers(),
            Kafka::SCRAM_USER
        )
    };
    let folder = tempfile::tempdir().unwrap();
    let oauth = |file, expires_in| {
        let path = folder.path().join(file);
        std::fs::write(&path, token_response(expires_in)).unwrap();
        format!(
            "brokers = '{}'\nproperties = {{ {trust} }}\ntoken_command = ['cat', '{}']",
            kafka.oauth_brokers(),
            path.display()
        )
    };
    let tls = |trust| {
        format!(
            "brokers = '{}'\nproperties = {{ 'security.protocol' = 'SSL', {trust} }}",
            kafka.tls_brokers()
        )
    };

    let tries = [
        (tls("'client.id' = 'untrusting'"), "certificate", tls(&trust)),
        (scram("hunter2"), "uthentication", scram(Kafka::SCRAM_PASSWORD)),
        (oauth("expired", -90_000), "uthentication", oauth("valid", 3600)),
    ];
    let attempt = async |(refused, cause, accepted): (String, &str, String)| {
        let (db, topic) =
            (Db::new(Server::Sqlite).await, Topic::missing(&kafka.brokers(), 2).create(&[]).await);
        let rest = format!("[relay]\nmax_attempts = 1\n{}", db.consumer_section(&topic.name, &topic.name));
        db.enqueue_numbers(&topic.name, 0..20, 4).await;
        let mut serve = db.spawn("serve --listen 127.0.0.1:0", &format!("[kafka]\n{refused}\n{rest}"));
        serve.until_logged("the relay is waiting").await;
        assert!(serve.log().contains(cause) && !serve.log().contains("hunter2"));
        assert_eq!(
            (serve.get("/readyz").await.0, db.count("evenkeel_messages WHERE status = 'pending'").await),
            (503, 20)
        );
        serve.terminate().await;
        let _serve = db.spawn("serve --listen 127.0.0.1:0", &format!("[kafka]\n{accepted}\n{rest}"));
        db.expect_effects(0..20).await;
    };
    futures_util::future::join_all(tries.map(attempt)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn databases_are_reached_by_verified_tls_and_an_unknown_certificate_is_refused() {
    let postgres = block_in_place(|| Postgres::start_with(&[("ssl", "on")])).unwrap();
    let mysql = block_in_place(|| MySql::start_with_tls(Flavor::MySql)).unwrap();
    for (url, verify, trust) in [
        (postgres.url(), "sslmode=verify-full", format!("sslrootcert={}", postgres.ca_file().display())),
        (mysql.url(), "ssl-mode=verify_identity", format!("ssl-ca={}", mysql.ca_file().display())),
    ] {
        let db = Db::on(&url).await;
        let error = db.refusal("status", &format!("[database]\nurl = '{}?{verify}'", db.url)).await;
        assert!(error.contains("certificate"), "{error}");
        let config = format!(
            "[database]\nurl = '{}?{verify}&{trust}'\n{}",
            db.url,
            db.consumer_section("billing", "orders")
        );
        let _relay = db.spawn("relay", &config);
        db.enqueue_numbers("orders", 0..5, 2).await;
        db.expect_effects(0..5).await;
    }
}
