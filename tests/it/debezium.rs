//! The recipe for moving from Debezium, against Debezium itself.

use std::{collections::BTreeMap, fs};

use evenkeel_outbox::{Kafka, Relay};
use evenkeel_servers::{Debezium, Postgres, shared};
use evenkeel_store::{Dialect, sql};
use evenkeel_tests::{Db, Seen, Server, Topic, repository, unique, until};
use serde_json::json;

/// Debezium's table, and a service that writes it and knows nothing of evenkeel.
struct Service {
    db: Db,
    kind: String,
    topic: Topic,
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
    async fn new(db: Db, payload: &str) -> Self {
        let id = db.dialect().pick("uuid", "CHAR(36)", "");
        let text = db.dialect().pick("VARCHAR(255)", "VARCHAR(255) CHARACTER SET utf8mb4", "");
        let columns = format!(
            "id {id} PRIMARY KEY, aggregatetype {text} NOT NULL, aggregateid {text} NOT NULL, type {text} NOT NULL, payload {payload}"
        );
        db.create_table("outbox", &columns).await;
        let kind = unique("order");
        let topic = Topic { name: format!("outbox.event.{kind}"), ..Topic::missing(&shared::kafka(), 5) };
        Self { db, kind, topic: topic.create(&[]).await }
    }

    /// It deletes each row at once, as Debezium's own library does, and rolls every thirteenth back.
    async fn write(&self, numbers: std::ops::Range<i64>) {
        let mut session = self.db.app.session().await.unwrap();
        let values =
            self.db.dialect().pick("$1::uuid, $2, $3, 'Placed', $4::jsonb", "$1, $2, $3, 'Placed', $4", "");
        for n in numbers {
            let (mut tx, (key, payload)) = (session.begin().await.unwrap(), event(n));
            let insert = sql(format!("INSERT INTO outbox VALUES ({values})"));
            insert.bind(id(n)).bind(&self.kind).bind(key).bind(payload).execute(&mut tx).await.unwrap();
            sql("DELETE FROM outbox").execute(&mut tx).await.unwrap();
            if n % 13 == 0 { tx.rollback().await } else { tx.commit().await }.unwrap();
        }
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
    let server = Postgres::start_with(&[("fsync", "off"), ("wal_level", "logical")]).unwrap();
    let service = Service::new(Db::on(&server.url()).await, "jsonb").await;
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
    assert_eq!(copies.keys().cloned().collect::<Vec<_>>(), committed(0..200).map(id).collect::<Vec<_>>());
    for n in committed(50..150) {
        let [theirs, ours] = &copies[&id(n)][..] else { panic!("{n} is not there twice") };
        assert_eq!((theirs.headers.len(), ours.headers["ce_type"].as_str()), (1, "Placed"));
        assert_eq!(
            (theirs.partition, &theirs.key, &theirs.payload),
            (ours.partition, &ours.key, &ours.payload)
        );
    }

    let consumer = format!(
        "[consumers.{}]\ntopics = ['{}']\nargs = ['key', 'id']\n\
         sql = \"INSERT INTO effects (k, n) VALUES ($1, ('x' || right($2, 8))::bit(32)::bigint)\"\n",
        service.kind, topic.name
    );
    let _consumer = db.spawn("consume", &(topic.section() + &consumer));
    until("it has read every copy", async || topic.lag(&service.kind) == 0).await;
    db.expect_effects(committed(0..200)).await;
}

#[tokio::test]
async fn the_trigger_for_mysql_gives_the_same_records() {
    for server in [Server::MySql, Server::MariaDb] {
        let service = Service::new(Db::new(server).await, "TEXT CHARACTER SET utf8mb4").await;
        service.add_trigger().await;
        service.write(0..30).await;
        service.relay().await;
        let text = |bytes: Option<Vec<u8>>| bytes.map(|bytes| String::from_utf8(bytes).unwrap());
        let seen =
            |record: Seen| (record.headers["id"].clone(), (text(record.key).unwrap(), text(record.payload)));
        let records: BTreeMap<_, _> = service.topic.records().into_iter().map(seen).collect();
        assert_eq!(records, committed(0..30).map(|n| (id(n), event(n))).collect());
    }
}
