//! The recipe for moving from Debezium, against Debezium itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use evenkeel_outbox::{Kafka, Relay, testing};
use evenkeel_servers::{Debezium, Postgres, shared};
use evenkeel_store::{Dialect, sql};
use evenkeel_tests::{Db, Seen, Server, Topic, repository, unique, until};
use serde_json::json;

/// Debezium's table, and a service that writes it and knows nothing of evenkeel.
struct Service {
    db: Db,
    kind: String,
    topic: Topic,
    /// Whether its ids are 16 bytes, and not text or a UUID type.
    binary_ids: bool,
}

fn id(n: i64) -> String {
    format!("00000000-0000-4000-a000-{n:012x}")
}

/// The key and the payload of an event.
fn event(n: i64) -> (String, Option<String>) {
    let key = ["7", "order-8", "Größe", "订单", "😀", " padded ", "a\"b"][n as usize % 7];
    (key.into(), (n % 10 != 9).then(|| format!(r#"{{"n":{n}, "total":10.50,"note":"é\n😀\\"}}"#)))
}

impl Service {
    async fn new(db: Db, id: &str, payload: &str) -> Self {
        let text = db.dialect().pick("VARCHAR(255)", "VARCHAR(255) CHARACTER SET utf8mb4", "");
        let columns = format!(
            "id {id} PRIMARY KEY, aggregatetype {text} NOT NULL, aggregateid {text} NOT NULL, type {text} NOT NULL, payload {payload}"
        );
        db.create_table("outbox", &columns).await;
        let kind = unique("order");
        let topic = Topic { name: format!("outbox.event.{kind}"), ..Topic::missing(&shared::kafka(), 5) };
        Self { db, kind, topic: topic.create(&[]).await, binary_ids: ["bytea", "BINARY(16)"].contains(&id) }
    }

    /// It deletes each row at once, as Debezium's own library does, and rolls every thirteenth back.
    async fn write(&self, numbers: std::ops::Range<i64>) {
        let mut session = self.db.app.session().await.unwrap();
        let dialect = self.db.dialect();
        let stored_id = if self.binary_ids {
            dialect.pick("uuid_send($1::uuid)", "UNHEX(REPLACE($1, '-', ''))", "")
        } else {
            dialect.pick("$1::uuid", "$1", "")
        };
        let values = format!("{stored_id}, $2, $3, 'Placed', {}", dialect.pick("$4::jsonb", "$4", ""));
        for n in numbers {
            let (mut tx, (key, payload)) = (session.begin().await.unwrap(), event(n));
            let insert = sql(format!("INSERT INTO outbox VALUES ({values})"));
            insert.bind(id(n)).bind(&self.kind).bind(key).bind(payload).execute(&mut tx).await.unwrap();
            sql("DELETE FROM outbox").execute(&mut tx).await.unwrap();
            if n % 13 == 0 { tx.rollback().await } else { tx.commit().await }.unwrap();
        }
    }

    /// The `id` header that Debezium gives an event.
    fn header(&self, n: i64) -> String {
        if !self.binary_ids {
            return id(n);
        }
        BASE64_STANDARD.encode(u128::from_str_radix(&id(n).replace('-', ""), 16).unwrap().to_be_bytes())
    }

    async fn add_trigger(&self) {
        let file = if self.db.dialect() == Dialect::Postgres { "postgres" } else { "mysql" };
        self.db
            .run(&fs::read_to_string(repository().join(format!("deploy/debezium/{file}.sql"))).unwrap())
            .await;
    }

    async fn relay(&self) {
        Relay::new(&self.db.app).drain(&mut Kafka::new(&self.topic.brokers).publisher()).await.unwrap();
    }
}

fn committed(numbers: std::ops::Range<i64>) -> impl Iterator<Item = i64> {
    numbers.filter(|n| n % 13 != 0)
}

#[tokio::test(flavor = "multi_thread")]
async fn consumers_see_what_debezium_sent_and_apply_the_overlap_once() {
    move_from_debezium("uuid").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_holds_for_binary_ids() {
    move_from_debezium("bytea").await;
}

async fn move_from_debezium(id_type: &str) {
    let server = Postgres::start_with(&[("fsync", "off"), ("wal_level", "logical")]).unwrap();
    let service = Service::new(Db::on(&server.url()).await, id_type, "jsonb").await;
    let (db, topic) = (&service.db, &service.topic);
    let mut debezium = Debezium::start(
        &topic.brokers,
        &["-Xmx256m", "-XX:TieredStopAtLevel=1"],
        "offset.flush.interval.ms=200",
    )
    .unwrap();
    debezium.connect(&db.admin_url, json!({})).unwrap();
    let is_streaming = async || db.count("pg_stat_replication WHERE state = 'streaming'").await == 1;
    until("Debezium reads", is_streaming).await;

    service.write(0..50).await;
    service.add_trigger().await;
    let switched = db.number("SELECT (pg_current_wal_lsn() - '0/0')::bigint").await;
    service.write(50..150).await;
    let passed = format!("pg_replication_slots WHERE confirmed_flush_lsn - '0/0' >= {switched}");
    until("Debezium has passed the switch", async || db.count(&passed).await == 1).await;
    until("it has sent the overlap too", async || topic.size() == committed(0..150).count() as i64).await;
    debezium.remove().unwrap();
    until("it has gone", async || !is_streaming().await).await;
    service.write(150..200).await;
    service.relay().await;

    let mut copies = BTreeMap::<String, Vec<Seen>>::new();
    topic.read(|record| copies.entry(record.headers["id"].clone()).or_default().push(record));
    let expected: BTreeSet<_> = committed(0..200).map(|n| service.header(n)).collect();
    assert_eq!(copies.keys().cloned().collect::<BTreeSet<_>>(), expected);
    for n in committed(50..150) {
        let [theirs, ours] = &copies[&service.header(n)][..] else { panic!("{n} is not there twice") };
        assert_eq!((theirs.headers.len(), ours.headers["ce_type"].as_str()), (1, "Placed"));
        assert_eq!(
            (theirs.partition, &theirs.key, &theirs.payload),
            (ours.partition, &ours.key, &ours.payload)
        );
    }

    let digits = if service.binary_ids { "encode(decode($2, 'base64'), 'hex')" } else { "$2" };
    let consumer = format!(
        "[consumers.{}]\ntopics = ['{}']\nargs = ['key', 'id']\n\
         sql = \"INSERT INTO effects (k, n) VALUES ($1, ('x' || right({digits}, 8))::bit(32)::bigint)\"\n",
        service.kind, topic.name
    );
    let _consumer = db.spawn("consume", &(topic.section() + &consumer));
    until("it has read every copy", async || topic.lag(&service.kind) == 0).await;
    db.expect_effects(committed(0..200)).await;
}

#[tokio::test]
async fn the_trigger_for_mysql_gives_the_same_records() {
    let text_payload = "TEXT CHARACTER SET utf8mb4";
    for (server, id_type, payload) in [
        (Server::MySql, "CHAR(36)", text_payload),
        (Server::MySql, "BINARY(16)", "BLOB"),
        (Server::MariaDb, "CHAR(36)", "BLOB"),
        (Server::MariaDb, "BINARY(16)", text_payload),
        (Server::MariaDb, "UUID", text_payload),
    ] {
        let service = Service::new(Db::new(server).await, id_type, payload).await;
        service.add_trigger().await;
        service.write(0..30).await;
        service.relay().await;
        let text = |bytes: Option<Vec<u8>>| bytes.map(|bytes| String::from_utf8(bytes).unwrap());
        let seen =
            |record: Seen| (record.headers["id"].clone(), (text(record.key).unwrap(), text(record.payload)));
        let records: BTreeMap<_, _> = service.topic.records().into_iter().map(seen).collect();
        assert_eq!(records, committed(0..30).map(|n| (service.header(n), event(n))).collect());
        assert!(service.db.messages().get(&id(1)).await.unwrap().is_some());
    }
}

#[tokio::test]
async fn the_trigger_for_mysql_takes_numbers_binary_keys_and_any_bytes() {
    for server in [Server::MySql, Server::MariaDb] {
        let db = Db::new(server).await;
        let columns = "id BIGINT, aggregatetype TEXT, aggregateid BINARY(16), type TEXT, payload BLOB";
        db.create_table("outbox", columns).await;
        db.run(&fs::read_to_string(repository().join("deploy/debezium/mysql.sql")).unwrap()).await;
        let key = id(255).replace('-', "");
        db.run(&format!(
            "INSERT INTO outbox VALUES (1234567890123456, 'order', x'{key}', 'Placed', x'00ff80')"
        ))
        .await;
        let sent = testing::enqueued(&db.app, "outbox.event.order").await.unwrap().remove(0);
        assert_eq!((&*sent.id, sent.headers["id"].as_str()), ("1234567890123456", "1234567890123456"));
        assert_eq!((sent.key, sent.payload), (Some(id(255)), Some(vec![0, 0xff, 0x80])));
    }
}
