//! A relay and a consumer in this process, with a handler that does what each message tells it to.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use evenkeel_consumer::{
    Consumer, DeadLetter, DeadLetterFilter, DeadLetters, Failure, Json, Local, RetryPolicy, Tally,
};
use evenkeel_outbox::{Kafka, Message, MessageStatus, Relay, Status};
use evenkeel_store::{Backend, Connection, Dialect, Link, sql};
use evenkeel_tests::{Db, Server, Topic, until_some};
use serde_json::json;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Broker {
    Kafka,
    Local,
}

pub(crate) struct Rig {
    // First, so that they end before the database is dropped.
    services: JoinSet<evenkeel_store::Result<()>>,
    stop: CancellationToken,
    pub(crate) db: Db,
    pub(crate) topic: Topic,
    pub(crate) broker: Broker,
    pub(crate) script: Arc<Script>,
    pub(crate) tally: Tally,
}

#[derive(Default)]
pub(crate) struct Script {
    /// Once set, messages no longer misbehave.
    pub(crate) mended: AtomicBool,
    calls: Mutex<Vec<(i64, Instant)>>,
}

#[derive(serde::Deserialize)]
pub(crate) struct Step {
    pub(crate) n: i64,
    #[serde(default)]
    act: String,
}

pub(crate) const QUICK_RETRIES: RetryPolicy = RetryPolicy {
    max_attempts: 3,
    first_delay: Duration::from_millis(20),
    max_delay: Duration::from_millis(100),
};

pub(crate) async fn record(connection: Connection<'_>, key: Option<&str>, n: i64) -> Result<(), Failure> {
    let insert = sql("INSERT INTO effects (k, n) VALUES ($1, $2)").bind(key).bind(n);
    Ok(insert.execute(&mut Link::borrowed(connection, None)).await.map(drop)?)
}

impl Script {
    pub(crate) fn calls_of(&self, n: i64) -> Vec<Instant> {
        self.calls.lock().unwrap().iter().filter(|call| call.0 == n).map(|call| call.1).collect()
    }

    /// The effect comes first, so a failure must undo it.
    async fn handle(&self, step: Json<Step>, mut connection: Connection<'_>) -> Result<(), Failure> {
        self.calls.lock().unwrap().push((step.n, Instant::now()));
        record(connection.reborrow(), step.message().key(), step.n).await?;
        let mut link = Link::borrowed(connection, None);
        match if self.mended.load(SeqCst) { "" } else { &step.act } {
            "" => Ok(()),
            "fail" => Err("out of paper".into()),
            "fail twice" if self.calls_of(step.n).len() <= 2 => Err(Failure::retry("not yet")),
            "fail twice" => Ok(()),
            "give up" => Err(Failure::give_up("no such account")),
            "later" => Err(Failure::retry_after(Duration::from_millis(1500), "rate limited")),
            "panic" => panic!("the handler's own bug"),
            "hang" => std::future::pending().await,
            "fail, then linger" if self.calls_of(step.n).len() == 1 => Err(Failure::retry("not yet")),
            "linger" | "fail, then linger" => {
                while !self.mended.load(SeqCst) {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                Ok(())
            }
            "dawdle" => {
                tokio::time::sleep(Duration::from_millis(30)).await;
                Ok(())
            }
            act => match act.strip_prefix("ignore ") {
                Some(statement) => Ok(_ = sql(statement).verbatim().script(&mut link).await),
                None => Ok(sql(act).verbatim().script(&mut link).await?),
            },
        }
    }
}

impl Rig {
    pub(crate) async fn new(server: Server, broker: Broker) -> Self {
        Self::over(Db::new(server).await, broker).await
    }

    pub(crate) async fn over(db: Db, broker: Broker) -> Self {
        let topic = if broker == Broker::Kafka { Topic::new().await } else { Topic::missing("", 0) };
        let (services, stop, script, tally) = Default::default();
        Self { services, stop, db, topic, broker, script, tally }
    }

    pub(crate) fn message(&self, key: &str, n: i64, act: &str) -> Message {
        Message::json(&self.topic.name, &json!({ "n": n, "act": act })).unwrap().key(key)
    }

    pub(crate) async fn enqueue_numbers(&self, numbers: std::ops::Range<i64>, keys: i64) {
        self.db.enqueue_numbers(&self.topic.name, numbers, keys).await;
    }

    /// A consumer with no handlers, named as the topic is.
    pub(crate) fn typed<DB: Backend>(&self) -> Consumer<DB> {
        Consumer::new(sqlx::Pool::connect_lazy(&self.db.url).unwrap(), &self.topic.name).retry(QUICK_RETRIES)
    }

    fn scripted<DB: Backend>(&self) -> Consumer {
        let script = self.script.clone();
        self.typed::<DB>()
            .on(&self.topic.name, async move |step: Json<Step>, tx| script.handle(step, DB::erase(tx)).await)
            .erase()
    }

    pub(crate) fn consumer(&self) -> Consumer {
        match self.db.dialect() {
            Dialect::Postgres => self.scripted::<sqlx::Postgres>(),
            Dialect::MySql => self.scripted::<sqlx::MySql>(),
            Dialect::Sqlite => self.scripted::<sqlx::Sqlite>(),
        }
    }

    pub(crate) fn relay(&self) -> Relay {
        Relay::new(&self.db.app)
    }

    pub(crate) fn start(&mut self) {
        self.start_with(self.relay(), self.consumer());
    }

    pub(crate) fn start_with(&mut self, relay: Relay, consumer: Consumer) {
        self.tally = consumer.tally();
        let shutdown = || self.stop.clone().cancelled_owned();
        match self.broker {
            Broker::Local => {
                self.services.spawn(relay.run(Local::new().consumer(consumer).unwrap(), shutdown()))
            }
            Broker::Kafka => {
                let kafka = Kafka::new(&self.topic.brokers);
                self.services.spawn(relay.run(kafka.publisher(), shutdown()));
                self.services.spawn(consumer.run(kafka, shutdown()))
            }
        };
    }

    pub(crate) async fn stop(&mut self) {
        std::mem::take(&mut self.stop).cancel();
        std::mem::take(&mut self.services).join_all().await.into_iter().for_each(Result::unwrap);
    }

    pub(crate) async fn until_status(&self, id: &str, status: Status) -> MessageStatus {
        let has_it =
            async || self.db.messages().get(id).await.unwrap().filter(|message| message.status == status);
        until_some(&format!("{id} is {status}"), has_it).await
    }

    pub(crate) fn dead_letters(&self) -> DeadLetters {
        DeadLetters::new(&self.db.app)
    }

    /// Waits for exactly this many, and returns them oldest first.
    pub(crate) async fn until_parked(&self, count: usize) -> Vec<DeadLetter> {
        let parked =
            async || self.dead_letters().list(&DeadLetterFilter::default(), None, 1000).await.unwrap();
        let mut letters = until_some(&format!("{count} are parked"), async || {
            Some(parked().await).filter(|all| all.len() >= count)
        })
        .await;
        assert_eq!(letters.len(), count, "{letters:#?}");
        letters.sort_by(|a, b| a.id.cmp(&b.id));
        letters
    }
}
